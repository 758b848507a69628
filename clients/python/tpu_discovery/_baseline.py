"""The machines that a job started on, and whether a later answer means that it has lost them.

A generation changes for less: an added external address, a finished pod, a file standing in for the API.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any

from ._errors import DiscoveryError, NotFound, Unavailable
from ._names import MAX_NAMES
from ._options import ALLOWANCES, Options
from ._results import Description, Resolution
from ._service import Service
from ._targets import Target, parse_target

_Key = tuple[str, int]  # a slice's name, and a worker's id in it
_Entry = Mapping[str, Any]

_SUCCEEDED = ("Complete", "Completed")  # the states of a workload that has finished
# A description lists every worker, and every worker asks. Past this size, the fleet's list is the smaller.
_MOST_DESCRIBED = 256


class Baseline:
    """`question` is what to ask the service, or None once all the work has finished.

    `own_rank` is this machine's, if it is a worker. With `alone`, the job uses no other.
    """

    def __init__(
        self,
        service: Service,
        tpu: Resolution,
        options: Options,
        own_rank: int | None = None,
        *,
        alone: bool = False,
    ) -> None:
        slices = tpu._slices or ((tpu.name or "", len(tpu.endpoints)),)
        keys = [(name, worker) for name, size in slices for worker in range(size)]
        self._service = service
        self._keys = set(keys)
        self._own = None if own_rank is None else keys[own_rank]
        self._hosts = {key: host for key, host in zip(keys, tpu.hosts) if key == self._own or not alone}
        self._address = "external_address" if options.network == "external" else "address"
        self._slices = [name for name, _ in slices]
        self._finished: set[_Key] = set()
        self._pods: dict[_Key, str] = {}  # their uids
        self._summaries: dict[object, list[_Entry]] = {}  # by source, as each first described the slices
        self._name = parse_target(tpu.name or "")
        self._options = options.place._replace(allow=",".join(ALLOWANCES), generation=tpu.generation)
        self._locate({"namespace": tpu._facts.namespace})
        self.question: tuple[Target, Options] | None = self._name, self._options

    @property
    def generation(self) -> str | None:
        """The latest that the job's machines are known to have had."""
        return self._options.generation

    @property
    def in_pod(self) -> bool:
        return self._own is not None and self._options.namespace is not None

    def record(self) -> None:
        """Note what identifies the machines, and their place, so that a twin cannot hide a loss."""
        if self._summaries or self.question is None:
            return
        with contextlib.suppress(DiscoveryError):
            summaries = self._listed() if len(self._keys) > _MOST_DESCRIBED else None
            if summaries is None:
                described = self._service.describe(*self.question)
                if described.get("generation") != self._options.generation:
                    return
                summaries, self._pods = [described], _pod_uids(_workers(described))
            self._summaries[_shared(summaries, "source")] = summaries
            self._locate({key: _shared(summaries, key) for key in ("project", "zone", "namespace")})
            self.question = self.question[0], self._options

    def ask_by_slices(self) -> None:
        """The slices' names have the group's generation, and resolve while its request cannot be listed."""
        names = tuple(name for name in self._slices if name not in self._finished_slices())
        if not names:
            self.question = None
            return
        unusable = len(names) > MAX_NAMES or (len(names) > 1 and self._name.name in names)
        question = self._name if unusable else Target(names), self._options
        self.question = self.question if question == self.question else question

    def is_loss(self, error: DiscoveryError, floor: float) -> bool:
        """Judge `gone`, `replaced` or `not_found`. Raise DiscoveryError if that cannot be done yet.

        A listing from before `floor`, on our monotonic clock, is older than the job.
        """
        name, has_pods = error.problem.get("name"), self._options.namespace is not None
        if has_finished(error):
            self._finished |= {key for key in self._keys if key[0] == name}
        self.ask_by_slices()
        if self.question is None:
            return False
        if isinstance(error, NotFound):
            return name not in self._finished_slices()
        ours = error.code == "gone" and error.problem.get("generation") == self._options.generation
        if not has_pods and (ours or not self._summaries) and not self._finished:
            return True
        if (now := self._describe_unfinished()) is None:
            return False
        unchanged = now.get("generation") == self._options.generation and now["status"] != "gone"
        if unchanged or time.monotonic() - now.age < floor - 1:
            raise Unavailable("The replicas disagree about the TPU.")
        if self._pods_lost(now) if has_pods else self._machines_lost(now):
            return True
        self.ask_by_slices()
        return False

    def own_pod_is_terminating(self) -> bool:
        if self._own is None or not self.in_pod:
            return False
        try:
            now = self._service.describe(Target(self._own[:1]), self._options)
        except DiscoveryError:
            return False
        pod = _workers(now).get(self._own, {}).get("pod")
        if pod is None:  # the first release tells only in words
            return f"worker {self._own[1]} is terminating" in (now.get("reason") or "")
        return bool(pod.get("state") == "terminating")

    def _describe_unfinished(self) -> Description | None:
        """A finished slice is gone, and would hide the addresses of the others."""
        while question := self.question:
            now = self._service.describe(*question)
            pods = {key: _pod(each) for key, each in _workers(now).items()}
            self._finished |= {key for key, pod in pods.items() if pod.get("state") == "finished"}
            self.ask_by_slices()
            if self.question is question:
                return now
        return None

    def _pods_lost(self, now: Description) -> bool:
        workers, reason = _workers(now), now.get("reason") or ""
        if "uid" not in now:  # the first release tells only in words
            if now.get("state") in _SUCCEEDED:  # the next answer names that slice
                return self._accept(now)
            if "has finished" in reason and not re.search("has failed|is terminating", reason):
                self._finished |= {key for key, each in workers.items() if not each.get("address")}
        running = {key: workers.get(key, {}) for key in self._hosts.keys() - self._finished}
        if running and not any(each.get("address") for each in running.values()):
            return True
        if not (self._pods or self._finished) and len(self._hosts) == len(self._keys):
            return True  # nothing explains the new generation, so pods were replaced at the same addresses
        if any(self._pod_lost(key, each) for key, each in running.items()):
            return True
        self._pods = {**_pod_uids(workers), **self._pods}
        return self._accept(now)

    def _pod_lost(self, key: _Key, worker: _Entry) -> bool:
        pod, address = _pod(worker), worker.get("address")
        if key in self._pods:  # a pod on a silent node shows no address
            same = (pod.get("uid"), pod.get("state")) == (self._pods[key], "running")
            return not same or address not in (None, self._hosts[key])
        return bool(address != self._hosts[key])

    def _machines_lost(self, now: Description) -> bool:
        workers = _workers(now)
        listed = {key: workers[key].get(self._address) for key in self._hosts if _has_address(workers, key)}
        moved = any(host != self._hosts[key] for key, host in listed.items())
        before = self._summaries.get(now.get("source"))
        if before is None:
            if moved or len(listed) < len(self._hosts):
                # Stale marks a file that stands in for the API. The first release only names its source.
                return not (now.stale if "uid" in now else now.get("source") == "inventory")
            self._summaries[now.get("source")] = [now]
            return self._accept(now)
        after = [now] if "workers" in before[0] else self._listed()
        shrunk = now["status"] == "ready" and len(listed) < len(self._hosts)
        if moved or shrunk or now["status"] == "gone" or after is None or any(map(_recreated, before, after)):
            return True
        return self._accept(now)

    def _accept(self, now: Description) -> bool:
        """The job's machines now have this generation. Return False, for "no loss"."""
        self._options = self._options._replace(generation=now.get("generation"))
        return False

    def _finished_slices(self) -> set[str]:
        return set(self._slices) - {name for name, _ in self._keys - self._finished}

    def _listed(self) -> list[_Entry] | None:
        """Each slice's summary, unless one is missing or has a living twin."""
        order = {name: index for index, name in enumerate(self._slices)}
        tpus = self._service.tpus(self._options.place.query())
        own = [tpu for tpu in tpus if tpu["name"] in order and tpu["status"] != "gone"]
        own.sort(key=lambda tpu: order[tpu["name"]])
        return list(own) if [tpu["name"] for tpu in own] == self._slices else None

    def _locate(self, place: Mapping[str, Any]) -> None:
        known = {key: value for key, value in place.items() if isinstance(value, str)}
        self._options = self._options._replace(**known)  # type: ignore[arg-type]
        if self._options.namespace:  # a slice's zone is that of its pods, and goes with them
            self._options = self._options._replace(zone=None)


def has_finished(refusal: DiscoveryError) -> bool:
    """Whether the slice that the refusal names is gone because its work ended successfully."""
    return refusal.code == "gone" and refusal.problem.get("state") in _SUCCEEDED


def is_certain(refusal: DiscoveryError) -> bool:
    """A restarted service may have been denied the very scope that has the TPU. A queue holds no machine."""
    unchecked = refusal.problem.get("unchecked") if isinstance(refusal, NotFound) else None
    scopes = [each.get("scope") for each in unchecked] if isinstance(unchecked, list) else []
    return all(str(scope).startswith("queued-resources:") for scope in scopes)


def _recreated(before: _Entry, after: _Entry) -> bool:
    if before.get("uid") and after.get("uid"):
        return bool(before["uid"] != after["uid"])
    # With no uid, what is left of a generation is the creation time, the workers and a hidden id.
    only_id = "workers" in before and before["workers"] == after["workers"]
    changed = before.get("generation") != after.get("generation")
    return before.get("created") != after.get("created") or (only_id and changed)


def _workers(described: Description) -> dict[_Key, _Entry]:
    try:
        names = [each["name"] for each in described["slices"]]
        return {(names[each["slice"]], each["worker"]): each for each in described["workers"]}
    except (LookupError, TypeError):
        raise Unavailable("The service's description is malformed.") from None


def _has_address(workers: Mapping[_Key, _Entry], key: _Key) -> bool:
    return bool(workers.get(key, {}).get("address"))


def _pod(worker: _Entry) -> _Entry:
    return worker.get("pod") or {}


def _pod_uids(workers: Mapping[_Key, _Entry]) -> dict[_Key, str]:
    return {key: _pod(each)["uid"] for key, each in workers.items() if _pod(each).get("uid")}


def _shared(summaries: list[_Entry], key: str) -> object:
    values = [summary.get(key) for summary in summaries]
    return values[0] if values.count(values[0]) == len(values) else None

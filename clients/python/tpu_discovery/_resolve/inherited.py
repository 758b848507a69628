"""Reads the variables, set by a platform or a user, that give this process's place in a job."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from .._errors import InvalidRequest
from .._rules.addresses import split_endpoint
from .._rules.frameworks import HOSTNAMES, MEGASCALE_COORDINATOR, SLICE_COUNT, SLICE_ID
from .host_lists import group_by_host, parse_entries, says_localhost

PROCESSES = "TPU_PROCESS_ADDRESSES"
PROCESS_PORT = "TPU_PROCESS_PORT"
TASK_ID = "CLOUD_TPU_TASK_ID"
HOST_BOUNDS = "TPU_HOST_BOUNDS"
PROCESS_BOUNDS = "TPU_PROCESS_BOUNDS"

_MAX_SLICES = 4096  # far more than any job has


class Multislice(NamedTuple):
    """A job as MEGASCALE_* describe it. The coordinator is the only host that they give."""

    slice_count: int
    slice_id: int
    coordinator: str


class Inherited:
    """The variables that this process inherited. Empty ones count as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def __contains__(self, name: str) -> bool:
        """Return whether the variable is present, even if empty."""
        return name in self._environ

    def text(self, name: str) -> str:
        return self._environ.get(name, "").strip()

    def quote(self, name: str) -> str:
        """Return NAME=value, shortened for a message."""
        return f"{name}={shorten(self.text(name))}"

    def number(self, name: str) -> int | None:
        """Return the value, or None if it is unset or not a whole number."""
        text = self.text(name)
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None

    def checked_number(self, name: str) -> int | None:
        """Like `number`, but a malformed value raises InvalidRequest."""
        if self.text(name) and self.number(name) is None:
            raise InvalidRequest(f"{name} is {self.text(name)!r:.80}. Set it to a whole number, or unset it.")
        return self.number(name)

    def size(self, name: str) -> int:
        """Return the product of bounds such as `2,2,1`, or 0 if the variable is unset or malformed."""
        text = self.text(name).replace(" ", "")
        is_bounds = re.fullmatch(r"[0-9]{1,4}(?:,[0-9]{1,4}){2,3}", text)
        return math.prod(map(int, text.split(","))) if is_bounds else 0

    def endpoint(self, name: str) -> tuple[str, int | None]:
        """Return the host and port. The host is empty if the variable is unset or malformed."""
        try:
            return split_endpoint(self.text(name))
        except ValueError:
            return "", None

    def hosts(self, name: str) -> list[str]:
        """Return the distinct hosts of a list, or none if it is unset or malformed."""
        return self._hosts_or_none(name)[0]

    def entries_per_host(self, name: str) -> int:
        """Return how often a list repeats each host, or 0 if it is unset, malformed or uneven."""
        return self._hosts_or_none(name)[1]

    def local_processes(self) -> int:
        """Return how many processes TPU_PROCESS_ADDRESSES puts on localhost."""
        hosts, count = self._hosts_or_none(PROCESSES)
        return count if says_localhost(hosts) else 0

    def confines_to_one_host(self) -> bool:
        """Return whether the variables limit the job to this host on purpose.

        A host list of `localhost` is not enough: GKE sets that wherever it cannot work out the hosts.
        """
        return 1 in (self.size(HOST_BOUNDS), self.size(PROCESS_BOUNDS)) or self.local_processes() > 1

    def confines_to_one_process(self) -> bool:
        return self.size(PROCESS_BOUNDS) == 1

    def bounds_below(self, host_count: int) -> str | None:
        """Return the variable whose bounds leave no room for this many hosts, if there is one."""
        return next(
            (name for name in (PROCESS_BOUNDS, HOST_BOUNDS) if 0 < self.size(name) < host_count), None
        )

    def bounded_hosts(self) -> list[str]:
        """Return the hosts of the first list that has the size of the bounds, or none."""
        for name in (PROCESSES, HOSTNAMES):
            hosts, entries = self._hosts_or_none(name)
            sizes = {len(hosts), len(hosts) * entries}
            if (
                entries
                and not says_localhost(hosts)
                and sizes & {self.size(HOST_BOUNDS), self.size(PROCESS_BOUNDS)}
            ):
                return hosts
        return []

    def own_slice(self) -> tuple[str, list[str], int]:
        """Return the variable that lists this slice, its hosts, and the processes on each.

        Raise ValueError if no variable gives a usable list.
        """
        reasons = []
        for name in filter(self.text, (PROCESSES, HOSTNAMES)):
            try:
                return name, *self._slice_in(name)
            except ValueError as error:
                reasons.append(f"{name} is unusable ({error})")
        if self.confines_to_one_host():
            return next(filter(self.text, (PROCESS_BOUNDS, HOST_BOUNDS, PROCESSES))), ["localhost"], 1
        raise ValueError("; ".join(reasons) or f"{PROCESSES} and {HOSTNAMES} are not set")

    def processes_per_worker(self, worker_count: int) -> int:
        """Return how often this slice's list repeats each host, or 1 unless it has `worker_count` hosts."""
        try:
            _, hosts, count = self.own_slice()
        except ValueError:
            return 1
        return count if len(hosts) == worker_count else 1

    def multislice(self, slice_id: int | None) -> Multislice:
        """Return the multislice job, or raise InvalidRequest. `slice_id` overrides MEGASCALE_SLICE_ID."""
        count, coordinator = self.checked_number(SLICE_COUNT) or 1, self.endpoint(MEGASCALE_COORDINATOR)[0]
        index = self.checked_number(SLICE_ID) if slice_id is None else slice_id
        if index is None or not index < count <= _MAX_SLICES or not coordinator:
            raise InvalidRequest(
                f"{self.quote(SLICE_COUNT)} makes this one slice of several, and the others are not listed. "
                f"Set {SLICE_ID} to a number below that and {MEGASCALE_COORDINATOR} to the first host of "
                "slice 0, or name every slice."
            )
        return Multislice(count, index, coordinator)

    def container_by_port(self, worker: int, count: int) -> int | None:
        """Return which of a worker's `count` entries in TPU_PROCESS_ADDRESSES has this container's port."""
        if self.entries_per_host(PROCESSES) != count:
            return None
        entries = self.text(PROCESSES).split(",")[worker * count : (worker + 1) * count]
        ports = [entry.strip().rpartition(":")[2] for entry in entries]
        own = self.text(PROCESS_PORT)
        return ports.index(own) if ports.count(own) == 1 else None

    def _hosts(self, name: str) -> tuple[list[str], int]:
        return group_by_host(parse_entries(self.text(name), with_ports=name == PROCESSES))

    def _hosts_or_none(self, name: str) -> tuple[list[str], int]:
        try:
            return self._hosts(name)
        except ValueError:
            return [], 0

    def _slice_in(self, name: str) -> tuple[list[str], int]:
        hosts, count = self._hosts(name)
        if not count:
            raise ValueError("its hosts do not all have the same number of entries in a row")
        # Repeated hosts are containers only if this one has a port and no task id. Else they may be chips.
        if name == PROCESSES and count > 1 and (self.text(TASK_ID) or not self.text(PROCESS_PORT)):
            raise ValueError("it may have an entry for each chip")
        if says_localhost(hosts) and not self.confines_to_one_host() and self.size(HOST_BOUNDS) > count:
            raise ValueError(f"it says localhost, but {self.quote(HOST_BOUNDS)} means several hosts")
        return hosts, count


def shorten(value: str) -> str:
    return value if len(value) <= 60 else f"{value[:57]}..."

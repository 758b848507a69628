"""From a name to the workers that ssh dials, each with its framework's variables."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tpu_discovery import DiscoveryError, Gone, InvalidRequest, NotReady, Resolution, Unavailable
from tpu_discovery._cli.output import warn_if_stale
from tpu_discovery._http.options import Options
from tpu_discovery._http.polling import Poll
from tpu_discovery._http.routes import Service
from tpu_discovery._resolve import job_tpu
from tpu_discovery._resolve.resolver import Listener, Resolver
from tpu_discovery._rules import frameworks, ssh, terminal
from tpu_discovery._rules.names import TpuRef
from tpu_discovery._worker.variables import LaunchSettings


@dataclass(frozen=True)
class Worker:
    name: str
    address: str
    host_key_alias: str
    variables: Mapping[str, str]


@dataclass(frozen=True)
class Finder:
    """Asks for one name. There is no fallback: an operator's variables describe no TPU's generation."""

    service: Service
    ref: TpuRef
    options: Options

    def find(self, wait: float | None, listener: Listener) -> Resolution:
        resolver = Resolver(self.service, False, listener, wait)
        return resolver.ask(self.ref, self.options.preferring_fresh(), lambda error: error)

    def find_successor(
        self, lost: Collection[str | None], wait: float | None, listener: Listener
    ) -> Resolution:
        """Wait for a ready TPU of this name whose generation is none of the lost ones."""
        deadline = time.monotonic() + (math.inf if wait is None else wait)
        poll = self._poll_any_generation()
        while True:
            outcome = poll.next_fresh(deadline).outcome
            if isinstance(outcome, Resolution):
                if outcome.generation not in lost:
                    return outcome
                outcome = NotReady(f"{outcome.name!r} is still listed with the generation that was lost.")
            if time.monotonic() >= deadline:
                raise Gone(f"No new TPU was ready within --wait. {outcome}")
            listener.waiting(outcome)

    def in_same_project(self) -> "Finder":
        """Return a finder that stays where the TPU is now. A namesake elsewhere is someone else's."""
        if self.options.project:
            return self
        now = self.service.summary(self.ref, self.options)
        return replace(
            self, options=replace(self.options, project=now["project"], namespace=now["namespace"])
        )

    def condition(self, verdict: str) -> str:
        """Say how the TPU is after a failure that no loss explains, with `verdict` if it is well."""
        unknown = "Whether the TPU was lost is not known."
        try:
            now = self.service.summary(self.ref, self.options)
        except DiscoveryError as error:
            return f"{unknown} {error}"
        if now.stale:
            return f"{unknown} The last listing is {now.age:g} s old."
        if now["status"] == "ready":
            return f"The TPU is still ready{verdict}."
        return f"The TPU is {now['status']} ({now['state']})."

    def workers(self, tpu: Resolution, settings: LaunchSettings | None = None) -> list[Worker]:
        warn_if_stale(tpu)
        inside = self._inside(tpu)
        variables = self._variables(inside, settings) if settings else [{}] * len(tpu.hosts)
        fallback = job_tpu.variables(inside, inside.hosts, own_ports=self.options.port is None)
        return [
            Worker(name, address, ssh.host_key_alias(name, tpu.generation), own | fallback)
            for name, address, own in zip(_names(tpu), tpu.hosts, variables, strict=True)
        ]

    def _poll_any_generation(self) -> Poll[Resolution]:
        return self.service.poll(self.ref, replace(self.options, generation=None).preferring_fresh())

    def _inside(self, tpu: Resolution) -> Resolution:
        """External addresses are for ssh: the workers reach each other by their internal ones."""
        if self.options.network != "external":
            return tpu
        inside = replace(self.options, network=None, generation=tpu.generation, fresh=None)
        return self.service.resolve(self.ref, inside)

    def _variables(self, tpu: Resolution, settings: LaunchSettings) -> list[dict[str, str]]:
        if any(count > 1 for count in tpu._facts.processes):
            raise InvalidRequest(
                f"Each worker of {tpu.name!r} has several TPU containers, and ssh reaches only one. "
                "Start each with `tpu-discovery exec`."
            )
        job = frameworks.Job(
            settings.framework,
            tpu.endpoints,
            [size for _, size in tpu._slices],
            torch_processes=tpu._facts.torch_processes,
            coordinator_port=settings.coordinator_port,
            megascale_port=settings.megascale_port,
        )
        alone = {}
        if group := tpu._facts.group:
            terminal.warn(
                f"{tpu.name!r} is one slice of {group!r}, and runs alone. Name {group!r} to use all."
            )
            alone = {frameworks.SLICE_COUNT: "1", frameworks.SLICE_ID: "0"}
        return [alone | job.variables(rank) for rank in range(len(tpu.hosts))]


def _names(tpu: Resolution) -> list[str]:
    places = [(name, worker) for name, size in tpu._slices for worker in range(size)]
    if len(places) != len(tpu.hosts):
        raise Unavailable("The service's answer is malformed: its slices and workers differ in number.")
    instances = tpu._facts.instances or [None] * len(places)
    return [
        f"{ssh.safe(name)}-{ssh.worker_suffix(name, worker, instance)}"
        for (name, worker), instance in zip(places, instances, strict=True)
    ]

"""A Cloud TPU node, from the API or an inventory file, and how it becomes a `Tpu`."""

from dataclasses import dataclass

from .accelerators import hardware
from .notices import NO_NOTICES, Notices
from .tpu import Ending, Status, Tpu, Worker, digest

_GONE = frozenset({"PREEMPTED", "TERMINATED", "DELETING", "HIDING", "HIDDEN"})
STOPPED_STATES = frozenset({"STOPPING", "STOPPED"})


@dataclass(frozen=True, kw_only=True)
class Node:
    """The fields of a node that the service uses. Enums are names; what upstream left out is None."""

    name: str
    project: str | None
    zone: str | None
    id: str | None = None
    created: str | None = None
    """RFC 3339 in UTC, to the second: 2026-01-02T03:04:05Z."""
    state: str
    health: str | None = None
    health_description: str | None = None
    accelerator_type: str | None = None
    config_type: str | None = None
    topology: str | None = None
    runtime_version: str | None = None
    spot: bool = False
    """Spot or preemptible."""
    labels: tuple[tuple[str, str], ...] = ()
    endpoints: tuple[Worker, ...] = ()
    """Every entry of `networkEndpoints`, in order."""
    interfaces: int = 1
    """How many entries each worker has among the endpoints: one for each of `networkConfigs`."""
    request: str | None = None
    """The id of the queued resource that asked for it."""
    multislice: bool = False
    notices: Notices = NO_NOTICES

    @property
    def uid(self) -> str:
        return digest(self.project, self.zone, self.name, self.id, self.created)

    def to_tpu(self, source: str) -> Tpu:
        workers = self.endpoints[:: self.interfaces]
        parts = hardware(self.accelerator_type, self.config_type, self.topology, len(workers))
        gap = self._gap(workers)
        status, reason = self._status(gap)
        hidden = self.state in _GONE or self.state in STOPPED_STATES
        # The list of workers is known to be complete only once the node is READY. Before that, we need to
        # know from the hardware how many to expect.
        known = parts.num_shards is not None
        enough = self.state == "READY" or (known and len(workers) >= parts.fewest_workers)
        return Tpu(
            name=self.name,
            source=source,
            project=self.project,
            zone=self.zone,
            status=status,
            state=self.state,
            health=self.health,
            reason=reason,
            generation=digest(
                self.project, self.zone, self.name, self.id, self.created, *map(tuple, workers)
            ),
            uid=self.uid,
            accelerator_type=parts.accelerator_type,
            topology=parts.topology,
            chips=parts.chips,
            num_shards=parts.num_shards,
            runtime_version=self.runtime_version,
            spot=self.spot,
            labels=tuple(sorted(self.labels)),
            created=self.created,
            group=self.request,
            multislice=self.multislice,
            ending=self._ending(),
            complete=enough and not (gap or hidden),
            workers=tuple(Worker(None, worker.port) for worker in workers) if hidden else workers,
            notices=self.notices,
        )

    def _ending(self) -> Ending | None:
        if self.state == "PREEMPTED" or (self.state == "TERMINATED" and self.spot):
            return Ending.PREEMPTED
        if self.state == "TERMINATED":
            return Ending.FAILED
        # Only its request says who is deleting a queued resource's node. A spot node may have been preempted
        # first, which DELETING no longer shows.
        by_user = self.state in STOPPED_STATES or (
            self.state == "DELETING" and not (self.request or self.spot)
        )
        return Ending.STOPPED if by_user else None

    def _gap(self, workers: tuple[Worker, ...]) -> str | None:
        """Say what is missing from the workers' addresses, or return None."""
        if not workers:
            return "no worker has an address"
        if len(self.endpoints) % self.interfaces:
            return f"{len(self.endpoints)} endpoints do not divide among {self.interfaces} networks"
        missing = [index for index, worker in enumerate(workers) if not worker.address]
        return f"worker {missing[0]} has no address" if missing else None

    def _status(self, gap: str | None) -> tuple[Status, str | None]:
        if self.state in _GONE:
            return Status.GONE, self.health_description
        if self.state != "READY":
            return Status.NOT_READY, self.health_description
        if self.health not in (None, "HEALTHY"):
            return Status.UNHEALTHY, self.health_description
        return (Status.NOT_READY, gap) if gap else (Status.READY, None)

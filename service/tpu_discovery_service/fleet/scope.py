"""Scopes, and the two outcomes of listing one: a Reading or a Failure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from .node_pool import NodePool
from .notices import Notices
from .tpu import Api, Status, Tpu


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a TPU is, or where to look for one. None matches anything."""

    source: str | None = None
    project: str | None = None
    zone: str | None = None
    namespace: str | None = None

    @classmethod
    def of(cls, tpu: Tpu) -> Self:
        return cls(source=tpu.source, project=tpu.project, zone=tpu.zone, namespace=tpu.namespace)

    def holds(self, tpu: Tpu) -> bool:
        return (
            self.source in (None, tpu.source)
            and self.project in (None, tpu.project)
            and (self.zone in (None, tpu.zone, tpu.region) or _may_move_to(tpu, self.zone))
            and self.namespace in (None, tpu.namespace)
        )


def within(zone: str | None, location: str) -> bool:
    """Whether a zone is in a location, which is a zone or a region."""
    return zone is not None and (zone == location or zone.startswith(f"{location}-"))


def _may_move_to(tpu: Tpu, zone: str | None) -> bool:
    """Whether the TPU has no zone yet, and could get this one."""
    if tpu.region:
        return tpu.zone == tpu.region and within(zone, tpu.region)
    return tpu.namespace is not None and tpu.zone is None and tpu.status is Status.NOT_READY


class Kind(Enum):
    LIVE = auto()
    """The nodes, or the instances, that a project has now."""
    RECORD = auto()
    """A saved listing, such as a file. A LIVE scope overrides it where they overlap."""
    QUEUE = auto()
    """Queued resources, as a placeholder for each node. A failure to list them never affects a node."""
    CLUSTER = auto()
    """Kubernetes slices, which have a namespace and no project."""
    NODE_POOLS = auto()
    """GKE node pools. Such a scope holds no TPUs."""
    NOTICES = auto()
    """More notices about another scope's TPUs. It holds no TPUs, and no answer waits for it."""

    @property
    def holds_tpus(self) -> bool:
        return self not in (Kind.NODE_POOLS, Kind.NOTICES)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """One thing to list, such as a project's nodes, its queued resources, an inventory file or a cluster."""

    name: str
    source: str
    project: str | None = None
    zone: str | None = None
    """None where the scope can hold TPUs of any zone."""
    only_zones: tuple[str, ...] = ()
    """If `zone` is None, the zones that it is limited to, if any."""
    namespace: str | None = None
    """None where a cluster's scope can hold TPUs of any namespace."""
    kind: Kind = Kind.LIVE
    api: Api = Api.TPU
    """For a scope with a project, the API that it lists."""
    intervals: int = 1
    """How many refresh intervals lie between its listings. They are served for as many times as long."""
    endpoint: str = ""
    """Where it is listed from. Two emulators, or two clusters, may have scopes of one name."""

    def includes(self, location: str | None) -> bool:
        """Whether `only_zones` lets in this zone, or some zone of this region."""
        return not self.only_zones or any(within(zone, location or "") for zone in self.only_zones)


@dataclass(frozen=True)
class Reading:
    """Everything in a scope, except in the zones that upstream could not reach."""

    tpus: tuple[Tpu, ...]
    unreachable: frozenset[str] = frozenset()
    age: float = 0
    """For a source that watches: how many seconds out of date it may be."""
    node_pools: tuple[NodePool, ...] = ()
    notices: Mapping[str, Notices] = field(default_factory=dict)
    """For a scope of notices: those of each TPU that has any, by its `uid`."""


@dataclass(frozen=True)
class Failure:
    """Why a scope could not be listed. `detail` is one line that names the cause and the fix."""

    detail: str
    denied: bool = False

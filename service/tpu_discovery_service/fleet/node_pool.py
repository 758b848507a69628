"""A GKE node pool, as far as it matters to someone who schedules onto it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Taint:
    key: str
    value: str
    effect: str | None
    """As Kubernetes spells it. None if GKE gives none that is known."""


@dataclass(frozen=True, kw_only=True)
class NodePool:
    """What GKE and Compute Engine say of a pool. `node_pool_offer` draws the conclusions."""

    name: str
    cluster: str
    """projects/P/locations/L/clusters/C"""
    state: str
    machine_type: str
    vcpus: int | None
    """None if Compute Engine does not know the machine type."""
    threads_per_core: int | None = None
    accelerators: int = 0
    """The largest count of one type on a node: the pool's, or else the machine's own."""
    static_nodes: int | None = None
    """Over all its zones. None if the pool autoscales."""
    taints: tuple[Taint, ...] = ()
    tpu_topology: str | None = None
    placement_policy: str | None = None
    """The name of a resource policy, which may hold a topology that the pool does not show."""

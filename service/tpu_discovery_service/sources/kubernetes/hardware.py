"""The TPUs that pods request, the nodes that they run on, and whether those form one slice."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from msgspec import Raw, field

from tpu_discovery._rules.times import format_time

from ...fleet.accelerators import Hardware, chips_in, gke_accelerator_type, hardware
from ...fleet.notices import Maintenance
from .objects import TPU, ApiStruct, Condition, Metadata, PodSpec, Resource, decode, number

_ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
_SLICE_TOPOLOGY = "cloud.google.com/gke-tpu-slice-topology"
_RECLAIMABLE = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")
_MAINTENANCE_TAINTS = (
    "cloud.google.com/impending-node-termination",
    "cloud.google.com/maintenance-window-started",
)

_HOST_CHIPS = 4  # in each host of a multi-host slice, in every generation so far
_CUBE_CHIPS = 64  # a super-slice joins node pools of this size


@dataclass(frozen=True, slots=True)
class NodeLabels:
    """What a node's labels, or a pod's selector for them, say about the hardware."""

    accelerator: str | None = None
    topology: str | None = None
    zone: str | None = None
    spot: bool = False

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> Self:
        return cls(
            labels.get(_ACCELERATOR),
            labels.get("cloud.google.com/gke-tpu-topology"),
            labels.get("topology.kubernetes.io/zone"),
            any(labels.get(label) == "true" for label in _RECLAIMABLE),
        )

    def hardware(self, chips: int | None = None) -> Hardware:
        """Describe `chips` chips, or else the whole topology. An unknown accelerator keeps GKE's name."""
        topology, chips = (None, chips) if chips else (self.topology, chips_in(self.topology))
        if chips and (name := gke_accelerator_type(self.accelerator, chips)):
            return hardware(name, None, topology, 0)
        return Hardware(self.accelerator, topology, chips, None)


@dataclass(frozen=True, slots=True)
class ClusterNode:
    """A Kubernetes node. It holds nothing that a heartbeat changes."""

    name: str
    machine: NodeLabels
    pool: str | None
    """None in a slice that GKE formed on demand, which may span node pools."""
    chips: int | None
    ready: bool
    maintenance: Maintenance | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TpuRequest:
    """The TPUs that one pod requests."""

    selected: NodeLabels = NodeLabels()
    chips: int | None = None
    """None for a resource claim, which takes all the chips of its host."""
    containers: int = 1
    topology: str | None = None
    """The shape of its sub-slice or super-slice."""
    bounds: int | None = None
    """How many hosts or processes its own variables tell libtpu to expect."""
    slices: int | None = None
    """MEGASCALE_NUM_SLICES. 0 if that is set, but not to a number."""

    @classmethod
    def of(cls, spec: PodSpec, annotations: Mapping[str, str]) -> Self | None:
        """Return None if the pod requests no TPU."""
        containers = spec.tpu_containers
        if not (containers or _claims_tpus(spec, annotations)):
            return None
        first = containers[0] if containers else next(c for c in spec.containers if c.resources.claims)
        variables = first.variables
        slices, topology = variables.get("MEGASCALE_NUM_SLICES"), annotations.get(_SLICE_TOPOLOGY)
        return cls(
            selected=NodeLabels.of(spec.node_selector),
            chips=sum(number(each.tpus) or 0 for each in containers) or None,
            containers=len(containers) or 1,
            topology=topology if topology and chips_in(topology) else None,
            bounds=_bounds(variables),
            slices=None if slices is None else number(slices) or 0,
        )


def _claims_tpus(spec: PodSpec, annotations: Mapping[str, str]) -> bool:
    """A pod's spec does not say which device it claims, so assume TPUs if it targets a TPU node."""
    return any(each.resources.claims for each in spec.containers) and (
        _ACCELERATOR in spec.node_selector
        or _SLICE_TOPOLOGY in annotations
        or any(each.key == TPU for each in spec.tolerations)
    )


def _bounds(variables: Mapping[str, str]) -> int | None:
    text = variables.get("TPU_PROCESS_BOUNDS") or variables.get("TPU_HOST_BOUNDS")
    return math.prod(number(side) or 0 for side in text.split(",", 3)) or None if text else None


@dataclass(frozen=True)
class Placement:
    """How a slice's pods are placed on nodes. Unknown values never count as a mismatch."""

    request: TpuRequest
    pods: int | None
    nodes: Sequence[ClusterNode]

    @property
    def machine(self) -> NodeLabels:
        machine = self.nodes[0].machine if self.nodes else self.request.selected
        return replace(machine, topology=self.request.topology or machine.topology)

    def hardware(self) -> Hardware:
        whole, chips = self.machine.hardware(), self._chips
        if chips is None or chips == whole.chips:
            return whole
        own = self.machine.hardware(chips)
        if whole.chips and chips < whole.chips and not self.mismatch():
            # The chip count gives the topology of part of one host, but not of several hosts.
            return own if self.pods == 1 else replace(own, topology=None)
        return replace(whole, chips=chips, num_shards=own.num_shards)

    def mismatch(self) -> str | None:
        """Return why libtpu cannot join these pods into one slice, or None if it can."""
        topology, chips, request = self.machine.topology, self._chips, self.request
        whole = chips_in(topology)
        if not (whole and self.pods and self._uses_whole_hosts(whole)) or request.bounds == 1:
            return None
        bounds_fit = request.bounds and request.bounds <= self.pods * request.containers
        too_few = chips and chips < whole and not bounds_fit
        several_slices = request.slices is not None and (chips or 0) > whole
        too_many = (chips or 0) > whole and not several_slices and self._must_count_chips
        if too_few or too_many:
            return f"its pods have {chips} chips, but the topology {topology} has {whole}"
        pools = sorted({node.pool for node in self.nodes if node.pool})
        if len(pools) > 1 and not (several_slices or self._is_super_slice(whole)):
            return f"its pods are in node pools {pools[0]} and {pools[1]}, but a {topology} slice is in one"
        return None

    @property
    def _host_chips(self) -> int | None:
        return self.nodes[0].chips if self.nodes else None

    @property
    def _chips(self) -> int | None:
        each = self.request.chips or self._host_chips
        return each * self.pods if each and self.pods else None

    @property
    def _must_count_chips(self) -> bool:
        """Whether node pools cannot show that the pods span slices, so that their chips must be counted."""
        return bool(self.request.topology or (not self.nodes and self.machine.hardware().fewest_workers > 1))

    def _uses_whole_hosts(self, whole: int) -> bool:
        """Whether each pod has a whole host of a multi-host slice. Other pods can each work alone."""
        host = self._host_chips
        if host is None:
            # A 2x4 slice can be one host or two.
            alone = self.pods == 1 and self.machine.hardware().fewest_workers == 1
            host = whole if alone else max(self.request.chips or 0, _HOST_CHIPS)
        return whole > host and (self.request.chips or host) >= host

    def _is_super_slice(self, whole: int) -> bool:
        pool = chips_in(self.nodes[0].machine.topology) or _CUBE_CHIPS
        return self.request.topology is not None and whole > min(pool, _CUBE_CHIPS)


class _NodeStatus(ApiStruct, frozen=True):
    capacity: dict[str, str] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()


class _Taint(ApiStruct, frozen=True):
    key: str = ""


class _NodeSpec(ApiStruct, frozen=True):
    taints: tuple[_Taint, ...] = ()


class _NodeObject(ApiStruct, frozen=True):
    metadata: Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


def _parse_node(raw: Raw) -> ClusterNode:
    node = decode(raw, _NodeObject)
    labels, status = node.metadata.labels, node.status
    return ClusterNode(
        node.metadata.name,
        NodeLabels.of(labels),
        None if "cloud.google.com/gke-tpu-slice" in labels else labels.get("cloud.google.com/gke-nodepool"),
        number(labels.get("cloud.google.com/gke-accelerator-count") or status.capacity.get(TPU)) or None,
        all(each.status == "True" for each in status.conditions if each.type == "Ready"),
        _maintenance(labels, node.spec.taints),
    )


def _maintenance(labels: Mapping[str, str], taints: Sequence[_Taint]) -> Maintenance | None:
    """GKE gives a window's start, in Unix seconds, but neither its end nor its type."""
    seconds = re.fullmatch("[0-9]{1,10}", labels.get("cloud.google.com/scheduled-maintenance-time", ""))
    start = format_time(int(seconds[0])) if seconds else None
    active = labels.get("cloud.google.com/active-node-maintenance", "").upper() in ("ONGOING", "TERMINATING")
    if active or any(each.key in _MAINTENANCE_TAINTS for each in taints):
        return Maintenance(start, status="ONGOING")
    return Maintenance(start, status="PENDING") if start else None


NODES = Resource("/api/v1", "nodes", _parse_node, selector=_ACCELERATOR)

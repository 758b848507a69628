"""What a node's labels, or a pod's selector for them, say about the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from msgspec import Raw, json

from ...fleet.accelerators import Hardware, hardware
from .wire import Message, Metadata, Resource

_ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
_RECLAIMABLE = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")

# The Cloud TPU API's name for each, and how much a chip adds to that name's suffix.
_FAMILIES = {
    "tpu-v3-device": ("v3", 2),
    "tpu-v3-slice": ("v3", 2),
    "tpu-v4-podslice": ("v4", 2),
    "tpu-v5p-slice": ("v5p", 2),
    "tpu-v5-lite-device": ("v5litepod", 1),
    "tpu-v5-lite-podslice": ("v5litepod", 1),
    "tpu-v6e-slice": ("v6e", 1),
    "tpu7x": ("tpu7x", 2),
}


@dataclass(frozen=True, slots=True)
class Machine:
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

    def hardware(self) -> Hardware:
        """An accelerator that is newer than the table keeps GKE's name for it."""
        shape = hardware(None, None, self.topology, 0)
        if self.accelerator not in _FAMILIES or not shape.chips:
            return replace(shape, accelerator_type=self.accelerator)
        family, per_chip = _FAMILIES[self.accelerator]
        return hardware(f"{family}-{shape.chips * per_chip}", None, self.topology, 0)


class _Node(Message, frozen=True):
    metadata: Metadata


def _reduce(raw: Raw) -> tuple[str, Machine]:
    metadata = json.decode(raw, type=_Node).metadata
    return metadata.name, Machine.of(metadata.labels)


NODES = Resource("/api/v1", "nodes", _reduce, selector=_ACCELERATOR)

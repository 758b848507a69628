"""A GKE node pool, as far as it matters to someone who schedules onto it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodePool:
    name: str

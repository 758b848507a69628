"""The fleet at a glance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...fleet.tpu import Status, Tpu
from .table import natural


@dataclass(frozen=True)
class Total:
    status: Status
    tpus: int
    chips: int
    unsized: int
    """The TPUs whose chips are not known, and so not counted."""


def totals(tpus: Sequence[Tpu]) -> list[Total]:
    chips: dict[Status, list[int | None]] = {status: [] for status in Status}
    for tpu in tpus:
        chips[tpu.status].append(tpu.chips)
    return [Total(status, len(own), sum(filter(None, own)), own.count(None)) for status, own in chips.items()]


def options(values: Iterable[str | None], chosen: str) -> list[str]:
    """The chosen value stays on offer after its last TPU has gone."""
    return sorted(filter(None, {*values, chosen}), key=lambda value: (natural(value), value))

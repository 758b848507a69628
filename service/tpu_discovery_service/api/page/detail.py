"""What the page of one TPU or group shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...fleet.refusals import by_status
from ...fleet.scope import Place
from ...fleet.selection import Selection
from ...fleet.tpu import Status, Tpu, Worker
from ..descriptions import summary
from .commands import Command, commands
from .paging import Sheet, sheet


class Host(NamedTuple):
    rank: int | None
    """None while an earlier slice has not all its workers."""
    slice: int
    worker: int
    address: str | None
    port: int
    external_address: str | None


@dataclass(frozen=True)
class Detail:
    facts: Mapping[str, object]
    place: Place
    why: str | None
    """Why it is not ready, and what to do."""
    slices: Sequence[tuple[Tpu, list[Host]]]
    workers: Sheet[Host]
    commands: Sequence[Command]


def of(selection: Selection, place: Place, page: int) -> Detail:
    worst, hosts = selection.worst, _hosts(selection)
    return Detail(
        facts=summary(selection),
        place=place,
        why=None if worst.status is Status.READY else by_status(worst).detail,
        slices=list(zip(selection.slices, hosts, strict=True)),
        workers=sheet([host for own in hosts for host in own], page),
        commands=commands(selection, place),
    )


def _hosts(selection: Selection) -> list[list[Host]]:
    gone = selection.worst.status is Status.GONE  # then so is the whole, and it shows no address
    hosts = []
    first: int | None = 0
    for position, tpu in enumerate(selection.slices):
        workers = [Worker(None, worker.port) if gone else worker for worker in tpu.workers]
        ranks = [None if first is None else first + index for index in range(len(workers))]
        hosts.append([Host(ranks[index], position, index, *each) for index, each in enumerate(workers)])
        first = first + len(workers) if first is not None and tpu.complete else None
    return hosts

"""The fleet's workers, for tools that connect to each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import refusals
from .finding import Finding, Refusal
from .scope import Kind
from .snapshot import Snapshot
from .survey import Filter, survey
from .tpu import Status, Tpu


@dataclass(frozen=True)
class Target:
    tpu: Tpu
    worker: int
    address: str


@dataclass(frozen=True)
class Targets:
    workers: list[Target]
    neighbours: list[Tpu]
    """Every TPU of the place asked for, in any state: those that a name could be taken for."""


def targets(
    snapshot: Snapshot, now: float, wanted: Filter, *, external: bool
) -> Finding[Callable[[], Targets]]:
    """Every worker that shows an address, in any state.

    These tools take the list as whole, and drop what it lacks. So there is no list while a scope that once
    loaded has expired, or one is still loading.
    """
    states = [state for state in snapshot.covering(wanted.place) if state.scope.kind is not Kind.REQUESTS]
    if not states:
        return Finding(refusals.unlisted(wanted.place))
    lacking = [s for s in states if not snapshot.usable(s, now) and (s.loaded or not s.failure)]
    if lacking:
        return Finding(refusals.unreadable(None, lacking))
    finding = survey(snapshot, now, wanted)
    found = finding.outcome
    if isinstance(found, Refusal):
        return Finding(found)

    def gather() -> Targets:
        neighbours = list(filter(wanted.place.holds, snapshot.tpus(now)))
        gone: dict[str, list[Tpu]] = {}
        for tpu in (tpu for tpu in neighbours if tpu.status is Status.GONE):
            gone.setdefault(tpu.name, []).append(tpu)
        sound = (t for t in found.tpus() if not any(snapshot.may_record(t, g) for g in gone.get(t.name, ())))
        return Targets([each for tpu in sound for each in _of(tpu, external)], neighbours)

    rests_on = [state for state in finding.rests_on if state.scope.kind is not Kind.REQUESTS]
    return Finding(gather, finding.content, rests_on)


def _of(tpu: Tpu, external: bool) -> Iterator[Target]:
    for index, worker in enumerate(tpu.workers):
        if address := worker.external_address if external else worker.address:
            yield Target(tpu, index, address)

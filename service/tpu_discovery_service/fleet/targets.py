"""The fleet's workers, for tools that connect to each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import refusals
from .finding import Finding, Refusal
from .scope import Kind
from .snapshot import Snapshot
from .survey import Filter, survey
from .tpu import Tpu


@dataclass(frozen=True)
class Target:
    tpu: Tpu
    worker: int
    address: str


def targets(
    snapshot: Snapshot, now: float, wanted: Filter, *, external: bool
) -> Finding[Callable[[], list[Target]]]:
    """Every worker that shows an address, in any state.

    These tools take the list as whole, and drop what it lacks. So there is no list while a scope that once
    loaded has expired, or one is still loading.
    """
    states = [state for state in snapshot.covering(wanted.place) if state.scope.kind is not Kind.REQUESTS]
    lacking = [s for s in states if not snapshot.usable(s, now) and (s.listing or not s.failure)]
    if lacking:
        return Finding(refusals.unreadable(None, lacking))
    finding = survey(snapshot, now, wanted)
    found = finding.outcome
    if isinstance(found, Refusal):
        return Finding(found)
    rests_on = [state for state in finding.rests_on if state.scope.kind is not Kind.REQUESTS]
    return Finding(
        lambda: [each for tpu in found.tpus() for each in _of(tpu, external)], finding.content, rests_on
    )


def _of(tpu: Tpu, external: bool) -> Iterator[Target]:
    for index, worker in enumerate(tpu.workers):
        if address := worker.external_address if external else worker.address:
            yield Target(tpu, index, address)

"""From a name to what it stands for, in any state."""

from collections.abc import Sequence

from . import refusals
from .finding import Code, Finding, Refusal
from .listing import ScopeState
from .scope import Place
from .selection import Selection
from .snapshot import Snapshot
from .tpu import Status, Tpu

_MOST_FINAL_FIRST = tuple(Code)


def look_up(snapshot: Snapshot, now: float, names: Sequence[str], place: Place) -> Finding[Selection]:
    """Join the names' slices in the order given. All must be found."""
    return join(look_up_each(snapshot, now, names, place))


def look_up_each(
    snapshot: Snapshot, now: float, names: Sequence[str], place: Place
) -> list[Finding[Selection]]:
    states = snapshot.covering(place)
    return [_look_up(snapshot, now, name, place, states) for name in names]


def join(findings: Sequence[Finding[Selection]]) -> Finding[Selection]:
    if len(findings) == 1:
        return findings[0]
    found = [each.outcome for each in findings if isinstance(each.outcome, Selection)]
    refused = [each.outcome for each in findings if isinstance(each.outcome, Refusal)]
    whole = Selection(",".join(part.name for part in found), tuple(t for part in found for t in part.slices))
    return Finding(
        most_final(refused) or whole,
        tuple(each.content for each in findings),
        [state for each in findings for state in each.rests_on],
        list({scope for each in findings for scope in each.missed_in}),
        hints=tuple(each.hints for each in findings),
    )


def most_final(refused: Sequence[Refusal]) -> Refusal | None:
    return min(refused, key=lambda refusal: _MOST_FINAL_FIRST.index(refusal.code), default=None)


def _look_up(
    snapshot: Snapshot, now: float, name: str, place: Place, states: list[ScopeState]
) -> Finding[Selection]:
    listed = [
        (state, tpu)
        for state in states
        if state.listing
        for tpu in state.listing.by_name.get(name, ())
        if place.holds(tpu)
    ]
    candidates = [(state, tpu) for state, tpu in listed if not snapshot.outranked(state, tpu)]
    living = [(state, tpu) for state, tpu in candidates if tpu.status is not Status.GONE]
    rivals = [
        pair
        for pair in candidates
        if pair[1].status is not Status.GONE or any(_may_record(*each, *pair) for each in living)
    ]
    if len(rivals) > 1:
        return Finding(refusals.ambiguous(name, [tpu for _, tpu in rivals]), rests_on=[s for s, _ in rivals])
    missed_in = [] if living else [state.scope for state in states]
    usable = [(state, tpu) for state, tpu in living or candidates if snapshot.usable(state, now)]
    if usable:
        state, tpu = max(usable, key=lambda pair: pair[1].created or "")
        return Finding(Selection(name, (tpu,)), tpu.digest, [state], missed_in)
    if living:
        return Finding(refusals.unreadable(name, [living[0][0]]))
    readable = [state for state in states if snapshot.usable(state, now)]
    # A refusal suggests near matches, so it depends on the other names too.
    names = tuple(state.listing.names_digest for state in readable if state.listing)
    return Finding(
        _absence(snapshot, now, name, place, states, listed), None, readable, missed_in, hints=names
    )


def _may_record(state: ScopeState, entry: Tpu, gone_state: ScopeState, gone: Tpu) -> bool:
    """Whether a file's entry, with a bare name or a project number, may be an old record of a gone TPU."""
    unsure = entry.project is None or entry.project.isdigit()
    return gone_state.scope.live and not state.scope.live and unsure and entry.zone in (None, gone.zone)


def _absence(
    snapshot: Snapshot,
    now: float,
    name: str,
    place: Place,
    states: list[ScopeState],
    listed: list[tuple[ScopeState, Tpu]],
) -> Refusal:
    """ "No" if every scope that could hold the name is fresh, and otherwise "don't know"."""
    fresh, blocking, excused = snapshot.witnesses(states, now)
    if blocking:
        return refusals.unreadable(name, blocking)
    for state, tpu in listed:
        other = snapshot.outranked(state, tpu)
        if other and other.scope.live and snapshot.fresh(other, now):
            return refusals.only_on_record(name, state, other)
    return refusals.not_found(name, place, fresh, excused)

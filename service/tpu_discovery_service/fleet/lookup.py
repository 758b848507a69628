"""From a name to what it stands for, in any state."""

from collections import Counter
from collections.abc import Sequence

from . import refusals
from .candidates import broken_group, candidates, listed
from .finding import Code, Finding, Refusal
from .listing import ScopeState
from .scope import Kind, Place
from .selection import Selection
from .snapshot import Snapshot
from .tpu import Status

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
    counts = Counter((Place.of(tpu), tpu.name) for tpu in whole.slices)
    refused += [refusals.repeated(name) for (_, name), count in counts.items() if count > 1]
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
    found = candidates(snapshot, now, name, place, states)
    living = [each for each in found if each.living]
    rivals = [
        each
        for each in found
        if each.living or any(snapshot.may_record(other.tpu, each.tpu) for other in living)
    ]
    if len(rivals) > 1:
        refusal = refusals.ambiguous(name, [each.tpu for each in rivals])
        return Finding(refusal, rests_on=[each.states[0] for each in rivals])
    scopes = [state.scope for state in states]
    usable = [each for each in living or found if all(snapshot.usable(state, now) for state in each.states)]
    requests_known = all(snapshot.fresh(s, now) for s in states if s.scope.kind is Kind.REQUESTS)
    if not (usable or requests_known) and (broken := broken_group(snapshot, now, name, place, states)):
        usable = [broken]
    if usable:
        chosen = max(usable, key=lambda each: each.tpu.created or "")
        content = tuple(tpu.digest for tpu in chosen.selection.slices)
        rests_on = [*chosen.states, *snapshot.stood_in_for(chosen.states[0], chosen.selection.slices)]
        return Finding(chosen.selection, content, rests_on, [] if chosen.living else scopes)
    if found:
        expired = [state for state in (living or found)[0].states if not snapshot.usable(state, now)]
        return Finding(refusals.unreadable(name, expired))
    readable = [state for state in states if snapshot.usable(state, now)]
    # A refusal suggests near matches, so its wording depends on the other names.
    names = tuple(state.listing.names_digest for state in readable if state.listing)
    return Finding(_absence(snapshot, now, name, place, states), None, readable, scopes, hints=names)


def _absence(snapshot: Snapshot, now: float, name: str, place: Place, states: list[ScopeState]) -> Refusal:
    """Say no if every scope that could hold the name is fresh, and otherwise that it is not known."""
    fresh, blocking, excused = snapshot.witnesses(states, now)
    requests = [state for state in excused if state.scope.kind is Kind.REQUESTS]
    if blocking := blocking or (requests if _known_as_request(name, place, states) else []):
        return refusals.unreadable(name, blocking)
    for state, tpu in listed(states, name, place):
        other = snapshot.outranked(state, tpu) if state.scope.kind is Kind.RECORD else None
        if other and other.scope.kind is Kind.LIVE and snapshot.fresh(other, now):
            return refusals.only_on_record(name, state, other)
    for state in (state for state in fresh if state.scope.kind is Kind.RECORD):
        for tpu in state.listing.members.get(name, ()) if state.listing else ():
            if place.holds(tpu) and not snapshot.outranked(state, tpu):
                return refusals.group_unknown(tpu)
    return refusals.not_found(name, place, fresh, excused, {state.scope.kind for state in snapshot.states})


def _known_as_request(name: str, place: Place, states: list[ScopeState]) -> bool:
    """Whether the name was last seen waiting in the queue, or is what a listed node calls its group."""
    waiting = (tpu for state, tpu in listed(states, name, place) if state.scope.kind is Kind.REQUESTS)
    nodes = (state.listing for state in states if state.listing and state.scope.kind is Kind.LIVE)
    return any(tpu.status is Status.NOT_READY and not tpu.due for tpu in waiting) or any(
        place.holds(node) for listing in nodes for node in listing.members.get(name, ())
    )

"""From a name to addresses that may be handed out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_discovery._addresses import join_endpoint

from . import refusals
from .finding import Code, Finding, Refusal
from .lookup import join, look_up_each, most_final
from .scope import Kind, Place
from .selection import Selection
from .snapshot import Snapshot
from .tpu import Status, Tpu


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the caller asks of the addresses."""

    external: bool = False
    port: int | None = None
    allow: frozenset[Status] = frozenset()
    max_age: float | None = None
    generation: str | None = None


def resolve(
    snapshot: Snapshot, now: float, names: Sequence[str], place: Place, terms: Terms
) -> Finding[Selection]:
    """Like `look_up`, but a selection is returned only if every worker's address meets the terms."""
    parts = look_up_each(snapshot, now, names, place)
    finding = join(parts)
    found = [part.outcome for part in parts if isinstance(part.outcome, Selection)]
    refused = [_objection(tpu, terms) for selection in found for tpu in selection.slices]
    whole = finding.outcome
    refused.append(whole if isinstance(whole, Refusal) else _replaced(whole, terms))
    if refusal := most_final([each for each in refused if each]):
        if isinstance(whole, Selection):  # lets a watcher see that the TPU is no longer the one it knew
            refusal = replace(refusal, members=(*refusal.members, ("generation", whole.generation)))
        finding = replace(finding, outcome=_qualified(refusal, snapshot, now, place))
    return finding if terms.max_age is None else _within_age(finding, now, ",".join(names), terms.max_age)


def endpoints(selection: Selection, terms: Terms) -> list[str]:
    """The endpoints, by rank, of a selection that `resolve` returned for these terms."""
    return [
        join_endpoint(host, terms.port or worker.port)
        for tpu in selection.slices
        for worker in tpu.workers
        for host in [_present(worker.external_address if terms.external else worker.address)]
    ]


def _present(host: str | None) -> str:
    if host is None:
        raise AssertionError("an incomplete selection was resolved")
    return host


def _objection(tpu: Tpu, terms: Terms) -> Refusal | None:
    if tpu.status is not Status.READY and not (tpu.status in terms.allow and tpu.complete):
        return refusals.by_status(tpu)
    if terms.external and not all(worker.external_address for worker in tpu.workers):
        return refusals.no_external_address(tpu)
    return None


def _qualified(refusal: Refusal, snapshot: Snapshot, now: float, place: Place) -> Refusal:
    """Warn that a gone TPU may have been created again where the service cannot look.

    It stays a 410, because a 503 would send clients to the old addresses in their environment.
    """
    if refusal.code is not Code.GONE:
        return refusal
    states = [state for state in snapshot.covering(place) if state.scope.kind is not Kind.REQUESTS]
    unknown = [state for state in states if not snapshot.usable(state, now)]
    return refusals.maybe_elsewhere(refusal, unknown) if unknown else refusal


def _replaced(selection: Selection, terms: Terms) -> Refusal | None:
    if terms.generation is None or terms.generation == selection.generation:
        return None
    return refusals.replaced(selection.name, selection.worst, terms.generation, selection.generation)


def _within_age(finding: Finding[Selection], now: float, name: str, max_age: float) -> Finding[Selection]:
    starts = [state.listing.started for state in finding.rests_on if state.listing]
    finding = replace(finding, by_age=True)
    limit = min(starts, default=math.inf) + max_age
    if now < limit:
        return replace(finding, until=limit)
    outcome = finding.outcome
    if isinstance(outcome, Refusal) and outcome.code in (Code.UNAVAILABLE, Code.UPSTREAM_DENIED):
        return finding
    return replace(finding, outcome=refusals.too_old(name, max_age))

"""Every refusal, with a message that gives its cause and its fix."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace

from ..fleet.listing import ScopeState
from ..fleet.scope import Place
from ..fleet.tpu import Status, Tpu
from .result import Code, Refusal

NOT_LISTED = "not_listed"
_NOT_FRESH = "not_fresh"

_WIDEN = "Check the project, zone, namespace and source."
_NARROW = "Narrow the request by project, zone, namespace or source."
_MOST_NAMED = 8  # scopes or places in one sentence; the JSON members have them all


def not_found(
    name: str,
    place: Place,
    checked: Sequence[ScopeState],
    unchecked: Sequence[ScopeState],
    unused_sources: Sequence[str],
) -> Refusal:
    if checked:
        detail, cause = f"No TPU{_with(place)} is named {name!r}.", None
    else:
        detail, cause = f"No source lists TPUs{_with(place)}, so {name!r} is not known.", NOT_LISTED
    off = f"Sources that are off: {', '.join(unused_sources)}." if unused_sources else ""
    fix = "Check the name, project and zone." if checked else _WIDEN
    postscript = " ".join(filter(None, (fix, where_searched(checked, unchecked), off)))
    return Refusal(Code.NOT_FOUND, detail, name, scope_members(checked, unchecked), cause, postscript)


def unlisted(place: Place) -> Refusal:
    return Refusal(Code.INVALID_REQUEST, f"No source lists TPUs{_with(place)}. {_WIDEN}", cause=NOT_LISTED)


def only_in_file(name: str, record: ScopeState, live: ScopeState) -> Refusal:
    detail = (
        f"{name!r} is only in a file, and the API overrides that file. If the API cannot see this TPU, give "
        "it a bare name that the API has never listed."
    )
    postscript = f"It is in {record.scope.name}, but {live.scope.name} has no match for this request."
    return Refusal(Code.NOT_FOUND, detail, name, scope_members([live], []), postscript=postscript)


def maybe_elsewhere(gone: Refusal, states: Sequence[ScopeState]) -> Refusal:
    detail = f"{gone.detail} It may already be in {_scope_names(states)}, which cannot be read."
    return replace(gone, detail=detail, members=(*gone.members, ("unchecked", unchecked_entries(states))))


def unreadable(name: str | None, states: Sequence[ScopeState], effect: str | None = None) -> Refusal:
    denied = all(state.failure and state.failure.denied for state in states)
    first, others = why_not_fresh(states[0]), states[1:]
    effect = effect or (f"Cannot tell where {name!r} is" if name else "Cannot list the TPUs")
    detail = f"{first.detail} {effect}: {states[0].scope.name} cannot be read."
    if others:
        detail += f" Nor can {_scope_names(others)}."
    code = Code.UPSTREAM_DENIED if denied else Code.UNAVAILABLE
    return Refusal(code, detail, name, (("unchecked", unchecked_entries(states)),), first.cause)


def too_old(name: str, max_age: float) -> Refusal:
    detail = (
        f"The listing with {name!r} is older than max_age={max_age:g}. Try again, or allow a greater age."
    )
    return Refusal(Code.UNAVAILABLE, detail, name, cause=_NOT_FRESH)


def ambiguous(name: str, tpus: Sequence[Tpu]) -> Refusal:
    places = list(map(Place.of, tpus))
    fix = _NARROW
    if len(set(places)) < len(places):
        fix = "Rename one of them, or give each its full name in the inventory."
    detail = f"{name!r} is in {len(tpus)} places: {_first_few(map(_describe_place, places), '; ')}. {fix}"
    return Refusal(
        Code.AMBIGUOUS,
        detail,
        name,
        (("candidates", tuple(_candidate(tpu) | {"name": name} for tpu in tpus)),),
    )


def repeated(name: str) -> Refusal:
    detail = f"{name!r} is in the list twice, once through its group. Name each TPU once."
    return Refusal(Code.INVALID_REQUEST, detail, name)


def shared_address(address: str, workers: Sequence[tuple[Tpu, int]]) -> Refusal:
    named = _first_few((f"worker {index} of {tpu.name!r}" for tpu, index in workers), ", ")
    detail = f"{address} matches {named}. {_NARROW} Or give the TPU's name and the rank."
    candidates = tuple(_candidate(tpu) | {"worker": index} for tpu, index in workers)
    return Refusal(Code.AMBIGUOUS, detail, None, (("candidates", candidates),))


def several_ranks(address: str, ranks: Collection[int]) -> Refusal:
    detail = f"{address} is the address of ranks {_first_few(map(str, sorted(ranks)), ', ')}. Give rank."
    return Refusal(Code.AMBIGUOUS, detail)


def rank_unknown(tpu: Tpu, other: Tpu) -> Refusal:
    detail = (
        f"The ranks in {tpu.group!r} are not known until {other.name!r} has its workers. Ask again later."
    )
    return Refusal(Code.NOT_READY, detail, tpu.group, (("state", other.state),))


def group_unknown(tpu: Tpu) -> Refusal:
    job = repr(tpu.group) if tpu.group else "a multislice job"
    detail = (
        f"{tpu.name!r} is one slice of {job}, whose slices are not all listed, so their"
        " number and ranks are not known. Give the slices' names as a list."
    )
    return Refusal(Code.UNAVAILABLE, detail, tpu.name, cause="partial_group")


def unordered(tpu: Tpu) -> Refusal:
    detail = (
        f"Compute Engine does not say which host of {tpu.name!r} is which worker, so it has no master or "
        "ranks. To number the hosts by instance name, give order=name (--order name) for every worker of "
        "the job. Or run `tpu-discovery exec` on each host, with all of them in TPU_WORKER_HOSTNAMES. "
        "`hosts` gives the addresses in no particular order."
    )
    return Refusal(Code.UNORDERED, detail, tpu.name, (("project", tpu.project), ("zone", tpu.zone)))


def no_worker(address: str) -> Refusal:
    detail = f"No worker has the address {address}. If that is a proxy's or a NAT's, give the host's as ?ip=."
    return Refusal(Code.NOT_FOUND, detail, cause="unknown_address")


def by_status(tpu: Tpu) -> Refusal:
    because = f" ({tpu.reason.rstrip('.')})" if tpu.reason else ""
    if tpu.status is Status.GONE:
        fix = tpu.advice or "Create it again, or use another TPU."
        return _about(tpu, Code.GONE, f"is {tpu.state}{because}. {fix}")
    if tpu.status is Status.UNHEALTHY:
        fix = (
            "Wait for it to recover, or ask with allow=unhealthy."
            if tpu.complete
            else "Wait for it to recover."
        )
        return _about(tpu, Code.UNHEALTHY, f"is {tpu.state} but {tpu.health}{because}. {fix}")
    fix = "Start it, then ask again." if tpu.state == "STOPPED" else "Ask again when it is ready."
    return _about(tpu, Code.NOT_READY, f"is not ready: it is {tpu.state}{because}. {tpu.advice or fix}")


def replaced(name: str, tpu: Tpu, wanted: str, actual: str) -> Refusal:
    detail = (
        f"{name!r} was recreated or its addresses changed: its generation is {actual}, not {wanted}."
        " Resolve it again without the generation."
    )
    return Refusal(Code.REPLACED, detail, name, (("state", tpu.state),))


def no_external_address(tpu: Tpu) -> Refusal:
    # A TPU that is still starting may yet get one; a ready one will not.
    code = Code.NOT_READY if tpu.status is Status.NOT_READY else Code.INVALID_REQUEST
    refusal = _about(tpu, code, "has a worker with no external address. Leave out network=external.")
    return replace(refusal, members=(*refusal.members, ("parameter", "network")), cause="no_external_address")


def why_not_fresh(state: ScopeState) -> Refusal:
    """Why a scope has no fresh listing."""
    if state.failure:
        code = Code.UPSTREAM_DENIED if state.failure.denied else Code.UNAVAILABLE
        return Refusal(code, state.failure.detail)
    if state.listing:
        return Refusal(Code.UNAVAILABLE, "The refresh is overdue. Try again in a moment.", cause=_NOT_FRESH)
    detail = "The first listing is still loading. Allow it more time."
    return Refusal(Code.UNAVAILABLE, detail, cause="still_loading")


def scope_error(state: ScopeState) -> dict[str, str]:
    why = why_not_fresh(state)
    return {"code": why.code, "cause": why.cause or why.code, "detail": why.detail}


def unchecked_entries(states: Iterable[ScopeState]) -> tuple[dict[str, str], ...]:
    return tuple(
        {"scope": each.scope.name, "source": each.scope.source} | scope_error(each) for each in states
    )


def where_searched(checked: Sequence[ScopeState], unchecked: Sequence[ScopeState]) -> str:
    skipped = f"{_scope_names(unchecked)} cannot be read, and was not checked." if unchecked else ""
    return f"{skipped} Looked in {_scope_names(checked)}.".strip() if checked else skipped


def scope_members(
    checked: Sequence[ScopeState], unchecked: Sequence[ScopeState]
) -> tuple[tuple[str, object], ...]:
    names = tuple(state.scope.name for state in checked)
    return ("scopes", names), ("unchecked", unchecked_entries(unchecked))


def _about(tpu: Tpu, code: Code, words: str) -> Refusal:
    members = (("state", tpu.state), ("health", tpu.health), ("reason", tpu.reason), ("ending", tpu.ending))
    return Refusal(code, f"{tpu.name!r} {words}", tpu.name, members)


def _candidate(tpu: Tpu) -> dict[str, object]:
    return {"name": tpu.name, **asdict(Place.of(tpu)), "status": tpu.status}


def _with(place: Place) -> str:
    return f" with {_describe_place(place)}" if place != Place() else ""


def _describe_place(place: Place) -> str:
    return ", ".join(f"{field}={value}" for field, value in vars(place).items() if value is not None)


def _scope_names(states: Sequence[ScopeState]) -> str:
    return _first_few((state.scope.name for state in states), ", ")


def _first_few(items: Iterable[str], separator: str) -> str:
    names = list(items)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more

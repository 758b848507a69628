"""Which worker this machine is. Each source allows some ranks, and exactly one must be allowed by all."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ._errors import Ambiguous, InvalidRequest, NotFound, Unavailable
from ._frameworks import HOSTNAMES, SLICE_COUNT, SLICE_ID, WORKER_ID, check_rank
from ._machine import Machine
from ._results import Resolution

_GIVE_RANK = "give --rank (rank= in Python)"


def slice_sizes(found: Resolution, environ: Mapping[str, str]) -> list[int]:
    """How many workers each slice has. A bare list of addresses is divided by MEGASCALE_NUM_SLICES."""
    total = len(found.endpoints)
    if not total:
        raise InvalidRequest(f"{found.master or 'local'!r:.80} has no workers. Give a TPU's name.")
    if found.slices:
        return [each["worker_count"] for each in found.slices]
    count = whole_number(environ, SLICE_COUNT) or 1
    one_slice = len(environ.get(HOSTNAMES, "").strip(", ").split(",")) == total > 1
    if count > 1 and (total % count or one_slice):
        raise Unavailable(
            f"{SLICE_COUNT} is {count}, but the {total} addresses given are not that many whole slices. "
            f"List the workers of every slice, or unset {SLICE_COUNT}."
        )
    return [total // count] * count


def own_rank(
    hosts: Sequence[str],
    sizes: Sequence[int],
    given: int | None,
    machine: Machine,
    environ: Mapping[str, str],
) -> int:
    """`given` takes the place of the variables. Like them, it may not contradict the machine's addresses."""
    matched = machine.matches(hosts)
    source, claimed = _claim(sizes, given, environ)
    allowed = claimed & matched if matched else claimed
    if len(allowed) == 1:
        return min(allowed)
    if not allowed:
        fix = "Correct or drop the rank" if given is not None else f"Correct or unset that, or {_GIVE_RANK}"
        raise Ambiguous(
            f"This machine's address or host name makes it rank {_either(matched)}, "
            f"but {source} makes it rank {_either(claimed)}. {fix}."
        )
    variables = WORKER_ID if len(sizes) == 1 else f"{WORKER_ID} and {SLICE_ID}"
    if matched or source:
        raise Ambiguous(f"This machine could be rank {_either(allowed)}. Set {variables}, or {_GIVE_RANK}.")
    raise NotFound(
        f"This machine ({machine}) is none of the TPU's {len(hosts)} workers ({hosts[0]}, ...). Run this on "
        f"a worker. In a container with a network of its own, set {variables}, or {_GIVE_RANK}."
    )


def _claim(sizes: Sequence[int], given: int | None, environ: Mapping[str, str]) -> tuple[str, set[int]]:
    """What says which rank this is, if anything does, and the ranks that it allows."""
    if given is not None:
        check_rank(given, sum(sizes))
        return "the rank given", {given}
    worker = whole_number(environ, WORKER_ID)
    index = (
        whole_number(environ, SLICE_ID) if len(sizes) > 1 else None
    )  # one slice of a larger job may run alone
    said = {WORKER_ID: worker, SLICE_ID: index}
    source = " with ".join(f"{name}={value}" for name, value in said.items() if value is not None)
    positions = ((each, within) for each, size in enumerate(sizes) for within in range(size))
    ranks = {rank for rank, at in enumerate(positions) if index in (None, at[0]) and worker in (None, at[1])}
    if not ranks:
        raise InvalidRequest(
            f"{source} is out of range: workers count from 0 to {max(sizes) - 1} within a slice, and slices "
            f"from 0 to {len(sizes) - 1}. Correct or unset that, or {_GIVE_RANK}."
        )
    return source, ranks


def whole_number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if text and not re.fullmatch(r"[0-9]{1,9}", text):
        raise InvalidRequest(f"{name} is {text!r:.80}. Set it to a whole number, or unset it.")
    return int(text) if text else None


def _either(ranks: set[int]) -> str:
    return " or ".join([*map(str, sorted(ranks)[:4]), *["another"] * (len(ranks) > 4)])

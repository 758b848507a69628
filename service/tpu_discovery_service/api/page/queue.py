"""What the queue page shows: one row for each request, the oldest first."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from tpu_discovery._rules.times import unix_seconds

from ...fleet.tpu import Status, Tpu


@dataclass(frozen=True)
class QueuedRequest:
    tpu: Tpu
    """Its first slice."""
    slices: int
    chips: int
    requested: float


def waiting(tpus: Iterable[Tpu]) -> list[QueuedRequest]:
    """One that has addresses has left the queue, whatever it does now."""
    return _requests(
        t for t in tpus if t.status is Status.NOT_READY and not (t.ending or t.due or t.by_address)
    )


def ended(tpus: Sequence[Tpu]) -> list[QueuedRequest]:
    """A request that has lost only some of its slices has not ended."""
    alive = {_key(tpu) for tpu in tpus if tpu.status is not Status.GONE}
    return _requests(tpu for tpu in tpus if not (tpu.finished or _key(tpu) in alive))


def _key(tpu: Tpu) -> Hashable:
    return tpu.source, tpu.group or tpu.name, tpu.group_key


def _requests(tpus: Iterable[Tpu]) -> list[QueuedRequest]:
    groups: dict[Hashable, list[Tpu]] = {}
    for tpu in tpus:
        if tpu.notices.requested:
            groups.setdefault(_key(tpu), []).append(tpu)
    requests = (
        QueuedRequest(
            own[0], len(own), sum(tpu.chips or 0 for tpu in own), unix_seconds(own[0].notices.requested) or 0
        )
        for own in groups.values()
    )
    return sorted(requests, key=lambda request: (request.requested, request.tpu.name))

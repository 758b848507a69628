"""From a run of answers, perhaps of replicas that disagree, to a TPU's changes in order."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

from ._errors import Gone, NotFound, Unavailable
from ._polling import Outcome, Poll, Sighting
from ._results import Change, Resolution


class Watch:
    def __init__(self, poll: Poll, name: str, generation: str | None, age: float) -> None:
        """`generation` is one that the caller knows, from a listing that is at least `age` seconds old."""
        self._poll = poll
        self._name = name
        self._generation = generation  # of the TPU that was last ready, until its loss is told
        self._existed = generation is not None
        self._told: object = None  # the gist of the last answer that was told
        self._floor = time.monotonic() - age if generation else -math.inf  # its listing is no later
        self._in_outage = False

    def changes(self) -> Iterator[Change]:
        while True:
            seen = self._poll.next()
            if isinstance(seen.outcome, Unavailable):
                yield from self._outage(seen.outcome)
            elif self._is_known(seen.outcome) or seen.earliest >= self._floor:
                yield from self._answer(seen)
            else:
                self._poll.distrust(briefly=seen.latest > self._floor - 1)

    def _outage(self, failure: Unavailable) -> Iterator[Change]:
        # A long poll may be cut or turned away by a service that works. The next request will show.
        if not self._poll.held and not self._in_outage:
            self._in_outage = True
            yield Change(failure)

    def _is_known(self, outcome: Outcome) -> bool:
        if self._told is None:
            return isinstance(outcome, Resolution) and outcome.generation == self._generation
        return _gist(outcome) == self._told

    def _answer(self, seen: Sighting) -> Iterator[Change]:
        if _gist(seen.outcome) != self._told:
            self._told, self._floor = _gist(seen.outcome), max(self._floor, seen.latest)
        elif not self._in_outage:
            return
        self._in_outage = False
        yield from self._tell(seen.outcome)

    def _tell(self, outcome: Outcome) -> Iterator[Change]:
        missing = isinstance(outcome, NotFound)
        lost = isinstance(outcome, Gone) or (missing and self._existed)
        self._existed = self._existed or not missing
        if isinstance(outcome, Resolution):
            if self._generation not in (None, outcome.generation):
                yield Change(self._replaced(outcome), lost=True)
            self._generation = outcome.generation
        elif lost:
            self._generation = None
        yield Change(outcome, lost=lost)

    def _replaced(self, found: Resolution) -> Gone:
        return Gone(
            f"{self._name!r} was recreated or its addresses changed: its generation is {found.generation}, "
            f"not {self._generation}. Use its new addresses.",
            code="replaced",
        )


def _gist(outcome: Outcome) -> object:
    """What makes an answer news. An error's wording does not: it names other TPUs, and varies by replica."""
    if isinstance(outcome, Resolution):
        return outcome
    return outcome.code, outcome.problem.get("state"), outcome.problem.get("health")

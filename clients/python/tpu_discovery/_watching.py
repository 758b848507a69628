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
        self._loss_told = False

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
        """Whether the outcome can be no step back, however old its listing."""
        if isinstance(outcome, Gone) and self._generation and _generation_of(outcome) == self._generation:
            return True
        if self._told is None:
            return isinstance(outcome, Resolution) and outcome.generation == self._generation
        return _gist(outcome) == self._told and not self._is_successor(outcome)

    def _is_successor(self, outcome: Outcome) -> bool:
        return self._generation is not None and _generation_of(outcome) not in (None, self._generation)

    def _answer(self, seen: Sighting) -> Iterator[Change]:
        if _gist(seen.outcome) != self._told or self._is_successor(seen.outcome):
            self._told, self._floor = _gist(seen.outcome), max(self._floor, seen.latest)
        elif not self._in_outage:
            return
        self._in_outage = False
        yield from self._tell(seen.outcome)

    def _tell(self, outcome: Outcome) -> Iterator[Change]:
        missing = isinstance(outcome, NotFound)
        if isinstance(outcome, Gone) or (missing and self._existed):
            yield Change(outcome, lost=not self._loss_told)
            self._existed, self._loss_told, self._generation = True, True, None
            return
        if self._is_successor(outcome):
            yield Change(self._replaced(_generation_of(outcome)), lost=True)
            self._generation = None
        if isinstance(outcome, Resolution):
            self._generation = outcome.generation
        self._existed, self._loss_told = not missing, False
        yield Change(outcome)

    def _replaced(self, generation: object) -> Gone:
        return Gone(
            f"{self._name!r} was recreated or its addresses changed: its generation is {generation}, "
            f"not {self._generation}. Resolve it again.",
            code="replaced",
        )


def _generation_of(outcome: Outcome) -> object:
    return outcome.generation if isinstance(outcome, Resolution) else outcome.problem.get("generation")


def _gist(outcome: Outcome) -> object:
    """What makes an answer news. An error's wording does not: it names other TPUs, and varies by replica."""
    if isinstance(outcome, Resolution):
        return outcome
    return outcome.code, outcome.problem.get("state"), outcome.problem.get("health")

"""Ties a view's answer to the question that it put to the snapshot, so that the front can keep it."""

from collections.abc import Callable
from typing import TypeVar

from flask import request

from ..cache.refresher import Refresher
from ..fleet.finding import Code, Finding, Refusal
from ..fleet.snapshot import Snapshot
from ..front.contract import NOTE, Note, Standing
from .problems import Refused

T = TypeVar("T")
Question = Callable[[Snapshot, float], Finding[T]]

_PASSING = (Code.NOT_FOUND, Code.NOT_READY, Code.UNHEALTHY, Code.UNAVAILABLE, Code.UPSTREAM_DENIED)


def note() -> Note:
    found: Note = request.environ.setdefault(NOTE, Note())
    return found


def ask(refresher: Refresher, question: Question[T], *, keep: bool = True) -> T:
    """Return the outcome, or raise Refused. To `keep`, a view must render from that and the URL alone."""
    snapshot, now = refresher.store.snapshot, refresher.store.clock()
    finding = question(snapshot, now)
    basis = _Basis(refresher, question, finding, snapshot, now)
    note().basis, note().standing = basis if keep else None, basis.latest
    if isinstance(finding.outcome, Refusal):
        note().passing = finding.outcome.code in _PASSING
        raise Refused(finding.outcome, finding.rests_on)
    return finding.outcome


class _Basis:
    """Puts the question again once a snapshot is new or time is up. It keeps no TPU alive."""

    __slots__ = (
        "_exact",
        "_hints",
        "_key",
        "_missed_in",
        "_question",
        "_refresher",
        "_same",
        "_serial",
        "latest",
    )

    def __init__(
        self,
        refresher: Refresher,
        question: Question[object],
        finding: Finding[object],
        snapshot: Snapshot,
        now: float,
    ) -> None:
        self._refresher = refresher
        self._question = question
        self._key, self._hints = finding.key, finding.hints
        self._adopt(finding, snapshot, now)

    def standing(self, now: float) -> Standing | None:
        snapshot = self._refresher.store.snapshot
        if snapshot.serial != self._serial or now >= self.latest.until:
            self._adopt(self._question(snapshot, now), snapshot, now)
        return self.latest if self._exact else None

    def outdated(self, now: float) -> bool:
        self.standing(now)
        return not self._same

    def missing(self, now: float) -> bool:
        self.standing(now)
        return self.latest.miss

    def ask_early(self) -> Callable[[], bool] | None:
        return self._refresher.ask_early(self._missed_in)

    def _adopt(self, finding: Finding[object], snapshot: Snapshot, now: float) -> None:
        states = finding.rests_on
        self._same = finding.key == self._key
        self._exact = self._same and finding.hints == self._hints
        self._serial = snapshot.serial
        self._missed_in = finding.missed_in
        self.latest = Standing(
            since=min((state.listing.started for state in states if state.listing), default=None),
            # The front reads its clock before the snapshot, so a failure may seem to lie just ahead.
            stale_at=min(
                (min(snapshot.stale_at(s), now) if s.failure else snapshot.stale_at(s) for s in states),
                default=now,
            ),
            until=min(finding.until, snapshot.next_change(now)),
            miss=bool(finding.missed_in),
        )

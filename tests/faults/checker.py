"""Holds each answer against the history. docs/reliability.md states the rules."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from operator import attrgetter, itemgetter

from .history import ABSENT, GONE, NOT_READY, READY, overlaps
from .records import CLIENT, NO_REPLY

_FALSE = {ABSENT: "false_404", NOT_READY: "false_409", GONE: "false_410"}
_SINCE, _UNTIL = attrgetter("since"), attrgetter("until")
_EXAMPLES = 3  # kept for each rule
_OVERRUN = 2.0  # seconds by which a listing may outlast its deadline on a busy machine


class Checker:
    """Give it the replicas' own streams first: they show when a `Client` call had to succeed."""

    def __init__(self, history, timing):
        self.violations = Counter()
        self.examples = defaultdict(list)
        self._history = history
        self._max_stale = timing.max_stale
        self._oldest_fresh = timing.overdue + timing.deadline + _OVERRUN
        self._held = defaultdict(lambda: defaultdict(list))
        """By name and replica, the spans in which that replica is known to have had a usable listing."""

    def check(self, replica, answers):
        """`answers` is one stream, in which a name is asked again only after its last call has ended."""
        reached = Counter()
        for answer in answers:
            if answer.failed:
                rule = self._failure(replica, answer)
            else:
                rule = self._content(replica, answer, reached) or self._headers(replica, answer)
                if replica != CLIENT and answer.status != ABSENT and answer.age is not None:
                    self._note_listing(replica, answer)
            if rule:
                self.violations[rule] += 1
                if len(self.examples[rule]) < _EXAMPLES:
                    self.examples[rule].append((replica, answer))

    def _content(self, replica, answer, reached):
        if answer.status != READY and answer.status not in _FALSE:
            return "unexpected_status"
        oldest = answer.sent - self._max_stale
        if answer.age is not None:
            oldest = max(oldest, answer.sent - answer.age - 1)  # Age is rounded down
        versions = self._history.versions[answer.name]
        fitting = [
            index
            for index in _during(versions, oldest, answer.received)
            if versions[index].status == answer.status and versions[index].endpoints == answer.endpoints
        ]
        if not fitting:
            return _FALSE.get(answer.status) or self._wrong_addresses(answer, versions)
        if replica == CLIENT:  # a call may go to either replica, and one may lag
            return None
        if fitting[-1] < reached[answer.name]:
            return "stepped_back"
        reached[answer.name] = fitting[bisect_left(fitting, reached[answer.name])]
        return None

    def _wrong_addresses(self, answer, versions):
        past = [each for each in versions if each.status == READY and each.since <= answer.received]
        ends = [each.until for each in past if each.endpoints == answer.endpoints]
        if ends:
            return "past_max_stale" if ends[-1] < answer.sent - self._max_stale else "older_than_age"
        workers = sorted(answer.endpoints)
        return "reordered" if any(sorted(each.endpoints) == workers for each in past) else "never_true"

    def _headers(self, replica, answer):
        if answer.age is None:  # the client's errors do not carry it
            return None if replica == CLIENT and answer.status != READY else "no_age"
        if answer.status == ABSENT:  # its Age may be that of a failing listing of queued resources
            return None
        if answer.age > self._max_stale + answer.received - answer.sent:
            return "past_max_stale"
        if answer.stale or answer.age <= self._oldest_fresh or replica == CLIENT:
            return None
        # A listing that was frozen midway ends late, and is fresh for all its age.
        frozen = overlaps(self._history.down, replica, answer.sent - answer.age - 1, answer.received)
        return None if frozen else "not_marked_stale"

    def _note_listing(self, replica, answer):
        expires = answer.sent - answer.age - 1 + self._max_stale  # at the earliest
        for span in self._history.wiped:
            if span.replica == replica and answer.sent <= span.until:
                expires = min(expires, span.since)
        spans = self._held[answer.name][replica]
        if spans and answer.received <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], expires)
        elif answer.received < expires:
            spans.append([answer.received, expires])

    def _failure(self, replica, answer):
        if replica == CLIENT:
            able = (self._up(each, answer) and self._knows(each, answer) for each in self._held[answer.name])
            return "failed_call" if any(able) else None
        if answer.status == NO_REPLY:
            return "no_reply" if self._up(replica, answer) else None
        return "listing_dropped" if self._knows(replica, answer) else None

    def _up(self, replica, answer):
        return not overlaps(self._history.down, replica, answer.sent, answer.received)

    def _knows(self, replica, answer):
        """Whether the replica had a usable listing with this name in it, throughout the call."""
        versions = self._history.versions[answer.name]
        recent = _during(versions, answer.sent - self._max_stale, answer.received)
        if any(versions[index].status == ABSENT for index in recent):
            return False  # a stale listing that lacks the name rightly gives 503
        spans = self._held[answer.name][replica]
        index = bisect_right(spans, answer.sent, key=itemgetter(0))
        return index > 0 and answer.received <= spans[index - 1][1]


def _during(versions, since, until):
    return range(bisect_left(versions, since, key=_UNTIL), bisect_right(versions, until, key=_SINCE))

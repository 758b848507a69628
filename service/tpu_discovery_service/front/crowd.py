"""What all connections share, and the limits on them as a whole."""

import heapq
from dataclasses import dataclass, field
from typing import Protocol

from .front import Front
from .policy import Policy

_MOST_BULKY = 1024  # connections with more than a few KiB of an unfinished request: 64 MiB at worst


class Member(Protocol):
    deadline: float
    quiet_since: float
    """Infinite while a reply is being made."""

    def end(self) -> None: ...

    def abort(self) -> None: ...


@dataclass
class Crowd:
    front: Front
    policy: Policy
    now: float
    """The loop's time at the last tick, which is exact enough for deadlines."""
    open: dict[Member, None] = field(default_factory=dict)
    """In order of arrival, as is the next."""
    _bulky: dict[Member, None] = field(default_factory=dict)

    def admit(self, member: Member) -> None:
        """At the limit, close the longest quiet. To refuse newcomers would shut out probes."""
        most = self.policy.max_connections
        if len(self.open) >= most:
            for each in heapq.nsmallest(most // 100 + 1, self.open, key=lambda each: each.quiet_since):
                self._expel(each)
        self.open[member] = None

    def leave(self, member: Member) -> None:
        self.open.pop(member, None)
        self._bulky.pop(member, None)

    def note_bulk(self, member: Member, *, bulky: bool) -> None:
        if not bulky:
            self._bulky.pop(member, None)
            return
        self._bulky[member] = None
        if len(self._bulky) > _MOST_BULKY:
            self._expel(next(iter(self._bulky)))

    def sweep(self, now: float) -> None:
        """One sweep a second costs less than a timer for each request."""
        self.now = now
        for member in [each for each in self.open if each.deadline < now]:
            self._expel(member)

    def _expel(self, member: Member) -> None:
        self.leave(member)
        member.abort()

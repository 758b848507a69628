"""Counts what the answers of each episode show, to prove that its fault took effect."""

from bisect import bisect_right
from collections import Counter

from .fleet import CHURNING
from .records import CLIENT, NO_REPLY

_SILENCE = 3.0  # seconds


class Symptoms:
    def __init__(self, episodes):
        self.by_episode = [Counter() for _ in episodes]
        self.totals = Counter()
        self._starts = [episode.since for episode in episodes]

    def counting(self, replica, answers):
        """Pass the answers on."""
        caller = CLIENT if replica == CLIENT else "raw"
        last = {}
        for answer in answers:
            self.totals[caller, answer.status] += 1
            self.totals["stale"] += answer.stale and answer.status == 200
            seen = self.by_episode[max(bisect_right(self._starts, answer.received) - 1, 0)]
            seen["answers"] += answer.status != NO_REPLY
            if replica == CLIENT:
                seen["client calls"] += 1
                seen["client failures"] += answer.failed
            elif answer.status == NO_REPLY or answer.received - answer.sent > _SILENCE:
                seen["silence"] += 1
            elif answer.name not in CHURNING:  # those change with or without a fault
                seen["stale" if answer.stale and answer.status == 200 else str(answer.status)] += 1
                if answer.endpoints:
                    seen["moved"] += last.get(answer.name, answer.endpoints) != answer.endpoints
                    last[answer.name] = answer.endpoints
            yield answer

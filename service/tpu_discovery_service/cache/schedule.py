"""When one scope is next listed. This is what bounds the load on upstream."""

import math
import random

EARLY_GAP = 1.0  # seconds between two early refreshes of a scope
NEWS_GAP = 0.1  # seconds from a refresh to the next, for a source that watches and has news
MOST_INTERVALS = 6  # the longest back-off
MISS_BURST = 3  # early refreshes that misses can save up, at one for each interval


class Schedule:
    """Not thread-safe: the poller's lock guards it."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._regular = -math.inf
        self._last_early = -math.inf
        self._early_wanted = False
        self._was_early = False
        self._budget_full_at = -math.inf
        self._failures = 0
        self._news = False
        self._rested = -math.inf

    @property
    def due(self) -> float:
        if self._news:
            return min(self._regular, self._rested)
        return min(self._regular, self._last_early + EARLY_GAP) if self._early_wanted else self._regular

    @property
    def backing_off(self) -> bool:
        return self._failures > 0

    def ask_early(self) -> bool:
        """Bring the next refresh forward, unless the scope is backing off."""
        self._early_wanted = not self._failures
        return self._early_wanted

    def ask_for_miss(self, now: float) -> bool:
        """The same, paid from the misses' budget. To share a refresh that is already wanted is free."""
        if self._early_wanted:
            return True
        if self._failures or self._budget_full_at - now > (MISS_BURST - 1) * self._interval:
            return False
        self._budget_full_at = max(self._budget_full_at, now) + self._interval
        return self.ask_early()

    def hear_news(self) -> None:
        """Reading a source that watches asks nothing of upstream, so back-off does not apply."""
        self._news = True

    def begin(self, now: float) -> None:
        self._news = False
        self._was_early = now < self._regular
        if self._was_early:
            self._last_early = now
        self._early_wanted = False

    def end(self, now: float, *, failed: bool) -> None:
        self._failures = min(self._failures + 1, MOST_INTERVALS) if failed else 0
        self._rested = now + NEWS_GAP
        self._early_wanted &= not failed
        intervals = min(2**self._failures, MOST_INTERVALS)
        # Jitter keeps replicas out of step. It only shortens, so the stated bounds hold. After an early
        # refresh there is none, so that under endless misses their refresh takes the regular one's place.
        jitter = 1.0 if self._was_early else random.uniform(0.9, 1.0)
        self._regular = now + self._interval * intervals * jitter

"""Finds what another replica has already written to a shared file.

It compares positions in the file, and not times, since a clock may be set back or differ between replicas.
"""

import secrets
import sqlite3
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cachetools import LRUCache

from .events import Sighting
from .tracker import Tracked

_MOST_MARKS = 1000
_MOST_CLAIMED = 100_000


class Duplicates:
    """For one writer and one database."""

    def __init__(self, opened_at: int, clock: Callable[[], float]) -> None:
        """The events up to position `opened_at` are already part of what this writer knows."""
        self.writer = secrets.token_hex(4)
        self._opened_at = opened_at
        self._clock = clock
        self._marks: deque[tuple[float, int]] = deque(
            maxlen=_MOST_MARKS
        )  # a time, and the last position then
        # The rows of others that stand for an event of ours. Each stands for only one.
        self._claimed: LRUCache[int, None] = LRUCache(_MOST_CLAIMED)
        self._claiming: set[int] = set()

    @contextmanager
    def writing(self, sql: sqlite3.Connection) -> Iterator[None]:
        """Put this around each transaction. One that fails claims nothing."""
        self._claiming = set()
        last = sql.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()[0]
        if not self._marks or self._marks[-1][1] != last:
            self._marks.append((self._clock(), last))
        yield
        self._claimed.update(dict.fromkeys(self._claiming))

    def claim(self, sql: sqlite3.Connection, sighting: Sighting) -> int | None:
        """Return the position of another writer's record of this event, if it has one."""
        event, recent = sighting.event, self._position_at(sighting.not_before)
        causes = sighting.cause, *sighting.aliases
        query = f"SELECT seq, writer FROM events WHERE +seq > ? AND cause IN ({', '.join('?' * len(causes))})"
        found = self._unclaimed(sql.execute(query, (0 if sighting.once else recent, *causes)))
        if not found and sighting.aliases and sighting.created:
            # One replica may know only the node, and another only its request.
            query = (
                'SELECT seq, writer FROM events WHERE name = ? AND tpu = ? AND "group" IS ? AND seq > ? '
                "AND type IN ('preempted', 'failed') AND +time > ?"
            )
            values = event.name, sighting.tpu, event.group, recent, sighting.created + 1
            found = self._unclaimed(sql.execute(query, values))
        if found:
            self._claiming.add(found)
        return found

    def is_behind(self, sql: sqlite3.Connection, tracked: Tracked) -> bool:
        """Whether another writer has seen a later event of this TPU, so that what it saved must stay."""
        query = (
            'SELECT seq, writer FROM events WHERE name = ? AND tpu = ? AND "group" IS ? AND seq > ? '
            "AND +cause != '' ORDER BY seq DESC LIMIT 1"
        )
        tpu = tracked.life.tpu
        return bool(
            self._unclaimed(sql.execute(query, (tpu.name, tracked.name_hash, tpu.group, self._opened_at)))
        )

    def uncounted_since(self, sql: sqlite3.Connection, sighting: Sighting) -> float | None:
        """Return the start of the sighting's time of being ready, less what another writer has counted."""
        if not sighting.ready_since:
            return None
        event = sighting.event
        query = (
            "SELECT coalesce(max(+time), 0) FROM events WHERE name = ? AND tpu = ? AND ready_since "
            "AND writer != ? AND (seq > ? OR +time <= ?)"
        )
        values = event.name, sighting.tpu, self.writer, self._opened_at, event.time
        counted: float = sql.execute(query, values).fetchone()[0]
        return min(max(sighting.ready_since, counted), event.time)

    def _unclaimed(self, rows: Iterable[tuple[int, str]]) -> int | None:
        """The first of these rows that comes after all that stand for an earlier event of ours."""
        found = None
        for position, writer in sorted(rows, reverse=True):
            if writer == self.writer or position in self._claimed or position in self._claiming:
                break
            found = position
        return found

    def _position_at(self, time: float) -> int:
        """A position up to which every event was written by this time."""
        index = bisect_right(self._marks, time, key=lambda mark: mark[0])
        return self._marks[index - 1][1] if index else self._opened_at

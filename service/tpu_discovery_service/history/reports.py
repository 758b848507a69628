"""Adds up the history: preemptions, time in the queue, time to preemption and ready chip-hours."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ..fleet.tpu import Tpu
from .database import MEASURED, Database
from .events import EventFilter, EventType

COLUMNS = {"zone": "zone", "type": "accelerator_type", "project": "project"}
"""The values of `by`, other than label=KEY, and the field that each groups by."""


@dataclass
class Durations:
    count: int = 0
    total: float = 0
    longest: float = 0

    def add(self, count: int, total: float, longest: float | None) -> None:
        self.count += count
        self.total += total
        self.longest = max(self.longest, longest or 0)


@dataclass
class Totals:
    preemptions: int = 0
    ready_chip_seconds: float = 0
    in_queue: Durations = field(default_factory=Durations)
    to_preemption: Durations = field(default_factory=Durations)


def report(database: Database, wanted: EventFilter, by: str) -> tuple[dict[str | None, Totals], Totals]:
    """Return the totals for each value of `by`, and for all. The filter must have no names or types."""
    groups: defaultdict[str | None, Totals] = defaultdict(Totals)
    whole = Totals()
    conditions, values = database.conditions(wanted, ready_times=True)
    label = by.removeprefix("label=")
    # Grouping in the index's order needs no sort. For a label, LIMIT makes SQLite sort only these few values.
    limit, grouping = ("", "zone, accelerator_type, project") if by in COLUMNS else ("LIMIT -1", "key")
    # An event after `until` may end a time of being ready that began before it.
    rows = database.rows(
        f"""
        SELECT key, sum(preempted), total(chip_seconds),
            count(queued), total(queued), max(queued), count(ran), total(ran), max(ran)
        FROM (
            SELECT {COLUMNS.get(by) or _label(label)} AS key, zone, accelerator_type, project,
                type = 'preempted' AND time < :until AS preempted,
                ready_chips * max(0, min(time, :until) - max(ready_since, :since)) AS chip_seconds,
                CASE WHEN time < :until THEN queue_seconds END AS queued,
                CASE WHEN time < :until THEN run_seconds END AS ran
            FROM events INDEXED BY measured WHERE time >= :since AND {MEASURED} AND {conditions} {limit}
        )
        GROUP BY {grouping}
        """,
        values | {"label": label, "path": f'$."{label}"'},
    )
    for key, preemptions, chip_seconds, *durations in rows:
        for totals in (groups[key], whole):
            totals.preemptions += preemptions
            totals.ready_chip_seconds += chip_seconds
            totals.in_queue.add(*durations[:3])
            totals.to_preemption.add(*durations[3:])
    # A TPU that is still ready counts for as long as its scope has been seen.
    listed, until = database.listed(), min(wanted.until, time.time())
    for tracked in database.tracked():
        tpu, since = tracked.life.tpu, tracked.life.ready_since
        if since and tracked.origin in database.origins and wanted.tpus.passes(tpu):
            seconds = min(listed.get(tracked.scopes[0], 0), until) - max(since, wanted.since)
            for totals in (groups[_key(tpu, by)], whole) if seconds > 0 else ():
                totals.ready_chip_seconds += seconds * (tpu.chips or 0)
    return {key: totals for key, totals in groups.items() if totals != Totals()}, whole


def preemptions_by_day(database: Database, wanted: EventFilter) -> dict[tuple[str | None, str], int]:
    """Count the preemptions for each zone and UTC date. The filter's types do not count."""
    conditions, values = database.conditions(replace(wanted, types=frozenset([EventType.PREEMPTED])))
    rows = database.rows(
        "SELECT zone, date(CAST(min(time) AS INTEGER), 'unixepoch'), count(*) "
        f"FROM events INDEXED BY measured WHERE time >= :since AND time < :until AND {MEASURED} "
        f"AND {conditions} GROUP BY zone, CAST(time / 86400 AS INTEGER)",
        values,
    )
    return {(zone, day): count for zone, day, count in rows}


def _label(key: str) -> str:
    """A JSON path is twice as fast, but SQLite's releases differ on escapes in one."""
    if re.fullmatch("[A-Za-z0-9_./-]+", key):
        return "json_extract(labels, :path)"
    return "(SELECT value FROM json_each(labels) WHERE key = :label)"


def _key(tpu: Tpu, by: str) -> str | None:
    key: str | None = (
        getattr(tpu, COLUMNS[by]) if by in COLUMNS else dict(tpu.labels).get(by.removeprefix("label="))
    )
    return key

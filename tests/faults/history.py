"""What was true in the emulator, and what was done to the replicas.

Every time in this suite is from `time.monotonic`, which on Linux is one clock for all processes.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

READY, ABSENT, NOT_READY, GONE = 200, 404, 409, 410


@dataclass
class Version:
    """One state of a name. The times enclose the changes that began and ended it, so neighbours overlap."""

    status: int
    endpoints: tuple[str, ...]
    since: float
    until: float = math.inf


class Span(NamedTuple):
    replica: str
    since: float
    until: float


class Episode(NamedTuple):
    kind: str
    since: float
    until: float


@dataclass
class History:
    versions: dict[str, list[Version]] = field(default_factory=lambda: defaultdict(list))
    episodes: list[Episode] = field(default_factory=list)
    down: list[Span] = field(default_factory=list)
    """A replica was killed, restarting or frozen."""
    wiped: list[Span] = field(default_factory=list)
    """A replica restarted with a disk copy that it may refuse."""

    def change(self, name, status, endpoints, began, ended):
        """Note a change that took effect at some moment from `began` to `ended`."""
        versions = self.versions[name]
        if versions:
            versions[-1].until = ended
        versions.append(Version(status, tuple(endpoints), began))

    def kind_at(self, moment):
        return next((each.kind for each in reversed(self.episodes) if each.since <= moment), "start")


def overlaps(spans, replica, since, until):
    return any(span.replica == replica and span.since <= until and since <= span.until for span in spans)

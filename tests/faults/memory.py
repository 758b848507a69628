"""Samples each worker's resident memory, and judges whether it stays flat."""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

_GAP = 0.5  # seconds between samples
_SHORTEST_LIFE = 20.0  # seconds; a shorter one is mostly warm-up
_ALLOWED_GROWTH = 4.0  # MiB


class Life(NamedTuple):
    """One worker, from start to end. Sizes are medians in MiB, of its second and its last fifth."""

    replica: str
    seconds: float
    early: float
    late: float

    @property
    def flat(self):
        return self.late - self.early <= _ALLOWED_GROWTH


class Memory:
    def __init__(self):
        self.samples = defaultdict(list)

    def watch(self, replicas, stop, seconds):
        for _ in range(int(seconds / _GAP)):
            if stop.wait(_GAP):
                return
            for replica in replicas:
                if (pid := replica.worker) and (size := _resident(pid)):
                    self.samples[replica.name, pid].append((time.monotonic(), size))

    def lives(self):
        """Those long enough to judge."""
        for (replica, _), samples in self.samples.items():
            times, sizes = zip(*samples, strict=True)
            if (seconds := times[-1] - times[0]) >= _SHORTEST_LIFE:
                fifth = len(sizes) // 5
                yield Life(replica, seconds, median(sizes[fifth : 2 * fifth]), median(sizes[-fifth:]))


def _resident(pid):
    with contextlib.suppress(OSError):  # it was just killed
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return None

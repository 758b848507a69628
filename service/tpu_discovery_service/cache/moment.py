"""A time that means something after a restart."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Moment:
    wall: float
    monotonic: float
    boot: str
    """Monotonic times compare only within one boot. Empty where the system does not name its boots."""

    @classmethod
    def ago(cls, seconds: float) -> Self:
        try:
            boot = _BOOT_ID.read_text().strip()
        except OSError:
            boot = ""
        return cls(time.time() - seconds, time.monotonic() - seconds, boot)

    def age(self) -> float | None:
        """By the clock that says more, since one may have been set back. None if it lies ahead."""
        now = self.ago(0)
        if not self.wall <= now.wall:
            return None
        same_boot = self.boot and self.boot == now.boot
        return max(now.wall - self.wall, now.monotonic - self.monotonic if same_boot else 0)


def date_of(wall: float) -> str:
    """Written like a TPU's `created`, so that the two compare as text."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(wall))

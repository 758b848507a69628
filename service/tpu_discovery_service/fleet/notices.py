"""Notices: what is going to happen to a TPU, and what has. None affects its status, addresses or generation.

Times are RFC 3339 in UTC, to the second, so they compare as text. Field names are part of the disk format.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tpu_discovery._rules.times import parse_time


@dataclass(frozen=True, slots=True)
class Maintenance:
    """An announced maintenance window. `type` and `status` are upstream's words."""

    start: str | None = None
    end: str | None = None
    type: str | None = None
    status: str | None = None


@dataclass(frozen=True, slots=True)
class Symptom:
    """A fault that Google has seen on a worker, such as OUT_OF_MEMORY."""

    type: str
    time: str | None = None
    worker: str | None = None
    details: str | None = None


@dataclass(frozen=True, slots=True)
class Notices:
    maintenance: Maintenance | None = None
    ends_at: str | None = None
    """The planned end of a flex-start or timed run."""
    symptoms: tuple[Symptom, ...] = ()
    requested: str | None = None
    """When it entered the queue."""


NO_NOTICES = Notices()


def merge(notices: Iterable[Notices]) -> Notices:
    """Combine the notices of several hosts, slices or listings. The earliest of each kind counts."""
    given = [each for each in dict.fromkeys(notices) if each != NO_NOTICES]
    if len(given) <= 1:
        return given[0] if given else NO_NOTICES
    windows = (each.maintenance for each in given if each.maintenance)
    return Notices(
        maintenance=min(windows, key=lambda w: (w.status != "ONGOING", w.start or "9999"), default=None),
        ends_at=min((each.ends_at for each in given if each.ends_at), default=None),
        symptoms=tuple(symptom for each in given for symptom in each.symptoms),
        requested=min((each.requested for each in given if each.requested), default=None),
    )


def to_utc(text: str | None) -> str | None:
    """Rewrite an RFC 3339 time in UTC, to the second. Return None if it is missing or malformed."""
    time = parse_time(text)
    return f"{time.replace(tzinfo=None).isoformat(timespec='seconds')}Z" if time else None

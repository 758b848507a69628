"""Durations and timestamps, as every flag, parameter and answer writes them."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from time import gmtime, strftime

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhdw])"


def duration_seconds(text: str) -> float | None:
    """Return the length of a duration such as `90m` or `1h30m`, or None for any other text."""
    if not re.fullmatch(f"(?:{_PART}){{1,5}}", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def duration(text: str) -> float:
    """Return the seconds in a duration or a bare number, or raise ValueError. The caller checks the range.

    This is the `type` of every flag that takes a length of time.
    """
    seconds = duration_seconds(text)
    return float(text) if seconds is None else seconds


def parse_time(text: str | None) -> datetime | None:
    """Return an RFC 3339 time in UTC, or None for any other text. A time with no offset is in UTC."""
    try:
        time = datetime.fromisoformat((text or "").upper().replace("Z", "+00:00"))  # Python 3.9 reads no Z
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None


def format_time(seconds: float) -> str:
    """Return a Unix time in RFC 3339, in UTC and to the second."""
    return strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(seconds))


def unix_seconds(text: str | None) -> float | None:
    time = parse_time(text)
    return None if time is None else time.timestamp()

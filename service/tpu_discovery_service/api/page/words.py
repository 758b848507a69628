"""How the pages put states and lengths of time."""

from ...fleet.queued_resource import queued_as
from ...fleet.tpu import Status, Tpu
from ...history.events import Event

_WORKING = ("ready", "active", "running")  # upstream's words, which mislead beside any other status


def spaced(code: str) -> str:
    return code.replace("_", " ")


def why(subject: Tpu | Event) -> str:
    """What the status or the event's type leaves out: upstream's state or health, and the reason."""
    state, reason = subject.state, subject.reason
    if isinstance(subject, Event):
        said = spaced(subject.type)
    else:
        said = spaced(subject.status)
        state = subject.health or state if subject.status is Status.UNHEALTHY else state
    state = spaced(state).lower()
    plain = subject.status is Status.READY or state in (said, *_WORKING) or said == "removed"
    plain = plain or (reason or "").lower().startswith(state)
    if reason == queued_as(subject.group):
        reason = None
    return ": ".join(filter(None, (None if plain else state, reason)))


def duration(seconds: float) -> str:
    days, minutes = divmod(max(0, int(seconds)) // 60, 1440)
    hours, minutes = divmod(minutes, 60)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes or '< 1'} min"

"""Decides which events lie between what was last known of a TPU and what is listed now.

An ending is recorded only if a listing showed its cause. That a TPU is being deleted seldom shows one,
since a lost TPU has to be deleted too.
"""

from dataclasses import dataclass, replace

from tpu_discovery._rules.times import unix_seconds

from ..fleet.tpu import BY_GOOGLE, Api, Ending, Status, Tpu
from .events import EventType

_WORKING = (Status.READY, Status.UNHEALTHY)
# States, of Compute Engine and then Kubernetes, in which a TPU that lacks workers may never have had them.
_FORMING = ("INCOMPLETE", "ACTIVATING", "PENDING", "PROVISIONING", "STAGING", "Pending", "Incomplete")


@dataclass(frozen=True, kw_only=True)
class Life:
    """What is remembered of one TPU. It is saved as JSON: rename no field, and give a new one a default."""

    tpu: Tpu
    """As it was last served, without its workers."""
    request: str | None = None
    """The uid of its queued resource's placeholder."""
    requested: str | None = None
    """When that queued resource was created."""
    announced: str | None = None
    """The last `request` of this name that is accounted for, or empty. Any other gives `requested`.

    None if its request, whichever it is, may be older than the history.
    """
    request_waited: bool = False
    """That queued resource had yet to deliver when it was last listed."""
    node: str | None = None
    """Differs for a TPU that was created again under this name. None while it is only a placeholder."""
    machines: str | None = None
    """Its generation when it last had all its workers."""
    never_ready: bool = False
    """It, or its request, is known not to have been ready yet."""
    taken_early: bool = False
    """Google is taking it, perhaps before it was ready. Its request has yet to say which, and why."""
    ended: bool = False
    last_ending: Ending | None = None
    """Kept until it works again, so that a loss whose signs come and go counts once."""
    window: tuple[str | None, ...] | None = None
    """The last maintenance window that was announced."""
    queued_at: float | None = None
    """Set until it first becomes ready."""
    started_at: float | None = None
    """When it first became ready, since it was created or last ended."""
    lasted: float | None = None
    """Once it is gone or has ended: the seconds from `started_at` until then, if both are known."""
    ready_since: float | None = None


@dataclass(frozen=True, kw_only=True)
class Listed:
    """What the listings say of one TPU."""

    tpu: Tpu
    """Without its workers."""
    has_addresses: bool
    is_placeholder: bool
    request: Tpu | None
    """The placeholder of its queued resource, if that can be listed."""

    @property
    def node(self) -> str | None:
        # A Compute Engine slice's uid changes whenever its hosts do.
        own = self.tpu.created if self.tpu.api is Api.COMPUTE else self.tpu.uid
        return None if self.is_placeholder else own

    @property
    def request_waits(self) -> bool:
        return self.request is not None and self.request.status is Status.NOT_READY and not self.request.due


def advance(
    old: Life | None, listed: Listed, now: float, *, watched: bool, timely: bool
) -> tuple[Life, list[EventType]] | None:
    """Return what to remember now, and the events that led there; or None if another listing must tell.

    `watched` means that it cannot have been ready unseen since `old`, and `timely` that `now` is near the
    time of any change.
    """
    tpu, request = listed.tpu, listed.request
    if _must_wait(old, listed):
        return None
    if old is None or is_another(old, listed):
        life, events = _begin(old, listed)
        if old and request and request.uid == old.request:  # its own request may not be listed yet
            request = None
    else:
        life, events, tpu = old, [], _with_known_hardware(tpu, old.tpu)
        if request and old.announced not in (None, request.uid):  # its node was listed first
            life = replace(old, queued_at=None if old.started_at else unix_seconds(request.created))
            events.append(EventType.REQUESTED)
    before, gone = life.tpu, tpu.status is Status.GONE
    never_ready = _is_never_ready(life, listed, watched)
    taken_early = _is_taken_early(life, listed)
    ending = None if taken_early else _cause(life, tpu, never_ready)
    if tpu.complete and life.machines not in (None, tpu.generation) and not (life.last_ending or ending):
        events.append(EventType.REPLACED)
    if ending and not (life.ended or ending is life.last_ending):
        events.append(EventType(ending))
    elif not (ending or gone) and (tpu.status is not before.status or life.ended):
        events.append(EventType(tpu.status))
    elif not ending and gone and before.status in _WORKING:
        events.append(EventType.NOT_READY)
    window = _window(tpu)
    if window and window != life.window and not (ending or gone):
        events.append(EventType.MAINTENANCE)
    ready, restarted = tpu.status is Status.READY, EventType.REPLACED in events
    # While requests cannot be listed, a new node may belong to a later request of the same name.
    earlier = life if life.node or listed.is_placeholder else Life(tpu=tpu)
    new = Life(
        tpu=tpu,
        request=request.uid if request else earlier.request,
        requested=request.created if request else earlier.requested,
        announced=request.uid if request else life.announced,
        request_waited=listed.request_waits if request else life.request_waited,
        node=listed.node or life.node,
        machines=tpu.generation if tpu.complete else life.machines,
        never_ready=never_ready,
        taken_early=taken_early,
        ended=bool(ending) or (life.ended and gone),
        last_ending=None if tpu.status in _WORKING else life.last_ending or ending,
        window=window or life.window,
        queued_at=None if ready else life.queued_at,
        started_at=None if ending else life.started_at or (now if ready else None),
        lasted=_lasted(life, now, timely) if ending or gone else None,
        ready_since=((None if restarted else life.ready_since) or now) if ready else None,
    )
    return new, events


def is_another(old: Life, listed: Listed) -> bool:
    """The node decides if it can, since the listing of requests may be behind that of nodes."""
    if old.node and listed.node:
        return old.node != listed.node
    if listed.request and old.request:
        return old.request != listed.request.uid
    if listed.request:
        return not asked_for(listed.request, old.tpu)
    # Requests cannot be listed. One that has ended never resumes, though it may be deleting its node still.
    deleting = old.tpu.state == "SUSPENDING" and listed.tpu.status is Status.GONE
    return bool(listed.node and old.request) and old.tpu.status is Status.GONE and not deleting


def asked_for(placeholder: Tpu, tpu: Tpu) -> bool:
    """A request that is younger than a node has only taken the name of that node's request."""
    return not (placeholder.created and tpu.created and placeholder.created > tpu.created)


def vanished(life: Life, now: float, *, timely: bool) -> Life:
    """Return the life of a TPU that is no longer listed."""
    tpu = replace(life.tpu, status=Status.GONE)
    return replace(life, tpu=tpu, lasted=_lasted(life, now, timely), ready_since=None)


def overdue_ending(life: Life, reported: Ending | None) -> Life | None:
    """For a TPU that has vanished: its life with an ending by Google that is not yet recorded, if it has one.

    `reported` is the ending that its replacement's label gives.
    """
    if life.last_ending in BY_GOOGLE or not (reported or life.taken_early):
        return None
    ending = reported if reported and not life.never_ready else _last_word(life)
    tpu = replace(life.tpu, reason="reported by its replacement") if reported else life.tpu
    return replace(life, tpu=tpu, ended=True, last_ending=ending, taken_early=False)


def reason(kind: EventType, tpu: Tpu) -> str | None:
    if kind is EventType.MAINTENANCE and (window := tpu.notices.maintenance):
        words = {"": window.type, "from ": window.start, "to ": window.end}
        return " ".join(f"{before}{word}" for before, word in words.items() if word) or window.status
    if kind is EventType.FAILED and tpu.ending is not Ending.FAILED:
        return "Google ended it before it was ready"
    if kind is EventType.FAILED and "quota" in (tpu.reason or "").lower():
        return "quota"
    if kind in (EventType.REPLACED, EventType.REMOVED):
        return None
    return tpu.reason or (tpu.health if tpu.status is Status.UNHEALTHY else None)


def _must_wait(old: Life | None, listed: Listed) -> bool:
    tpu = listed.tpu
    if tpu.unresolved and (old is None or old.ended):
        return True  # its instance group will say what it is
    if old is None or is_another(old, listed):
        return False
    if tpu.status is Status.GONE and not _ending(tpu) and tpu.group and not listed.is_placeholder:
        return True  # its request will say why
    return tpu.due and (old.ended or old.taken_early)  # its request has yet to show the loss


def _begin(old: Life | None, listed: Listed) -> tuple[Life, list[EventType]]:
    """Return a life that is not ready yet, and the events that begin it."""
    tpu, requested = listed.tpu, listed.tpu.notices.requested
    if listed.request:
        queued = old is None or listed.request.uid != old.request
    else:
        queued = bool(requested) and tpu.status is Status.NOT_READY and not (tpu.group and tpu.project)
    lost = old is None or old.ended or old.tpu.status is Status.GONE
    replaces = old is not None and not lost and bool(old.machines or not queued)
    events = [EventType.REPLACED] if replaces else []
    if queued or not replaces:
        events.append(EventType.REQUESTED if queued else EventType.APPEARED)
    # One that takes the place of a working TPU has its status until we see otherwise.
    status = old.tpu.status if old and replaces and not queued else Status.NOT_READY
    queued_at = (
        None if listed.has_addresses else unix_seconds(requested)
    )  # with addresses, it may have run before
    announced = (old and (old.announced or old.request)) or ""
    return Life(tpu=replace(tpu, status=status), queued_at=queued_at, announced=announced), events


def _is_never_ready(life: Life, listed: Listed, watched: bool) -> bool:
    tpu, request = listed.tpu, listed.request
    if listed.request_waits:  # even if this slice is ready before the others
        return True
    if tpu.status is Status.READY:
        return False
    forming = tpu.state in _FORMING and not (life.machines or tpu.complete or tpu.ending)
    if tpu.status is Status.NOT_READY and (forming or tpu.state == "CREATING") and not life.started_at:
        return True
    delivered = request is not None and request.due and Status.UNHEALTHY not in (life.tpu.status, tpu.status)
    return life.never_ready and watched and not delivered


def _is_taken_early(life: Life, listed: Listed) -> bool:
    """Google suspends a request that it cannot provision, just as one that it preempts. Only then does it
    become FAILED, and give the error.
    """
    undecided = listed.request_waits or (listed.request is not None and listed.request.state == "SUSPENDING")
    worked = life.started_at or life.tpu.status is Status.UNHEALTHY
    doubtful = life.taken_early or life.never_ready or life.request_waited or not worked
    return undecided and doubtful and listed.tpu.ending is Ending.PREEMPTED and not life.ended


def _last_word(life: Life) -> Ending:
    """How a TPU ended that Google took, if its request will not say."""
    return Ending.PREEMPTED if life.started_at and not life.never_ready else Ending.FAILED


def _cause(life: Life, tpu: Tpu, never_ready: bool) -> Ending | None:
    """How the TPU has ended, as far as is known."""
    ending = _ending(tpu)
    if tpu.status is not Status.GONE and not life.machines:
        return None  # it is stopped or suspended, but has never run
    if ending is Ending.PREEMPTED:
        return Ending.FAILED if never_ready else ending
    if life.taken_early and tpu.status is Status.GONE and ending is not Ending.FAILED:
        return _last_word(life)
    if ending is Ending.STOPPED and tpu.state == "DELETING" and life.tpu.status is not Status.READY:
        return None  # Google deletes a node that it failed to create, and `--replace` one that broke
    return ending


def _ending(tpu: Tpu) -> Ending | None:
    return Ending.FINISHED if tpu.finished else tpu.ending


def _lasted(life: Life, now: float, timely: bool) -> float | None:
    if life.ended or life.tpu.status is Status.GONE:
        return life.lasted
    return max(0, now - life.started_at) if timely and life.started_at else None


def _window(tpu: Tpu) -> tuple[str | None, ...] | None:
    window = tpu.notices.maintenance
    return (window.start, window.end) if window else None


def _with_known_hardware(tpu: Tpu, before: Tpu) -> Tpu:
    """A slice that has lost its pods or hosts may no longer say where it was, or what."""
    return replace(
        tpu,
        zone=before.zone if tpu.zone == tpu.region else tpu.zone,
        accelerator_type=tpu.accelerator_type or before.accelerator_type,
        chips=tpu.chips or before.chips,
        spot=tpu.spot or (before.spot and not tpu.complete),
    )

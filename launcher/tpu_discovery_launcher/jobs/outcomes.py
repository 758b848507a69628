"""What happens next to a job, given what is observed of its workers and its TPU. Nothing here acts."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

SETTLE_SECONDS = 10.0  # a program may save and exit, or abort, a moment before its TPU is taken


class Ending(StrEnum):
    """How a run ended on its workers. If they differ, the first of these is the job's."""

    CANCELLED = auto()
    TIME_UP = auto()
    HELD = auto()
    """It did not start, since another job has the TPU."""
    UNREACHABLE = auto()
    """It did not start, since a worker could not be reached."""
    LOST = auto()
    """It was stopped because its TPU was lost."""
    INTERRUPTED = auto()
    """A worker shut down or rebooted."""
    SILENCE = auto()
    """A worker heard no heartbeat."""
    DROPPED = auto()
    """A plain command's connection dropped."""
    STALLED = auto()
    FAILED = auto()
    FINISHED = auto()


class Health(Enum):
    """The TPU's, by a listing that was made after the run ended."""

    UNCHECKED = auto()
    """No such listing has come yet."""
    HEALTHY = auto()
    UNWELL = auto()
    """It is unhealthy or not ready."""
    UNKNOWN = auto()
    """It cannot be checked."""
    LOST = auto()
    """It is gone, and it is not known yet who did that."""
    TAKEN = auto()
    """Google took it, its time ran out, or it is beyond repair."""
    DELETED = auto()
    """A person deleted or stopped it, or may have."""
    REPLACED = auto()
    """The name has another TPU or request already."""


class Step(Enum):
    WATCH = auto()
    WAIT = auto()
    EXIT = auto()
    """With the status of the ending."""
    RETRY = auto()
    RESTART = auto()
    """On the same TPU."""
    ASK_WHO = auto()
    """Find out who ended the TPU, and decide again."""
    ON_LOSS = auto()
    """Run that command. With `restart`, await the next TPU after it."""
    AWAIT_TPU = auto()
    EXIT_LOST = auto()


@dataclass(frozen=True, kw_only=True)
class Policy:
    restart: bool = False
    on_loss: bool = False
    retries_left: int = 0
    repair_timeout: float = 1800


@dataclass(frozen=True, kw_only=True)
class Observed:
    ending: Ending | None
    """None while the job runs, for all that is known."""
    health: Health
    in_touch: bool = True
    """Every worker answers. Once there is an ending, each has also confirmed that its part is over."""
    gave_up: bool = False
    """A worker has been out of touch for longer than is worth waiting just to report the ending."""
    was_unwell: bool = False
    """The TPU was, at some time since the ending."""
    unwell_for: float = 0
    """Seconds of known ill health. Time in which it could not be checked does not count."""
    healthy_for: float = 0
    """Seconds from the ending to the last listing that showed it healthy."""


def decide(policy: Policy, seen: Observed) -> Step:
    if seen.ending in (Ending.CANCELLED, Ending.TIME_UP, Ending.HELD):
        return Step.EXIT
    if seen.ending is Ending.FINISHED and not policy.restart:
        return Step.EXIT
    if seen.health in (Health.LOST, Health.TAKEN, Health.DELETED, Health.REPLACED):
        return _after_loss(policy, seen.health)
    beyond_repair = seen.health is Health.UNWELL and seen.unwell_for >= policy.repair_timeout
    if seen.ending is None:  # ill health alone stops no job: a long compile can look like it
        return _after_loss(policy, Health.LOST) if beyond_repair and not seen.in_touch else Step.WATCH
    if seen.health is Health.HEALTHY:
        return _on_healthy_tpu(policy, seen)
    if policy.restart or policy.on_loss:
        return _after_loss(policy, Health.LOST) if beyond_repair else Step.WAIT
    settled = seen.health is not Health.UNCHECKED and (seen.in_touch or seen.gave_up)
    return Step.EXIT if settled else Step.WAIT


def _on_healthy_tpu(policy: Policy, seen: Observed) -> Step:
    step = Step.EXIT
    if seen.was_unwell or seen.ending in (Ending.INTERRUPTED, Ending.LOST):
        step = Step.RESTART if policy.restart else Step.EXIT
    elif seen.ending in (Ending.FAILED, Ending.STALLED) and policy.retries_left:
        step = Step.RETRY
    if not seen.in_touch:  # that worker may be rebooting, or may still run the job
        may_run_again = step is not Step.EXIT or (policy.restart and seen.ending is not Ending.FINISHED)
        return Step.EXIT if seen.gave_up and not may_run_again else Step.WAIT
    in_doubt = policy.restart or policy.on_loss or seen.ending is Ending.INTERRUPTED
    return Step.WAIT if in_doubt and seen.healthy_for < SETTLE_SECONDS else step


def _after_loss(policy: Policy, health: Health) -> Step:
    if policy.on_loss and health is not Health.REPLACED:
        return {Health.LOST: Step.ASK_WHO, Health.TAKEN: Step.ON_LOSS}.get(health, Step.EXIT_LOST)
    return Step.AWAIT_TPU if policy.restart else Step.EXIT_LOST

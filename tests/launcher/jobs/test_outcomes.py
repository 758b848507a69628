"""The table of outcomes, over every combination of what can be observed."""

import itertools

import pytest

from tpu_discovery_launcher.jobs.outcomes import Ending, Health, Observed, Policy, Step, decide

BOTH = (False, True)
GONE = (Health.LOST, Health.TAKEN, Health.DELETED, Health.REPLACED)
FINAL = (Ending.CANCELLED, Ending.TIME_UP, Ending.HELD)
AGAIN = {Step.RETRY, Step.RESTART, Step.ON_LOSS, Step.AWAIT_TPU}


@pytest.fixture(scope="module")
def table():
    policies = [Policy(restart=r, on_loss=o, retries_left=n) for r in BOTH for o in BOTH for n in (0, 1)]
    fields = {
        "ending": (None, *Ending),
        "health": Health,
        "in_touch": BOTH,
        "gave_up": BOTH,
        "was_unwell": BOTH,
        "unwell_for": (1799, 1800),
        "healthy_for": (9.9, 10),
    }
    sights = [
        Observed(**dict(zip(fields, each, strict=True))) for each in itertools.product(*fields.values())
    ]
    return [(policy, seen, decide(policy, seen)) for policy in policies for seen in sights]


def steps(table, **wanted):
    """Every step that follows from these facts, whatever the others are. A tuple is a choice of values."""

    def matches(policy, seen):
        facts = (
            (getattr(policy if hasattr(policy, key) else seen, key), value) for key, value in wanted.items()
        )
        return all(fact in value if isinstance(value, tuple) else fact == value for fact, value in facts)

    return {step for policy, seen, step in table if matches(policy, seen)}


def other_than(*endings):
    return tuple(each for each in Ending if each not in endings)


ENDED = other_than(*FINAL, Ending.FINISHED)
SETTLED = {"health": Health.HEALTHY, "in_touch": True, "healthy_for": 10}
WELL = SETTLED | {"was_unwell": False}
UNSURE = (Health.UNWELL, Health.UNKNOWN, Health.UNCHECKED)
LATE = {"health": Health.UNWELL, "unwell_for": 1800}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        # A job that runs is stopped only by a loss.
        ({"ending": None, "health": (Health.HEALTHY, Health.UNKNOWN, Health.UNCHECKED)}, Step.WATCH),
        ({"ending": None, "health": Health.UNWELL, "in_touch": True}, Step.WATCH),
        ({"ending": None, "health": Health.UNWELL, "unwell_for": 1799}, Step.WATCH),
        ({"ending": None, "in_touch": False, "on_loss": True} | LATE, Step.ASK_WHO),
        ({"ending": FINAL}, Step.EXIT),
        # Every worker exited with 0.
        ({"ending": Ending.FINISHED, "restart": False}, Step.EXIT),
        ({"ending": Ending.FINISHED} | WELL, Step.EXIT),
        ({"ending": Ending.FINISHED, "restart": True} | WELL | {"healthy_for": 9.9}, Step.WAIT),
        ({"ending": Ending.FINISHED, "restart": True, "health": UNSURE, "unwell_for": 1799}, Step.WAIT),
        # The job ended, and the TPU is not known to be well.
        ({"ending": ENDED, "restart": True, "health": UNSURE, "unwell_for": 1799}, Step.WAIT),
        ({"ending": ENDED, "on_loss": True, "health": UNSURE, "unwell_for": 1799}, Step.WAIT),
        ({"ending": ENDED, "restart": True, "health": Health.UNKNOWN}, Step.WAIT),
        ({"ending": ENDED, "on_loss": True} | LATE, Step.ASK_WHO),
        ({"ending": ENDED, "on_loss": False, "restart": True} | LATE, Step.AWAIT_TPU),
        (
            {"ending": ENDED, "on_loss": False, "restart": False, "health": UNSURE[:2], "in_touch": True},
            Step.EXIT,
        ),
        ({"ending": ENDED, "health": Health.UNCHECKED}, Step.WAIT),
        # The same TPU is well again, or a worker rebooted.
        ({"ending": other_than(*FINAL), "restart": True, "was_unwell": True} | SETTLED, Step.RESTART),
        ({"ending": Ending.INTERRUPTED, "restart": True} | SETTLED, Step.RESTART),
        ({"ending": Ending.INTERRUPTED, "restart": False} | SETTLED, Step.EXIT),
        ({"ending": ENDED, "restart": True, "health": Health.HEALTHY, "in_touch": False}, Step.WAIT),
        # Google took it, or a person did.
        ({"ending": (None, *ENDED), "on_loss": True, "health": Health.LOST}, Step.ASK_WHO),
        ({"ending": (None, *ENDED), "on_loss": True, "health": Health.TAKEN}, Step.ON_LOSS),
        ({"ending": (None, *ENDED), "on_loss": True, "health": Health.DELETED}, Step.EXIT_LOST),
        ({"ending": (None, *ENDED), "restart": True, "health": Health.REPLACED}, Step.AWAIT_TPU),
        ({"ending": (None, *ENDED), "restart": True, "on_loss": False, "health": GONE}, Step.AWAIT_TPU),
        ({"ending": (None, *ENDED), "restart": False, "on_loss": False, "health": GONE}, Step.EXIT_LOST),
        # The program failed or stalled on a healthy TPU.
        ({"ending": (Ending.FAILED, Ending.STALLED), "retries_left": 1} | WELL, Step.RETRY),
        ({"ending": (Ending.FAILED, Ending.STALLED), "retries_left": 0} | WELL, Step.EXIT),
        ({"ending": (Ending.SILENCE, Ending.DROPPED, Ending.UNREACHABLE)} | WELL, Step.EXIT),
    ],
)
def test_a_row_holds_whatever_else_is_observed(table, facts, expected):
    assert steps(table, **facts) == {expected}


def test_nothing_runs_again_while_a_worker_may_still_run_it(table):
    assert not steps(table, in_touch=False) & {Step.RETRY, Step.RESTART}


def test_nothing_runs_again_or_is_created_unless_that_was_asked_for(table):
    assert not steps(table, restart=False, on_loss=False, retries_left=0) & AGAIN
    assert Step.ON_LOSS not in steps(table, on_loss=False)
    assert Step.ON_LOSS not in steps(table, health=tuple(set(Health) - {Health.TAKEN}))


def test_with_no_flag_to_wait_the_job_ends_once_its_worker_is_given_up(table):
    settled = {"gave_up": True, "healthy_for": 10, "health": tuple(set(Health) - {Health.UNCHECKED})}
    ends = steps(table, restart=False, on_loss=False, retries_left=0, ending=tuple(Ending), **settled)
    assert ends == {Step.EXIT, Step.EXIT_LOST}

"""`tpu-discovery`, with other pauses and, if the suite asks, a planted bug.

Usage: python -m tests.faults.launched.command BUG COMMAND FLAGS...
BUG may be empty.
"""

import os
import sys
from unittest.mock import patch

from tpu_discovery._cli import main
from tpu_discovery_launcher.jobs import attempt, connection, health, outcomes, recovery
from tpu_discovery_launcher.jobs.follower import Follower
from tpu_discovery_launcher.jobs.worker.store import RUN_OFFSET

BUGS = {}
"""How to plant each, the rule that must catch it, and the steps that expose it."""


def _bug(rule, *steps):
    def register(plant):
        BUGS[plant.__name__] = plant, rule, steps

    return register


def _wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: wrapper(real, *args))


def _on_drop(change):
    def note_failure(real, follower, failure):
        if follower.has_started:
            change(follower)
        real(follower, failure)

    _wrap(Follower, "_note_failure", note_failure)


def _on_workers(code):
    _wrap(connection, "_program", lambda real: real().replace(b"module.main()", code + b"; module.main()"))


@_bug("stopped_without_cause", "launch", "go_on+drop_link", "finish")
def takes_a_drop_for_a_reboot():
    _on_drop(lambda follower: setattr(follower, "_lost", outcomes.Ending.INTERRUPTED))


@_bug("ran_without_cause", "launch", "fail")
def restarts_a_failed_program():
    _wrap(outcomes, "_on_healthy_tpu", lambda *_: outcomes.Step.RESTART)


@_bug("line_repeated", "launch", "go_on+drop_link", "finish")
def resumes_from_the_start():
    _on_drop(lambda follower: setattr(follower, "_offset", RUN_OFFSET))


@_bug("line_lost", "launch", "go_on+link_down", "finish")
def skips_what_came_in_a_drop():
    def skip_once(follower):
        def show(offset, log):
            follower._offset = offset + len(log)
            del follower._show

        follower._show = show

    _on_drop(skip_once)


@_bug("outlived_cancel", "launch", "cancel")
def stops_only_descendants():
    _on_workers(b"package.processes.tag_of = lambda *_: 0")


@_bug("two_at_once", "launch", "go_on+rival", "finish")
def holds_under_its_own_name():
    _wrap(
        connection,
        "encode",
        lambda real, order: real(order | {"address": f"{order['address']}-{os.getpid()}"}),
    )


@_bug("wrong_status", "launch", "fail")
def forgets_the_status():
    _wrap(attempt, "Outcome", lambda real, step, end, *rest: real(step, None, *rest))


if __name__ == "__main__":
    for module, name, seconds in (
        (outcomes, "SETTLE_SECONDS", 1),
        (health, "SETTLE_SECONDS", 1),
        (recovery, "_FIRST_PAUSE", 0.5),
        (attempt, "_STOP_SECONDS", 60),  # so that a busy machine is not taken for a silent worker
    ):
        patch.object(module, name, seconds).start()
    if bug := sys.argv.pop(1):
        BUGS[bug][0]()
    sys.exit(main())

"""Runs a job to its end: one run after another, on each TPU that has its name, as `outcomes` decides."""

import contextlib
import getpass
import math
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_discovery import Gone, InvalidRequest, NotReady
from tpu_discovery._jobs import FoundJob, JobFinder, JobWorker, LaunchSettings
from tpu_discovery._rules import signals, terminal
from tpu_discovery._rules.backoff import backoff
from tpu_discovery._rules.frameworks import check_rank
from tpu_discovery_service.fleet.tpu import BY_GOOGLE

from . import piped_input
from .attempt import Attempt, Outcome, Watching
from .connection import SILENCE, connections_to
from .farewell import report_end, say_if_billed
from .follower import RunId
from .health import HealthWatch
from .outcomes import Policy, Step
from .recovery import JobOver, Recovery
from .ssh import Ssh
from .start import Launch
from .worker.messages import Spec

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0  # before a retry


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    command: Sequence[str]
    settings: LaunchSettings | None
    ranks: Sequence[int] | None
    ssh: Ssh
    watching: Watching
    policy: Policy
    on_loss: str | None
    max_restarts: int
    time_limit: float | None
    wait: float | None
    """For a TPU, and for a turn on it. None is no wait at first, and no limit at a restart."""


def run_job(finder: JobFinder, plan: RunPlan) -> int:
    """Return the exit status."""
    job = _Job(finder, plan)
    try:
        with signals.handled(signals.ending(), _interrupt):
            return job.run()
    except signals.Interrupted as interruption:
        return interruption.exit_code
    except JobOver as over:
        return over.status
    finally:
        for place in job.places():
            say_if_billed(place)


def choose(workers: Sequence[JobWorker], ranks: Sequence[int] | None) -> list[JobWorker]:
    for rank in ranks or ():
        check_rank(rank, len(workers))
    return [workers[rank] for rank in sorted(set(ranks))] if ranks else list(workers)


def _interrupt(number: int) -> None:
    raise signals.Interrupted(number)


class _Job:
    def __init__(self, finder: JobFinder, plan: RunPlan) -> None:
        self._found: FoundJob | None = None
        self._finder = finder
        self._plan = plan
        self._policy = plan.policy
        self._next = RunId(secrets.token_hex(5), 1)
        self._recovery = Recovery(finder, plan.policy, plan.on_loss, plan.max_restarts, plan.wait)

    def run(self) -> int:
        found = self._find_first()
        while True:
            self._found = found
            self._recovery.settle(found.zone, found.generation)
            with contextlib.closing(HealthWatch(found, self._finder)) as health:
                outcome = self._run_on(found, health)
            if outcome.step in (Step.WATCH, Step.EXIT) or outcome.signal:
                return report_end(self._finder.name, outcome, health)
            found = self._recovery.after_loss(health.loss, health.words)

    def places(self) -> list[JobFinder]:
        """Return where its last TPU is, and any that is to follow it."""
        found = self._found
        zones = dict.fromkeys([*([found.zone] if found else []), *self._recovery.zones_in_use()])
        return [self._finder.within(project=found.project if found else None, zone=zone) for zone in zones]

    def _find_first(self) -> FoundJob:
        """With --restart, a TPU that Google has taken already, or that is unwell, is like any later one."""
        wait = self._plan.wait
        try:
            if self._policy.restart and wait:  # or one that is born unwell would never be replaced
                self._finder.allowing_unhealthy().find(wait)
                wait = None
            return self._finder.find(wait)
        except (Gone, NotReady) as error:
            taken = error.problem.get("ending") in BY_GOOGLE
            if not (self._policy.restart and (taken or error.code == "unhealthy")):
                raise
            generation = str(error.problem.get("generation"))
            self._recovery.settle(self._finder.describe()["zone"], generation)
            return self._recovery.after_loss(error) if taken else self._recovery.await_tpu()

    def _run_on(self, found: FoundJob, health: HealthWatch) -> Outcome:
        """Run the job on this TPU until it is over, or needs another."""
        plan, everyone = self._plan, found.workers(self._plan.settings)
        workers = choose(everyone, plan.ranks)
        if plan.settings and len(workers) < len(everyone):
            raise InvalidRequest("A framework's job needs every worker. Leave out --worker or --framework.")
        heartbeat = plan.watching.heartbeat_timeout or math.inf
        silence = heartbeat if plan.watching.plain else min(SILENCE, heartbeat / 2)
        access, connect_timeout = plan.ssh.access(found), plan.watching.connect_timeout
        while True:
            attempt = Attempt(self._next, health, self._policy, plan.watching)
            launch = self._launch(workers, connect_timeout)
            outcome = attempt.run(connections_to(workers, access, silence), launch)
            if outcome.started is not None:
                self._recovery.note_run(outcome.started, plan.time_limit)
                self._next, connect_timeout = replace(self._next, run=self._next.run + 1), math.inf
            if outcome.signal or not outcome.end or outcome.step not in (Step.RETRY, Step.RESTART):
                return outcome
            if outcome.step is Step.RETRY:
                self._retry(outcome.end.message)
            else:
                self._recovery.count_restart(f"{outcome.end.message} The TPU is well again.")

    def _retry(self, news: str) -> None:
        limit, left = self._plan.policy.retries_left, self._policy.retries_left
        self._policy = replace(self._policy, retries_left=left - 1)
        pause = backoff(limit - left, _FIRST_PAUSE, _LONGEST_PAUSE)
        terminal.tell(f"{news} Retry {limit - left + 1} of {limit}, in {pause:g} s.")
        self._recovery.sleep(pause)

    def _launch(self, workers: Sequence[JobWorker], connect_timeout: float) -> Launch:
        plan, watching = self._plan, self._plan.watching
        spec: Spec = {
            "command": list(plan.command),
            "variables": {},
            "plain": watching.plain,
            "has_input": watching.plain and not plan.policy.retries_left and piped_input.is_piped(),
            "grace": watching.grace,
            "heartbeat_timeout": watching.heartbeat_timeout,
            "started_by": _local_user(),
            "ranks": list(plan.ranks) if plan.ranks else None,
            "keep_going": watching.keep_going,
        }
        specs = {each.name: spec | {"variables": dict(each.variables)} for each in workers}
        turn_timeout = plan.wait or (math.inf if self._next.run > 1 else 0)
        return Launch(specs, connect_timeout, turn_timeout, plan.time_limit, self._recovery.deadline)


def _local_user() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()

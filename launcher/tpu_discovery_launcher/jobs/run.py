"""Runs a job to its end: one attempt on each TPU that has its name, until one is not lost."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tpu_discovery import DiscoveryError
from tpu_discovery._jobs import FoundJob, JobFinder, LaunchSettings
from tpu_discovery._rules import terminal

from ..provision.lost import note_lost
from .attempt import Attempt, Outcome, WorkerFailure
from .cause import LossCause, LossCheck, ReplacementLost, SuccessorCheck
from .connection import Program
from .restarts import Restarts, describe_failure, run_on_loss
from .ssh import Ssh

_LOST = 5  # the exit code of Gone


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    program: Program
    settings: LaunchSettings | None
    ssh: Ssh
    log_dir: Path | None
    wait: float | None
    """For the first TPU, and for each successor. None is no wait for the first, and no limit for the rest."""
    on_loss: str | None
    max_restarts: int
    """0 if the job ends with its first TPU."""


def run_job(finder: JobFinder, plan: RunPlan) -> int:
    """Return the exit status. Raise Interrupted if a signal comes while `--on-loss` runs."""
    job = finder.find(plan.wait)
    if plan.max_restarts:
        finder = finder.in_same_project()
    restarts = Restarts(plan.max_restarts)
    lost: list[str | None] = []
    here = finder
    while True:
        began = time.monotonic()
        check = LossCheck(finder, [*lost, job.generation], plan.wait, place=here if plan.on_loss else None)
        outcome = _attempt(job, plan)
        if outcome.signal:
            return 128 + outcome.signal
        if not (outcome.loss or outcome.failure):
            return 0
        loss = outcome.loss or check.find_stop()
        if loss is None:
            assert outcome.failure
            terminal.tell(f"error: {outcome.failure.message} {_describe_tpu(here, outcome.failure)}")
            return outcome.failure.status
        news = _describe_loss(loss, advise=not (plan.max_restarts or plan.on_loss))
        if not plan.max_restarts:
            return _end_after_loss(news, plan.on_loss, check)
        if outcome.loss:  # a TPU that was only stopped may come back with its generation
            lost.append(job.generation)
        restarts.begin(news, time.monotonic() - began, plan.on_loss, check)
        here, job = _await_successor(finder, plan, lost, restarts, check)


def _attempt(job: FoundJob, plan: RunPlan) -> Outcome:
    over = threading.Event()
    watch = job.watch(over)
    try:
        return Attempt(job.workers(plan.settings), plan.program, watch).run(plan.ssh, plan.log_dir)
    finally:
        over.set()


def _await_successor(
    finder: JobFinder, plan: RunPlan, lost: list[str | None], restarts: Restarts, check: LossCheck
) -> tuple[JobFinder, FoundJob]:
    """Return a finder that tells the new TPU from a namesake in another zone, and that TPU."""
    while True:
        here = finder.within(zone=check.new_zone)
        on_its_way = SuccessorCheck(lost, made=bool(check.new_zone)) if plan.on_loss else None
        try:
            return here, here.await_successor(lost, plan.wait, on_its_way)
        except ReplacementLost:
            restarts.begin("The new TPU was lost before the job could start on it.", 0, plan.on_loss, check)


def _end_after_loss(news: str, on_loss: str | None, check: LossCheck) -> int:
    runs = on_loss and check.unless_deleted(news) is not LossCause.REPLACED
    terminal.tell(f"error: {news}")
    if on_loss and runs:
        with note_lost(check.listed) as note:
            if status := run_on_loss(on_loss, note.variables):
                terminal.warn(describe_failure(status))
    return _LOST


def _describe_loss(loss: DiscoveryError, *, advise: bool) -> str:
    """Leave out the service's advice when restarting."""
    if advise:
        return f"The job has lost its TPU. {loss}"
    state = loss.problem.get("state") if loss.code in ("gone", "not_ready") else None
    return f"The job has lost its TPU ({state or loss.code})."


def _describe_tpu(finder: JobFinder, failure: WorkerFailure) -> str:
    """Say how the TPU is after a failure that no loss explains."""
    unknown = "Whether the TPU was lost is not known."
    try:
        now = finder.describe()
    except DiscoveryError as error:
        return f"{unknown} {error}"
    if now.stale:
        return f"{unknown} The last listing is {now.age:g} s old."
    if now["status"] == "ready":
        return f"The TPU is still ready{', so the program failed' if failure.of_program else ''}."
    return f"The TPU is {now['status']} ({now['state']})."

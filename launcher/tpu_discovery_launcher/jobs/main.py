"""Runs `run` and `ssh`: checks their flags, and starts the job again after a loss."""

import argparse
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from tpu_discovery import DiscoveryError, InvalidRequest, Resolution, Unavailable
from tpu_discovery._cli import flags
from tpu_discovery._cli.commands import launching
from tpu_discovery._cli.output import WaitListener
from tpu_discovery._resolve.resolver import require_name
from tpu_discovery._rules import frameworks, terminal
from tpu_discovery._watch.loss import LossWatcher
from tpu_discovery._worker.supervisor import exec_command
from tpu_discovery._worker.variables import LaunchSettings

from ..provision.lost import note_lost
from .attempt import Attempt, Outcome, WorkerFailure
from .cause import LossCause, LossCheck, ReplacementLost, SuccessorListener
from .connection import Job
from .restarts import Interrupted, Restarts, describe_failure, run_on_loss
from .ssh import Ssh
from .workers import Finder

_MAX_RESTARTS = 10


def ssh(args: argparse.Namespace) -> int:
    _check_port(args)
    frameworks.check_rank(args.worker)
    program, finder = Ssh(args.user, args.ssh_option), _finder(args)
    workers = finder.workers(_find(finder, args.wait))
    frameworks.check_rank(args.worker, len(workers))
    worker = workers[args.worker]
    if os.isatty(2):
        outside = "" if args.network else " From outside its network, add --network external."
        terminal.tell(f"Connecting to {worker.name} at {worker.address}.{outside}")
    return exec_command(program.login(worker, args.after_dashes), os.environ)


def run(args: argparse.Namespace) -> int:
    job, settings = _check_run(args)
    program, finder = Ssh(args.user, args.ssh_option), _finder(args)
    tpu = _find(finder, args.wait)
    if args.restart:
        finder = finder.in_same_project()
    restarts = Restarts(_MAX_RESTARTS if args.max_restarts is None else args.max_restarts)
    lost: list[str | None] = []
    here = finder
    try:
        while True:
            began = time.monotonic()
            place = here.options if args.on_loss else None
            check = LossCheck(finder, [*lost, tpu.generation], args.wait, place=place)
            outcome = _attempt(here, tpu, job, settings, program, args.log_dir)
            if outcome.signal:
                return 128 + outcome.signal
            if not (outcome.loss or outcome.failure):
                return 0
            loss = outcome.loss or check.find_stop()
            if loss is None:
                assert outcome.failure
                return _explain(outcome.failure, here)
            news = _describe_loss(loss, advise=not (args.restart or args.on_loss))
            if not args.restart:
                return _end_after_loss(news, args.on_loss, check)
            if outcome.loss:  # a TPU that was only stopped may come back with its generation
                lost.append(tpu.generation)
            restarts.begin(news, time.monotonic() - began, args.on_loss, check)
            here, tpu = _await_successor(args, finder, lost, restarts, check)
    except Interrupted as interruption:
        return 128 + interruption.signal


def _await_successor(
    args: argparse.Namespace, finder: Finder, lost: list[str | None], restarts: Restarts, check: LossCheck
) -> tuple[Finder, Resolution]:
    """Return the new TPU, and a finder that tells it from a namesake in another zone."""
    while True:
        here = replace(finder, options=replace(finder.options, zone=check.new_zone or finder.options.zone))
        try:
            with terminal.Progress("waiting for a new TPU") as progress:
                wary = SuccessorListener(progress, lost, made=bool(check.new_zone))
                return here, here.find_successor(
                    lost, args.wait, wary if args.on_loss else WaitListener(progress)
                )
        except ReplacementLost:
            restarts.begin("The new TPU was lost before the job could start on it.", 0, args.on_loss, check)


def _end_after_loss(news: str, on_loss: str | None, check: LossCheck) -> int:
    runs = on_loss and check.unless_deleted(news) is not LossCause.REPLACED
    terminal.tell(f"error: {news}")
    if on_loss and runs:
        with note_lost(check.listed) as note:
            if status := run_on_loss(on_loss, note.variables):
                terminal.warn(describe_failure(status))
    return launching.LOST


def _finder(args: argparse.Namespace) -> Finder:
    try:
        ref, options = require_name(flags.names(args), flags.options(args), "has no generation to check")
    except Unavailable as error:  # on an operator's machine, a missing name is a mistake and not an outage
        raise InvalidRequest(str(error)) from None
    return Finder(flags.service(args), ref, options)


def _find(finder: Finder, wait: float | None) -> Resolution:
    with terminal.Progress("waiting") as progress:
        return finder.find(wait, WaitListener(progress))


def _attempt(
    finder: Finder,
    tpu: Resolution,
    job: Job,
    settings: LaunchSettings | None,
    program: Ssh,
    log_dir: str | None,
) -> Outcome:
    over = threading.Event()
    watcher = LossWatcher(finder.service.cancelled_by(over), tpu, finder.options, terminal.warn, named=True)
    try:
        attempt = Attempt(finder.workers(tpu, settings), job, watcher)
        return attempt.run(program, Path(log_dir) if log_dir else None)
    finally:
        over.set()


def _describe_loss(loss: DiscoveryError, *, advise: bool) -> str:
    """The service's own words end in advice, which a restart is about to make needless."""
    if advise:
        return f"The job has lost its TPU. {loss}"
    state = loss.problem.get("state") if loss.code in ("gone", "not_ready") else None
    return f"The job has lost its TPU ({state or loss.code})."


def _explain(failure: WorkerFailure, finder: Finder) -> int:
    condition = finder.condition(", so the program failed" if failure.of_program else "")
    terminal.tell(f"error: {failure.message} {condition}")
    return failure.status


def _check_run(args: argparse.Namespace) -> tuple[Job, LaunchSettings | None]:
    _check_port(args)
    launching.check_ports_have_framework(args)
    if args.max_restarts is not None and not (args.restart and args.max_restarts > 0):
        raise InvalidRequest("--max-restarts limits --restart. Give both, with a limit of 1 or more.")
    if args.on_loss is not None and not args.on_loss.strip():
        raise InvalidRequest("--on-loss is empty. If it comes from a shell variable, check that it is set.")
    for flag, least in (("grace", 0), ("connect_timeout", 1), ("heartbeat_timeout", 1)):
        if not least <= (seconds := vars(args)[flag]) <= 86400:
            raise InvalidRequest(f"--{flag.replace('_', '-')} is {seconds:g}. Give {least} to 86400 seconds.")
    job = Job(args.after_dashes, args.grace, args.connect_timeout, args.heartbeat_timeout)
    return job, args.framework and LaunchSettings(args.framework, args.coordinator_port, args.megascale_port)


def _check_port(args: argparse.Namespace) -> None:
    if args.port is not None and vars(args).get("framework") != "tensorflow":
        raise InvalidRequest(
            f"--port is for `run --framework tensorflow`. For ssh, give -o Port={args.port}."
        )

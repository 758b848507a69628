"""`exec`: run this worker's part of a job, and optionally stop it if the TPU is lost."""

from __future__ import annotations

import argparse
import math
import os
import sys

from ..._errors import Gone, InvalidRequest
from ..._jobs import find_own_job
from ..._rules import terminal
from ..._rules.programs import exec_command
from ..._worker.supervisor import Supervisor
from .. import flags, job_flags

_LOST = 5  # the exit code of Gone


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "run a command with this worker's variables for a framework"
    parser = flags.add_command(subparsers, "exec", summary, _exec, has_result=False)
    parser.usage = "%(prog)s [NAME ...] [--framework FRAMEWORK] [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(after_dashes=[])
    job_flags.add_own_job(parser, needs_framework=False)
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument(
        "--stop-on-loss",
        action="store_true",
        help="stop the command and exit with 5 if the TPU is preempted, deleted or replaced",
    )
    job_flags.add_grace(group, default=None)


def _exec(args: argparse.Namespace) -> int:
    if args.grace is not None and not (args.stop_on_loss and 0 <= args.grace < math.inf):
        raise InvalidRequest("--grace goes with --stop-on-loss, and takes seconds: 0 or more.")
    if args.stop_on_loss and sys.platform != "linux":
        raise InvalidRequest("--stop-on-loss needs Linux. Elsewhere, use `tpu-discovery watch`.")
    settings, resolver = job_flags.settings(args), flags.resolver(args)
    job, environ = find_own_job(
        resolver, flags.names(args), args.rank, flags.options(args), settings, job_flags.TerminalJobListener()
    )
    if not args.stop_on_loss:
        return exec_command(args.after_dashes, environ)
    grace = job_flags.GRACE if args.grace is None else args.grace
    supervisor = Supervisor(job.watch(), grace, resolver.service.tokens.processes)
    try:
        status = supervisor.run(args.after_dashes, environ)
    except Gone as loss:
        terminal.tell(f"error: {loss}")
        status = _LOST
    # The watcher's thread cannot be stopped. If it woke while Python shut down, the process could abort, and
    # the job's status would be lost.
    os._exit(status)

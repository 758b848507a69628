"""`run`: run a command on every worker, and perhaps again after a failure or a loss."""

import argparse
import math
import re
from pathlib import Path

from tpu_discovery import InvalidRequest
from tpu_discovery._cli import flags, job_flags
from tpu_discovery._rules import terminal

from . import ssh_flags, worker_flags
from .worker_flags import add_seconds, check_seconds

_MAX_RESTARTS = 10
_REPAIR_TIMEOUT = 1800
_PLAIN_HEARTBEAT_TIMEOUT = 120
_YEAR = 365 * 86400
_NEED_A_WATCHER = (
    *("restart", "on_loss", "retries", "repair_timeout"),
    *("stall_limit", "heartbeat_timeout", "log_dir", "timestamps"),
)
_EPILOG = """\
With --framework, --restart or --detach it is a job: it has the TPU to itself, and
outlives its connection. Any other command ends with its connection, and gets a
copy of piped input.

exit codes: that of the first worker to fail, 4 if another job has the TPU, 5 if
the TPU was lost, 124 after a limit, 143 after `cancel`, 255 if a worker could not
be reached or rebooted; before the start, those of `tpu-discovery hosts`

examples:
  # Set up every worker
  tpu-discovery run train -- pip install "jax[tpu]"
  # Start a job, and come back to it with logs, attach or cancel
  tpu-discovery run train --framework jax --detach -- python3 train.py
  # Train, and after a preemption get a new TPU and start again
  tpu-discovery run train --direct --framework jax --restart --on-loss ./create.sh -- python3 train.py
"""


def add_command(subparsers: flags.Subparsers) -> None:
    parser = ssh_flags.add_command(
        subparsers, "run", "run a command on every worker, over ssh", _run, _EPILOG
    )
    parser.usage = "%(prog)s NAME [NAME ...] [options] -- COMMAND [ARGUMENT ...]"
    wait = parser._option_string_actions["--wait"]
    wait.nargs, wait.const = "?", math.inf
    wait.help = (
        "wait for the TPU to be ready, and for another job on it to end; without limit if none is given"
    )
    group = parser.add_argument_group("job")
    job_flags.add_framework(group, required=False)
    group.add_argument("--detach", action="store_true", help="start the job, and return")
    worker_flags.add_worker(group)
    worker_flags.add_log_dir(group)
    worker_flags.add_timestamps(group)
    group = parser.add_argument_group("failures and limits")
    group.add_argument(
        "--keep-going", action="store_true", help="let the others finish when one worker fails"
    )
    group.add_argument("--retries", type=int, metavar="N", help="run a program that fails or stalls again")
    add_seconds(group, "--time-limit", "stop the job this long after its first start")
    add_seconds(group, "--stall-limit", "stop the job if no worker prints for this long")
    job_flags.add_grace(group, default=job_flags.GRACE)
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument("--on-loss", metavar="COMMAND", help="a shell command to run here if Google takes it")
    group.add_argument("--restart", action="store_true", help="run again after a loss, a repair or a reboot")
    group.add_argument(
        "--max-restarts", type=int, metavar="N", help=f"restart this often (default: {_MAX_RESTARTS})"
    )
    add_seconds(
        group, "--repair-timeout", f"an unwell TPU is lost after this long (default: {_REPAIR_TIMEOUT})"
    )
    group = ssh_flags.add_login(parser)
    worker_flags.add_connect_timeout(group, 300)
    default = f"never for a job, or else {_PLAIN_HEARTBEAT_TIMEOUT}"
    add_seconds(group, "--heartbeat-timeout", f"stop after this long out of touch (default: {default})")


def _run(args: argparse.Namespace) -> int:
    from ..jobs import piped_input
    from ..jobs.attempt import Watching
    from ..jobs.outcomes import Policy
    from ..jobs.run import RunPlan, run_job

    _check(args)
    plain = not (args.framework or args.restart or args.detach)
    if (args.retries or not plain) and piped_input.is_waiting():
        raise InvalidRequest(piped_input.NOT_FOR_JOBS)
    if args.detach and piped_input.may_come():
        terminal.warn("A detached job gets no input, so none that comes later is read. Add </dev/null.")
    if re.search(r"\btmux\b.*\bnew", " ".join(args.after_dashes)):
        terminal.warn("A tmux server that is already up does not get this command's variables. Use --detach.")
    plan = RunPlan(
        command=args.after_dashes,
        settings=job_flags.settings(args),
        ranks=args.worker,
        ssh=ssh_flags.read_ssh(args),
        watching=Watching(
            grace=args.grace,
            connect_timeout=args.connect_timeout,
            plain=plain,
            detach=args.detach,
            keep_going=args.keep_going,
            heartbeat_timeout=args.heartbeat_timeout or (_PLAIN_HEARTBEAT_TIMEOUT if plain else None),
            stall_limit=args.stall_limit,
            log_dir=Path(args.log_dir) if args.log_dir else None,
            timestamps=args.timestamps,
        ),
        policy=Policy(
            restart=args.restart,
            on_loss=bool(args.on_loss),
            retries_left=args.retries or 0,
            repair_timeout=args.repair_timeout or _REPAIR_TIMEOUT,
        ),
        on_loss=args.on_loss,
        max_restarts=args.max_restarts or _MAX_RESTARTS,
        time_limit=args.time_limit,
        wait=args.wait,
    )
    return run_job(job_flags.finder(args), plan)


def _check(args: argparse.Namespace) -> None:
    if args.max_restarts is not None and not (args.restart and args.max_restarts > 0):
        raise InvalidRequest("--max-restarts limits --restart. Give both, with a limit of 1 or more.")
    if args.on_loss is not None and not args.on_loss.strip():
        raise InvalidRequest("--on-loss is empty. If it comes from a shell variable, check that it is set.")
    if not 0 <= (args.retries or 0) <= 10_000:
        raise InvalidRequest(f"--retries is {args.retries}. Give 0 to 10000.")
    for name, least in (("grace", 0), ("connect_timeout", 1), ("heartbeat_timeout", 1)):
        check_seconds(args, name, least)
    for name in ("time_limit", "stall_limit", "repair_timeout"):
        check_seconds(args, name, 1, _YEAR)
    if args.detach and (given := [name for name in _NEED_A_WATCHER if vars(args)[name]]):
        raise InvalidRequest(
            f"--{given[0].replace('_', '-')} needs `run` to keep watching, so it cannot go with --detach."
        )

"""`run`: run a command on every worker, and perhaps again after a loss."""

import argparse
from pathlib import Path

from tpu_discovery import InvalidRequest
from tpu_discovery._cli import flags, job_flags
from tpu_discovery._rules.signals import Interrupted
from tpu_discovery._rules.times import duration

from . import ssh_flags

_MAX_RESTARTS = 10
_EPILOG = """\
exit codes: that of the first worker to fail, 5 if the TPU was lost, 255 if ssh
failed; before the start, those of `tpu-discovery hosts`

examples:
  # Set up every worker
  tpu-discovery run train -- pip install "jax[tpu]"
  # Train, and after a preemption get a new TPU and start again
  tpu-discovery run train --direct --framework jax --restart --on-loss ./create.sh -- python3 train.py
"""


def add_command(subparsers: flags.Subparsers) -> None:
    parser = ssh_flags.add_command(
        subparsers, "run", "run a command on every worker, over ssh", _run, _EPILOG
    )
    parser.usage = "%(prog)s NAME [NAME ...] [options] -- COMMAND [ARGUMENT ...]"
    group = parser.add_argument_group("job")
    job_flags.add_framework(group, required=False)
    group.add_argument("--log-dir", metavar="DIR", help="also append each worker's output to a file here")
    job_flags.add_grace(group, default=job_flags.GRACE)
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument("--on-loss", metavar="COMMAND", help="a shell command to run here if Google takes it")
    group.add_argument("--restart", action="store_true", help="after a loss, run again on the next TPU")
    group.add_argument(
        "--max-restarts", type=int, metavar="N", help=f"restart this often (default: {_MAX_RESTARTS})"
    )
    group = ssh_flags.add_login(parser)
    for flag, default, summary in (
        ("--connect-timeout", 300, "keep trying to reach a worker for this long"),
        ("--heartbeat-timeout", 120, "a connection this long silent has dropped"),
    ):
        group.add_argument(
            flag, type=duration, default=default, metavar="SECONDS", help=f"{summary} (default: {default})"
        )


def _run(args: argparse.Namespace) -> int:
    from ..jobs.connection import Program
    from ..jobs.run import RunPlan, run_job

    _check(args)
    plan = RunPlan(
        program=Program(args.after_dashes, args.grace, args.connect_timeout, args.heartbeat_timeout),
        settings=job_flags.settings(args),
        ssh=ssh_flags.read_ssh(args),
        log_dir=Path(args.log_dir) if args.log_dir else None,
        wait=args.wait,
        on_loss=args.on_loss,
        max_restarts=(args.max_restarts or _MAX_RESTARTS) if args.restart else 0,
    )
    try:
        return run_job(job_flags.finder(args), plan)
    except Interrupted as interruption:
        return interruption.exit_code


def _check(args: argparse.Namespace) -> None:
    if args.max_restarts is not None and not (args.restart and args.max_restarts > 0):
        raise InvalidRequest("--max-restarts limits --restart. Give both, with a limit of 1 or more.")
    if args.on_loss is not None and not args.on_loss.strip():
        raise InvalidRequest("--on-loss is empty. If it comes from a shell variable, check that it is set.")
    for flag, least in (("grace", 0), ("connect_timeout", 1), ("heartbeat_timeout", 1)):
        if not least <= (seconds := vars(args)[flag]) <= 86400:
            raise InvalidRequest(f"--{flag.replace('_', '-')} is {seconds:g}. Give {least} to 86400 seconds.")

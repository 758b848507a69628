"""`cancel`: stop a job on every worker."""

import argparse

from tpu_discovery._cli import flags, job_flags

from . import worker_flags

_EPILOG = """\
exit codes: 1 if part of it runs on, 4 if another's job still has the TPU, 255 if a
worker could not be reached; or those of `tpu-discovery hosts`

examples:
  tpu-discovery cancel train
  # Free the chips, whoever holds them
  tpu-discovery cancel train --all
"""


def add_command(subparsers: flags.Subparsers) -> None:
    group = worker_flags.add_control_command(
        subparsers, "cancel", "stop your job on every worker", _cancel, _EPILOG
    )
    group.add_argument(
        "--all", action="store_true", help="also stop another's job, and whatever else holds a chip"
    )


def _cancel(args: argparse.Namespace) -> int:
    from ..jobs.control import cancel

    return cancel(worker_flags.read_workers(args), everything=args.all, grace=job_flags.GRACE)

"""`ssh`: log in to one worker."""

import argparse
import os

from tpu_discovery._cli import flags, job_flags
from tpu_discovery._rules import terminal
from tpu_discovery._rules.frameworks import check_rank
from tpu_discovery._rules.programs import exec_command

from . import ssh_flags

_EPILOG = """\
examples:
  tpu-discovery ssh train
  tpu-discovery ssh train --worker 3 --iap -- df -h
"""


def add_command(subparsers: flags.Subparsers) -> None:
    parser = ssh_flags.add_command(subparsers, "ssh", "log in to one worker", _ssh, _EPILOG)
    parser.usage = "%(prog)s NAME [--worker N] [options] [-- COMMAND [ARGUMENT ...]]"
    parser.set_defaults(needs_command=False)
    parser.add_argument(
        "--worker", type=int, default=0, metavar="N", help="its rank, counted across all slices (default: 0)"
    )
    ssh_flags.add_login(parser)


def _ssh(args: argparse.Namespace) -> int:
    check_rank(args.worker)
    ssh = ssh_flags.read_ssh(args)
    job = job_flags.finder(args).find(args.wait)
    workers = job.workers()
    check_rank(args.worker, len(workers))
    worker = workers[args.worker]
    if os.isatty(2):
        terminal.tell(f"Connecting to {worker.name}.")
    return exec_command(ssh.access(job).login(worker, args.after_dashes, terminal.tell), os.environ)

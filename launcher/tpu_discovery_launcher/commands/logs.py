"""`logs`: print the output of the current or last job."""

import argparse

from tpu_discovery._cli import flags

from . import worker_flags

_EPILOG = """\
exit codes: 3 if you have run no job there, 255 if a worker could not be reached;
or those of `tpu-discovery hosts`

examples:
  tpu-discovery logs train --timestamps
  # Ctrl-C leaves the job running
  tpu-discovery logs train --follow --worker 0
"""


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "print the output of your current or last job"
    group = worker_flags.add_control_command(subparsers, "logs", summary, _logs, _EPILOG)
    group.add_argument("-f", "--follow", action="store_true", help="go on printing until the job ends")
    worker_flags.add_worker(group)
    worker_flags.add_timestamps(group)


def _logs(args: argparse.Namespace) -> int:
    from ..jobs.control import show_logs

    return show_logs(worker_flags.read_workers(args), follow=args.follow, timestamps=args.timestamps)

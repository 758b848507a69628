"""The flags of `run` and `ssh`. `--help` loads this module, so it imports `main` only to run one."""

import argparse

from tpu_discovery._cli import flags
from tpu_discovery._cli.commands import launching

_RUN_EPILOG = """\
exit codes: that of the first worker to fail, 5 if the TPU was lost, 255 if ssh
failed; before the start, those of `tpu-discovery hosts`

examples:
  # Set up every worker
  tpu-discovery run train -- pip install "jax[tpu]"
  # Train, and after a preemption get a new TPU and start again
  tpu-discovery run train --direct --framework jax --restart --on-loss ./create.sh -- python3 train.py
"""
_SSH_EPILOG = """\
examples:
  tpu-discovery ssh train
  tpu-discovery ssh train --worker 3 --network external -- df -h
"""


def add_run(commands: flags.Subparsers) -> None:
    parser = _add_parser(commands, "run", "run a command on every worker, over ssh", _RUN_EPILOG)
    parser.usage = "%(prog)s NAME [NAME ...] [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(run=_run, after_dashes=[])
    group = parser.add_argument_group("job")
    launching.add_framework(group, required=False)
    group.add_argument("--log-dir", metavar="DIR", help="also append each worker's output to a file here")
    _add_seconds(group, "--grace", 30, "time from SIGTERM to SIGKILL")
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument("--on-loss", metavar="COMMAND", help="a shell command to run here if Google takes it")
    group.add_argument("--restart", action="store_true", help="after a loss, run again on the next TPU")
    group.add_argument("--max-restarts", type=int, metavar="N", help="restart this often (default: 10)")
    group = _add_ssh_flags(parser)
    _add_seconds(group, "--connect-timeout", 300, "keep trying to reach a worker for this long")
    _add_seconds(group, "--heartbeat-timeout", 120, "a connection this long silent has dropped")


def add_ssh(commands: flags.Subparsers) -> None:
    parser = _add_parser(commands, "ssh", "log in to one worker", _SSH_EPILOG)
    parser.usage = "%(prog)s NAME [--worker N] [options] [-- COMMAND [ARGUMENT ...]]"
    parser.set_defaults(run=_ssh, after_dashes=[], needs_command=False)
    parser.add_argument(
        "--worker", type=int, default=0, metavar="N", help="its rank, counted across all slices (default: 0)"
    )
    _add_ssh_flags(parser)


def _run(args: argparse.Namespace) -> int:
    from . import main

    return main.run(args)


def _ssh(args: argparse.Namespace) -> int:
    from . import main

    return main.ssh(args)


def _add_parser(commands: flags.Subparsers, name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary.capitalize()}.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flags.add_service(parser)
    flags.add_name(parser)
    flags.add_resolve_options(parser)
    return parser


def _add_ssh_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("ssh", "Your ssh config applies, matched by the worker's address.")
    group.add_argument("--user", help="the user to log in as")
    group.add_argument(
        "-o",
        "--ssh-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="as in ssh_config, such as ProxyJump=bastion; may be repeated",
    )
    return group


def _add_seconds(group: argparse._ArgumentGroup, flag: str, default: float, summary: str) -> None:
    group.add_argument(
        flag, type=float, default=default, metavar="SECONDS", help=f"{summary} (default: {default})"
    )

"""The flags that `run` and `ssh` share: which TPU, and how to log in to it."""

import argparse

from tpu_discovery import InvalidRequest
from tpu_discovery._cli import flags

from ..jobs.ssh import Ssh


def add_command(
    subparsers: flags.Subparsers, name: str, summary: str, run: flags.Run, epilog: str
) -> argparse.ArgumentParser:
    parser = flags.add_command(subparsers, name, summary, run, has_result=False)
    parser.epilog, parser.formatter_class = epilog, argparse.RawDescriptionHelpFormatter
    parser.set_defaults(after_dashes=[])
    flags.add_name(parser)
    flags.add_resolve_options(parser)
    return parser


def add_login(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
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


def read_ssh(args: argparse.Namespace) -> Ssh:
    if args.port is not None and vars(args).get("framework") != "tensorflow":
        raise InvalidRequest(
            f"--port is for `run --framework tensorflow`. For ssh, give -o Port={args.port}."
        )
    return Ssh(args.user, args.ssh_option)

"""`whoami`: which worker of which TPU this machine is."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from ..._worker.placement import identify
from .. import flags, job_flags, tables


def add_command(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "whoami", "show which worker of a TPU this machine is", _whoami)
    flags.add_name(parser)
    job_flags.add_rank(parser.add_argument_group("worker"))


def _whoami(args: argparse.Namespace) -> int:
    identity = identify(flags.resolver(args), flags.names(args), args.rank, flags.options(args))
    if args.json:
        terminal.show_json(identity)
    else:
        terminal.show(tables.member_lines(identity))
    return 0

"""`master`: the address of a TPU's first worker."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from .. import flags, lookup


def add_command(subparsers: flags.Subparsers) -> None:
    lookup.add_command(subparsers, "master", "print the grpc:// address of a TPU's first worker", _run)


def _run(args: argparse.Namespace) -> int:
    master = lookup.resolve(args).master
    if args.json:
        terminal.show_json({"master": master})
    else:
        terminal.show([master])
    return 0

"""`hosts`: each worker's address."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from .. import flags, lookup


def add_command(subparsers: flags.Subparsers) -> None:
    lookup.add_command(subparsers, "hosts", "print each worker's address with no port, in order", _run)


def _run(args: argparse.Namespace) -> int:
    hosts = lookup.resolve(args).hosts
    if args.json:
        terminal.show_json({"hosts": hosts})
    else:
        terminal.show(hosts)
    return 0

"""`describe`: one TPU and its workers."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from .. import flags, output, tables


def add_command(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "describe", "show a TPU and its workers, in any state", _run)
    flags.add_name(parser)


def _run(args: argparse.Namespace) -> int:
    tpu = flags.client(args, "tpus and notices").describe(
        flags.names(args), order=args.order, **flags.place(args)
    )
    output.warn_if_stale(tpu)
    if args.json:
        terminal.show_json(tpu)
    else:
        terminal.show(tables.description_lines(tpu))
    return 0

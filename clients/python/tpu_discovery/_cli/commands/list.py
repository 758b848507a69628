"""`list`: the fleet, as a table."""

from __future__ import annotations

import argparse

from ..._rules import terminal
from .. import flags, output, tables


def add_command(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "list", "list the TPUs", _run)
    flags.add_filters(parser)


def _run(args: argparse.Namespace) -> int:
    tpus = flags.client(args, "tpus and notices").list(
        status=args.status,
        accelerator_type=args.accelerator_type,
        labels=flags.labels(args),
        **flags.place(args),
    )
    output.warn_if_stale(tpus)
    output.warn_if_incomplete(tpus, "TPUs")
    if args.json:
        terminal.show_json({"tpus": tpus, "unchecked": tpus.unchecked})
    elif tpus:
        terminal.show(tables.tpu_table(tpus))
    else:
        terminal.tell("No TPUs to show.")
    return 0

"""`watch`: a line for each change to a TPU."""

from __future__ import annotations

import argparse
import json
import time

from ..._results import Change
from ..._rules import terminal
from ..._rules.times import format_time
from ..._watch.changes import watch
from .. import flags, lookup, output


def add_command(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(
        subparsers, "watch", "print a line for each change to a TPU, until stopped", _run
    )
    parser.description = (
        f"{parser.description} Several names are joined into one job, so the loss of one hides the loss of "
        "the next. To hear of each TPU on its own, use `tpu-discovery events --follow`."
    )
    flags.add_name(parser)
    flags.add_address_options(parser).add_argument(
        "--since", metavar="GENERATION", help="report a loss if the TPU no longer has this generation"
    )


def _run(args: argparse.Namespace) -> int:
    changes = watch(flags.service(args), flags.names(args), flags.options(args), args.since, terminal.warn)
    output.exit_when_pipe_closes()
    for change in changes:
        now = format_time(time.time())
        terminal.show([_change_json(now, change) if args.json else _change_line(now, change)])
    return 0


def _change_line(now: str, change: Change) -> str:
    found = change.resolution
    where = found and (found.master if found.ordered else f"{len(found.hosts)} hosts")
    detail = f"{where} generation {found.generation}" if found else output.explain(change.error)
    return terminal.marked(f"{now} ", change.status, f" {detail}")


def _change_json(now: str, change: Change) -> str:
    found, error = change.resolution, change.error
    return json.dumps(
        {
            "time": now,
            "status": change.status,
            "lost": change.lost,
            "resolution": found and lookup.as_json(found),
            "error": error and {**error.problem, "code": error.code, "detail": str(error)},
        }
    )

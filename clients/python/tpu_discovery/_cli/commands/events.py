"""`events`: what happened to the TPUs."""

from __future__ import annotations

import argparse
import json

from ..._http.options import EVENT_TYPES, filter_query, period_query, types_query
from ..._rules import terminal
from ..._watch.events import Events, subject_query
from .. import flags, output, tables


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "print what happened to the TPUs, oldest first"
    parser = flags.add_command(subparsers, "events", summary, _run, direct=False)
    parser.add_argument("name", nargs="*", metavar="NAME", help="only these TPUs or groups (default: all)")
    parser.add_argument("--follow", action="store_true", help="go on with new events, until stopped")
    flags.add_period(parser, "all that is kept; 0s with --follow gives only new events")
    flags.add_filters(parser).add_argument(
        "--type",
        dest="event_types",
        action="append",
        metavar="EVENT",
        help=f"only these; may be repeated: {', '.join(EVENT_TYPES)}",
    )


def _run(args: argparse.Namespace) -> int:
    filters = {"status": args.status, "accelerator_type": args.accelerator_type}
    query = [
        *subject_query(flags.names(args), flags.options(args)),
        *period_query(args.since, args.until),
        *types_query(args.event_types),
        *filter_query(filters, flags.labels(args)),
    ]
    if args.follow:
        output.exit_when_pipe_closes()
    event = None
    for event in Events(flags.service(args), query, args.follow, terminal.warn):
        terminal.show([json.dumps(event) if args.json else tables.event_line(event)])
    if event is None and not args.json:
        terminal.tell("No events to show.")
    return 0

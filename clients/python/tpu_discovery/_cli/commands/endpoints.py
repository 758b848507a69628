"""`endpoints`: each worker's address and port."""

from __future__ import annotations

import argparse

from ..._errors import InvalidRequest
from ..._resolve.host_lists import GRPC
from ..._rules import terminal
from .. import flags, lookup


def add_command(subparsers: flags.Subparsers) -> None:
    parser = lookup.add_command(subparsers, "endpoints", "print each worker's host:port, in order", _run)
    parser.add_argument(
        "--format",
        choices=("text", "grpc"),
        help="one on each line (the default), or TensorFlow's comma list",
    )


def _run(args: argparse.Namespace) -> int:
    if args.json and args.format:
        raise InvalidRequest("--json and --format each choose the output. Give one.")
    found = lookup.resolve(args)
    endpoints = found.endpoints
    if args.json:
        terminal.show_json(lookup.as_json(found))
    elif args.format == "grpc":
        terminal.show([",".join(GRPC + endpoint for endpoint in endpoints)])
    else:
        terminal.show(endpoints)
    return 0

"""What the commands that print where a TPU is have in common."""

from __future__ import annotations

import argparse

from .._results import Resolution
from . import flags, output


def add_command(
    subparsers: flags.Subparsers, name: str, summary: str, run: flags.Run, *, waits: bool = False
) -> argparse.ArgumentParser:
    parser = flags.add_command(subparsers, name, summary, run)
    flags.add_name(parser)
    flags.add_resolve_options(parser, waits=waits)
    return parser


def resolve(args: argparse.Namespace) -> Resolution:
    found = flags.resolver(args).resolve(flags.names(args), flags.options(args))
    output.warn_if_stale(found)
    return found


def as_json(found: Resolution) -> dict[str, object]:
    names = ("name", "generation", "master", "endpoints", "slices", "origin", "age", "stale")
    if found.ordered:
        return {name: getattr(found, name) for name in names}
    unranked = {name: None if name in ("master", "endpoints") else getattr(found, name) for name in names}
    return {**unranked, "hosts": found.hosts}

"""`env`: this worker's variables for a framework."""

from __future__ import annotations

import argparse

from ..._rules import frameworks, terminal
from ..._worker.variables import LaunchSettings, prepare_launch
from .. import flags, job_flags, output


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "print this worker's variables for a framework, for `eval`"
    job_flags.add_own_job(flags.add_command(subparsers, "env", summary, _env), needs_framework=True)


def _env(args: argparse.Namespace) -> int:
    settings = LaunchSettings(args.framework, args.coordinator_port, args.megascale_port)
    launch = prepare_launch(flags.resolver(args), flags.names(args), args.rank, flags.options(args), settings)
    output.warn_if_stale(launch.placement.found.tpu)
    if args.json:
        terminal.show_json(launch.variables)
    else:
        unset = [f"unset {name}" for name in launch.unset]
        terminal.show([*unset, *frameworks.shell(launch.variables).splitlines()])
    return 0

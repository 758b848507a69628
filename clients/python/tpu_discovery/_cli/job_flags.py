"""What `env`, `exec`, `run` and `ssh` share: a job's flags, and how its search is shown on a terminal."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from .._errors import InvalidRequest
from .._jobs import JobFinder, LaunchSettings
from .._resolve.resolver import Listener
from .._results import Resolution
from .._rules import terminal
from .._rules.frameworks import FRAMEWORKS
from .._rules.times import duration
from . import flags, output

GRACE = 30.0


class TerminalJobListener:
    def warn(self, message: str) -> None:
        terminal.warn(message)

    def found(self, tpu: Resolution) -> None:
        output.warn_if_stale(tpu)

    @contextlib.contextmanager
    def waiting(self, label: str) -> Iterator[Listener]:
        with terminal.Progress(label) as progress:
            yield output.WaitListener(progress)


def add_own_job(parser: argparse.ArgumentParser, *, needs_framework: bool) -> None:
    """Add the flags of a command that starts this machine's part of a job."""
    flags.add_name(parser)
    group = parser.add_argument_group("job")
    add_framework(group, required=needs_framework)
    add_rank(group)
    flags.add_resolve_options(parser)


def add_framework(group: argparse._ArgumentGroup, *, required: bool) -> None:
    summary = "the framework to set variables for" + ("" if required else " (default: set none)")
    group.add_argument("--framework", required=required, choices=FRAMEWORKS, help=summary)
    group.add_argument(
        "--coordinator-port",
        type=int,
        metavar="PORT",
        help="where rank 0 listens (default: jax 8482, torch 29500)",
    )
    group.add_argument(
        "--megascale-port", type=int, metavar="PORT", help="for traffic between slices (default: 8081)"
    )


def add_rank(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--rank",
        type=int,
        help="this worker's rank, counted across all slices (default: by address, or TPU_WORKER_ID)",
    )


def add_grace(group: argparse._ArgumentGroup, default: float | None) -> None:
    summary = f"time from SIGTERM to SIGKILL (default: {GRACE:g})"
    group.add_argument("--grace", type=duration, default=default, metavar="SECONDS", help=summary)


def settings(args: argparse.Namespace) -> LaunchSettings | None:
    """Return the checked framework and ports, or None if there is no --framework."""
    if args.framework:
        return LaunchSettings(args.framework, args.coordinator_port, args.megascale_port)
    if (args.coordinator_port, args.megascale_port) != (None, None):
        raise InvalidRequest("--coordinator-port and --megascale-port set variables. Give --framework too.")
    return None


def finder(args: argparse.Namespace) -> JobFinder:
    names, options = flags.names(args), flags.options(args)  # checked before --direct starts to list
    return JobFinder.of(flags.service(args), names, options, TerminalJobListener())

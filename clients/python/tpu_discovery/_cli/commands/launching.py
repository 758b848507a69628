"""The commands that a worker runs: `whoami`, `env` and `exec`."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Mapping

from ..._errors import Gone, InvalidRequest
from ..._http.routes import Service
from ..._resolve import job_tpu
from ..._resolve.machine import this_machine
from ..._resolve.resolver import Resolver
from ..._rules import frameworks, terminal
from ..._watch.loss import LossWatcher
from ..._worker.placement import WorkerPlacement, find_tpu, identify
from ..._worker.search import FoundTpu
from ..._worker.supervisor import Supervisor, exec_command
from ..._worker.variables import Launch, LaunchSettings, prepare_launch
from .. import flags, output, tables

LOST = 5  # the exit code of Gone
_GRACE = 30.0


def add_whoami(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "whoami", "show which worker of a TPU this machine is", _whoami)
    flags.add_name(parser)
    _add_rank(parser.add_argument_group("worker"))


def _whoami(args: argparse.Namespace) -> int:
    identity = identify(flags.resolver(args), flags.names(args), args.rank, flags.options(args))
    if args.json:
        terminal.show_json(identity)
    else:
        terminal.show(tables.member_lines(identity))
    return 0


def add_env(subparsers: flags.Subparsers) -> None:
    summary = "print this worker's variables for a framework, for `eval`"
    _add_job(flags.add_command(subparsers, "env", summary, _env), needs_framework=True)


def _env(args: argparse.Namespace) -> int:
    launch = _prepare(flags.resolver(args), args)
    if args.json:
        terminal.show_json(launch.variables)
    else:
        unset = [f"unset {name}" for name in launch.unset]
        terminal.show([*unset, *frameworks.shell(launch.variables).splitlines()])
    return 0


def add_exec(subparsers: flags.Subparsers) -> None:
    summary = "run a command with this worker's variables for a framework"
    parser = flags.add_command(subparsers, "exec", summary, _exec, has_result=False)
    parser.usage = "%(prog)s [NAME ...] [--framework FRAMEWORK] [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(after_dashes=[])
    _add_job(parser, needs_framework=False)
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument(
        "--stop-on-loss",
        action="store_true",
        help="stop the command and exit with 5 if the TPU is preempted, deleted or replaced",
    )
    group.add_argument(
        "--grace", type=float, metavar="SECONDS", help=f"time from SIGTERM to SIGKILL (default: {_GRACE:g})"
    )


def _exec(args: argparse.Namespace) -> int:
    _check_exec(args)
    resolver, environ = flags.resolver(args), dict(os.environ)
    placement: WorkerPlacement | None
    if args.framework:
        launch = _prepare(resolver, args)
        found, placement = launch.placement.found, launch.placement
        environ.update(launch.variables)
        for name in launch.unset:
            del environ[name]
    else:
        found, placement = _find(resolver, args)
    if placement or this_machine().matches(found.internal_hosts):
        environ.update(job_tpu.variables(found.tpu, found.internal_hosts, own_ports=args.port is None))
    if not args.stop_on_loss:
        return exec_command(args.after_dashes, environ)
    return _supervise(resolver.service, args, found, placement, environ)


def _supervise(
    service: Service,
    args: argparse.Namespace,
    found: FoundTpu,
    placement: WorkerPlacement | None,
    environ: Mapping[str, str],
) -> int:
    watcher = LossWatcher(
        service,
        found.tpu,
        found.options,
        terminal.warn,
        named=bool(args.name),
        own_rank=placement.listed_rank if placement else None,
        used_ranks=placement.used_ranks if placement else None,
    )
    if placement and placement.multislice and found.tpu.origin == "service":
        terminal.warn(
            f"Only this slice is watched, since the others are not listed as one job with it. To stop on the "
            f"loss of any of the {placement.slice_count}, name them all."
        )
    supervisor = Supervisor(watcher, _GRACE if args.grace is None else args.grace, service.tokens.processes)
    try:
        status = supervisor.run(args.after_dashes, environ)
    except Gone as loss:
        terminal.tell(f"error: {loss}")
        status = LOST
    # The watcher's thread cannot be stopped. If it woke while Python shut down, the process could abort, and
    # the job's status would be lost.
    os._exit(status)


def _check_exec(args: argparse.Namespace) -> None:
    if args.grace is not None and not (args.stop_on_loss and 0 <= args.grace < math.inf):
        raise InvalidRequest("--grace goes with --stop-on-loss, and takes seconds: 0 or more.")
    check_ports_have_framework(args)
    if args.stop_on_loss and sys.platform != "linux":
        raise InvalidRequest("--stop-on-loss needs Linux. Elsewhere, use `tpu-discovery watch`.")


def check_ports_have_framework(args: argparse.Namespace) -> None:
    if not args.framework and (args.coordinator_port, args.megascale_port) != (None, None):
        raise InvalidRequest("--coordinator-port and --megascale-port set variables. Give --framework too.")


def _add_job(parser: argparse.ArgumentParser, *, needs_framework: bool) -> None:
    flags.add_name(parser)
    group = parser.add_argument_group("job")
    add_framework(group, required=needs_framework)
    _add_rank(group)
    flags.add_resolve_options(parser)


def add_framework(group: argparse._ArgumentGroup, *, required: bool) -> None:
    summary = "the framework to set variables for" + ("" if required else " (default: set none)")
    group.add_argument("--framework", required=required, choices=frameworks.FRAMEWORKS, help=summary)
    group.add_argument(
        "--coordinator-port",
        type=int,
        metavar="PORT",
        help="where rank 0 listens (default: jax 8482, torch 29500)",
    )
    group.add_argument(
        "--megascale-port", type=int, metavar="PORT", help="for traffic between slices (default: 8081)"
    )


def _add_rank(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--rank",
        type=int,
        help="this worker's rank, counted across all slices (default: by address, or TPU_WORKER_ID)",
    )


def _prepare(resolver: Resolver, args: argparse.Namespace) -> Launch:
    settings = LaunchSettings(args.framework, args.coordinator_port, args.megascale_port)
    launch = prepare_launch(resolver, flags.names(args), args.rank, flags.options(args), settings)
    output.warn_if_stale(launch.placement.found.tpu)
    return launch


def _find(resolver: Resolver, args: argparse.Namespace) -> tuple[FoundTpu, WorkerPlacement | None]:
    """Find the TPU for `exec` with no framework. That sets no rank, so this machine need not be a worker."""
    found, placement = find_tpu(
        resolver, flags.names(args), args.rank, flags.options(args).preferring_fresh()
    )
    if found.ignored_name:
        terminal.warn(
            f"Ignoring the inherited name {found.ignored_name!r}: this machine is in {found.tpu.name!r}."
        )
    output.warn_if_stale(found.tpu)
    return found, placement

"""The commands that a worker runs: `whoami`, `env` and `exec`."""

from __future__ import annotations

import argparse
import math
import os
import sys
from typing import TYPE_CHECKING

from .. import _frameworks
from .._errors import Gone, InvalidRequest
from .._inherited import misleading
from .._options import check_options
from . import flags, terminal

if TYPE_CHECKING:
    from .._client import Client
    from .._results import Resolution

_LOST = 5
_GRACE = 30.0


def add_whoami(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "whoami", "show which worker of a TPU this machine is", _whoami)
    flags.add_name(parser)
    _add_rank(parser.add_argument_group("worker"))


def _whoami(args: argparse.Namespace) -> int:
    from . import tables  # which `exec` can do without

    identity = flags.client(args).whoami(flags.names(args), rank=args.rank, **flags.place(args))
    if args.json:
        terminal.show_json(identity)
    else:
        terminal.show(tables.member_lines(identity))
    return 0


def add_env(subparsers: flags.Subparsers) -> None:
    summary = "print this worker's variables for a framework, for `eval`"
    _add_job(flags.add_command(subparsers, "env", summary, _env))


def _env(args: argparse.Namespace) -> int:
    _, variables = _prepare(flags.client(args), args)
    if args.json:
        terminal.show_json(variables)
    else:
        unset = [f"unset {name}" for name in misleading(variables, os.environ)]
        terminal.show([*unset, *_frameworks.shell(variables).splitlines()])
    return 0


def add_exec(subparsers: flags.Subparsers) -> None:
    summary = "run a command with this worker's variables for a framework"
    parser = flags.add_command(subparsers, "exec", summary, _exec, has_result=False)
    parser.usage = "%(prog)s [NAME ...] --framework FRAMEWORK [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(after_dashes=[])
    _add_job(parser)
    group = parser.add_argument_group("loss of the TPU")
    group.add_argument(
        "--stop-on-loss",
        action="store_true",
        help="end the command and exit with 5 if the TPU is preempted, deleted or replaced",
    )
    group.add_argument(
        "--grace", type=float, metavar="SECONDS", help=f"from SIGTERM to SIGKILL (default: {_GRACE:g})"
    )


def _exec(args: argparse.Namespace) -> int:
    from .processes import become

    _check_exec(args)
    client = flags.client(args)
    tpu, variables = _prepare(client, args)
    unset = misleading(variables, os.environ)
    environ = {name: value for name, value in {**os.environ, **variables}.items() if name not in unset}
    if not args.stop_on_loss:
        return become(args.after_dashes, environ)
    from .._loss import LossWatch
    from .supervisor import Supervisor

    place = check_options(flags.keywords(args))._replace(
        network=None, port=None, max_age=None, generation=None
    )
    watch = LossWatch(client._service, flags.names(args), place, tpu, terminal.warn)
    supervisor = Supervisor(watch, _GRACE if args.grace is None else args.grace)
    try:
        status = supervisor.run(args.after_dashes, environ)
    except Gone as loss:
        terminal.tell(f"error: {loss}")
        status = _LOST
    # The watch's thread cannot be stopped. If it woke while Python shut down, the process could abort, and
    # the job's status would be lost.
    os._exit(status)


def _check_exec(args: argparse.Namespace) -> None:
    if args.grace is not None and not (args.stop_on_loss and 0 <= args.grace < math.inf):
        raise InvalidRequest("--grace goes with --stop-on-loss, and takes seconds: 0 or more.")
    if args.stop_on_loss and sys.platform != "linux":
        raise InvalidRequest("--stop-on-loss needs Linux. Elsewhere, use `tpu-discovery watch`.")


def _add_job(parser: argparse.ArgumentParser) -> None:
    flags.add_name(parser)
    group = parser.add_argument_group("job")
    group.add_argument("--framework", required=True, choices=_frameworks.FRAMEWORKS, help="whose variables")
    _add_rank(group)
    group.add_argument(
        "--coordinator-port", type=int, metavar="PORT", help="on rank 0 (default: jax 8482, torch 29500)"
    )
    group.add_argument("--megascale-port", type=int, metavar="PORT", help="between slices (default: 8081)")
    flags.add_resolve_options(parser, wait=None)


def _add_rank(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--rank", type=int, help="this worker, across all slices (default: by address, or TPU_WORKER_ID)"
    )


def _prepare(client: Client, args: argparse.Namespace) -> tuple[Resolution, dict[str, str]]:
    from .._placement import find_worker

    settings = (args.framework, args.coordinator_port, args.megascale_port)
    _frameworks.check_settings(*settings)
    worker = find_worker(client, flags.names(args), args.rank, flags.keywords(args))
    flags.warn_if_stale(worker.tpu)
    return worker.tpu, worker.variables(*settings)

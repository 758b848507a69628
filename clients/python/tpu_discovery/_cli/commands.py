"""The built-in commands. Each is added the way that other packages add theirs."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from collections.abc import Callable

from .._cluster_spec import cluster_spec
from .._errors import InvalidRequest
from .._host_lists import GRPC
from .._options import STATUSES
from .._results import Change, Resolution
from . import flags, launching, node_pools, tables, terminal
from .flags import Subparsers


def _address_command(
    subparsers: Subparsers, name: str, summary: str, run: flags.Run, wait: float | None = None
) -> argparse.ArgumentParser:
    parser = flags.add_command(subparsers, name, summary, run)
    flags.add_name(parser)
    flags.add_resolve_options(parser, wait=wait)
    return parser


def _add_list(subparsers: Subparsers) -> None:
    group = flags.add_command(subparsers, "list", "list the TPUs", _list).add_argument_group("filters")
    group.add_argument("--status", choices=STATUSES, help="only with this status")
    flags.add_place(group)
    group.add_argument("--accelerator-type", metavar="TYPE", help="only of this type, such as v4-32")
    group.add_argument("--label", action="append", metavar="KEY=VALUE", help="only with this label; repeats")


def _list(args: argparse.Namespace) -> int:
    tpus = flags.client(args).list(
        status=args.status,
        accelerator_type=args.accelerator_type,
        labels=_labels(args.label or []),
        **flags.place(args),
    )
    flags.warn_if_stale(tpus)
    for scope in tpus.unchecked:
        terminal.warn(f"TPUs may be missing: {scope.get('scope')} was not checked. {scope.get('detail')}")
    if args.json:
        terminal.show_json({"tpus": tpus, "unchecked": tpus.unchecked})
    elif tpus:
        terminal.show(tables.tpu_table(tpus))
    else:
        terminal.tell("No TPUs to show.")
    return 0


def _labels(pairs: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise InvalidRequest(f"--label {key[:80]!r} has no value. Write it as KEY=VALUE.")
        if labels.setdefault(key, value) != value:
            raise InvalidRequest(f"--label {key[:80]!r} has two values, and no TPU has both. Give one.")
    return labels


def _add_describe(subparsers: Subparsers) -> None:
    flags.add_name(
        flags.add_command(subparsers, "describe", "show a TPU and its workers, in any state", _describe)
    )


def _describe(args: argparse.Namespace) -> int:
    tpu = flags.client(args).describe(flags.names(args), **flags.place(args))
    flags.warn_if_stale(tpu)
    if args.json:
        terminal.show_json(tpu)
    else:
        terminal.show(tables.description_lines(tpu))
    return 0


def _add_master(subparsers: Subparsers) -> None:
    _address_command(subparsers, "master", "print the grpc:// address of a TPU's first worker", _master)


def _master(args: argparse.Namespace) -> int:
    master = flags.resolve(args).master
    if args.json:
        terminal.show_json({"master": master})
    else:
        terminal.show([master])
    return 0


def _add_endpoints(subparsers: Subparsers) -> None:
    parser = _address_command(subparsers, "endpoints", "print each worker's host:port, in order", _endpoints)
    parser.add_argument(
        "--format", choices=("text", "grpc"), help="one a line (the default), or TensorFlow's comma list"
    )


def _endpoints(args: argparse.Namespace) -> int:
    if args.json and args.format:
        raise InvalidRequest("--json and --format each choose the output. Give one.")
    found = flags.resolve(args)
    if args.json:
        terminal.show_json(_members(found))
    elif args.format == "grpc":
        terminal.show([",".join(GRPC + endpoint for endpoint in found.endpoints)])
    else:
        terminal.show(found.endpoints)
    return 0


def _members(found: Resolution) -> dict[str, object]:
    members = ("name", "generation", "master", "endpoints", "slices", "origin", "age", "stale")
    return {member: getattr(found, member) for member in members}


def _add_cluster_spec(subparsers: Subparsers) -> None:
    summary = "print a TPU's TensorFlow ClusterSpec as JSON"
    group = _address_command(subparsers, "cluster-spec", summary, _cluster_spec).add_argument_group("jobs")
    group.add_argument(
        "--job-name", default="worker", metavar="JOB", help="the workers' job (default: worker)"
    )
    group.add_argument("--coordinator-name", metavar="JOB", help="add a job of this name for a coordinator")
    group.add_argument("--coordinator-address", metavar="HOST:PORT", help="where that coordinator listens")


def _cluster_spec(args: argparse.Namespace) -> int:
    coordinator = {"coordinator_name": args.coordinator_name, "coordinator_address": args.coordinator_address}
    cluster_spec((), args.job_name, **coordinator)  # an outage must not hide a bad flag
    terminal.show_json(flags.resolve(args).cluster_spec(args.job_name, **coordinator))
    return 0


def _add_wait(subparsers: Subparsers) -> None:
    _address_command(subparsers, "wait", "wait until a TPU is ready, and print its master", _wait, math.inf)


def _wait(args: argparse.Namespace) -> int:
    from .progress import Progress  # brings in threads, which other commands can do without

    with contextlib.closing(Progress()) as progress:
        found = flags.ask(args, progress.report)
    flags.warn_if_stale(found)
    if args.json:
        terminal.show_json(_members(found))
    else:
        terminal.show([found.master])
    return 0


def _add_watch(subparsers: Subparsers) -> None:
    parser = flags.add_command(
        subparsers, "watch", "print a line for each change to a TPU, until stopped", _watch
    )
    flags.add_name(parser)
    flags.add_address_options(parser).add_argument(
        "--since", metavar="GENERATION", help="report a loss if the TPU no longer has this generation"
    )


def _watch(args: argparse.Namespace) -> int:
    changes = flags.client(args).watch(
        flags.names(args),
        since=args.since,
        **flags.place(args),
        network=args.network,
        port=args.port,
        allow=args.allow,
    )
    for change in changes:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        terminal.show([_change_json(now, change) if args.json else _change_line(now, change)])
    return 0


def _change_line(now: str, change: Change) -> str:
    found = change.resolution
    account = f"{found.master} generation {found.generation}" if found else change.error
    return f"{now} {change.status} {account}"


def _change_json(now: str, change: Change) -> str:
    import json

    found, error = change.resolution, change.error
    return json.dumps(
        {
            "time": now,
            "status": change.status,
            "lost": change.lost,
            "resolution": found and _members(found),
            "error": error and {**error.problem, "code": error.code, "detail": str(error)},
        }
    )


BUILT_IN: dict[str, Callable[[Subparsers], None]] = {
    "list": _add_list,
    "describe": _add_describe,
    "master": _add_master,
    "endpoints": _add_endpoints,
    "cluster-spec": _add_cluster_spec,
    "wait": _add_wait,
    "watch": _add_watch,
    "whoami": launching.add_whoami,
    "env": launching.add_env,
    "exec": launching.add_exec,
    "node-pools": node_pools.add_node_pools,
}

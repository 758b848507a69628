"""Runs `create` and `delete`, and on every way out says what they leave."""

import argparse
import json
import math
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol, TypeVar

from tpu_discovery import DiscoveryError, InvalidRequest
from tpu_discovery._rules import terminal
from tpu_discovery._rules.addresses import join_endpoint
from tpu_discovery._rules.names import check_names
from tpu_discovery_service.fleet.tpu import Selection
from tpu_discovery_service.sources.google.connection import TpuApi

from . import arguments
from .create import Creation, CreationPlan
from .delete import Deletion, DeletionPlan
from .errors import ApiError
from .lost import read_lost
from .resources import ALL_ZONES, Api, Attempt, Ref
from .tpu_api import CloudTpuApi, Spec, delete_request
from .waiting import Interrupted, Waiter

T_co = TypeVar("T_co", covariant=True)

_TIMEOUT = 3600.0
_REPAIR_TIMEOUT = 600.0  # a TPU that was born unhealthy has recovered in a minute; others never did


class Work(Protocol[T_co]):
    def run(self) -> T_co: ...

    def report(self) -> list[str]: ...


def create(args: argparse.Namespace) -> int:
    if not (zones := arguments.read_zones(args)):
        raise InvalidRequest("There is no zone to create it in. Give --zone, or set TPU_DISCOVERY_ZONE.")
    spec = arguments.read_spec(args, zones)
    # A queue can take days, and a timeout gives up the place in it.
    timeout = arguments.read_seconds("--timeout", args.timeout, math.inf if args.queued else _TIMEOUT)
    plan = CreationPlan(
        names=arguments.read_tpu_names(args),
        replace=args.replace,
        repair_timeout=arguments.read_seconds("--repair-timeout", args.repair_timeout, _REPAIR_TIMEOUT),
        valid_for=_seconds_until(spec.valid_until),
        lost=read_lost(),
        refs=arguments.read_places(args, zones, args.name),
    )
    if args.dry_run:
        command_id = str(uuid.uuid4())
        requests = [spec.request(ref, Attempt(str(uuid.uuid4()), command_id)) for ref in plan.refs]
        return _print_dry_run(plan.refs[0], requests)
    try:
        made = _run(lambda api, waiter: Creation(api, waiter, plan), plan.refs[0], timeout, spec)
    except Interrupted as interruption:
        return interruption.exit_code
    return _print_created(Selection(args.name, made.tpus), as_json=args.json)


def delete(args: argparse.Namespace) -> int:
    names, zones = check_names(args.name), arguments.read_zones(args)
    timeout = arguments.read_seconds("--timeout", args.timeout, _TIMEOUT)
    if args.dry_run and not zones:
        raise InvalidRequest("--dry-run calls nothing, so it cannot find the zone. Give --zone.")
    if not (args.yes or args.dry_run or all(each and each.isatty() for each in (sys.stdin, sys.stderr))):
        raise InvalidRequest(
            f"There is no terminal to confirm on. Pass --yes to delete {' and '.join(names)} without asking."
        )
    places = arguments.read_places(args, zones or [ALL_ZONES], names[0])
    if args.dry_run:
        refs = (replace(place, name=name) for name in names for place in places)
        return _print_dry_run(places[0], [delete_request(ref, force=True) for ref in refs])
    plan = DeletionPlan(places=places, names=names, zones_named=bool(args.zone and zones), ask=not args.yes)
    try:
        deleted = _run(lambda api, waiter: Deletion(api, waiter, plan), places[0], timeout)
    except Interrupted as interruption:
        return interruption.exit_code
    if lost := read_lost():
        lost.forget_if_among(each for found in deleted.values() for each in found)
    if args.json:
        results = [
            {"name": name, "project": places[0].project, "zone": found[0].ref.zone, "deleted": True}
            | {"zones": list(dict.fromkeys(each.ref.zone for each in found))}
            for name, found in deleted.items()
        ]
        terminal.show_json(results if len(names) > 1 else results[0])
    return 0


def _run(
    begin: Callable[[Api, Waiter], Work[T_co]], place: Ref, timeout: float, spec: Spec | None = None
) -> T_co:
    """Do the work. However that ends, its report is the last line on standard error."""
    waiter = Waiter(timeout, terminal.Progress())
    with closing(TpuApi(place.endpoint)) as connection, waiter.interruptible():
        work = begin(CloudTpuApi(connection, waiter.call_timeout, spec), waiter)
        try:
            try:
                with waiter.progress:
                    result = work.run()
            finally:
                waiter.wind_down(0)
        except (ApiError, DiscoveryError) as caught:
            error = caught.explain() if isinstance(caught, ApiError) else caught
            raise type(error)(" ".join((str(error), *work.report())), code=error.code) from caught
        except BaseException as caught:
            cause = str(caught) if isinstance(caught, Interrupted) else "Failed."
            terminal.tell(" ".join((cause, *work.report())))
            raise
        terminal.tell(" ".join(work.report()))
    return result


def _seconds_until(end: timedelta | datetime | None) -> float:
    if end is None:
        return math.inf
    return (end if isinstance(end, timedelta) else end - datetime.now(UTC)).total_seconds()


def _print_dry_run(place: Ref, requests: Sequence[Any]) -> int:
    kind = type(requests[0])
    shown = [json.loads(kind.to_json(each, always_print_fields_with_no_presence=False)) for each in requests]
    method = kind.__name__.removesuffix("Request")
    terminal.show_json({"endpoint": str(place.endpoint), "method": method, "requests": shown})
    return 0


def _print_created(tpu: Selection, *, as_json: bool) -> int:
    first = tpu.slices[0]
    workers = (worker for each in tpu.slices for worker in each.workers)
    endpoints = [join_endpoint(worker.address, worker.port) for worker in workers if worker.address]
    master = f"grpc://{endpoints[0]}"
    if as_json:
        terminal.show_json(
            {
                "name": tpu.name,
                "project": first.project,
                "zone": first.zone,
                "accelerator_type": first.accelerator_type,
                "generation": tpu.generation,
                "master": master,
                "endpoints": endpoints,
            }
        )
    else:
        terminal.show([master])
    return 0

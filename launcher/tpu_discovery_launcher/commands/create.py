"""`create`: get a TPU, and print where it is."""

import argparse
import math
from datetime import UTC, datetime, timedelta

from tpu_discovery import InvalidRequest
from tpu_discovery._cli import flags
from tpu_discovery._rules import terminal
from tpu_discovery._rules.addresses import join_endpoint
from tpu_discovery._rules.signals import Interrupted
from tpu_discovery._rules.times import duration
from tpu_discovery_service.fleet.tpu import Selection

from ..provision.lost import read_lost
from . import cloud_flags, spec_flags

_REPAIR_TIMEOUT = 600.0  # a TPU that was born unhealthy has recovered in a minute; others never did
_EPILOG = """\
exit codes: 1 quota, deleted meanwhile or another failure, 2 usage, 3 not found,
4 not ready, 5 no zone delivered but one may later, 6 unavailable, 7 denied

examples:
  tpu-discovery create train --project my-project --zone us-east5-b --zone us-east1-d \\
    --accelerator-type v6e-8 --version v2-alpha-tpuv6e --spot
  tpu-discovery create train --queued --replace --project my-project --zone us-east5-b \\
    --zone us-east1-d --accelerator-type v6e-16 --version v2-alpha-tpuv6e --spot
"""


def add_command(subparsers: flags.Subparsers) -> None:
    parser = subparsers.add_parser(
        "create",
        help="create a TPU with your own Google credentials",
        description="Create a TPU through the Cloud TPU API, wait for it, and print its master address.\n"
        "It is billed until it is deleted.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", help="the TPU's name")
    cloud_flags.add_location(
        parser, "where to create it; repeat it for more zones (default: TPU_DISCOVERY_ZONE)"
    )
    spec_flags.add_spec(parser)
    parser.add_argument(
        "--replace",
        action="store_true",
        help="first delete a preempted, suspended or failed namesake; never a living or stopped one",
    )
    parser.add_argument(
        "--repair-timeout",
        metavar="SECONDS",
        type=duration,
        help="replace a TPU that is delivered unhealthy and stays so for this long (default: 600)",
    )
    cloud_flags.add_common(
        parser,
        "stop waiting after this long; Google's work goes on (default: 3600). "
        "With --queued there is no limit by default, and at the limit the requests are withdrawn",
    )
    parser.set_defaults(run=_create)


def _create(args: argparse.Namespace) -> int:
    from ..provision import execute
    from ..provision.create import CreationPlan

    if not (zones := cloud_flags.read_zones(args)):
        raise InvalidRequest("There is no zone to create it in. Give --zone, or set TPU_DISCOVERY_ZONE.")
    spec = spec_flags.read_spec(args, zones)
    # A queue can take days, and a timeout gives up the place in it.
    timeout = cloud_flags.read_seconds(
        "--timeout", args.timeout, math.inf if args.queued else cloud_flags.TIMEOUT
    )
    plan = CreationPlan(
        names=spec_flags.read_tpu_names(args),
        replace=args.replace,
        repair_timeout=cloud_flags.read_seconds("--repair-timeout", args.repair_timeout, _REPAIR_TIMEOUT),
        valid_for=_seconds_until(spec.valid_until),
        lost=read_lost(),
        refs=cloud_flags.read_places(args, zones, args.name),
    )
    spec = spec_flags.with_ssh_key(spec, args)
    if args.dry_run:
        terminal.show_json(execute.preview_create(plan, spec))
        return 0
    try:
        made = execute.create(plan, spec, timeout)
    except Interrupted as interruption:
        return interruption.exit_code
    return _print_created(Selection(args.name, made.tpus), as_json=args.json)


def _seconds_until(end: timedelta | datetime | None) -> float:
    if end is None:
        return math.inf
    return (end if isinstance(end, timedelta) else end - datetime.now(UTC)).total_seconds()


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

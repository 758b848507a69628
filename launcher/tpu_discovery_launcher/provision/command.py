"""The flags of `create` and `delete`. `--help` loads this module, so it imports `main` only to run one."""

from __future__ import annotations

import argparse

_CREATE_EPILOG = """\
exit codes: 1 quota, deleted meanwhile or another failure, 2 usage, 3 not found,
4 not ready, 5 no zone delivered but one may later, 6 unavailable, 7 denied

examples:
  tpu-discovery create train --project my-project --zone us-east5-b --zone us-east1-d \\
    --accelerator-type v6e-8 --version v2-alpha-tpuv6e --spot
  tpu-discovery create train --queued --replace --project my-project --zone us-east5-b \\
    --zone us-east1-d --accelerator-type v6e-16 --version v2-alpha-tpuv6e --spot
"""
_DELETE_EPILOG = """\
exit codes: 1 declined or failed, 2 usage or ambiguous, 3 not found,
4 still deleting, 5 replaced meanwhile, 6 unavailable, 7 denied

examples:
  tpu-discovery delete train
  tpu-discovery delete train eval --project my-project --zone us-east5-b --yes
"""


def add_create(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "create",
        help="create a TPU with your own Google credentials",
        description="Create a TPU through the Cloud TPU API, wait for it, and print its master address.\n"
        "It is billed until it is deleted.",
        epilog=_CREATE_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", help="the TPU's name")
    _add_location_flags(parser, "where to create it; repeat it for more zones (default: TPU_DISCOVERY_ZONE)")
    parser.add_argument("--accelerator-type", metavar="TYPE", required=True, help="such as v5litepod-8")
    parser.add_argument("--version", required=True, help="the runtime version, such as tpu-ubuntu2204-base")
    parser.add_argument("--network", help="the VPC network (default: the one named default)")
    parser.add_argument("--subnetwork", help="a subnetwork of it, in the zone's region")
    parser.add_argument("--range", metavar="CIDR", help="a /29 address block (default: Google's choice)")
    parser.add_argument("--internal-ips", action="store_true", help="give the workers no external addresses")
    parser.add_argument("--description", metavar="TEXT", help="a note to keep with the TPU")
    parser.add_argument("--label", metavar="KEY=VALUE", action="append", default=[], help="may repeat")
    for flag, metavar, summary in (
        ("--metadata", "KEY=VALUE", "the workers' metadata; may repeat, or be a comma list"),
        ("--metadata-from-file", "KEY=FILE", "the same, with each value read from a file"),
        ("--startup-script", "FILE", "a script that each worker runs as root when it boots"),
        ("--tags", "TAG", "network tags, for firewall rules; may repeat, or be a comma list"),
        ("--data-disk", "source=DISK[,mode=read-only]", "attach a disk that exists; may repeat"),
    ):
        parser.add_argument(flag, metavar=metavar, action="append", default=[], help=summary)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--preemptible", action="store_true", help="cheaper; may be preempted; lasts 24 hours")
    kind.add_argument("--spot", action="store_true", help="cheaper; may be preempted; has no time limit")
    kind.add_argument("--reserved", action="store_true", help="use the project's reserved capacity")
    kind.add_argument("--reservation", metavar="NAME", help="use this reservation; needs --queued")
    parser.add_argument(
        "--service-account", metavar="EMAIL", help="what the workers run as (default: Compute Engine's)"
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="first delete a preempted, suspended or failed namesake; never a living or stopped one",
    )
    parser.add_argument(
        "--repair-timeout",
        metavar="SECONDS",
        type=float,
        help="replace a TPU that is delivered unhealthy and stays so for this long (default: 600)",
    )
    queue = parser.add_argument_group("queued resources")
    queue.add_argument(
        "--queued",
        action="store_true",
        help="wait in line in every --zone, keep the first TPU to be ready, and withdraw the rest",
    )
    queue.add_argument("--slices", metavar="N", type=int, help="ask for N slices, named NAME-0 onward")
    queue.add_argument(
        "--valid-until",
        metavar="TIME",
        help="when Google is to give up: 90m, 6h or 2d from now, or a time such as 2030-01-02T03:04:05Z",
    )
    _add_common_flags(
        parser,
        "stop waiting after this long; Google's work goes on (default: 3600). "
        "With --queued there is no limit by default, and at the limit the requests are withdrawn",
    )
    parser.set_defaults(run=_create)


def add_delete(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "delete",
        help="delete TPUs with your own Google credentials",
        description="Find each TPU and its queued resource, show them, ask for confirmation, delete them,\n"
        "and wait until they are gone.",
        epilog=_DELETE_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", nargs="+", help="a TPU's or a queued resource's name")
    _add_location_flags(parser, "where to look; may repeat (default: TPU_DISCOVERY_ZONE, then every zone)")
    parser.add_argument("--yes", action="store_true", help="do not ask; needed where there is no terminal")
    parser.add_argument("--queued", action="store_true", help="leave out TPUs that no queued resource made")
    _add_common_flags(parser, "stop waiting after this long; Google's work goes on (default: 3600)")
    parser.set_defaults(run=_delete)


def _create(args: argparse.Namespace) -> int:
    from . import main

    return main.create(args)


def _delete(args: argparse.Namespace) -> int:
    from . import main

    return main.delete(args)


def _add_location_flags(parser: argparse.ArgumentParser, zone_help: str) -> None:
    parser.add_argument(
        "--project",
        action="append",
        help="the Google Cloud project (default: TPU_DISCOVERY_PROJECT, GOOGLE_CLOUD_PROJECT, "
        "CLOUDSDK_CORE_PROJECT, then the credentials')",
    )
    parser.add_argument("--zone", action="append", help=zone_help)


def _add_common_flags(parser: argparse.ArgumentParser, timeout_help: str) -> None:
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help=timeout_help)
    parser.add_argument("--dry-run", action="store_true", help="print the request as JSON and call nothing")
    parser.add_argument(
        "--api-endpoint",
        metavar="URL",
        help="http:// or grpc:// for an emulator (default: TPU_DISCOVERY_API_ENDPOINT, then Google's)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

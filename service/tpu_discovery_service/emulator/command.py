"""`tpu-discovery emulator`. Every command loads this module, so heavy imports are inside functions."""

from __future__ import annotations

import argparse
import ipaddress
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_discovery import InvalidRequest
from tpu_discovery._rules.addresses import is_host

if TYPE_CHECKING:
    from .cloud import Cloud

_OPERATION_SECONDS = 1.0  # long enough to see a node CREATING


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "emulator",
        help="run a local stand-in for the Cloud TPU API",
        description="Run a local stand-in for Cloud TPU API v2, GKE's node pools and Compute Engine.\n"
        "It prints its two URLs once it is listening. Port 0 means any free port.",
        epilog="examples:\n  tpu-discovery emulator\n  tpu-discovery emulator --fleet tpus.yaml",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    fleet = parser.add_mutually_exclusive_group()
    fleet.add_argument(
        "--fleet",
        metavar="FILE",
        action="append",
        help="start with these TPUs: what `gcloud compute tpus tpu-vm list` prints as JSON or YAML",
    )
    fleet.add_argument("--empty", action="store_true", help="start with no TPUs")
    parser.add_argument(
        "--addresses",
        metavar="IP,IP,...",
        help="give these addresses, in turn, to TPUs made through Google's API (default: 192.0.2.x)",
    )
    parser.add_argument(
        "--bind",
        metavar="HOST:PORT",
        default="127.0.0.1:8401",
        help="address for REST and the control API (default: %(default)s)",
    )
    parser.add_argument(
        "--grpc-bind",
        metavar="HOST:PORT",
        default="127.0.0.1:8402",
        help="address for gRPC (default: %(default)s)",
    )
    parser.set_defaults(run=_run)


def exposure_warning(host: str) -> str | None:
    """Return a warning unless `host` is loopback. Other hosts are allowed, since a container needs one."""
    with suppress(ValueError):
        if host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return (
        f"Warning: {host} is not a loopback address, and the emulator has no access control. "
        "Anyone who can reach it can read and change its fleet."
    )


def _run(args: argparse.Namespace) -> int:
    bind, grpc_bind = _parse_address("--bind", args.bind), _parse_address("--grpc-bind", args.grpc_bind)
    with _until_signal():
        _serve(args, bind, grpc_bind)
    return 0


def _serve(args: argparse.Namespace, bind: tuple[str, int], grpc_bind: tuple[str, int]) -> None:
    from . import demo
    from .server import Emulator

    emulator = Emulator(bind, grpc_bind)
    emulator.cloud.set_operation_time(_OPERATION_SECONDS)
    if args.addresses is not None:
        emulator.cloud.set_addresses(args.addresses.split(","))
    if args.fleet:
        _load_fleet(emulator.cloud, map(Path, args.fleet))
    elif not args.empty:
        demo.populate(emulator.cloud)
    with emulator:
        for warning in filter(None, map(exposure_warning, sorted({bind[0], grpc_bind[0]}))):
            print(warning, file=sys.stderr)
        print(f"REST {emulator.url}\ngRPC {emulator.grpc_url}", flush=True)
        while True:
            # Sleep briefly, because a signal that is delivered to another thread does not end a sleep.
            time.sleep(0.2)


@contextmanager
def _until_signal() -> Iterator[None]:
    """End the block quietly on SIGINT or SIGTERM, even if the shell set SIGINT to be ignored."""
    stops = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _parse_address(flag: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.*:.*)\]|([^:]+)):([0-9]{1,5})", text)
    if not match or not is_host(host := match[1] or match[2]) or int(match[3]) > 65535:
        raise InvalidRequest(
            f"{flag} {text!r:.80} is not an address. Give HOST:PORT, such as 127.0.0.1:8401 or [::1]:0."
        )
    return host, int(match[3])


def _load_fleet(cloud: Cloud, paths: Iterable[Path]) -> None:
    """Add the nodes in files that gcloud printed. Raises InvalidRequest with the file and place at fault."""
    from ..sources import SourceError
    from ..sources.inventory.entries import read_entries

    places: dict[str, str] = {}
    for path in paths:
        try:
            entries = read_entries(path)
        except SourceError as error:
            raise InvalidRequest(str(error)) from error
        for entry in entries:
            place = f"{path}, {entry.where}"
            try:
                # gcloud may be newer than the installed library, and print fields that it lacks.
                cloud.put(_as_v2(entry.fields), drop_unknown=True)
            except InvalidRequest as error:
                raise InvalidRequest(f"{place}: {error}") from error
            name = entry.fields["name"]
            if name in places:
                raise InvalidRequest(f"{place}: {name!r} is also at {places[name]}. Remove one of them.")
            places[name] = place


def _as_v2(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert a node's API v1 fields to v2. As in an inventory, a node with no state is READY."""
    node = {"state": "READY", **fields}
    if "tensorflowVersion" in node:
        node.setdefault("runtimeVersion", node["tensorflowVersion"])
    if "ipAddress" in node and not node.get("networkEndpoints"):
        node["networkEndpoints"] = [{"ipAddress": node["ipAddress"], "port": node.get("port")}]
    return node

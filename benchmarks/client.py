"""A warm `Client.master()` beside `get_node` of Google's library, each against a server on the other core."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import grpc
from google.auth.credentials import AnonymousCredentials
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport

from tests.running import COMMAND
from tpu_discovery import Client

from .processes import free_port, running, service
from .rounds import Figures, alternate

_NODE = "projects/demo-project/locations/us-central2-b/nodes/demo-v4-32"


def measure() -> Figures:
    port, grpc_address = free_port(), f"127.0.0.1:{free_port()}"
    command = [COMMAND, "emulator", "--bind", f"127.0.0.1:{port}", "--grpc-bind", grpc_address]
    with running(command, port, f"/v2/{_NODE}") as emulator, service("--demo") as replica:
        options = {"api_endpoint": emulator.url}
        rest = tpu_v2.TpuClient(transport="rest", credentials=AnonymousCredentials(), client_options=options)
        with tpu_v2.TpuClient(
            transport=TpuGrpcTransport(channel=grpc.insecure_channel(grpc_address))
        ) as fast:
            calls = {
                "Client.master()": partial(Client(replica.url, fallback=False).master, "demo-v4-32"),
                "get_node over gRPC": partial(_master, fast),
                "get_node over REST": partial(_master, rest),
            }
            times = alternate({name: partial(_median_ms, call) for name, call in calls.items()})
    return {f"{name}, ms": milliseconds for name, (milliseconds,) in times.items()}


def _master(client: tpu_v2.TpuClient) -> str:
    first = client.get_node(name=_NODE).network_endpoints[0]
    return f"grpc://{first.ip_address}:{first.port}"


def _median_ms(call: Callable[[], str]) -> list[float]:
    times = []
    for _ in range(500):
        began = time.perf_counter()
        assert call() == "grpc://192.0.2.2:8470"
        times.append(1000 * (time.perf_counter() - began))
    return [statistics.median(times)]

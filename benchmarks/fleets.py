"""Fleets of a given size, in an emulator inside the measuring process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tests.running import eventually
from tpu_discovery_service.emulator.server import Emulator

PROJECT = "bench"
SCOPE = f"projects/{PROJECT}/locations/-"


def tpu_name(index: int) -> str:
    return f"tpu-{index:05}"


def node_name(index: int) -> str:
    return f"projects/{PROJECT}/locations/us-central2-b/nodes/{tpu_name(index)}"


def endpoints_path(index: int) -> str:
    return f"/tpus/{tpu_name(index)}/endpoints"


def create(emulator: Emulator, index: int, workers: int, first_octet: int = 2) -> None:
    addresses = [f"192.0.2.{first_octet + worker}" for worker in range(workers)]
    emulator.cloud.create(node_name(index), accelerator_type=f"v4-{8 * workers}", addresses=addresses)


@contextmanager
def fleet(tpus: int, workers: int) -> Iterator[Emulator]:
    with Emulator() as emulator:
        for index in range(tpus):
            create(emulator, index, workers)
        yield emulator


def flags(emulator: Emulator) -> list[str]:
    return ["--project", PROJECT, "--api-endpoint", emulator.grpc_url]


def listings(emulator: Emulator) -> int:
    return emulator.cloud.calls()["ListNodes"]


def await_listing(emulator: Emulator) -> int:
    """Return, with the count so far, just as a call arrives."""
    before = listings(emulator)
    eventually(lambda: listings(emulator) > before)
    return listings(emulator)


@contextmanager
def churning(emulator: Emulator, workers: int) -> Iterator[None]:
    """Create the first TPU anew ten times a second, so that every listing has a change."""
    done = threading.Event()

    def churn() -> None:
        while not done.wait(0.1):
            create(emulator, 0, workers)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

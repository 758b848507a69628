"""The asyncio example as a real process, against a real service. It exits only once its threads end."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.running import Service, eventually, metric
from tests.service.rig import PROJECT, node_name
from tpu_discovery_service.emulator.server import Emulator

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/asyncio_watch.py"
PATIENCE = 15  # less than one long poll
MANY_TASKS = """
import asyncio, sys
from asyncio_watch import Client, wait, watch

async def follow(client):
    async for change in watch(client, "absent"):
        pass

async def main():
    client = Client()
    tasks = [asyncio.create_task(wait(client, "absent")) for _ in range(20)]
    tasks += [asyncio.create_task(follow(client)) for _ in range(20)]
    await asyncio.to_thread(sys.stdin.readline)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    print(sum(task.cancelled() for task in tasks))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def emulator():
    with Emulator() as running:
        yield running


@pytest.fixture(scope="module")
def service(emulator):
    with Service("--project", PROJECT, "--api-endpoint", emulator.grpc_url, "--refresh", 0.1) as running:
        running.await_ready()
        yield running


@pytest.fixture
def python(service):
    def start(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-B", *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
            text=True,
            cwd=EXAMPLE.parent,
            env=os.environ | {"TPU_DISCOVERY_URL": service.url},
            # A shell starts background jobs, and so perhaps this test, with SIGINT ignored.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start
    await_waiters(service, 0)


def await_waiters(service, count):
    eventually(lambda: metric(service.url, "tpu_discovery_waiters") == count, PATIENCE)


def finish(process):
    output, errors = process.communicate(timeout=PATIENCE)
    return process.returncode, output, errors


def test_it_waits_for_a_tpu_and_ends_with_its_loss(python, service, cloud):
    process = python(EXAMPLE, "late", "600")
    await_waiters(service, 1)
    cloud.create(node_name("late"))
    assert process.stdout.readline().startswith("grpc://192.0.2.")
    assert process.stdout.readline() == "ready\n"
    cloud.preempt(node_name("late"))
    assert finish(process) == (0, "gone\n", "")


def test_wait_for_ends_the_wait(python):
    assert finish(python(EXAMPLE, "absent", "0.5")) == (1, "", "absent was not ready in time.\n")


def test_ctrl_c_ends_the_wait(python, service):
    process = python(EXAMPLE, "absent", "600")
    await_waiters(service, 1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "")


def test_ctrl_c_ends_the_watch(python, service, cloud):
    cloud.create(node_name("watched"))
    process = python(EXAMPLE, "watched", "600")
    assert [process.stdout.readline() for _ in range(2)][1] == "ready\n"
    await_waiters(service, 1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "")


def test_more_tasks_than_asyncio_has_threads_run_and_are_cancelled(python, service):
    process = python("-c", MANY_TASKS)
    await_waiters(service, 40)
    assert finish(process) == (0, "40\n", "")

"""The client and its commands against real `serve` processes."""

import contextlib
import json
import os
import pty
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.running import COMMAND, Service, eventually
from tpu_discovery import Ambiguous, Client, Gone, InvalidRequest, NotFound, NotReady, Unavailable

NODE = "projects/p/locations/us-central2-b/nodes/train"
ADDRESSES = ["192.0.2.9", "192.0.2.2"]
MASTER = "grpc://192.0.2.9:8470"


@pytest.fixture
def serve(emulator):
    with contextlib.ExitStack() as stack:

        def start(*flags, refresh=0.1, **options):
            source = ("--project", "p", "--api-endpoint", emulator.grpc_url, "--refresh", refresh)
            service = stack.enter_context(Service(*source, *flags, **options))
            eventually(lambda: service.get("/readyz").status == 200)
            return service

        yield start


@pytest.fixture
def command():
    with contextlib.ExitStack() as stack:

        def start(service, *arguments, stderr=subprocess.PIPE):
            line, env = [COMMAND, *arguments, "--url", service.url], {**os.environ, "TERM": "xterm"}
            process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def told(changes):
    change = next(changes)
    return change.status, change.lost


def test_a_watch_tells_each_loss_once_and_before_the_successor_is_ready(serve, cloud):
    cloud.create(NODE)
    changes = Client(serve().url).watch("train")
    assert told(changes) == ("ready", False)
    cloud.create(NODE, state="CREATING")
    assert [told(changes), told(changes)] == [("replaced", True), ("not_ready", False)]
    cloud.preempt(NODE)
    assert told(changes) == ("gone", True)
    cloud.delete(NODE)
    assert told(changes) == ("not_found", False)


def test_a_watch_hears_of_a_preemption_from_a_stale_listing(serve, cloud):
    cloud.create(NODE)
    service = serve()
    found = Client(service.url).resolve("train")
    cloud.preempt(NODE)
    eventually(lambda: service.get("/tpus/train/master").status == 410)
    cloud.fail(503)
    eventually(lambda: service.events("scope_failed"))
    assert told(Client(service.url).watch("train", since=found)) == ("gone", True)


def test_a_short_timeout_does_not_turn_gone_into_a_fallback(serve, cloud, monkeypatch):
    cloud.create(NODE, state="PREEMPTED")
    client = Client(serve(refresh=60).url, timeout=0.9)
    monkeypatch.setenv("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "grpc://192.0.2.77:8470")
    cloud.delay(5)
    with pytest.raises(Gone):
        client.master("train")


def test_the_watch_command_ends_when_its_reader_does(serve, cloud, command):
    cloud.create(NODE)
    watch = command(serve(), "watch", "train")
    assert "ready" in watch.stdout.readline()
    watch.stdout.close()
    assert (watch.wait(30), watch.stderr.read()) == (141, "")


def test_answers_errors_and_fallback(serve, cloud, monkeypatch):
    cloud.create(NODE, addresses=ADDRESSES)
    cloud.create(f"{NODE}-new", state="CREATING")
    cloud.create(f"{NODE}-lost", state="PREEMPTED")
    cloud.create(f"{NODE}-twin")
    cloud.create(f"{NODE}-twin".replace("us-central2-b", "us-west4-a"))
    monkeypatch.setenv("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "grpc://192.0.2.77:8470")
    service = serve()
    client = Client(service.url, timeout=30)
    assert client.cluster_spec("train") == {"worker": ["192.0.2.9:8470", "192.0.2.2:8470"]}
    errors = {"train-new": NotReady, "train-lost": Gone, "train-twin": Ambiguous, "absent": NotFound}
    for name, error in errors.items():
        for wait in (None, 0.2):
            with pytest.raises(error):
                client.resolve(name, wait=wait)
    with pytest.raises(Gone, match="recreated"):
        client.resolve("train", generation="other", wait=60)
    with pytest.raises(InvalidRequest):
        client.list(status="asleep")
    service.stop()
    assert client.master("train", wait=600) == "grpc://192.0.2.77:8470"
    with pytest.raises(Unavailable):
        Client(service.url, fallback=False).resolve("train", wait=0.2)


def test_a_wait_and_a_watch_survive_a_restart(serve, cloud):
    cloud.create(NODE, addresses=ADDRESSES, state="CREATING")
    with socket.socket() as held, ThreadPoolExecutor(1) as pool:
        # Bound but not listening: it keeps the port ours while the service is down.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        bind = f"127.0.0.1:{held.getsockname()[1]}"
        service = serve(bind=bind)
        client = Client(service.url, timeout=30)
        master, changes = pool.submit(client.master, "train", wait=60), client.watch("train")
        assert told(changes) == ("not_ready", False)
        service.stop()
        assert told(changes) == ("unavailable", False)
        cloud.update(NODE, state="READY")
        serve(bind=bind)
        assert (told(changes), master.result()) == (("ready", False), MASTER)


def test_a_watch_follows_a_tpu_through_its_life(serve, cloud):
    cloud.create(NODE)
    client = Client(serve().url, timeout=30)
    changes = client.watch("train", since=client.resolve("train"))
    assert told(changes) == ("ready", False)
    cloud.preempt(NODE)
    assert told(changes) == ("gone", True)
    cloud.create(NODE)
    assert told(changes) == ("ready", False)
    cloud.create(NODE, addresses=ADDRESSES)
    assert (told(changes), next(changes).resolution.master) == (("replaced", True), MASTER)
    cloud.delete(NODE)
    assert told(changes) == ("not_found", True)


def test_a_watch_does_not_believe_a_lagging_replica(serve, cloud):
    cloud.create(NODE)
    lagging = serve(refresh=100)
    cloud.create(NODE, addresses=ADDRESSES)
    first, third = serve(), serve()
    changes = Client([first.url, lagging.url, third.url], timeout=30).watch("train")
    assert next(changes).resolution.master == MASTER
    first.stop()
    cloud.preempt(NODE)
    assert told(changes) == ("gone", True)
    assert lagging.get("/tpus/train/master").text.strip() != MASTER


def test_the_commands_follow_a_tpu(serve, cloud, command):
    cloud.create(NODE, addresses=ADDRESSES, state="CREATING")
    service = serve()
    wait, watch = command(service, "wait", "train", "--json"), command(service, "watch", "train")
    assert "not_ready (CREATING)" in wait.stderr.readline()
    assert watch.stdout.readline().split()[1] == "not_ready"
    assert command(service, "master", "train", "--wait", "0.2").wait() == 4
    cloud.update(NODE, state="READY")
    output, errors = wait.communicate()
    assert (wait.returncode, json.loads(output)["master"], errors) == (0, MASTER, "")
    assert watch.stdout.readline().split()[1:3] == ["ready", MASTER]

    watch = command(service, "watch", "train", "--json", "--since", json.loads(output)["generation"])
    assert json.loads(watch.stdout.readline())["resolution"]["master"] == MASTER
    cloud.preempt(NODE)
    loss = json.loads(watch.stdout.readline())
    assert (loss["status"], loss["lost"], loss["error"]["state"]) == ("gone", True, "PREEMPTED")
    assert command(service, "wait", "train").wait() == 5


def test_wait_keeps_time_on_a_terminal(serve, cloud, command):
    cloud.create(NODE, addresses=ADDRESSES, state="CREATING")
    service, (ours, theirs) = serve(), pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        wait, shown = command(service, "wait", "train", stderr=theirs), b""
        os.close(theirs)
        while len({part for part in shown.split(b"\r") if part.endswith(b"(CREATING)\x1b[K")}) < 2:
            shown += screen.read(4096)
        cloud.update(NODE, state="READY")
        assert (wait.communicate()[0], wait.returncode) == (f"{MASTER}\n", 0)
        assert screen.read(4096).endswith(b"\r\x1b[K")

"""`whoami`, `env` and `exec` against a real service: a `serve` process where it must stop and start."""

import contextlib
import json
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.end_to_end.losses import assert_outlives, await_watch, backdated
from tests.running import COMMAND, Service, eventually
from tests.service.rig import cloud_source
from tpu_discovery import Client, NotFound
from tpu_discovery._rules.frameworks import FRAMEWORKS
from tpu_discovery_service.fleet.snapshot import Timing

NODE = "projects/p/locations/us-central2-b/nodes/train"
ADDRESSES = ["127.0.0.3", "127.0.0.2"]


@pytest.fixture
def serve(start, emulator):
    source, timing = (
        cloud_source(emulator.grpc_url, project="p"),
        Timing(refresh=0.1, deadline=20, max_stale=300),
    )
    return lambda: start(*backdated(source), timing=timing, polling=True)


@pytest.fixture
def serve_process(emulator):
    with contextlib.ExitStack() as stack:

        def start(**options):
            source = ("--project", "p", "--api-endpoint", emulator.grpc_url, "--refresh", 0.1)
            service = stack.enter_context(Service(*source, **options))
            eventually(lambda: service.get("/readyz").status == 200)
            return service

        yield start


@pytest.fixture
def job():
    """Start a job that runs until it reads a line, and return once it is running."""
    with contextlib.ExitStack() as stack:

        def start(service, *arguments):
            flags = ["--framework", "jax", "--stop-on-loss", "--url", service.url]
            line = [COMMAND, "exec", *arguments, *flags, "--", "sh", "-c", "echo $TPU_WORKER_ID; read line"]
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(line, text=True, **streams))
            stack.callback(process.kill)
            assert process.stdout.readline() == "1\n"
            return process

        yield start


def await_warning(process, words):
    assert any(words in line for line in process.stderr)


def test_the_client_and_the_service_give_the_same_variables(serve, cloud):
    cloud.create(NODE, addresses=ADDRESSES)
    cloud.create(f"{NODE}-b", addresses=["127.0.0.9", "127.0.0.5", "127.0.0.7"])
    service = serve()
    for framework in FRAMEWORKS:
        served = service.get(f"/tpus/train,train-b/env?framework={framework}&rank=3&port=7&megascale_port=9")
        local = Client(service.url).env(
            "train,train-b", framework=framework, rank=3, port=7, megascale_port=9
        )
        assert (local, local["MEGASCALE_SLICE_ID"]) == (served.json, "1")


def test_a_worker_needs_no_name(serve, cloud, job):
    cloud.create(NODE, addresses=["other.invalid", "127.0.0.1"])
    for zone, address in (("us-west4-a", "127.0.0.8"), ("us-east5-b", "127.0.0.9")):
        cloud.create(NODE.replace("us-central2-b", zone), addresses=[address])
    service = serve()
    printed = subprocess.check_output([COMMAND, "whoami", "--json", "--url", service.url])
    assert json.loads(printed) == service.get("/whoami").json
    assert json.loads(printed)["rank"] == 1
    process = job(service)
    eventually(lambda: service.get("/metrics").text.count("tpu_discovery_waiters 1"))
    cloud.preempt(NODE)
    assert process.wait(30) == 5


def test_a_host_outside_the_tpu_is_told_the_fix(serve, cloud):
    cloud.create(NODE, addresses=["a.invalid", "b.invalid"])
    client = Client(serve().url)
    with pytest.raises(NotFound, match="Run this on a worker"):
        client.env("train", framework="jax")
    with pytest.raises(NotFound, match="give a TPU's name"):
        client.whoami()


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda cloud: cloud.preempt(NODE), "PREEMPTED"),
        (lambda cloud: cloud.delete(NODE), "is named 'train'"),
        (lambda cloud: cloud.create(NODE, addresses=ADDRESSES), "recreated"),
        (lambda cloud: cloud.create(NODE, state="CREATING", workers=0), "recreated"),
    ],
    ids=["preempted", "deleted", "replaced", "being-recreated"],
)
def test_a_loss_stops_the_job(serve, cloud, job, lose, cause):
    cloud.create(NODE, addresses=ADDRESSES)
    process = job(serve(), "train", "--rank", "1")
    lose(cloud)
    assert process.wait(30) == 5
    assert cause in process.stderr.read()


def test_a_job_outlives_ill_health_an_outage_and_a_restart(serve_process, cloud, job):
    cloud.create(NODE, addresses=ADDRESSES)
    first = serve_process()
    process = job(first, "train", "--rank", "1")
    cloud.update(NODE, health="UNHEALTHY_MAINTENANCE")
    eventually(lambda: first.get("/tpus/train/master").code == "unhealthy")
    first.stop()
    await_warning(process, "The job runs on")
    second = serve_process(bind=urlsplit(first.url).netloc)
    eventually(lambda: second.get("/metrics").text.count("tpu_discovery_waiters 1"))
    assert process.poll() is None
    cloud.preempt(NODE)
    assert process.wait(30) == 5


def test_a_job_from_fallback_is_protected_once_the_service_is_back(serve_process, cloud, job, monkeypatch):
    cloud.create(NODE, addresses=ADDRESSES)
    first = serve_process()
    first.stop()
    monkeypatch.setenv("TPU_NAME", "train")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join(ADDRESSES))
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    process = job(first)
    serve_process(bind=urlsplit(first.url).netloc)
    await_warning(process, "watched from now on")
    cloud.create(NODE, addresses=ADDRESSES)
    assert process.wait(30) == 5


def test_a_twin_in_another_zone_does_not_hide_a_loss(serve, cloud, job):
    cloud.create(NODE, addresses=ADDRESSES)
    service = serve()
    process = job(service, "train", "--rank", "1")
    await_watch(service.url)
    cloud.create(NODE.replace("us-central2-b", "us-west4-a"))
    eventually(lambda: service.get("/tpus/train").code == "ambiguous")
    cloud.create(NODE, addresses=["127.0.0.8", "127.0.0.9"])
    assert process.wait(30) == 5


def test_neither_a_file_that_stands_in_nor_a_repair_stops_a_job(emulator, cloud, job, tmp_path):
    cloud.create(NODE, addresses=ADDRESSES, createTime="2026-01-01T00:00:00Z")
    endpoints = cloud.get(NODE)["networkEndpoints"]
    (tmp_path / "tpus.json").write_text(json.dumps([{"name": NODE, "networkEndpoints": endpoints}]))
    cloud.fail(503)
    source = ("--project", "p", "--api-endpoint", emulator.grpc_url, "--refresh", 0.1)
    with Service(*source, "--inventory", tmp_path / "tpus.json") as service:
        eventually(lambda: service.get("/tpus/train/master").status == 200)
        process = job(service, "train", "--rank", "1")
        for change in (cloud.heal, lambda: cloud.update(NODE, state="REPAIRING", networkEndpoints=None)):
            assert_outlives(process, service.url, change)
        cloud.preempt(NODE)
        assert process.wait(30) == 5


@pytest.mark.slow
def test_a_job_that_dies_before_the_service_hears_of_the_preemption_exits_5(emulator, cloud, job):
    cloud.create(NODE, addresses=ADDRESSES)
    with Service("--project", "p", "--api-endpoint", emulator.grpc_url) as service:
        process = job(service, "train", "--rank", "1")
        cloud.preempt(NODE)
        process.stdin.close()  # so its `read` fails
        assert process.wait(30) == 5


def test_signals_reach_the_job_in_its_grace_and_end_what_a_wrapper_leaves(serve, cloud):
    cloud.create(NODE, addresses=["127.0.0.3"])
    service = serve()

    def start(script):
        line = [COMMAND, "exec", "train", "--framework", "jax", "--stop-on-loss", "--url", service.url]
        return subprocess.Popen([*line, "--", "sh", "-c", script], stdout=subprocess.PIPE, text=True)

    with start("sleep 100 & echo running; wait") as wrapper:
        assert wrapper.stdout.readline() == "running\n"
        wrapper.terminate()
        assert wrapper.communicate(timeout=30)[0] == ""  # the pipe ends only when `sleep` has
    traps = "trap 'echo told' TERM; trap 'echo saved; exit' USR1; echo running"
    with start(f"{traps}; while :; do sleep 0.1; done") as saver:
        assert saver.stdout.readline() == "running\n"
        cloud.preempt(NODE)
        assert saver.stdout.readline() == "told\n"
        saver.send_signal(signal.SIGUSR1)
        assert (saver.communicate(timeout=20)[0], saver.returncode) == ("saved\n", 5)


def test_a_signal_that_another_thread_gets_also_ends_what_a_wrapper_leaves(serve, cloud):
    cloud.create(NODE, addresses=["127.0.0.3"])
    program = (
        "import os, signal, sys, threading\n"
        "from tpu_discovery._cli import main\n"
        "def get_it():\n"
        "    os.read(0, 1)\n"
        "    while signal.getsignal(signal.SIGTERM) == signal.SIG_DFL: pass\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "threading.Thread(target=get_it, daemon=True).start()\n"
        "sys.exit(main())"
    )
    flags = ("--framework", "jax", "--stop-on-loss", "--url", serve().url)
    script = "sleep 40 & echo running; wait"
    line = [sys.executable, "-c", program, "exec", "train", *flags, "--", "sh", "-c", script]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as wrapper:
        assert wrapper.stdout.readline() == "running\n"
        assert wrapper.communicate("\n", timeout=30)[0] == ""  # the pipe ends only when `sleep` has

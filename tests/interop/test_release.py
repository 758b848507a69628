"""The release, taken from git history, works with this checkout: as its client, and through an upgrade."""

import contextlib
import doctest
import json
import os
import re
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest
import yaml

from tests.interop.machine import ROOT, environment, run, tool
from tests.release import fleet
from tests.running import COMMAND, Service, eventually, metric
from tpu_discovery_service.emulator.server import Emulator

RELEASE = "1d755ad9eb63a03dbd70112f2b1883c698623877"

TRAIN = f"{fleet.PLACE}/nodes/train"
# The second is this machine.
ADDRESSES = ["192.0.2.9", "127.0.0.1"]
CLUSTER = f"projects/{fleet.PROJECT}/locations/us-central2/clusters/main"

# Each command line, and its exit code.
LOOK_UPS = {
    "list --json": 0,
    "list --status ready --source kubernetes --json": 0,
    "describe train --json": 0,
    "describe jobset --json": 0,
    "describe preempted --json": 0,
    "master train": 0,
    f"master {TRAIN} --max-age 60": 0,
    "master train --timeout 1.9": 0,
    "endpoints sweep --json": 0,
    "endpoints sweep-3 --json": 0,
    "endpoints ipv6 internal --port 22 --format grpc": 0,
    "endpoints external --network external": 0,
    "endpoints unhealthy --allow unhealthy": 0,
    "endpoints job --namespace research --json": 0,
    "hosts sweep": 0,
    "cluster-spec train --coordinator-name chief --coordinator-address 192.0.2.7:1": 0,
    "targets ssh-config --source cloud-tpu": 0,
    "node-pools --json": 0,
    "whoami --json": 0,
    "whoami train --json": 0,
    "whoami sweep --rank 21 --json": 0,
    "env --framework jax --json": 0,
    "env train --framework tensorflow --json": 0,
    "env sweep --framework jax --rank 21 --json": 0,
    "env jobset --framework torch --rank 3 --json": 0,
    "exec train --framework jax -- printenv TPU_WORKER_ID TPU_WORKER_HOSTNAMES": 0,
    "master twin": 2,
    "master train --source no-such-source": 2,
    "env train --framework jax --rank 2": 2,
    "master absent": 3,
    "whoami internal": 3,
    "master creating": 4,
    "master unhealthy": 4,
    "wait creating --wait 0.5": 4,
    "master preempted": 5,
    "master train --generation other": 5,
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its `source`, and a `venv` with it and its own locked dependencies."""
    folder = tmp_path_factory.mktemp("release")
    run("git", "archive", "--prefix", "source/", "--output", folder / "source.tar", RELEASE, cwd=ROOT)
    run("tar", "-xf", "source.tar", cwd=folder)
    run(tool("uv"), "venv", "--python", sys.executable, "venv", cwd=folder)
    install = (tool("uv"), "pip", "install", "--python", "venv", "--no-deps")
    run(*install, "--requirements", "source/requirements.txt", cwd=folder)
    run(*install, "./source", cwd=folder)
    return folder


@pytest.fixture
def programs(release):
    return {"released": release / "venv/bin/tpu-discovery", "current": COMMAND}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def emulator(stack):
    return stack.enter_context(Emulator())


@pytest.fixture
def cloud(emulator):
    for request in fleet.REQUESTS:
        emulator.cloud.put_queued(request)
    for node in fleet.NODES:
        emulator.cloud.put(node)
    emulator.cloud.put_node_pool(CLUSTER, {"name": "pool", "config": {"machineType": "e2-medium"}})
    return emulator.cloud


@pytest.fixture
def kubernetes(tmp_path):
    """Close it for an outage."""
    with contextlib.ExitStack() as running:
        running.enter_context(fleet.kubeconfig(tmp_path))
        yield running


@pytest.fixture
def serve(programs, emulator, cloud, kubernetes, stack, tmp_path):
    """Start a replica, and return once it has a listing of every scope, from upstream or from its copy."""

    def start(server, *flags, state="state", **options):
        flags += ("--project", fleet.PROJECT, "--api-endpoint", emulator.url, "--refresh", 0.5)
        flags += ("--gke-cluster", "us-central2/main", "--kubeconfig", tmp_path / "kubeconfig")
        flags += ("--state-dir", tmp_path / state)
        command = (programs[server], "serve")
        service = stack.enter_context(Service(*flags, command=command, env=environment(), **options))
        eventually(lambda: "never_loaded" not in freshness(service))
        return service

    return start


@pytest.fixture
def start(programs, stack):
    """Start a client's command."""

    def start_command(client, service, *arguments, **variables):
        env = environment(TPU_DISCOVERY_URL=service.url, **variables)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([programs[client], *arguments], env=env, text=True, **streams)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start_command


@pytest.fixture
def supervise(start):
    """Start a job that runs until it reads a line, and return once it is running."""

    def start_job(client, service, *arguments):
        flags = ("--framework", "jax", "--stop-on-loss")
        job = start(client, service, "exec", *arguments, *flags, "--", "sh", "-c", "echo started; read line")
        assert job.stdout.readline() == "started\n", job.stderr.read()
        return job

    return start_job


def freshness(service):
    """Of each scope but those of notices, which have no disk copy."""
    scopes = service.get("/scopes").json["scopes"]
    return {each["freshness"] for each in scopes if not each["scope"].startswith("notices:")}


def await_waiters(service, count=1):
    eventually(lambda: metric(service.url, "tpu_discovery_waiters") >= count)


def ended(process, status):
    """What it printed."""
    process.wait(60)
    assert process.returncode == status, f"{process.args}: {process.stderr.read()}"
    return process.stdout.read()


def as_in(released, current):
    """The current answer without what is new, and with the same age."""
    if isinstance(released, dict) and isinstance(current, dict):
        kept = {name: as_in(released[name], value) for name, value in current.items() if name in released}
        if "age" in kept:
            kept["age"] = released["age"]
        return kept
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        return list(map(as_in, released, current))
    return current


@pytest.mark.parametrize("name", ["generations", "surface"])
def test_the_recordings_are_what_the_release_gives(release, name):
    path = ROOT / f"tests/release/{name}.yaml"
    printed = run(release / "venv/bin/python", "-m", f"tests.release.{name}", cwd=ROOT)
    if os.environ.get("RECORD"):
        path.write_text(printed)
    assert printed == path.read_text()


def test_every_import_in_the_released_docs_is_recorded(release):
    text = "\n".join(path.read_text() for path in (release / "source").rglob("*.md"))
    imports = re.findall(r"^ *from (tpu_discovery\S*) import (.*)", text, re.MULTILINE)
    shown = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert len(shown) > 10
    assert shown <= yaml.safe_load((ROOT / "tests/release/surface.yaml").read_text())["python"].keys()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "CONTRIBUTING.md",
        "docs/client.md",
        "docs/emulator.md",
        "docs/history.md",
        "docs/node-pools.md",
    ],
)
def test_the_released_python_examples_run(release, page, tmp_path):
    examples = re.findall(r"^```python\n(.*?)^```", (release / "source" / page).read_text(), re.M | re.S)
    assert examples
    with Service("--demo") as service:
        service.await_ready()
        env = environment(TPU_DISCOVERY_URL=service.url)
        code = (doctest.script_from_examples(each) if ">>>" in each else each for each in examples)
        run(sys.executable, "-c", "\n".join(code), cwd=tmp_path, env=env)


def test_look_ups_and_errors_are_as_between_released_programs(cloud, serve, start):
    cloud.create(TRAIN, addresses=ADDRESSES)
    cloud.put(fleet.node("preempted", fleet.hosts(91, 92), state="PREEMPTED"))
    cloud.put(fleet.node("unhealthy", fleet.hosts(93, 94), health="UNHEALTHY_MAINTENANCE"))
    cloud.put(fleet.node("creating", [], state="CREATING"))
    for zone, host in (("us-east5-a", 95), ("us-east5-b", 96)):
        cloud.create(f"{fleet.PLACE}/nodes/twin".replace(fleet.ZONE, zone), addresses=fleet.hosts(host))
    reference, service = serve("released", state="other"), serve("current")

    for line, status in LOOK_UPS.items():
        both = start("released", reference, *line.split()), start("released", service, *line.split())
        wanted, printed = (ended(process, status) for process in both)
        if "--json" in line:
            wanted, printed = json.loads(wanted), as_in(json.loads(wanted), json.loads(printed))
        assert printed == wanted, line


def test_a_token_is_needed_and_an_outage_falls_back(programs, emulator, start, tmp_path):
    emulator.cloud.fail(503)
    (tmp_path / "tokens").write_text("the-right-token")
    flags = ("--project", fleet.PROJECT, "--api-endpoint", emulator.url, "--token-file", tmp_path / "tokens")
    with Service(*flags, command=(programs["current"], "serve"), env=environment()) as service:
        ended(start("released", service, "master", "train", TPU_DISCOVERY_TOKEN="a-wrong-token"), 7)
        token = {"TPU_DISCOVERY_TOKEN": "the-right-token"}
        ended(start("released", service, "master", "train", **token), 6)
        own = {"TPU_NAME": "train", "TPU_WORKER_HOSTNAMES": "192.0.2.9,192.0.2.3"}
        assert (
            ended(start("released", service, "master", "train", **token, **own), 0)
            == "grpc://192.0.2.9:8470\n"
        )


def test_waits_end_when_the_tpu_is_ready_or_gone(cloud, serve, start):
    service = serve("current")
    nameless = start("released", service, "env", "--framework", "jax", "--wait", "120", "--json")
    watch = start("released", service, "watch", "train", "--json")
    waits = [start("released", service, "wait", name) for name in ("train", "doomed")]

    def next_change():
        return json.loads(watch.stdout.readline())["status"]

    assert next_change() == "not_found"
    await_waiters(service, 3)
    cloud.create(TRAIN, addresses=ADDRESSES, state="CREATING")
    assert next_change() == "not_ready"
    assert [process.poll() for process in (nameless, *waits)] == [None] * 3

    cloud.update(TRAIN, state="READY")
    assert (next_change(), ended(waits[0], 0)) == ("ready", "grpc://192.0.2.9:8470\n")
    assert json.loads(ended(nameless, 0))["TPU_WORKER_ID"] == "1"

    cloud.preempt(TRAIN)
    cloud.put(fleet.node("doomed", fleet.hosts(91, 92), state="PREEMPTED"))
    assert (next_change(), ended(waits[1], 5)) == ("gone", "")


def test_a_loss_stops_its_own_job_and_no_other(cloud, serve, supervise):
    cloud.create(TRAIN, addresses=ADDRESSES)
    service = serve("current")
    nodes = f"{fleet.PLACE}/nodes"
    losses = {
        "": lambda: cloud.preempt(TRAIN),
        "internal --rank 1": lambda: cloud.delete(f"{nodes}/internal"),
        "external --rank 1": lambda: cloud.update(f"{nodes}/external", id="7"),
        "sweep --rank 1": lambda: cloud.preempt(f"{nodes}/sweep-10"),
    }
    jobs = {line: supervise("released", service, *line.split()) for line in losses}
    unhealthy = supervise("released", service, "ipv6", "--rank", "1")
    cloud.update(f"{nodes}/ipv6", health="UNHEALTHY_MAINTENANCE")

    for line, lose in losses.items():
        assert [job.poll() for job in jobs.values()] == [None] * len(jobs)
        lose()
        ended(jobs.pop(line), 5)
    unhealthy.communicate("finish\n", timeout=60)
    assert unhealthy.returncode == 0


def test_jobs_run_on_through_an_upgrade_until_a_preemption(cloud, serve, supervise):
    cloud.create(TRAIN, addresses=ADDRESSES)
    service = serve("released")
    doomed = [supervise("released", service, *name) for name in ((), ("train",))]
    others = [supervise("released", service, name, "--rank", "1") for name in ("sweep", "jobset")]
    jobs = doomed + others

    def stopped():
        return [f"{job.args}: {job.stderr.read()}" for job in jobs if job.poll() is not None]

    def assert_running():
        try:
            await_waiters(service, len(jobs))
            time.sleep(4)  # a supervisor may doubt a loss for 2.5 s
        finally:  # a stopped job is why a waiter would be missing
            assert stopped() == []

    assert_running()
    # In an outage, so that the new replica answers from the released one's copy before it lists.
    cloud.fail(503)
    service.stop()
    service = serve("current", bind=urlsplit(service.url).netloc)
    eventually(lambda: service.events("copy_restored"))
    assert_running()
    cloud.heal()
    eventually(lambda: freshness(service) == {"fresh"})
    assert_running()

    cloud.preempt(TRAIN)
    for job in doomed:
        assert job.wait(60) == 5
        assert "PREEMPTED" in job.stderr.read()
    for job in others:
        job.communicate("finish\n", timeout=60)
        assert job.returncode == 0


@pytest.mark.parametrize(("writer", "reader"), [("released", "current"), ("current", "released")])
def test_each_opens_the_disk_copy_of_the_other(writer, reader, cloud, kubernetes, serve):
    names = ("external", "ipv6", "sweep", "request", "job", "jobset", "lws-0", "ray-tpu-0")
    paths = [*(f"/tpus/{name}{route}" for name in names for route in ("", "/endpoints")), "/node-pools"]
    answers = {}
    for server in (writer, reader):
        service = serve(server)
        replies = {path: service.get(path) for path in paths}
        assert {(reply.status, reply.stale) for reply in replies.values()} == {(200, server == reader)}
        answers[server] = {path: reply.json for path, reply in replies.items()}
        service.stop()
        cloud.fail(503)
        kubernetes.close()
    assert as_in(answers["released"], answers["current"]) == answers["released"]

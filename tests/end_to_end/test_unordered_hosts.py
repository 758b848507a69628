"""The client and its commands on a slice whose order is unknown. This machine is the host at 127.0.0.1."""

import json
import pickle
import subprocess

import pytest

from tests.end_to_end.losses import assert_outlives, await_watch, backdated
from tests.running import COMMAND, eventually, metric
from tests.service.rig import cloud_source, node_name
from tests.service.sources.test_compute import FLAWS, compute_source, group, vm
from tpu_discovery import Ambiguous, Client, Unavailable
from tpu_discovery_service.fleet.snapshot import Timing

ME = "127.0.0.1"
HOSTS = {"train-a": "192.0.2.14", "train-k": "192.0.2.13", "train-m": ME, "train-z": "192.0.2.11"}
TIMING = Timing(refresh=0.1, deadline=20, max_stale=300)
LISTED = "TPU_WORKER_HOSTNAMES"


def create(cloud, **options):
    cloud.create_group(group(), instance_names=list(HOSTS), addresses=list(HOSTS.values()), **options)


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def rig(start, emulator, cloud, monkeypatch):
    create(cloud)
    rig = start(*backdated(compute_source(emulator)), timing=TIMING, polling=True)
    monkeypatch.setenv("TPU_DISCOVERY_URL", rig.url)
    return rig


def test_a_resolution_has_hosts_but_nothing_that_implies_a_rank(rig):
    client = Client()
    found = pickle.loads(pickle.dumps(client.resolve("train")))
    assert (found.hosts, found.ordered, found == client.resolve()) == (list(HOSTS.values()), False, True)
    assert "hosts=" in repr(found)
    for call in (
        lambda: found.master,
        lambda: found.endpoints,
        found.cluster_spec,
        lambda: client.master("train"),
        client.whoami,
        lambda: client.env("train", framework="jax", rank=2),
    ):
        with pytest.raises(Ambiguous, match="--order name") as caught:
            call()
        assert caught.value.code == "unordered"


def test_the_order_of_names_gives_ranks(rig):
    client = Client()
    assert client.master("train", order="name") == "grpc://192.0.2.14:8470"
    assert client.whoami(order="name")["rank"] == client.whoami("train", order="name")["rank"] == 2
    assert client.describe("train", order="name")["workers"][2]["rank"] == 2
    assert next(client.watch("train", order="name")).resolution.ordered
    assert run("exec", "--framework=jax", "--order=name", "--", "printenv", "TPU_WORKER_ID").stdout == "2\n"


def test_the_environment_cannot_promise_the_order_of_names(monkeypatch):
    monkeypatch.setenv("TPU_NAME", "train")
    monkeypatch.setenv(LISTED, "192.0.2.13,192.0.2.14")
    with pytest.raises(Unavailable, match="only the service can check the order"):
        Client("http://127.0.0.1:9").master("train", order="name")


def test_a_job_falls_back_to_its_hosts_and_to_no_order(rig):
    down = ("train", "--url", "http://127.0.0.1:9")
    assert run("exec", "train", "--", COMMAND, "hosts", *down).stdout.split() == list(HOSTS.values())
    refused = run("exec", "train", "--", COMMAND, "master", *down)
    assert (refused.returncode, "--order name" in refused.stderr) == (2, True)


def test_commands(rig):
    assert run("hosts", "train").stdout.split() == list(HOSTS.values())
    waited = run("wait", "train")
    assert (waited.returncode, waited.stdout, "is ready" in waited.stderr) == (0, "", True)
    printed = json.loads(run("wait", "train", "--json").stdout)
    assert (printed["master"], printed["endpoints"], printed["hosts"]) == (None, None, list(HOSTS.values()))
    for command in (["master"], ["endpoints", "--json"], ["cluster-spec"], ["env", "--framework=jax"]):
        refused = run(*command, "train")
        assert (refused.returncode, refused.stdout, "--order name" in refused.stderr) == (2, "", True)
    assert json.loads(run("describe", "train", "--order=name", "--json").stdout)["order"] == "name"
    diagnosed = run("doctor", "train")
    assert (diagnosed.returncode, "--order name" in " ".join(diagnosed.stdout.split())) == (0, True)


@pytest.mark.parametrize("name", [None, "train"])
@pytest.mark.parametrize(
    "listed",
    [
        f"192.0.2.11,{ME},192.0.2.14,192.0.2.13",
        "train-z,train-m,train-a,train-k",
        "train-z.c.example.internal,train-m.c.example.internal,TRAIN-A,192.0.2.13",
    ],
)
def test_variables_that_list_exactly_the_hosts_give_the_order(rig, monkeypatch, caplog, name, listed):
    monkeypatch.setenv(LISTED, listed)
    variables = Client().env(name, framework="jax")
    assert (variables["TPU_WORKER_ID"], variables[LISTED]) == ("1", listed)
    assert variables["JAX_COORDINATOR_ADDRESS"] == "192.0.2.11:8482"
    assert not caplog.text


@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_WORKER_ID": "2"},
        {LISTED: "localhost"},
        {LISTED: "train-z,train-m,train-a"},
        {LISTED: "train-z,train-m,train-a,other"},
        {LISTED: "train-z,train-m,train-a,192.0.2.14"},
        {
            LISTED: "train-z,train-m,train-a,train-k",
            "TPU_PROCESS_ADDRESSES": "train-m:1,train-z:1,train-a:1,train-k:1",
        },
    ],
)
def test_other_variables_give_none(rig, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Ambiguous, match=LISTED):
        Client().env(framework="jax")


def test_a_job_on_one_host_needs_no_order(rig, monkeypatch):
    monkeypatch.setenv("TPU_HOST_BOUNDS", "1,1,1")
    assert Client().env(framework="jax")["TPU_DISCOVERY_PROCESS_COUNT"] == "1"


def test_a_job_on_the_hosts_that_its_variables_choose_needs_no_order(rig, monkeypatch):
    monkeypatch.setenv("TPU_HOST_BOUNDS", "1,1,2")
    monkeypatch.setenv(LISTED, "train-z,train-m")
    variables = Client().env(framework="jax")
    assert (variables["TPU_DISCOVERY_PROCESS_ID"], variables["TPU_DISCOVERY_PROCESS_COUNT"]) == ("1", "2")
    monkeypatch.setenv(LISTED, "192.0.2.98,192.0.2.99")
    with pytest.raises(Ambiguous, match="--order name"):
        Client().env(framework="jax")


def test_a_wait_and_a_watch_follow_the_slice(rig, cloud):
    changes = Client().watch("train")
    assert next(changes).resolution.hosts == list(HOSTS.values())
    cloud.preempt(group())
    assert (lost := next(changes)).lost
    assert lost.status == "gone"
    create(cloud, state="ACTIVATING")
    eventually(lambda: rig.get("/tpus/train/hosts").code == "not_ready")
    with subprocess.Popen(
        [COMMAND, "hosts", "train", "--wait=60"], stdout=subprocess.PIPE, text=True
    ) as waiting:
        eventually(lambda: metric(rig.url, "tpu_discovery_waiters"))
        cloud.advance(group(), "ACTIVE")
        assert waiting.stdout.read().split() == list(HOSTS.values())


@pytest.mark.parametrize("loss", ["repair", "preempt", "delete"])
@pytest.mark.parametrize("flags", [[], ["--framework=jax"], ["--framework=jax", "--order=name"]])
def test_a_job_is_stopped_by_a_loss_and_by_nothing_else(rig, cloud, monkeypatch, flags, loss):
    if flags == ["--framework=jax"]:
        monkeypatch.setenv(LISTED, "train-z,train-m,train-a,train-k")
    line = [COMMAND, "exec", "train", *flags, "--stop-on-loss", "--", "sh", "-c", "echo; cat"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "\n"
        interface = {"networkIP": HOSTS["train-k"], "accessConfigs": [{"natIP": "198.51.100.99"}]}
        assert_outlives(job, rig.url, lambda: cloud.update(vm("train-k"), networkInterfaces=[interface]))
        getattr(cloud, loss)(group())
        assert job.wait(60) == 5


@pytest.mark.parametrize("remembered", [True, False], ids=["the same replica", "a new replica"])
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_listing_stops_no_job_and_hides_no_later_repair(start, emulator, cloud, flaw, remembered):
    create(cloud)
    source = compute_source(emulator)
    if not remembered:
        source.read = lambda timeout: compute_source(emulator).read(timeout)
    rig = start(*backdated(source), timing=TIMING, polling=True)
    line = [COMMAND, "exec", "train", "--url", rig.url, "--stop-on-loss", "--", "sh", "-c", "echo; cat"]
    changes = Client(rig.url).watch("train")
    assert next(changes).status == "ready"
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "\n"
        mend = assert_outlives(job, rig.url, lambda: FLAWS[flaw](cloud))
        change = next(changes)
        assert (job.poll(), change.status, change.lost) == (None, "not_ready", False)
        mend()
        cloud.repair(group())
        assert job.wait(60) == 5


@pytest.mark.parametrize("denied", ["ListNodes", "AggregatedListInstances"])
def test_a_deletion_stops_a_job_while_the_other_api_is_denied(start, emulator, cloud, denied):
    cloud.fail(403, reason="SERVICE_DISABLED", method=denied)
    name = vm("solo") if denied == "ListNodes" else node_name("solo")
    (cloud.create_instance if denied == "ListNodes" else cloud.create)(name)
    rig = start(*backdated(cloud_source(emulator.url), compute_source(emulator)), timing=TIMING, polling=True)
    line = [COMMAND, "exec", "solo", "--url", rig.url, "--stop-on-loss", "--", "sh", "-c", "echo; cat"]
    changes = Client(rig.url).watch("solo")
    assert next(changes).status == "ready"
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "\n"
        await_watch(rig.url)
        cloud.delete(name)
        assert job.wait(20) == 5
    assert next(changes).lost

"""/whoami and /env."""

import http.client
import json
import subprocess

import pytest

from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, node_name

TRAIN = node_name("train")


@pytest.fixture
def rig(cloud, rig):
    cloud.create(TRAIN, addresses=["127.0.0.3", "127.0.0.2", "2001:db8:0:0::7"])
    cloud.create(node_name("solo"), addresses=["192.0.2.9"])
    return rig.refresh()


def whoami_from(rig, address, headers=None, path="/whoami"):
    connection = http.client.HTTPConnection(*rig.address, source_address=(address, 0))
    connection.request("GET", path, headers=headers or {})
    with connection.getresponse() as response:
        return json.load(response)


def test_each_caller_hears_its_own_rank(rig):
    identity = {"name": "train", "zone": ZONE, "project": PROJECT, "slice": 0}
    assert whoami_from(rig, "127.0.0.2") == {**identity, "worker": 1, "rank": 1}
    assert whoami_from(rig, "127.0.0.3", {"X-Forwarded-For": "127.0.0.2"}) == {
        **identity,
        "worker": 0,
        "rank": 0,
    }
    assert whoami_from(rig, "127.0.0.4")["code"] == "not_found"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ip=2001:DB8::7", ("train", 2)),
        ("ip=::ffff:127.0.0.2", ("train", 1)),
        ("ip=198.51.100.9", ("solo", 0)),
        ("ip=192.0.2.200&ip=192.0.2.9&ip=198.51.100.9", ("solo", 0)),
        ("ip=127.0.0.2&ip=127.0.0.3", "ambiguous"),
        (f"ip=192.0.2.9&zone={OTHER_ZONE}", "not_found"),
        ("ip=train", "invalid_request"),
        ("&".join(["ip=192.0.2.9"] * 17), "invalid_request"),
    ],
)
def test_whoami_for_given_addresses(rig, query, expected):
    reply = rig.get(f"/whoami?{query}")
    assert (reply.code or (reply.json["name"], reply.json["rank"])) == expected


def test_a_reused_address_belongs_to_its_new_owner(cloud, rig):
    cloud.create(node_name("heir", OTHER_ZONE), addresses=["192.0.2.9"])
    reply = rig.refresh().get("/whoami?ip=192.0.2.9")
    assert {candidate["name"] for candidate in reply.json["candidates"]} == {"solo", "heir"}
    cloud.preempt(node_name("solo"))
    assert rig.refresh().get("/whoami?ip=192.0.2.9").json["name"] == "heir"


def test_whoami_never_answers_from_a_stale_listing(cloud, rig):
    assert rig.get("/whoami?ip=192.0.2.9").headers["Age"] == "0"
    cloud.fail(503)
    rig.refresh()
    assert rig.get("/tpus/solo/master").status == 200
    assert rig.get("/whoami?ip=192.0.2.9").code == rig.get("/whoami?ip=192.0.2.200").code == "unavailable"


def test_env_for_tensorflow(rig):
    config = json.loads(
        rig.get("/tpus/solo,train/env?framework=tensorflow&rank=2&port=2222").json["TF_CONFIG"]
    )
    assert config["task"] == {"type": "worker", "index": 2}
    assert config["cluster"]["worker"][:3] == ["192.0.2.9:2222", "127.0.0.3:2222", "127.0.0.2:2222"]


@pytest.mark.parametrize("framework", ["jax", "torch", "tensorflow"])
def test_the_shell_form_sets_what_the_json_form_gives(rig, framework):
    path = f"/tpus/train/env?framework={framework}&rank=1"
    printed = subprocess.check_output(
        ["sh", "-c", rig.get(f"{path}&format=shell").text + "env"], text=True, env={}
    )
    variables = rig.get(path).json
    assert variables
    assert variables.items() <= dict(line.split("=", 1) for line in printed.splitlines()).items()


def test_env_with_no_rank_goes_by_the_callers_address(rig):
    path = "/tpus/solo,train/env?framework=jax"
    for address, rank in [("127.0.0.2", 2), ("127.0.0.3", 1), ("127.0.0.2", 2)]:
        assert whoami_from(rig, address, path=path) == rig.get(f"{path}&rank={rank}").json
    assert whoami_from(rig, "127.0.0.2", path=f"{path}&rank=0")["TPU_DISCOVERY_PROCESS_ID"] == "0"
    assert rig.get(f"{path}&ip=2001:DB8::7").json["TPU_DISCOVERY_PROCESS_ID"] == "3"
    assert "127.0.0.4" in whoami_from(rig, "127.0.0.4", path=path)["detail"]
    assert rig.get(f"{path}&ip=127.0.0.2&ip=127.0.0.3").code == "ambiguous"


def test_hosts_are_bare_addresses_in_order(cloud, rig):
    assert rig.get("/tpus/train/hosts").text == "127.0.0.3\n127.0.0.2\n2001:db8:0:0::7\n"
    assert rig.get("/tpus/solo/hosts?network=external&port=22").text == "198.51.100.9\n"
    assert rig.get("/tpus/solo/hosts?format=json").json["hosts"] == ["192.0.2.9"]
    cloud.preempt(TRAIN)
    assert rig.refresh().get("/tpus/train/hosts").code == "gone"


def test_a_lone_worker_needs_no_rank(rig):
    variables = rig.get("/tpus/solo/env?framework=jax&coordinator_port=1234").json
    assert variables["JAX_COORDINATOR_ADDRESS"] == "192.0.2.9:1234"


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("rank=0", "framework=jax or torch or tensorflow"),
        ("framework=keras&rank=0", "jax or torch or tensorflow"),
        ("framework=jax", "from 0 to 2"),
        ("framework=jax&rank=3", "2"),
        ("framework=jax&rank=-1", "whole number"),
        ("framework=jax&rank=1&ip=127.0.0.2", "Give one"),
        ("framework=jax&rank=1&process=1", "1 TPU container"),
    ],
)
def test_env_errors_name_the_fix(rig, query, words):
    reply = rig.get(f"/tpus/train/env?{query}")
    assert reply.code == "invalid_request"
    assert words in reply.json["detail"]

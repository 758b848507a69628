"""One TPU that is requested in two zones at once, as `create --queued` does."""

import subprocess
import threading
from itertools import islice

import pytest

from tests.running import COMMAND, eventually, metric
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery import Ambiguous, Client
from tpu_discovery_service.fleet.snapshot import Timing
from tpu_discovery_service.sources.google.cloud_tpu import QueuedResourceSource
from tpu_discovery_service.sources.google.endpoint import Endpoint

MASTER = "/tpus/train/master"
WINNER, LOSER = (f"projects/{PROJECT}/locations/{zone}/queuedResources/train" for zone in (ZONE, OTHER_ZONE))
ADDRESS = "grpc://192.0.2.7:8470"
QUICK = Timing(refresh=0.1, deadline=20, max_stale=300)


@pytest.fixture
def sources(emulator):
    return cloud_source(emulator.grpc_url), QueuedResourceSource(
        Endpoint.parse(emulator.grpc_url), PROJECT, None
    )


def request_in_both(cloud):
    cloud.queue(WINNER, node_ids=["train"], addresses=["192.0.2.7"])
    cloud.queue(LOSER, node_ids=["train"], addresses=["192.0.2.8"])


def test_a_waiter_is_answered_only_once_the_other_request_is_withdrawn(cloud, start, sources, park):
    request_in_both(cloud)
    rig = start(*sources).refresh()
    (reply,) = park(rig, f"{MASTER}?wait=300")
    for request, state in (WINNER, "PROVISIONING"), (LOSER, "PROVISIONING"), (WINNER, "ACTIVE"):
        cloud.advance(request, state)
        assert rig.refresh().get(MASTER).code == "ambiguous"
        assert metric(rig.url, "tpu_discovery_waiters") == 1
    cloud.delete(LOSER)
    rig.refresh()
    assert reply().text == f"{ADDRESS}\n"


def test_two_ready_tpus_end_a_wait(cloud, start, sources, park):
    request_in_both(cloud)
    rig = start(*sources).refresh()
    (reply,) = park(rig, f"{MASTER}?wait=300")
    for request in (WINNER, LOSER):
        cloud.advance(request, "ACTIVE")
    rig.refresh()
    assert reply().code == "ambiguous"
    with pytest.raises(Ambiguous):
        Client(rig.url).resolve("train", wait=300)


def test_a_namesake_in_another_project_ends_a_wait_before_it_can_be_the_last_one_left(
    emulator, cloud, start, sources
):
    cloud.queue(WINNER, node_ids=["train"])
    cloud.create(node_name("train", project="theirs"))
    rig = start(*sources, cloud_source(emulator.grpc_url, project="theirs")).refresh()
    assert rig.get(f"{MASTER}?wait=300").code == "ambiguous"
    with pytest.raises(Ambiguous):
        Client(rig.url).resolve("train", wait=300)


def test_a_wait_that_runs_out_names_the_candidates(cloud, start, sources):
    request_in_both(cloud)
    with pytest.raises(Ambiguous, match=OTHER_ZONE):
        Client(start(*sources).refresh().url).resolve("train", wait=0.2)


def test_a_gone_tpu_in_the_same_list_ends_a_wait(cloud, start, sources):
    request_in_both(cloud)
    cloud.create(node_name("lost"), state="PREEMPTED")
    assert start(*sources).refresh().get("/tpus/train,lost/master?wait=300").code == "gone"


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("wait train", ""),
        ("master train --wait 100", ""),
        ("master --wait 100", "train"),
        ("env --framework jax --rank 0 --wait 100", "train"),
        ("exec train --framework jax --wait 100 -- printenv TPU_WORKER_HOSTNAMES", ""),
    ],
)
def test_commands_wait_through_it(cloud, start, sources, monkeypatch, line, hint):
    request_in_both(cloud)
    rig = start(*sources, timing=QUICK, polling=True)
    monkeypatch.setenv("TPU_DISCOVERY_URL", rig.url)
    monkeypatch.setenv("TPU_NAME", hint)
    with subprocess.Popen([COMMAND, *line.split()], stdout=subprocess.PIPE, text=True) as command:
        eventually(lambda: command.poll() is not None or metric(rig.url, "tpu_discovery_waiters"))
        cloud.advance(WINNER, "ACTIVE")
        cloud.delete(LOSER)
        assert ("192.0.2.7" in command.stdout.read(), command.wait()) == (True, 0)


def test_a_look_up_right_after_the_withdrawal_gets_an_early_refresh(cloud, start, sources):
    request_in_both(cloud)
    rig = start(*sources, timing=Timing(refresh=3600, deadline=20, max_stale=7200), polling=True)
    cloud.advance(WINNER, "ACTIVE")
    cloud.delete(LOSER)
    assert eventually(lambda: rig.get(MASTER).text == f"{ADDRESS}\n")


def test_an_early_refresh_of_the_requests_alone_does_not_end_the_look_up(cloud, start, sources, monkeypatch):
    monkeypatch.setattr("tpu_discovery_service.front.front.MISS_TIMEOUT", 60)
    request_in_both(cloud)
    rig = start(*sources, timing=Timing(refresh=3600, deadline=20, max_stale=7200), polling=True)
    cloud.advance(WINNER, "ACTIVE")
    cloud.delete(LOSER)
    nodes, read = sources[0], sources[0].read

    def after_the_requests(timeout):
        eventually(lambda: len(rig.get("/tpus").json["tpus"]) == 1)
        return read(timeout)

    nodes.read = after_the_requests
    assert rig.get(MASTER).text == f"{ADDRESS}\n"


def test_a_watch_follows_a_preempted_tpu_to_its_replacement(cloud, start, sources):
    cloud.create(node_name("train"))
    rig = start(*sources, timing=QUICK, polling=True)
    changes = Client(rig.url).watch("train")
    assert next(changes).status == "ready"

    cloud.delete(node_name("train"))
    request_in_both(cloud)
    eventually(lambda: rig.get(MASTER).code == "ambiguous")
    assert [(change.status, change.lost) for change in islice(changes, 2)] == [
        ("replaced", True),
        ("not_ready", False),
    ]
    cloud.advance(WINNER, "ACTIVE")
    cloud.delete(LOSER)
    assert next(change for change in changes if change.status != "not_ready").resolution.master == ADDRESS


def test_a_request_elsewhere_is_no_change_to_a_watched_tpu(cloud, start, sources):
    cloud.create(node_name("train"))
    rig = start(*sources, timing=QUICK, polling=True)
    changes = Client(rig.url).watch("train")
    assert next(changes).status == "ready"
    cloud.queue(LOSER, node_ids=["train"])
    eventually(lambda: rig.get(MASTER).code == "ambiguous")

    def preempt_once_it_waits():
        eventually(lambda: metric(rig.url, "tpu_discovery_waiters"))
        cloud.preempt(node_name("train"))

    threading.Thread(target=preempt_once_it_waits, daemon=True).start()
    assert next(changes).lost

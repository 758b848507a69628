"""Queued resources and multislice groups, from the request to its end."""

import re
import shlex
import subprocess

import pytest

from tests.running import COMMAND
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery_service.sources.google.cloud_tpu import QueuedResourceSource
from tpu_discovery_service.sources.google.endpoint import Endpoint


def request_name(name, zone=ZONE):
    return f"projects/{PROJECT}/locations/{zone}/queuedResources/{name}"


JOB = request_name("job")
FAIL_REQUESTS = {"method": "ListQueuedResources"}


def sources(url):
    return cloud_source(url), QueuedResourceSource(Endpoint.parse(url), PROJECT, None)


@pytest.fixture
def rig(start, emulator):
    return start(*sources(emulator.grpc_url))


def codes(rig, *names):
    return [rig.get(f"/tpus/{name}/master").code for name in names]


def test_a_request_answers_from_the_moment_that_it_is_made(cloud, start, api_url):
    cloud.queue(JOB, node_count=2, prefix="part", accelerator_type="v4-16", spot=True)
    rig = start(*sources(api_url)).refresh()
    for name in ("job", "part-0", "part-1"):
        reply = rig.get(f"/tpus/{name}/master?allow=not_ready")
        assert (reply.code, reply.json["state"]) == ("not_ready", "WAITING_FOR_RESOURCES")
    whole = rig.get("/tpus/job")
    assert (whole.json["chips"], whole.json["spot"], whole.json["worker_count"]) == (16, True, 0)
    assert "SECRET" not in whole.text + rig.get("/tpus").text
    cloud.advance(JOB, "ACTIVE")
    assert codes(rig.refresh(), "job", "part-0", "part-1", "part-2") == [None, None, None, "not_found"]
    assert [(tpu["name"], tpu["group"]) for tpu in rig.get("/tpus").json["tpus"]] == [
        ("part-0", "job"),
        ("part-1", "job"),
    ]


def test_a_request_that_only_counts_its_slices_is_the_same_group(cloud, start, api_url):
    spec = {
        "multisliceParams": {"nodeCount": 2, "nodeIdPrefix": "part"},
        "node": {"acceleratorType": "v4-16"},
    }
    cloud.put_queued({"name": JOB, "tpu": {"nodeSpec": [spec]}})
    cloud.advance(JOB, "ACTIVE")
    whole = start(*sources(api_url)).refresh().get("/tpus/job/endpoints").json
    assert ([each["name"] for each in whole["slices"]], len(whole["endpoints"])) == (["part-0", "part-1"], 4)


def test_slices_are_joined_in_numeric_order(cloud, rig):
    cloud.queue(JOB, node_count=12, accelerator_type="v4-16")
    cloud.advance(JOB, "ACTIVE")
    names = [f"job-{index}" for index in range(12)]
    whole = rig.refresh().get("/tpus/job/endpoints").json
    assert [each["name"] for each in whole["slices"]] == names
    assert whole["endpoints"] == rig.get(f"/tpus/{','.join(names)}/endpoints").json["endpoints"]
    found = rig.get(f"/whoami?ip={whole['endpoints'][21].partition(':')[0]}").json
    assert (found["name"], found["slice"], found["worker"], found["rank"]) == ("job", 10, 1, 21)
    variables = rig.get("/tpus/job/env?framework=jax&rank=21").json
    assert (variables["MEGASCALE_NUM_SLICES"], variables["MEGASCALE_SLICE_ID"]) == ("12", "10")


def test_a_group_needs_every_declared_slice_and_is_gone_if_one_is(cloud, rig):
    cloud.queue(JOB, node_count=3)
    cloud.advance(JOB, "ACTIVE")
    last = rig.refresh().get("/tpus/job-2").json["workers"][0]["address"]
    cloud.delete(node_name("job-1"))
    reply = rig.refresh().get("/tpus/job/endpoints?allow=not_ready")
    assert reply.code == "not_ready"
    assert "job-1" in reply.json["detail"]
    assert rig.get(f"/whoami?ip={last}").code == "not_ready"
    cloud.preempt(node_name("job-0"))
    assert codes(rig.refresh(), "job", "job-2") == ["gone", None]
    assert last not in rig.get("/tpus/job").text


def test_a_group_and_its_own_node_of_the_same_name_are_one(cloud, rig):
    cloud.queue(JOB)
    cloud.queue(request_name("pair"), node_ids=["pair", "pair-b"])
    assert codes(rig.refresh(), "job", "pair") == ["not_ready", "not_ready"]
    cloud.advance(JOB, "ACTIVE")
    cloud.advance(request_name("pair"), "ACTIVE")
    assert [rig.refresh().get(f"/tpus/{name}").json["worker_count"] for name in ("job", "pair")] == [1, 2]


def test_a_request_in_another_zone_makes_a_name_ambiguous_until_it_fails(cloud, rig):
    cloud.create(node_name("job"))
    cloud.queue(request_name("job", OTHER_ZONE))
    assert codes(rig.refresh(), "job") == ["ambiguous"]
    cloud.advance(request_name("job", OTHER_ZONE), "FAILED", error="stockout")
    assert codes(rig.refresh(), "job") == [None]


@pytest.mark.parametrize(
    ("state", "options", "reason"),
    [
        ("FAILED", {"error": "stockout"}, "stockout"),
        ("FAILED", {"error": {"code": 8, "message": "Quota exceeded"}}, "Quota exceeded"),
        ("FAILED", {"error": {"code": 13, "message": "An internal error"}}, "An internal error"),
        ("SUSPENDED", {"initiator": "SERVICE"}, "suspended by Google"),
        ("SUSPENDING", {"initiator": "USER", "nodes": False}, "suspended by a user"),
    ],
)
def test_an_ended_request_is_gone_and_still_holds_quota(cloud, rig, state, options, reason):
    cloud.queue(JOB, node_ids=["trainer"])
    cloud.advance(JOB, "ACTIVE")
    cloud.advance(JOB, state, **options)
    rig.refresh()
    for name in ("job", "trainer"):
        reply = rig.get(f"/tpus/{name}/master")
        assert (reply.status, reply.json["state"], reply.json["reason"]) == (410, state, reason)
        assert "still holds quota" in reply.json["detail"]
        assert "192.0.2." not in rig.get(f"/tpus/{name}").text


@pytest.fixture
def advised(cloud, rig):
    cloud.queue(JOB, node_ids=["trainer"], state="SUSPENDED")
    return re.search("`(.*)`", rig.refresh().get("/tpus/trainer/master").json["detail"])[1]


def test_the_advice_for_a_dead_request_is_a_command(advised):
    assert advised == f"tpu-discovery delete job --queued --project {PROJECT} --zone {ZONE}"


@pytest.mark.slow  # `delete` watches for a successor, in real time
def test_the_advice_for_a_dead_request_deletes_it(advised, rig, emulator):
    line = COMMAND, *shlex.split(advised)[1:], "--yes", "--api-endpoint", emulator.grpc_url
    subprocess.run(line, check=True, capture_output=True, timeout=60)
    assert codes(rig.refresh(), "trainer") == ["not_found"]


@pytest.mark.parametrize(
    ("state", "initiator", "ending"),
    [
        ("SUSPENDING", "SERVICE", "preempted"),
        ("SUSPENDED", "SERVICE", "preempted"),
        ("FAILED", None, "failed"),
        ("SUSPENDING", "USER", "stopped"),
        ("SUSPENDED", "USER", "stopped"),
        ("SUSPENDED", "STATE_INITIATOR_UNSPECIFIED", None),
        ("DELETING", "SERVICE", None),
    ],
)
def test_a_refusal_says_who_ended_a_request_only_if_google_does(cloud, rig, state, initiator, ending):
    cloud.queue(JOB, spot=True, state="ACTIVE")
    cloud.advance(JOB, state, initiator=initiator)
    assert rig.refresh().get("/tpus/job/master").json["ending"] == ending


@pytest.mark.parametrize(
    ("state", "spot", "ending"),
    [
        ("PREEMPTED", True, "preempted"),
        ("TERMINATED", False, "failed"),
        ("STOPPED", True, "stopped"),
        ("DELETING", False, "stopped"),
        ("DELETING", True, None),
        ("HIDDEN", False, None),
    ],
)
def test_a_refusal_says_who_ended_a_node_only_if_its_state_does(cloud, rig, state, spot, ending):
    fields = {"schedulingConfig": {"spot": spot}, "health": "UNHEALTHY_MAINTENANCE"}
    cloud.create(node_name("job"), state=state, **fields)
    assert rig.refresh().get("/tpus/job/master").json["ending"] == ending


@pytest.mark.parametrize(
    ("fields", "reason"), [({}, "stockout"), ({"reservationName": "ours"}, "Reservation")]
)
def test_a_missing_reservation_is_a_stockout_unless_one_was_asked_for(cloud, rig, fields, reason):
    cloud.queue(JOB)
    cloud.put_queued(cloud.get(JOB) | fields)
    cloud.advance(JOB, "FAILED", error="reservation")
    assert rig.refresh().get("/tpus/job/master").json["reason"].startswith(reason)


def test_an_ended_request_does_not_hide_a_new_tpu_of_its_nodes_name(cloud, rig):
    cloud.queue(JOB, node_ids=["trainer"])
    cloud.advance(JOB, "SUSPENDED")
    cloud.queue(request_name("second"), node_ids=["trainer"])
    assert codes(rig.refresh(), "job", "second", "trainer") == ["gone", "not_ready", "not_ready"]
    cloud.advance(request_name("second"), "ACTIVE")
    assert codes(rig.refresh(), "job", "second", "trainer") == ["gone", None, None]


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("age", [10, 1000])
def test_a_failure_to_list_requests_never_affects_nodes(cloud, rig, status, age):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    rig.refresh()
    cloud.fail(status, **FAIL_REQUESTS)
    cloud.delete(node_name("job-1"))
    rig.now += age
    node = rig.refresh().get("/tpus/job-0/master")
    assert (node.status, node.stale) == (200, False)
    assert codes(rig, "job-1", "absent") == ["not_found", "not_found"]
    assert len(rig.get("/tpus/absent").json["unchecked"]) == 1
    assert rig.get("/tpus/job/master").status == (409 if age < 300 else 503)
    assert rig.get(f"/whoami?ip={node.text[7:].partition(':')[0]}").status == 503  # its rank would be a guess


def test_a_failure_to_list_nodes_is_not_passed_off_as_waiting(cloud, rig):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    cloud.fail(503, method="ListNodes")
    assert codes(rig.refresh(), "job", "job-0", "absent") == ["unavailable"] * 3
    assert rig.get("/readyz").status == rig.get("/tpus").status == 503


def test_a_404_names_the_sources_that_are_off(rig):
    detail = rig.refresh().get("/tpus/absent").json["detail"]
    assert "--kubeconfig" in detail
    assert "--project" not in detail


def test_a_waiting_request_does_not_resolve_to_another_tpu_of_its_nodes_name(cloud, rig):
    cloud.create(node_name("taken"))
    cloud.queue(JOB, node_ids=["taken"])
    assert codes(rig.refresh(), "job", "taken") == ["not_ready", None]


def test_a_group_that_was_made_again_with_more_slices_does_not_resolve_to_part_of_itself(cloud, rig):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    rig.refresh()
    cloud.fail(503, **FAIL_REQUESTS)
    cloud.advance(JOB, "SUSPENDED")
    cloud.delete(JOB)
    cloud.queue(JOB, node_count=4)
    cloud.advance(JOB, "ACTIVE")
    assert codes(rig.refresh(), "job", "job-3") == ["not_ready", None]


def test_requests_that_cannot_be_listed_leave_neither_a_guessed_rank_nor_a_false_404(cloud, rig):
    cloud.queue(request_name("waiting"))
    rig.refresh()
    cloud.fail(503, **FAIL_REQUESTS)
    cloud.queue(JOB, node_ids=["first", "second"])
    cloud.advance(JOB, "ACTIVE")
    rig.now += 1000
    assert codes(rig.refresh(), "waiting", "job", "second") == ["unavailable", "unavailable", None]
    address = rig.get("/tpus/second").json["workers"][0]["address"]
    assert rig.get(f"/whoami?ip={address}").code == "unavailable"


def test_a_slice_beside_its_own_group_is_a_repeat(cloud, rig):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    assert codes(rig.refresh(), "job,job-0") == ["invalid_request"]


def test_a_group_that_was_made_again_does_not_resolve_while_its_later_slices_are_still_to_come(cloud, rig):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    rig.refresh()
    cloud.fail(503, **FAIL_REQUESTS)
    rig.now += 5
    assert rig.refresh().get("/tpus/job/master").status == 200
    cloud.advance(JOB, "SUSPENDED")
    cloud.delete(JOB)
    cloud.queue(JOB, node_count=4)
    cloud.advance(JOB, "ACTIVE")
    cloud.delete(node_name("job-2"))
    cloud.delete(node_name("job-3"))
    for _ in range(2):
        rig.now += 5
        cloud.create(node_name(f"other-{rig.now:g}"))
        assert codes(rig.refresh(), "job", "job-1") == ["not_ready", None]


@pytest.mark.parametrize("age", [5, 1000])
def test_an_ended_request_stays_ended_when_requests_cannot_be_listed(cloud, rig, age):
    rig.refresh()
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    cloud.advance(JOB, "SUSPENDING", nodes=False)
    rig.now += 5
    assert codes(rig.refresh(), "job", "job-0") == ["gone", "gone"]
    cloud.fail(503, **FAIL_REQUESTS)
    rig.now += age
    assert codes(rig.refresh(), "job", "job-0") == ["gone", "gone"]
    assert "192.0.2." not in rig.get("/tpus/job-0").text + rig.get("/targets/prometheus").text
    cloud.advance(JOB, "SUSPENDED")
    cloud.delete(JOB)
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "ACTIVE")
    rig.now += 5
    assert codes(rig.refresh(), "job", "job-0") == ["not_ready" if age == 5 else "unavailable", None]


@pytest.mark.parametrize("listed_before", [True, False])
def test_one_gone_slice_makes_a_group_gone_while_its_request_cannot_be_listed(cloud, rig, listed_before):
    cloud.queue(JOB, node_count=11)
    cloud.advance(JOB, "ACTIVE")
    if listed_before:
        rig.refresh()
    cloud.fail(503, **FAIL_REQUESTS)
    rig.now += 1000
    assert codes(rig.refresh(), "job") == ["unavailable"]
    names = ",".join(f"job-{index}" for index in range(11))
    generation = rig.get(f"/tpus/{names}/endpoints").json["generation"]
    cloud.preempt(node_name("job-1"))
    reply = rig.refresh().get("/tpus/job/master")
    assert (reply.code, reply.json["generation"], reply.stale) == ("gone", generation, False)


def test_a_waiting_request_is_not_404_while_its_first_listing_is_under_way(cloud, rig):
    cloud.queue(JOB)
    nodes, requests = rig.replica.refresher.pollers.values()
    nodes.refresh()
    assert codes(rig, "job") == ["unavailable"]
    assert rig.get("/tpus").status == 503
    requests.refresh()
    assert codes(rig, "job", "absent") == ["not_ready", "not_found"]


def test_a_group_that_was_made_again_is_not_served_short_from_the_disk_copy(emulator, cloud, start, tmp_path):
    cloud.queue(JOB, node_count=2, state="ACTIVE")
    start(*sources(emulator.grpc_url), state_dir=tmp_path / "state").refresh()
    cloud.fail(503, **FAIL_REQUESTS)
    assert codes(start(*sources(emulator.grpc_url), state_dir=tmp_path / "state").refresh(), "job") == [None]
    for name in ("job-0", "job-1"):  # the first two of a larger request
        cloud.create(node_name(name), queuedResource=JOB, createTime="2999-01-01T00:00:00Z")
    rig = start(*sources(emulator.grpc_url), state_dir=tmp_path / "state").refresh()
    assert codes(rig, "job", "job-0") == ["not_ready", None]
    cloud.preempt(node_name("job-1"))
    assert codes(rig.refresh(), "job") == ["gone"]


def test_nodes_that_cannot_be_listed_do_not_outlive_their_request(cloud, rig):
    cloud.queue(JOB, node_count=2, state="ACTIVE")
    cloud.put_queued(cloud.get(JOB) | {"createTime": "2020-01-01T00:00:00Z"})
    for name in ("job-0", "job-1"):
        cloud.update(node_name(name), createTime="2020-01-01T00:00:00Z")
    rig.refresh()
    cloud.fail(503, method="ListNodes")
    steps = [
        (lambda: None, None),
        (lambda: cloud.advance(JOB, "SUSPENDED"), "gone"),
        (lambda: cloud.delete(JOB), "unavailable"),
        (lambda: cloud.queue(JOB, node_count=2), "not_ready"),
    ]
    for step, code in steps:
        step()
        rig.now += 5
        assert codes(rig.refresh(), "job", "job-0") == [code, code]


def test_a_group_held_back_by_stale_nodes_says_how_old_they_are(cloud, start, emulator):
    cloud.queue(JOB, node_count=3, state="ACTIVE")
    rig = start(*sources(emulator.grpc_url)).refresh()
    cloud.queue(JOB, node_count=2, state="ACTIVE")
    cloud.fail(503, method="ListNodes")
    rig.now += 60
    reply = rig.refresh().get("/tpus/job/endpoints")
    assert (reply.status, reply.headers["Age"], reply.stale) == (409, "60", True)

"""Creating, deleting, stopping and starting nodes, through Google's own client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from google.api_core import exceptions
from google.cloud import tpu_v2

from tests.service.emulator.fleet import ZONE, addresses, name, queued, short_names

pytestmark = pytest.mark.usefixtures("clock")

State = tpu_v2.Node.State


def create(client, node_id="a", parent=ZONE, **fields):
    node = {"accelerator_type": "v4-32", "runtime_version": "tpu-ubuntu2204-base"} | fields
    return client.create_node(parent=parent, node_id=node_id, node=node)


def test_a_create_is_polled_and_gives_the_node(cloud, client):
    node = create(client, labels={"team": "speech"}, scheduling_config={"spot": True}).result()
    assert node == client.get_node(name=name("a"))
    assert (node.state, len(addresses(node))) == (State.READY, 4)
    assert (node.labels, node.scheduling_config.spot) == ({"team": "speech"}, True)
    assert cloud.calls() == {"CreateNode": 1, "GetOperation": 1, "GetNode": 1}


def test_a_configuration_stands_for_a_type(client):
    config = {"type_": "V5P", "topology": "2x2x4"}
    node = create(client, accelerator_type="", accelerator_config=config).result()
    assert (node.accelerator_type, len(addresses(node))) == ("v5p-32", 4)


def test_output_only_fields_are_ignored(client):
    node = create(client, state="STOPPED", id=7, queued_resource=queued("q")).result()
    assert (node.state, node.queued_resource) == (State.READY, "")
    assert node.id != 7


def test_a_create_takes_its_time(cloud, client, clock):
    cloud.set_operation_time(60)
    operation = create(client)
    assert (operation.done(), client.get_node(name=name("a")).state) == (False, State.CREATING)
    facts = operation.metadata
    assert (facts.verb, facts.target, facts.end_time) == ("create", name("a"), None)
    clock.now = 60
    assert operation.result() == client.get_node(name=name("a"))
    assert (operation.metadata.end_time - facts.create_time).total_seconds() == 60


def test_a_delete_takes_its_time_and_frees_the_addresses(cloud, client, clock):
    old = create(client).result()
    cloud.set_operation_time(60)
    operation = client.delete_node(name=name("a"))
    assert (operation.done(), client.get_node(name=name("a")).state) == (False, State.DELETING)
    clock.now = 60
    assert (operation.exception(), operation.metadata.verb) == (None, "delete")
    assert not list(client.list_nodes(parent=ZONE))
    create(client, "b")
    assert set(addresses(client.get_node(name=name("b")))) == set(addresses(old))


def test_of_rival_creates_one_wins(client):
    with ThreadPoolExecutor(4) as threads:
        errors = [each.exception() for each in [threads.submit(create, client) for _ in range(4)]]
    assert [type(error) for error in errors].count(type(None)) == 1
    assert all(
        isinstance(each, exceptions.Conflict) and "already exists" in str(each) for each in errors if each
    )


def test_rest_names_the_codes_that_share_a_status(cloud, http):
    cloud.queue(queued("a"), state="ACTIVE")
    body = {"acceleratorType": "v4-8", "runtimeVersion": "base"}
    answers = http("POST", f"/v2/{ZONE}/nodes?nodeId=a", json=body), http("DELETE", f"/v2/{queued('a')}")
    assert [(each.status_code, each.json()["error"]["status"]) for each in answers] == [
        (409, "ALREADY_EXISTS"),
        (400, "FAILED_PRECONDITION"),
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"node_id": "a b"}, "node id"),
        ({"node_id": ""}, "node id"),
        ({"runtime_version": ""}, "runtime version"),
        ({"accelerator_type": ""}, "Exactly one"),
        ({"accelerator_type": "tpu7x-8"}, "was not found"),
        ({"accelerator_type": "v4-999999"}, "workers"),
        ({"cidr_block": "192.0.2.1/29"}, "CIDR"),
        ({"parent": "projects/p/locations/-"}, "not a node's name"),
    ],
)
def test_a_bad_request_makes_nothing(client, fields, words):
    with pytest.raises(exceptions.BadRequest, match=words):
        create(client, **fields)
    assert not list(client.list_nodes(parent=ZONE))


def test_what_is_missing_is_not_found(client):
    with pytest.raises(exceptions.NotFound):
        client.delete_node(name=name("a"))
    with pytest.raises(exceptions.NotFound):
        client.get_operation({"name": f"{ZONE}/operations/none"})


def test_deleting_a_node_leaves_its_scripted_request(cloud, client):
    cloud.queue(queued("a"), state="ACTIVE")
    client.delete_node(name=name("a")).result()
    assert not list(client.list_nodes(parent=ZONE))
    assert client.get_queued_resource(name=queued("a")).state.state.name == "ACTIVE"


SHORTAGES = [
    ("stockout", exceptions.TooManyRequests, 'no more capacity in the zone "zone-a"'),
    ("quota", exceptions.TooManyRequests, "Quota limit"),
    ("reservation", exceptions.NotFound, "Reservation not found"),
    ("internal", exceptions.InternalServerError, "internal error"),
]


@pytest.mark.parametrize(("kind", "error", "words"), SHORTAGES)
def test_a_shortage_fails_the_operation_and_leaves_no_node(cloud, client, clock, kind, error, words):
    cloud.stock_out("zone-a", kind=kind)
    cloud.set_operation_time(60)
    operation = create(client)
    assert client.get_node(name=name("a")).state == State.CREATING
    clock.now = 60
    with pytest.raises(error, match=words):
        operation.result()
    assert not list(client.list_nodes(parent=ZONE))


@pytest.mark.parametrize(("kind", "error", "words"), SHORTAGES)
def test_a_shortage_can_fail_the_call(cloud, client, kind, error, words):
    cloud.stock_out("zone-a", kind=kind, at_once=True)
    with pytest.raises(error, match=words):
        create(client)
    assert not list(client.list_nodes(parent=ZONE))


def test_a_shortage_is_of_one_zone_until_healed(cloud, client):
    cloud.stock_out("zone-a")
    assert create(client).exception().grpc_status_code.name == "RESOURCE_EXHAUSTED"
    create(client, "b", "projects/p/locations/zone-b").result()
    cloud.heal()
    create(client).result()
    assert short_names(client.list_nodes(parent="projects/p/locations/-")) == ["a", "b"]


def test_a_zone_lists_its_own_operations(client):
    begun = [create(client).operation.name, client.delete_node(name=name("a")).operation.name]
    assert [each.name for each in client.list_operations({"name": ZONE}).operations] == begun
    assert not client.list_operations({"name": ZONE[:-1]}).operations


def test_a_failed_poll_does_not_stop_the_create(cloud, client):
    cloud.fail(403, method="GetOperation")
    with pytest.raises(exceptions.Forbidden, match=r"tpu\.operations\.get"):
        create(client).result()
    assert client.get_node(name=name("a")).state == State.READY


def test_a_preempted_node_of_a_queued_resource_can_be_deleted(cloud, client):
    cloud.queue(queued("a"), state="ACTIVE")
    cloud.preempt(name("a"))
    client.delete_node(name=name("a")).result()
    assert not list(client.list_nodes(parent=ZONE))


def stop(client):
    return client.stop_node({"name": name("a")})


def start(client):
    return client.start_node({"name": name("a")})


def test_a_restart_takes_its_time_and_changes_only_the_external_address(cloud, client, clock):
    cloud.create(name("a"), addresses=["192.0.2.7"], id=7)
    cloud.set_operation_time(60)
    seen = []
    for action in (stop, start, stop, start):
        operation = action(client)
        during = client.get_node(name=name("a")).state.name
        assert not operation.done()
        clock.now += 60
        node = client.get_node(name=name("a"))
        assert (operation.result(), node.id, addresses(node)) == (node, 7, ["192.0.2.7"])
        seen.append((during, node.state.name, node.network_endpoints[0].access_config.external_ip))
    assert seen == [
        ("STOPPING", "STOPPED", ""),
        ("STARTING", "READY", "203.0.113.7"),
        ("STOPPING", "STOPPED", ""),
        ("STARTING", "READY", "198.51.100.7"),
    ]


def test_one_worker_on_two_networks_can_be_stopped(cloud, client):
    cloud.create(name("a"), networkConfigs=[{"network": "one"}, {"network": "two"}])
    assert len(addresses(stop(client).result())) == 2


@pytest.mark.parametrize(
    ("action", "fields", "words"),
    [
        (stop, {"accelerator_type": "v4-32"}, "pod nodes"),
        (stop, {"queuedResource": queued("q")}, "queued resources"),
        (stop, {"state": "CREATING"}, "state is CREATING"),
        (stop, {"state": 99}, "state is 99"),
        (start, {}, "state is READY"),
        (start, {"state": "PREEMPTED"}, "state is PREEMPTED"),
        (start, {"state": "STOPPED", "schedulingConfig": {"spot": True}}, "Spot VM"),
    ],
)
def test_some_nodes_cannot_be_stopped_or_started(cloud, client, action, fields, words):
    with pytest.raises(exceptions.NotFound):
        action(client)
    cloud.create(name("a"), **fields)
    before = cloud.get(name("a"))
    with pytest.raises(exceptions.BadRequest, match=words):
        action(client)
    assert cloud.get(name("a")) == before


@pytest.mark.parametrize("at_once", [False, True])
def test_a_stockout_leaves_a_node_stopped(cloud, client, at_once):
    cloud.create(name("a"))
    cloud.stock_out("zone-a", at_once=at_once)
    stopped = stop(client).result()
    with pytest.raises(exceptions.TooManyRequests, match="no more capacity"):
        start(client).result()
    assert client.get_node(name=name("a")) == stopped

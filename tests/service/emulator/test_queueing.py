"""CreateQueuedResource and DeleteQueuedResource, through Google's own client."""

from datetime import UTC, datetime, timedelta

import pytest
from google.api_core import exceptions

from tests.service.emulator.fleet import EVERYWHERE, ZONE, addresses, name, queued, short_names

pytestmark = pytest.mark.usefixtures("clock")

Q = queued("q")
ZONE_B = "projects/p/locations/zone-b"
NODE = {"accelerator_type": "v4-16", "runtime_version": "tpu-ubuntu2204-base"}
LOOPBACK = [f"127.0.0.{last}" for last in range(2, 8)]


def create(client, own_id="q", parent=ZONE, *, spec=None, request_id="", **fields):
    resource = {"tpu": {"node_spec": [{"parent": parent, "node": NODE} | (spec or {})]}} | fields
    return client.create_queued_resource(
        {
            "parent": parent,
            "queued_resource_id": own_id,
            "queued_resource": resource,
            "request_id": request_id,
        }
    )


def delete(client, **fields):
    return client.delete_queued_resource({"name": Q} | fields)


def state(client, resource=Q):
    return client.get_queued_resource(name=resource).state.state.name


def failure(client):
    assert state(client) == "FAILED"
    return client.get_queued_resource(name=Q).state.failed_data.error


def nodes(client):
    found = list(client.list_nodes(parent=EVERYWHERE))
    return dict(zip(short_names(found), (node.state.name for node in found), strict=True))


def test_a_request_gives_the_node_that_it_asks_for(client):
    account = {"email": "job@example.com"}
    spec = {"node_id": "n", "node": NODE | {"labels": {"team": "speech"}, "service_account": account}}
    made = create(client, spec=spec, spot={}).result()
    assert (made.name, made.state.state.name, state(client)) == (Q, "WAITING_FOR_RESOURCES", "ACTIVE")
    node = client.get_node(name=name("n"))
    assert (node.state.name, node.labels, node.scheduling_config.spot) == ("READY", {"team": "speech"}, True)
    assert node.service_account.email == account["email"]
    assert [each.rpartition(".")[0] for each in addresses(node)] == ["192.0.2"] * 2
    assert client.get_queued_resource(name=node.queued_resource).name == Q


def test_the_tier_and_reservation_are_kept(client):
    reservation = f"{ZONE}/reservations/r"
    node = NODE | {"scheduling_config": {"reserved": True}}
    made = create(client, spec={"node": node}, guaranteed={}, reservation_name=reservation).result()
    assert ("guaranteed" in made, made.reservation_name) == (True, reservation)
    scheduling = client.get_node(name=name("q")).scheduling_config
    assert (scheduling.reserved, scheduling.spot) == (True, False)


@pytest.mark.parametrize(("prefix", "ids"), [("", ["q-0", "q-1"]), ("s", ["s-0", "s-1"])])
def test_slices_are_numbered(client, prefix, ids):
    made = create(client, spec={"multislice_params": {"node_count": 2, "node_id_prefix": prefix}}).result()
    assert [each.node_id for each in made.tpu.node_spec] == ids
    assert [client.get_node(name=name(each)).multislice_node for each in ids] == [True, True]


def test_a_request_without_an_id_is_given_one(client):
    made = create(client, "").result()
    assert nodes(client) == {made.name.rpartition("/")[2]: "READY"}


def test_each_step_takes_the_operation_time(cloud, client, clock):
    cloud.set_operation_time(60)
    operation = create(client)
    seen = []
    for clock.now in (59, 60, 119, 120):
        seen.append((operation.done(), nodes(client), state(client)))
    assert seen == [
        (False, {}, "WAITING_FOR_RESOURCES"),
        (True, {"q": "CREATING"}, "PROVISIONING"),
        (True, {"q": "CREATING"}, "PROVISIONING"),
        (True, {"q": "READY"}, "ACTIVE"),
    ]


def test_what_was_due_happened_though_nobody_looked(cloud, client, clock):
    cloud.set_operation_time(60)
    create(client)
    clock.now = 120
    cloud.stock_out("zone-a")
    assert nodes(client) == {"q": "READY"}


@pytest.mark.parametrize("at_once", [False, True])
def test_a_request_waits_for_its_own_zone(cloud, client, clock, http, at_once):
    cloud.stock_out("zone-a", at_once=at_once)
    cloud.stock_out("zone-b")
    create(client).result()
    create(client, "b", ZONE_B).result()
    clock.now = 1e6
    assert (state(client), nodes(client)) == ("WAITING_FOR_RESOURCES", {})
    assert http("POST", "/emulator/restock", json={"zone": "zone-a"}).ok
    assert (state(client), nodes(client)) == ("ACTIVE", {"q": "READY"})


def test_two_zones_deliver_at_once_and_a_scripted_request_stays(cloud, client):
    cloud.queue(queued("scripted"))
    for zone, parent in (("zone-a", ZONE), ("zone-b", ZONE_B)):
        cloud.stock_out(zone)
        create(client, zone, parent)
    cloud.heal()
    assert nodes(client) == {"zone-a": "READY", "zone-b": "READY"}


@pytest.mark.parametrize("waits_first", [False, True])
def test_another_shortage_fails_a_request_for_good(cloud, client, waits_first):
    cloud.stock_out("zone-a", kind="stockout" if waits_first else "quota")
    create(client).result()
    cloud.stock_out("zone-a", kind="quota")
    cloud.heal()
    assert ("Quota limit" in failure(client).message, nodes(client)) == (True, {})


def test_another_shortage_can_fail_the_call(cloud, client):
    cloud.stock_out("zone-a", kind="quota", at_once=True)
    with pytest.raises(exceptions.TooManyRequests, match="Quota limit"):
        create(client)
    assert not list(client.list_queued_resources(parent=ZONE))


def test_advance_cancels_the_next_step(cloud, client, clock):
    cloud.set_operation_time(60)
    create(client)
    cloud.advance(Q, "PROVISIONING")
    clock.now = 1e6
    cloud.heal()
    assert state(client) == "PROVISIONING"


def in_an_hour():
    return datetime.now(UTC) + timedelta(hours=1)


@pytest.mark.parametrize(
    "policy",
    [
        lambda: {"valid_until_duration": timedelta(hours=1)},
        lambda: {"valid_until_time": in_an_hour()},
        lambda: {"valid_interval": {"end_time": in_an_hour()}},
    ],
)
def test_a_waiting_request_expires(cloud, client, clock, policy):
    cloud.stock_out("zone-a")
    create(client, queueing_policy=policy())
    clock.now = 3500
    assert state(client) == "WAITING_FOR_RESOURCES"
    clock.now = 3600
    cloud.heal()
    assert (failure(client).code, nodes(client)) == (4, {})


def test_a_request_that_was_delivered_does_not_expire(cloud, client, clock):
    cloud.stock_out("zone-a")
    create(client, queueing_policy={"valid_until_duration": timedelta(hours=1)})
    cloud.heal()
    clock.now = 7200
    assert state(client) == "ACTIVE"


@pytest.mark.parametrize(
    "policy",
    [
        lambda: {"valid_after_duration": timedelta(hours=1)},
        lambda: {"valid_after_time": in_an_hour()},
        lambda: {"valid_interval": {"start_time": in_an_hour()}},
    ],
)
def test_a_request_waits_for_its_start(cloud, client, clock, policy):
    create(client, queueing_policy=policy())
    clock.now = 3500
    cloud.heal()
    assert state(client) == "WAITING_FOR_RESOURCES"
    clock.now = 3600
    assert state(client) == "ACTIVE"


def test_a_preemption_suspends_the_whole_request(cloud, client, clock):
    create(client, spec={"multislice_params": {"node_count": 2}}, spot={})
    assert state(client) == "ACTIVE"
    cloud.set_operation_time(60)
    cloud.preempt(name("q-1"))
    assert (state(client), nodes(client)) == ("SUSPENDING", {"q-0": "DELETING", "q-1": "PREEMPTED"})
    clock.now = 60
    cloud.heal()
    assert (state(client), nodes(client)) == ("SUSPENDED", {})
    assert client.get_queued_resource(name=Q).state.state_initiator.name == "SERVICE"
    with pytest.raises(exceptions.Conflict):
        create(client)


def test_deleting_its_node_suspends_a_request_which_then_needs_no_force(cloud, client, clock):
    create(client)
    cloud.set_operation_time(60)
    client.delete_node(name=name("q"))
    assert (state(client), nodes(client)) == ("SUSPENDING", {"q": "DELETING"})
    clock.now = 60
    assert (state(client), nodes(client)) == ("SUSPENDED", {})
    assert client.get_queued_resource(name=Q).state.state_initiator.name == "USER"
    delete(client)
    assert state(client) == "DELETING"


def test_taken_names_are_refused(cloud, client):
    cloud.queue(Q, state="FAILED")
    cloud.create(name("s-1"))
    with pytest.raises(exceptions.Conflict, match="queuedResources/q' already exists"):
        create(client)
    with pytest.raises(exceptions.Conflict, match="nodes/s-1' already exists"):
        create(client, "s", spec={"multislice_params": {"node_count": 2}})
    assert short_names(client.list_queued_resources(parent=ZONE)) == ["q"]


def test_a_node_made_meanwhile_is_not_replaced(cloud, client):
    cloud.stock_out("zone-a")
    create(client)
    cloud.create(name("q"), id=7)
    cloud.heal()
    assert (failure(client).code, client.get_node(name=name("q")).id) == (6, 7)


def test_a_repeated_request_id_gives_the_first_operation(client):
    made = [create(client, request_id="one").operation.name for _ in range(2)]
    with pytest.raises(exceptions.Conflict):
        create(client, request_id="two")
    deleted = [delete(client, force=True, request_id="one").operation.name for _ in range(2)]
    assert made[0] == made[1] != deleted[0] == deleted[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"own_id": "a b"}, "queued resource id"),
        ({"tpu": {}}, "needs a node spec"),
        ({"tpu": {"node_spec": [{"parent": ZONE, "node_id": "n", "node": NODE}] * 2}}, "twice"),
        ({"spec": {"parent": ZONE_B}}, "parent"),
        ({"spec": {"node_id": "a b"}}, "node id"),
        ({"spec": {"multislice_params": {"node_count": 1}}}, "2 or more"),
        ({"spec": {"multislice_params": {"node_count": 10**6}}}, "nodeCount"),
        ({"spec": {"node": NODE | {"runtime_version": ""}}}, "runtime version"),
        ({"spec": {"node": NODE | {"accelerator_type": "tpu7x-8"}}}, "was not found"),
        ({"spec": {"node": NODE | {"accelerator_type": "v4-999999"}}}, "workers"),
        ({"parent": EVERYWHERE}, "not a queued resource's name"),
    ],
)
def test_a_bad_request_makes_nothing(client, fields, words):
    with pytest.raises(exceptions.BadRequest, match=words):
        create(client, **fields)
    assert not list(client.list_queued_resources(parent=EVERYWHERE))


@pytest.mark.parametrize(
    ("before", "force", "during", "its_nodes"),
    [
        *[
            (each, False, "DELETING", {})
            for each in ("ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED")
        ],
        ("ACTIVE", True, "SUSPENDING", {"q": "DELETING"}),
    ],
)
def test_a_delete_takes_its_time(cloud, client, clock, before, force, during, its_nodes):
    cloud.queue(Q, state=before)
    cloud.set_operation_time(60)
    operation = delete(client, force=force)
    assert (operation.done(), state(client), nodes(client)) == (False, during, its_nodes)
    clock.now = 60
    assert (operation.exception(), nodes(client)) == (None, {})
    with pytest.raises(exceptions.NotFound):
        delete(client)


@pytest.mark.parametrize(
    ("before", "force"),
    [("ACTIVE", False), *[(each, True) for each in ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")]],
)
def test_a_busy_request_cannot_be_deleted(cloud, client, before, force):
    cloud.queue(Q, state=before)
    with pytest.raises(exceptions.BadRequest, match=f"not supported when state is {before}"):
        delete(client, force=force)
    assert state(client) == before


def test_an_active_request_without_nodes_needs_no_force(cloud, client):
    cloud.queue(Q, state="ACTIVE")
    cloud.delete(name("q"))
    delete(client).result()
    assert not list(client.list_queued_resources(parent=ZONE))


def test_a_withdrawn_request_is_never_delivered(cloud, client):
    cloud.stock_out("zone-a")
    create(client)
    cloud.set_operation_time(60)
    delete(client)
    cloud.heal()
    assert (state(client), nodes(client)) == ("DELETING", {})


def test_a_replacement_gets_the_next_chosen_addresses(client, http):
    assert http("POST", "/emulator/addresses", json={"addresses": LOOPBACK[:4]}).ok
    seen = []
    for _ in range(3):
        create(client, spot={}).result()
        seen.append(addresses(client.get_node(name=name("q"))))
        assert http("POST", f"/emulator/{name('q')}:preempt").ok
        delete(client).result()
    assert seen == [LOOPBACK[:2], LOOPBACK[2:4], LOOPBACK[:2]]


def test_chosen_addresses_are_by_zone_and_only_for_googles_api(cloud, client):
    cloud.set_addresses(LOOPBACK[:4])
    cloud.set_addresses(LOOPBACK[4:], zone="zone-b")
    cloud.create(name("scripted"))
    cloud.create(name("holder"), addresses=LOOPBACK[:1])
    assert addresses(client.create_node(parent=ZONE, node_id="a", node=NODE).result()) == LOOPBACK[1:3]
    assert addresses(client.create_node(parent=ZONE_B, node_id="b", node=NODE).result()) == LOOPBACK[4:]
    cloud.set_addresses([])
    create(client)
    for each in ("scripted", "q"):
        assert addresses(client.get_node(name=name(each)))[0].startswith("192.0.2.")


def test_too_few_chosen_addresses_fail_the_create(cloud, client):
    cloud.set_addresses(LOOPBACK[:1])
    with pytest.raises(exceptions.BadRequest, match="more addresses"):
        client.create_node(parent=ZONE, node_id="a", node=NODE)
    create(client)
    assert ("more addresses" in failure(client).message, nodes(client)) == (True, {})

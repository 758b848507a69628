"""Queued resources, through Google's own client."""

import pytest
from google.api_core import exceptions
from google.cloud import tpu_v2
from google.protobuf.json_format import ParseError

from tests.service.emulator.fleet import EVERYWHERE, ZONE, addresses, name, queued, short_names
from tpu_discovery import InvalidRequest, NotFound
from tpu_discovery_service.emulator import demo
from tpu_discovery_service.emulator.cloud import Cloud

Q = queued("q")


def node_states(client):
    nodes = list(client.list_nodes(parent=ZONE))
    return dict(zip(short_names(nodes), (node.state.name for node in nodes), strict=True))


def test_a_new_request_waits_and_has_no_node(cloud, client):
    cloud.queue(Q, accelerator_type="v5p-32", spot=True)
    resource = client.get_queued_resource(name=Q)
    (spec,) = resource.tpu.node_spec
    assert (resource.state.state.name, "spot" in resource) == ("WAITING_FOR_RESOURCES", True)
    assert (spec.node_id, spec.node.accelerator_type) == ("q", "v5p-32")
    assert "EMULATOR-SECRET" in spec.node.metadata["ssh-keys"]
    assert node_states(client) == {}


@pytest.mark.parametrize(
    ("options", "ids", "multislice"),
    [
        ({}, ["q"], False),
        ({"node_ids": ["a", "b"]}, ["a", "b"], False),
        ({"node_count": 2}, ["q-0", "q-1"], True),
        ({"node_count": 2, "prefix": "s"}, ["s-0", "s-1"], True),
    ],
)
def test_nodes_are_named_as_asked_and_point_back(cloud, client, options, ids, multislice):
    cloud.queue(Q, state="ACTIVE", **options)
    nodes = list(client.list_nodes(parent=ZONE))
    (resource,) = client.list_queued_resources(parent=ZONE)
    assert short_names(nodes) == ids
    for node in nodes:
        assert node.multislice_node == multislice
        assert client.get_queued_resource(name=node.queued_resource) == resource
        projects = [each.split("/")[1] for each in (resource.name, node.queued_resource)]
        assert [each.isdigit() for each in projects] == [multislice, not multislice]


def test_the_nodes_get_the_addresses_and_labels_given(cloud, client, http):
    given = ["127.0.0.5", "127.0.0.2", "127.0.0.4", "127.0.0.3"]
    body = {"nodeCount": 2, "addresses": given, "labels": {"team": "speech"}}
    assert http("POST", f"/emulator/{Q}", json=body).ok
    cloud.advance(Q, "ACTIVE")
    assert [(addresses(node), node.labels) for node in client.list_nodes(parent=ZONE)] == [
        (given[:2], body["labels"]),
        (given[2:], body["labels"]),
    ]


def test_a_multislice_request_has_a_spec_for_each_slice(cloud, client):
    cloud.queue(Q, node_count=2)
    specs = client.get_queued_resource(name=Q).tpu.node_spec
    assert [(each.node_id, each.node.multislice_node, each.node.queued_resource) for each in specs] == [
        ("q-0", True, Q),
        ("q-1", True, Q),
    ]
    assert not any("multislice_params" in each for each in specs)


@pytest.mark.parametrize("end", ["SUSPENDED", "FAILED"])
def test_nodes_follow_the_request(cloud, client, end):
    cloud.queue(Q, accelerator_type="v4-32")
    seen = []
    for state in ("PROVISIONING", "ACTIVE", "SUSPENDING"):
        cloud.advance(Q, state)
        seen.append(client.get_node(name=name("q")))
    assert [node.state.name for node in seen] == ["CREATING", "READY", "DELETING"]
    assert len({(node.id, *addresses(node)) for node in seen}) == 1
    assert len(addresses(seen[0])) == 4
    cloud.advance(Q, end)
    assert (node_states(client), client.get_queued_resource(name=Q).state.state.name) == ({}, end)


def test_the_request_can_move_without_its_nodes(cloud, client):
    cloud.queue(Q, state="ACTIVE")
    cloud.advance(Q, "SUSPENDED", initiator="USER", nodes=False)
    assert client.get_queued_resource(name=Q).state.state_initiator.name == "USER"
    assert node_states(client) == {"q": "READY"}


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        ("stockout", 8, 'capacity in the zone "zone-a"'),
        ("quota", 8, "Quota limit"),
        ({"code": 3, "message": "Bad subnet"}, 3, "Bad subnet"),
        (None, 13, "internal error"),
    ],
)
def test_a_failure_has_its_cause(cloud, client, error, code, words):
    cloud.queue(Q)
    cloud.advance(Q, "FAILED", error=error)
    cause = client.get_queued_resource(name=Q).state.failed_data.error
    assert (cause.code, words in cause.message) == (code, True)


def test_deleting_takes_its_own_nodes_and_no_others(cloud, client):
    cloud.queue(Q, node_count=2, state="ACTIVE")
    cloud.create(name("q-1"))
    cloud.delete(Q)
    assert node_states(client) == {"q-1": "READY"}
    with pytest.raises(exceptions.NotFound):
        client.get_queued_resource(name=Q)
    with pytest.raises(NotFound):
        cloud.advance(Q, "ACTIVE")


def test_put_adds_and_drops_nothing(cloud, http):
    resource = {"name": Q, "state": {"state": 99}, "reservationName": "r"}
    cloud.put_queued(resource)
    assert http("GET", f"/v2/{ZONE}/queuedResources").json() == {"queuedResources": [resource]}


def test_a_listing_is_paged_and_names_unreachable_zones(cloud, client):
    for each in (queued("a"), queued("b", "zone-b"), queued("c", "zone-c"), queued("d", project="other")):
        cloud.queue(each)
    cloud.set_page_size(1)
    cloud.set_unreachable(["zone-b"])
    pages = list(client.list_queued_resources(parent=EVERYWHERE).pages)
    assert [short_names(page.queued_resources) for page in pages] == [["a"], ["c"]]
    assert [list(page.unreachable) for page in pages] == [["projects/p/locations/zone-b"], []]
    with pytest.raises(exceptions.BadRequest, match="not from this listing"):
        client.list_nodes(tpu_v2.ListNodesRequest(parent=EVERYWHERE, page_token=pages[0].next_page_token))


def test_a_fault_can_be_kept_for_one_method(cloud, client):
    cloud.fail(403, method="ListQueuedResources", count=1)
    assert node_states(client) == {}
    with pytest.raises(exceptions.Forbidden):
        client.list_queued_resources(parent=ZONE)
    assert not list(client.list_queued_resources(parent=ZONE))
    with pytest.raises(InvalidRequest, match="Give one of ListNodes"):
        cloud.fail(method="listNodes")


def test_a_malformed_listing_does_not_read_as_empty(cloud, client):
    cloud.garble("malformed")
    with pytest.raises((ParseError, exceptions.InternalServerError)):
        client.list_queued_resources(parent=ZONE)


@pytest.mark.parametrize(
    ("action", "body"),
    [
        ("", {"nodeIds": []}),
        ("", {"nodeIds": ["a", "a"]}),
        ("", {"nodeIds": ["a/b"]}),
        ("", {"nodeIds": ["a"], "nodeCount": 2}),
        ("", {"prefix": "s"}),
        ("", {"nodeCount": 0}),
        ("", {"nodeCount": 2, "addresses": ["127.0.0.2"]}),
        ("", {"addresses": []}),
        ("", {"labels": {"team": 7}}),
        ("", {"spot": "yes"}),
        ("", {"state": "READY"}),
        ("", {"acceleratorType": "v4-999999"}),
        ("", {"name": "other"}),
        (":advance", {}),
        (":advance", {"state": {}}),
        (":advance", {"state": "SUSPENDED", "error": "stockout"}),
        (":advance", {"state": "FAILED", "error": "other"}),
        (":advance", {"state": "FAILED", "error": {"code": "eight"}}),
        (":advance", {"state": "SUSPENDED", "initiator": "NOBODY"}),
        (":reset", {}),
    ],
)
def test_a_bad_request_changes_nothing(cloud, http, action, body):
    cloud.queue(Q, state="ACTIVE")
    before = cloud.get(Q), cloud.get(name("q"))
    assert http("POST", f"/emulator/{Q}{action}", json=body).status_code == 400
    assert (cloud.get(Q), cloud.get(name("q"))) == before


def test_the_demo_has_the_same_requests_each_time(cloud, http):
    other = Cloud()
    demo.populate(cloud)
    demo.populate(other)
    found = http("GET", f"/v2/projects/{demo.PROJECT}/locations/-/queuedResources").json()["queuedResources"]
    assert found == [other.get(each["name"]) for each in found]
    assert {each["name"].rpartition("/")[2]: each["state"]["state"] for each in found} == {
        "demo-multislice": "ACTIVE",
        "demo-queued": "WAITING_FOR_RESOURCES",
        "demo-stockout": "FAILED",
    }

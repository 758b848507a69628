"""Creating, changing and deleting nodes."""

from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_network

import pytest
from google.cloud import tpu_v2

from tests.service.emulator.fleet import ZONE, addresses, name
from tpu_discovery import InvalidRequest, NotFound
from tpu_discovery_service.emulator import demo
from tpu_discovery_service.emulator.cloud import Cloud


def held(cloud, node):
    return [each["ipAddress"] for each in cloud.get(name(node)).get("networkEndpoints", [])]


def test_put_adds_and_drops_nothing(cloud, http):
    whole = {"ipAddress": "192.0.2.9", "port": 1, "accessConfig": {"externalIp": "198.51.100.1"}}
    assert len(whole) == len(tpu_v2.NetworkEndpoint.pb().DESCRIPTOR.fields)
    assert len(whole["accessConfig"]) == len(tpu_v2.AccessConfig.pb().DESCRIPTOR.fields)
    node = {"name": name("a"), "state": 99, "networkEndpoints": [whole, {"accessConfig": {}}, {}]}
    cloud.put(node)
    assert http("GET", f"/v2/{name('a')}").json() == node


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("v2-8", 1),
        ("v3-32", 4),
        ("v4-16", 2),
        ("v5p-128", 16),
        ("v5litepod-1", 1),
        ("v5litepod-8", 1),
        ("v5litepod-16", 4),
        ("v6e-256", 64),
        ("v9z-64", 1),
    ],
)
def test_the_type_sets_the_number_of_workers(kind, workers):
    cloud = Cloud()
    cloud.create(name("a"), accelerator_type=kind)
    assert len(held(cloud, "a")) == workers


def test_a_created_node_has_secrets_and_external_addresses(cloud, client):
    cloud.create(name("a"), addresses=["192.0.2.7", "127.0.0.1"], labels={"k": "v"})
    node = client.get_node(name=name("a"))
    assert [each.access_config.external_ip for each in node.network_endpoints] == ["198.51.100.7", ""]
    assert all("EMULATOR-SECRET" in node.metadata[key] for key in ("ssh-keys", "startup-script"))
    assert (node.state.name, node.health.name, node.labels) == ("READY", "HEALTHY", {"k": "v"})


def test_each_network_adds_an_endpoint_to_each_worker():
    cloud = Cloud()
    cloud.create(name("a"), workers=3, networkConfigs=[{"network": "x"}, {"network": "y"}])
    assert len(held(cloud, "a")) == 6
    assert "networkConfig" not in cloud.get(name("a"))


def test_addresses_are_distinct_unordered_and_for_documentation():
    cloud = Cloud()
    cloud.put({"name": name("given"), "networkEndpoints": [{"ipAddress": "192.0.2.50"}]})
    cloud.create(name("a"), workers=252)
    cloud.create(name("b"), workers=8)
    assert "192.0.2.50" not in held(cloud, "a")
    for node, count, network in (("a", 252, "192.0.2.0/24"), ("b", 8, "2001:db8::/32")):
        parsed = [ip_address(each) for each in held(cloud, node)]
        assert len(set(parsed)) == count
        assert parsed != sorted(parsed)
        assert all(each in ip_network(network) for each in parsed)


def test_addresses_are_reused_after_deletion_but_not_preemption():
    cloud = Cloud()
    cloud.create(name("a"), workers=4)
    first = held(cloud, "a")
    cloud.preempt(name("a"))
    cloud.create(name("b"), workers=4)
    assert held(cloud, "a") == first
    assert not set(held(cloud, "b")) & set(first)
    cloud.delete(name("a"))
    cloud.create(name("c"), workers=4)
    assert set(held(cloud, "c")) == set(first)


def test_creating_again_gives_a_new_id(cloud, client):
    cloud.create(name("a"))
    first = client.get_node(name=name("a"))
    cloud.create(name("a"))
    (second,) = client.list_nodes(parent=ZONE)
    assert second.id != first.id


def test_an_update_replaces_whole_fields_and_shows_at_once(cloud, client):
    cloud.create(name("a"), labels={"old": "1"})
    before = client.get_node(name=name("a"))
    cloud.update(name("a"), labels={"new": "2"}, health=None)
    after = client.get_node(name=name("a"))
    assert (after.labels, after.health) == ({"new": "2"}, tpu_v2.Node.Health.HEALTH_UNSPECIFIED)
    assert (after.id, addresses(after)) == (before.id, addresses(before))


def test_a_node_is_creating_until_its_time_unless_its_state_is_set():
    now = 0
    cloud = Cloud(clock=lambda: now)
    for node in "abc":
        cloud.create(name(node), ready_after=10)
    cloud.preempt(name("b"))
    cloud.delete(name("c"))
    now = 9
    assert cloud.get(name("a"))["state"] == "CREATING"
    now = 10
    assert [cloud.get(name(node))["state"] for node in "ab"] == ["READY", "PREEMPTED"]
    assert cloud.get(name("a"))["health"] == "HEALTHY"


@pytest.mark.parametrize(
    "fields",
    [{"state": "REDY"}, {"colour": 1}, {"workers": -1}, {"workers": 1, "addresses": []}, {"name": name("b")}],
)
@pytest.mark.parametrize("method", ["create", "update"])
def test_a_refused_change_changes_nothing(method, fields):
    cloud = Cloud()
    cloud.create(name("a"))
    before = cloud.get(name("a"))
    with pytest.raises(InvalidRequest):
        getattr(cloud, method)(name("a"), description="changed", **fields)
    assert cloud.get(name("a")) == before


@pytest.mark.parametrize("method", ["get", "update", "preempt", "delete"])
def test_a_missing_node_is_named(method):
    with pytest.raises(NotFound, match="nodes/a"):
        getattr(Cloud(), method)(name("a"))


def test_threads_never_get_the_same_address():
    cloud = Cloud()
    nodes = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda node: cloud.create(name(node), workers=8), nodes))
    assert len({address for node in nodes for address in held(cloud, node)}) == 1600


def test_two_demos_give_equal_answers(cloud, http):
    demo.populate(cloud)
    answer = http("GET", f"/v2/projects/{demo.PROJECT}/locations/-/nodes")
    other = Cloud()
    demo.populate(other)
    nodes = answer.json()["nodes"]
    assert nodes == [other.get(node["name"]) for node in nodes]
    assert {node["state"] for node in nodes} == {"READY", "PREEMPTED", "CREATING", "STOPPED"}

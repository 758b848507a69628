"""The control API."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.service.emulator.fleet import EVERYWHERE, ZONE, name, queued

NODE = f"/emulator/{name('a')}"
LISTING = f"/v2/{EVERYWHERE}/nodes"


def test_a_node_from_creation_to_deletion(http):
    created = http("POST", NODE, json={"acceleratorType": "v4-32", "readyAfter": 3600}).json()
    assert (created["state"], len(created["networkEndpoints"])) == ("CREATING", 4)
    assert http("PATCH", NODE, json={"state": "READY"}).json() == created | {"state": "READY"}
    assert http("POST", f"{NODE}:preempt").json()["state"] == "PREEMPTED"
    assert http("PUT", NODE, json={"state": 99}).json() == {"name": name("a"), "state": 99}
    assert http("DELETE", NODE).ok
    assert http("GET", LISTING).json() == {}


def test_a_queued_resource_from_creation_to_deletion(http):
    path = f"/emulator/{queued('q')}"
    assert http("POST", path, json={"acceleratorType": "v5p-16", "nodeCount": 2}).ok
    assert http("POST", f"{path}:advance", json={"state": "ACTIVE"}).ok
    assert http("GET", f"/v2/{name('q-1')}").json()["state"] == "READY"
    failed = http("POST", f"{path}:advance", json={"state": "FAILED", "error": "stockout"})
    assert "no more capacity" in failed.json()["state"]["failedData"]["error"]["message"]
    assert http("PUT", path, json={"state": {"state": "ACCEPTED"}}).json()["state"] == {"state": "ACCEPTED"}
    assert http("DELETE", path).ok
    assert http("GET", f"/v2/{ZONE}/queuedResources").json() == {}


def test_a_node_pool_and_its_machine_type(http):
    pools = f"{ZONE}/clusters/c/nodePools"
    assert http("PUT", "/emulator/machineTypes/big-64", json={"guestCpus": 64}).ok
    assert http("PUT", f"/emulator/{pools}/a", json={"config": {"machineType": "big-64"}}).ok
    assert http("GET", f"/v1/{pools}").json()["nodePools"][0]["config"] == {"machineType": "big-64"}
    assert http("GET", "/compute/v1/projects/p/zones/zone-a/machineTypes/big-64").json()["guestCpus"] == 64
    assert http("DELETE", f"/emulator/{pools}/a").ok
    assert http("GET", f"/v1/{pools}").json() == {}


def test_a_stockout_and_then_a_slow_create(http):
    def create():
        node = {"acceleratorType": "v5p-8", "runtimeVersion": "v2-alpha-tpuv5"}
        return http("POST", f"/v2/{ZONE}/nodes?nodeId=a", json=node).json()

    assert http("POST", "/emulator/stock-out", json={"zone": "zone-a", "atOnce": True}).ok
    assert create()["error"]["status"] == "RESOURCE_EXHAUSTED"
    assert http("POST", "/emulator/operation-time", json={"seconds": 3600}).ok
    assert http("POST", "/emulator/heal").ok
    assert "/operations/" in create()["name"]
    assert http("GET", f"/v2/{name('a')}").json()["state"] == "CREATING"


def test_faults_are_set_and_healed_whatever_the_content_type(cloud, http):
    def post(path, body=""):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert http("POST", f"/emulator/{path}", data=body, headers=form).json() == {}

    cloud.create(name("a"))
    cloud.create(name("b"))
    post("fail", '{"status": 429, "count": 1}')
    assert http("GET", LISTING).json()["error"]["status"] == "RESOURCE_EXHAUSTED"
    post("unreachable", '{"zones": ["zone-a"]}')
    assert http("GET", LISTING).json() == {"unreachable": ["projects/p/locations/zone-a"]}
    post("garble", '{"kind": "html"}')
    assert http("GET", LISTING).headers["Content-Type"].startswith("text/html")
    post("page-size", '{"size": 1}')
    post("delay", '{"seconds": 3600}')
    post("heal")
    assert len(http("GET", LISTING).json()["nodes"]) == 1
    assert http("GET", "/emulator/calls").json() == {"ListNodes": 4}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", NODE, "{oops", 400, "not JSON"),
        ("POST", NODE, b"\xff", 400, "not JSON"),
        ("POST", NODE, "[]", 400, "not an object"),
        ("POST", NODE, '{"state": "REDY"}', 400, "REDY"),
        ("POST", NODE, '{"workers": 1e9}', 400, "workers"),
        ("POST", NODE, '{"addresses": "192.0.2.1"}', 400, "list of strings"),
        ("POST", f"{NODE}:stop", "", 400, ":preempt"),
        ("POST", "/emulator/projects/p/nodes/a", "", 400, "projects/PROJECT/locations/ZONE/nodes/NAME"),
        ("POST", f"/emulator/{name('a', '-')}", "", 400, "not a node's name"),
        ("PUT", NODE, '{"name": "b"}', 400, "not the one in the URL"),
        ("PATCH", NODE, "{}", 404, "no node"),
        ("POST", "/emulator/fail", '{"status": 200}', 400, "from 400 to 599"),
        ("POST", "/emulator/fail", '{"code": 503}', 400, "It takes status, reason"),
        ("POST", "/emulator/delay", "", 400, "seconds"),
        ("POST", "/emulator/delay", '{"seconds": NaN}', 400, "number of seconds"),
        ("POST", "/emulator/garble", '{"kind": "x"}', 400, "truncated, html, malformed"),
        ("GET", "/emulator/heal", "", 405, "Use POST"),
        ("GET", "/emulator/other", "", 404, "docs/emulator.md"),
        ("GET", f"{LISTING}?pageSize=many", "", 400, "pageSize"),
    ],
)
def test_a_bad_request_gets_its_cause(http, method, path, body, status, words):
    answer = http(method, path, data=body)
    assert answer.status_code == status
    assert words in answer.json()["error"]["message"]


def test_a_deep_body_is_refused(http):
    for depth in (*range(900, 1010, 5), 100_000):
        body = '{"state": %s}' % ("[" * depth + "]" * depth)
        assert http("POST", NODE, data=body).status_code == 400


MEMBERS = st.sampled_from(
    [
        *("self", "name", "state", "id", "labels", "createTime", "networkEndpoints", "networkConfigs"),
        *("acceleratorType", "acceleratorConfig", "addresses", "workers", "readyAfter", "port", "tags"),
        *(
            "status",
            "reason",
            "message",
            "zone",
            "count",
            "seconds",
            "kind",
            "zones",
            "size",
            "[x]",
            "\ud800",
        ),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | MEMBERS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(MEMBERS, inner, max_size=2),
    max_leaves=4,
)
ROUTES = [(method, NODE) for method in ("POST", "PUT", "PATCH")] + [
    ("POST", f"/emulator/{path}") for path in ("fail", "delay", "garble", "unreachable", "page-size")
]


@pytest.mark.filterwarnings("ignore:Bool value")
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(body=st.dictionaries(MEMBERS, VALUES, min_size=1, max_size=2))
def test_no_body_causes_a_server_error(cloud, http, body):
    cloud.create(name("a"))
    for method, path in ROUTES:
        assert http(method, path, data=json.dumps(body)).status_code in (200, 400)
    cloud.heal()
    assert http("GET", LISTING).ok

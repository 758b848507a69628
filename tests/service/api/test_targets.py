"""/targets. tests/interop gives these to the real tools."""

import pytest

from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery_service.sources.inventory import InventorySource

ROUTES = ["/targets/prometheus", "/targets/ansible", "/targets/ssh-config"]


@pytest.fixture
def rig(cloud, rig):
    cloud.create(
        node_name("train"),
        accelerator_type="v4-16",
        addresses=["192.0.2.9", "2001:db8::3"],
        labels={"a.b/c": "d"},
    )
    cloud.create(node_name("lost"), state="PREEMPTED", addresses=["192.0.2.66"])
    cloud.create(
        node_name("inside", OTHER_ZONE), addresses=["192.0.2.20"], networkConfig={"enableExternalIps": False}
    )
    return rig.refresh()


def test_a_prometheus_target_for_each_worker(rig):
    reply = rig.get(f"/targets/prometheus?zone={ZONE}&port=9100")
    assert reply.headers["Content-Type"] == "application/json"
    assert [each["targets"] for each in reply.json] == [["192.0.2.9:9100"], ["[2001:db8::3]:9100"]]
    assert {key.removeprefix("__meta_tpu_"): value for key, value in reply.json[1]["labels"].items()} == {
        "name": "train",
        "worker": "1",
        "zone": ZONE,
        "type": "v4-16",
        "project": PROJECT,
        "source": "cloud-tpu",
        "status": "ready",
        "label_a_b_c": "d",
    }


@pytest.mark.parametrize("route", ROUTES)
def test_only_workers_with_such_an_address_are_listed(rig, route):
    internal, external = rig.get(route).text, rig.get(f"{route}?network=external").text
    assert ("inside" in internal, "inside" in external, "lost" in internal) == (True, False, False)
    assert ("198.51.100.9" in external, "192.0.2.9" in external) == (True, False)


@pytest.mark.parametrize("route", ROUTES)
def test_the_list_is_whole_or_there_is_none(cloud, rig, route):
    whole = rig.get(route).body
    cloud.set_unreachable([OTHER_ZONE])
    stale = rig.refresh().get(route)
    assert (stale.body, stale.stale) == (whole, True)
    rig.now += 1000
    assert rig.refresh().get(route).code == "unavailable"
    assert rig.get(f"{route}?zone={ZONE}").status == 200


def test_a_scope_that_has_never_worked_is_left_out_but_one_that_is_loading_is_awaited(emulator, cloud, start):
    cloud.create(node_name("train"))
    cloud.fail(403, zone=OTHER_ZONE)
    rig = start(cloud_source(emulator.url, ZONE), cloud_source(emulator.url, OTHER_ZONE))
    next(iter(rig.replica.refresher.pollers.values())).refresh()
    assert rig.get("/targets/prometheus").status == 503
    assert len(rig.refresh().get("/targets/prometheus").json) == 1


def test_a_scope_that_is_down_at_start_up_makes_no_shorter_list(emulator, cloud, start):
    cloud.create(node_name("train"))
    cloud.fail(503, zone=OTHER_ZONE)
    rig = start(cloud_source(emulator.url, ZONE), cloud_source(emulator.url, OTHER_ZONE)).refresh()
    assert rig.get("/targets/prometheus").code == "unavailable"
    assert len(rig.get(f"/targets/prometheus?zone={ZONE}").json) == 1


@pytest.mark.parametrize("twin", [node_name("a-b", OTHER_ZONE), node_name("a_b"), node_name("A+b")])
def test_tpus_whose_names_would_collide_are_told_apart(cloud, rig, twin):
    cloud.create(node_name("a-b"), addresses=["192.0.2.31"])
    cloud.create(twin, addresses=["192.0.2.32"])
    inventory = rig.refresh().get("/targets/ansible").json
    groups = [group["hosts"] for name, group in inventory.items() if name.lower().startswith("tpu_a_b")]
    variables = inventory["_meta"]["hostvars"]
    assert sorted([variables[host]["ansible_host"] for host in hosts] for hosts in groups) == [
        ["192.0.2.31"],
        ["192.0.2.32"],
    ]


def test_labels_whose_names_would_collide_are_told_apart(cloud, rig):
    cloud.create(node_name("one"), addresses=["192.0.2.31"], labels={"team": "a-b", "x-y": "1", "x_y": "2"})
    cloud.create(node_name("two"), addresses=["192.0.2.32"], labels={"team": "a_b"})
    cloud.create(node_name("three"), addresses=["192.0.2.33"], labels={"team_a": "b"})

    def groups(query):
        inventory = rig.refresh().get(f"/targets/ansible{query}").json
        return {
            name: group["hosts"] for name, group in inventory.items() if name.startswith("label_team_a_b")
        }

    assert sorted(groups("").values()) == [["one-w0"], ["three-w0"], ["two-w0"]]
    assert groups("?name=one").keys() < groups("").keys()
    (target,) = rig.get("/targets/prometheus?name=one").json
    assert sorted(value for key, value in target["labels"].items() if "label_x_y" in key) == ["1", "2"]


@pytest.mark.parametrize("user", ["", "-oProxyCommand=x", "a%0AProxyCommand%20x", "%7B%7Bx%7D%7D", "%25h"])
def test_a_user_is_one_plain_word(rig, user):
    assert {rig.get(f"{route}?user={user}").code for route in ROUTES} == {"invalid_request"}


def test_a_host_name_does_not_pass_to_a_namesake_when_its_tpu_is_lost(cloud, rig):
    cloud.create(node_name("train", OTHER_ZONE), addresses=["192.0.2.32"])
    before = rig.refresh().get("/targets/ansible").json["_meta"]["hostvars"].keys()
    cloud.preempt(node_name("train"))
    for query in ("", "?status=ready"):
        assert rig.refresh().get(f"/targets/ansible{query}").json["_meta"]["hostvars"].keys() < before


def test_a_files_record_of_a_gone_tpu_is_no_target(emulator, cloud, start, tmp_path):
    cloud.create(node_name("train"), state="PREEMPTED")
    (tmp_path / "tpus.json").write_text('{"name": "train", "networkEndpoints": [{"ipAddress": "192.0.2.5"}]}')
    rig = start(cloud_source(emulator.url), InventorySource(tmp_path / "tpus.json")).refresh()
    assert rig.get("/targets/prometheus").json == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_place_that_is_not_listed_is_an_error_and_no_empty_list(rig, route):
    assert "No source lists TPUs with project=other" in rig.get(f"{route}?project=other").json["detail"]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("name=train", {"train"}),
        ("name=train,inside&name=train", {"train", "inside"}),
        ("name=job", {"job-0", "job-1"}),
        ("name=job-1", {"job-1"}),
        (f"name=train,inside&zone={ZONE}", {"train"}),
        ("name=lost,never", set()),
    ],
)
def test_names_select_tpus_and_groups(cloud, rig, query, names):
    cloud.queue(f"projects/{PROJECT}/locations/{ZONE}/queuedResources/job", node_count=2)
    cloud.advance(f"projects/{PROJECT}/locations/{ZONE}/queuedResources/job", "ACTIVE")
    found = rig.refresh().get(f"/targets/prometheus?{query}").json
    assert {each["labels"]["__meta_tpu_name"] for each in found} == names


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_name_is_an_error_and_not_the_whole_fleet(rig, route):
    assert rig.get(f"{route}?name=").code == "invalid_request"

"""Announced maintenance and planned ends."""

import pytest

from tests.service.emulator.fleet import EVERYWHERE, name
from tpu_discovery import InvalidRequest, NotFound

ALPHA = f"/v2alpha1/{EVERYWHERE}/nodes"
MASK = "nodes(name,upcomingMaintenance,schedulingConfig),nextPageToken,unreachable"
WINDOW = {"type": "SCHEDULED", "maintenanceStatus": "PENDING", "windowStartTime": "2027-01-01T04:00:00Z"}
END = "2027-01-02T00:00:00Z"


def test_only_the_alpha_listing_gives_a_nodes_notices(cloud, http):
    cloud.create(name("a"), schedulingConfig={"spot": True})
    before = http("GET", f"/v2/{EVERYWHERE}/nodes").json()
    assert http("POST", f"/emulator/{name('a')}:announce", json={"maintenance": WINDOW, "endsAt": END}).ok
    cloud.update(name("a"), description=None)
    scheduling = {"spot": True, "terminationTimestamp": END}
    assert http("GET", ALPHA, params={"fields": MASK}).json() == {
        "nodes": [{"name": name("a"), "upcomingMaintenance": WINDOW, "schedulingConfig": scheduling}]
    }
    assert http("GET", f"/v2/{EVERYWHERE}/nodes").json() == before
    assert cloud.calls() == {"ListNodes": 2, "ListNodesAlpha": 1}


@pytest.mark.parametrize("change", ["create", "announce"])
def test_a_new_node_or_an_empty_announcement_has_no_notices(cloud, http, change):
    cloud.create(name("a"))
    cloud.announce(name("a"), maintenance=WINDOW, ends_at=END)
    getattr(cloud, change)(name("a"))
    assert http("GET", ALPHA, params={"fields": MASK}).json() == {"nodes": [{"name": name("a")}]}


def test_the_alpha_listing_pages_and_reports_unreachable_zones(cloud, http):
    for each in (name("a"), name("b"), name("c", "zone-b")):
        cloud.create(each)
    cloud.set_unreachable(["zone-b"])
    first = http("GET", ALPHA, params={"pageSize": 1}).json()
    assert (first["nodes"][0]["name"], first["unreachable"]) == (name("a"), ["projects/p/locations/zone-b"])
    rest = http("GET", ALPHA, params={"pageToken": first["nextPageToken"], "fields": MASK})
    assert rest.json() == {"nodes": [{"name": name("b")}]}


def test_a_groups_notices_are_on_each_host(cloud):
    group = "projects/p/zones/zone-a/instanceGroupManagers/g"
    cloud.create_group(group)
    cloud.announce(group, maintenance=WINDOW, ends_at=END)
    expected = {"upcomingMaintenance": WINDOW, "scheduling": {"terminationTimestamp": END}}
    assert [cloud.get(each)["resourceStatus"] for each in cloud.instances(group)] == [expected] * 4
    cloud.announce(group)
    assert [cloud.get(each)["resourceStatus"] for each in cloud.instances(group)] == [{"scheduling": {}}] * 4


def test_a_bad_announcement_is_refused(cloud):
    with pytest.raises(NotFound):
        cloud.announce(name("a"), ends_at=END)
    cloud.create(name("a"))
    with pytest.raises(InvalidRequest, match="maintenance is 'soon'"):
        cloud.announce(name("a"), maintenance="soon")

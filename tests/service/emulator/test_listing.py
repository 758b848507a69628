"""ListNodes and GetNode, as Google's library sees them."""

import pytest
from google.api_core import exceptions
from google.cloud import tpu_v2

from tests.service.emulator.fleet import EVERYWHERE, ZONE, name, short_names


def test_a_listing_holds_only_its_project_and_zone(cloud, client):
    for each in (name("a"), name("b", "zone-ab"), name("c", project="p2"), name("d", project="o")):
        cloud.create(each)
    assert short_names(client.list_nodes(parent=ZONE)) == ["a"]
    assert short_names(client.list_nodes(parent=EVERYWHERE)) == ["a", "b"]
    assert short_names(client.list_nodes(parent="projects/none/locations/-")) == []


def test_get_and_list_give_the_same_node(cloud, client):
    cloud.create(name("a"), accelerator_type="v4-4096", description="caf\u00e9")
    assert list(client.list_nodes(parent=ZONE)) == [client.get_node(name=name("a"))]


def test_a_missing_node_is_not_found(client):
    with pytest.raises(exceptions.NotFound, match="nodes/a' was not found"):
        client.get_node(name=name("a"))


@pytest.mark.parametrize(
    ("asked", "cap", "sizes"), [(0, 2, [2, 2, 2]), (4, 9, [4, 2]), (9, 5, [5, 1]), (6, 6, [6])]
)
def test_a_page_is_no_larger_than_asked_or_allowed(cloud, client, asked, cap, sizes):
    for node in "abcdef":
        cloud.create(name(node))
    cloud.set_page_size(cap)
    pager = client.list_nodes(request={"parent": ZONE, "page_size": asked})
    assert [len(page.nodes) for page in pager.pages] == sizes
    assert cloud.calls() == {"ListNodes": len(sizes)}


def test_changes_between_pages_neither_skip_nor_repeat_a_node(cloud, client):
    for node in "cdefgh":
        cloud.create(name(node))
    cloud.set_page_size(2)
    pages = client.list_nodes(parent=ZONE).pages
    seen = short_names(next(pages).nodes)
    cloud.delete(name("c"))
    cloud.delete(name("d"))
    seen += short_names(next(pages).nodes)
    cloud.create(name("a"))
    seen += [node for page in pages for node in short_names(page.nodes)]
    assert seen == list("cdefgh")


def test_paging_by_offset_skips_a_node_when_another_is_deleted(cloud, client, http):
    for node in "abcde":
        cloud.create(name(node))
    cloud.set_page_size(2)
    assert http("POST", "/emulator/paging", json={"by": "offset"}).ok
    assert short_names(client.list_nodes(parent=ZONE)) == list("abcde")
    assert http("POST", "/emulator/delete-between-pages", json={"name": name("a")}).ok
    assert short_names(client.list_nodes(parent=ZONE)) == list("abde")
    assert short_names(client.list_nodes(parent=ZONE)) == list("bcde")
    assert http("POST", "/emulator/paging", json={"by": "size"}).status_code == 400
    assert http("POST", "/emulator/delete-between-pages", json={"name": name("a")}).status_code == 404


def test_an_unreachable_zone_is_left_out_and_reported_once(cloud, client):
    for each in (name("a"), name("b"), name("c", "zone-b")):
        cloud.create(each)
    cloud.set_page_size(1)
    cloud.set_unreachable(["zone-b"])
    pages = client.list_nodes(parent=EVERYWHERE).pages
    first = next(pages)
    cloud.heal()
    assert [(short_names(page.nodes), list(page.unreachable)) for page in (first, *pages)] == [
        (["a"], ["projects/p/locations/zone-b"]),
        (["b"], []),
    ]


def test_a_call_to_an_unreachable_zone_fails(cloud, client):
    cloud.set_unreachable(["zone-a"])
    with pytest.raises(exceptions.ServiceUnavailable):
        client.list_nodes(parent=ZONE)
    assert not client.list_nodes(parent="projects/p/locations/zone-b").unreachable


@pytest.mark.parametrize(
    "fields", [{"page_token": "x"}, {"page_token": "W10="}, {"page_size": -1}, {"parent": f"{ZONE}!"}]
)
def test_a_bad_request_is_refused(client, fields):
    with pytest.raises(exceptions.BadRequest):
        client.list_nodes(request={"parent": ZONE, **fields})


def test_a_token_is_good_only_for_its_parent(cloud, client):
    cloud.create(name("a"))
    cloud.create(name("b"))
    token = client.list_nodes(request={"parent": ZONE, "page_size": 1}).next_page_token
    with pytest.raises(exceptions.BadRequest, match="page token"):
        client.list_nodes(request={"parent": EVERYWHERE, "page_token": token})


@pytest.mark.filterwarnings("ignore:Unrecognized State enum")
def test_an_unknown_state_arrives_as_its_number(cloud, client):
    cloud.create(name("a"), state=99)
    assert tpu_v2.Node.pb(client.get_node(name=name("a"))).state == 99


def test_enums_are_names_unless_numbers_are_asked_for(cloud, http):
    cloud.create(name("a"))
    assert http("GET", f"/v2/{name('a')}?alt=json").json()["state"] == "READY"
    assert http("GET", f"/v2/{name('a')}?$alt=json;enum-encoding=int").json()["state"] == 2


def test_an_empty_listing_is_an_empty_object(http):
    assert http("GET", f"/v2/{ZONE}/nodes").text == "{}"


def test_a_method_that_is_not_emulated_fails(cloud, client):
    cloud.create(name("a"))
    with pytest.raises((exceptions.MethodNotImplemented, exceptions.MethodNotAllowed)):
        client.update_node({"node": {"name": name("a")}, "update_mask": "labels"})

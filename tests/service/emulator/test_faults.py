"""Failures, delays and corrupted responses, as Google's library sees them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from google.api_core import exceptions
from google.auth.exceptions import InvalidOperation
from google.protobuf import json_format

from tests.service.emulator.fleet import EVERYWHERE, ZONE, name, short_names


def wait_for_a_call(cloud):
    for _ in range(6000):
        if cloud.calls():
            return
        time.sleep(0.01)
    pytest.fail("no call arrived")


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, exceptions.BadRequest),
        (403, exceptions.Forbidden),
        (404, exceptions.NotFound),
        (409, exceptions.Conflict),
        (429, exceptions.TooManyRequests),
        (500, exceptions.InternalServerError),
        (503, exceptions.ServiceUnavailable),
        (504, exceptions.GatewayTimeout),
    ],
)
def test_a_status_is_the_same_error_on_both_transports(cloud, client, status, error):
    cloud.fail(status, message="out of {caf\u00e9}")
    with pytest.raises(error, match=r"out of \{caf\u00e9\}"):
        client.list_nodes(parent=ZONE)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("SERVICE_DISABLED", "has not been used in project p before"),
        ("ACCESS_TOKEN_SCOPE_INSUFFICIENT", "insufficient authentication scopes"),
        ("IAM_PERMISSION_DENIED", "'tpu.nodes.list' denied on 'projects/p/locations/zone-a'"),
        ("LOCATION_POLICY_VIOLATED", "Location zone-a is not found or access is unauthorized"),
    ],
)
def test_a_denial_carries_its_reason(cloud, client, transport, reason, words):
    cloud.fail(reason=reason)
    with pytest.raises(exceptions.Forbidden, match=words) as caught:
        client.list_nodes(parent=ZONE)
    (info,) = caught.value.details
    assert (info["reason"] if transport == "rest" else info.reason) == reason


def test_a_401_makes_the_rest_library_try_to_refresh_its_credentials(cloud, client, transport):
    cloud.fail(401)
    with pytest.raises(InvalidOperation if transport == "rest" else exceptions.Unauthenticated):
        client.list_nodes(parent=ZONE)


def test_the_longest_message_arrives_whole(cloud, client):
    cloud.fail(403, reason="R" * 1000, message="\u00e9" * 500)
    with pytest.raises(exceptions.Forbidden, match="\u00e9" * 500):
        client.list_nodes(parent=ZONE)


def test_a_failure_keeps_to_its_project_zone_and_count(cloud, client):
    cloud.create(name("a"))
    cloud.fail(project="p", zone="zone-a", count=2)
    assert short_names(client.list_nodes(parent=EVERYWHERE)) == ["a"]
    assert short_names(client.list_nodes(parent="projects/q/locations/zone-a")) == []
    with pytest.raises(exceptions.ServiceUnavailable):
        client.list_nodes(parent=ZONE)
    with pytest.raises(exceptions.ServiceUnavailable):
        client.get_node(name=name("a"))
    assert short_names(client.list_nodes(parent=ZONE)) == ["a"]
    assert cloud.calls() == {"ListNodes": 4, "GetNode": 1}


def test_the_newest_failure_comes_first(cloud, client):
    cloud.fail(503)
    cloud.fail(429, count=1)
    for error in (exceptions.TooManyRequests, exceptions.ServiceUnavailable):
        with pytest.raises(error):
            client.list_nodes(parent=ZONE)


def test_one_page_can_fail(cloud, client):
    cloud.create(name("a"))
    cloud.create(name("b"))
    cloud.set_page_size(1)
    cloud.fail(page=2)
    pages = client.list_nodes(parent=ZONE).pages
    assert short_names(next(pages).nodes) == ["a"]
    with pytest.raises(exceptions.ServiceUnavailable):
        next(pages)


@pytest.mark.parametrize("nodes", ["", "ab"])
@pytest.mark.parametrize("kind", ["truncated", "html", "malformed"])
def test_a_garbled_answer_never_parses(cloud, client, transport, kind, nodes):
    for node in nodes:
        cloud.create(name(node))
    cloud.garble(kind)
    on_rest = requests.exceptions.ChunkedEncodingError if kind == "truncated" else json_format.ParseError
    error = on_rest if transport == "rest" else exceptions.InternalServerError
    with pytest.raises(error):
        client.list_nodes(parent=ZONE)
    for node in nodes:
        with pytest.raises(error):
            client.get_node(name=name(node))
    cloud.heal()
    assert short_names(client.list_nodes(parent=ZONE)) == list(nodes)


def test_a_delay_outlasts_a_deadline(cloud, client):
    cloud.delay(3600)
    with pytest.raises((requests.Timeout, exceptions.DeadlineExceeded)):
        client.list_nodes(parent=ZONE, timeout=0.2)


def test_a_delay_ends_by_itself(cloud, client):
    cloud.delay(0.01)
    assert short_names(client.list_nodes(parent=ZONE)) == []


def test_healing_answers_a_delayed_call_from_the_present(cloud, client):
    cloud.delay(3600)
    cloud.fail()
    with ThreadPoolExecutor(1) as thread:
        listing = thread.submit(client.list_nodes, parent=ZONE, timeout=60)
        wait_for_a_call(cloud)
        cloud.create(name("a"))
        assert not listing.done()
        cloud.heal()
        assert short_names(listing.result()) == ["a"]


def test_stopping_leaves_no_call_waiting(emulator, client):
    emulator.cloud.delay(3600)
    with ThreadPoolExecutor(1) as thread:
        listing = thread.submit(client.list_nodes, parent=ZONE, timeout=60)
        wait_for_a_call(emulator.cloud)
        emulator.stop()
        assert not isinstance(listing.exception(), requests.Timeout | exceptions.DeadlineExceeded)

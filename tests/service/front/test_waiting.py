"""`?wait=`, in both its forms."""

import socket
import threading

import pytest

from tests.running import COMMAND, Service, eventually, metric
from tests.service.rig import PROJECT, cloud_source, node_name
from tpu_discovery_service.fleet.snapshot import Timing

TRAIN = node_name("train")
MASTER = "/tpus/train/master"


def etag_of(server, path):
    return server.get(path).headers["ETag"]


def test_a_waiter_sits_through_every_passing_error(cloud, rig, park):
    (reply,) = park(rig, f"{MASTER}?wait=300")
    steps = [
        lambda: cloud.fail(403),
        cloud.heal,
        lambda: cloud.create(TRAIN, state="CREATING", addresses=["192.0.2.7"]),
        lambda: cloud.update(TRAIN, state="READY", health="TIMEOUT"),
    ]
    for step in steps:
        step()
        assert rig.refresh().get(MASTER).status != 200
        assert metric(rig.url, "tpu_discovery_waiters") == 1
    cloud.update(TRAIN, health="HEALTHY")
    rig.refresh()
    assert reply().text == "grpc://192.0.2.7:8470\n"


def test_a_waiter_fails_as_soon_as_the_tpu_is_gone(cloud, rig, park):
    cloud.create(TRAIN, state="CREATING")
    (reply,) = park(rig.refresh(), f"{MASTER}?port=1&wait=300&allow=unhealthy")
    cloud.preempt(TRAIN)
    assert rig.refresh().get(f"{MASTER}?wait=300").code == reply().code == "gone"


def test_at_the_end_of_the_time_the_answer_is_as_it_stands(cloud, rig):
    cloud.create(TRAIN, state="CREATING")
    rig.refresh()
    assert rig.get(f"{MASTER}?wait=0.05").code == rig.get(f"{MASTER}?wait=0").code == "not_ready"
    for path in (MASTER, "/tpus/train", "/tpus"):
        assert rig.get(f"{path}?wait=0.05", headers={"If-None-Match": etag_of(rig, path)}).status == 304
    assert rig.get(f"{MASTER}?wait=300", headers={"If-None-Match": '"older"'}).code == "not_ready"


def test_a_watcher_hears_of_each_change_in_turn(cloud, rig, park):
    cloud.create(TRAIN)
    etag = etag_of(rig.refresh(), MASTER)
    for act, status in [(cloud.preempt, 410), (cloud.delete, 404), (cloud.create, 200)]:
        (reply,) = park(rig, f"{MASTER}?wait=300", etag)
        act(TRAIN)
        rig.refresh()
        heard = reply()
        assert heard.status == status
        etag = heard.headers["ETag"]


def test_a_watcher_sleeps_through_staleness_and_wakes_at_expiry(cloud, rig, park):
    cloud.create(TRAIN)
    (reply,) = park(rig.refresh(), f"{MASTER}?wait=300", etag_of(rig, MASTER))
    cloud.fail(503)
    assert rig.refresh().get(MASTER).stale
    assert metric(rig.url, "tpu_discovery_waiters") == 1
    rig.now += 300  # and no refresh follows
    assert reply().code == "unavailable"


def test_a_watcher_sleeps_through_a_change_that_its_answer_does_not_show(cloud, rig, park):
    cloud.create(TRAIN)
    (reply,) = park(rig.refresh(), f"{MASTER}?wait=300", etag_of(rig, MASTER))
    cloud.update(TRAIN, labels={"new": "label"})
    assert rig.refresh().get(MASTER).status == 200
    cloud.preempt(TRAIN)
    rig.refresh()
    assert reply().code == "gone"


def test_waiters_hold_no_thread_share_a_rendering_and_wake_for_their_own_tpu_alone(cloud, rig, park):
    cloud.create(TRAIN)
    cloud.create(node_name("other"))
    etags = [etag_of(rig.refresh(), path) for path in (MASTER, "/tpus/other/master")]
    threads = threading.active_count()
    ours = park(rig, f"{MASTER}?wait=300", etags[0], 100) + park(rig, f"{MASTER}?wait=299", etags[0], 100)
    park(rig, "/tpus/other/master?wait=300", etags[1], 100)
    assert threading.active_count() < threads + 10
    renders = metric(rig.url, "tpu_discovery_cache_misses_total")
    cloud.preempt(TRAIN)
    rig.refresh()
    assert {reply().code for reply in ours} == {"gone"}
    assert metric(rig.url, "tpu_discovery_cache_misses_total") == renders + 2  # the 410, and this scrape
    assert metric(rig.url, "tpu_discovery_waiters") == 100


def test_waiters_for_unknown_names_sleep_through_other_creations(cloud, rig, park):
    rig.refresh()
    for index in range(20):
        park(rig, f"/tpus/train-{index}/master?wait=300")
    (reply,) = park(rig, f"{MASTER}?wait=300")
    renders = metric(rig.url, "tpu_discovery_cache_misses_total")
    cloud.create(TRAIN)
    rig.refresh()
    assert reply().status == 200
    assert metric(rig.url, "tpu_discovery_cache_misses_total") == renders + 2  # the 200, and this scrape


def test_a_waiter_is_freed_when_its_client_leaves(rig):
    with socket.create_connection(rig.address) as connection:
        connection.sendall(b"GET /tpus/train/master?wait=300 HTTP/1.1\r\n\r\n")
        eventually(lambda: metric(rig.url, "tpu_discovery_waiters") == 1)
    assert eventually(lambda: metric(rig.url, "tpu_discovery_waiters") == 0)


def test_a_waiter_for_an_unknown_name_asks_for_an_early_refresh(emulator, cloud, start):
    rig = start(
        cloud_source(emulator.grpc_url),
        polling=True,
        timing=Timing(refresh=3600, deadline=20, max_stale=7200),
    )
    cloud.create(TRAIN)
    assert rig.get(f"{MASTER}?wait=20").status == 200


def test_past_the_limit_only_those_who_would_wait_are_refused(emulator, cloud, start, park):
    cloud.create(TRAIN)
    rig = start(cloud_source(emulator.grpc_url), max_waiters=3).refresh()
    park(rig, "/tpus/absent?wait=300", count=3)
    reply = rig.get("/tpus/absent?wait=300")
    assert (reply.status, reply.code, reply.headers["Retry-After"]) == (429, "too_many_requests", "5")
    assert reply.json["cause"] == "too_many_waiters"
    assert rig.get(f"{MASTER}?wait=300").status == 200


@pytest.mark.parametrize("query", ["wait=301", "wait=-1", "wait=", "wait=nan", "wait=1e999", "wait=1&wait=2"])
def test_a_bad_wait_is_refused(rig, query):
    reply = rig.get(f"{MASTER}?{query}")
    assert reply.code == "invalid_request"
    assert "wait" in reply.json["detail"]


def test_a_route_that_cannot_wait_says_so(rig):
    assert "no parameter 'wait'" in rig.get("/scopes?wait=1").json["detail"]


def test_sigterm_gives_each_waiter_a_proper_answer(emulator, cloud, park):
    cloud.create(TRAIN)
    with Service("--project", PROJECT, "--api-endpoint", emulator.grpc_url) as service:
        service.await_ready()
        watchers = park(service, f"{MASTER}?wait=300", etag_of(service, MASTER), 50)
        waiters = park(service, "/tpus/absent?wait=300", count=50)
        assert service.stop() == 0
        replies = [reply() for reply in watchers + waiters]
    assert [reply.status for reply in replies] == [304] * 50 + [404] * 50
    assert {reply.headers["Connection"] for reply in replies} == {"close"}


def test_waiters_are_kept_within_the_file_limit(park):
    limited = ["sh", "-c", 'ulimit -Sn 100 && ulimit -Hn 600 && exec "$@"', "sh", COMMAND, "serve"]
    with Service("--demo", command=limited) as service:
        assert service.events("waiters_limited")[0]["max_waiters"] == 344
        park(service, "/tpus/demo-creating/master?wait=300", count=344)
        assert service.get("/tpus/demo-creating/master?wait=300").status == 429
        assert service.get("/healthz").status == 200

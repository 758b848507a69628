"""--path-prefix and --idle-timeout. tests/interop/test_proxy.py puts nginx in front."""

import html
import http.client
import re
from contextlib import closing

import pytest

from tests.running import Service, eventually, metric
from tests.service.rig import PROJECT, ZONE, cloud_source, node_name
from tpu_discovery import Client, Unavailable

MASTER = "grpc://192.0.2.7:8470"
PROBES = ("/healthz", "/readyz", "/health", "/ready", "/metrics")


@pytest.fixture
def under(start, emulator):
    emulator.cloud.create(node_name("train"), addresses=["192.0.2.7"])
    return lambda prefix, **options: start(
        cloud_source(emulator.grpc_url), path_prefix=prefix, **options
    ).refresh()


@pytest.mark.parametrize("prefix", ["/p", "/a/b.c", "/tpus", "/health", "/history", "/metrics"])
def test_routes_move_under_the_prefix_and_probes_stay_too(under, prefix):
    rig = under(prefix, polling=True)
    for origin in ("", rig.url):  # the second makes the absolute form
        assert rig.get(f"{origin}{prefix}/tpus/train/master?port=1").text == "grpc://192.0.2.7:1\n"
        assert rig.get(f"{origin}/tpus/train/master").status == 404
        assert ">train</a>" in rig.get(f"{origin}{prefix}/").text
        for probe in PROBES:
            for path in (probe, f"{probe}?from=probe", prefix + probe):
                reply = rig.get(origin + path)
                assert (reply.status, reply.headers.get_content_type()) == (200, "text/plain")
    assert f'href="{prefix}/events?' in rig.get(f"{prefix}/history").text


def test_the_prefix_alone_is_the_fleet_page(under):
    rig = under("/p")
    assert ">train</a>" in rig.get("/p").text
    assert "No TPU matches" in rig.get("/p?q=other").text


def test_a_path_outside_the_prefix_is_told_where_to_go(under):
    rig = under("/p")
    rig.get("/p/tpus")  # now in the cache
    outside = "/", "/tpus", "/tpus/", "/ptpus", "/pfoo/tpus", "/P/tpus", "//p/tpus", "/fleet/", "/?/p/tpus"
    for path in (*outside, "/tpus?wait=300", rig.url, "/healthz/"):
        reply = rig.get(path)
        assert reply.status == 404, path
        assert reply.json["detail"].startswith("There is no route outside /p/"), path


def test_errors_name_routes_with_the_prefix(under):
    rig = under("/p")
    assert "no route '/p/p/tpus'. Try /p/tpus/NAME/master; /p/openapi.json" in rig.get("/p/p/tpus").text
    assert "as in /p/tpus/NAME/master" in rig.get("/p/tpus//master").text


def test_a_client_that_lacks_the_prefix_is_not_told_that_its_tpu_is_missing(under):
    rig = under("/p")
    assert Client(f"{rig.url}/p/").master("train") == MASTER
    client = Client(rig.url, fallback=False)
    for ask in (lambda: client.master("train"), client.report):
        with pytest.raises(Unavailable, match="must be the service's prefix"):
            ask()


def test_waiters_and_metrics_see_plain_paths(under, cloud, park):
    rig = under("/p")
    etag = rig.get("/p/tpus/train/master").headers["ETag"]
    exposition = rig.get("/metrics").text
    assert 'route="/tpus/{name}/master"' in exposition
    assert 'route="/p' not in exposition
    (read,) = park(rig, "/p/tpus/train/master?wait=30", etag)
    cloud.preempt(node_name("train"))
    rig.refresh()
    assert read().code == "gone"


def test_the_documents_give_the_prefix(under):
    rig = under("/p")
    assert rig.get("/p/openapi.json").json["servers"] == [{"url": "/p"}]
    document = rig.get("/p/discovery/tpu/v1").json
    assert document["rootUrl"] + document["servicePath"] == f"{rig.url}/p/"
    assert "Every path is under <code>/p</code>" in rig.get("/p/reference").text


@pytest.mark.parametrize(
    ("path", "location"),
    [
        ("/fleet", "/"),
        ("/history/?since=1h", "/history?since=1h"),
        ("/fleet/train/?page=2", "/fleet/train?page=2"),
        ("/fleet/a/b", "/?q=a%2Fb"),
        (f"/fleet/{node_name('train')}", f"/fleet/train?project={PROJECT}&zone={ZONE}"),
    ],
)
def test_redirects_stay_under_the_prefix(under, path, location):
    assert under("/p").get(f"/p{path}").headers["Location"] == f"/p{location}"


def test_every_link_of_the_demo_stays_under_the_prefix():
    mistakes = (
        "/?stats=ready",
        "/fleet/absent",
        "/fleet/demo-v4-32?zon=x",
        "/history?until=2001-01-01T00:00:00Z",
    )
    with Service("--demo", "--path-prefix", "/under/", "--refresh", 0.2) as service:
        assert service.events("listening")[0]["message"] == f"Serving on {service.url}/under"
        service.await_ready()
        todo, seen = ["/under/", *(f"/under{path}" for path in mistakes)], set()
        while todo:
            reply = service.get(todo.pop())
            assert "There is no route" not in reply.text
            for link in re.findall(r'(?:href|src|action)="([^"#]+)', reply.text):
                assert re.match("/under/(?!under)", link)
                if (kind := re.sub("=[^&]*", "", link)) not in seen:
                    seen.add(kind)
                    todo.append(html.unescape(link))
    pages = {kind.partition("?")[0].split("/")[2] for kind in seen}
    assert pages >= {
        "fleet",
        "history",
        "queue",
        "pools",
        "reference",
        "static",
        "tpus",
        "events",
        "node-pools",
    }


def test_a_stranger_learns_nothing_from_a_path_outside_the_prefix(tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    with Service("--demo", "--path-prefix", "/hidden", "--token-file", tmp_path / "tokens") as service:
        for path in ("/", "/tpus", "/hiddenx", "/discovery/tpu/v1", "/metrics", "/hidden/tpus", "/hidden"):
            reply = service.get(path)
            assert reply.status == 401
            assert "hidden" not in f"{reply.headers}{reply.text}"
        assert "/hidden/" in service.get("/", headers={"Authorization": "Bearer secret"}).json["detail"]
        assert "<h1>Sign in" in service.get("/hidden/queue").text
        for path in ("/health", "/hidden/health", "/hidden/discovery/tpu/v1"):
            assert service.get(path).status == 200


def test_the_idle_timeout_closes_an_idle_connection_and_ends_no_wait():
    with Service("--demo", "--idle-timeout", 0.5) as service:
        service.await_ready()
        waiter, idle = (http.client.HTTPConnection(service.url[7:], timeout=30) for _ in range(2))
        with closing(waiter), closing(idle):
            waiter.request("GET", "/tpus/demo-v4-32/master")
            (first := waiter.getresponse()).read()
            waiter.request(
                "GET", "/tpus/demo-v4-32/master?wait=2.2", headers={"If-None-Match": first.headers["ETag"]}
            )
            eventually(lambda: metric(service.url, "tpu_discovery_waiters"))
            idle.request("GET", "/health")
            assert idle.getresponse().read() == b"ok\n"
            assert idle.sock.recv(1) == b""  # the default would outlast this socket's time-out
            assert waiter.getresponse().status == 304

"""Every host of a job asks its own question at once. The speed of that is in benchmarks/job_start.py."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.running import eventually, metric
from tests.service.rig import PROJECT, cloud_source, node_name
from tests.service.sources.test_queued_resources import JOB, sources
from tpu_discovery_service.fleet.scope import Reading
from tpu_discovery_service.fleet.snapshot import Timing
from tpu_discovery_service.queries import lookup
from tpu_discovery_service.sources import SourceError

ENV = "/tpus/job/env?framework=jax"


@pytest.fixture
def rig(start, emulator, cloud):
    cloud.queue(JOB, node_count=3, accelerator_type="v4-32")
    return start(*sources(emulator.grpc_url)).refresh()


@pytest.fixture
def hosts(cloud, rig):
    cloud.advance(JOB, "ACTIVE")
    return rig.refresh().get("/tpus/job/hosts").text.split()


def renders(rig):
    """Leaves out the scrapes."""
    scrapes = metric(rig.url, 'tpu_discovery_requests_total{route="/metrics",status="200"}') + 2
    return metric(rig.url, "tpu_discovery_cache_misses_total") - scrapes


def test_flask_renders_once_for_all_hosts(rig, hosts):
    before = renders(rig)
    for rank, host in enumerate(hosts):
        assert rig.get(f"/whoami?ip={host}").json["rank"] == rank
        by_rank = rig.get(f"/tpus/job/env?rank={rank}&framework=jax").json
        assert by_rank == rig.get(f"{ENV}&ip={host}").json
        assert (by_rank["TPU_DISCOVERY_PROCESS_ID"], by_rank["TPU_WORKER_ID"]) == (str(rank), str(rank % 4))
        assert by_rank["TPU_WORKER_HOSTNAMES"] == ",".join(hosts[rank - rank % 4 :][:4])
    assert (len(hosts), renders(rig) - before) == (12, 2)


@pytest.mark.parametrize("query", ["framework=jax", "framework=tensorflow", "framework=torch&format=shell"])
def test_a_hosts_answer_has_the_headers_of_any_other(rig, hosts, query):
    path = f"/tpus/job/env?{query}&rank=5"
    rig.get(path)
    rig.now += 7
    assert rig.get(path).headers["Age"] == "7"
    reply = rig.refresh().get(path)
    etag = f'"{hashlib.sha256(reply.body).hexdigest()[:20]}"'
    assert (reply.headers["ETag"], reply.headers["Age"], reply.stale) == (etag, "0", False)
    assert rig.get(path, headers={"If-None-Match": etag}).status == 304
    assert rig.get(path.replace("=5", "=6"), headers={"If-None-Match": etag}).status == 200
    head = rig.get(path, method="HEAD")
    assert (head.body, head.headers["Content-Length"]) == (b"", str(len(reply.body)))


def test_parked_hosts_hear_their_own_answers_and_then_of_the_preemption(cloud, rig, park):
    paths = [f"{ENV}&rank={rank}&wait=300" for rank in range(12)]
    waiting = [park(rig, path)[0] for path in paths]
    before = renders(rig)
    cloud.advance(JOB, "ACTIVE")
    rig.refresh()
    replies = [reply() for reply in waiting]
    assert [int(reply.json["TPU_DISCOVERY_PROCESS_ID"]) for reply in replies] == list(range(12))
    watching = [park(rig, path, reply.headers["ETag"])[0] for path, reply in zip(paths, replies, strict=True)]
    cloud.preempt(node_name("job-1"))
    rig.refresh()
    assert {reply().code for reply in watching} == {"gone"}
    assert renders(rig) - before <= 3  # nodes and queued resources are listed in turn


def test_whoami_waits_for_its_address_and_watches_it(cloud, rig, park):
    (first,) = park(rig, "/whoami?ip=192.0.2.201&wait=300")
    (other,) = park(rig, "/whoami?ip=192.0.2.209&wait=300")
    cloud.create(node_name("train"), addresses=["192.0.2.200", "192.0.2.201"])
    rig.refresh()
    found = first()
    assert (found.json["name"], found.json["rank"]) == ("train", 1)
    (watcher,) = park(rig, "/whoami?ip=192.0.2.201&wait=300", found.headers["ETag"])
    cloud.create(node_name("late"), addresses=["192.0.2.209"])
    rig.refresh()
    assert other().json["name"] == "late"
    assert metric(rig.url, "tpu_discovery_waiters") == 1
    cloud.preempt(node_name("train"))
    rig.refresh()
    assert watcher().code == "not_found"
    assert rig.get("/whoami?ip=192.0.2.201&wait=0.05").code == "not_found"


def test_waiters_on_one_tpu_are_checked_once_for_a_change_whatever_their_urls(cloud, rig, park, monkeypatch):
    checks, real = [], lookup.resolve
    monkeypatch.setattr(lookup, "resolve", lambda *args, **kwargs: checks.append(1) or real(*args, **kwargs))
    for index in range(1, 11):
        park(rig, f"/tpus/job/master?port={index}&wait=300")
        park(rig, f"{ENV}&rank={index}&coordinator_port={index}&wait=300")
    checks.clear()
    for _ in range(3):
        rig.now += 1
        assert rig.refresh().get("/tpus/job/master?port=1").code == "not_ready"
    assert not checks
    (last,) = park(rig, "/tpus/other?wait=300")
    cloud.create(node_name("other"))
    rig.refresh()
    assert (last().status, len(checks)) == (200, 1)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (f"{ENV}&rank=x", "rank='x' is not valid"),
        (f"{ENV}&rank=x&wait=300", "rank='x' is not valid"),
        (f"{ENV}&rank=1&rank=1", "rank is given 2 times"),
        (f"{ENV}&rank=1&r%61nk=1", "rank is given 2 times"),
        (f"{ENV}&ip=host", "ip='host' is not valid"),
        ("/tpus/job/env?rank=1&wait=300", "Give framework"),
        ("/whoami?rank=1", "no parameter 'rank'"),
        ("/tpus/job/master?rank=1&wait=300", "no parameter 'rank'"),
        ("/tpus/absent/hosts?ip=192.0.2.1", "no parameter 'ip'"),
    ],
)
def test_a_bad_parameter_is_refused_whatever_the_tpus_state(rig, path, words):
    for _ in ("rendered", "kept"):
        reply = rig.get(path)
        assert reply.code == "invalid_request"
        assert words in reply.json["detail"]


class Blocked:
    """A route whose renderings wait until the test ends them, and are recorded in order."""

    def __init__(self, rig):
        self.seen, self.proceed = [], threading.Event()
        rig.replica.app.add_url_rule("/slow/<name>/<item>", "slow", self.view)

    def view(self, name, item):
        self.seen.append(name)
        return str(self.proceed.wait(60))


def send(rig, stack, paths):
    before = renders(rig)
    connections = [stack.enter_context(socket.create_connection(rig.address, timeout=30)) for _ in paths]
    for connection, path in zip(connections, paths, strict=True):
        connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
    eventually(lambda: renders(rig) == before + len(paths))
    return connections


def test_one_names_crowd_neither_goes_before_another_name_nor_shuts_it_out(emulator, start):
    rig = start(cloud_source(emulator.grpc_url), max_renders=40)
    blocked = Blocked(rig)
    with ExitStack() as stack:
        stack.callback(blocked.proceed.set)
        crowd = send(rig, stack, [f"/slow/crowd/{index}" for index in range(50)])
        (bystander,) = send(rig, stack, ["/slow/bystander/0"])
        blocked.proceed.set()
        assert bystander.recv(12) == b"HTTP/1.1 200"
        assert {each.recv(12) for each in crowd} == {b"HTTP/1.1 200", b"HTTP/1.1 429"}
    assert blocked.seen.index("bystander") <= 4


def test_nothing_is_rendered_for_clients_that_have_left(emulator, start):
    rig = start(cloud_source(emulator.grpc_url))
    blocked = Blocked(rig)
    with ExitStack() as stack:
        stack.callback(blocked.proceed.set)
        send(rig, stack, ["/slow/first/0", "/slow/first/1"])
        with ExitStack() as leaving:
            send(rig, leaving, [f"/slow/left/{index}" for index in range(10)] + ["/slow/left/wait=1"])
        (last,) = send(rig, stack, ["/slow/left/stayed"])
        threading.Event().wait(0.3)  # until then, a client that hung up may have only stopped sending
        blocked.proceed.set()
        assert last.recv(12) == b"HTTP/1.1 200"
    assert blocked.seen == ["first", "first", "left"]


def test_a_slow_scrape_does_not_hold_up_the_probes(emulator, start):
    rig = start(cloud_source(emulator.grpc_url), polling=True)
    entered, proceed = threading.Event(), threading.Event()
    rig.replica.app.view_functions["operations.metrics"] = lambda: entered.set() or str(proceed.wait(60))
    with ThreadPoolExecutor(1) as pool:
        scrape = pool.submit(rig.get, "/metrics")
        assert entered.wait(30)
        statuses = [rig.get(path).status for path in ("/healthz", "/readyz")]
        proceed.set()
    assert (statuses, scrape.result().text) == ([200, 200], "True")


def test_many_scopes_take_few_threads_and_those_that_hang_hold_up_no_other(emulator, cloud, start):
    class Hanging:
        """Fails at its deadline, and from then on never returns."""

        def __init__(self, zone):
            self.scope, self.tried = cloud_source(emulator.grpc_url, zone).scope, False

        def read(self, timeout):
            proceed.wait(60 if self.tried else timeout)
            self.tried = True
            raise SourceError("No answer.")

    proceed, threads = threading.Event(), threading.active_count()
    many = [Hanging(f"far-away{index}-a") for index in range(200)]
    working = cloud_source(emulator.grpc_url, project=f"{PROJECT}-2")
    rig = start(*many, working, polling=True, timing=Timing(refresh=0.1, deadline=0.5, max_stale=300))
    try:
        eventually(lambda: cloud.calls()["ListNodes"] > 5)
        cloud.create(node_name("train", project=f"{PROJECT}-2"))
        assert rig.get("/tpus/train?wait=20").json["status"] == "ready"
        assert threading.active_count() < threads + 90
    finally:
        proceed.set()


def test_a_refresh_that_was_kept_waiting_gets_a_short_deadline_once(emulator, start):
    class Recording:
        scope = cloud_source(emulator.grpc_url).scope

        def read(self, timeout):
            timeouts.append(timeout)
            if len(timeouts) > 1:
                raise SourceError("No answer.")
            return Reading(())

    timeouts = []
    (poller,) = start(Recording()).replica.refresher.pollers.values()
    for _ in range(3):
        poller.refresh(late=True)
    assert timeouts == [20, 2, 20]

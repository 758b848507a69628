"""The first six promises of docs/reliability.md. Each test is named for the promise that it keeps."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.running import eventually, metric
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery_service.fleet.scope import Kind, Reading, Scope
from tpu_discovery_service.fleet.snapshot import Timing
from tpu_discovery_service.fleet.tpu import Status, Tpu, Worker
from tpu_discovery_service.refresh.poller import Schedule
from tpu_discovery_service.sources.google.cloud_tpu import QueuedResourceSource
from tpu_discovery_service.sources.google.endpoint import Endpoint
from tpu_discovery_service.sources.inventory import InventorySource

TRAIN = node_name("train")
ADDRESS_ROUTES = ["/tpus/train/master", "/tpus/train/endpoints", "/tpus/train/cluster-spec"]
SHUFFLED = ["192.0.2.18", "192.0.2.20", "192.0.2.9", "192.0.2.19"]
HOURLY = Timing(refresh=3600, deadline=20, max_stale=7200)


def inventory(tmp_path, *nodes, name="tpus.json"):
    (tmp_path / name).write_text(json.dumps(nodes))
    return InventorySource(tmp_path / name)


def entry(name, address):
    return {"name": name, "state": "READY", "networkEndpoints": [{"ipAddress": address}]}


@pytest.mark.parametrize("state", ["PREEMPTED", "TERMINATED", "DELETING", "HIDING", "HIDDEN", "STOPPED"])
def test_no_dead_addresses_on_any_route_once_a_tpu_is_gone_or_stopped(cloud, rig, state):
    cloud.create(TRAIN, addresses=["192.0.2.7"])
    routes = [*ADDRESS_ROUTES, "/tpus/train", "/tpus/train/master?allow=not_ready,unhealthy"]
    rig.refresh()
    assert all("192.0.2.7" in rig.get(route).text for route in routes)
    cloud.update(TRAIN, state=state)
    rig.refresh()
    assert not any("192.0.2." in rig.get(route).text or "198.51." in rig.get(route).text for route in routes)
    assert rig.get("/tpus/train/master").code == ("not_ready" if state == "STOPPED" else "gone")


def test_no_dead_addresses_come_back_in_an_outage(cloud, rig):
    cloud.create(TRAIN)
    etag = rig.refresh().get("/tpus/train/master").headers["ETag"]
    cloud.delete(TRAIN)
    rig.refresh()
    cloud.fail(503)
    rig.refresh()
    assert rig.get("/tpus/train/master", headers={"If-None-Match": etag}).code == "unavailable"


def test_no_dead_addresses_when_a_tpu_is_recreated_on_the_same_address(cloud, rig):
    cloud.create(TRAIN, addresses=["192.0.2.7"])
    generation = rig.refresh().get("/tpus/train/endpoints").json["generation"]
    pinned = f"/tpus/train/master?generation={generation}"
    assert rig.get(pinned).status == 200
    cloud.delete(TRAIN)
    cloud.create(TRAIN, addresses=["192.0.2.7"])
    reply = rig.refresh().get(pinned)
    assert (reply.status, reply.code, reply.json["state"]) == (409, "replaced", "READY")


def test_no_dead_addresses_from_a_file_that_the_api_outranks(emulator, cloud, start, tmp_path):
    cloud.create(TRAIN, addresses=["192.0.2.7"])
    rig = start(inventory(tmp_path, entry(TRAIN, "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    assert rig.get("/tpus/train/master").text == "grpc://192.0.2.7:8470\n"
    assert [tpu["source"] for tpu in rig.get("/tpus").json["tpus"]] == ["cloud-tpu"]
    assert "has no match for this request" in rig.get("/tpus/train/master?source=inventory").json["detail"]
    cloud.delete(TRAIN)
    reply = rig.refresh().get("/tpus/train/master")
    assert reply.code == "not_found"
    assert "tpus.json" in reply.json["detail"]
    cloud.fail(503)
    rig.now += 1000
    assert rig.refresh().get("/tpus/train/master").code == "unavailable"


@pytest.mark.parametrize("name", ["train", node_name("train", project="123456")])
def test_no_dead_addresses_from_a_file_that_may_record_a_gone_tpu(emulator, cloud, start, tmp_path, name):
    cloud.create(TRAIN, state="PREEMPTED")
    rig = start(inventory(tmp_path, entry(name, "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    assert rig.get("/tpus/train/master").code == "ambiguous"


@pytest.mark.parametrize("name", ["train", node_name("train", project="123456")])
@pytest.mark.parametrize("end", ["deleted", "recreated and deleted", "stopped"])
def test_no_dead_addresses_from_a_bare_name_that_the_api_has_listed(
    emulator, cloud, start, tmp_path, name, end
):
    cloud.create(TRAIN, addresses=["192.0.2.99"])
    rig = start(inventory(tmp_path, entry(name, "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    assert rig.get("/tpus/train").json["source"] == "cloud-tpu"
    if end == "recreated and deleted":
        cloud.create(TRAIN, addresses=["192.0.2.98"])
        assert rig.refresh().get("/tpus/train/hosts").text == "192.0.2.98\n"
    cloud.update(TRAIN, state="STOPPED") if end == "stopped" else cloud.delete(TRAIN)
    rig.refresh().refresh()
    for path in ("/tpus/train/hosts", "/tpus/train/hosts?source=inventory", "/whoami?ip=192.0.2.99"):
        assert rig.get(path).status in (404, 409)
    assert rig.get("/targets/prometheus").json == []
    cloud.fail(503)
    rig.now += 1000
    assert rig.refresh().get("/tpus/train/hosts").code == "unavailable"


def test_no_dead_addresses_from_a_bare_name_that_was_first_listed_as_gone(emulator, cloud, start, tmp_path):
    cloud.create(TRAIN, state="PREEMPTED")
    rig = start(inventory(tmp_path, entry("train", "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    cloud.delete(TRAIN)
    assert rig.refresh().get("/tpus/train/master").code == "not_found"


@pytest.mark.parametrize("while_down", [False, True])
def test_no_dead_addresses_from_a_bare_name_after_restarts(emulator, cloud, start, tmp_path, while_down):
    def boot():  # the API is listed before the file is read
        file = inventory(tmp_path, entry("train", "192.0.2.99"))
        return start(cloud_source(emulator.grpc_url), file, state_dir=tmp_path / "state").refresh()

    cloud.create(TRAIN, addresses=["192.0.2.99"])
    first = boot()
    cloud.delete(TRAIN)
    if not while_down:
        first.refresh()
    assert [boot().refresh().get("/tpus/train/master").code for _ in range(2)] == ["not_found"] * 2
    cloud.fail(503)
    assert boot().get("/tpus/train/master").code == "unavailable"


def test_no_dead_addresses_from_a_bare_name_while_the_first_listing_loads(emulator, cloud, start, tmp_path):
    def boot(**options):
        file = inventory(tmp_path, entry("train", "192.0.2.99"))
        return start(cloud_source(emulator.grpc_url), file, state_dir=tmp_path / "state", **options)

    cloud.create(TRAIN, addresses=["192.0.2.99"])
    boot().refresh()
    cloud.delete(TRAIN)
    cloud.delay(100)
    rig, calls = boot(), cloud.calls()["ListNodes"]
    rig.replica.refresher.start(0)
    eventually(lambda: cloud.calls()["ListNodes"] > calls and rig.get("/readyz").status == 200)
    assert rig.get("/tpus/train/master", headers={"Prefer": "wait=0"}).code == "unavailable"


def test_no_dead_addresses_from_a_bare_name_whose_dead_request_is_cleared(emulator, cloud, start, tmp_path):
    cloud.queue(request := TRAIN.replace("nodes", "queuedResources"), state="SUSPENDED")
    requests = QueuedResourceSource(Endpoint.parse(emulator.grpc_url), PROJECT, None)
    file = inventory(tmp_path, entry("train", "192.0.2.99"))
    rig = start(file, cloud_source(emulator.grpc_url), requests).refresh()
    assert rig.get("/tpus/train/master?wait=300").code == "ambiguous"
    cloud.delete(request)
    assert rig.refresh().get("/tpus/train/master").code == "not_found"


def test_a_bare_name_with_other_addresses_outlives_its_namesake(emulator, cloud, start, tmp_path):
    cloud.create(TRAIN, addresses=["192.0.2.98"])
    rig = start(inventory(tmp_path, entry("train", "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    for end in (cloud.preempt, cloud.delete):
        assert rig.get("/tpus/train/hosts").code == "ambiguous"
        end(TRAIN)
        rig.refresh()
    assert rig.get("/tpus/train/hosts").text == "192.0.2.99\n"


def test_no_dead_addresses_from_a_record_of_any_name(emulator, cloud, start, tmp_path):
    class Spreadsheet:
        scope = Scope(name="spreadsheet", source="spreadsheet", kind=Kind.RECORD)

        def read(self, timeout):
            tpus = inventory(tmp_path, entry("train", "192.0.2.99")).read(timeout).tpus
            return Reading(tuple(replace(tpu, source="spreadsheet") for tpu in tpus))

    cloud.create(TRAIN, state="PREEMPTED")
    rig = start(Spreadsheet(), cloud_source(emulator.grpc_url)).refresh()
    assert rig.get("/tpus/train/master").code == "ambiguous"
    assert rig.get("/targets/prometheus").json == []


def test_no_dead_addresses_from_a_source_whose_generation_leaves_them_out(start):
    class Careless:
        scope = Scope(name="careless", source="careless", kind=Kind.RECORD)
        address = "192.0.2.7"

        def read(self, timeout):
            fields = {"status": Status.READY, "state": "READY", "generation": "1", "complete": True}
            return Reading(
                (Tpu(name="train", source="careless", workers=(Worker(self.address, 1),), **fields),)
            )

    source = Careless()
    rig = start(source).refresh()
    assert rig.get("/tpus/train/hosts").text == "192.0.2.7\n"
    source.address = "192.0.2.8"
    assert rig.refresh().get("/tpus/train/hosts").text == "192.0.2.8\n"


def test_outages_are_survived_visibly_by_a_file_where_the_api_never_worked(emulator, cloud, start, tmp_path):
    cloud.fail(503)
    rig = start(inventory(tmp_path, entry(TRAIN, "192.0.2.99")), cloud_source(emulator.grpc_url)).refresh()
    reply = rig.get("/tpus/train/hosts")
    assert (reply.text, reply.stale) == ("192.0.2.99\n", True)
    for path in ("/whoami?ip=192.0.2.99", "/tpus", "/targets/prometheus"):
        assert (rig.get(path).status, rig.get(path).stale) == (200, True)


def test_order_is_kept_on_every_route(cloud, start, api_url):
    cloud.create(TRAIN, accelerator_type="v4-32", addresses=SHUFFLED)
    rig = start(cloud_source(api_url)).refresh()
    endpoints = [f"{address}:8470" for address in SHUFFLED]
    assert rig.get("/tpus/train/master").text == f"grpc://{endpoints[0]}\n"
    assert rig.get("/tpus/train/endpoints").json["endpoints"] == endpoints
    assert rig.get("/tpus/train/cluster-spec").json == {"worker": endpoints}
    workers = rig.get("/tpus/train").json["workers"]
    assert [(worker["worker"], worker["address"]) for worker in workers] == list(enumerate(SHUFFLED))


def test_order_is_kept_by_refusing_a_list_with_a_hole(cloud, rig):
    endpoints = [{"ipAddress": "192.0.2.2"}, {"port": 8470}, {"ipAddress": "192.0.2.4"}]
    cloud.put({"name": TRAIN, "state": "READY", "networkEndpoints": endpoints})
    reply = rig.refresh().get("/tpus/train/endpoints?allow=not_ready")
    assert reply.code == "not_ready"
    assert "worker 1 has no address" in reply.json["detail"]
    assert [w["address"] for w in rig.get("/tpus/train").json["workers"]] == ["192.0.2.2", None, "192.0.2.4"]


def test_no_and_dont_know_differ(cloud, rig):
    assert rig.get("/tpus/absent/master").code == "unavailable"
    cloud.create(node_name("starting"), state="CREATING")
    cloud.create(node_name("lost"), state="PREEMPTED")
    rig.refresh()
    replies = [rig.get(f"/tpus/{name}/master") for name in ("absent", "starting", "lost")]
    assert [(r.status, r.code) for r in replies] == [(404, "not_found"), (409, "not_ready"), (410, "gone")]
    cloud.fail(503)
    reply = rig.refresh().get("/tpus/absent/master")
    assert (reply.status, reply.code) == (503, "unavailable")
    cloud.fail(403)
    reply = rig.refresh().get("/tpus/absent/master")
    assert (reply.status, reply.code) == (503, "upstream_denied")


def test_no_and_dont_know_differ_so_an_outage_is_never_an_empty_list(cloud, rig):
    cloud.create(node_name("other", OTHER_ZONE))
    cloud.set_unreachable([ZONE])
    rig.refresh()
    listed = rig.get("/tpus").json
    assert [tpu["name"] for tpu in listed["tpus"]] == ["other"]
    assert [each["scope"] for each in listed["unchecked"]] == [f"projects/{PROJECT}/locations/{ZONE}"]
    assert rig.get(f"/tpus?zone={ZONE}").status == 503
    assert rig.get("/tpus?status=gone").status == 503
    assert rig.get(f"/tpus?status=gone&zone={OTHER_ZONE}").json == {"tpus": [], "unchecked": []}


def test_no_and_dont_know_differ_for_a_scope_denied_since_start(emulator, cloud, start):
    cloud.fail(403, zone=OTHER_ZONE)
    rig = start(cloud_source(emulator.grpc_url, ZONE), cloud_source(emulator.grpc_url, OTHER_ZONE)).refresh()
    reply = rig.get("/tpus/absent")
    assert reply.code == "not_found"
    assert [each["code"] for each in reply.json["unchecked"]] == ["upstream_denied"]
    assert rig.get(f"/tpus/absent?zone={OTHER_ZONE}").code == "upstream_denied"
    cloud.heal()
    rig.refresh()
    cloud.fail(403, zone=OTHER_ZONE)
    assert rig.refresh().get("/tpus/absent").code == "upstream_denied"


FAULTS = {
    "error": lambda cloud: cloud.fail(500),
    "quota": lambda cloud: cloud.fail(429),
    "denial": lambda cloud: cloud.fail(403),
    "second page": lambda cloud: cloud.fail(503, page=2),
    "truncated": lambda cloud: cloud.garble("truncated"),
    "html": lambda cloud: cloud.garble("html"),
    "malformed": lambda cloud: cloud.garble("malformed"),
    "unreachable": lambda cloud: cloud.set_unreachable([ZONE]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_outages_are_survived_visibly_until_max_stale(cloud, start, api_url, fault):
    cloud.create(node_name("a-first"))
    cloud.create(TRAIN, addresses=["192.0.2.7"])
    cloud.set_page_size(1)
    rig = start(cloud_source(api_url)).refresh()
    good = rig.get("/tpus/train/master")
    assert (good.headers["Age"], good.stale) == ("0", False)
    FAULTS[fault](cloud)
    rig.now += 5
    assert rig.refresh().get("/tpus/train/master").stale
    rig.now += 294.5
    kept = rig.refresh().get("/tpus/train/master")
    assert (kept.text, kept.headers["Age"], kept.stale) == (good.text, "299", True)
    rig.now += 0.5
    assert rig.get("/tpus/train/master").status == 503
    assert rig.get("/readyz").status == 200
    cloud.heal()
    assert not rig.refresh().get("/tpus/train/master").stale


def test_outages_are_survived_visibly_when_a_refresh_is_overdue(cloud, rig):
    cloud.create(TRAIN)
    rig.refresh()
    rig.now += 34.5
    assert (rig.get("/tpus/train/master").stale, rig.get("/tpus/absent").status) == (False, 404)
    rig.now += 0.5
    assert (rig.get("/tpus/train/master").stale, rig.get("/tpus/absent").status) == (True, 503)


@pytest.mark.parametrize("location", [ZONE, "us-central2"])
def test_outages_are_survived_zone_by_zone(cloud, rig, location):
    cloud.create(TRAIN)
    cloud.create(node_name("other", OTHER_ZONE))
    rig.refresh()
    cloud.set_unreachable([location])
    cloud.preempt(node_name("other", OTHER_ZONE))
    for age in (100, 200):
        rig.now += 100
        kept, moved = rig.refresh().get("/tpus/train/master"), rig.get("/tpus/other/master")
        assert (kept.status, kept.headers["Age"], kept.stale) == (200, str(age), True)
        assert (moved.status, moved.headers["Age"], moved.stale) == (410, "0", False)
    assert rig.get("/tpus/absent").status == 503
    assert rig.get(f"/tpus/absent?zone={OTHER_ZONE}").status == 404


def test_outages_are_survived_by_each_scope_alone(emulator, cloud, start, tmp_path):
    source = inventory(tmp_path, entry("filed", "192.0.2.5"))
    rig = start(
        cloud_source(emulator.grpc_url),
        source,
        polling=True,
        timing=Timing(refresh=0.05, deadline=100, max_stale=300),
    )
    cloud.delay(100)
    calls = cloud.calls()["ListNodes"]
    eventually(lambda: cloud.calls()["ListNodes"] > calls)
    inventory(tmp_path, entry("filed", "192.0.2.6"))
    assert eventually(lambda: "192.0.2.6" in rig.get("/tpus/filed/master").text)


def test_upstream_load_is_bounded_to_nothing_for_known_names(emulator, cloud, start):
    cloud.create(TRAIN)
    rig = start(cloud_source(emulator.grpc_url), polling=True, timing=HOURLY)
    with ThreadPoolExecutor(20) as pool:
        statuses = set(pool.map(lambda _: rig.get("/tpus/train/master").status, range(300)))
    assert statuses == {200}
    assert metric(rig.url, "tpu_discovery_cache_misses_total") == 2  # that answer, and this scrape
    assert sum(cloud.calls().values()) == 1


def test_upstream_load_is_bounded_to_one_shared_refresh_a_second_for_misses(emulator, cloud, start):
    rig = start(cloud_source(emulator.grpc_url), polling=True, timing=HOURLY)
    clock = rig.replica.refresher.store.clock
    began = clock()
    with ThreadPoolExecutor(50) as pool:
        statuses = set(pool.map(lambda index: rig.get(f"/tpus/absent-{index}").status, range(150)))
    assert statuses == {404}
    assert 2 <= cloud.calls()["ListNodes"] <= 2 + (clock() - began)


def test_upstream_load_is_bounded_to_nothing_for_misses_during_back_off(emulator, cloud, start):
    cloud.fail(429)
    rig = start(cloud_source(emulator.grpc_url), polling=True, timing=HOURLY)
    assert {rig.get(f"/tpus/absent-{index}").status for index in range(20)} == {503}
    assert cloud.calls()["ListNodes"] == 1


def test_upstream_load_is_bounded_by_a_back_off_of_at_most_six_intervals():
    schedule = Schedule(10)
    for failed, intervals in [(False, 1), (True, 2), (True, 4), (True, 6), (True, 6), (False, 1)]:
        schedule.begin(0)
        schedule.end(0, failed=failed)
        assert 9 * intervals <= schedule.due <= 10 * intervals


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
def test_read_only_on_every_route(cloud, rig, method):
    cloud.create(TRAIN)
    rig.refresh()
    for rule in rig.replica.app.url_map.iter_rules():
        path = rule.rule.replace("<name>", "train")
        rig.get(path)
        reply = rig.get(path, method=method, body=b"{}")
        assert (reply.status, reply.headers["Allow"]) == (405, "GET, HEAD")
    assert not {name for name, count in cloud.calls().items() if count and not name.startswith("List")}


def test_discreet_about_all_but_the_allowed_fields(cloud, start, api_url, caplog):
    caplog.set_level("INFO")
    rig = start(cloud_source(api_url)).refresh()
    cloud.create(
        TRAIN,
        metadata={"ssh-keys": "SECRET", "startup-script": "SECRET"},
        description="SECRET",
        serviceAccount={"email": "SECRET"},
        tags=["SECRET"],
    )
    rig.refresh()
    texts = [
        rig.get(rule.rule.replace("<name>", "train")).text for rule in rig.replica.app.url_map.iter_rules()
    ]
    assert "train" in caplog.text
    assert "SECRET" not in "".join([*texts, caplog.text, repr(rig.replica.refresher.store.snapshot)])

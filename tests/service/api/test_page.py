"""The pages as the server renders them. tests/interop/test_page.py opens them in a browser."""

import html
import json
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from tests.running import COMMAND, metric
from tests.service.history.clocks import Clocks
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery_service.api.page.detail import commands
from tpu_discovery_service.fleet.scope import Place
from tpu_discovery_service.fleet.tpu import Api, PodState, Selection, Status, Tpu, WorkerPod
from tpu_discovery_service.sources.google.cloud_tpu import QueuedResourceSource
from tpu_discovery_service.sources.google.endpoint import Endpoint
from tpu_discovery_service.sources.inventory import InventorySource

SWEEP = f"projects/{PROJECT}/locations/{ZONE}/queuedResources/sweep"


def words(reply):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", reply.text)).split())


def rows(reply):
    return re.findall(r'<th scope="row">(?:<a [^>]*>)?([^<]*)', reply.text)


def link(reply, text):
    return html.unescape(re.search(rf'href="([^"#]*)[^>]*>{text}', reply.text)[1])


def history(rig):
    return [(event["type"], event["name"]) for event in rig.get("/events").json["events"]]


@pytest.fixture
def fleet(cloud, rig):
    cloud.create(node_name("train-10"), accelerator_type="v4-16", addresses=["192.0.2.7", "192.0.2.3"])
    cloud.create(node_name("train-2"), accelerator_type="v4-8", labels={"team": "Speech"})
    cloud.create(node_name("eval", OTHER_ZONE), accelerator_type="v4-128", state="PREEMPTED")
    cloud.update(node_name("train-10"), createTime="2020-01-01T00:00:00Z")
    return rig.refresh()


@pytest.fixture
def queued(emulator, start):
    requests = QueuedResourceSource(Endpoint.parse(emulator.grpc_url), PROJECT, None)
    return start(requests, cloud_source(emulator.grpc_url))


def test_chips_and_tpus_are_counted_by_status_whatever_the_filter(fleet):
    shown = words(fleet.get("/?q=eval"))
    assert "76 chips in 3 TPUs 1 in trouble ready 12 chips 2 TPUs unhealthy 0 chips 0 TPUs" in shown
    assert "gone 64 chips 1 TPU " in shown


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("q=&status=&zone=&accelerator_type=", "eval train-2 train-10"),
        ("q=TRAIN", "train-2 train-10"),
        ("q=train+team%3Dspeech", "train-2"),
        ("q=preempted", "eval"),
        ("q=192.0.2.7", "train-10"),
        ("q=192.0.2.70", ""),
        ("q=0.2.7", "train-10"),
        ("q=grpc://192.0.2.7:8470", "train-10"),
        ("q=%22192.0.2.70:8470%22,%22192.0.2.7:8470%22", "train-10"),
        (f"q={node_name('train-2')}", "train-2"),
        ("q=gone", "eval"),
        ("q=not+ready", ""),
        ("q=nothing", ""),
        ("status=trouble", "eval"),
        ("status=gone&utm_source=chat&fbclid=1", "eval"),
        ("status=gone", "eval"),
        (f"zone={ZONE}&accelerator_type=v4-8", "train-2"),
        ("sort=-name", "train-10 train-2 eval"),
        ("sort=type", "train-2 train-10 eval"),
        ("sort=-chips", "eval train-10 train-2"),
        ("sort=workers", "train-2 train-10 eval"),
        ("sort=-status", "train-2 train-10 eval"),
        ("sort=-zone", "train-2 train-10 eval"),
        ("sort=created&status=ready", "train-10 train-2"),
    ],
)
def test_search_filter_and_sort(fleet, query, names):
    reply = fleet.get(f"/?{query}")
    assert (reply.status, rows(reply)) == (200, names.split())


@pytest.mark.parametrize(
    "path",
    [
        *("/?sort=x", "/?status=x", "/?page=-1", f"/?q={'x' * 301}", "/?stauts=", "/?team=x", "/?q=a&q=b"),
        *("/fleet/a%20b", "/history?since=x", "/history?name=%3Cb%3E", "/queue?x=1", "/pools?x=1"),
    ],
)
def test_a_bad_request_gets_a_page_and_no_table(fleet, path):
    reply = fleet.get(path)
    assert (reply.status, rows(reply)) == (400, [])
    assert "This link has a mistake" in reply.text
    assert "<b>" not in reply.text


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/tpus?utm_source=x", "invalid_request"),
        ("/events?zone=", "invalid_request"),
        ("/fleets", "not_found"),
    ],
)
def test_the_api_keeps_its_strict_json(rig, path, code):
    assert rig.get(path).code == code


def test_paging_keeps_the_search_and_the_order(cloud, fleet):
    for index in range(150):
        cloud.create(node_name(f"many-{index}"))
    first = fleet.refresh().get("/?q=many&sort=-name")
    second = fleet.get(link(first, "Next"))
    assert rows(first) + rows(second) == [f"many-{index}" for index in reversed(range(150))]
    assert rows(fleet.get("/?q=many&sort=-name&page=9")) == rows(second)


def test_a_poll_renders_nothing_until_something_changes(cloud, fleet):
    def poll(path):
        return fleet.get(path, headers={"If-None-Match": tags[path]}).status

    tags = {path: fleet.get(path).headers["ETag"] for path in ("/", "/fleet/train-2")}
    before = metric(fleet.url, "tpu_discovery_cache_misses_total")
    fleet.now += 7
    fleet.refresh()
    assert poll("/") == 304
    cloud.preempt(node_name("train-10"))
    fleet.refresh()
    assert poll("/fleet/train-2") == 304
    assert metric(fleet.url, "tpu_discovery_cache_misses_total") == before + 1  # /metrics itself
    assert poll("/") == 200


def test_an_outage_never_looks_like_an_empty_fleet(cloud, fleet):
    assert "Stale" not in fleet.get("/").text
    cloud.fail()
    stale = fleet.refresh().get("/")
    assert (stale.status, len(rows(stale))) == (200, 3)
    assert "Stale" in stale.text
    assert "Stale" in fleet.get("/fleet/train-10").text
    fleet.now += 301
    expired = fleet.get("/")
    assert expired.status == 503
    assert "The fleet cannot be listed" in words(expired)
    assert "0 chips" not in words(expired)
    assert fleet.get("/fleet/train-10").status == 503


def test_an_empty_fleet_is_said_to_be_so_only_once_listed(rig):
    assert "still loading" in rig.get("/").text
    assert "There are no TPUs." in words(rig.refresh().get("/"))


def test_a_denial_is_named(cloud, rig):
    cloud.fail(reason="SERVICE_DISABLED")
    reply = rig.refresh().get("/")
    assert reply.status == 503
    assert "Access denied" in reply.text
    assert rig.get("/scopes").json["scopes"][0]["error"]["detail"].split("`")[0] in words(reply)


def test_no_match_is_qualified_while_a_zone_is_missing(cloud, fleet):
    cloud.set_unreachable([OTHER_ZONE])
    fleet.now += 301
    shown = words(fleet.refresh().get("/?q=eval"))
    assert "1 scope cannot be read" in shown
    assert "No TPU matches in what could be listed" in shown


def test_workers_are_in_order_and_lose_their_addresses_with_the_tpu(cloud, fleet):
    path = link(fleet.get("/"), "train-10")
    assert re.findall(r"<code>(192\.[\d.]+)", fleet.get(path).text) == ["192.0.2.7", "192.0.2.3"]
    cloud.preempt(node_name("train-10"))
    gone = fleet.refresh().get(path)
    assert "is PREEMPTED. Create it again" in words(gone)
    assert "192.0.2." not in gone.text
    assert rows(fleet.get("/?q=192.0.2.7")) == []


def test_a_large_tpu_is_drawn_whole_and_its_workers_are_paged(cloud, rig):
    cloud.create(node_name("pod"), workers=2304)
    first = rig.refresh().get("/fleet/pod")
    assert first.text.count("<i ") == 2304
    assert rows(rig.get(link(first, "Last"))) == ["2300", "2301", "2302", "2303"]


def test_a_group_shows_each_slice_and_ranks_across_them(cloud, queued):
    cloud.queue(SWEEP, node_count=2, accelerator_type="v4-16", state="ACTIVE")
    group = queued.get(link(queued.refresh().get("/"), "sweep<"))
    assert group.text.count("<figure") == 2
    assert rows(group) == ["0", "1", "2", "3"]
    cloud.preempt(node_name("sweep-1"))
    assert "192.0.2." not in queued.refresh().get("/fleet/sweep").text


def test_an_ambiguous_or_unknown_name_links_to_what_may_be_meant(cloud, fleet):
    cloud.create(node_name("train-2", OTHER_ZONE))
    ambiguous = fleet.refresh().get("/fleet/train-2")
    assert ambiguous.status == 409
    assert f"Zone {OTHER_ZONE}" in words(fleet.get(link(ambiguous, f"train-2 in {OTHER_ZONE}")))
    unknown = fleet.get("/fleet/evall")
    assert (unknown.status, link(unknown, "eval<")) == (404, "/fleet/eval")


@pytest.mark.parametrize("name", ["train", "-x+~%41"])
def test_the_commands_shown_work_in_a_shell(cloud, rig, name):
    cloud.create(node_name(name), addresses=["192.0.2.7"])
    page = rig.get(link(rig.refresh().get("/"), re.escape(name)))
    lines = re.findall(r"<code>((?:tpu-discovery (?!watch)|curl ).*?)</code>", page.text)
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"TPU_DISCOVERY_URL": rig.url, "PATH": path, "no_proxy": "*"}
    assert len(lines) == 4
    for line in lines:
        assert "192.0.2.7" in subprocess.check_output(["sh", "-c", html.unescape(line)], env=env, text=True)


def test_a_word_from_a_listing_stays_one_word_in_a_command():
    zone = "a b'; $(echo c)"
    ready = {"status": Status.READY, "state": "READY", "generation": "1", "complete": True}
    tpu = Tpu(name="train", source="inventory", project=PROJECT, zone=zone, **ready)
    lines = [command.line for command in commands(Selection("train", (tpu,)), Place.of(tpu))]
    assert [line.split()[0] for line in lines if f"--zone={zone}" not in shlex.split(line)] == ["curl"]


@pytest.mark.parametrize(
    ("fields", "login"),
    [
        ({"project": "p"}, "gcloud compute tpus tpu-vm ssh train --project=p --zone=z --worker=0"),
        (
            {"project": "p", "api": Api.COMPUTE, "instances": ("a", "b")},
            "gcloud compute ssh a --project=p --zone=z",
        ),
        ({"project": "p", "api": Api.COMPUTE, "instances": ("-a",)}, None),
        ({"project": "p", "api": Api.COMPUTE}, None),
        (
            {"namespace": "n", "pods": (WorkerPod(PodState.RUNNING, "a"),)},
            "kubectl exec --stdin --tty a --namespace=n -- sh",
        ),
        ({"namespace": "n", "pods": (None,)}, None),
        ({}, None),
    ],
)
def test_the_way_to_log_in_depends_on_the_hosts_and_not_on_the_source(fields, login):
    ready = {"status": Status.READY, "state": "READY", "generation": "1", "complete": True}
    tpu = Tpu(name="train", source="inventory", zone="z", **ready, **fields)
    shown = commands(Selection("train", (tpu,)), Place())
    assert [each.line for each in shown if each.purpose.startswith("Log in")] == ([login] if login else [])


def test_the_history_names_each_change(cloud, fleet):
    name = node_name("new")
    for step in (
        lambda: cloud.create(name, state="CREATING"),
        lambda: cloud.update(name, state="READY"),
        lambda: cloud.update(name, labels={"not": "news"}),
        lambda: cloud.preempt(name),
        lambda: cloud.create(name),
        lambda: cloud.delete(name),
    ):
        step()
        fleet.refresh()
    kinds = ["appeared", "ready", "preempted", "appeared", "ready", "removed"]
    assert history(fleet) == [(kind, "new") for kind in kinds]
    for path in ("/", "/fleet/new"):
        assert re.findall(r"new (\w+) [\d-]+ [\d:]+ UTC", words(fleet.get(path))) == kinds[::-1]


def test_neither_a_first_listing_nor_an_outage_is_a_change(cloud, queued):
    cloud.queue(SWEEP, node_count=2, state="ACTIVE")
    queued.refresh()
    cloud.fail()
    queued.now += 301
    queued.refresh()
    cloud.heal()
    assert history(queued.refresh()) == []


def test_an_outage_that_spreads_from_a_zone_never_listed_to_its_region_removes_nothing(cloud, rig, caplog):
    caplog.set_level("INFO")
    cloud.create(node_name("train"))
    for unreachable in (["us-central2-a"], ["us-central2"], []):
        cloud.set_unreachable(unreachable)
        rig.refresh()
    assert history(rig) == []
    assert "Cannot list" in caplog.text
    assert "removed" not in caplog.text


def test_a_request_that_gets_its_node_is_one_tpu_in_the_history(cloud, queued):
    queued.refresh()
    cloud.queue(SWEEP)
    queued.refresh()
    cloud.advance(SWEEP, "ACTIVE")
    kinds = [kind for kind, _ in history(queued.refresh())]
    assert [kind for kind in kinds if kind != "not_ready"] == ["requested", "ready"]


def test_a_change_in_a_file_that_the_api_overrides_is_not_in_the_history(cloud, start, emulator, tmp_path):
    cloud.create(node_name("train"))
    file = tmp_path / "tpus.json"
    file.write_text("[]")
    rig = start(cloud_source(emulator.grpc_url), InventorySource(file)).refresh()
    node = {"state": "READY", "networkEndpoints": [{"ipAddress": "192.0.2.9"}]}
    file.write_text(json.dumps([node | {"name": node_name("train")}, node | {"name": "only-here"}]))
    assert history(rig.refresh()) == [("appeared", "only-here"), ("ready", "only-here")]


@pytest.mark.parametrize("changed", [0, 1])
def test_a_namesake_in_another_scope_hides_no_change_from_the_history(start, tmp_path, changed):
    """With no project, as in two files or two clusters, neither TPU overrides the other."""
    files = [tmp_path / "one.json", tmp_path / "two.json"]
    node = {"name": "train", "state": "READY", "networkEndpoints": [{"ipAddress": "192.0.2.9"}]}
    for file in files:
        file.write_text(json.dumps([node]))
    rig = start(*map(InventorySource, files)).refresh()
    files[changed].write_text(json.dumps([node | {"state": "PREEMPTED"}]))
    rig.refresh()
    files[changed].write_text("[]")
    assert history(rig.refresh()) == [("preempted", "train"), ("removed", "train")]


@pytest.mark.parametrize(
    "path", ["/", "/fleet/train-2", "/fleet/unknown", "/history", "/queue", "/pools", "/reference", "/?x=1"]
)
def test_a_page_has_a_strict_policy_and_only_its_own_files(fleet, path):
    reply = fleet.get(path)
    policy = dict(part.split(None, 1) for part in reply.headers["Content-Security-Policy"].split(";"))
    assert policy["default-src"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'"}
    assert {fleet.get(file).status for file in re.findall(r'"(/static/[\w.]+)"', reply.text)} == {200}
    assert "EMULATOR-SECRET" not in reply.text


def spans(reply, name):
    track = re.search(rf">{name}</a>.*?</svg>", reply.text, re.DOTALL)[0]
    found = re.findall(r'<rect class="(\w+)" x="([\d.]+)%" width="([\d.]+)%"', track)
    return sorted((float(x), float(width), status) for status, x, width in found)


@pytest.fixture
def later(monkeypatch):
    return Clocks(monkeypatch).wait


@pytest.fixture
def run(fleet, later):
    """Lets five minutes pass, with refreshes close enough together to leave no gap."""

    def five_minutes():
        for _ in range(12):
            later(25)
            fleet.refresh()

    return five_minutes


def shares(reply, name):
    """Each span's start and length in quarters of the timeline, but for slivers."""
    return [
        (round(x / 25), round(width / 25), status) for x, width, status in spans(reply, name) if width > 5
    ]


def test_a_timeline_has_each_status_for_as_long_as_it_lasted(cloud, fleet, run):
    for step in (cloud.preempt, cloud.delete, cloud.create):
        run()
        step(node_name("train-2"))
        fleet.refresh()
    run()
    page = fleet.get("/history")
    assert shares(page, "train-2") == [(0, 1, "ready"), (1, 1, "gone"), (3, 1, "ready")]
    assert shares(page, "train-10") == [(0, 4, "ready")]


def test_an_unreachable_zone_is_unknown_only_for_its_own_tpus(cloud, fleet, run):
    run()
    cloud.set_unreachable([OTHER_ZONE])
    run()
    page = fleet.get("/history")
    assert shares(page, "eval") == [(0, 4, "gone"), (2, 2, "unknown")]
    assert shares(page, "train-2") == [(0, 4, "ready")]
    assert "until now: a listing failed" in words(page)


def test_events_are_paged_under_their_filter(cloud, fleet):
    for index in range(150):
        cloud.create(node_name(f"many-{index}"))
    first = fleet.refresh().get("/history?type=ready")
    second = fleet.get(link(first, "Older"))
    assert sorted(rows(first) + rows(second)) == sorted(f"many-{index}" for index in range(150))
    assert fleet.get(link(first, "JSON")).json["events"][0]["type"] == "ready"


def test_a_history_that_cannot_be_read_affects_only_its_own_page(emulator, start, tmp_path):
    (tmp_path / "history.sqlite3").mkdir()
    rig = start(cloud_source(emulator.grpc_url), state_dir=tmp_path).refresh()
    assert [rig.get(path).status for path in ("/", "/queue", "/history")] == [200, 200, 503]
    assert "--state-dir" in rig.get("/history").text
    for path in ("/", "/fleet/train"):
        assert "Unknown: the history cannot be read" in rig.get(path).text


def test_the_time_before_the_history_began_is_not_shown_as_quiet(fleet, run):
    run()
    run()
    for query in ("", "since=3d&until=1d"):
        shown = words(fleet.get(f"/history?{query}"))
        assert "the history had not begun" in shown
        assert shown.count("on record, but part of this time was not seen") == (1 if query else 2)
    assert "not seen" not in fleet.get("/history?since=5m").text.lower()


@pytest.mark.parametrize(
    "query", ["since=2020-01-01&until=2020-01-05", "until=0001-01-01", "since=9999-01-01"]
)
def test_a_time_that_is_not_kept_is_not_shown_as_quiet(fleet, query):
    reply = fleet.get(f"/history?{query}")
    assert reply.status == 404
    assert "at most the last 30 days" in words(reply)


def test_a_count_of_preemptions_leads_to_just_those_events(cloud, fleet, run, later):
    later(86400 + 3600 - time.time() % 86400)
    for name in ("train-2", "train-10"):
        run()
        cloud.preempt(node_name(name))
        fleet.refresh()
    assert rows(fleet.get(link(fleet.get("/history?since=2m"), "1<")))[1:] == ["train-10"]


def test_a_tpu_whose_changes_a_launch_pushed_out_is_not_said_to_have_none(cloud, fleet):
    cloud.preempt(node_name("train-2"))
    fleet.refresh()
    for index in range(260):
        cloud.create(node_name(f"many-{index}"))
    history(fleet.refresh())
    assert "See History for any before" in words(fleet.get("/fleet/train-2"))


def test_the_time_waited_moves_on_though_the_page_is_cached(cloud, queued, later):
    cloud.queue(SWEEP, node_count=2)
    assert "sweep < 1 min waiting for resources 2 \N{MULTIPLICATION SIGN} v4-8 8" in words(
        queued.refresh().get("/queue")
    )
    later(3 * 3600 + 10)
    queued.now += 2
    assert "sweep 3 h 0 min" in words(queued.get("/queue"))
    cloud.advance(SWEEP, "ACTIVE")
    cloud.preempt(node_name("sweep-1"))
    assert "Nothing is waiting" in queued.refresh().get("/queue").text
    assert rows(queued.get("/queue")) == []
    cloud.fail()
    queued.now += 301
    assert "Nothing is waiting" not in queued.refresh().get("/queue").text


@pytest.mark.parametrize("nodes", [["job"], ["job-0", "job-1"]])
def test_a_request_stays_in_the_queue_when_another_takes_its_node_s_name(cloud, queued, nodes):
    for name, state in {"a": "SUSPENDED", "b": "FAILED", "c": "ACTIVE", "d": "WAITING_FOR_RESOURCES"}.items():
        cloud.queue(SWEEP.replace("sweep", name), node_ids=nodes, state=state)
    page = queued.refresh().get("/queue")
    assert rows(page) == ["d", "a", "b"]
    assert f"1 request waiting for {4 * len(nodes)} chips" in words(page)
    assert "tpu-discovery delete a --queued" in words(queued.get(link(page, "a<")))
    cloud.delete(SWEEP.replace("sweep", "a"))
    assert rows(queued.refresh().get("/queue")) == ["d", "b"]


def test_a_timeline_follows_the_tpu_that_runs_and_not_its_namesakes(cloud, queued, later):
    def a_while():
        for _ in range(12):
            queued.refresh()
            later(25)

    own, rival = (SWEEP.replace("sweep", name) for name in ("own", "rival"))
    queued.refresh()
    cloud.queue(own, node_ids=["job"], state="ACTIVE")
    a_while()
    cloud.queue(rival, node_ids=["job"])
    a_while()
    cloud.advance(rival, "FAILED")
    a_while()
    cloud.advance(own, "SUSPENDED")
    a_while()
    drawn = {status for start, _, status in shares(queued.get("/history"), "job") if start < 3}
    assert (drawn, shares(queued.get("/history"), "job")[-1]) == ({"ready"}, (3, 1, "gone"))


def test_no_other_file_is_served(rig):
    assert [rig.get(path).status for path in ("/static/views.py", "/static/..%2Fviews.py")] == [404, 404]


def test_the_reference_has_every_route_and_schema_and_no_broken_link(rig):
    document, reply = rig.get("/openapi.json").json, rig.get("/reference")
    assert re.findall(r"GET</span> (\S+)</code>", reply.text) == list(document["paths"])
    anchors = re.findall(r' id="([^"]*)"', reply.text)
    assert len(anchors) == len(set(anchors))
    assert (
        set(document["components"]["schemas"]) <= set(re.findall('href="#(.*?)"', reply.text)) <= set(anchors)
    )

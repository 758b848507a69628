"""The history through restarts, kills, shared folders and bad disks."""

import contextlib
import itertools
import os
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.running import Service, eventually, metric
from tests.service.history.clocks import Clocks
from tests.service.history.test_events import NODE, REQUEST, all_sources, events, leave_out, types
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, Rig, cloud_source, node_name
from tpu_discovery_service.history import database, recorder, tracker

FILE = "history.sqlite3"


@pytest.fixture
def replica(emulator, tmp_path):
    """Returns a replica, not yet started, whose folder is shared unless another is named."""
    return lambda folder="shared": Rig(*all_sources(emulator), state_dir=tmp_path / folder)


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the waits for a lock and between tries."""
    monkeypatch.setattr(database, "_LOCK_TIMEOUT", 0.05)
    monkeypatch.setattr(recorder, "_PAUSE", 0.05)


@pytest.fixture
def clocks(monkeypatch):
    return Clocks(monkeypatch)


@pytest.fixture
def later(clocks):
    """Lets hours pass."""
    return lambda hours: clocks.wait(3600 * hours)


def recovered(rig):
    """Return the events' names and types, once they are served."""
    eventually(lambda: rig.get("/events").status == 200)
    return [(each["name"], each["type"]) for each in events(rig)]


def chip_hours(rig):
    return round(rig.get("/report").json["total"]["ready_chip_hours"], 1)


def preemptions(rig):
    return metric(rig.url, f'tpu_discovery_preemptions_total{{accelerator_type="v4-8",zone="{ZONE}"}}')


def serve(emulator, folder, *flags):
    source = ("--project", PROJECT, "--api-endpoint", emulator.url, "--refresh", 0.1)
    return Service(*source, "--state-dir", folder, *flags)


def test_what_changed_while_down_is_found_at_start_up(replica, cloud, tmp_path):
    for name in ("same", "deleted", "recreated"):
        cloud.create(node_name(name))
    cloud.queue(REQUEST)
    cloud.advance(REQUEST, "ACTIVE")
    with replica() as first:
        first.refresh()
    cloud.advance(REQUEST, "SUSPENDED", initiator="SERVICE")
    cloud.delete(node_name("deleted"))
    cloud.create(node_name("recreated"))
    cloud.create(node_name("new"), state="CREATING")
    cloud.fail(503)
    with replica() as blind:
        assert blind.refresh().get("/events").json["events"] == []
    cloud.heal()
    with replica() as second:
        answer = second.refresh().get("/events").json
    found = {each["name"]: each["type"] for each in answer["events"]}
    assert found == {"train": "preempted", "deleted": "removed", "recreated": "replaced", "new": "appeared"}
    assert len(answer["events"]) == 4
    (gap,) = answer["gaps"]
    assert gap["reason"] == "down"
    assert gap["start"] < answer["events"][0]["time"] <= gap["end"]
    with replica() as third:
        assert events(third.refresh()) == answer["events"]
    assert (tmp_path / "shared" / FILE).stat().st_mode & 0o777 == 0o600


def test_replicas_that_share_a_folder_record_each_event_once(replica, cloud):
    with replica() as one, replica() as two:
        steps = [
            (lambda: None, (one, two)),
            (lambda: cloud.create(NODE), (one, two)),
            (lambda: cloud.update(NODE, health="TIMEOUT"), (one,)),  # the other misses this
            (lambda: cloud.update(NODE, health="HEALTHY"), (one, two)),
            (lambda: cloud.update(NODE, health="TIMEOUT"), (two, one)),
            (lambda: cloud.preempt(NODE), (two, one)),
        ]
        for change, replicas in steps:
            change()
            for each in replicas:
                events(each.refresh())
        assert types(one) == ["appeared", "ready", "unhealthy", "ready", "unhealthy", "preempted"]
        assert events(one) == events(two)


def test_an_event_that_happens_again_just_after_a_restart_is_kept(replica, cloud):
    cloud.create(NODE)
    for _ in range(2):
        with replica() as rig:
            rig.refresh()
            for health in ("TIMEOUT", "HEALTHY"):
                cloud.update(NODE, health=health)
                found = types(rig.refresh())
    assert found == ["unhealthy", "ready"] * 2


def test_replicas_agree_on_ids_and_take_each_other_s_cursors(replica, cloud):
    with replica("a") as one, replica("b") as two:
        for change in (lambda: None, lambda: cloud.create(NODE), lambda: cloud.preempt(NODE)):
            cursor = one.get("/events").json["next"]
            change()
            one.refresh()
            two.refresh()
        assert [each["id"] for each in events(one)] == [each["id"] for each in events(two)]
        assert types(one, f"?after={cursor}") == ["preempted"]
        assert types(two, f"?after={cursor}") == ["appeared", "ready", "preempted"]


def test_a_replica_serves_only_the_events_of_its_own_sources(replica, start, emulator, cloud, tmp_path):
    other = start(cloud_source(emulator.url, project="other"), state_dir=tmp_path / "shared").refresh()
    with replica() as own:
        own.refresh()
        cloud.create(NODE)
        assert types(own.refresh()) == ["appeared", "ready"]
        assert (types(other.refresh()), other.get("/report").json["groups"]) == ([], [])


def test_a_kill_loses_no_event_that_was_served(emulator, cloud, tmp_path):
    served = []
    for index in range(3):
        with serve(emulator, tmp_path) as service:
            service.await_ready()
            service.get("/tpus?fresh=true")
            assert events(service)[: len(served)] == served
            cloud.create(node_name(f"tpu-{index}"))
            assert service.get(f"/events?name=tpu-{index}&wait=30").json["events"]
            served = events(service)
            service.process.kill()
            os.kill(service.events("listening")[0]["pid"], signal.SIGKILL)
    assert [each["type"] for each in served] == ["appeared", "ready"] * 3


def garbage(path):
    path.write_bytes(b"not a database\n" * 500)


def zeroed_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + bytes(len(data) - 4096))


def bad_row(path):
    with contextlib.closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("UPDATE tpus SET tracked = '{'")


@pytest.mark.parametrize("damage", [garbage, zeroed_pages, bad_row])
def test_a_damaged_file_is_set_aside(replica, cloud, tmp_path, damage):
    cloud.create(NODE)
    with replica() as first:
        first.refresh()
    damage(tmp_path / "shared" / FILE)
    damaged = (tmp_path / "shared" / FILE).read_bytes()
    with replica() as second:
        assert second.refresh().get("/tpus/train/master").status == 200
        cloud.preempt(NODE)
        assert recovered(second.refresh()) == [("train", "preempted")]
        assert [gap["reason"] for gap in second.get("/events").json["gaps"]] == ["lost"]
    assert [each.read_bytes() for each in (tmp_path / "shared").glob(f"{FILE}.damaged-*")] == [damaged]


@pytest.mark.parametrize("damage", [garbage, lambda path: path.unlink()])
def test_replicas_go_on_together_after_their_file_is_lost(replica, cloud, tmp_path, damage):
    cloud.create(NODE)
    with replica() as one, replica() as two:
        for each in (one, two):
            assert each.refresh().get("/report").status == 200
        damage(tmp_path / "shared" / FILE)
        cloud.preempt(NODE)
        for each in (one, two):
            each.refresh()
            eventually(
                lambda each=each: (
                    [e["type"] for e in each.get("/events").json.get("events", ())] == ["preempted"]
                )
            )
    cloud.delete(NODE)
    with replica() as later:
        assert types(later.refresh()) == ["preempted", "removed"]


def test_a_later_format_is_left_alone(replica, cloud, tmp_path):
    (tmp_path / "shared").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "shared" / FILE)) as sql:
        sql.execute("PRAGMA user_version = 2")
    before = (tmp_path / "shared" / FILE).read_bytes()
    cloud.create(NODE)
    with replica() as rig:
        assert rig.refresh().get("/tpus/train/master").status == 200
        refusal = rig.get("/events")
        assert (refusal.status, "format 2" in refusal.json["detail"]) == (503, True)
        assert refusal.json["cause"] == "history_unavailable"
    assert (tmp_path / "shared" / FILE).read_bytes() == before


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def read_only(path):
    """SQLite only reads a file whose header has an unknown write version. Modes would not bind root."""

    def set_write_version(version):
        with locked(path), path.open("r+b") as file:
            changes = int.from_bytes(os.pread(file.fileno(), 4, 24))
            os.pwrite(file.fileno(), bytes([version]), 18)
            os.pwrite(file.fileno(), (changes + 1).to_bytes(4), 24)  # so that open connections read it again

    set_write_version(3)
    yield
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([1]), 18)


@contextlib.contextmanager
def hung(path):
    """Before each transaction, SQLite opens any journal that it finds. With a pipe, that blocks."""
    journal = path.with_name(f"{FILE}-journal")
    eventually(lambda: _makes_pipe(journal))
    try:
        yield
    finally:
        pipe = journal.rename(path.with_name("pipe"))
        os.close(os.open(pipe, os.O_RDWR))


def _makes_pipe(path):
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path)
        return True
    return False


@pytest.fixture(params=[locked, read_only, hung])
def unusable(request, tmp_path, monkeypatch, impatient):
    if request.param is hung:
        monkeypatch.setattr("tpu_discovery_service.history.file.HUNG_AFTER", 0.5)
    return lambda: request.param(tmp_path / "shared" / FILE)


def assert_only_the_history_is_out(rig):
    assert rig.get("/tpus/train/master").code == "gone"
    assert [rig.get(path).status for path in ("/events", "/report", "/history", "/queue")] == [503] * 3 + [
        200
    ]
    assert metric(rig.url, "tpu_discovery_history_failing") == 1
    assert "the history cannot be read" in rig.get("/fleet/train").text


def test_a_file_that_becomes_unusable_gives_503_and_loses_no_event(replica, cloud, unusable, park, caplog):
    caplog.set_level("INFO")
    cloud.create(NODE)
    with replica() as rig:
        assert rig.refresh().get("/report").status == 200
        (follower,) = park(rig, "/events?wait=30")
        with unusable():
            cloud.preempt(NODE)
            assert_only_the_history_is_out(rig.refresh())
            assert follower().status == 503
        assert recovered(rig) == [("train", "preempted")]
    logged = [getattr(record, "fields", {}).get("event") for record in caplog.records]
    assert logged.index("history_failed") < logged.index("history_recovered")


def test_a_file_that_is_unusable_at_start_up_is_caught_up_with(replica, cloud, unusable, later):
    for name in ("train", "deleted", "lost", "steady"):
        cloud.create(node_name(name))  # 4 chips each
    with replica() as first:
        first.refresh()
        later(1)
        assert chip_hours(first.refresh()) == 16
    cloud.delete(node_name("deleted"))
    cloud.preempt(node_name("lost"))
    later(10)
    with contextlib.ExitStack() as stack:
        with unusable():
            second = stack.enter_context(replica()).refresh()
            cloud.preempt(NODE)
            assert_only_the_history_is_out(second.refresh())
            assert preemptions(second) >= 1  # the alerts need no disk
            cloud.delete(NODE)
            second.refresh()
        assert sorted(recovered(second)) == [
            ("deleted", "removed"),
            ("lost", "preempted"),
            ("train", "preempted"),
            ("train", "removed"),
        ]
        assert [gap["reason"] for gap in second.get("/events").json["gaps"]][-1] == "down"
        assert (preemptions(second), chip_hours(second)) == (2, 4 * (1 + 1 + 11 + 11))
        later(1)
        assert chip_hours(second.refresh()) == 4 * (1 + 1 + 11 + 12)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("unreachable", [[], [OTHER_ZONE]])
def test_what_went_while_down_is_dated_at_the_first_listing_though_the_file_is_locked(
    replica, cloud, tmp_path, later, unreachable
):
    names = node_name("deleted", OTHER_ZONE), node_name("again", OTHER_ZONE)
    with replica() as first:
        events(first.refresh())
        for name in names:
            cloud.create(name)
        began = events(first.refresh())[0]["time"]
    for name in names:
        cloud.delete(name)
    with contextlib.ExitStack() as stack:
        with locked(tmp_path / "shared" / FILE):
            cloud.set_unreachable(unreachable)
            second = stack.enter_context(replica()).refresh()
            cloud.heal()
            second.refresh()
            later(1)
            cloud.create(names[1])
            second.refresh()
        recovered(second)
        assert types(second, f"?since={began}&until=30m&type=removed") == ["removed"] * 2
        assert types(second, "?since=30m") == ["appeared", "ready"]


@pytest.mark.parametrize("change", ["delete", "preempt"])
@pytest.mark.parametrize("restart", [True, False], ids=["down", "outage"])
def test_a_short_gap_in_which_a_tpu_was_lost_is_no_ready_time(replica, cloud, later, change, restart):
    cloud.create(NODE, accelerator_type="v6e-256")
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(replica())
        events(rig.refresh())
        later(1)
        seen = rig.refresh().get("/report").json["total"]["ready_chip_hours"]
        cloud.fail(503)
        stack.close() if restart else rig.refresh()
        cloud.heal()
        getattr(cloud, change)(NODE)
        later(0.01)
        rig = (stack.enter_context(replica()) if restart else rig).refresh()
        assert rig.get("/report?by=type").json["total"]["ready_chip_hours"] == pytest.approx(seen, abs=0.5)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("seen_by", ["node", "request"])
def test_a_preemption_that_is_replayed_counts_once(replica, cloud, tmp_path, seen_by):
    cloud.queue(REQUEST, spot=True, state="ACTIVE")
    with replica() as first:
        events(first.refresh())
    if seen_by == "node":  # the replay knows its request too
        cloud.fail(503, method="ListQueuedResources")
    else:  # the replay knows that it ran, and so need not wait for SUSPENDED
        cloud.advance(REQUEST, "SUSPENDING")
    with contextlib.ExitStack() as stack:
        with locked(tmp_path / "shared" / FILE):
            second = stack.enter_context(replica()).refresh()
            cloud.preempt(NODE) if seen_by == "node" else cloud.advance(REQUEST, "SUSPENDED")
            assert preemptions(second.refresh()) == 1
        assert (recovered(second), preemptions(second)) == ([("train", "preempted")], 1)


def test_an_ended_tpu_that_comes_back_after_a_restart_is_not_preempted_again(replica, cloud):
    cloud.create(NODE)
    with replica() as first:
        events(first.refresh())
        cloud.preempt(NODE)
        first.refresh()
        list_again = leave_out(cloud, NODE)
        events(first.refresh())
    list_again()
    with replica() as second:
        assert types(second.refresh()) == ["preempted", "removed", "appeared"]


def test_two_replicas_that_wait_for_one_file_write_each_event_once(replica, cloud, unusable):
    cloud.create(NODE)
    with replica() as one, contextlib.ExitStack() as stack:
        assert one.refresh().get("/report").status == 200
        with unusable():
            two = stack.enter_context(replica()).refresh()
            for health in ("TIMEOUT", "HEALTHY", "TIMEOUT"):
                cloud.update(NODE, health=health)
                assert [each.refresh().get("/events").status for each in (one, two)] == [503, 503]
        recovered(one), recovered(two)
        assert types(one.refresh()) == types(two.refresh()) == ["unhealthy", "ready", "unhealthy"]


@pytest.mark.usefixtures("impatient")
def test_what_cannot_be_kept_until_the_file_opens_is_a_gap(replica, cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "MOST_UNWRITTEN", 2)
    cloud.create(NODE)
    with replica() as first:
        events(first.refresh())
    with contextlib.ExitStack() as stack:
        with locked(tmp_path / "shared" / FILE):
            second = stack.enter_context(replica()).refresh()
            for health in ("TIMEOUT", "HEALTHY") * 2:
                cloud.update(NODE, health=health)
                second.refresh()
        assert recovered(second) == [("train", "unhealthy"), ("train", "ready")]
        assert "lost" in [gap["reason"] for gap in second.get("/events").json["gaps"]]


@pytest.mark.slow  # a real process waits out HUNG_AFTER
def test_a_hung_disk_holds_up_neither_start_up_nor_other_answers_nor_shutdown(emulator, cloud, tmp_path):
    with serve(emulator, tmp_path) as service:
        assert service.get("/events").status == 200
    cloud.create(NODE)
    with hung(tmp_path / FILE), serve(emulator, tmp_path) as service, ThreadPoolExecutor(12) as callers:
        paths = [f"/{route}?since={n}h" for route in ("events", "%72eport", "history") for n in range(1, 5)]
        waiting = [callers.submit(service.get, path) for path in paths]
        cloud.preempt(NODE)
        assert service.get("/tpus/train/master?fresh=true").code == "gone"
        assert service.get("/").status == service.get("/healthz").status == 200
        assert {each.result().status for each in waiting} == {503}
        assert "has not answered" in eventually(lambda: service.events("history_failed"))[0]["message"]
        assert service.stop() == 0
        assert not [line for line in service.lines if "SIGKILL" in line]


@pytest.mark.parametrize("path", ["/%65vents", "/r%65port", "http://localhost/history", "//events"])
def test_no_spelling_of_a_path_lets_the_disk_hold_up_other_answers(
    replica, cloud, tmp_path, monkeypatch, path
):
    monkeypatch.setattr("tpu_discovery_service.history.file.HUNG_AFTER", 600)
    cloud.create(NODE)
    with replica() as rig, ThreadPoolExecutor(4) as callers:
        assert rig.refresh().get("/report").status == 200
        with hung(tmp_path / "shared" / FILE):
            renders = metric(rig.url, "tpu_discovery_cache_misses_total")
            waiting = [callers.submit(rig.get, f"{path}?since={n}h") for n in range(1, 5)]
            polls = itertools.count(1)  # each is a rendering too
            eventually(
                lambda: metric(rig.url, "tpu_discovery_cache_misses_total") >= renders + next(polls) + 4
            )
            assert rig.get("/tpus/train/master", timeout=10).status == 200
        assert all(each.result() for each in waiting)


@pytest.mark.parametrize("hours", [0.01, 5])
@pytest.mark.parametrize("restart", [True, False])
def test_a_clock_that_is_set_back_loses_no_event_and_no_ready_time(
    replica, cloud, clocks, later, hours, restart
):
    def flap(rig):
        for health in ("TIMEOUT", "HEALTHY"):
            cloud.update(NODE, health=health)
            rig.refresh()

    cloud.create(NODE)
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(replica()).refresh()
        later(1)
        flap(rig.refresh())
        cursor = rig.get("/events").json["next"]
        if restart:
            stack.close()
        clocks.set_ahead(-3600 * hours)
        rig = (stack.enter_context(replica()) if restart else rig).refresh()
        flap(rig)
        later(2)
        cloud.fail(503)
        answer = rig.refresh().get(f"/events?after={cursor}").json
        assert [each["type"] for each in answer["events"]] == ["unhealthy", "ready"]
        assert "outage" in [gap["reason"] for gap in answer["gaps"]]
        cloud.heal()
        assert chip_hours(rig.refresh()) == 4 * 3
        gaps = rig.get("/events?since=1h").json["gaps"]
        assert all(gap["start"] <= gap["end"] and gap["reason"] != "before" for gap in gaps)


@pytest.mark.parametrize("corrected", [True, False])
def test_a_clock_that_jumps_forward_invents_no_time(replica, cloud, clocks, later, corrected):
    cloud.create(NODE)
    with replica() as rig:
        events(rig.refresh())
        for hours, ahead in enumerate((5, -5 * corrected), 1):
            later(1)
            rig.refresh()
            clocks.set_ahead(3600 * ahead)
            assert chip_hours(rig.refresh().refresh()) == 4 * hours
        cloud.preempt(NODE)
        total = rig.refresh().get("/report?by=type").json["total"]
        assert round(total["ready_chip_hours"], 1) == 8
        assert round(total["seconds_to_preemption"]["max"] / 3600, 1) == 2
        later(0.1)
        assert rig.get("/events?since=2m&until=1m").json["gaps"] == []


@pytest.mark.parametrize("restarts", [0, 1, 2])
def test_a_clock_that_is_far_ahead_for_a_while_destroys_nothing(
    replica, cloud, clocks, later, monkeypatch, restarts
):
    monkeypatch.setattr(recorder, "_PRUNE_EVERY", 0)
    monkeypatch.setattr(recorder, "_PAUSE", 0.05)
    cloud.create(NODE)
    cloud.create(node_name("steady"))
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(replica())
        events(rig.refresh())
        later(1)
        cloud.preempt(NODE)
        events(rig.refresh())
        stack.close() if restarts else None
        clocks.set_ahead(40 * 86400)
        for _ in range(restarts):
            stack.close()
            rig = stack.enter_context(replica())
            events(rig.refresh())
        pruned, prune = [], database.Database.prune
        monkeypatch.setattr(database.Database, "prune", lambda *args: pruned.append(prune(*args)))
        eventually(lambda: rig.refresh() and pruned)
        clocks.set_ahead(-40 * 86400)
        assert (types(rig.refresh(), "?type=preempted"), chip_hours(rig)) == (["preempted"], 4)


def test_replicas_whose_clocks_differ_write_each_event_once(replica, cloud, later):
    cloud.create(NODE)
    with replica() as one, replica() as two:
        for step, health in enumerate(("HEALTHY", "TIMEOUT") * 3):
            cloud.update(NODE, health=health)
            for rig, hours in ((one, 0), (two, -3))[:: (-1) ** (step // 2)]:
                later(hours)
                rig.now += 30
                events(rig.refresh())
                later(-hours)
        assert types(one) == ["unhealthy", "ready", "unhealthy", "ready", "unhealthy"]


@pytest.mark.usefixtures("impatient")
def test_a_tpu_that_only_a_stopped_replica_saw_does_not_stay_ready(replica, cloud, later):
    with replica() as one:
        events(one.refresh())
        with replica() as two:
            events(two.refresh())
            cloud.create(NODE)
            assert types(two.refresh()) == ["appeared", "ready"]
        cloud.delete(NODE)
        later(1)

        def is_forgotten():
            one.now += 61
            return chip_hours(one.refresh()) == 0

        eventually(is_forgotten)


def test_replicas_that_know_only_the_node_or_only_the_request_write_one_preemption(replica, cloud, later):
    later(1)
    with replica() as one, replica() as two:
        events(one.refresh()), events(two.refresh())
        cloud.queue(REQUEST, spot=True, state="ACTIVE")
        cloud.preempt(NODE)
        cloud.fail(503, method="ListQueuedResources")
        assert types(one.refresh(), "?type=preempted") == ["preempted"]
        cloud.heal()
        cloud.advance(REQUEST, "SUSPENDED")
        assert types(two.refresh(), "?type=preempted") == ["preempted"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_affects_no_look_up_and_loses_no_event(emulator, cloud, tmp_path):
    with serve(emulator, tmp_path) as service:
        service.get("/tpus?fresh=true")
        pid = service.events("listening")[0]["pid"]
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        cloud.create(NODE)
        eventually(lambda: service.events("history_failed") and service.events("tpu_event"))
        assert service.get("/tpus/train/master").status == service.get("/healthz").status == 200
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert service.get("/events?type=ready&wait=30").json["events"]
        assert types(service) == ["appeared", "ready"]
        assert not list(tmp_path.glob("*.damaged-*"))


def test_old_events_are_dropped(emulator, cloud, tmp_path):
    with serve(emulator, tmp_path) as service:
        service.get("/tpus?fresh=true")
        cloud.create(NODE)
        assert service.get("/events?type=ready&wait=30").json["events"]
    with contextlib.closing(sqlite3.connect(tmp_path / FILE)) as sql:
        with sql:
            sql.execute("UPDATE events SET time = time - 3 * 86400 WHERE type = 'appeared'")
        with serve(emulator, tmp_path, "--history-days", 2) as service:
            assert types(service) == ["ready"]
            eventually(lambda: sql.execute("SELECT count(*) FROM events").fetchone() == (1,))

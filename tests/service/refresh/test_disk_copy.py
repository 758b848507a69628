"""Restarts: the copy of each listing in --state-dir."""

import json
import os
import resource
import shutil
import signal
import stat
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from tests.running import Service, eventually, metric
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, Rig, cloud_source, node_name
from tpu_discovery_service.refresh import disk_copy, refresher
from tpu_discovery_service.refresh.disk_copy import DiskCopy
from tpu_discovery_service.sources.inventory import InventorySource

TRAIN = node_name("train")
MASTER = "/tpus/train/master"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def boot(emulator, cloud, start, folder):
    """Start a replica, as after a restart, and make its first refresh."""
    cloud.create(TRAIN, addresses=["192.0.2.9", "192.0.2.3"], labels={"team": "vision"})
    return lambda url=emulator.grpc_url: start(cloud_source(url), state_dir=folder).refresh()


def edit_headers(folder, edit):
    for path in folder.glob("v1-*"):
        first, _, rest = path.read_text().partition("\n")
        header = json.loads(first)
        edit(header)
        path.write_text(f"{json.dumps(header)}\n{rest}")


def shift(folder, **seconds):
    edit_headers(folder, lambda h: h["listed"].update({k: h["listed"][k] + v for k, v in seconds.items()}))


def test_a_stopped_replica_leaves_no_disk_thread(emulator, folder):
    """An idle thread would keep the whole replica in memory."""
    before = set(threading.enumerate())
    with Rig(cloud_source(emulator.grpc_url), state_dir=folder) as rig:
        assert rig.refresh().get("/events").status == 200
        threads = [each for each in set(threading.enumerate()) - before if each.name == "disk"]
    assert len(threads) == 2
    eventually(lambda: not any(thread.is_alive() for thread in threads), timeout=10)


@contextmanager
def full_disk():
    """No file of this process may grow."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_restart_in_an_outage_gives_the_same_answers_marked_stale(boot, cloud, folder):
    before = boot().get("/tpus/train")
    cloud.fail(503)
    rig = boot()
    after = rig.get("/tpus/train")
    assert (after.body, after.stale, rig.get("/readyz").status) == (before.body, True, 200)
    assert rig.get("/tpus/absent").status == 503
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("v1-*"))] == [
        0o700,
        0o600,
        0o600,
    ]
    assert "SECRET" not in "".join(path.read_text() for path in folder.glob("v1-*"))


def test_the_copy_is_not_used_if_the_first_refresh_works(boot, cloud):
    boot()
    cloud.delete(TRAIN)
    assert boot().get(MASTER).status == 404
    cloud.fail(503)
    assert boot().get(MASTER).status == 503


@pytest.mark.parametrize(
    "clocks", [{"wall": -100}, {"monotonic": -100}], ids=["a new boot", "the clock set back"]
)
def test_age_carries_over_and_still_expires(boot, cloud, folder, clocks):
    boot()
    shift(folder, **clocks)
    cloud.fail(503)
    rig = boot()
    assert 100 <= int(rig.get(MASTER).headers["Age"]) < 200
    rig.now += 200
    assert rig.get(MASTER).status == 503


def test_an_unchanged_listing_renews_the_age_without_rewriting_the_copy(boot, cloud, folder):
    rig = boot()
    (copy,), (stamp,) = folder.glob("*.json"), folder.glob("*.stamp")
    written, stamped = copy.stat().st_ino, stamp.read_bytes()
    rig.refresh()
    assert (copy.stat().st_ino, stamp.read_bytes() != stamped) == (written, True)
    stamped = stamp.read_bytes()
    shift(folder, wall=-1000)
    stamp.write_bytes(stamped)
    cloud.fail(503)
    assert boot().get(MASTER).status == 200


def test_a_copy_that_was_overwritten_by_an_older_one_is_put_right(boot, cloud, folder):
    rig = boot()
    (copy,) = folder.glob("*.json")
    older = copy.read_bytes()
    cloud.delete(TRAIN)
    rig.refresh()
    copy.write_bytes(older)
    rig.refresh()
    cloud.fail(503)
    assert boot().get(MASTER).status == 503


def test_an_unreachable_zone_keeps_its_own_age(boot, cloud):
    cloud.create(node_name("other", OTHER_ZONE))
    rig = boot()
    cloud.set_unreachable([ZONE])
    rig.now += 100
    rig.refresh()
    cloud.fail(503)
    rig = boot()
    assert int(rig.get("/tpus/other").headers["Age"]) < 100 <= int(rig.get(MASTER).headers["Age"])


def test_a_zone_that_is_unreachable_at_the_first_refresh_comes_from_the_copy(boot, cloud):
    boot()
    cloud.set_unreachable([ZONE])
    reply = boot().get(MASTER)
    assert (reply.status, reply.stale) == (200, True)


DAMAGE = {
    "empty": lambda copy: copy.write_bytes(b""),
    "cut off": lambda copy: copy.write_bytes(copy.read_bytes()[:-20]),
    "a changed address": lambda copy: copy.write_bytes(copy.read_bytes().replace(b"2.9", b"2.8")),
    "binary": lambda copy: copy.write_bytes(bytes(range(256))),
    "not UTF-8": lambda copy: copy.write_bytes(copy.read_bytes().replace(b"projects", b"\xff")),
    "nested without end": lambda copy: copy.write_bytes(b'{"a":' * 100_000),
    "a wrong type": lambda copy: edit_headers(copy.parent, lambda header: header.update(listed=None)),
    "a folder": lambda copy: (copy.unlink(), copy.mkdir()),
    "a pipe": lambda copy: (copy.unlink(), os.mkfifo(copy)),
    "writable by anyone": lambda copy: copy.chmod(0o666),
    "another scope's": lambda copy: edit_headers(copy.parent, lambda header: header.update(scope="other")),
    "a later format": lambda copy: edit_headers(copy.parent, lambda header: header.update(format=2)),
    "from the future": lambda copy: shift(copy.parent, wall=3600),
    "too old": lambda copy: shift(copy.parent, wall=-3600),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unsound_copy_is_logged_and_ignored(boot, cloud, folder, caplog, damage):
    boot()
    DAMAGE[damage](*folder.glob("*.json"))
    cloud.fail(503)
    caplog.set_level("INFO")
    assert boot().get(MASTER).status == 503
    assert "Ignoring" in caplog.text
    cloud.heal()
    assert boot().get(MASTER).status == 200


@pytest.mark.parametrize("damage", ["too old", "from the future", "a later format"])
@pytest.mark.parametrize(
    "fault", [lambda cloud: cloud.fail(503), lambda cloud: cloud.set_unreachable([ZONE])]
)
def test_a_file_brings_back_no_deleted_tpu_after_a_restart_in_a_long_outage(
    boot, emulator, cloud, start, folder, tmp_path, damage, fault
):
    (file := tmp_path / "tpus.json").write_text(json.dumps([cloud.get(node_name("train"))]))
    cloud.delete(node_name("train"))
    boot()
    DAMAGE[damage](*folder.glob("*.json"))
    fault(cloud)
    for _ in range(2):
        rig = start(cloud_source(emulator.grpc_url), InventorySource(file), state_dir=folder).refresh()
        assert rig.refresh().get(MASTER).code == "unavailable"


def test_a_copy_that_is_too_old_makes_no_replica_ready(boot, cloud, folder):
    boot()
    shift(folder, wall=-3600)
    cloud.fail(503)
    assert boot().get("/readyz").status == 503


def test_a_damaged_stamp_leaves_the_copy_usable(boot, cloud, folder):
    boot()
    next(folder.glob("*.stamp")).write_bytes(b"{")
    cloud.fail(503)
    assert boot().get(MASTER).status == 200


def test_a_damaged_copy_that_cannot_be_rewritten_stops_no_refresh(boot, folder):
    rig = boot()
    next(folder.glob("*.json")).write_bytes(b"{")
    with full_disk():
        rig.refresh()
    assert rig.get(MASTER).status == 200


def test_another_endpoints_copy_is_not_used(boot, emulator, cloud):
    boot()
    cloud.fail(503)
    assert boot(emulator.url).get(MASTER).status == 503


def test_a_full_disk_keeps_the_old_copy_until_it_holds_a_dead_address(boot, cloud, folder):
    rig = boot()
    cloud.create(node_name("new"))
    with full_disk():
        rig.refresh()
    assert rig.get("/tpus/new").status == 200
    assert sorted(path.suffix for path in folder.glob("v1-*")) == [".json", ".stamp"]
    cloud.preempt(TRAIN)
    with full_disk():
        rig.refresh()
    cloud.fail(503)
    assert boot().get(MASTER).status == 503


def test_an_unwritable_folder_is_one_warning(boot, folder, caplog):
    folder.write_text("a file")
    rig = boot().refresh().refresh()
    assert rig.get(MASTER).status == 200
    assert metric(rig.url, f'tpu_discovery_copy_failing{{scope="projects/{PROJECT}/locations/-"}}') == 1
    assert caplog.text.count("Check --state-dir") == 1


@contextmanager
def hung(call):
    """Each such file call of the disk copy blocks until the end of the `with`."""
    over, real = threading.Event(), getattr(disk_copy, call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_copy, call, lambda *args, **more: over.wait() and real(*args, **more))
        try:
            yield
        finally:
            over.set()


@pytest.fixture
def _impatient(monkeypatch):
    for module in (disk_copy, refresher):
        monkeypatch.setattr(module, "HUNG_AFTER", 0.7)


def refresh_without_the_disk(rig):
    for poller in rig.replica.refresher.pollers.values():
        poller.refresh()
    return rig


@pytest.mark.parametrize("call", ["_read_private", "_write_private"])
@pytest.mark.usefixtures("_impatient")
def test_a_hung_disk_hides_no_preemption_is_reported_and_catches_up(boot, cloud, caplog, call):
    rig, failing = boot(), f'tpu_discovery_copy_failing{{scope="projects/{PROJECT}/locations/-"}}'
    with hung(call):
        refresh_without_the_disk(rig)
        cloud.preempt(TRAIN)
        assert refresh_without_the_disk(rig).get(MASTER).code == "gone"
        eventually(lambda: metric(refresh_without_the_disk(rig).url, failing))
        assert caplog.text.count("the disk does not answer") == 1
    rig.replica.refresher.disk.flush(30)
    cloud.fail(503)
    assert boot().get(MASTER).code == "gone"
    cloud.heal()
    assert metric(rig.refresh().refresh().url, failing) == 0


@pytest.mark.usefixtures("_impatient")
def test_a_disk_that_hangs_at_start_up_holds_up_no_listing(boot, emulator, cloud, start, folder):
    boot()
    cloud.set_unreachable([OTHER_ZONE])  # which makes the first refresh read the copy
    with hung("_read_private"):
        rig = refresh_without_the_disk(start(cloud_source(emulator.grpc_url), state_dir=folder))
        assert (rig.get(MASTER).status, rig.get("/tpus/absent").status) == (200, 503)


@pytest.mark.usefixtures("_impatient")
def test_a_disk_that_hung_at_start_up_still_says_which_bare_names_are_deleted(
    emulator, cloud, start, folder, tmp_path
):
    (file := tmp_path / "tpus.json").write_text(
        '{"name": "train", "networkEndpoints": [{"ipAddress": "192.0.2.9"}]}'
    )
    cloud.create(TRAIN, addresses=["192.0.2.9"])

    def boot():
        return start(InventorySource(file), cloud_source(emulator.grpc_url), state_dir=folder)

    boot().refresh()
    cloud.delete(TRAIN)
    with hung("_read_private"):
        rig = refresh_without_the_disk(boot())
    rig.replica.refresher.disk.flush(30)
    assert [each.refresh().get(MASTER).code for each in (rig, boot())] == ["not_found"] * 2


def test_a_late_save_keeps_the_age_of_its_listing(boot, cloud, folder):
    rig = boot()
    with hung("_read_private"):
        refresh_without_the_disk(rig)
        listed_by = time.time()
        time.sleep(0.05)
    rig.replica.refresher.disk.flush(30)
    assert json.loads(next(folder.glob("*.stamp")).read_text())["listed"]["wall"] < listed_by


def test_a_copy_of_format_1_opens(folder):
    """The fixture stays as it is in every later release."""
    shutil.copytree(Path(__file__).with_name("state_format_1"), folder)
    scope = replace(cloud_source("grpc://127.0.0.1:1").scope, endpoint="https://tpu.googleapis.com:443")
    whole, zone = DiskCopy(folder, scope).load(0, max_stale=1e12)
    (train,), (other,) = whole.listing, zone.listing
    assert [worker.address for worker in train.workers] == ["192.0.2.9", "192.0.2.3"]
    assert (train.status, train.labels, train.chips) == ("ready", (("team", "vision"),), 8)
    assert (other.name, zone.scope.zone, whole.split_off) == ("other", OTHER_ZONE, {OTHER_ZONE})


def test_after_kill_9_the_default_folder_answers_and_the_demo_saves_nothing(emulator, cloud, tmp_path):
    cloud.create(TRAIN)
    flags, env = (
        ["--project", PROJECT, "--api-endpoint", emulator.url],
        os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    with Service("--demo", env=env) as service:
        eventually(lambda: service.get("/readyz").status == 200)
    assert not list(tmp_path.glob("v1-*"))
    with Service(*flags, env=env) as service:
        eventually(lambda: service.get(MASTER).status == 200)
        before = service.get(MASTER).text
        service.process.kill()
        os.kill(service.events("listening")[0]["pid"], signal.SIGKILL)
    cloud.fail(503)
    with Service(*flags, env=env) as service:
        assert eventually(lambda: service.get(MASTER).text == before)
        assert eventually(lambda: service.events("copy_restored"))

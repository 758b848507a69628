"""The disk copy of two replicas that share --state-dir."""

import time

import pytest

from tests.service.rig import cloud_source, node_name

TRAIN = node_name("train")
MASTER = "/tpus/train/master"


@pytest.fixture
def boot(emulator, cloud, start, tmp_path):
    cloud.create(TRAIN)
    return lambda source=None: start(source or cloud_source(emulator.grpc_url), state_dir=tmp_path).refresh()


def test_a_new_replica_in_an_outage_serves_the_last_copy_that_any_saved(boot, cloud):
    one, _ = boot(), boot()
    cloud.create(TRAIN, addresses=["192.0.2.77"])
    one.refresh()
    cloud.fail(503)
    reply = boot().get(MASTER)
    assert (reply.text, reply.stale) == ("grpc://192.0.2.77:8470\n", True)


def test_a_slow_replica_does_not_put_back_a_tpu_that_another_saw_deleted(boot, emulator, cloud):
    source = cloud_source(emulator.grpc_url)
    quick, slow, read = boot(), boot(source), source.read

    def overtaken(timeout):
        reading = read(timeout)
        cloud.delete(TRAIN)
        quick.refresh()
        slow.now += 100
        return reading

    source.read = overtaken
    slow.refresh()
    cloud.fail(503)
    assert boot().get(MASTER).status == 503


def test_each_replica_rewrites_the_copy_after_the_other(boot, tmp_path):
    replicas = boot(), boot()
    (copy,) = tmp_path.glob("*.json")
    for replica in replicas:
        before = copy.stat().st_ctime_ns
        time.sleep(0.02)  # for the file system's clock
        replica.refresh()
        assert copy.stat().st_ctime_ns > before

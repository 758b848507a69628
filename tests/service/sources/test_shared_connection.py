"""Many scopes on one connection to the Cloud TPU API."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.running import eventually
from tests.service.rig import node_name
from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.google.cloud_tpu import CloudTpuSource, QueuedResourceSource
from tpu_discovery_service.sources.google.connection import Connection
from tpu_discovery_service.sources.google.endpoint import Endpoint


def sharing(url, projects, zones=(None,), kinds=(CloudTpuSource,)):
    where = Endpoint.parse(url)
    connection = Connection(where)
    return [
        kind(where, each, zone, shared=connection) for each in projects for zone in zones for kind in kinds
    ]


@pytest.mark.parametrize("scopes", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_scopes_each_get_their_own_listing(cloud, api_url, caplog, scopes):
    projects, zones = [f"p{index}" for index in range(scopes // 20)], [f"zone-{index}" for index in range(10)]
    for project in projects:
        for zone in zones:
            cloud.put({"name": node_name(f"{project}-{zone}", zone, project)})
    sources = sharing(api_url, projects, zones, (CloudTpuSource, QueuedResourceSource))
    with ThreadPoolExecutor(64) as pool:
        found = list(pool.map(lambda source: [tpu.name for tpu in source.read(60).tpus], sources))
    assert found == [each for p in projects for z in zones for each in ([f"{p}-{z}"], [])]
    assert (cloud.calls(), caplog.records) == (
        dict.fromkeys(["ListNodes", "ListQueuedResources"], scopes // 2),
        [],
    )


@pytest.mark.parametrize("status", [403, 500, 503, 504, None], ids=str)
def test_one_scopes_failure_cancels_no_call_of_another(cloud, api_url, status):
    slow, failing = sharing(api_url, ["slow", "failing"])
    cloud.delay(60)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(slow.read, 60)
        eventually(cloud.calls)
        if status:
            cloud.delay(0)
            cloud.fail(status, project="failing")
        with pytest.raises(SourceError):
            failing.read(30 if status else 0.1)
        cloud.heal()
        assert held.result().tpus == ()
    assert failing.read(30).tpus == ()


def test_every_scope_works_at_its_first_try_after_an_outage(emulator, api_url):
    sources = sharing(api_url, "abc")
    sources[0].read(30)
    emulator.stop()
    for source in sources[:2] * 3:
        with pytest.raises(SourceError, match="cannot be reached"):
            source.read(30)
    emulator.start()
    assert [source.read(30).tpus for source in reversed(sources)] == [()] * 3

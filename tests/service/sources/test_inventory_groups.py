"""A file gives the groups that the API gives, or no rank at all."""

import json

import pytest

from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, cloud_source, node_name
from tpu_discovery_service.sources.google.cloud_tpu import QueuedResourceSource
from tpu_discovery_service.sources.google.endpoint import Endpoint
from tpu_discovery_service.sources.inventory import InventorySource

JOB = f"projects/{PROJECT}/locations/{ZONE}/queuedResources/job"


@pytest.fixture
def from_file(start, tmp_path):
    def serve(nodes):
        (tmp_path / "fleet.json").write_text(json.dumps(nodes))
        return start(InventorySource(tmp_path / "fleet.json")).refresh()

    return serve


def slices(*names, zone=ZONE, project=PROJECT, first_host=10, **fields):
    return [
        {
            "name": node_name(name, zone, project),
            "state": "READY",
            "networkEndpoints": [{"ipAddress": f"192.0.2.{host}"}],
            "queuedResource": JOB,
            "multisliceNode": True,
        }
        | fields
        for host, name in enumerate(names, first_host)
    ]


@pytest.mark.parametrize(
    ("request_options", "names"),
    [
        ({"node_count": 12}, [f"job-{index}" for index in range(12)]),
        ({"node_count": 2, "prefix": "part-7"}, ["part-7-0", "part-7-1"]),
        ({"node_ids": ["trainer"]}, ["trainer"]),
        ({}, ["job"]),
    ],
)
def test_a_file_answers_as_the_api_does(emulator, cloud, start, from_file, request_options, names):
    cloud.queue(JOB, accelerator_type="v4-16", state="ACTIVE", **request_options)
    requests = QueuedResourceSource(Endpoint.parse(emulator.grpc_url), PROJECT, None)
    api = start(cloud_source(emulator.grpc_url), requests).refresh()
    nodes = [cloud.get(node_name(name)) for name in names]
    file = from_file(sorted(nodes, key=lambda node: node["name"], reverse=True))
    last = nodes[-1]["networkEndpoints"][1]["ipAddress"]
    assert file.get(f"/whoami?ip={last}").json["rank"] == 2 * len(names) - 1
    for path in (
        "/tpus/job/endpoints",
        f"/tpus/{names[-1]}/endpoints",
        f"/tpus/job/env?framework=jax&rank={2 * len(names) - 1}",
        f"/whoami?ip={last}",
    ):
        ours, theirs = file.get(path), api.get(path)
        assert (ours.status, ours.text.replace("inventory", "cloud-tpu")) == (200, theirs.text)


@pytest.mark.parametrize(
    "nodes",
    [
        slices("job-0"),
        slices("job-1"),
        slices("job-1", "job-2"),
        slices("job-0", "job-2"),
        slices("job-0", "job-01"),
        slices("job-0", "other-1"),
        slices("job-0", "job-1", "extra"),
        slices("job-0", "job-1", "job 2"),
        slices("first", "second", multisliceNode=False),
        slices("job-0", "job-1", queuedResource=None),
        slices("job-0") + slices("job-1", zone=OTHER_ZONE, first_host=20),
        slices("job-0") + slices("job-1", project="another", first_host=20),
    ],
)
def test_slices_that_may_not_be_all_give_no_rank(from_file, nodes, caplog):
    rig = from_file(nodes)
    assert "may lack slices" in caplog.text
    assert rig.get("/whoami?ip=192.0.2.10").code == "unavailable"
    assert rig.get("/tpus/job/endpoints").status != 200
    name = nodes[0]["name"].rpartition("/")[2]
    assert rig.get(f"/tpus/{name}/master").text == "grpc://192.0.2.10:8470\n"


def test_groups_of_one_name_in_two_zones_stay_apart(from_file):
    rig = from_file(slices("job-0", "job-1") + slices("job-0", "job-1", zone=OTHER_ZONE, first_host=20))
    assert rig.get("/tpus/job/endpoints").code == "ambiguous"
    there = rig.get(f"/tpus/job/endpoints?zone={OTHER_ZONE}").json
    assert there["endpoints"] == ["192.0.2.20:8470", "192.0.2.21:8470"]


def test_a_group_is_gone_if_one_slice_is(from_file):
    rig = from_file(slices("job-0") + slices("job-1", first_host=20, state="PREEMPTED"))
    assert rig.get("/tpus/job/endpoints").code == "gone"


def test_a_group_changes_no_generation(from_file):
    plain = from_file(slices("job-0", "job-1", queuedResource=None, multisliceNode=None)).get("/tpus/job-1")
    grouped = from_file(slices("job-0", "job-1")).get("/tpus/job-1")
    assert (plain.json["group"], grouped.json["group"]) == (None, "job")
    assert plain.json["generation"] == grouped.json["generation"]


def test_groups_of_one_name_in_two_projects_stay_apart(from_file):
    rig = from_file(slices("job-0", "job-1") + slices("job-0", "job-1", project="another", first_host=20))
    assert rig.get("/tpus/job/hosts").code == "ambiguous"
    assert rig.get("/tpus/job/hosts?project=another").text == "192.0.2.20\n192.0.2.21\n"


def test_a_group_that_may_lack_slices_is_not_said_to_be_unknown(from_file):
    reply = from_file(slices("job-0", "job-2")).get("/tpus/job/hosts")
    assert reply.code == "unavailable"
    assert reply.json["cause"] == "partial_group"


def test_a_group_split_over_two_files_does_not_resolve_to_the_first(start, tmp_path):
    files = {"a": slices("job-0", "job-1"), "b": slices("job-2", "job-3", first_host=20)}
    for name, nodes in files.items():
        (tmp_path / name).write_text(json.dumps(nodes))
    rig = start(*(InventorySource(tmp_path / name) for name in files)).refresh()
    assert rig.get("/tpus/job/hosts?allow=not_ready").code == "not_ready"
    assert rig.get("/whoami?ip=192.0.2.10").code == "unavailable"


def test_a_files_group_gives_way_to_the_api(emulator, cloud, start, tmp_path):
    (tmp_path / "fleet.json").write_text(json.dumps(slices("job-0", "job-1")))
    requests = QueuedResourceSource(Endpoint.parse(emulator.grpc_url), PROJECT, None)
    rig = start(InventorySource(tmp_path / "fleet.json"), cloud_source(emulator.grpc_url), requests).refresh()
    assert rig.get("/tpus/job/hosts").code == "not_found"
    cloud.queue(JOB, node_count=3, state="ACTIVE")
    assert len(rig.refresh().get("/tpus/job/hosts").text.split()) == 3


def test_a_slice_named_alone_is_told_that_it_runs_alone(from_file):
    variables = from_file(slices("job-0", "job-1")).get("/tpus/job-1/env?framework=jax").json
    assert (variables["MEGASCALE_NUM_SLICES"], variables["MEGASCALE_SLICE_ID"]) == ("1", "0")

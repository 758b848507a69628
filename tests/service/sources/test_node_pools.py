"""GKE node pools, from the emulator to the routes."""

import subprocess
import sys

import pytest

from tests.running import Service, eventually
from tests.service.rig import PROJECT, TIMING, ZONE, cloud_source, node_name
from tpu_discovery import Ambiguous, Client
from tpu_discovery_service.sources.google.endpoint import DiscoveryUrl, Endpoint
from tpu_discovery_service.sources.google.node_pools import NodePoolSource

CLUSTER = f"projects/{PROJECT}/locations/us-central2/clusters/training"
OTHER = f"projects/{PROJECT}/locations/europe-west4/clusters/serving"
H100 = {"guestAcceleratorType": "nvidia-h100-80gb", "guestAcceleratorCount": 8}
LABEL = "cloud.google.com/gke-"
LIST, GET = "ListNodePools", "GetMachineType"


def pool(name="work", machine="n2-standard-8", config=None, **fields):
    usual = {"name": name, "status": "RUNNING", "locations": [ZONE], "initialNodeCount": 1}
    return usual | {"config": {"machineType": machine, **(config or {})}} | fields


def source(url, cluster=CLUSTER):
    return NodePoolSource(Endpoint.parse(url), cluster)


@pytest.fixture
def rig(start, emulator, cloud):
    cloud.put_machine_type("n2-standard-8", guest_cpus=8)
    cloud.put_node_pool(CLUSTER, pool())
    return start(source(emulator.url))


@pytest.fixture
def two(start, emulator, cloud):
    """Two clusters, each with a pool named `work`."""
    cloud.put_machine_type("n2-standard-8", guest_cpus=8)
    for cluster in (CLUSTER, OTHER):
        cloud.put_node_pool(cluster, pool())
    return start(source(emulator.url), source(emulator.url, OTHER)).refresh()


@pytest.fixture
def describe(rig, cloud):
    def describe_pool(machine, vcpus=8, built_in=(), **fields):
        cloud.put_machine_type(machine, guest_cpus=vcpus, accelerators=list(built_in))
        cloud.put_node_pool(CLUSTER, pool(machine=machine, **fields))
        (found,) = rig.refresh().get("/node-pools/work").json["node_pools"]
        return found

    return describe_pool


def refresh_only(rig, cluster):
    next(each for scope, each in rig.replica.refresher.pollers.items() if scope.name == cluster).refresh()


def test_a_plain_pool_has_just_these_fields(rig, cloud):
    private = {"metadata": {"ssh-keys": "secret"}, "serviceAccount": "nodes@example.invalid"}
    cloud.put_node_pool(CLUSTER, pool(config=private))
    described = {
        "name": "work",
        "cluster": CLUSTER,
        "state": "RUNNING",
        "machine_type": "n2-standard-8",
        "allocatable_cpu_per_node": 7.91,
        "has_gpu": False,
        **dict.fromkeys(["allocatable_gpu_per_node", "static_gpu_count", "instructions"]),
        **dict.fromkeys(["tpu_type", "tpu_topology", "tpu_chips_per_node"]),
        "node_selector": {f"{LABEL}nodepool": "work"},
        "tolerations": [],
    }
    expected = {"node_pool_names": ["work"], "node_pools": [described], "unchecked": []}
    assert rig.refresh().get("/node-pools").json == rig.get("/node-pools/work").json == expected


@pytest.mark.parametrize(
    ("machine", "vcpus", "threads", "allocatable"),
    [
        ("e2-medium", 2, None, 0.94),
        ("n2-standard-8", 8, None, 7.91),
        ("n2-standard-8", 8, 1, 3.92),
        ("n2-standard-8", 8, 2, 7.91),
        ("c2-standard-60", 60, 1, 29.855),
        ("t2d-standard-16", 16, None, 15.89),
        ("a3-highgpu-8g", 208, None, 207.41),
        ("ct5lp-hightpu-4t", 112, None, 111.65),
        ("ct6e-standard-4t", 180, None, 179.48),
        ("n1-standard-1", 1, 1, 0.94),
        ("n2-standard-2", 2, None, 1.93),
        ("n2-custom-6-8192", 6, 1, 2.925),
    ],
)
def test_allocatable_cpu(describe, machine, vcpus, threads, allocatable):
    config = {"advancedMachineFeatures": {"threadsPerCore": threads}} if threads else {}
    assert describe(machine, vcpus, config=config)["allocatable_cpu_per_node"] == allocatable


def gpus(found):
    return found["has_gpu"], found["allocatable_gpu_per_node"], found["static_gpu_count"]


def test_attached_gpus_count_over_all_zones_by_the_largest_type(describe):
    attached = [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": count} for count in (1, 4, 2)]
    size = {"initialNodeCount": 3, "locations": [ZONE, "us-central2-c"]}
    assert gpus(describe("n1-standard-8", config={"accelerators": attached}, **size)) == (True, 4, 24)


@pytest.mark.parametrize(
    ("fields", "total"),
    [({"initialNodeCount": 2}, 16), ({"initialNodeCount": 0}, 0), ({"autoscaling": {"enabled": True}}, None)],
)
def test_a_machines_own_gpus_count(describe, fields, total):
    assert gpus(describe("a3-highgpu-8g", 208, [H100], **fields)) == (True, 8, total)


@pytest.mark.parametrize(
    ("machine", "kind", "networks"), [("a3-highgpu-8g", "TCPX", 4), ("a3-megagpu-8g", "TCPXO", 8)]
)
def test_gpudirect_steps_fit_the_machine(describe, machine, kind, networks):
    steps = describe(machine, 208, [H100])["instructions"]
    assert f"GPUDirect-{kind}." in steps
    assert f"{kind.lower()}-daemon" in steps
    assert f"{networks} more networks" in steps


def test_other_gpu_machines_have_no_steps(describe):
    assert describe("a3-ultragpu-8g", 224, [H100])["instructions"] is None


@pytest.mark.parametrize(
    ("machine", "placement", "label", "topology", "chips"),
    [
        ("ct5lp-hightpu-4t", {"tpuTopology": "4x4"}, "tpu-v5-lite-podslice", "4x4", 4),
        ("ct5lp-hightpu-8t", {}, "tpu-v5-lite-podslice", "2x4", 8),
        ("ct6e-standard-1t", {}, "tpu-v6e-slice", "1x1", 1),
        ("ct3-hightpu-4t", {}, "tpu-v3-device", "2x2", 4),
        ("ct3p-hightpu-4t", {"tpuTopology": "4x4"}, "tpu-v3-slice", "4x4", 4),
        ("ct4p-hightpu-4t", {}, "tpu-v4-podslice", "2x2x1", 4),
        ("ct5p-hightpu-4t", {"tpuTopology": "2x2x4"}, "tpu-v5p-slice", "2x2x4", 4),
        ("ct5lp-hightpu-4t", {"policyName": "compact"}, "tpu-v5-lite-podslice", None, 4),
        ("tpu7x-standard-1t", {}, "tpu7x", "1x1x1", 1),
        ("tpu7x-standard-4t", {}, "tpu7x", "2x2x1", 4),
        ("tpu7-standard-1t", {}, "tpu7", "1x1x1", 1),
        ("tpu7-standard-4t", {}, "tpu7", "2x2x1", 4),
        ("ct9z-standard-2t", {}, None, None, 2),
    ],
)
def test_a_tpu_pool_has_chips_and_no_gpu(describe, machine, placement, label, topology, chips):
    own = {"guestAcceleratorType": machine.partition("-")[0], "guestAcceleratorCount": chips}
    found = describe(machine, built_in=[own], placementPolicy=placement)
    assert (found["tpu_type"], found["tpu_topology"], found["tpu_chips_per_node"]) == (label, topology, chips)
    assert gpus(found) == (False, None, None)
    labels = {"nodepool": "work", "tpu-accelerator": label, "tpu-topology": topology}
    assert found["node_selector"] == {LABEL + key: value for key, value in labels.items() if value}


@pytest.mark.parametrize("series", ["tpu7", "tpu7x"])
@pytest.mark.parametrize("topology", ["2x2x2", None])
def test_a_tpu7_slice_is_selected_by_its_placement_policy(describe, series, topology):
    found = describe(f"{series}-standard-4t", placementPolicy={"policyName": "cube", "tpuTopology": topology})
    labels = {"nodepool": "work", "tpu-accelerator": series, "tpu-topology": topology}
    assert found["node_selector"] == {
        **{LABEL + key: value for key, value in labels.items() if value},
        "cloud.google.com/placement-policy-name": "cube",
    }


def test_an_oddly_named_pool_is_left_out(cloud, describe, caplog):
    cloud.put_node_pool(CLUSTER, {"name": "a b"})
    assert describe("n2-standard-8")["name"] == "work"
    assert "'a b' is left out" in caplog.text


def test_each_taint_has_a_toleration(describe):
    effects = {
        "NO_SCHEDULE": "NoSchedule",
        "PREFER_NO_SCHEDULE": "PreferNoSchedule",
        "NO_EXECUTE": "NoExecute",
        "EFFECT_UNSPECIFIED": None,
    }
    taints = [{"key": "team", "value": "true", "effect": effect} for effect in effects]
    assert describe("n2-standard-8", config={"taints": taints})["tolerations"] == [
        {"key": "team", "operator": "Equal", "value": "true", "effect": effect} for effect in effects.values()
    ]


def test_a_machine_type_is_asked_for_once_even_across_an_outage(rig, cloud):
    cloud.put_node_pool(CLUSTER, pool("more", locations=["us-central2-c"]))
    rig.refresh()
    cloud.fail(count=1)
    assert rig.refresh().refresh().get("/node-pools").json["node_pool_names"] == ["more", "work"]
    assert (cloud.calls()[LIST], cloud.calls()[GET]) == (3, 1)


def test_an_unknown_machine_type_holds_back_no_other_pool(rig, cloud):
    def cpus():
        return [
            each["allocatable_cpu_per_node"] for each in rig.refresh().get("/node-pools").json["node_pools"]
        ]

    cloud.put_node_pool(CLUSTER, pool("new", "z9-standard-2"))
    assert cpus() == [None, 7.91]
    cloud.put_machine_type("z9-standard-2", guest_cpus=2)
    assert cpus() == [1.93, 7.91]


def test_a_kept_answer_follows_the_pool(rig, cloud):
    before = rig.refresh().get("/node-pools/work")
    cloud.put_node_pool(CLUSTER, pool("more"))
    assert (
        rig.refresh().get("/node-pools/work", headers={"If-None-Match": before.headers["ETag"]}).status == 304
    )
    assert rig.get("/node-pools").json["node_pool_names"] == ["more", "work"]
    cloud.delete(f"{CLUSTER}/nodePools/work")
    assert rig.refresh().get("/node-pools/work").code == "not_found"
    assert rig.get("/node-pools").json["node_pool_names"] == ["more"]


@pytest.mark.parametrize("path", ["/node-pools", "/node-pools/work"])
def test_an_outage_is_stale_then_503(rig, cloud, path):
    assert rig.get(path).code == "unavailable"
    good = rig.refresh().get(path)
    cloud.fail()
    rig.now += 10
    stale = rig.refresh().get(path)
    assert (stale.body, stale.headers["Age"], stale.stale, good.stale) == (good.body, "10", True, False)
    assert rig.get("/node-pools/absent").code == "unavailable"
    rig.now += TIMING.max_stale
    assert rig.get(path).code == "unavailable"
    assert "node pool" in rig.get(path).json["detail"]


@pytest.mark.parametrize("how", ["truncated", "html", "malformed"])
def test_a_garbled_listing_replaces_nothing(rig, cloud, how):
    rig.refresh()
    cloud.garble(how)
    reply = rig.refresh().get("/node-pools")
    assert (reply.json["node_pool_names"], reply.stale) == (["work"], True)


@pytest.mark.parametrize(
    ("method", "failure", "code", "advice"),
    [
        (LIST, {"status": 403}, "upstream_denied", "roles/container.clusterViewer"),
        (GET, {"status": 403}, "upstream_denied", "roles/compute.viewer"),
        (LIST, {"reason": "SERVICE_DISABLED"}, "upstream_denied", "enable container.googleapis.com"),
        (LIST, {"status": 404}, "unavailable", "--gke-cluster"),
        (GET, {"status": 503}, "unavailable", "Check the network"),
    ],
)
def test_a_failure_names_its_fix(rig, cloud, method, failure, code, advice):
    cloud.fail(**failure, method=method)
    reply = rig.refresh().get("/node-pools")
    assert reply.code == code
    assert advice in reply.json["detail"]


def test_a_name_in_two_clusters_is_ambiguous_until_narrowed(two):
    reply = two.get("/node-pools/work")
    assert reply.code == "ambiguous"
    assert [each["cluster"] for each in reply.json["candidates"]] == [CLUSTER, OTHER]
    for spelling in ("serving", "europe-west4/serving", f"{PROJECT}/europe-west4/serving", OTHER):
        for path in ("/node-pools", "/node-pools/work"):
            assert [each["cluster"] for each in two.get(f"{path}?cluster={spelling}").json["node_pools"]] == [
                OTHER
            ]
    assert two.get("/node-pools?cluster=absent").code == "not_found"
    with Client(two.url) as client:
        assert client.node_pools("work", cluster="us-central2/training")[0]["cluster"] == CLUSTER
        with pytest.raises(Ambiguous):
            client.node_pools("work")


def test_an_expired_cluster_is_unchecked_and_still_a_rival(two):
    two.now += TIMING.max_stale
    refresh_only(two, CLUSTER)
    listed = two.get("/node-pools").json
    assert (listed["node_pool_names"], listed["unchecked"][0]["scope"]) == (["work"], OTHER)
    assert two.get("/node-pools/work").code == "ambiguous"
    assert two.get("/node-pools/work?cluster=serving").code == "unavailable"
    assert two.get("/node-pools/absent").code == "unavailable"


def test_a_cluster_denied_from_the_start_does_not_block_a_no(start, emulator, cloud):
    cloud.put_node_pool(CLUSTER, pool())
    cloud.fail(403, project="closed")
    closed = "projects/closed/locations/us-central2/clusters/theirs"
    reply = start(source(emulator.url), source(emulator.url, closed)).refresh().get("/node-pools/absent")
    assert (reply.code, reply.json["unchecked"][0]["scope"]) == ("not_found", closed)


def test_failing_pools_leave_the_tpus_alone(start, emulator, cloud):
    cloud.create(node_name("train"))
    cloud.fail(method=LIST)
    rig = start(cloud_source(emulator.url), source(emulator.url)).refresh()
    assert (rig.get("/node-pools").status, rig.get("/readyz").status) == (503, 200)
    assert (rig.get("/tpus/train/master").status, rig.get("/tpus/absent").status) == (200, 404)
    assert rig.get("/tpus").json["unchecked"] == []


@pytest.mark.parametrize("path", ["/node-pools", "/node-pools/work"])
def test_with_the_source_off_the_404_names_the_flag(start, emulator, path):
    reply = start(cloud_source(emulator.url)).refresh().get(path)
    assert reply.code == "not_found"
    assert "--gke-cluster" in reply.json["detail"]


@pytest.mark.parametrize("rest", ["/a,b", "?cluster=", "?cluster=a&cluster=b", "?zone=us-central2-b"])
def test_a_bad_request_is_refused(rig, rest):
    assert rig.refresh().get(f"/node-pools{rest}").code == "invalid_request"


def test_a_grpc_emulator_is_told_to_use_http(start, emulator, cloud):
    assert "http://" in start(source(emulator.grpc_url)).refresh().get("/node-pools").json["detail"]
    assert not any(cloud.calls().values())


def test_a_discovery_url_that_leads_to_an_emulator_keeps_the_calls_there(start, emulator, cloud):
    cloud.put_node_pool(CLUSTER, pool())
    where = DiscoveryUrl.parse(emulator.url + "/$discovery/rest?version={apiVersion}")
    assert start(NodePoolSource(where, CLUSTER)).refresh().get("/node-pools").json["node_pool_names"] == [
        "work"
    ]
    assert cloud.calls()[GET] == 1


def test_the_flag_turns_the_source_on(emulator, cloud):
    cloud.put_node_pool(CLUSTER, pool())
    with Service(
        "--gke-cluster", f"{PROJECT}/us-central2/training", "--api-endpoint", emulator.url
    ) as service:
        eventually(lambda: service.get("/readyz").status == 200)
        assert service.get("/node-pools").json["node_pool_names"] == ["work"]


def test_the_service_does_not_import_the_source_unasked():
    parts = ("serve.process", "serve.replica", "sources.google.cloud_tpu")
    code = f"import sys, {', '.join(f'tpu_discovery_service.{part}' for part in parts)}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tpu_discovery_service.api.node_pools" in modules
    assert not [
        name
        for name in modules
        if name.startswith("google.cloud.container") or name.endswith("google.node_pools")
    ]

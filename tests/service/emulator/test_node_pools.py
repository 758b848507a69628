"""GKE's node pools, through Google's own client, and Compute Engine's machine types."""

import subprocess
import sys

import grpc
import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import container_v1
from google.cloud.container_v1.services.cluster_manager.transports import ClusterManagerGrpcTransport
from google.protobuf.json_format import ParseError

from tpu_discovery import InvalidRequest, NotFound
from tpu_discovery_service.emulator import demo

CLUSTER = "projects/p/locations/region/clusters/c"
MACHINES = "/compute/v1/projects/p/zones/zone-a/machineTypes"


@pytest.fixture
def pools(emulator, transport):
    if transport == "rest":
        options = {"api_endpoint": emulator.url}
        made = container_v1.ClusterManagerClient(
            transport="rest", credentials=AnonymousCredentials(), client_options=options
        )
    else:
        channel = grpc.insecure_channel(emulator.grpc_url.removeprefix("grpc://"))
        made = container_v1.ClusterManagerClient(transport=ClusterManagerGrpcTransport(channel=channel))
    with made:
        yield lambda cluster=CLUSTER: list(made.list_node_pools(parent=cluster, retry=None).node_pools)


def test_the_demo_has_a_pool_of_each_kind(cloud, pools, http):
    demo.populate(cloud)
    default, gpu, tpu = found = pools(demo.CLUSTER)
    assert (default.name, gpu.name, tpu.name) == ("default-pool", "gpu-pool", "tpu-pool")
    assert gpu.config.accelerators[0].accelerator_count == 8
    assert tpu.placement_policy.tpu_topology == "4x4"
    assert tpu.config.taints[0].effect == container_v1.NodeTaint.Effect.NO_SCHEDULE
    machines = [http("GET", f"{MACHINES}/{pool.config.machine_type}").json() for pool in found]
    assert [each["guestCpus"] for each in machines] == [2, 208, 180]
    assert [each["isSharedCpu"] for each in machines] == [True, False, False]


def test_pools_are_replaced_and_deleted_and_their_cluster_stays(cloud, pools):
    with pytest.raises(exceptions.NotFound, match=f"Not found: {CLUSTER}"):
        pools()
    cloud.put_node_pool(CLUSTER, {"name": "a", "initialNodeCount": 1})
    cloud.put_node_pool(CLUSTER, {"name": "a", "initialNodeCount": 2})
    assert [pool.initial_node_count for pool in pools()] == [2]
    cloud.delete(f"{CLUSTER}/nodePools/a")
    assert pools() == []
    with pytest.raises(NotFound):
        cloud.delete(f"{CLUSTER}/nodePools/a")


@pytest.mark.parametrize(
    ("cluster", "pool"),
    [("c", {"name": "a"}), (CLUSTER, {}), (CLUSTER, {"name": "a", "size": 1}), (CLUSTER, 7)],
)
def test_a_bad_pool_is_refused(cloud, cluster, pool):
    with pytest.raises(InvalidRequest):
        cloud.put_node_pool(cluster, pool)


def test_faults_name_the_api_that_was_called(cloud, pools, http):
    cloud.fail(reason="SERVICE_DISABLED")
    with pytest.raises(exceptions.Forbidden, match="Kubernetes Engine API has not been used"):
        pools()
    assert "Compute Engine API" in http("GET", f"{MACHINES}/e2-medium").json()["error"]["message"]
    assert cloud.calls() == {"ListNodePools": 1, "GetMachineType": 1}


def test_a_malformed_listing_does_not_read_as_empty(cloud, pools):
    cloud.put_node_pool(CLUSTER, {"name": "a"})
    cloud.garble("malformed")
    with pytest.raises((ParseError, exceptions.InternalServerError)):
        pools()


@pytest.mark.parametrize("given", [("gpu", 2), {"guestAcceleratorType": "gpu", "guestAcceleratorCount": 2}])
def test_a_machine_type_can_be_added(cloud, http, given):
    assert http("GET", f"{MACHINES}/z9-big-6").status_code == 404
    cloud.put_machine_type("z9-big-6", guest_cpus=6, accelerators=[given])
    machine = http("GET", f"{MACHINES}/z9-big-6").json()
    assert machine["guestCpus"] == 6
    assert machine["accelerators"] == [{"guestAcceleratorType": "gpu", "guestAcceleratorCount": 2}]


@pytest.mark.parametrize(
    "body",
    [{}, {"guestCpus": 0}, {"guestCpus": 1, "accelerators": 1}, {"guestCpus": 1, "accelerators": [{}]}],
)
def test_a_bad_machine_type_is_refused(http, body):
    assert http("PUT", "/emulator/machineTypes/z9", json=body).status_code == 400
    assert http("GET", f"{MACHINES}/z9").status_code == 404


def test_an_emulator_without_pools_does_not_load_their_library():
    script = (
        "import sys; from tpu_discovery_service.emulator.server import Emulator\n"
        "with Emulator(): print(*sys.modules)"
    )
    assert "container_v1" not in subprocess.check_output([sys.executable, "-c", script], text=True)

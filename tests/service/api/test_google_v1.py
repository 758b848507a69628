"""The routes that an unmodified TensorFlow reads. tests/interop runs the real one against them."""

import pytest

from tests.service.rig import PROJECT, node_name
from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.google.cloud_tpu import CloudTpuSource
from tpu_discovery_service.sources.google.endpoint import DiscoveryUrl

TRAIN = node_name("train")
ENDPOINTS = [{"ipAddress": "192.0.2.9", "port": 8470}, {"ipAddress": "192.0.2.3", "port": 8470}]


@pytest.mark.parametrize("version", ["v1", "v1alpha1"])
def test_the_document_leads_to_the_node(cloud, rig, version):
    cloud.put({"name": TRAIN, "state": "READY", "runtimeVersion": "2.16", "networkEndpoints": ENDPOINTS})
    document = rig.refresh().get(f"/discovery/tpu/{version}").json
    assert document["rootUrl"] == f"{rig.url}/"
    path = document["resources"]["projects"]["resources"]["locations"]["resources"]["nodes"]["methods"][
        "get"
    ]["path"]
    assert rig.get(f"/{path.replace('{+name}', TRAIN)}?alt=json").json == {
        "name": TRAIN,
        "state": "READY",
        "health": "HEALTHY",
        "tensorflowVersion": "2.16",
        "networkEndpoints": ENDPOINTS,
    }


def test_the_root_url_is_each_callers_own(rig):
    for host in ("one.example", "two.example:8400"):
        assert rig.get("/discovery/tpu/v1", headers={"Host": host}).json["rootUrl"] == f"http://{host}/"
    assert rig.get("/discovery/tpu/v1", headers={"Host": "a/b@c"}).status == 400


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"state": "PREEMPTED"}, "PREEMPTED"),
        ({"state": "STOPPED"}, "STOPPED"),
        ({"state": 99, "networkEndpoints": []}, "STATE_UNSPECIFIED"),
        ({"networkEndpoints": [{"port": 8470}, *ENDPOINTS]}, "STATE_UNSPECIFIED"),
    ],
)
def test_a_node_that_cannot_be_used_has_no_endpoints_or_health(cloud, rig, fields, state):
    cloud.put({"name": TRAIN, "state": "READY", "health": "HEALTHY", "networkEndpoints": ENDPOINTS, **fields})
    reply = rig.refresh().get(f"/v1/{TRAIN}")
    assert (reply.status, reply.json["state"]) == (200, state)
    assert not reply.json.keys() & {"networkEndpoints", "health"}


def test_errors_have_googles_shape(cloud, rig):
    assert rig.get(f"/v1/{TRAIN}").json["error"]["status"] == "UNAVAILABLE"
    cloud.create(node_name("trains"))
    error = rig.refresh().get(f"/v1/{TRAIN}").json["error"]
    assert (error["code"], error["status"]) == (404, "NOT_FOUND")
    assert "Did you mean trains?" in error["message"]
    assert rig.get(f"/v1/{TRAIN}%20").json["error"]["status"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("path", ["/discovery/{api}/{apiVersion}", "/discovery/tpu/v1"])
def test_the_service_refuses_its_own_document(rig, path):
    with pytest.raises(SourceError, match="would ask itself"):
        CloudTpuSource(DiscoveryUrl.parse(rig.url + path), PROJECT, None).read(20)

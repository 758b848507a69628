"""The real kube-apiserver accepts a Pod made with each fragment."""

import subprocess
import textwrap

import pytest
import yaml

from tests.running import COMMAND, Service, eventually
from tpu_discovery_service.emulator.server import Emulator

POD = """\
apiVersion: v1
kind: Pod
metadata: {name: pasted}
spec:
  containers:
  - name: main
    image: example.invalid/train
"""


@pytest.fixture(scope="module")
def demo():
    with Service("--demo") as service:
        yield service


def check_fragment(apiserver, service, name):
    """Paste the fragment, and the limit that its comment suggests, and return the stored container."""
    (pool,) = eventually(lambda: service.get(f"/node-pools/{name}").json.get("node_pools"))
    command = [COMMAND, "node-pools", name, "--pod-spec", "--url", service.url]
    fragment = subprocess.check_output(command, text=True)
    limit = fragment.partition("give a container: ")[2]
    pod = yaml.safe_load(POD + textwrap.indent(limit, "    ") + textwrap.indent(fragment, "  "))
    path = f"/api/v1/namespaces/{apiserver.new_namespace()}/pods?fieldValidation=Strict"
    spec = apiserver.call("POST", path, pod)["spec"]
    assert spec["nodeSelector"] == pool["node_selector"]
    for toleration in pool["tolerations"]:
        assert {key: value for key, value in toleration.items() if value} in spec["tolerations"]
    return spec["containers"][0]


@pytest.mark.parametrize(
    ("name", "resources"),
    [("default-pool", []), ("gpu-pool", ["nvidia.com/gpu"]), ("tpu-pool", ["google.com/tpu"])],
)
def test_each_demo_pool(apiserver, demo, name, resources):
    assert list(check_fragment(apiserver, demo, name)["resources"].get("limits", {})) == resources


def test_text_that_yaml_would_read_as_something_else(apiserver):
    values = ("true", "no", "null", "010", "1e3", "2026-01-01", "")
    taints = [{"key": value or "empty", "value": value, "effect": "NO_EXECUTE"} for value in values]
    with Emulator() as emulator:
        pool = {"name": "on", "config": {"machineType": "e2-medium", "taints": taints}}
        emulator.cloud.put_node_pool("projects/p/locations/us-central2-b/clusters/c", pool)
        with Service("--gke-cluster", "p/us-central2-b/c", "--api-endpoint", emulator.url) as service:
            assert check_fragment(apiserver, service, "on")["name"] == "main"

"""Real torchrun on CPU, one for each worker."""

import pytest

from tests.interop.cluster import EXAMPLES, PROGRAMS, Cluster, free_ports
from tests.interop.machine import tool


@pytest.fixture
def cluster(tmp_path):
    with Cluster("torch", tmp_path) as running:
        yield running


def test_torchrun_on_two_nodes_starts_a_process_for_each_chip(cluster):
    cluster.create("train", "127.0.0.3", "127.0.0.2", accelerator_type="v4-16")
    (port,) = free_ports(1)
    command = (tool("torch", "torchrun"), EXAMPLES / "torch_all_reduce.py")
    jobs = cluster.exec_on_each(
        2, "train", "--coordinator-port", port, "--", *command, GLOO_SOCKET_IFNAME="lo"
    )
    for rank, job in enumerate(jobs):
        assert all(f"process {4 * rank + local} of 8: sum 36" in job.ends() for local in range(4))


def test_the_client_never_imports_torch(cluster):
    job = cluster.start(cluster.python, PROGRAMS / "import_the_rest.py")
    assert {"tpu_discovery._cli", "torch"} & set(job.ends().split()) == {"tpu_discovery._cli"}

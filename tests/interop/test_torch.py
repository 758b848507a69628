"""Real torchrun on CPU, one for each worker."""

import pytest

from tests.interop.cluster import EXAMPLES, PROGRAMS, Cluster, assert_shows, free_ports
from tests.interop.machine import tool


@pytest.fixture
def cluster(tmp_path):
    with Cluster("torch", tmp_path) as running:
        yield running


def test_the_guide_shows_the_example():
    assert_shows("pytorch.md", "torch_all_reduce.py")


def test_torchrun_on_two_nodes_finishes_an_all_reduce(cluster):
    cluster.create("train", "127.0.0.3", "127.0.0.2")
    (port,) = free_ports(1)
    command = (tool("torch", "torchrun"), "--nproc-per-node", 2, EXAMPLES / "torch_all_reduce.py")
    jobs = cluster.exec_on_each(
        2, "train", "--coordinator-port", port, "--", *command, GLOO_SOCKET_IFNAME="lo"
    )
    for rank, job in enumerate(jobs):
        assert all(f"process {2 * rank + local} of 4: sum 10" in job.ends() for local in (0, 1))


def test_the_client_never_imports_torch(cluster):
    job = cluster.start(cluster.python, PROGRAMS / "import_the_rest.py")
    assert {"tpu_discovery._cli", "torch"} & set(job.ends().split()) == {"tpu_discovery._cli"}

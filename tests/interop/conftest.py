import pytest

from tests.interop.cluster import Cluster
from tests.interop.job_rig import JobRig
from tests.interop.kube import ApiServer
from tests.interop.machine import commit_checkout
from tests.interop.sshd import Hosts


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    commit_checkout(folder)
    return folder


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture
def rig(tmp_path):
    with Hosts(tmp_path / "hosts") as hosts, Cluster("jax", tmp_path) as cluster:
        yield JobRig(cluster, hosts)

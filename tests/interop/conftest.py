import pytest

from tests.interop.kube import ApiServer
from tests.interop.machine import commit_checkout


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    commit_checkout(folder)
    return folder


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server

import pytest

from tests.interop.machine import commit_checkout


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    commit_checkout(folder)
    return folder

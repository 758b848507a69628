"""What every test shares: an environment from which nothing can reach Google."""

import contextlib
import os
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_SCRUBBED = ("TPU_", "KUBE", "CLOUD_TPU_", "MEGASCALE_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_")
_PUBLIC_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
_CLOSED_PORT = "127.0.0.1:9"

# Not in a fixture: google-auth reads these as it is imported, while the tests are collected.
os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST=_CLOSED_PORT, GCE_METADATA_IP=_CLOSED_PORT)


def pytest_configure():
    """gRPC's fork handlers can abort a child that has a `preexec_fn`. No program inherits the setting."""
    with contextlib.suppress(ImportError), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        import grpc  # which the client's own environment lacks

        grpc.insecure_channel("127.0.0.1:0").close()  # it reads its settings here, and connects to nothing


@pytest.fixture(scope="session", autouse=True)
def _closed_world(tmp_path_factory):
    """Hide the machine's TPU variables and credentials, from the tests and the programs they start."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_SCRUBBED):
                patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CLOUDSDK_CONFIG", str(tmp_path_factory.mktemp("gcloud")))
        _hide_ssh_folder(patch, tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("bin"))
        yield


def _hide_ssh_folder(patch, home, programs):
    """Give the tests a home with its own .ssh. The rest is linked, since pip and git need their settings."""
    for each in Path.home().glob("*"):
        if each.name != ".ssh":
            (home / each.name).symlink_to(each)
    (home / ".ssh").mkdir()
    # With these, `create` makes no key, and does the same in every test.
    (home / ".ssh/google_compute_engine").touch(0o600)
    (home / ".ssh/google_compute_engine.pub").write_text(_PUBLIC_KEY)
    patch.setenv("HOME", str(home))
    patch.delenv("SSH_AUTH_SOCK", raising=False)
    if ssh := shutil.which("ssh"):  # it finds its config by the account's home, whatever HOME says
        (programs / "ssh").write_text(f'#!/bin/sh\nexec {shlex.quote(ssh)} -F /dev/null "$@"\n')
        (programs / "ssh").chmod(0o755)
        patch.setenv("PATH", str(programs), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def _own_state_dir(tmp_path_factory, monkeypatch):
    """A port may be reused, and then one test's saved listing would answer in another."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache" / os.urandom(8).hex()))

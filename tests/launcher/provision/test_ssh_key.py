"""`create` lets in the user and the key that `run` will offer."""

import json
import os

import pytest

from tests.launcher.provision.rig import CREATE, QUEUE, A, path

pytestmark = pytest.mark.parametrize("rig", ["rest"], indirect=True)
PUBLIC = "ssh-ed25519 AAAAKEY"


@pytest.fixture
def key(tmp_path, monkeypatch):
    """Where gcloud's key would be. ssh and ssh-keygen are stand-ins."""
    (tmp_path / "bin").mkdir()
    for name, script in {
        "ssh": "echo user configured",
        "ssh-keygen": f'for f; do :; done; [ "$1" = -y ] && exec echo {PUBLIC}; '
        f"echo >$f; echo {PUBLIC} c >$f.pub",
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".ssh/google_compute_engine"


@pytest.mark.parametrize("command", [CREATE, QUEUE], ids=["plain", "queued"])
def test_a_missing_key_is_made_and_added_to_those_given(rig, key, command):
    status, _, errors = rig.run(*command, "--zone", A, "--metadata", "ssh-keys=bob:ssh-rsa AAAABOB bob\n")
    assert (status, str(key) in errors) == (0, True)
    assert rig.cloud.get(path(A))["metadata"]["ssh-keys"].split("\n") == [
        "bob:ssh-rsa AAAABOB bob",
        f"configured:{PUBLIC} configured",
    ]
    assert sorted(os.listdir(key.parent)) == [key.name, f"{key.name}.pub"]


@pytest.mark.parametrize(
    "flags", [("--dry-run",), ("--no-ssh-key",), ("--repair-timeout=0",), ("--ssh-user=a:b",)]
)
def test_no_key_is_made_unless_it_is_sent(rig, key, flags):
    assert "ssh-keys" not in rig.run(*CREATE, "--zone", A, *flags).output
    assert not key.parent.exists()


def test_an_existing_key_is_kept_even_without_its_public_half(rig, key):
    key.parent.mkdir()
    key.write_text("private")
    shown = json.loads(rig.run(*CREATE, "--zone", A, "--ssh-user", "ada", "--dry-run").output)
    assert shown["requests"][0]["node"]["metadata"]["ssh-keys"] == f"ada:{PUBLIC} ada"
    assert (os.listdir(key.parent), key.read_text()) == ([key.name], "private")


def test_a_private_key_is_never_sent(rig, key):
    key.parent.mkdir()
    for each in (key, key.with_suffix(".pub")):
        each.write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n")
    status, _, errors = rig.run(*CREATE, "--zone", A)
    assert (status, "--no-ssh-key" in errors, "SECRET" in errors, rig.cloud.calls()) == (2, True, False, {})

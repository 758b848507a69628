"""What is settled before anything is called."""

import json

import pytest

from tests.provision.rig import BOTH, CREATE, DELETE, A, B, path
from tpu_discovery import _cli

pytestmark = pytest.mark.parametrize("rig", ["rest"], indirect=True)


def test_a_dry_run_prints_each_zones_request(rig):
    flags = ("--network", "lab-net", "--range", "192.0.2.8/29", "--description", "ours", "--label", "a=b")
    status, output, _ = rig.run(*CREATE, *BOTH, *flags, "--preemptible", "--dry-run")
    node = {
        "acceleratorType": "v4-32",
        "runtimeVersion": "base",
        "description": "ours",
        "cidrBlock": "192.0.2.8/29",
        "labels": {"a": "b"},
        "networkConfig": {"network": "lab-net", "enableExternalIps": True},
        "schedulingConfig": {"preemptible": True},
    }
    assert (status, rig.cloud.calls()) == (0, {})
    assert json.loads(output)["requests"] == [
        {"parent": f"projects/lab/locations/{zone}", "nodeId": "trainer", "node": node} for zone in (A, B)
    ]


def test_internal_ips_leaves_out_external_addresses(rig):
    output = rig.run(*CREATE, "--zone", A, "--internal-ips", "--subnetwork", "inner", "--dry-run").output
    assert json.loads(output)["requests"][0]["node"]["networkConfig"] == {"subnetwork": "inner"}


@pytest.mark.parametrize("from_variable", [False, True])
def test_a_dry_run_needs_no_credentials_and_no_terminal(rig, capsys, monkeypatch, from_variable):
    monkeypatch.setenv("TPU_DISCOVERY_API_ENDPOINT", rig.url if from_variable else "")
    assert _cli.main([*DELETE, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "endpoint": rig.url if from_variable else "https://tpu.googleapis.com:443",
        "method": "DeleteNode",
        "requests": [{"name": path(A)}],
    }


@pytest.mark.parametrize(
    "flags",
    [
        ("--zone", A),
        ("--zone", "-"),
        ("--project", "a/b"),
        ("--version", ""),
        ("--network", ""),
        ("--range", "192.0.2.9/29"),
        ("--range", "192.0.2.8"),
        ("--label", "team"),
        ("--label", "Team=a"),
        ("--label", "a=1", "--label", "a=2"),
        ("--description", "x" * 513),
        ("--description", "\udcff"),
        ("--spot", "--preemptible"),
        ("--timeout", "0"),
        ("--timeout", "nan"),
        ("--api-endpoint", ""),
        ("--api-endpoint", "ftp://127.0.0.1:9"),
    ],
)
def test_a_bad_flag_is_named(rig, flags):
    status, output, errors = rig.run(*CREATE, "--zone", A, "--dry-run", *flags)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert flags[0] in errors


def test_delete_takes_one_zone(rig):
    assert (rig.run(*DELETE, "--zone", B, "--yes").status, rig.cloud.calls()) == (2, {})


def test_missing_credentials_are_exit_7(rig):
    status, _, errors = rig.run(*CREATE, "--zone", A, "--api-endpoint", "https://127.0.0.1:9")
    assert status == 7
    assert "gcloud auth application-default login" in errors
    assert errors.endswith("Nothing was created.\n")

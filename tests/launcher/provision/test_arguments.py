"""What is settled before anything is called."""

import json
import uuid
from unittest.mock import ANY

import pytest

from tests.launcher.provision.rig import BOTH, CREATE, DELETE, QUEUE, A, B, path, queued
from tpu_discovery import _cli

pytestmark = pytest.mark.parametrize("rig", ["rest"], indirect=True)


def test_a_dry_run_prints_each_zones_request(rig):
    flags = ("--network", "lab-net", "--range", "192.0.2.8/29", "--description", "ours", "--label", "a=b")
    status, output, _ = rig.run(*CREATE, *BOTH, *flags, "--preemptible", "--no-ssh-key", "--dry-run")
    node = {
        "metadata": {"tpu-discovery-request-id": ANY},
        "acceleratorType": "v4-32",
        "runtimeVersion": "base",
        "description": "ours",
        "cidrBlock": "192.0.2.8/29",
        "labels": {"a": "b", "created-by": "ada"},
        "networkConfig": {"network": "lab-net", "enableExternalIps": True},
        "schedulingConfig": {"preemptible": True},
    }
    assert (status, rig.cloud.calls()) == (0, {})
    assert json.loads(output)["requests"] == [
        {"parent": f"projects/lab/locations/{zone}", "nodeId": "trainer", "node": node} for zone in (A, B)
    ]


def test_a_queued_dry_run_prints_each_zones_request(rig):
    flags = ("--spot", "--replace", "--service-account", "job@lab.example", "--label", "a=b", "--dry-run")
    shown = json.loads(rig.run(*QUEUE, *BOTH, *flags, "--no-ssh-key").output)
    assert (shown["method"], rig.cloud.calls()) == ("CreateQueuedResource", {})
    for zone, request in zip((A, B), shown["requests"], strict=True):
        parent, request_id = f"projects/lab/locations/{zone}", str(uuid.UUID(request["requestId"]))
        node = {
            "acceleratorType": "v4-32",
            "runtimeVersion": "base",
            "labels": {"a": "b", "created-by": "ada"},
            "metadata": {"tpu-discovery-request-id": ANY},
            "networkConfig": {"enableExternalIps": True},
            "serviceAccount": {"email": "job@lab.example"},
        }
        assert request == {
            "parent": parent,
            "queuedResourceId": "trainer",
            "requestId": request_id,
            "queuedResource": {
                "spot": {},
                "tpu": {"nodeSpec": [{"parent": parent, "nodeId": "trainer", "node": node}]},
            },
        }


def dry_run(rig, *flags):
    return json.loads(rig.run(*CREATE, "--zone", A, "--dry-run", *flags).output)["requests"][0]


def test_slices_are_named_after_the_request(rig):
    (several,) = dry_run(rig, "--queued", "--slices", "3")["queuedResource"]["tpu"]["nodeSpec"]
    (one,) = dry_run(rig, "--queued", "--slices", "1")["queuedResource"]["tpu"]["nodeSpec"]
    assert several["multisliceParams"] == {"nodeCount": 3, "nodeIdPrefix": "trainer"}
    assert one["nodeId"] == "trainer"


def test_reserved_capacity_is_asked_for_as_gcloud_does(rig):
    assert dry_run(rig, "--reserved")["node"]["schedulingConfig"] == {"reserved": True}
    resource = dry_run(rig, "--reserved", "--queued")["queuedResource"]
    assert resource["reservationName"] == f"projects/lab/locations/{A}/reservations/-"


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("6h", {"validUntilDuration": "21600s"}),
        ("90", {"validUntilDuration": "90s"}),
        ("1h30m", {"validUntilDuration": "5400s"}),
        ("2999-01-02T03:04:05+02:00", {"validUntilTime": "2999-01-02T01:04:05Z"}),
        ("2999-01-02 03:04", {"validUntilTime": "2999-01-02T03:04:00Z"}),
    ],
)
def test_valid_until_takes_a_duration_or_a_time(rig, text, policy):
    assert dry_run(rig, "--queued", "--valid-until", text)["queuedResource"]["queueingPolicy"] == policy


def test_a_dry_run_of_delete_queued_shows_that_it_takes_the_nodes_too(rig):
    shown = json.loads(rig.run(*DELETE, "--queued", "--dry-run").output)
    assert shown["requests"] == [{"name": queued(A), "force": True}]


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
        ("--reserved", "--spot"),
        ("--service-account", "trainer"),
        ("--preemptible", "--queued"),
        ("--slices", "2"),
        ("--slices", "0", "--queued"),
        ("--slices", "2", "--queued", "--range", "192.0.2.8/29"),
        ("--valid-until", "6h"),
        *(
            ("--valid-until", text, "--queued")
            for text in ("", "0s", "-1", "nan", "inf", "1893456000", "soon", "2020-01-02T03:04:05Z")
        ),
        ("--timeout", "0"),
        ("--repair-timeout", "-1"),
        ("--tags", "web,Db"),
        ("--metadata", "no-value"),
        ("--metadata", "a=1,a=2"),
        ("--metadata", "a=\udcff"),
        ("--metadata", "tpu-discovery-request-id=mine"),
        ("--metadata", f"a={'x' * 200_000},b={'x' * 200_000},c={'x' * 200_000}"),
        ("--metadata-from-file", "a=/no/such/file"),
        ("--startup-script", "/dev/zero"),
        ("--startup-script", "/dev/null", "--metadata", "startup-script=true"),
        ("--data-disk", "data"),
        ("--data-disk", "source=data,mode=ro"),
        ("--data-disk", "source=data,size=1"),
        ("--data-disk", f"source=projects/lab/zones/{B}/disks/data"),
        ("--reservation", "ours"),
        ("--reservation", "ours", "--queued", "--spot"),
        ("--reservation", f"projects/lab/locations/{B}/reservations/ours", "--queued"),
        ("--timeout", "nan"),
        ("--api-endpoint", ""),
        ("--api-endpoint", "ftp://127.0.0.1:9"),
    ],
    ids=lambda flags: ascii(" ".join(flags))[:60],
)
def test_a_bad_flag_is_named(rig, flags):
    status, output, errors = rig.run(*CREATE, "--zone", A, "--dry-run", *flags)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert flags[0] in errors


def test_metadata_tags_disks_and_a_reservation_reach_each_zone(rig, tmp_path):
    (tmp_path / "keys").write_text("ada:ssh-ed25519 KEY\n")
    flags = (
        *("--metadata", "a=1,list=x,y", "--metadata", "url=http://h/?q=1"),
        *("--metadata-from-file", f"ssh-keys={tmp_path}/keys", "--tags", "web,db", "--tags", "ssh"),
        *("--data-disk", "source=data,mode=read-only", "--reservation", "ours", "--no-ssh-key"),
    )
    for zone, request in zip(
        (A, B), json.loads(rig.run(*QUEUE, *BOTH, *flags, "--dry-run").output)["requests"], strict=True
    ):
        resource = request["queuedResource"]
        node = resource["tpu"]["nodeSpec"][0]["node"]
        del node["metadata"]["tpu-discovery-request-id"]
        assert node["metadata"] == {
            "a": "1",
            "list": "x,y",
            "url": "http://h/?q=1",
            "ssh-keys": "ada:ssh-ed25519 KEY\n",
        }
        assert node["tags"] == ["web", "db", "ssh"]
        assert node["dataDisks"] == [{"sourceDisk": f"projects/lab/zones/{zone}/disks/data", "mode": 2}]
        assert resource["reservationName"] == f"projects/lab/locations/{zone}/reservations/ours"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_start_up_script_reads_alike_however_it_was_saved(rig, tmp_path, encoding, newline):
    script = "#!/bin/sh\necho caf\u00e9, a=b\n"
    (tmp_path / "up, a=b.sh").write_text(script, encoding, newline=newline)
    assert rig.run(*CREATE, "--zone", A, "--startup-script", f"{tmp_path}/up, a=b.sh").status == 0
    assert rig.cloud.get(path(A))["metadata"]["startup-script"] == script


@pytest.mark.parametrize(
    ("login", "flags", "label"),
    [
        ("CORP\\Ada.L", (), "corp_ada_l"),
        ("a" * 70, (), "a" * 63),
        ("ada", ("--label", "created-by=ci"), "ci"),
    ],
)
def test_the_maker_is_a_valid_label(rig, monkeypatch, login, flags, label):
    monkeypatch.setenv("LOGNAME", login)
    assert dry_run(rig, *flags)["node"]["labels"] == {"created-by": label}


@pytest.mark.parametrize("first", range(3))
def test_the_project_and_zones_come_from_variables(rig, monkeypatch, first):
    for index, name in enumerate(("TPU_DISCOVERY_PROJECT", "GOOGLE_CLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")):
        monkeypatch.setenv(name, "" if index < first else "lab" if index == first else "other")
    monkeypatch.setenv("TPU_DISCOVERY_ZONE", f"{B}, {A}")
    assert (rig.run("create", "trainer", *CREATE[4:]).status, rig.zones()) == (0, [B])
    assert rig.run("delete", "trainer", "--yes", "--zone", A).status == 3
    assert rig.run("delete", "trainer", "--yes", "--project", "other").status == 3
    assert (rig.run("delete", "trainer", "--yes").status, rig.zones()) == (0, [])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TPU_DISCOVERY_PROJECT": "lab"}, "Give --zone"),
        ({"TPU_DISCOVERY_PROJECT": "lab,other", "TPU_DISCOVERY_ZONE": A}, "TPU_DISCOVERY_PROJECT"),
        ({"TPU_DISCOVERY_PROJECT": "lab", "TPU_DISCOVERY_ZONE": "a/b"}, "TPU_DISCOVERY_ZONE"),
    ],
)
def test_a_place_that_is_unclear_is_refused(rig, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for command in (("create", "trainer", *CREATE[4:]), ("delete", "trainer", "--dry-run")):
        status, _, errors = rig.run(*command)
        assert (status, words in errors, rig.cloud.calls()) == (2, True, {})


def test_missing_credentials_are_exit_7(rig, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between google-auth's tries of the closed port
    status, _, errors = rig.run(*CREATE, "--zone", A, "--api-endpoint", "https://127.0.0.1:9")
    assert status == 7
    assert "gcloud auth application-default login" in errors
    assert errors.endswith("Nothing was created.\n")

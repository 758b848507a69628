"""`tpu-discovery emulator`, as a process."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from tests.service.emulator.fleet import ZONE, name
from tpu_discovery_service.emulator.command import exposure_warning

COMMAND = [
    str(Path(sys.executable).with_name("tpu-discovery")),
    *("emulator", "--bind", "127.0.0.1:0", "--grpc-bind", "127.0.0.1:0"),
]


@contextmanager
def running(*flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *flags], text=True, **pipes) as process:
        try:
            rest, rpc = process.stdout.readline(), process.stdout.readline()
            assert rpc.startswith("gRPC grpc://127.0.0.1:"), process.stderr.read()
            yield process, rest.split()[1]
        finally:
            process.kill()


def nodes(url, project):
    return requests.get(f"{url}/v2/projects/{project}/locations/-/nodes", timeout=30).json().get("nodes", [])


def refusal(*flags):
    done = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "has_nodes", "stop"), [((), True, signal.SIGINT), (("--empty",), False, signal.SIGTERM)]
)
def test_it_serves_until_a_signal_and_ends_quietly(flags, has_nodes, stop):
    with running(*flags) as (process, url):
        assert bool(nodes(url, "demo-project")) == has_nodes
        process.send_signal(stop)
        assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)


def test_fleet_files_in_both_formats_and_versions(tmp_path):
    new = {"name": name("a"), "state": "STOPPED", "createTime": "2026-01-02T03:04:05.123456789Z"}
    (tmp_path / "v2.json").write_text(json.dumps([new | {"fieldOfTheFuture": 1}]))
    (tmp_path / "v1.yaml").write_text(
        f"---\nname: {name('b')}\nipAddress: 192.0.2.9\nport: '8470'\ntensorflowVersion: '2.3'\n"
    )
    old = {"name": name("b"), "state": "READY", "runtimeVersion": "2.3"}
    with running("--fleet", tmp_path / "v2.json", "--fleet", tmp_path / "v1.yaml") as (_, url):
        assert nodes(url, "p") == [
            new,
            old | {"networkEndpoints": [{"ipAddress": "192.0.2.9", "port": 8470}]},
        ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[\n{"name":', "line 2: the JSON stops short"),
        ("---\nname: short\n", "entry 1 (short): 'short' is not a node's name"),
        (f"name: {name('a')}\n---\nname: {name('a')}\n", "entry 2 (a): '" + name("a") + "' is also at"),
    ],
)
def test_a_bad_fleet_file_is_refused_with_its_line_or_entry(tmp_path, text, words):
    (tmp_path / "fleet").write_text(text)
    assert f"fleet, {words}" in refusal("--fleet", tmp_path / "fleet")


@pytest.mark.parametrize("address", ["8401", "127.0.0.1", "127.0.0.1:65536", "::1:0"])
def test_a_bad_address_is_refused(address):
    assert "Give HOST:PORT" in refusal("--bind", address)


def test_a_new_node_gets_the_addresses_given():
    with running("--empty", "--addresses", "127.0.0.3,127.0.0.2") as (_, url):
        body = {"acceleratorType": "v4-16", "runtimeVersion": "base"}
        assert requests.post(f"{url}/v2/{ZONE}/nodes?nodeId=a", json=body, timeout=30).ok
        (node,) = nodes(url, "p")
    assert [each["ipAddress"] for each in node["networkEndpoints"]] == ["127.0.0.3", "127.0.0.2"]
    assert "'127.0.0' is not an IP address" in refusal("--addresses", "127.0.0.2,127.0.0")


def test_a_busy_port_is_refused(emulator):
    assert "already in use" in refusal("--grpc-bind", emulator.grpc_url.removeprefix("grpc://"))


def test_only_a_host_beyond_loopback_is_warned_of():
    assert not any(map(exposure_warning, ["127.0.0.1", "127.0.0.2", "::1", "localhost"]))
    assert all("no access control" in exposure_warning(host) for host in ["0.0.0.0", "::", "example.com"])


def test_loading_the_command_imports_nothing_heavy():
    script = "import sys, tpu_discovery_service.emulator.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"flask", "grpc", "google.protobuf", "yaml"} & set(loaded)

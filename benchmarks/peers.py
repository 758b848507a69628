"""Consul and nginx, holding the same four endpoints as the service."""

import getpass
import grp
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.running import eventually, fetch

from .processes import Running, free_port, running

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
CATALOG = "/v1/catalog/service/tpu"
KEY = "/v1/kv/tpu"


def program(name: str) -> Path:
    return TOOLS / name / "bin" / name


def versions() -> list[str]:
    asked = (("consul", "version"), ("etcd", "--version"), ("nginx", "-v"), ("wrk", "-v"))
    ran = (
        subprocess.run([program(n), flag], capture_output=True, text=True, check=False) for n, flag in asked
    )
    return [(each.stdout + each.stderr).splitlines()[0].partition(" Copyright")[0] for each in ran]


@contextmanager
def consul(body: bytes) -> Iterator[Running]:
    port = free_port()
    settings = {
        "disable_update_check": True,
        # By default Consul refuses more than 200 connections from one address.
        "limits": {"http_max_conns_per_client": 100_000},
        "performance": {"raft_multiplier": 1},
        "ports": {"http": port, "dns": -1, "grpc": -1}
        | {name: free_port() for name in ("server", "serf_lan", "serf_wan")},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "consul.json").write_text(json.dumps(settings))
        # Not -dev, which logs every request and indents its JSON.
        flags = ["-server", "-bootstrap", "-bind=127.0.0.1", "-client=127.0.0.1", f"-data-dir={folder}/data"]
        command = [program("consul"), "agent", *flags, f"-config-file={folder}/consul.json"]
        with running(command, port, "/v1/catalog/nodes") as agent:
            eventually(lambda: fetch(agent.url, KEY, method="PUT", body=body).status == 200)
            for worker in range(4):
                register(agent, worker, f"192.0.2.{2 + worker}")
            yield agent


def register(agent: Running, worker: int, address: str) -> None:
    """A catalog entry with no check, so that nothing dials the address."""
    entry = {"Node": f"worker-{worker}", "Address": address, "Service": {"Service": "tpu", "Port": 8470}}
    assert fetch(agent.url, "/v1/catalog/register", method="PUT", body=json.dumps(entry)).status == 200


@contextmanager
def nginx(body: bytes) -> Iterator[Running]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        Path(folder, "nginx.conf").write_text(
            f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
            f"daemon off; master_process off; pid {folder}/pid; events {{ worker_connections 4096; }}"
            f"http {{ access_log off; default_type application/json; {paths}"
            f"server {{ listen 127.0.0.1:{port}; return 200 '{body.decode()}'; }} }}"
        )
        command = [program("nginx"), "-p", folder, "-e", "stderr", "-c", f"{folder}/nginx.conf"]
        with running(command, port, "/") as server:
            yield server

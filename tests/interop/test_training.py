"""The training guide's own lines: the emulator, real sshd and JAX, and a preemption in mid-run."""

import os
import re
import shlex
from pathlib import Path

import pytest

from tests.interop.cluster import PROGRAMS, Job, variables
from tests.interop.machine import ROOT, tool
from tests.interop.sshd import Hosts
from tests.running import COMMAND, eventually
from tpu_discovery import NotFound
from tpu_discovery_service.emulator.server import Emulator

FIRST, SECOND = "us-east1-d", "us-east5-b"
ADDRESSES = {
    FIRST: [f"127.0.0.{n}" for n in (24, 22, 25, 23)],
    SECOND: [f"127.0.0.{n}" for n in (29, 26, 28, 27)],
}


def path(zone, kind):
    return f"projects/my-project/locations/{zone}/{kind}/train"


def assert_nothing_in(cloud, zone):
    for kind in ("nodes", "queuedResources"):
        with pytest.raises(NotFound):
            cloud.get(path(zone, kind))


def test_the_job_finishes_on_a_new_tpu(tmp_path):
    guide = (ROOT / "docs/training.md").read_text()
    train, delete, *_ = re.findall(r"^```sh\n(.*?)^```$", guide, re.MULTILINE | re.DOTALL)
    bucket = tmp_path / "bucket"
    bucket.mkdir()
    python = shlex.join(map(str, (tool("jax", "python"), PROGRAMS / "gloo_on_loopback.py")))
    (bucket / "python").write_text(f'#!/bin/sh\nexec {python} "$@" {shlex.quote(str(bucket))}\n')
    (bucket / "python").chmod(0o755)

    with Emulator() as emulator, Hosts(tmp_path / "hosts") as hosts:
        cloud, machines = emulator.cloud, {}
        for zone, addresses in ADDRESSES.items():
            cloud.set_addresses(addresses, zone=zone)
            own = {"PATH": f"{bucket}:{os.defpath}", "JAX_PLATFORMS": "cpu"}
            machines[zone] = [hosts.start(address, shell="/bin/sh", **own) for address in addresses]
            for machine in machines[zone]:
                (machine.home / "train.py").symlink_to(PROGRAMS / "resumable_sum.py")

        def shell(name, script):
            env = variables(
                PATH=f"{Path(COMMAND).parent}:{hosts.path}", TPU_DISCOVERY_API_ENDPOINT=emulator.url
            )
            job = Job(["sh", "-ec", script], env, tmp_path / name)
            hosts.callback(job.stop)
            return job

        cloud.stock_out(SECOND)
        job = shell("train", train)
        job.says("train-w3: step 5: sum 10")
        assert_nothing_in(cloud, SECOND)

        cloud.stock_out(FIRST)
        cloud.restock(SECOND)
        for machine in machines[FIRST]:
            machine.switch_off()
        cloud.preempt(path(FIRST, "nodes"))
        saved = int((bucket / "step").read_text())
        job.says(f"train-w3: step {saved + 5}: sum 10")
        (bucket / "finish").touch()

        starts = re.findall(r"^train-w\d: from step (\d+)$", job.ends(), re.MULTILINE)
        assert starts[:4] == ["0"] * 4
        assert len(starts) == 8
        assert min(map(int, starts[4:])) >= saved >= 4
        assert job.output.count(": finished\n") == 4
        assert "Restart 1 of 10." in job.errors
        assert (
            f"still billed, until you run `tpu-discovery delete train --project my-project --zone {SECOND}`"
            in job.errors
        )
        eventually(lambda: not any(machine.processes() for machine in machines[SECOND]))
        assert_nothing_in(cloud, FIRST)

        shell("delete", delete).ends()
        assert_nothing_in(cloud, SECOND)

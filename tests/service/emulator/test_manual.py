"""The examples in docs/emulator.md. Most check themselves, with `assert`, `curl -f` or `grep`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.running import COMMAND
from tpu_discovery_service.emulator import demo

MANUAL = Path(__file__).parents[3] / "docs" / "emulator.md"


def examples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_first_example_stops_its_job_on_the_preemption():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        emulator, service = (f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other))
    script = examples("sh")[0].replace("127.0.0.1:8401", emulator)
    script = script.replace("emulator &", f"emulator --bind {emulator} --grpc-bind 127.0.0.1:0 &")
    env = os.environ | {
        "PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}",
        "TPU_DISCOVERY_BIND": service,
        "TPU_DISCOVERY_URL": f"http://{service}",
    }
    command = ["bash", "-c", f"trap 'kill $(jobs -p); wait' EXIT\n{script}"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "preempted" in done.stderr.lower()) == (5, True), done.stderr


def test_the_other_shell_examples_run(emulator):
    demo.populate(emulator.cloud)
    for example in examples("sh")[1:]:
        run("sh", "-ec", example.replace("http://127.0.0.1:8401", emulator.url))


def test_the_python_examples_run():
    for example in examples("python"):
        run(sys.executable, "-c", example)

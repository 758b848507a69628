"""The examples in docs/emulator.md. Each holds its own checks, as `assert`, `curl -f` or `grep`."""

import re
import subprocess
import sys
from pathlib import Path

from tpu_discovery_service.emulator import demo

MANUAL = Path(__file__).parents[2] / "docs" / "emulator.md"


def examples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_shell_examples_run(emulator):
    demo.populate(emulator.cloud)
    for example in examples("sh"):
        run("sh", "-ec", example.replace("http://127.0.0.1:8401", emulator.url))


def test_the_python_examples_run():
    for example in examples("python"):
        run(sys.executable, "-c", example)

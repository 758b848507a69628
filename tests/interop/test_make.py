"""What a newcomer types in a fresh clone."""

import os
import subprocess
import sys

import pytest

from tests.interop.machine import demo_master, environment, run, tool
from tests.running import Service, eventually


@pytest.fixture
def clone(repository, tmp_path):
    run("git", "clone", repository, "a clone", cwd=tmp_path)
    return tmp_path / "a clone"


def test_make_demo_sets_up_and_answers(clone):
    env = environment(TPU_DISCOVERY_BIND="127.0.0.1:0", PYTHON=sys.executable)
    service = Service(command=("make", "demo"), bind=None, env=env, cwd=clone)
    try:
        # Installing can take longer than Service waits for a start.
        eventually(lambda: service.events("listening") or service.process.poll() is not None, timeout=600)
        with service:
            assert demo_master(service).endswith(":8470\n")
    finally:
        service.stop()

    assert not (clone / ".venv/bin/pytest").exists()
    assert run("git", "status", "--porcelain", cwd=clone) == ""
    assert "install" not in run("make", "--dry-run", "demo", cwd=clone)
    os.utime(clone / "requirements.txt")
    assert "install" in run("make", "--dry-run", "demo", cwd=clone)


def test_an_old_python_is_refused_with_the_fix(clone):
    env = environment(TPU_DISCOVERY_BIND="127.0.0.1:0", PYTHON=str(tool("python3.9")))
    done = subprocess.run(["make", "demo"], cwd=clone, env=env, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "needs Python 3.11 or later" in done.stderr
    assert "PYTHON=" in done.stderr
    assert not (clone / ".venv").exists()

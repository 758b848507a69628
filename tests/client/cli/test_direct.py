"""What the client alone knows of `--direct`. tests/launcher/test_direct.py runs it."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("line", ["list", "master demo", "wait demo --wait 0.1"])
def test_with_no_service_the_error_offers_serve_and_direct(cli, line):
    status, _, errors = cli(*line.split())
    assert status == 6
    assert all("`tpu-discovery serve`" in each and "--direct" in each for each in errors.splitlines())


def test_direct_is_not_offered_for_the_history(cli):
    errors = cli("events")[2]
    assert ("`tpu-discovery serve`" in errors, "--direct" in errors) == (True, False)


def test_the_client_alone_says_how_to_get_the_full_package(program):
    # -S leaves out site-packages.
    command = [sys.executable, "-S", "-m", "tpu_discovery", "list", "--direct", "--compute"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "Install tpu-discovery" in done.stderr) == (2, True)

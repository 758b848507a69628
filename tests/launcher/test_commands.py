"""What holds for every verb of the launcher."""

import subprocess
import sys


def test_help_loads_every_verb_and_none_of_googles_libraries():
    line = [sys.executable, "-X", "importtime", "-m", "tpu_discovery", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert {"create", "delete", "run", "ssh"} < set(done.stdout.split())
    assert "tpu_discovery_launcher.commands.spec_flags" in loaded
    assert [name for name in loaded if name.startswith(("google.", "grpc"))] == []

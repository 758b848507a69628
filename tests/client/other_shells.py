"""Completion in zsh and fish. `make test-interop` installs them, and runs this file by name."""

import subprocess

from tests.client.cli import test_completion
from tests.client.cli.test_completion import KEYSTROKES, tab_through

folder = test_completion.folder


def test_tab_completes_in_zsh(folder):
    assert tab_through("zsh", ["-f"], "bindkey -e; autoload compinit; compinit -D -u; ", folder) == KEYSTROKES


def test_fish_completes(folder):
    def completed(typed):
        script = f"tpu-discovery completion fish | source; complete -C 'tpu-discovery {typed}'"
        command = ["fish", "--no-config", "-c", script]
        found = subprocess.check_output(command, cwd=folder, text=True, stdin=subprocess.DEVNULL).splitlines()
        words = typed.split()
        return " ".join([*words[:-1], *([each.split("\t")[0] for each in found] or words[-1:])])

    assert {typed: completed(typed) for typed in KEYSTROKES} == KEYSTROKES

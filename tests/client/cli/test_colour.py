"""Colour appears only on a terminal that wants it, and changes nothing else."""

import re
import subprocess

import pytest

from tests.client.stand_ins import described, listed, problem, tpu
from tests.client.terminals import Terminal

FLEET = listed(tpu(name="ready"), tpu(status="not_ready"), tpu(status="gone"), tpu(status="\x1b[2J"))
COLOURED = re.compile(r"\x1b\[(\d+)m(\w+)\x1b\[0m")


@pytest.fixture
def shown(program, setenv):
    setenv({"TERM": "xterm", "NO_COLOR": ""})

    def run(*arguments, **streams):
        with Terminal(program, *arguments, **streams) as terminal:
            return terminal.rest()

    return run


@pytest.mark.parametrize(
    ("line", "behaviour", "colours"),
    [
        ("list", FLEET, [("32", "ready"), ("33", "not_ready"), ("31", "gone")]),
        ("list --json", FLEET, []),
        ("describe demo", described(), [("32", "ready")]),
        ("master demo", problem(410, "gone"), [("31", "error")]),
    ],
    ids=range(4),
)
def test_only_statuses_are_coloured_and_columns_stay(shown, cli, serve, line, behaviour, colours):
    arguments = [*line.split(), "--url", serve(behaviour).url]
    text = shown(*arguments)
    assert COLOURED.findall(text) == colours
    assert COLOURED.sub(r"\2", text) == "".join(cli(*arguments)[1:])


@pytest.mark.parametrize("variables", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_colour_can_be_refused(shown, setenv, variables):
    assert COLOURED.search(shown("doctor", "demo"))
    setenv(variables)
    assert "\x1b" not in shown("doctor", "demo")


def test_each_stream_is_judged_by_itself(shown, tmp_path):
    with (tmp_path / "report").open("w") as report:
        assert COLOURED.findall(shown("doctor", "demo", stdout=report)) == [("31", "error")]
    assert "\x1b" not in (tmp_path / "report").read_text()
    assert COLOURED.search(shown("doctor", "demo", stderr=subprocess.DEVNULL))

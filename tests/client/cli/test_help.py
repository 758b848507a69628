"""`--help`: every built-in command has examples, and they parse."""

import re
import shlex

import pytest

from tpu_discovery._cli.main import BUILT_IN, build_parser, main


@pytest.fixture
def help_for(capsys):
    def show(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        return capsys.readouterr().out

    return show


def parse(line):
    """The arguments of the `tpu-discovery` command in a line of shell."""
    words = shlex.split(re.search(r"tpu-discovery ([^)>|&#]*)", line)[1].replace('"$@"', "--list"))
    build_parser(words[0])[0].parse_args(words)
    return words


@pytest.mark.parametrize("command", BUILT_IN)
def test_each_command_has_examples_that_parse(help_for, command):
    lines = help_for(command).partition("\nexamples:\n")[2].splitlines()
    examples = [line for line in lines if line and not line.startswith("  #")]
    assert len(examples) >= 2
    assert {parse(line)[0] for line in examples} == {command}


def test_the_overview_groups_every_command_and_says_how_to_start(help_for):
    text = help_for()
    grouped = text.partition("more commands:")[0]
    assert set(BUILT_IN) <= set(re.findall(r"^  ([a-z-]+)  ", grouped, re.MULTILINE))
    assert ["list"] in map(parse, re.findall(r"^  tpu-discovery .*", text, re.MULTILINE))
    assert max(map(len, text.splitlines())) < 80

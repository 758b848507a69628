"""The READMEs and docs/ are true.

- A `console` block is run in one shell. Each `$ ` command is followed by its output, where `...` matches
  anything and spacing is free. A command may fail only if the output shown has "error:" in it.
- A `python` block is run, as a doctest if it has `>>>`. The blocks of a page share names and a folder.
- An `sh` block is not run, but its `tpu-discovery` commands must parse and its make targets exist.
  tests/interop/test_training.py runs the training guide's.

Port 8400 of this machine stands for the demo, and port 9 for a service that is down.
"""

import doctest
import inspect
import os
import re
import shlex
import socket
import subprocess
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import tpu_discovery
from tests.running import COMMAND, Service, eventually
from tpu_discovery import Client, InvalidRequest
from tpu_discovery._cli.main import build_parser

ROOT = Path(__file__).parents[2]
MANUAL = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "benchmarks/README.md",
    "clients/python/README.md",
    "tests/faults/README.md",
    *MANUAL,
]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(text):
    return [(language, textwrap.dedent(body)) for _, language, body in FENCE.findall(text)]


def pages_with(*languages):
    return [page for page in PAGES if any(kind in languages for kind, _ in blocks((ROOT / page).read_text()))]


def run_console(block):
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
    assert block.startswith("$ "), f"a console block starts with a command:\n{block}"
    script = "set -o pipefail\n" + "".join(rf"{command}printf '\0%s\0' $?" + "\n" for command, _ in steps)
    shell = subprocess.run(
        ["bash", "-c", f"exec 2>&1\n{script}"], input="", stdout=subprocess.PIPE, text=True, check=False
    )
    parts = shell.stdout.split("\0")
    assert len(parts) == 2 * len(steps) + 1, f"the shell ended early:\n{shell.stdout}"
    for (command, shown), output, status in zip(steps, parts[:-1:2], parts[1::2], strict=True):
        report = f"$ {command}{output}\nexited with {status}; the page shows:\n{shown}"
        assert doctest.OutputChecker().check_output(shown, output, LOOSELY), report
        assert status == "0" or "error:" in shown, report


def run_python(block, names):
    if ">>>" not in block:
        exec(block, names)
        return
    example, report = doctest.DocTestParser().get_doctest(block, names, "example", None, 0), []
    doctest.DocTestRunner(verbose=False, optionflags=LOOSELY).run(
        example, out=report.append, clear_globs=False
    )
    assert not report, "".join(report)
    names.update(example.globs)


def commands_in(block):
    """The words of each simple command, without leading variables or what follows a redirection."""
    for line in block.replace("\\\n", " ").splitlines():
        if not re.search(r"\b(tpu-discovery|make)\b", line):
            continue
        for inner in re.findall(r"\$\(([^()]*)\)", line):
            yield from commands_in(inner)
        lexer = shlex.shlex(re.sub(r"\$\([^()]*\)|\d(?=>)", "", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word and not word.strip("();<>|&"):
                yield words
                words = []
            elif words or not re.match(r"\w+=", word):
                words.append(word)


def check_shell(block):
    targets = re.findall(r"^([a-z][a-z-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *arguments in filter(None, commands_in(block)):
        if program == "make":
            assert {word for word in arguments if "=" not in word} <= set(targets)
        elif Path(program).name == "tpu-discovery" and arguments != ["--version"]:
            parser, _ = build_parser("--help")
            try:
                parser.parse_args(arguments)
            except SystemExit as stop:
                if stop.code:
                    raise


def prose(path):
    return FENCE.sub("", path.read_text())


def manual_words():
    return {word for page in MANUAL for word in re.findall(r"[\w-]+", (ROOT / page).read_text())}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def demo():
    with Service("--demo") as service:
        eventually(lambda: service.get("/readyz").status == 200)
        yield service


@pytest.fixture
def localize(demo, tmp_path, monkeypatch):
    """Set up a reader's terminal, and return what points a page's addresses at this test's ports."""
    (tmp_path / ".curlrc").write_text("silent\nshow-error\n")  # on a terminal there is no progress meter
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(TPU_DISCOVERY_URL=demo.url, CURL_HOME=str(tmp_path), PATH=path, no_proxy="*")
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        ports = {"8400": urlsplit(demo.url).port, "9": down.getsockname()[1]}
        yield lambda text: re.sub(
            r"(?:localhost|127\.0\.0\.1):(8400|9)\b", lambda match: f"127.0.0.1:{ports[match[1]]}", text
        )
    os.environ.clear()  # examples set variables too
    os.environ.update(before)


# The emulator's page needs an emulator, and is run by the tests in tests/service/emulator.
@pytest.mark.parametrize(
    "page", [page for page in pages_with("console", "python") if page != "docs/emulator.md"]
)
def test_examples_give_the_output_shown(page, localize):
    names = {}
    for language, block in blocks(localize((ROOT / page).read_text())):
        if language == "console":
            run_console(block)
        elif language == "python":
            run_python(block, names)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_that_cannot_run_here_exist(page):
    for language, block in blocks((ROOT / page).read_text()):
        if language == "sh":
            check_shell(block)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    path = ROOT / page
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)", prose(path))):
        if not link.scheme:
            target = path.parent / unquote(link.path) if link.path else path
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_has_no_example_that_is_not_run():
    assert "README.md" in pages_with("console")
    unrun = [block for kind, block in blocks((ROOT / "README.md").read_text()) if kind == "sh"]
    lines = [line.partition("#")[0].strip() for line in "".join(unrun).splitlines()]
    assert lines == ["make demo", ". .venv/bin/activate"]  # tests/interop/test_make.py runs the first


def test_the_readme_links_to_every_page():
    contents = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert sorted(re.findall(r"\]\((docs/[\w-]+\.md)", contents)) == MANUAL


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_the_manual_links_to_each_example_and_does_not_repeat_it(example):
    manual = "".join((ROOT / page).read_text() for page in MANUAL)
    assert f"](../examples/{example})" in manual
    longest = max((ROOT / "examples" / example).read_text().split("\n\n")[1:], key=len)
    assert longest.strip() not in manual


def test_the_manual_names_every_metric(demo):
    served = re.findall(r"^# TYPE tpu_discovery_(\w+)", demo.get("/metrics").text, re.MULTILINE)
    metrics = {name for name in served if not name.endswith("_created")}  # prometheus_client adds those
    assert "chips" in metrics
    assert metrics - set(re.findall(r"\w+", (ROOT / "docs/monitoring.md").read_text())) == set()


def test_every_flag_is_documented():
    usage = subprocess.check_output([COMMAND, "serve", "--help"], text=True).partition("\n\n")[0]
    flags = set(re.findall(r"--[a-z-]+", usage))
    assert "--project" in flags
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/configuration.md").read_text()))


def test_the_manual_names_every_command_and_its_flags():
    _, commands = build_parser("--help")
    usage = " ".join(command.format_usage() for command in commands.choices.values())
    names = {*commands.choices, *re.findall(r"--[a-z-]+", usage)}
    assert {"create", "--since"} <= names
    assert names - manual_words() == set()


def test_the_manual_names_the_clients_classes_methods_and_arguments():
    methods = {name: each for name, each in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"}
    arguments = {name for each in (Client, *methods.values()) for name in inspect.signature(each).parameters}
    names = {*tpu_discovery.__all__, *methods, *arguments} - {"self", "__version__"}
    assert names - manual_words() == set()


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (run_console, "$ A=1\n$ echo $A \\\n  2 3\n1 ... 3\n", "$ echo 1\n1\n$ echo 2\n3\n"),
        (run_console, "$ tpu-discovery nonsense\n...error: ...\n", "$ tpu-discovery nonsense\n...\n"),
        (lambda block: run_python(block, {}), ">>> 1 + 1\n2\n", ">>> 1 + 1\n3\n"),
        (check_shell, "A=1 make demo PYTHON=python3  # comment\n", "cd x && make nonsense\n"),
        (check_shell, "tpu-discovery serve \\\n --demo 2> log &\n", "A=1 tpu-discovery serve --nonsense\n"),
        (check_shell, 'A="$(tpu-discovery master x)"\n', 'A="$(tpu-discovery nonsense x)"\n'),
    ],
)
def test_a_wrong_example_is_caught(check, right, wrong, localize):
    check(right)
    with pytest.raises((AssertionError, InvalidRequest)):
        check(wrong)

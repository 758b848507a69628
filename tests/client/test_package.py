"""The client package alone, in processes that see no other package."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tpu_discovery
from tests.client.stand_ins import answer, listed, tpu

PLUGIN = """
from tpu_discovery import Gone

def add_command(commands):
    parser = commands.add_parser("greet", help="say hello")
    parser.add_argument("how", choices=["return", "fail", "exit"])
    parser.set_defaults(run=run)

def run(args):
    if args.how == "fail":
        raise Gone("It is\\ngone.")
    if args.how == "exit":
        raise SystemExit(9)
    return 8
"""


@pytest.fixture
def start(tmp_path):
    shutil.copytree(Path(tpu_discovery.__file__).parent, tmp_path / "tpu_discovery")

    def start_python(*arguments, **settings):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **settings}
        return subprocess.Popen([sys.executable, "-S", "-E", *arguments], cwd=tmp_path, text=True, **streams)

    return start_python


@pytest.fixture
def run(start):
    return lambda *arguments, **settings: finish(start("-m", "tpu_discovery", *arguments, **settings))


@pytest.fixture
def _plugins(tmp_path):
    (tmp_path / "greeting.py").write_text(PLUGIN)
    (metadata := tmp_path / "greeting-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
    entries = "greet = greeting:add_command\nbroken = absent:add_command\nmaster = absent:add_command\n"
    (metadata / "entry_points.txt").write_text(f"[tpu_discovery.commands]\n{entries}")


def finish(process):
    output, errors = process.communicate()
    return process.returncode, output, errors


def test_the_public_surface_is_pinned():
    errors = {"InvalidRequest", "Denied", "NotFound", "Ambiguous", "NotReady", "Gone", "Unavailable"}
    rest = {"Client", "Change", "Resolution", "Description", "TpuList", "NodePoolList", "DiscoveryError"}
    rest |= {"Events", "Cancelled", "Summary", "Worker", "Event", "Status", "EventType", "Framework"}
    assert set(tpu_discovery.__all__) == errors | rest | {"__version__"}
    assert public(tpu_discovery) == errors | rest
    assert public(tpu_discovery.Client()) == {
        "resolve",
        "master",
        "endpoints",
        "cluster_spec",
        "whoami",
        "env",
        "describe",
        "list",
        "node_pools",
        "watch",
        "events",
        "report",
        "close",
    }
    assert public(tpu_discovery.Events) == {"gaps"}
    assert public(tpu_discovery.Change) == {"status", "lost", "resolution", "error"}
    assert public(tpu_discovery.Client().resolve("local")) == {
        *("name", "master", "endpoints", "hosts", "slices", "cluster_spec"),
        *("origin", "generation", "age", "stale", "ordered"),
    }


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_a_command_needs_only_the_standard_library(run, serve):
    assert run("master", "demo", "--url", serve(answer()).url) == (0, "grpc://192.0.2.9:8470\n", "")


def test_version(run):
    assert run("--version") == (0, f"tpu-discovery {tpu_discovery.__version__}\n", "")


@pytest.mark.parametrize("command", ["serve", "emulator", "create", "delete"])
def test_the_services_commands_say_what_to_install(run, command):
    status, output, errors = run(command, "--demo")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert "needs the full package" in errors


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize(
    ("how", "status", "errors"),
    [("return", 8, ""), ("exit", 9, ""), ("fail", 5, "tpu-discovery: error: It is gone.\n")],
)
def test_another_package_adds_a_command(run, how, status, errors):
    assert run("greet", how) == (status, "", errors)


@pytest.mark.usefixtures("_plugins")
@pytest.mark.parametrize(("command", "status", "cause"), [("greet", 2, "how"), ("broken", 1, "'absent'")])
def test_an_added_command_fails_on_one_line(run, command, status, cause):
    result, _, errors = run(command)
    assert (result, errors.count("\n"), cause in errors) == (status, 1, True)


@pytest.mark.usefixtures("_plugins")
def test_help_lists_every_command_that_loads(run):
    status, output, errors = run("--help")
    assert (status, "say hello" in output, "cluster-spec" in output) == (0, True, True)
    assert errors.startswith("tpu-discovery: warning: `broken` cannot be loaded")
    assert errors.count("\n") == 1


@pytest.mark.parametrize("arguments", [["master", "local"], ["list", "--help"]])
def test_a_closed_pipe_is_quiet(run, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert run(*arguments, stdout=pipe) == (141, None, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line(run):
    with open("/dev/full", "w") as full:
        status, _, errors = run("master", "local", stdout=full)
    assert (status, errors.count("\n"), "Cannot write" in errors) == (1, 1, True)


def test_an_ascii_terminal_gets_escapes(start, serve, setenv):
    setenv({"LC_ALL": "C"})
    url = serve(listed(tpu(project="é"))).url
    status, output, _ = finish(start("-X", "utf8=0", "-m", "tpu_discovery", "list", "--url", url))
    assert (status, r"\xe9" in output.split()) == (0, True)


def test_ctrl_c_is_quiet(start, serve):
    asked = threading.Event()
    service = serve(lambda connection, stop: (asked.set(), stop.wait()))
    # A shell starts background jobs, and so perhaps this test, with SIGINT ignored.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from tpu_discovery._cli import main; sys.exit(main())"
    )
    process = start("-c", code, "list", "--url", service.url, "--timeout", "60")
    assert asked.wait(60)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "")


LOADED = """
import json, sys
{}
ours = {{name: each for name, each in sys.modules.items() if name.startswith("tpu_discovery")}}
print(json.dumps([sorted(sys.modules), sum(len(open(each.__file__).readlines()) for each in ours.values())]))
"""


def loaded_by(start, code):
    """The modules that the code loads, and the lines in ours."""
    status, output, errors = finish(start("-c", LOADED.format(code)))
    assert status == 0, errors
    return json.loads(output.splitlines()[-1])


def test_a_look_up_loads_little_and_nothing_of_launching_watching_or_the_command_line(start, serve):
    url = serve(answer()).url
    modules, lines = loaded_by(start, f"import tpu_discovery; tpu_discovery.Client({url!r}).master('demo')")
    assert [
        name for name in modules if re.search(r"\._(cli|watch|worker|jobs)\b|\.terminal|argparse", name)
    ] == []
    assert lines < 4000


def test_a_command_loads_no_other_command(start, serve):
    line = ["master", "demo", "--url", serve(answer()).url]
    modules, _ = loaded_by(start, f"from tpu_discovery._cli import main; assert main({line!r}) == 0")
    slow = r"\._(watch|worker|jobs)|\.commands\.|importlib\.metadata|urllib\.request"
    assert [name for name in modules if re.search(slow, name)] == ["tpu_discovery._cli.commands.master"]

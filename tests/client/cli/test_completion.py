"""Completion: what is suggested, and that bash takes it."""

import pytest

from tests.client.stand_ins import hang, listed, problem, reply, tpu
from tests.client.terminals import Terminal

FLEET = listed(tpu(name="train-a"), tpu(name="train-b"), tpu(name="eval"), tpu(name="e$(touch x)"))
# What is typed before Tab, and the line after it.
KEYSTROKES = {
    "clu": "cluster-spec",
    "gre": "greet",
    "greet --mood h": "greet --mood happy",
    "list --acc": "list --accelerator-type",
    "list --status not": "list --status not_ready",
    "list --status=not": "list --status=not_ready",
    "master e": "master eval",
    "master train-a,t": "master train-a,train-b",
    "master --ca-file cert": "master --ca-file certificates.pem",
    "master --ca-file=cert": "master --ca-file=certificates.pem",
    "master cert": "master cert",
}
PLUGIN = """
def add_command(commands):
    commands.add_parser("greet").add_argument("--mood", choices=["happy", "sad"])
"""


@pytest.fixture
def suggest(cli, serve, setenv):
    setenv({"TPU_DISCOVERY_URL": serve(FLEET).url})

    def words(line):
        status, output, errors = cli("__complete", line)
        assert (status, errors) == (0, "")
        return [each.split(" ")[0] for each in output.splitlines()]

    return words


@pytest.fixture
def folder(tmp_path, program, serve, setenv):
    """A user's folder, in which `python -m` also finds a plugin."""
    (tmp_path / "certificates.pem").touch()
    (tmp_path / "greeting.py").write_text(PLUGIN)
    (metadata := tmp_path / "greeting-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tpu_discovery.commands]\ngreet = greeting:add_command\n")
    setenv({"TPU_DISCOVERY_URL": serve(FLEET).url, "HOME": str(tmp_path), "TERM": "dumb"})
    return tmp_path


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("w", ["wait", "watch", "whoami"]),
        ("--v", ["--version"]),
        ("targets ", ["prometheus", "ansible", "ssh-config"]),
        ("targets --port 22 s", ["ssh-config"]),
        ("targets ansible --ho", ["--host"]),
        ("env --framework t", ["torch", "tensorflow"]),
        ("master --allow ", ["unhealthy", "not_ready"]),
        ("master --port ", []),
        ("master ", ["train-a", "train-b", "eval"]),
        ("doctor --json train-a t", ["train-b"]),
        ("master 'ev", ["eval"]),
        ("exec eval -- python ", [":files"]),
        ("nonsense ", []),
        ("--version ", []),
        ("master --url=nonsense ", []),
    ],
)
def test_suggestions_come_from_the_parser_and_the_service(suggest, line, words):
    assert suggest(f"tpu-discovery {line}") == suggest(f"A=1 tpu-discovery {line}") == words


def test_names_come_from_the_service_and_place_on_the_line(suggest, serve):
    service = serve(listed(tpu(name="other")))
    assert suggest(f"tpu-discovery describe --url {service.url} --zone=z ") == ["other"]
    pool = {"name": "pool", "tolerations": [], "node_selector": {"a": "b"}}
    service.behaviour = reply(200, {"node_pools": [pool], "unchecked": []})
    assert suggest(f"tpu-discovery node-pools --url {service.url} ") == ["pool"]
    assert service.targets == ["/tpus?zone=z", "/node-pools"]


@pytest.mark.parametrize("behaviour", [hang, problem(401, "unauthenticated"), None], ids=range(3))
def test_a_failing_service_is_met_with_silence(suggest, serve, dead_url, behaviour):
    assert suggest(f"tpu-discovery master --url {serve(behaviour).url if behaviour else dead_url} ") == []


def tab_through(shell, options, before, folder):
    """The line that each of KEYSTROKES becomes."""
    lines = {}
    with Terminal(shell, *options, "-i", cwd=folder) as terminal:
        terminal.type(f'{before}eval "$(tpu-discovery completion {shell})"; PS1=prompt$((1+1)):\n')
        for typed in KEYSTROKES:
            terminal.expect("prompt2:")
            terminal.type(f"tpu-discovery {typed}\t\x01echo line$((1+1)): \n")  # Ctrl-A: the line's start
            lines[typed] = terminal.expect(r"line2: tpu-discovery (.*)\r\n")[1]
    return lines


def test_tab_completes_in_bash(folder):
    assert tab_through("bash", ["--norc", "--noprofile"], "", folder) == KEYSTROKES

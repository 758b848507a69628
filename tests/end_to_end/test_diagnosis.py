"""`targets` and `doctor` against a real `serve` process."""

import json

import pytest

from tests.running import Service, eventually, fetch
from tpu_discovery._cli import main

TOKEN = "a-long-and-secret-token-0123456789"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("access") / "tokens"
    tokens.write_text(f"{TOKEN}\n")
    with Service("--demo", "--token-file", tokens) as service:
        eventually(lambda: settled(service))
        yield service


def settled(service):
    scopes = fetch(service.url, "/scopes", headers=AUTHORIZED).json["scopes"]
    return all(scope["freshness"] == "fresh" for scope in scopes)


@pytest.fixture
def cli(demo, capsys, monkeypatch):
    monkeypatch.setenv("TPU_DISCOVERY_URL", demo.url)
    monkeypatch.setenv("TPU_DISCOVERY_TOKEN", TOKEN)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.mark.parametrize("program", ["prometheus", "ansible", "ssh-config"])
@pytest.mark.parametrize("kind", ["v4-32", "no-such-type"])
def test_targets_prints_the_routes_answer(demo, cli, program, kind):
    sent = fetch(demo.url, f"/targets/{program}?accelerator_type={kind}&port=22", headers=AUTHORIZED).text
    assert cli("targets", program, "--accelerator-type", kind, "--port", "22") == (0, sent, "")
    assert ("demo-v4-32" in sent) == (kind == "v4-32")


def test_each_ansible_host_has_its_variables(cli):
    hosts = json.loads(cli("targets", "ansible", "--list", "--user", "me")[1])["_meta"]["hostvars"]
    name, variables = hosts.popitem()
    assert json.loads(cli("targets", "ansible", "--host", name, "--user", "me")[1]) == variables


@pytest.mark.parametrize(
    ("name", "token", "status", "verdict"),
    [
        ("demo-v4-32", TOKEN, 0, "The service gives 4 workers"),
        ("no-such-tpu", TOKEN, 3, "the token works"),
        ("demo-v4-32", "a-wrong-token", 7, "Check TPU_DISCOVERY_TOKEN"),
    ],
)
def test_doctor_reports_on_the_service(cli, monkeypatch, name, token, status, verdict):
    monkeypatch.setenv("TPU_DISCOVERY_TOKEN", token)
    result, output, errors = cli("doctor", name)
    assert (result, verdict in output, token in output + errors) == (status, True, False)

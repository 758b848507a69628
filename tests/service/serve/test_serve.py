"""`tpu-discovery serve` as a process: flags, logs and signals."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from tests.running import COMMAND, Service, eventually
from tests.service.rig import OTHER_ZONE, PROJECT, ZONE, node_name
from tpu_discovery._cli import main
from tpu_discovery_service.serve import logs
from tpu_discovery_service.serve.command import FLAGS


@pytest.fixture
def inventory(tmp_path):
    path = tmp_path / "tpus.json"
    path.write_text(json.dumps([{"name": "filed", "networkEndpoints": [{"ipAddress": "192.0.2.5"}]}]))
    return path


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Runs `serve` in this process. It must end before it would start a worker."""

    def run(*flags, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        status = main(["serve", *flags])
        output, errors = capsys.readouterr()
        assert (status, output, errors.count("\n")) == (2, "", 1), errors
        return errors

    monkeypatch.setattr(logs, "configure", lambda: pytest.fail("the service was about to start"))
    return run


def refusal_of_a_process(*flags):
    ended = subprocess.run(
        [COMMAND, "serve", *flags], capture_output=True, text=True, check=False, timeout=60
    )
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1), ended.stderr
    return ended.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--project, --compute, --inventory, --kubeconfig, --in-cluster or --demo"),
        ("--demo --zone us-central2-b", "Add --project"),
        ("--project My/Project", "project's id"),
        ("--project p --zone us-central2", "one zone"),
        ("--demo --refresh soon", "--refresh 'soon'"),
        ("--demo --refresh 0", "seconds from"),
        ("--demo --refresh nan", "seconds from"),
        ("--demo --refresh 1h30", "90 or 1h30m"),
        ("--demo --history-days 0h", "days above 0"),
        ("--demo --refresh 400", "Make --max-stale the greater"),
        ("--demo --bind 8400", "HOST:PORT"),
        ("--demo --bind 127.0.0.1:99999", "HOST:PORT"),
        ("--demo --bind 0.0.0.0:0", "--token-file or --allow-network"),
        ("--demo --api-endpoint ftp://127.0.0.1", "https://HOST"),
        ("--demo --api-discovery-url http://127.0.0.1/{version}", "{apiVersion}"),
        ("--demo --api-endpoint http://127.0.0.1:1 --api-discovery-url http://127.0.0.1:1", "Give one"),
        ("--inventory no-such-file", "no such file"),
        ("--demo --token-file no-such-file", "no such file"),
        ("--demo --allow-network 192.0.2.1/24", "no host bits"),
        ("--demo --allow-network 192.0.2.0/24 --allow-unauthenticated", "contradicts"),
        ("--demo --identity http://192.0.2.1", "http:// on loopback"),
        ("--demo --identity http://127.0.0.1:9 --audience a", "both --audience and --allow-caller"),
        ("--demo --identity http://127.0.0.1:9 --audience a --allow-caller *", "would let in strangers"),
        ("--demo --allow-caller a", "Add --identity"),
        (f"--demo --tls-cert {__file__}", "go together"),
        (f"--demo --tls-cert {__file__} --tls-key {__file__}", "PEM certificate"),
        ("--demo --colour", "--colour"),
    ],
)
def test_a_bad_flag_gets_one_line(refusal, flags, words):
    assert words in refusal(*flags.split())


def test_every_length_of_time_is_a_number_or_a_duration():
    lengths = {"SECONDS": [90, 5400], "DAYS": [90, 1 / 16]}
    flags = [flag for flag in FLAGS if flag.metavar in lengths]
    assert {flag.metavar for flag in flags} == lengths.keys()
    for flag in flags:
        assert [flag.parse("90"), flag.parse("1h30m")] == lengths[flag.metavar], flag.name


def test_a_bad_variable_is_named(refusal):
    assert "TPU_DISCOVERY_DEMO 'maybe'" in refusal(TPU_DISCOVERY_DEMO="maybe")


def test_a_cluster_with_no_project_names_its_flag_and_its_variable(refusal):
    line = refusal(TPU_DISCOVERY_GKE_CLUSTER="us-central2/main")
    assert "'us-central2/main', in --gke-cluster or TPU_DISCOVERY_GKE_CLUSTER" in line


def test_a_busy_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in refusal_of_a_process(
            "--demo", "--bind", f"127.0.0.1:{busy.getsockname()[1]}"
        )


def test_a_broken_file_that_is_the_only_source_gets_one_line(inventory):
    inventory.write_text('[{"name": ')
    assert "tpus.json" in refusal_of_a_process("--inventory", str(inventory), "--bind", "127.0.0.1:0")


def test_a_file_that_is_the_only_source_is_opened_and_warned_of_once(inventory):
    """A second source would parse the file again, and answer "still loading" meanwhile."""
    inventory.write_text(inventory.read_text().replace("filed", node_name("filed")))  # it has no state
    counting = """if True:
        import sys
        from tpu_discovery._cli import main
        from tpu_discovery_service.sources import inventory

        def open_sources(values, original=inventory.open_sources):
            print('{"event": "opened"}', file=sys.stderr, flush=True)
            return original(values)

        inventory.open_sources = open_sources
        sys.exit(main())
    """
    with Service("--inventory", inventory, command=(sys.executable, "-c", counting, "serve")) as service:
        eventually(lambda: service.events("scope_loaded"))
        assert service.get("/tpus/filed/hosts").text == "192.0.2.5\n"
    assert (len(service.events("opened")), len(service.events("inventory_no_state"))) == (1, 1)


def test_sources_combine_and_flags_outrank_variables(emulator, cloud, inventory):
    cloud.create(node_name("one"))
    cloud.create(node_name("two", OTHER_ZONE, "another"))
    cloud.create(node_name("unlisted", "us-east1-d"))
    env = os.environ | {
        "TPU_DISCOVERY_PROJECT": f"{PROJECT}, another",
        "TPU_DISCOVERY_ZONE": "us-east1-d",
        "TPU_DISCOVERY_API_ENDPOINT": emulator.url,
        "TPU_DISCOVERY_PORT": "tcp://192.0.2.1:8400",  # Kubernetes injects this
    }
    with Service("--zone", ZONE, "--zone", OTHER_ZONE, "--inventory", inventory, env=env) as service:
        eventually(lambda: len(service.events("scope_loaded")) == 11)
        assert [tpu["name"] for tpu in service.get("/tpus").json["tpus"]] == ["filed", "one", "two"]


def test_the_discovery_variable_overrides_the_flag(emulator, cloud):
    cloud.create(node_name("train"))
    env = os.environ | {"TPU_API_DISCOVERY_URL": emulator.url + "/discovery/{api}/{apiVersion}"}
    with Service("--project", PROJECT, "--api-discovery-url", f"{emulator.url}/wrong", env=env) as service:
        assert eventually(lambda: service.get("/tpus/train/master").status == 200)


def test_each_change_and_outage_is_logged_once(emulator, cloud):
    train = node_name("train")
    steps = [
        (lambda: eventually(lambda: len(service.events("scope_loaded")) == 2), "scope_loaded"),
        (lambda: cloud.create(train), "tpu_appeared"),
        (lambda: cloud.update(train, createTime="2030-01-01T00:00:00Z"), "tpu_replaced"),
        (lambda: cloud.preempt(train), "tpu_changed"),
        (lambda: cloud.delete(train), "tpu_removed"),
        (lambda: cloud.fail(503, method="ListNodes"), "scope_failed"),
        (cloud.heal, "scope_recovered"),
    ]
    with Service("--project", PROJECT, "--api-endpoint", emulator.grpc_url, "--refresh", 0.02) as service:
        for act, event in steps:
            act()
            eventually(lambda event=event: service.events(event))
    logged = [json.loads(line) for line in service.lines]
    of_nodes = [line["event"] for line in logged if line.get("scope") == f"projects/{PROJECT}/locations/-"]
    assert of_nodes == [event for _, event in steps]
    assert service.events("tpu_changed")[0]["state"] == "PREEMPTED"


def test_on_a_terminal_logs_are_text_and_a_hang_up_ends_the_service(inventory):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [COMMAND, "serve", "--inventory", inventory, "--bind", "127.0.0.1:0"], stderr=theirs
    )
    os.close(theirs)
    try:
        with open(ours) as terminal:
            line = next(line for line in terminal if "Serving on" in line)
            process.send_signal(signal.SIGHUP)
            assert process.wait(30) == 0
    finally:
        process.terminate()
        process.wait(30)
    assert " INFO    Serving on http://127.0.0.1:" in line


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_service_cleanly(number):
    with Service("--demo") as service:
        assert service.get("/tpus/demo-v4-32/master").text.startswith("grpc://192.0.2.")
        service.process.send_signal(number)
        assert service.process.wait(30) == 0
    assert {json.loads(line)["severity"] for line in service.lines} == {"INFO"}


@pytest.mark.parametrize("how", ["the worker dies", "HUP"])
def test_gunicorn_starts_a_new_worker_on_the_same_port(inventory, how):
    with Service("--inventory", inventory) as service:
        if how == "HUP":
            service.process.send_signal(signal.SIGHUP)
        else:
            os.kill(service.events("listening")[0]["pid"], signal.SIGKILL)
        eventually(lambda: len(service.events("listening")) == 2)
        assert service.events("listening")[1]["url"] == service.url
        assert service.get("/tpus/filed/master").status == 200

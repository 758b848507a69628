"""Real TensorFlow on CPU: its own resolver, our subclass, and servers started by `exec`."""

import ast
import contextlib
import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.interop.cluster import EXAMPLES, PROGRAMS, PROJECT, ZONE, Cluster, free_ports, variables
from tests.interop.machine import run, tool

ADDRESSES = ["192.0.2.9", "192.0.2.2", "192.0.2.5"]
ENDPOINTS = [f"{address}:8470" for address in ADDRESSES]
OURS = "import tensorflow as tf\nfrom tpu_discovery.tensorflow import TPUClusterResolver\n"
SHOW = "print(resolver.master())\nprint(resolver.cluster_spec().as_dict())\n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster("tensorflow", tmp_path_factory.mktemp("tensorflow")) as running:
        running.create("train", *ADDRESSES)
        running.create("lost", "192.0.2.7")
        running.preempt("lost")
        yield running


@contextlib.contextmanager
def console(env, *absent):
    command = [tool("tensorflow", "python"), PROGRAMS / "tensorflow_console.py", *absent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=variables(**env), text=True, **pipes) as process:

        def send(code, **added):
            print(json.dumps({"code": code, "env": added}), file=process.stdin, flush=True)
            return SimpleNamespace(**json.loads(process.stdout.readline()))

        try:
            yield send
        finally:
            process.kill()


@pytest.fixture(scope="module")
def stock(cluster):
    """Runs code where TensorFlow has Google's API library and the variable, and nothing of ours."""
    url = cluster.service.url + "/discovery/{api}/{apiVersion}"
    with console({"TPU_API_DISCOVERY_URL": url}, "tpu_discovery") as send:
        yield send


@pytest.fixture(scope="module")
def ours(cluster):
    """Runs code that has our resolver, where Google's libraries are missing."""
    absent = ("googleapiclient", "oauth2client", "google.auth")
    with console({"TPU_DISCOVERY_URL": cluster.service.url}, *absent) as send:
        yield lambda code, **added: send(OURS + code, **added)


@pytest.fixture
def down():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def stock_example(name):
    arguments = ["example", name, ZONE, PROJECT]
    return f"import sys; sys.argv = {arguments}\n{(EXAMPLES / 'tensorflow_stock.py').read_text()}"


def shown(result):
    assert result.error is None
    master, spec = result.output.splitlines()
    return master, ast.literal_eval(spec)


def routes(cluster, name, query=""):
    master = cluster.service.get(f"/tpus/{name}/master").text.strip()
    return master, cluster.service.get(f"/tpus/{name}/cluster-spec{query}").json


def test_the_stock_resolver_agrees_with_the_routes(stock, cluster):
    expected = (f"grpc://{ENDPOINTS[0]}", {"worker": ENDPOINTS})
    assert shown(stock(stock_example("train"))) == routes(cluster, "train") == expected


def test_the_stock_resolver_shows_our_message_for_a_missing_tpu(stock, cluster):
    message = cluster.service.get(f"/v1/projects/{PROJECT}/locations/{ZONE}/nodes/trian").json["error"][
        "message"
    ]
    error = stock(stock_example("trian")).error
    assert "trian" in message
    assert error.startswith("ValueError")
    assert message in error


def test_the_stock_resolver_refuses_a_preempted_tpu(stock):
    error = stock(stock_example("lost")).error
    assert error.startswith("RuntimeError")
    assert "PREEMPTED" in error


def test_the_stock_resolver_sends_its_token_unless_anonymous(stock):
    anonymous = stock_example("train")
    with_token = "from google.oauth2.credentials import Credentials\n" + anonymous.replace(
        "AnonymousCredentials()", "Credentials('made-up')"
    )
    assert "authorization: bearer made-up" in stock(with_token).sent.lower()
    sent = stock(anonymous).sent.lower()
    assert "/nodes/train" in sent
    assert "authorization" not in sent


def test_the_stock_resolver_takes_a_grpc_list_and_asks_nobody(stock, cluster):
    listed = cluster.service.get("/tpus/train/endpoints?format=grpc").text.strip()
    code = f"import tensorflow as tf\nresolver = tf.distribute.cluster_resolver.TPUClusterResolver()\n{SHOW}"
    result = stock(code, TPU_NAME=listed)
    assert (shown(result), result.sent) == (routes(cluster, "train"), "")


@pytest.mark.parametrize(
    ("arguments", "env", "query"),
    [
        ("'train'", {}, ""),
        (f"['train'], {ZONE!r}, {PROJECT!r}, 'tpu'", {}, "?job_name=tpu"),
        ("", {"TPU_NAME": "train", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": ""}, ""),
        (
            "tpu='train', coordinator_name='chief', coordinator_address='192.0.2.1:2222', wait=60",
            {},
            "?coordinator_name=chief&coordinator_address=192.0.2.1:2222",
        ),
    ],
)
def test_our_resolver_agrees_with_the_routes(ours, cluster, arguments, env, query):
    result = ours(f"resolver = TPUClusterResolver({arguments})\n{SHOW}", **env)
    assert (shown(result), result.sent) == (routes(cluster, "train", query), "")


def test_our_resolver_falls_back_unless_its_client_may_not(ours, cluster, down):
    env = {"TPU_DISCOVERY_URL": down, "TPU_NAME": "train", "TPU_WORKER_HOSTNAMES": ",".join(ADDRESSES)}
    assert shown(ours(f"resolver = TPUClusterResolver('train')\n{SHOW}", **env)) == routes(cluster, "train")
    strict = "from tpu_discovery import Client\nTPUClusterResolver('train', client=Client(fallback=False))"
    assert ours(strict, **env).error.startswith("Unavailable")


@pytest.mark.parametrize(
    ("name", "master", "spec"),
    [
        ("local", "", {}),
        ("/bns/cell/job", "/bns/cell/job", {}),
        (
            "grpc://[2001:db8::1]:1, grpc://192.0.2.2,",
            "grpc://[2001:db8::1]:1",
            {"worker": ["[2001:db8::1]:1", "192.0.2.2:8470"]},
        ),
    ],
)
def test_our_resolver_reads_addresses(ours, name, master, spec):
    assert shown(ours(f"resolver = TPUClusterResolver({name!r})\n{SHOW}")) == (master, spec)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("'trian'", "NotFound"),
        ("'train', 'us-west4-a'", "NotFound"),
        ("'lost', wait=600", "Gone"),
        ("'train', coordinator_name='worker'", "InvalidRequest: A coordinator named 'worker'"),
        ("'train', coordinator_address='192.0.2.1:1'", "InvalidRequest"),
    ],
)
def test_our_resolver_refuses(ours, arguments, error):
    assert ours(f"TPUClusterResolver({arguments})").error.startswith(error)


def test_our_resolver_with_no_name_and_no_service_says_so(ours, down):
    assert "No name was given" in ours("TPUClusterResolver()", TPU_DISCOVERY_URL=down).error


def test_our_resolver_has_what_tensorflow_asks_of_one(ours):
    result = ours(
        "import copy\n"
        "resolver = copy.deepcopy(TPUClusterResolver('train', job_name='tpu'))\n"
        "print(isinstance(resolver, tf.distribute.cluster_resolver.TPUClusterResolver), resolver._tpu)\n"
        "print(resolver.get_master(), resolver.master('tpu', 2))\n"
        "print(resolver.get_coordination_service_leader())\n"
    )
    expected = ["True", "train", f"grpc://{ENDPOINTS[0]}", f"grpc://{ENDPOINTS[2]}", "/job:tpu/task:0"]
    assert (result.error, result.output.split()) == (None, expected)


def test_our_resolver_keeps_no_dead_address(ours, cluster):
    cluster.create("brief", "192.0.2.8")
    assert (
        ours("tf.kept = TPUClusterResolver('brief')\nprint(tf.kept.master())").output
        == "grpc://192.0.2.8:8470\n"
    )
    cluster.preempt("brief")
    assert ours("tf.kept.master()").error.startswith("Gone")


def test_our_resolver_starts_a_coordinator_that_has_no_address(ours):
    result = ours(f"resolver = TPUClusterResolver('grpc://127.0.0.2:8470', coordinator_name='chief')\n{SHOW}")
    host, port = shown(result)[1]["chief"][0].split(":")
    assert (host, result.sent) == ("127.0.0.1", "")
    socket.create_connection((host, int(port))).close()


def test_servers_run_an_op_across_tasks_until_preempted(cluster, ours):
    ports = free_ports(2)
    workers = [{"ipAddress": "127.0.0.3", "port": ports[0]}, {"ipAddress": "127.0.0.2", "port": ports[1]}]
    cluster.create("pair", networkEndpoints=workers)
    command = ("--stop-on-loss", "--grace", 0.5, "--", cluster.python, EXAMPLES / "tensorflow_worker.py")
    servers = cluster.exec_on_each(2, "pair", *command)
    for task, server in enumerate(servers):
        server.says(f"serving as worker {task}")

    coordinator = cluster.start(cluster.python, EXAMPLES / "tensorflow_coordinator.py", "pair")
    assert coordinator.ends().splitlines() == [
        "/job:worker/replica:0/task:0/device:CPU:0 2.0",
        "/job:worker/replica:0/task:1/device:CPU:0 4.0",
    ]

    # The calls for a real TPU reach the workers, and find that they have none.
    counts = "resolver = TPUClusterResolver('pair')\nprint(resolver.num_accelerators())"
    assert ours(counts).output == "{'TPU': 0}\n"
    assert "TPUs not found in the cluster" in ours("TPUClusterResolver.connect('pair')").error

    cluster.preempt("pair")
    for server in servers:
        server.ends(5)


def test_only_its_own_module_imports_tensorflow(cluster):
    job = cluster.start(cluster.python, PROGRAMS / "import_the_rest.py")
    assert {"tpu_discovery._cli", "tensorflow"} & set(job.ends().split()) == {"tpu_discovery._cli"}


def test_a_missing_tensorflow_is_named(tmp_path):
    code = "try: import tpu_discovery.tensorflow\nexcept ImportError as error: print(error)"
    assert "pip install tensorflow" in run(sys.executable, "-S", "-c", code, cwd=tmp_path, env=variables())

"""Events and reports through the client and its commands, against real `serve` processes."""

import contextlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.running import COMMAND, Service, eventually, metric
from tests.service.rig import PROJECT, ZONE, node_name
from tpu_discovery import Client
from tpu_discovery._http.options import EVENT_TYPES
from tpu_discovery_service.history.events import EventType

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/post_preemptions.py"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


@pytest.fixture
def serve(emulator, stack, tmp_path):
    def start(folder="state", **options):
        flags = "--project", PROJECT, "--api-endpoint", emulator.grpc_url, "--refresh", 0.1
        service = stack.enter_context(Service(*flags, "--state-dir", tmp_path / folder, **options))
        eventually(lambda: all(each["age"] is not None for each in service.get("/scopes").json["scopes"]))
        return service

    return start


@pytest.fixture
def run(stack):
    def start(*line, **variables):
        env = os.environ | variables | {"no_proxy": "*"}
        process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def await_preemptions(service, count):
    eventually(lambda: len(list(Client(service.url).events(types="preempted"))) == count)


def test_the_client_knows_every_type():
    assert set(EVENT_TYPES) == set(EventType)


def test_more_than_a_page_and_its_report(serve, cloud):
    client = Client(serve().url, timeout=30)
    for number in range(520):
        cloud.create(node_name(f"n{number}"), labels={"team": "ab"[number % 2]})
    eventually(lambda: len(client.list()) == 520)
    cloud.preempt(node_name("n1"))
    eventually(lambda: list(client.events("n1", since="1h", types="preempted", zone=ZONE, status="gone")))
    assert len({each["id"] for each in client.events(since="1h")}) == 1041
    assert list(client.events(labels={"team": "a"}, types="preempted")) == []
    groups = client.report(by="label=team", since="1h")["groups"]
    assert (groups[0]["key"], groups[0]["preemptions"]) == ("b", 1)


def test_a_follower_loses_nothing_across_a_restart_and_ends_with_its_pipe(serve, cloud, run):
    for name in "abc":
        cloud.create(node_name(name))
    service = serve()
    cloud.preempt(node_name("a"))
    await_preemptions(service, 1)
    line = "events", "--follow", "--since", "0s", "--type", "preempted", "--json", "--url", service.url
    follower = run(COMMAND, *line)
    eventually(lambda: metric(service.url, "tpu_discovery_waiters") == 1)
    cloud.preempt(node_name("b"))
    assert json.loads(follower.stdout.readline())["name"] == "b"
    service.stop()
    assert "Still trying" in follower.stderr.readline()
    cloud.preempt(node_name("c"))
    serve(bind=service.url.removeprefix("http://"))
    assert json.loads(follower.stdout.readline())["name"] == "c"
    assert "the service was not running" in follower.stderr.readline()
    follower.stdout.close()
    assert follower.wait(30) == 141
    assert "Still trying" not in follower.stderr.read()


@pytest.mark.parametrize("folder", ["state", "other"], ids=["one folder", "two folders"])
def test_a_change_of_replica_loses_and_repeats_nothing(serve, cloud, folder):
    for name in "abc":
        cloud.create(node_name(name))
    first, second = serve(), serve(folder)
    events = Client([first.url, second.url]).events(types="preempted", follow=True)
    cloud.preempt(node_name("a"))
    assert next(events)["name"] == "a"
    first.stop()
    cloud.preempt(node_name("b"))
    assert next(events)["name"] == "b"
    cloud.preempt(node_name("c"))
    assert next(events)["name"] == "c"


def test_the_example_posts_a_team_s_preemptions_to_a_webhook(serve, cloud, run, stack):
    posts = []

    def receive(request):
        posts.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        request.send_response(500 if len(posts) == 1 else 200)
        request.end_headers()

    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_POST": receive})
    receiver = stack.enter_context(HTTPServer(("127.0.0.1", 0), handler))
    receiver.timeout = 30
    for name, team in (("theirs", "speech"), ("a", "vision"), ("b", "vision")):
        cloud.create(node_name(name), labels={"team": team, "note": '"$(id)" <!channel> & {0}'})
    service = serve()
    webhook = f"http://127.0.0.1:{receiver.server_port}/hook"
    poster = run(sys.executable, EXAMPLE, "vision", TPU_DISCOVERY_URL=service.url, WEBHOOK_URL=webhook)
    eventually(lambda: metric(service.url, "tpu_discovery_waiters") == 1)
    cloud.preempt(node_name("theirs"))
    for name in "ab":
        cloud.preempt(node_name(name))
        receiver.handle_request()
    assert [each["text"].partition(" (")[0] for each in posts] == [
        f"{n} in {ZONE} was preempted" for n in "ab"
    ]
    assert '"$(id)" &lt;!channel&gt; &amp; {0}' in posts[1]["text"]
    assert "Not posted (HTTP Error 500" in poster.stderr.readline()

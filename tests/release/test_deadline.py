"""A call ends within its `timeout`, or within `wait + timeout`, whatever the server does.

The margin is long enough for a loaded machine, and too short for a step that starts the timeout anew.
The calls spend their time waiting, so they all run at once.
"""

import contextlib
import math
import socket
import subprocess
import threading
import time

import pytest

from tests.client.stand_ins import Script, StandIn, answer, hang, problem, trickle
from tests.running import COMMAND
from tpu_discovery import Client, DiscoveryError

TIMEOUT = 4
WAIT = 3
MARGIN = 2
LATE = TIMEOUT - 1

OK = b"HTTP/1.1 200 OK\r\n"
LONG_BODY = OK + b"Content-Length: 999999\r\n\r\n"
NOT_READY = problem(409, "not_ready", headers={"ETag": '"a"', "Cache-Status": "tpu-discovery; hit; ttl=3"})
# The header of a TLS handshake record of 16 kB.
TLS_RECORD = b"\x16\x03\x03\x40\x00"


def late(data):
    """Say a little shortly before the deadline, which a timeout for each read takes as a new start."""

    def behaviour(connection, stop):
        stop.wait(LATE)
        connection.sendall(data)
        stop.wait()

    return behaviour


def fail_late(connection, stop):
    stop.wait(LATE)


class Calls:
    """Starts servers, and times calls to them on threads of their own."""

    def __init__(self, stack):
        self._stack = stack
        self._threads = []
        self._seconds = {}

    def serve(self, behaviour):
        return self._stack.enter_context(contextlib.closing(StandIn(behaviour))).url

    def serve_tls(self, behaviour):
        """The behaviour has the connection before any handshake."""
        listener, stop = self._stack.enter_context(socket.create_server(("127.0.0.1", 0))), threading.Event()
        self._stack.callback(stop.set)

        def accept():
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                behaviour(connection, stop)

        threading.Thread(target=accept, daemon=True).start()
        return f"https://127.0.0.1:{listener.getsockname()[1]}"

    def serve_full(self):
        """A listener whose queue is full, so that a connection to it is never made."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        self._stack.enter_context(socket.create_connection(listener.getsockname()))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def start(self, case, client, method="resolve", **options):
        def call():
            started = time.monotonic()
            try:
                getattr(client, method)(**options if method == "list" else {"name": "demo", **options})
            except DiscoveryError:
                self._seconds[case] = round(time.monotonic() - started, 1)

        self._seconds[case] = math.inf
        self._threads.append(threading.Thread(target=call, daemon=True))
        self._threads[-1].start()

    def assert_all_fail_within(self, limit):
        end = time.monotonic() + limit + 2 * MARGIN
        for thread in self._threads:
            thread.join(end - time.monotonic())
        # A call that fails at once was not held up, and so proves nothing.
        wrong = {case: taken for case, taken in self._seconds.items() if not 1 < taken < limit + MARGIN}
        assert not wrong, f"The limit is {limit} s. These took (inf if no DiscoveryError came): {wrong}"


@pytest.fixture
def calls():
    with contextlib.ExitStack() as stack:
        yield Calls(stack)


def client(*urls, **settings):
    return Client(urls, timeout=TIMEOUT, **settings)


def test_a_call_ends_within_its_timeout(calls, monkeypatch):
    serve = calls.serve
    replicas = {
        "silence": [serve(hang)],
        "no connection": [calls.serve_full()],
        "a trickled head": [serve(trickle(OK + b"X: ", b"y"))],
        "a trickled body": [serve(trickle(LONG_BODY, b" "))],
        "trickled chunks": [serve(trickle(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"))],
        "a late status line": [serve(late(OK))],
        "a late head": [serve(late(LONG_BODY))],
        "a silent handshake": [calls.serve_tls(hang)],
        "a trickled handshake": [calls.serve_tls(trickle(TLS_RECORD, b"\x02"))],
        "a late handshake": [calls.serve_tls(late(TLS_RECORD))],
        "three silent replicas": [serve(hang), serve(hang), serve(hang)],
        "a late failure, then a silent replica": [serve(fail_late), serve(hang)],
        "replicas that stall in three ways": [calls.serve_tls(hang), serve(late(OK)), calls.serve_full()],
    }
    for case, urls in replicas.items():
        calls.start(case, client(*urls))
    for method in ("master", "endpoints", "cluster_spec", "describe", "list", "node_pools", "whoami"):
        calls.start(method, client(serve(late(OK))), method)
    calls.start("env", client(serve(late(OK))), "env", framework="jax", rank=0)

    for case, step in {"silent": late(OK), "closed late": fail_late}.items():
        reused = client(serve(Script(answer(), step, hang)))
        reused.resolve("demo")
        calls.start(f"a kept connection that is {case}", reused)

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", serve(late(OK + b"\r\n")))
    calls.start("a late tunnel, then a silent handshake", client("https://127.0.0.1:9", use_proxy=True))

    calls.assert_all_fail_within(TIMEOUT)


def test_a_wait_ends_within_wait_plus_timeout(calls):
    def not_ready_late(connection, stop):
        stop.wait(WAIT - 0.5)
        connection.sendall(NOT_READY)

    scripts = {
        "silence": [hang],
        "never ready": [NOT_READY],
        "a silent poll": [NOT_READY, hang],
        "a trickled poll": [NOT_READY, trickle(LONG_BODY, b" ")],
        "a poll that starts late": [not_ready_late, late(OK)],
        "a long Retry-After": [problem(429, "too_many_requests", headers={"Retry-After": "60"}), hang],
    }
    for case, steps in scripts.items():
        for count in (1, 3):
            urls = [calls.serve(Script(*steps)) for _ in range(count)]
            calls.start(f"{case}, at {count} replicas", client(*urls), wait=WAIT)

    calls.assert_all_fail_within(WAIT + TIMEOUT)


def test_a_command_ends_within_its_timeout(calls):
    """Timed from its request, since a loaded machine can take any time to start Python."""
    server = Script(late(OK))
    command = [COMMAND, "master", "demo", "--url", calls.serve(server), "--timeout", str(TIMEOUT)]
    done = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert done.returncode == 6
    assert time.monotonic() - server.times[0] < TIMEOUT + MARGIN

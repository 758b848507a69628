"""Which connections are used again, and which never are."""

import gc
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.stand_ins import Script, answer, hang, hang_up, problem
from tpu_discovery import Client, NotFound, Unavailable


def test_answers_and_refusals_share_a_connection(serve):
    script = Script(answer(), problem(404, "not_found"), answer())
    client = Client(serve(script).url)
    client.resolve("demo")
    with pytest.raises(NotFound):
        client.resolve("demo")
    client.resolve("demo")
    assert script.connections == [0, 0, 0]


def test_a_connection_closed_under_a_request_is_replaced_without_failover(serve):
    script, other = Script(answer(), hang_up, answer(generation="g2")), serve(answer())
    client = Client([serve(script).url, other.url], timeout=30)
    assert [client.resolve("demo").generation for _ in range(2)] == ["g1", "g2"]
    assert (script.connections, other.requests) == ([0, 0, 1], [])


def test_it_is_replaced_only_once(serve):
    script = Script(answer(), hang_up)
    client = Client(serve(script).url)
    client.resolve("demo")
    with pytest.raises(Unavailable, match="closed connection"):
        client.resolve("demo")
    assert script.connections == [0, 0, 1]


@pytest.mark.parametrize(
    "first",
    [
        answer({"Connection": "close"}),
        answer().replace(b"HTTP/1.1", b"HTTP/1.0"),
        answer() + answer(generation="unasked", padding=" " * 20_000),  # more than one read takes
    ],
    ids=["close", "old", "surplus"],
)
def test_a_connection_that_is_not_clean_is_dropped(serve, first):
    script = Script(first, answer())
    client = Client(serve(script).url)
    assert [client.resolve("demo").generation for _ in range(2)] == ["g1", "g1"]
    assert script.connections == [0, 1]


def test_a_second_reply_to_one_request_is_not_the_next_reply(serve):
    client = Client(serve(Script(answer() + answer(generation="unasked"), answer())).url)
    assert [client.resolve("demo").generation for _ in range(2)] == ["g1", "g1"]


def test_bytes_that_arrive_while_idle_are_not_the_next_reply(serve):
    idle, sent = threading.Event(), threading.Event()

    def chatter(connection, stop):
        connection.sendall(answer())
        idle.wait(30)
        connection.sendall(answer(generation="unasked"))
        sent.set()
        stop.wait()

    client = Client(serve(Script(chatter, answer())).url)
    client.resolve("demo")
    idle.set()
    assert sent.wait(30)
    assert client.resolve("demo").generation == "g1"


def test_an_abandoned_request_takes_its_connection_with_it(serve):
    script = Script(answer(), hang, answer())
    client = Client(serve(script).url, timeout=0.5)
    client.resolve("demo")
    with pytest.raises(Unavailable):
        client.resolve("demo")
    client.resolve("demo")
    assert script.connections == [0, 0, 1]


def test_only_eight_idle_connections_are_kept(serve):
    together, closed = threading.Barrier(12), threading.Semaphore(0)

    def behaviour(connection, stop):
        together.wait(30)
        connection.sendall(answer())
        connection.recv(1)
        closed.release()

    client = Client(serve(behaviour).url, timeout=30)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(client.resolve, ["demo"] * 12))
    assert all(closed.acquire(timeout=30) for _ in range(4))
    assert not closed.acquire(timeout=0.1)


def test_a_closed_client_hangs_up_and_can_connect_again(serve):
    script = Script(answer())
    with Client(serve(script).url) as client:
        client.resolve("demo")
    assert script.ended.acquire(timeout=30)
    client.resolve("demo")
    assert script.connections == [0, 1]


def test_a_dropped_client_hangs_up_without_a_warning(serve):
    script = Script(answer())
    client = Client(serve(script).url)
    client.resolve("demo")
    client.cycle = client
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del client
        gc.collect()
    assert (caught, script.ended.acquire(timeout=30)) == ([], True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_and_a_pickle_leave_the_connection_to_its_owner(serve):
    script = Script(answer())
    client = Client(serve(script).url, timeout=30)
    client.resolve("demo")
    if (child := os.fork()) == 0:
        try:
            client.resolve("demo")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    pickle.loads(pickle.dumps(client)).resolve("demo")
    client.resolve("demo")
    assert script.connections == [0, 1, 2, 0]

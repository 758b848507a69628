"""Failover, deadlines, limits, TLS and proxies. A stand-in that hangs does so until its test is over."""

import os
import pickle
import select
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.client.stand_ins import ENDPOINTS, Script, answer, hang, problem, reply, trickle
from tests.running import eventually
from tpu_discovery import Client, InvalidRequest, NotFound, Unavailable

OK = b"HTTP/1.1 200 OK\r\n"
STALLS = {
    "silent": hang,
    "slow head": trickle(OK, b"X: y\r\n"),
    "slow body": trickle(OK + b"Content-Length: 999999\r\n\r\n", b" "),
    "slow chunks": trickle(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"),
    "endless hints": trickle(b"", b"HTTP/1.1 103 Early Hints\r\n\r\n"),
}


@pytest.fixture
def dns(monkeypatch):
    """Stands in for the system's resolver: a name maps to a function that returns ports on 127.0.0.1."""
    real, names = socket.getaddrinfo, {}

    def getaddrinfo(host, port, *positional, **options):
        if host == "127.0.0.1":  # any other name must be in the table, so that none reaches DNS
            return real(host, port, *positional, **options)
        return [real("127.0.0.1", each, type=socket.SOCK_STREAM)[0] for each in names[host]()]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    rest = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path.with_suffix(".key"), "-out", path]
    subprocess.run([*command.split(), *rest], check=True, capture_output=True)
    return path


@pytest.fixture
def tls(certificate, setenv):
    setenv({"SSL_CERT_FILE": str(certificate)})
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


@pytest.mark.parametrize("stall", STALLS.values(), ids=STALLS)
def test_the_timeout_bounds_the_whole_call(serve, stall):
    with pytest.raises(Unavailable, match="did not answer in time"):
        Client([serve(stall).url, serve(stall).url], timeout=0.3).resolve("demo")


@pytest.mark.parametrize("stall", STALLS.values(), ids=STALLS)
def test_the_timeout_bounds_a_call_on_a_kept_connection(serve, stall):
    script = Script(answer(), stall)
    client = Client(serve(script).url, timeout=1)
    client.resolve("demo")
    with pytest.raises(Unavailable, match="did not answer in time"):
        client.resolve("demo")
    assert script.connections == [0, 0]


def test_a_call_that_timed_out_hangs_up(serve):
    hung_up = threading.Event()
    with pytest.raises(Unavailable):
        Client(serve(lambda connection, _: connection.recv(1) or hung_up.set()).url, timeout=0.5).resolve(
            "demo"
        )
    assert hung_up.wait(30)


def test_the_timeout_bounds_dns(dns):
    over = threading.Event()
    dns["slow.test"] = lambda: over.wait() and []
    try:
        with pytest.raises(Unavailable, match="DNS timed out"):
            Client("http://slow.test", timeout=0.2).resolve("demo")
    finally:
        over.set()


def test_the_timeout_bounds_a_tls_handshake(serve):
    with pytest.raises(Unavailable, match="timed out"):
        Client(f"https://127.0.0.1:{serve(hang).port}", timeout=0.3).resolve("demo")


def test_an_unknown_host_is_an_outage(dns):
    def unknown():
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    dns["unknown.test"] = unknown
    with pytest.raises(Unavailable, match="no such name"):
        Client("http://unknown.test").resolve("demo")


def test_each_address_of_a_host_is_tried(serve, dns, dead_url):
    service = serve(answer())
    dns["service.test"] = lambda: [int(dead_url.rpartition(":")[2]), service.port]
    assert Client("http://service.test").endpoints("demo") == ENDPOINTS
    assert "\r\nHost: service.test\r\n" in service.requests[0]


def test_a_silent_address_leaves_time_for_the_next(serve, dns):
    service = serve(answer())
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        dns["service.test"] = lambda: [full.getsockname()[1], service.port]
        assert Client("http://service.test", timeout=4).endpoints("demo") == ENDPOINTS


def test_a_final_dot_reaches_the_resolver_with_tls_too(dns, dead_url):
    dns["service.test."] = lambda: [int(dead_url.rpartition(":")[2])]
    with pytest.raises(Unavailable, match="refused"):
        Client("https://service.test.").resolve("demo")


@pytest.mark.parametrize("option", [{"port": 0}, {"network": "x"}, {"max_age": -1}, {"allow": "q"}])
def test_a_bad_option_is_named_without_asking(dead_url, option):
    with pytest.raises(InvalidRequest) as caught:
        Client(dead_url).resolve("demo", **option)
    assert [caught.value.parameter] == list(option)


@pytest.mark.parametrize(
    "fault",
    [hang, STALLS["slow body"], b"", problem(503, "unavailable"), problem(429, "too_many_requests")],
    ids=range(5),
)
def test_a_failed_replica_leaves_time_for_the_next_and_is_then_passed_over(serve, dead_url, fault):
    bad, good = serve(fault), serve(answer())
    client = Client(f"{dead_url},{bad.url},{good.url}", timeout=2)
    assert [client.endpoints("demo"), client.endpoints("demo")] == [ENDPOINTS, ENDPOINTS]
    assert (len(bad.requests), len(good.requests)) == (1, 2)


def test_the_first_replica_is_asked_again_when_the_last_fails(serve):
    first, second = serve(b""), serve(answer())
    client = Client([first.url, second.url])
    client.resolve("demo")
    first.behaviour, second.behaviour = answer(generation="g2"), b""
    assert client.resolve("demo").generation == "g2"


@pytest.mark.parametrize("then", [hang, lambda connection, stop: None])
def test_a_slow_replica_is_still_heard_after_its_turn(serve, then):
    second_was_asked = threading.Event()

    def slow(connection, stop):
        second_was_asked.wait(30)
        connection.sendall(problem(404, "not_found"))

    def second(connection, stop):
        second_was_asked.set()
        then(connection, stop)

    with pytest.raises(NotFound):
        Client([serve(slow).url, serve(second).url], timeout=2).resolve("demo")


def test_a_wrong_path_is_no_missing_tpu(serve):
    refusal = problem(404, "not_found", cause="no_route")
    wrong = f"{serve(refusal).url}/v2"
    with pytest.raises(Unavailable, match=r"Check the URL.*/v2 has no such route"):
        Client(wrong).resolve("demo")
    assert Client([wrong, serve(answer()).url]).endpoints("demo") == ENDPOINTS


def test_an_outage_names_every_replica(serve, dead_url):
    broken = serve(problem(503, "upstream_denied", "Grant the role."))
    with pytest.raises(Unavailable) as caught:
        Client([dead_url, broken.url]).list()
    assert f"{dead_url} cannot be reached" in str(caught.value)
    assert f"{broken.url} answered 503" in str(caught.value)
    assert str(caught.value).startswith("Grant the role.")
    assert caught.value.code == "upstream_denied"


def flood(connection, stop):
    connection.sendall(OK + b"\r\n")
    for _ in range(80):
        connection.sendall(b" " * 2**20)


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (answer()[:-1], "cut its reply short"),
        (b"SSH-2.0-server\r\n\r\n", "not in HTTP"),
        (OK + b"X: y\r\n" * 20_000, "not in HTTP"),
        (OK + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{} ", "not this API"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", "cut its reply short"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n-5\r\nabc", "not in HTTP|cut its reply short"),
        (OK + b"Content-Length: many\r\n\r\n{}", "not this API"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\nFFFFFFFFFFFFFFFFFF\r\n", "cut its reply short"),
        (OK + b"Content-Length: 99999999999\r\n\r\n", "more than 64 MB"),
        (flood, "more than 64 MB"),
    ],
    ids=range(10),
)
def test_a_broken_or_boundless_reply_is_an_outage(serve, behaviour, reason):
    with pytest.raises(Unavailable, match=reason):
        Client(serve(behaviour).url, timeout=60).resolve("demo")


def framings(step):
    """Return one answer with a length, in chunks of `step` bytes, and ended by hanging up."""
    head = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"AGE:  7 \r\n"
    body = b"\r\n\r\n" + answer().partition(b"\r\n\r\n")[2] + b"\r\n\r\n"
    chunks = b"".join(b"%03X;note\r\n%s\r\n" % (len(chunk), chunk) for chunk in pieces(body, step))
    return (
        head + b"Content-Length: %d\r\n\r\n" % len(body) + body,
        head + b"Transfer-Encoding: Chunked\r\n\r\n" + chunks + b"0\r\nTrailer: x\r\n\r\n",
        head + b"\r\n" + body,
    )


def pieces(data, step):
    return [data[start : start + step] for start in range(0, len(data), step)]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 200), st.integers(1, 200))
def test_a_reply_reads_alike_however_it_is_framed_and_split(serve, chunk_size, packet_size):
    for data in framings(chunk_size):

        def send(connection, stop, data=data):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for packet in pieces(data, packet_size):
                connection.sendall(packet)

        found = Client(serve(send).url, timeout=30).resolve("demo")
        assert (found.endpoints, found.age) == (ENDPOINTS, 7)


@pytest.mark.parametrize("whole", framings(100)[:2], ids=["length", "chunks"])
def test_a_reply_that_is_cut_anywhere_is_no_answer(serve, whole):
    service = serve(b"")
    client = Client(service.url, timeout=30)
    for size in range(1, whole.rindex(b"}") + 1):
        service.behaviour = whole[:size]
        with pytest.raises(
            Unavailable, match=r"cut its reply short|not in HTTP|not this API|closed connection"
        ):
            client.resolve("demo")


def test_a_whole_reply_counts_before_the_server_hangs_up(serve):
    assert Client(serve(trickle(answer(), b"")).url).endpoints("demo") == ENDPOINTS


def test_redirects_are_not_followed(serve):
    elsewhere = serve(answer())
    with pytest.raises(Unavailable, match="redirect"):
        Client(serve(reply(307, b"", headers={"Location": elsewhere.url})).url).resolve("demo")
    assert not elsewhere.requests


def test_https_works_and_its_client_can_be_pickled(serve, tls):
    many = [f"192.0.2.2:{port}" for port in range(1, 9000)]
    client = Client(serve(answer(endpoints=many), tls).url, timeout=30)
    assert client.endpoints("demo") == many
    assert pickle.loads(pickle.dumps(client)).endpoints("demo") == many


def test_an_https_connection_is_kept(serve, tls):
    script = Script(answer())
    client = Client(serve(script, tls).url, timeout=30)
    assert [client.endpoints("demo"), client.endpoints("demo")] == [ENDPOINTS, ENDPOINTS]
    assert script.connections == [0, 0]


@pytest.mark.parametrize("handshake", [False, True])
def test_giving_up_on_an_https_request_sends_no_sigpipe(serve, tls, handshake):
    """That would kill a program that has restored the default action, as `exec` does."""
    port, received = serve(hang, tls if handshake else None).port, []
    others = set(threading.enumerate())
    before = signal.signal(signal.SIGPIPE, lambda number, _: received.append(number))
    try:
        with pytest.raises(Unavailable):
            Client(f"https://127.0.0.1:{port}", timeout=1).resolve("demo")
        eventually(lambda: all(each.name != "tpu-discovery" for each in set(threading.enumerate()) - others))
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not received


def test_the_token_goes_to_no_server_with_a_wrong_certificate(serve, tls, dns, monkeypatch):
    service = serve(answer(), tls)
    dns["other.test"] = lambda: [service.port]
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Client("https://other.test", token="secret", timeout=30).resolve("demo")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Client(service.url, token="secret", timeout=30).resolve("demo")
    assert not service.requests


def test_proxy_variables_count_only_when_asked_for(serve, setenv):
    service, proxy = serve(answer()), serve(answer(generation="proxied"))
    setenv({"http_proxy": f"http://user:p%40ss@127.0.0.1:{proxy.port}", "all_proxy": proxy.url})
    assert Client(service.url).resolve("demo").generation == "g1"
    assert Client(service.url, use_proxy=True).resolve("demo").generation == "proxied"
    setenv({"no_proxy": "127.0.0.1"})
    assert Client(service.url, use_proxy=True).resolve("demo").generation == "g1"
    assert proxy.targets == [f"{service.url}/tpus/demo/endpoints"]
    assert "\r\nProxy-Authorization: Basic dXNlcjpwQHNz\r\n" in proxy.requests[0]


def test_https_is_tunnelled_through_a_proxy(serve, setenv, tls):
    service = serve(answer(), tls)

    def tunnel(near, stop):
        with socket.create_connection(("127.0.0.1", service.port)) as far:
            near.sendall(OK + b"\r\n")
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if source is near else near).sendall(data)

    proxy = serve(tunnel)
    setenv({"https_proxy": f"user:pass@127.0.0.1:{proxy.port}"})
    client = Client(service.url, token="secret", timeout=30, use_proxy=True)
    assert client.endpoints("demo") == ENDPOINTS
    assert proxy.requests[0].startswith(f"CONNECT 127.0.0.1:{service.port} ")
    assert "secret" not in proxy.requests[0]
    assert "Proxy-Authorization" not in service.requests[0]
    proxy.behaviour = reply(407, b"")
    with pytest.raises(Unavailable, match=f"through {proxy.url} .*407"):
        client.resolve("demo")


def test_a_bad_proxy_variable_is_refused_and_not_quoted(setenv):
    setenv({"http_proxy": "socks5://user:secret@127.0.0.1"})
    with pytest.raises(InvalidRequest, match="http_proxy") as caught:
        Client(use_proxy=True)
    assert "secret" not in str(caught.value)


def test_a_call_works_where_no_thread_can_be_started(serve, dead_url, tls, monkeypatch):
    start = threading.Thread.start

    def start_only_in_servers(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    client = Client([dead_url, serve(hang).url, serve(answer(), tls).url], timeout=3)
    monkeypatch.setattr(threading.Thread, "start", start_only_in_servers)
    assert client.endpoints("demo") == ENDPOINTS


def test_threads_share_a_client(serve, dead_url):
    service = serve(answer())
    client, names = Client([dead_url, service.url], timeout=60), [f"tpu-{n}" for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(client.endpoints, names)) == [ENDPOINTS] * 100
    assert sorted(service.targets) == sorted(f"/tpus/{name}/endpoints" for name in names)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_uses_a_client_that_was_in_a_call_at_the_fork(serve):
    asked, forked = threading.Event(), threading.Event()

    def hold(connection, stop):
        asked.set()
        forked.wait(30)
        connection.sendall(answer(generation="parent"))

    service = serve(hold)
    client = Client(service.url, timeout=30)
    with ThreadPoolExecutor(1) as pool:
        parents = pool.submit(client.resolve, "demo")
        asked.wait(30)
        service.behaviour = answer(generation="child")
        if (child := os.fork()) == 0:
            status = 1
            try:
                status = int(client.resolve("demo").generation != "child")
            finally:
                os._exit(status)
        _, status = os.waitpid(child, 0)
        forked.set()
        assert (status, parents.result().generation) == (0, "parent")


def test_a_304_has_no_body_even_if_it_names_chunks(serve):
    """RFC 9112 lets it name the coding that a 200 would have had."""
    waiting = problem(409, "not_ready", headers={"ETag": '"a"'})
    script = Script(waiting, b"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n", answer())
    assert Client(serve(script).url, timeout=5).endpoints("demo", wait=5) == ENDPOINTS
    assert set(script.connections) == {0}


def test_a_long_poll_that_cannot_be_sent_leaves_time_for_the_next_replica(serve, dns):
    first = serve(problem(409, "not_ready", headers={"ETag": '"a"', "Connection": "close"}))
    gone, over = serve(problem(410, "gone")), threading.Event()

    def look_up():
        if not first.requests:
            return [first.port]
        over.wait(9)  # far more than this replica's share of the timeout, and less than the poll's 10 s
        return [gone.port]

    dns["first.test"] = look_up
    try:
        assert Client(["http://first.test", serve(answer()).url]).endpoints("demo", wait=60) == ENDPOINTS
    finally:
        over.set()

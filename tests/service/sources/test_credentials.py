"""The path taken towards Google: default credentials, any proxy, then gRPC over TLS."""

import base64
import http.server
import json
import os
import select
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.cloud import tpu_v2

from tests.launcher.provision.rig import BOTH, QUEUE, A, B, Clock, Rig, in_turn
from tests.running import COMMAND, Service, eventually
from tests.service.rig import PROJECT, ZONE, node_name
from tpu_discovery_service.emulator.apis.transports import grpc_handlers
from tpu_discovery_service.emulator.cloud import Cloud
from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.compute.source import ComputeSource
from tpu_discovery_service.sources.google.cloud_tpu import CloudTpuSource
from tpu_discovery_service.sources.google.connection import Connection
from tpu_discovery_service.sources.google.endpoint import Endpoint
from tpu_discovery_service.sources.google.node_pools import NodePoolSource
from tpu_discovery_service.sources.google.rest import Hosts

AUTHORITY_FILES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


class Quiet(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(handler, tls=None, **attributes):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def authority(tmp_path, monkeypatch):
    """A private authority, which SSL_CERT_FILE alone names. No proxy is set."""
    for name in list(os.environ):
        if name in (*AUTHORITY_FILES, "SSL_CERT_DIR") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return made


@pytest.fixture
def token_service(authority):
    class Handler(Quiet):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.requests += 1
            server.open.wait(30)
            revoked = server.revoked and self.path == "/token"
            self.send_response(400 if revoked else 200)
            self.end_headers()
            granted = {"access_token": server.token, "expires_in": server.lifetime}
            self.wfile.write(json.dumps({"error": "invalid_grant"} if revoked else granted).encode())

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
    state = {"revoked": False, "requests": 0, "token": "granted-token", "open": threading.Event()}
    with serving(Handler, tls, lifetime=3600, **state) as server:
        server.open.set()
        yield server


@pytest.fixture
def proxy():
    """It tunnels to ports of 127.0.0.1, and nowhere else."""

    class Handler(Quiet):
        def do_CONNECT(self):
            host, _, port = self.path.rpartition(":")
            wanted = server.login and f"Basic {base64.b64encode(server.login.encode()).decode()}"
            if self.headers["Proxy-Authorization"] != wanted:
                self.send_error(407)
            elif host != "127.0.0.1" or int(port) in server.blocked:
                self.send_error(403)
            else:
                server.ports.add(int(port))
                with socket.create_connection((host, int(port))) as far, suppress(OSError):
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    other = {far: self.connection, self.connection: far}
                    while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                        other[end].sendall(data)

    with serving(Handler, login=None, blocked=set(), ports=set()) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def key_file(token_service, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": PROJECT,
        "client_email": "reader@example.invalid",
        "private_key": key.decode(),
        "token_uri": f"https://127.0.0.1:{token_service.server_port}/token",
    }
    (tmp_path / "key.json").write_text(json.dumps(account))
    return str(tmp_path / "key.json")


@contextmanager
def tpu_api(leaf):
    """Lists one node, for the bearer of the granted token alone."""

    def list_nodes(request, context):
        found.peers.add(context.peer())
        if dict(context.invocation_metadata()).get("authorization") != "Bearer granted-token":
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "another account")
        if "closed" in tpu_v2.ListNodesRequest.deserialize(request).parent:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "closed")
        node = {
            "name": node_name("train"),
            "state": "READY",
            "network_endpoints": [{"ip_address": "192.0.2.7"}],
        }
        return tpu_v2.ListNodesResponse.serialize(tpu_v2.ListNodesResponse(nodes=[node]))

    methods = {"ListNodes": grpc.unary_unary_rpc_method_handler(list_nodes)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", methods)]
    )
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    found = SimpleNamespace(port=port, endpoint=Endpoint.parse(f"https://127.0.0.1:{port}"), peers=set())
    server.start()
    try:
        yield found
    finally:
        server.stop(None)


@pytest.fixture
def api(authority, key_file, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    with tpu_api(authority.issue_cert("127.0.0.1")) as found:
        yield found


@pytest.fixture
def tls_api(api):
    """Flags, and an environment with no credentials."""
    flags = ["--project", PROJECT, "--api-endpoint", api.endpoint, "--refresh", "0.1"]
    return flags, {name: value for name, value in os.environ.items() if not name.startswith("GOOGLE_")}


def outcome(source):
    try:
        return [tpu.name for tpu in source.read(30).tpus]
    except SourceError as error:
        return str(error)


def listing(api):
    return outcome(CloudTpuSource(api.endpoint, PROJECT, None))


def sharing(api, *projects):
    connection = Connection(api.endpoint)
    return [CloudTpuSource(api.endpoint, project, None, shared=connection) for project in projects]


def test_a_revoked_key_is_a_denial_and_a_working_one_lists(tls_api, token_service, key_file):
    flags, env = tls_api
    token_service.revoked = True
    with Service(*flags, env=env | {"GOOGLE_APPLICATION_CREDENTIALS": key_file}) as service:
        eventually(lambda: service.events("scope_failed")[1:])
        reply = service.get("/tpus/train/master")
        assert reply.code == "upstream_denied"
        assert "revoked" in reply.json["detail"]
        token_service.revoked = False
        service.await_ready()
        assert service.get("/tpus/train/master").text == "grpc://192.0.2.7:8470\n"
    assert "granted-token" not in "".join(service.lines)


def test_direct_takes_the_project_of_the_credentials_and_logs_in_once(api, token_service):
    command = [COMMAND, "hosts", "train", "--direct", "--api-endpoint", str(api.endpoint)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr, token_service.requests) == ("192.0.2.7\n", "", 1)


def test_missing_credentials_say_how_to_log_in(tls_api):
    flags, env = tls_api
    with Service(*flags, env=env) as service:
        logged, *_ = eventually(lambda: service.events("scope_failed")[1:])
        reply = service.get("/tpus/train/master")
        assert reply.code == "upstream_denied"
        assert "gcloud auth application-default login" in reply.json["detail"]
        assert "gcloud auth application-default login" in logged["message"]
        assert (service.get("/healthz").status, service.get("/readyz").status) == (200, 503)


@pytest.mark.parametrize("others", ["unset", "public"])
@pytest.mark.parametrize("variable", [*AUTHORITY_FILES, "SSL_CERT_DIR"])
def test_any_one_variable_names_a_private_authority(api, authority, tmp_path, monkeypatch, variable, others):
    monkeypatch.delenv("SSL_CERT_FILE")
    trustme.CA().cert_pem.write_to_path(tmp_path / "public.pem")
    for name in AUTHORITY_FILES if others == "public" else ():
        monkeypatch.setenv(name, str(tmp_path / "public.pem"))
    authority.cert_pem.write_to_path(tmp_path / "0123abcd.0")
    monkeypatch.setenv(variable, str(tmp_path if variable == "SSL_CERT_DIR" else tmp_path / "ca.pem"))
    assert listing(api) == ["train"]


def test_a_variable_that_names_nothing_does_no_harm(api, tmp_path, monkeypatch):
    (tmp_path / "bad.pem").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    monkeypatch.setenv("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", str(tmp_path / "bad.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "absent"))
    assert listing(api) == ["train"]


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_mistyped_authority_file_is_named(api, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "absent.pem"))
    assert f"{variable} names no readable" in listing(api)


def test_a_token_service_of_an_unknown_authority_is_no_outage(api, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "not trusted" in listing(api)


@pytest.mark.usefixtures("api")
def test_a_bad_certificate_of_the_api_is_no_outage(authority):
    for leaf, words in (
        (trustme.CA().issue_cert("127.0.0.1"), "set SSL_CERT_FILE"),
        (authority.issue_cert("other.invalid"), "for another host"),
        (authority.issue_cert("127.0.0.1", not_after=datetime(2020, 1, 1)), "has expired"),
    ):
        with tpu_api(leaf) as other:
            assert words in listing(other)
            assert not other.peers


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
@pytest.mark.parametrize(
    ("start", "login"), [("http://", None), ("", None), ("http://me:p%40ss@", "me:p@ss")]
)
def test_the_api_and_the_token_go_through_the_proxy(
    api, token_service, proxy, monkeypatch, variable, start, login
):
    proxy.login = login
    monkeypatch.setenv(variable, start + proxy.address)
    assert (listing(api), proxy.ports) == (["train"], {api.port, token_service.server_port})


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
def test_no_proxy_is_heeded_and_an_emulator_needs_none(api, emulator, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, f"http://{proxy.address}")
    assert outcome(CloudTpuSource(Endpoint.parse(emulator.grpc_url), PROJECT, None)) == []
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (listing(api), proxy.ports) == (["train"], set())


@pytest.mark.parametrize("leg", ["token", "api"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("login", "wants a login"), ("blocked", "refuses the connection"), ("closed", "cannot be reached")],
)
def test_a_proxy_in_the_way_is_named_and_its_password_is_not(
    api, token_service, proxy, monkeypatch, leg, fault, words
):
    proxy.login = "me:other" if fault == "login" else "me:hunter2"
    proxy.blocked = {api.port, token_service.server_port}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}" if fault == "closed" else proxy.address
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{address}")
        if leg == "api":
            key = Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
            key.write_text(key.read_text().replace("127.0.0.1", "localhost"))
            monkeypatch.setenv("NO_PROXY", "localhost")
        found = listing(api)
    assert f"The proxy {words}" in found
    assert (token_service.requests, "hunter2" in found) == (leg == "api", False)


@pytest.mark.parametrize("url", ["socks5://127.0.0.1:9", "https://127.0.0.1:9", "http://127.0.0.1:port"])
def test_a_proxy_that_grpc_cannot_use_is_not_passed_by(api, monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    assert ("proxy's URL is unusable" in listing(api), api.peers) == (True, set())


def test_delete_names_the_proxy_too(api, token_service, proxy, monkeypatch):
    proxy.blocked = {api.port}
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    words = [
        "delete",
        "train",
        "--yes",
        "--project",
        PROJECT,
        "--zone",
        ZONE,
        "--api-endpoint",
        str(api.endpoint),
    ]
    done = subprocess.run([COMMAND, *words], capture_output=True, text=True, check=False)
    assert (done.returncode, "The proxy refuses" in done.stderr.splitlines()[-1]) == (6, True)


def test_create_outlasts_its_login_and_picks_up_a_new_one(
    token_service, key_file, authority, monkeypatch, capsys
):
    def expire():
        token_service.revoked = True
        cloud.restock(B)

    def log_in_again():
        Path(key_file).write_text(Path(key_file).read_text().replace("/token", "/new-token"))

    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    token_service.lifetime = 1  # so every call needs a new token
    cloud, leaf = Cloud(clock := Clock()), authority.issue_cert("127.0.0.1")
    cloud.stock_out(A)
    cloud.stock_out(B)
    server = grpc.server(ThreadPoolExecutor(2), grpc_handlers(cloud.dispatcher))
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    rig = Rig(cloud, clock, f"https://127.0.0.1:{port}", capsys)
    server.start()
    try:
        words = (*QUEUE[:2], *QUEUE[4:], *BOTH)  # the project is that of the credentials
        status, output, errors = rig.run(
            *words, "--json", on_pause=in_turn(expire, lambda: None, log_in_again)
        )
    finally:
        server.stop(None)
    assert (status, json.loads(output)["project"], json.loads(output)["zone"]) == (0, PROJECT, B)
    assert "expired or were revoked. Run `gcloud auth application-default login`" in errors


def test_scopes_share_one_token_and_one_channel(api, token_service):
    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(outcome, sharing(api, *(f"p{index}" for index in range(100)))))
    assert (found, token_service.requests, len(api.peers)) == ([["train"]] * 100, 1, 1)


def test_scopes_that_wait_for_a_token_share_its_failure(api, token_service):
    sources = sharing(api, *"abcdefgh")
    token_service.revoked = True
    token_service.open.clear()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(outcome, sources)
        eventually(lambda: token_service.requests)
        token_service.open.set()
        assert all("revoked" in each for each in found)
    assert token_service.requests < 4
    token_service.revoked = False
    assert list(map(outcome, sources)) == [["train"]] * 8


def test_denied_scopes_take_up_new_credentials_at_their_next_try(api, token_service):
    sources = sharing(api, *"abcdefgh")
    token_service.token = "of-another-account"
    assert all("another account" in outcome(source) for source in sources)
    token_service.token = "granted-token"
    assert (list(map(outcome, sources)), token_service.requests) == ([["train"]] * 8, 2)


def test_a_denied_scope_that_waits_for_a_token_holds_up_no_other(api, token_service):
    denied, working = sharing(api, "closed", "open")
    assert "closed" in outcome(denied)
    token_service.revoked = True
    token_service.open.clear()
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(outcome, denied)
        eventually(lambda: token_service.requests == 2)
        assert (outcome(working), again.done()) == (["train"], False)
        token_service.open.set()
    assert ("revoked" in again.result(), outcome(working)) == (True, ["train"])


def test_the_service_gives_all_its_scopes_one_login_and_one_channel(api, token_service):
    projects = [word for index in range(5) for word in ("--project", f"p{index}")]
    with Service(*projects, "--api-endpoint", api.endpoint) as service:
        eventually(lambda: len(service.events("scope_loaded")) == 5)
        # Queued resources and notices fail after their login, since this API lists only nodes.
        eventually(lambda: len({each["scope"] for each in service.events("scope_failed")}) == 10)
    assert (token_service.requests, len(api.peers)) == (1, 1)


def test_rest_scopes_share_a_login_and_renew_it_only_after_a_denial(api, token_service, authority):
    class Handler(Quiet):
        def do_GET(self):
            granted = self.headers["Authorization"] == "Bearer granted-token"
            self.send_response(server.status if granted else 403)
            self.end_headers()
            self.wfile.write(b"{}")

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(Handler, tls, status=200) as server:
        url = f"https://127.0.0.1:{server.server_port}"
        options = {"google": Hosts(url, url), "shared": Connection(api.endpoint)}
        sources = [ComputeSource(api.endpoint, project, **options) for project in "abc"]
        sources.append(NodePoolSource(api.endpoint, f"projects/a/locations/{ZONE}/clusters/c", **options))
        token_service.token = "of-another-account"
        assert all("denies" in outcome(source) for source in sources)
        token_service.token = "granted-token"
        assert (list(map(outcome, sources)), token_service.requests) == ([[]] * 4, 2)
        server.status = 503
        assert all("is down" in outcome(source) for source in sources * 2)
        assert token_service.requests == 2

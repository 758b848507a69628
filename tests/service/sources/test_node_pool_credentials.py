"""The path taken towards GKE and Compute Engine: application default credentials, then REST over TLS."""

import http.server
import json
import socket
import ssl
import threading

import pytest
import trustme

from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.google.endpoint import Endpoint
from tpu_discovery_service.sources.google.node_pools import NodePoolSource
from tpu_discovery_service.sources.google.rest import Hosts

CLUSTER = "projects/p/locations/us-central2-b/clusters/training"
POOLS = f"/v1/{CLUSTER}/nodePools"
MACHINE = "/compute/v1/projects/p/zones/us-central2-b/machineTypes/n2-standard-8"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.seen.append((path, self.headers["Authorization"]))
        status, body = self.server.replies[path]
        self.send_response(status)
        self.send_header("Content-Length", str(len(json.dumps(body))))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def loopback(host, *rest, **options):
        assert host == "127.0.0.1"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def google(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        pool = {"name": "work", "config": {"machineType": "n2-standard-8"}}
        server.seen, server.replies = (
            [],
            {POOLS: (200, {"nodePools": [pool]}), MACHINE: (200, {"guestCpus": 8})},
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def source(google):
    url = f"https://127.0.0.1:{google.server_port}"
    return NodePoolSource(Endpoint.parse("https://127.0.0.1:9"), CLUSTER, Hosts(url, url))


@pytest.fixture
def _logged_in(tmp_path, monkeypatch):
    """A user's credentials, with a token that needs no refresh."""
    user = {"type": "authorized_user", "token": "granted-token", "expiry": "2999-01-01T00:00:00Z"}
    user |= dict.fromkeys(["client_id", "client_secret", "refresh_token"], "unused")
    (tmp_path / "user.json").write_text(json.dumps(user))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "user.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")


@pytest.mark.usefixtures("_logged_in")
def test_both_apis_get_the_token(source, google):
    assert [(pool.name, pool.vcpus) for pool in source.read(30).node_pools] == [("work", 8)]
    assert google.seen == [(POOLS, "Bearer granted-token"), (MACHINE, "Bearer granted-token")]


def test_missing_credentials_say_how_to_log_in(source, google):
    with pytest.raises(SourceError, match="application-default login") as raised:
        source.read(30)
    assert (raised.value.failure.denied, google.seen) == (True, [])


@pytest.mark.usefixtures("_logged_in")
@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((POOLS, body) for body in ([], {"ok": 1}, {"nodePools": [{}]}, {"nodePools": [{"name": "a"}] * 2})),
        *((MACHINE, body) for body in ([], {}, {"guestCpus": "8"}, {"guestCpus": 8, "accelerators": [1]})),
    ],
)
def test_foreign_json_is_no_listing(source, google, path, body):
    google.replies[path] = 200, body
    with pytest.raises(SourceError, match="malformed"):
        source.read(30)


@pytest.mark.usefixtures("_logged_in")
def test_computes_rate_limit_is_no_denial(source, google):
    error = {"code": 403, "message": "Rate Limit Exceeded", "errors": [{"reason": "rateLimitExceeded"}]}
    google.replies[MACHINE] = 403, {"error": error}
    with pytest.raises(SourceError, match="quota") as raised:
        source.read(30)
    assert not raised.value.failure.denied


@pytest.mark.usefixtures("_logged_in")
def test_an_unknown_authority_is_named_as_the_cause(source, google, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SourceError, match=r"not trusted.*SSL_CERT_FILE"):
        source.read(30)
    assert google.seen == []


@pytest.mark.usefixtures("_logged_in")
@pytest.mark.parametrize("path", [POOLS, MACHINE])
def test_a_denial_goes_by_its_error_info(source, google, path):
    facts = {"consumer": "projects/123", "containerInfo": "other", "service": "x.googleapis.com"}
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "SERVICE_DISABLED",
        "metadata": facts,
    }
    google.replies[path] = 403, {"error": {"code": 403, "message": "Off", "details": [info]}}
    with pytest.raises(SourceError, match=r"enable x.googleapis.com --project other.*set-quota-project p`"):
        source.read(30)

"""The Kubernetes source with a broken kubeconfig or server. tests/interop has the real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running import eventually
from tpu_discovery_service.sources import SourceError
from tpu_discovery_service.sources.kubernetes import cluster_sources
from tpu_discovery_service.sources.kubernetes.access import Access
from tpu_discovery_service.sources.kubernetes.hardware import Machine

CLOSED = "https://127.0.0.1:9"
PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1beta1"}


def config(cluster=None, user=None):
    return json.dumps(
        {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": CLOSED} if cluster is None else cluster}],
            "users": [{"name": "it", "user": user or {"token": "s3cret"}}],
        }
    )


def failure(path):
    [source] = cluster_sources(path, [])
    source.watch(lambda: None)
    try:
        with pytest.raises(SourceError) as raised:
            source.read(30)
    finally:
        source.close()
    return raised.value.failure


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config"


@pytest.fixture
def server():
    """Gives every request its `reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = server.reply
            server.seen.append(self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("", "not a whole kubeconfig"),
        ("users: [token: s3cret", "not a whole kubeconfig"),
        ("clusters: []\ncontexts: []", "No current context"),
        (config({"server": CLOSED, "certificate-authority": "absent.crt"}), "certificates"),
        (config(user={"auth-provider": {"name": "gcp"}}), "get-credentials"),
        (config(user={"exec": PLUGIN | {"command": "/absent/plugin"}}), "/absent/plugin"),
        (config(user={"exec": PLUGIN | {"command": "echo", "args": ["s3cret"]}}), "No token came"),
        (config(), f"Cannot read pods from {CLOSED}"),
    ],
)
def test_a_bad_kubeconfig_is_a_failure_that_quotes_no_secret(path, text, words):
    if text is not None:
        path.write_text(text)
    detail = failure(path).detail
    assert words in detail
    assert "s3cret" not in detail


def test_no_server_is_assumed(path):
    path.write_text(config({}))
    with pytest.raises(SourceError, match="names no server"):
        Access(path).client()


def test_a_kubeconfig_may_change_its_token_but_not_its_cluster(path):
    access = Access(path)
    path.write_text(config())
    first = access.client()
    assert access.client() is first
    path.write_text(config(user={"token": "newer"}))
    assert access.client() is not first
    path.write_text(config({"server": "https://127.0.0.2:9"}))
    with pytest.raises(SourceError, match="restart the service"):
        access.client()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (200, b"{}", "malformed"),
        (200, b'{"metadata": {"resourceVersion": "1"}, "items": [', "malformed"),
        (200, b'{"metadata": {"resourceVersion": "1"}, "items": [{}]}', "malformed"),
        (404, b"<html>", "answered 404"),
        (429, b'{"message": "slow down"}', "slow down"),
    ],
)
def test_an_odd_reply_is_never_an_empty_listing(path, server, status, body, words):
    server.reply = status, body
    path.write_text(config({"server": server.url}))
    found = failure(path)
    assert (words in found.detail, found.denied) == (True, False)


def test_no_token_goes_in_the_clear_and_no_proxy_is_used(path, server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.reply = 401, b""
    path.write_text(config({"server": server.url}))
    assert failure(path).denied
    assert {headers["Authorization"] for headers in eventually(lambda: server.seen)} == {None}


def test_each_namespace_is_a_scope(path):
    path.write_text(config())
    scopes = [source.scope for source in cluster_sources(path, ["a", "b", "a"])]
    assert [(scope.name, scope.namespace, scope.endpoint) for scope in scopes] == [
        (f"kubernetes:{path}/namespaces/{name}", name, CLOSED) for name in "ab"
    ]


@pytest.mark.parametrize(
    ("accelerator", "topology", "expected"),
    [
        ("tpu-v4-podslice", "2x2x4", ("v4-32", 16, 16)),
        ("tpu-v6e-slice", "4x4", ("v6e-16", 16, 16)),
        ("tpu-v3-slice", "4x4", ("v3-32", 16, 32)),
        ("tpu-v99", "2x2", ("tpu-v99", 4, None)),
        ("tpu-v6e-slice", None, ("tpu-v6e-slice", None, None)),
        (None, None, (None, None, None)),
    ],
)
def test_hardware_comes_from_labels(accelerator, topology, expected):
    found = Machine(accelerator, topology).hardware()
    assert (found.accelerator_type, found.chips, found.num_shards) == expected

"""The path taken towards Google: application default credentials, then gRPC over TLS."""

import http.server
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.cloud import tpu_v2

from tests.running import Service, eventually
from tests.service.rig import PROJECT, node_name


@pytest.fixture
def token_service():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(400 if server.revoked else 200)
            self.end_headers()
            granted = {"access_token": "granted-token", "expires_in": 3600}
            self.wfile.write(json.dumps({"error": "invalid_grant"} if server.revoked else granted).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revoked = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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
        "token_uri": f"http://127.0.0.1:{token_service.server_port}/token",
    }
    (tmp_path / "key.json").write_text(json.dumps(account))
    return str(tmp_path / "key.json")


@pytest.fixture
def tls_api(tmp_path):
    """Lists one node, for the bearer of the granted token alone. Yields flags and an environment."""

    def list_nodes(_, context):
        if dict(context.invocation_metadata()).get("authorization") != "Bearer granted-token":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no token")
        node = {
            "name": node_name("train"),
            "state": "READY",
            "network_endpoints": [{"ip_address": "192.0.2.7"}],
        }
        return tpu_v2.ListNodesResponse.serialize(tpu_v2.ListNodesResponse(nodes=[node]))

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    leaf = authority.issue_cert("127.0.0.1")
    methods = {"ListNodes": grpc.unary_unary_rpc_method_handler(list_nodes)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", methods)]
    )
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    flags = ["--project", PROJECT, "--api-endpoint", f"https://127.0.0.1:{port}", "--refresh", "0.1"]
    yield flags, os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(tmp_path / "ca.pem")}
    server.stop(None)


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


def test_missing_credentials_say_how_to_log_in(tls_api):
    flags, env = tls_api
    with Service(*flags, env=env) as service:
        logged, *_ = eventually(lambda: service.events("scope_failed")[1:])
        reply = service.get("/tpus/train/master")
        assert reply.code == "upstream_denied"
        assert "gcloud auth application-default login" in reply.json["detail"]
        assert "gcloud auth application-default login" in logged["message"]
        assert (service.get("/healthz").status, service.get("/readyz").status) == (200, 503)

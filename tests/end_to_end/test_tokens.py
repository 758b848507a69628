"""The client renews signed tokens against a real `serve` process."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.issuer import AUDIENCE, EMAIL, StandInIssuer
from tests.running import Service, eventually
from tpu_discovery import Client, Denied, Unavailable

NODE = "projects/p/locations/us-central2-b/nodes/train"


def test_a_watch_under_a_path_prefix_outlives_its_tokens(emulator, cloud):
    expiries, cancel = [], threading.Event()

    def token():
        expiries.append(math.ceil(time.time()) + 2)
        return issuer.token(exp=expiries[-1])

    cloud.create(NODE)
    with StandInIssuer() as issuer, ThreadPoolExecutor(1) as pool:
        source = ("--project", "p", "--api-endpoint", emulator.grpc_url, "--refresh", 0.1)
        access = ("--identity", issuer.url, "--audience", AUDIENCE, "--allow-caller", EMAIL)
        with Service(*source, *access, "--path-prefix", "/tpu-discovery") as service:
            url = f"{service.url}/tpu-discovery"
            client = Client(url, token=token, timeout=30)
            changes = client.watch("train", since=client.resolve("train", wait=30), cancel=cancel)
            assert next(changes).status == "ready"
            expiry, waiting = expiries[-1], pool.submit(next, changes)
            try:
                eventually(lambda: time.time() > expiry + 2)
                assert not waiting.done()
                cloud.preempt(NODE)
                change = waiting.result(30)
            finally:
                cancel.set()
    assert (change.status, change.lost, expiries[-1] > expiry) == ("gone", True, True)


def test_the_services_variable_guards_it_and_no_client_sends_what_it_names(tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("the-secret\n")
    monkeypatch.setenv("TPU_DISCOVERY_TOKEN_FILE", str(tmp_path / "tokens"))
    with Service("--demo") as service:
        with pytest.raises(Denied, match="TPU_DISCOVERY_CLIENT_TOKEN_FILE"):
            Client(service.url, timeout=30).list()
        monkeypatch.setenv("TPU_DISCOVERY_CLIENT_TOKEN_FILE", str(tmp_path / "tokens"))
        assert Client(service.url, timeout=30).list()
    assert [line["cause"] for line in service.events("refused")] == ["no_token"]


def test_a_token_that_only_the_service_takes_for_expired_is_an_outage(monkeypatch):
    with StandInIssuer() as issuer:
        access = ("--identity", issuer.url, "--audience", AUDIENCE, "--allow-caller", EMAIL)
        with Service("--demo", *access) as service:
            expired, foreign = issuer.token(exp=int(time.time()) - 1), issuer.token(aud="other")
            monkeypatch.setattr(time, "time", lambda clock=time.time: clock() - 60)  # this machine is behind
            with pytest.raises(Unavailable, match="expired at") as caught:
                Client(service.url, token=lambda: expired, timeout=30).list()
            assert caught.value.code == "no_token"
            with pytest.raises(Denied):
                Client(service.url, token=lambda: foreign, timeout=30).list()

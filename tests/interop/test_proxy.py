"""What docs/deployment.md says of proxies, behind the real nginx. test_page.py opens the pages there."""

import http.client
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from tests.interop.machine import environment, run
from tests.interop.nginx import FLAGS, PREFIX, nginx
from tests.running import COMMAND, Reply, Service, eventually
from tests.service.rig import PROJECT, node_name
from tpu_discovery import Client
from tpu_discovery_service.emulator.server import Emulator

WORKER = "127.0.0.2"
MASTER = f"grpc://{WORKER}:8470"
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture
def emulator():
    with Emulator() as running:
        running.cloud.create(node_name("train"), addresses=[WORKER])
        yield running


@pytest.fixture
def service(emulator, tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    source = "--project", PROJECT, "--api-endpoint", emulator.url, "--refresh", 0.2
    access = "--token-file", tmp_path / "tokens", "--allow-network", WORKER
    with Service(*source, *access, *FLAGS) as running:
        running.await_ready()
        yield running


@pytest.fixture
def proxied(service, tmp_path):
    with ExitStack() as stack:
        yield lambda changes=None: stack.enter_context(nginx(service, tmp_path, changes))


def get(proxy, path, headers=TOKEN, source="127.0.0.3"):
    context = ssl.create_default_context(cafile=proxy.certificate)
    host = urlsplit(proxy.url).netloc
    with closing(
        http.client.HTTPSConnection(host, context=context, source_address=(source, 0))
    ) as connection:
        connection.request("GET", PREFIX + path, headers=headers)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def held(service):
    return "\ntpu_discovery_waiters 1.0\n" in service.get("/metrics", headers=TOKEN).text


def unchanged(proxy):
    return TOKEN | {"If-None-Match": get(proxy, "/tpus/train/master").headers["ETag"]}


def test_the_client_and_the_cli_resolve_and_wait(proxied, service, emulator, tmp_path):
    proxy = proxied()
    env = environment(TPU_DISCOVERY_URL=proxy.url, TPU_DISCOVERY_TOKEN="secret")
    printed = run(COMMAND, "master", "train", "--ca-file", proxy.certificate, cwd=tmp_path, env=env)
    assert printed == f"{MASTER}\n"
    client = Client(proxy.url, token="secret", ca_file=proxy.certificate, fallback=False)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.master, "later", wait=30)
        eventually(lambda: held(service))
        emulator.cloud.create(node_name("later"), addresses=["192.0.2.9"])
        assert answer.result() == "grpc://192.0.2.9:8470"


def test_a_long_poll_is_held_until_the_tpu_is_preempted(proxied, service, emulator):
    proxy = proxied()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(get, proxy, "/tpus/train/master?wait=30", unchanged(proxy))
        eventually(lambda: held(service))
        emulator.cloud.preempt(node_name("train"))
        assert reply.result().code == "gone"


def test_the_service_sees_the_callers_address_and_url(proxied):
    proxy = proxied()
    assert get(proxy, "/whoami", {}, source=WORKER).json["name"] == "train"
    assert get(proxy, "/whoami", {"X-Forwarded-For": WORKER}).status == 401
    assert get(proxy, "/discovery/tpu/v1", {}).json["rootUrl"] == f"{proxy.url}/"


def test_a_proxy_that_strips_the_prefix_is_told_so(proxied):
    proxy = proxied({"http://tpu_discovery;": "http://tpu_discovery/;"})
    assert "a proxy must not strip it" in get(proxy, "/tpus/train/master").json["detail"]


def test_a_short_read_timeout_ends_a_wait(proxied):
    proxy = proxied({"proxy_read_timeout 310s": "proxy_read_timeout 1s"})
    assert get(proxy, "/tpus/train/master?wait=30", unchanged(proxy)).status == 504


def test_a_cache_stores_nothing_and_defeats_long_polls(proxied, emulator):
    proxy = proxied({"proxy_cache off": "proxy_cache site; proxy_cache_valid 1h"})
    assert get(proxy, "/tpus/train/master?wait=30", unchanged(proxy)).text == f"{MASTER}\n"  # and not 304
    emulator.cloud.delete(node_name("train"))
    eventually(lambda: get(proxy, "/tpus/train/master").status == 404)


def test_a_cache_that_ignores_cache_control_gives_dead_addresses_to_anyone(proxied, service, emulator):
    forced = "proxy_cache site; proxy_cache_valid 1h; proxy_ignore_headers Cache-Control"
    proxy = proxied({"proxy_cache off": forced})
    get(proxy, "/tpus/train/master")
    emulator.cloud.delete(node_name("train"))
    eventually(lambda: service.get(f"{PREFIX}/tpus/train/master", headers=TOKEN).status == 404)
    assert get(proxy, "/tpus/train/master", {}).text == f"{MASTER}\n"

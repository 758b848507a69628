"""Starting and stopping, and the discovery document."""

import re
import socket

import pytest
import requests

from tests.service.emulator.fleet import ZONE, name, short_names
from tpu_discovery import InvalidRequest
from tpu_discovery_service.emulator.server import Emulator


def address(url):
    return "127.0.0.1", int(url.rpartition(":")[2])


def test_a_restart_keeps_ports_and_nodes(emulator, client):
    urls = emulator.url, emulator.grpc_url
    emulator.cloud.create(name("a"))
    emulator.stop()
    for url in urls:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address(url))
    emulator.start()
    assert (emulator.url, emulator.grpc_url) == urls
    assert short_names(client.list_nodes(parent=ZONE)) == ["a"]


@pytest.mark.parametrize(("option", "url"), [("bind", "url"), ("grpc_bind", "grpc_url")])
def test_two_emulators_cannot_share_a_port(emulator, option, url):
    with pytest.raises(InvalidRequest, match="already in use"):
        Emulator(**{option: address(getattr(emulator, url))}).start()


def test_grpc_can_be_left_out():
    with Emulator(grpc_bind=None) as emulator:
        assert requests.get(f"{emulator.url}/emulator/calls", timeout=30).json() == {}
        with pytest.raises(RuntimeError, match="no grpc port"):
            _ = emulator.grpc_url


def test_calls_are_not_logged(client, capfd, caplog):
    caplog.set_level("DEBUG", "werkzeug")
    client.list_nodes(parent=ZONE)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


@pytest.mark.parametrize("path", ["/$discovery/rest?version=v2", "/discovery/tpu/v2"])
def test_the_discovery_document_leads_to_a_node(emulator, http, path):
    emulator.cloud.create(name("a"))
    answer = http("GET", path)
    document = answer.json()
    get = document["resources"]["projects"]["resources"]["locations"]["resources"]["nodes"]["methods"]["get"]
    assert document["rootUrl"] == f"{emulator.url}/"
    node = http("GET", "/" + get["path"].replace("{+name}", name("a"))).json()
    assert node["name"] == name("a")
    assert node.keys() <= document["schemas"][get["response"]["$ref"]]["properties"].keys()
    assert set(re.findall(r'"\$ref":"(\w+)"', answer.text)) == document["schemas"].keys()


@pytest.mark.parametrize("path", ["/$discovery/rest?version=v1", "/discovery/compute/v2"])
def test_other_apis_have_no_document(http, path):
    assert http("GET", path).status_code == 404

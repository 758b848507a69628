"""The APIs over REST."""

import re
import threading
from collections.abc import Callable

from flask import Blueprint, Response, jsonify, request
from google.protobuf import json_format
from google.rpc import code_pb2  # type: ignore[import-untyped]

from .bodies import json_body
from .calls import Caller
from .cloud import Cloud
from .errors import ApiError
from .faults import Garbling
from .messages import Encoding, Node, parse_node
from .methods import Reply

_TPU = "/v2/projects/<project>/locations/<zone>"
_POOLS = "/v1/projects/<project>/locations/<zone>/clusters/<cluster>/nodePools"
_MACHINE_TYPE = "/compute/v1/projects/<project>/zones/<zone>/machineTypes/<machine>"


def routes(cloud: Cloud) -> Blueprint:
    blueprint = Blueprint("google", __name__)
    tpu, provisioning, gke = cloud.tpu_api, cloud.provisioning_api, cloud.gke_api
    views = {
        ("GET", f"{_TPU}/nodes"): _listing(tpu.list_nodes),
        ("GET", f"{_TPU}/nodes/<item>"): _named(tpu.get_node),
        ("GET", f"{_TPU}/queuedResources"): _listing(tpu.list_queued_resources),
        ("GET", f"{_TPU}/queuedResources/<item>"): _named(tpu.get_queued_resource),
        ("POST", f"{_TPU}/nodes"): _creating(provisioning.create_node),
        ("DELETE", f"{_TPU}/nodes/<item>"): _named(provisioning.delete_node),
        ("GET", f"{_TPU}/operations/<item>"): _named(provisioning.get_operation),
        ("GET", _POOLS): _named(gke.list_node_pools, suffix="/nodePools"),
        ("GET", _MACHINE_TYPE): _by_parts(gke.get_machine_type),
    }
    for (verb, path), view in views.items():
        blueprint.add_url_rule(path, f"{verb} {path}", view, methods=[verb])
    return blueprint


def error_response(error: ApiError) -> tuple[Response, int]:
    fields = json_format.MessageToDict(error.status)
    fields |= {"code": error.http_status, "status": code_pb2.Code.Name(error.status.code)}
    return jsonify(error=fields), error.http_status


def _named(answer: Callable[[Caller, str], Reply], suffix: str = "") -> Callable[..., Response]:
    """A view of a method that takes the name between the path's version and `suffix`."""

    def view(**_: str) -> Response:
        caller = _caller()
        return _response(answer(caller, request.path.split("/", 2)[2].removesuffix(suffix)), caller)

    return view


def _listing(answer: Callable[[Caller, str, int, str], Reply]) -> Callable[..., Response]:
    def view(project: str, zone: str) -> Response:
        caller, token = _caller(), _parameter("pageToken", "page_token")
        return _response(answer(caller, f"projects/{project}/locations/{zone}", _page_size(), token), caller)

    return view


def _creating(answer: Callable[[Caller, str, str, Node], Reply]) -> Callable[..., Response]:
    def view(project: str, zone: str) -> Response:
        caller, node_id, node = _caller(), _parameter("nodeId", "node_id"), parse_node(json_body())
        return _response(answer(caller, f"projects/{project}/locations/{zone}", node_id, node), caller)

    return view


def _by_parts(answer: Callable[..., Reply]) -> Callable[..., Response]:
    """A view of a method that takes the path's variables, by name."""

    def view(**parts: str) -> Response:
        caller = _caller()
        return _response(answer(caller, **parts), caller)

    return view


def _parameter(*spellings: str) -> str:
    return next((request.args[each] for each in spellings if each in request.args), "")


def _caller() -> Caller:
    numbers = "enum-encoding=int" in _parameter("$alt", "alt")
    return Caller(Encoding.JSON_ENUM_NUMBERS if numbers else Encoding.JSON, threading.Event())


def _page_size() -> int:
    size = _parameter("pageSize", "page_size") or "0"
    if not re.fullmatch(r"-?[0-9]{1,10}", size):
        raise ApiError(400, f"pageSize is {size!a:.60}. Give a whole number.")
    return int(size)


def _response(reply: Reply, caller: Caller) -> Response:
    body = reply.garbling.spoil(reply.body, caller.encoding) if reply.garbling else reply.body
    response = Response(body, mimetype="text/html" if reply.garbling is Garbling.HTML else "application/json")
    if reply.garbling is Garbling.TRUNCATED:
        response.content_length = len(reply.body)  # the connection closes short of it
    return response

"""The API over REST."""

import re
import threading
from collections.abc import Callable

from flask import Blueprint, Response, jsonify, request
from google.protobuf import json_format
from google.rpc import code_pb2  # type: ignore[import-untyped]

from .calls import Caller
from .errors import ApiError
from .faults import Garbling
from .messages import Encoding
from .methods import Reply
from .tpu_api import TpuApi


def routes(api: TpuApi) -> Blueprint:
    blueprint = Blueprint("tpu", __name__, url_prefix="/v2/projects/<project>/locations/<zone>")

    views = {
        ("GET", "/nodes"): _listing(api.list_nodes),
        ("GET", "/nodes/<item>"): _named(api.get_node),
        ("GET", "/queuedResources"): _listing(api.list_queued_resources),
        ("GET", "/queuedResources/<item>"): _named(api.get_queued_resource),
    }
    for (verb, path), view in views.items():
        blueprint.add_url_rule(path, f"{verb} {path}", view, methods=[verb])
    return blueprint


def error_response(error: ApiError) -> tuple[Response, int]:
    fields = json_format.MessageToDict(error.status)
    fields |= {"code": error.http_status, "status": code_pb2.Code.Name(error.status.code)}
    return jsonify(error=fields), error.http_status


def _named(answer: Callable[[Caller, str], Reply]) -> Callable[..., Response]:
    """A view of a method that takes the name in the path."""

    def view(**_: str) -> Response:
        caller = _caller()
        return _response(answer(caller, request.path.split("/", 2)[2]), caller)

    return view


def _listing(answer: Callable[[Caller, str, int, str], Reply]) -> Callable[..., Response]:
    def view(project: str, zone: str) -> Response:
        caller, token = _caller(), _parameter("pageToken", "page_token")
        return _response(answer(caller, f"projects/{project}/locations/{zone}", _page_size(), token), caller)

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

"""The API over REST."""

import re
import threading

from flask import Blueprint, Response, jsonify, request
from google.protobuf import json_format
from google.rpc import code_pb2  # type: ignore[import-untyped]

from .calls import Caller
from .errors import ApiError
from .faults import Garbling
from .messages import Encoding
from .tpu_api import Reply, TpuApi


def routes(api: TpuApi) -> Blueprint:
    blueprint = Blueprint("tpu", __name__, url_prefix="/v2/projects/<project>/locations/<zone>")

    @blueprint.get("/nodes")
    def list_nodes(project: str, zone: str) -> Response:
        caller, parent = _caller(), f"projects/{project}/locations/{zone}"
        token = _parameter("pageToken", "page_token")
        return _response(api.list_nodes(caller, parent, _page_size(), token), caller)

    @blueprint.get("/nodes/<node>")
    def get_node(project: str, zone: str, node: str) -> Response:
        caller = _caller()
        return _response(api.get_node(caller, f"projects/{project}/locations/{zone}/nodes/{node}"), caller)

    return blueprint


def error_response(error: ApiError) -> tuple[Response, int]:
    fields = json_format.MessageToDict(error.status)
    fields |= {"code": error.http_status, "status": code_pb2.Code.Name(error.status.code)}
    return jsonify(error=fields), error.http_status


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

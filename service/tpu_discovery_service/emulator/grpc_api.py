"""The API over gRPC."""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from google.cloud import tpu_v2
from grpc_status import rpc_status  # type: ignore[import-untyped]

from .calls import Caller
from .errors import ApiError
from .messages import Encoding
from .tpu_api import Reply, TpuApi


def handler(api: TpuApi) -> grpc.GenericRpcHandler:
    def list_nodes(caller: Caller, request: Any) -> Reply:
        return api.list_nodes(caller, request.parent, request.page_size, request.page_token)

    def get_node(caller: Caller, request: Any) -> Reply:
        return api.get_node(caller, request.name)

    methods = {
        "ListNodes": _method(list_nodes, tpu_v2.ListNodesRequest.pb()),
        "GetNode": _method(get_node, tpu_v2.GetNodeRequest.pb()),
    }
    return grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", methods)


def _method(answer: Callable[[Caller, Any], Reply], request_type: Any) -> "grpc.RpcMethodHandler[Any, bytes]":
    def handle(request: Any, context: grpc.ServicerContext) -> bytes:
        caller = Caller(Encoding.PROTOBUF, threading.Event())
        # Or delayed calls whose callers have given up would use up the threads.
        if not context.add_callback(caller.released.set):
            caller.released.set()
        try:
            reply = answer(caller, request)
        except ApiError as error:
            context.abort_with_status(rpc_status.to_status(error.status))
        return reply.garbling.spoil(reply.body, caller.encoding) if reply.garbling else reply.body

    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=request_type.FromString)

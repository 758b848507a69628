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
from .methods import Reply
from .tpu_api import TpuApi


def handler(api: TpuApi) -> grpc.GenericRpcHandler:
    paged = ("parent", "page_size", "page_token")
    methods = {
        "ListNodes": _method(api.list_nodes, tpu_v2.ListNodesRequest.pb().FromString, *paged),
        "GetNode": _method(api.get_node, tpu_v2.GetNodeRequest.pb().FromString, "name"),
        "ListQueuedResources": _method(
            api.list_queued_resources, tpu_v2.ListQueuedResourcesRequest.pb().FromString, *paged
        ),
        "GetQueuedResource": _method(
            api.get_queued_resource, tpu_v2.GetQueuedResourceRequest.pb().FromString, "name"
        ),
    }
    return grpc.method_handlers_generic_handler("google.cloud.tpu.v2.Tpu", methods)


def _method(
    answer: Callable[..., Reply], read: Callable[[bytes], Any], *fields: str
) -> "grpc.RpcMethodHandler[Any, bytes]":
    """A handler that calls `answer` with these fields of the request."""

    def handle(request: Any, context: grpc.ServicerContext) -> bytes:
        caller = Caller(Encoding.PROTOBUF, threading.Event())
        # Or delayed calls whose callers have given up would use up the threads.
        if not context.add_callback(caller.released.set):
            caller.released.set()
        try:
            reply = answer(caller, *(getattr(request, each) for each in fields))
        except ApiError as error:
            context.abort_with_status(rpc_status.to_status(error.status))
        return reply.garbling.spoil(reply.body, caller.encoding) if reply.garbling else reply.body

    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=read)

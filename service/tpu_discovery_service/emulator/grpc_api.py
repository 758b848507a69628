"""The APIs over gRPC."""

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc
from google.cloud import tpu_v2
from google.longrunning import operations_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status  # type: ignore[import-untyped]

from .calls import Caller
from .cloud import Cloud
from .errors import ApiError
from .messages import Encoding, Message
from .methods import Reply
from .node_pools import container_type
from .provisioning_api import ProvisioningApi
from .tpu_api import TpuApi

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, bytes]"


def handlers(cloud: Cloud) -> list[grpc.GenericRpcHandler]:
    operations = operations_pb2.GetOperationRequest.FromString
    services = {
        "google.cloud.tpu.v2.Tpu": _tpu_methods(cloud.tpu_api, cloud.provisioning_api),
        "google.longrunning.Operations": {
            "GetOperation": _method(cloud.provisioning_api.get_operation, operations, "name")
        },
        "google.container.v1.ClusterManager": {
            "ListNodePools": _method(cloud.gke_api.list_node_pools, _read_pools_request, "parent")
        },
    }
    return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]


def _tpu_methods(api: TpuApi, provisioning: ProvisioningApi) -> dict[str, _Handler]:
    paged = ("parent", "page_size", "page_token")
    methods: dict[str, tuple[Callable[..., Reply], tuple[str, ...]]] = {
        "ListNodes": (api.list_nodes, paged),
        "GetNode": (api.get_node, ("name",)),
        "ListQueuedResources": (api.list_queued_resources, paged),
        "GetQueuedResource": (api.get_queued_resource, ("name",)),
        "CreateNode": (provisioning.create_node, ("parent", "node_id", "node")),
        "DeleteNode": (provisioning.delete_node, ("name",)),
    }
    return {
        name: _method(answer, getattr(tpu_v2, f"{name}Request").pb().FromString, *fields)
        for name, (answer, fields) in methods.items()
    }


def _read_pools_request(body: bytes) -> Message:
    return container_type("ListNodePoolsRequest").FromString(body)


def _method(answer: Callable[..., Reply], read: Callable[[bytes], Any], *fields: str) -> _Handler:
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

"""The queued resources of a project, in one zone or in all."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpu_discovery._names import is_name

from ..fleet.node import Node
from ..fleet.request import Request
from ..fleet.scope import Kind, Reading, Scope
from . import SourceError
from .cloud_tpu import SOURCE
from .endpoint import DiscoveryUrl, Endpoint
from .google_errors import MALFORMED
from .tpu_api import TpuApi
from .tpu_messages import enum_name, node_of, pages, timestamp, unreachable_zones, zone_and_id

_MOST_NODES = 10_000  # of one request; far above any real one


class QueuedResourceSource:
    def __init__(self, where: Endpoint | DiscoveryUrl, project: str, zone: str | None) -> None:
        self._parent = f"projects/{project}/locations/{zone or '-'}"
        name = f"queued-resources:{self._parent}"
        self.scope = Scope(
            name=name, source=SOURCE, project=project, zone=zone, kind=Kind.REQUESTS, endpoint=str(where)
        )
        self._project = project
        self._api = TpuApi(where)

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        requests: dict[str, Request] = {}
        locations: list[str] = []
        with self._api.calling(self._project, "tpu.nodes.list", timeout) as client:
            for page in pages(client.list_queued_resources, self._parent, deadline):
                locations += page.unreachable
                requests.update(
                    (each.name, request_of(each, self._project, self.scope.zone))
                    for each in page.queued_resources
                )
        tpus = tuple(tpu for request in requests.values() for tpu in request.placeholders(SOURCE))
        return Reading(tpus, unreachable_zones(locations, self.scope.zone))


def request_of(resource: Any, project: str, asked_zone: str | None) -> Request:
    zone, name = zone_and_id(resource.name, "queuedResources", asked_zone)
    state, error = enum_name(resource.state, "state"), resource.state.failed_data.error
    nodes = [
        replace(node, state=state, created=timestamp(resource.create_time))
        for spec in resource.tpu.node_spec
        for node in _nodes(spec, name, project, zone, spot=resource.HasField("spot"))
    ]
    return Request(
        name=name,
        state=state,
        initiator=enum_name(resource.state, "state_initiator"),
        error_code=error.code,
        error_message=" ".join(error.message.split())[:500],
        nodes=list({node.name: node for node in nodes}.values()),
    )


def _nodes(spec: Any, request: str, project: str, zone: str, *, spot: bool) -> Iterator[Node]:
    slices = spec.multislice_params
    if slices.node_count > _MOST_NODES:
        raise SourceError(MALFORMED)
    numbered = [f"{slices.node_id_prefix or request}-{index}" for index in range(slices.node_count)]
    for name in numbered or [spec.node_id or request]:
        if not is_name(name):
            raise SourceError(MALFORMED)
        node = node_of(spec.node, project, zone, name)
        yield replace(node, spot=spot or node.spot, endpoints=(), health=None, health_description=None)

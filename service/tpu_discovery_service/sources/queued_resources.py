"""The queued resources of a project, in one zone or in all."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpu_discovery._names import is_name

from ..fleet.node import Node
from ..fleet.request import Request
from ..fleet.scope import Kind, Reading, Scope
from ..fleet.tpu import Tpu
from . import CaveatLog, SourceError, odd_name
from .cloud_tpu import SOURCE
from .endpoint import DiscoveryUrl, Endpoint
from .google_errors import MALFORMED
from .tpu_api import Connection, TpuApi
from .tpu_listing import Lister, zone_and_id
from .tpu_messages import enum_name, node_of, timestamp

_MOST_NODES = 10_000  # of one request; far above any real one


class QueuedResourceSource:
    def __init__(
        self,
        where: Endpoint | DiscoveryUrl,
        project: str,
        zone: str | None,
        *,
        shared: Connection | None = None,
    ) -> None:
        self._lister = Lister(project, zone, "queuedResources")
        name = f"queued-resources:{self._lister.parent}"
        self.scope = Scope(
            name=name, source=SOURCE, project=project, zone=zone, kind=Kind.REQUESTS, endpoint=str(where)
        )
        self._project = project
        self._api = TpuApi(where, shared)
        self._caveats = CaveatLog(self.scope)

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        with self._api.calling(self._project, "tpu.nodes.list", timeout) as client:
            listed = self._lister.read(client.list_queued_resources, deadline)
        tpus: list[Tpu] = []
        odd = []
        for name, resource in listed.by_name.items():
            place = zone_and_id(name, "queuedResources", self.scope.zone)
            asked = request_of(resource, self._project, *place).placeholders(SOURCE) if place else []
            # One odd node leaves out its whole request, which would otherwise pass for a smaller group.
            if place and all(map(is_name, (*place, *(tpu.name for tpu in asked)))):
                tpus += asked
            else:
                odd.append(odd_name(name))
        self._caveats.update(odd)
        return Reading(tuple(tpus), listed.unreachable)


def request_of(resource: Any, project: str, zone: str, name: str) -> Request:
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
        reserved=bool(resource.reservation_name)
        or resource.HasField("guaranteed")
        or any(spec.node.scheduling_config.reserved for spec in resource.tpu.node_spec),
        nodes=list({node.name: node for node in nodes}.values()),
    )


def _nodes(spec: Any, request: str, project: str, zone: str, *, spot: bool) -> Iterator[Node]:
    slices = spec.multislice_params
    if slices.node_count > _MOST_NODES:
        raise SourceError(MALFORMED)
    numbered = [f"{slices.node_id_prefix or request}-{index}" for index in range(slices.node_count)]
    for name in numbered or [spec.node_id or request]:
        node = node_of(spec.node, project, zone, name)
        yield replace(node, spot=spot or node.spot, endpoints=(), health=None, health_description=None)

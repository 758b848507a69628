"""The Cloud TPU source: a project's nodes, in one zone or in all."""

import hashlib
import time
from typing import Any

from tpu_discovery._names import is_name

from ..fleet.scope import Reading, Scope
from ..fleet.tpu import Tpu
from . import CaveatLog, odd_name
from .endpoint import DiscoveryUrl, Endpoint
from .tpu_api import Connection, TpuApi
from .tpu_listing import Lister, zone_and_id
from .tpu_messages import node_of

SOURCE = "cloud-tpu"


class CloudTpuSource:
    def __init__(
        self,
        where: Endpoint | DiscoveryUrl,
        project: str,
        zone: str | None,
        *,
        shared: Connection | None = None,
    ) -> None:
        self._lister = Lister(project, zone, "nodes")
        self.scope = Scope(
            name=self._lister.parent, source=SOURCE, project=project, zone=zone, endpoint=str(where)
        )
        self._project = project
        self._api = TpuApi(where, shared)
        self._caveats = CaveatLog(self.scope)
        self._converted: dict[bytes, Tpu] = {}

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        with self._api.calling(self._project, "tpu.nodes.list", timeout) as client:
            listed = self._lister.read(client.list_nodes, deadline)
        converted: dict[bytes, Tpu] = {}
        odd = []
        for node in listed.by_name.values():
            # Most nodes are as they were, and hashing one costs far less than converting it.
            key = hashlib.sha256(node.SerializeToString(deterministic=True)).digest()
            if tpu := self._converted.get(key) or self._convert(node):
                converted[key] = tpu
            else:
                odd.append(odd_name(node.name))
        self._converted = converted
        self._caveats.update(odd)
        latest = {(tpu.zone, tpu.name): tpu for tpu in converted.values()}  # however the project is spelt
        return Reading(tuple(latest.values()), listed.unreachable)

    def _convert(self, node: Any) -> Tpu | None:
        place = zone_and_id(node.name, "nodes", self.scope.zone)
        return (
            node_of(node, self._project, *place).to_tpu(SOURCE)
            if place and all(map(is_name, place))
            else None
        )

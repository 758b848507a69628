"""The Cloud TPU source: a project's nodes, in one zone or in all."""

import hashlib
import time
from typing import Any

from ..fleet.scope import Reading, Scope
from ..fleet.tpu import Tpu
from .endpoint import DiscoveryUrl, Endpoint
from .tpu_api import TpuApi
from .tpu_messages import node_of, pages, unreachable_zones, zone_and_id

SOURCE = "cloud-tpu"


class CloudTpuSource:
    def __init__(self, where: Endpoint | DiscoveryUrl, project: str, zone: str | None) -> None:
        self._parent = f"projects/{project}/locations/{zone or '-'}"
        self.scope = Scope(name=self._parent, source=SOURCE, project=project, zone=zone, endpoint=str(where))
        self._project = project
        self._api = TpuApi(where)
        self._converted: dict[bytes, Tpu] = {}

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        converted: dict[bytes, Tpu] = {}
        locations: list[str] = []
        with self._api.calling(self._project, "tpu.nodes.list", timeout) as client:
            for page in pages(client.list_nodes, self._parent, deadline):
                locations += page.unreachable
                for node in page.nodes:
                    # Most nodes are as they were, and hashing one costs far less than converting it.
                    key = hashlib.sha256(node.SerializeToString(deterministic=True)).digest()
                    converted[key] = self._converted.get(key) or self._convert(node)
        self._converted = converted
        # A node that moves between pages during a listing comes twice; the later copy is the newer.
        latest = {(tpu.zone, tpu.name): tpu for tpu in converted.values()}
        return Reading(tuple(latest.values()), unreachable_zones(locations, self.scope.zone))

    def _convert(self, node: Any) -> Tpu:
        return node_of(node, self._project, *zone_and_id(node.name, "nodes", self.scope.zone)).to_tpu(SOURCE)

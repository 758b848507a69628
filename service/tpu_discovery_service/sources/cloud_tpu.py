"""The Cloud TPU source: a project's nodes, in one zone or in all."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from google.cloud import tpu_v2

from tpu_discovery._addresses import DEFAULT_PORT, is_host
from tpu_discovery._names import is_name

from ..fleet.node import Node
from ..fleet.scope import Reading, Scope
from ..fleet.tpu import Tpu, Worker
from . import SourceError
from .endpoint import DiscoveryUrl, Endpoint
from .google_errors import MALFORMED, TIMED_OUT
from .tpu_api import TpuApi

SOURCE = "cloud-tpu"

# Parsing a page holds the interpreter, and so holds up answers: about 3 ms for 100 nodes of 64 workers.
_PAGE_SIZE = 100
_NODE_NAME = re.compile(r"projects/[^/]+/locations/([^/]+)/nodes/([^/]+)")


class CloudTpuSource:
    def __init__(self, where: Endpoint | DiscoveryUrl, project: str, zone: str | None) -> None:
        self._parent = f"projects/{project}/locations/{zone or '-'}"
        self.scope = Scope(name=self._parent, source=SOURCE, project=project, zone=zone)
        self._project = project
        self._api = TpuApi(where)
        self._converted: dict[bytes, Tpu] = {}

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        converted: dict[bytes, Tpu] = {}
        unreachable: set[str] = set()
        with self._api.calling(self._project, "tpu.nodes.list", timeout) as client:
            for page in pages(client.list_nodes, self._parent, deadline):
                unreachable.update(location.rpartition("/")[2] for location in page.unreachable)
                for node in page.nodes:
                    # Most nodes are as they were, and hashing one costs far less than converting it.
                    key = hashlib.sha256(node.SerializeToString(deterministic=True)).digest()
                    converted[key] = self._converted.get(key) or self._convert(node)
        if unreachable and (self.scope.zone or not all(map(is_name, unreachable)) or "-" in unreachable):
            raise SourceError(
                f"Google reports {self.scope.zone or 'all zones'} as unreachable. Try again later."
            )
        self._converted = converted
        # A node that moves between pages during a listing comes twice; the later copy is the newer.
        latest = {(tpu.zone, tpu.name): tpu for tpu in converted.values()}
        return Reading(tuple(latest.values()), frozenset(unreachable))

    def _convert(self, node: Any) -> Tpu:
        match = _NODE_NAME.fullmatch(node.name)
        if not (match and all(map(is_name, match.groups())) and self.scope.zone in (None, match[1])):
            raise SourceError(MALFORMED)
        config = node.accelerator_config
        return Node(
            name=match[2],
            project=self._project,  # the node's own name may give the project's number
            zone=match[1],
            id=str(node.id) if node.id else None,
            created=timestamp(node.create_time),
            state=enum_name(node, "state"),
            health=enum_name(node, "health") if node.health else None,
            health_description=node.health_description or None,
            accelerator_type=node.accelerator_type or None,
            config_type=enum_name(config, "type_") if config.type_ else None,
            topology=config.topology or None,
            runtime_version=node.runtime_version or None,
            spot=node.scheduling_config.spot or node.scheduling_config.preemptible,
            labels=tuple(node.labels.items()),
            endpoints=tuple(map(_worker, node.network_endpoints)),
            interfaces=max(1, len(node.network_configs)),
        ).to_tpu(SOURCE)


def pages(method: Callable[..., Any], parent: str, deadline: float) -> Iterator[Any]:
    """Each page as raw protobuf, which reads forty times faster than the library's wrappers.

    The library's own pager would give every page the whole timeout.
    """
    token = ""
    seen = {token}
    while (left := deadline - time.monotonic()) > 0:
        request = {"parent": parent, "page_size": _PAGE_SIZE, "page_token": token}
        wrapped = next(iter(method(request=request, timeout=left, retry=None).pages))
        page = type(wrapped).pb(wrapped)
        yield page
        token = page.next_page_token
        if not token:
            return
        if token in seen:
            raise SourceError(MALFORMED)
        seen.add(token)
    raise SourceError(TIMED_OUT)


def enum_name(message: Any, field: str) -> str:
    """The name of an enum field's value, or its number if that is newer than the library."""
    number = getattr(message, field)
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def timestamp(value: Any) -> str | None:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(value.seconds)) if value.seconds else None


def _worker(endpoint: tpu_v2.NetworkEndpoint) -> Worker:
    """A damaged address counts as none, which holds back this TPU and no other."""
    address, external = endpoint.ip_address, endpoint.access_config.external_ip
    port = endpoint.port or DEFAULT_PORT
    if not 0 < port < 65536:
        return Worker(None, DEFAULT_PORT)
    return Worker(address if is_host(address) else None, port, external if is_host(external) else None)

"""Reading the Cloud TPU API's messages."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.cloud import tpu_v2

from tpu_discovery._addresses import DEFAULT_PORT, is_host
from tpu_discovery._names import is_name

from ..fleet.node import Node
from ..fleet.tpu import Worker
from . import SourceError
from .google_errors import MALFORMED, TIMED_OUT

# Parsing a page holds the interpreter, and so holds up answers: about 3 ms for 100 nodes of 64 workers.
_PAGE_SIZE = 100


def zone_and_id(name: str, collection: str, zone: str | None) -> tuple[str, str]:
    """Its project is left aside, since Google may give the project's number there."""
    match = re.fullmatch(f"projects/[^/]+/locations/([^/]+)/{collection}/([^/]+)", name)
    if not (match and all(map(is_name, match.groups())) and zone in (None, match[1])):
        raise SourceError(MALFORMED)
    return match[1], match[2]


def unreachable_zones(locations: Iterable[str], zone: str | None) -> frozenset[str]:
    """The zones that an all-zones listing left out. If it is not clear which, the listing has failed."""
    zones = frozenset(location.rpartition("/")[2] for location in locations)
    if zones and (zone or "-" in zones or not all(map(is_name, zones))):
        raise SourceError(f"Google reports {zone or 'all zones'} as unreachable. Try again later.")
    return zones


def node_of(node: Any, project: str, zone: str, name: str) -> Node:
    config = node.accelerator_config
    return Node(
        name=name,
        project=project,
        zone=zone,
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
        request=node.queued_resource.rpartition("/")[2] or None,
        multislice=node.multislice_node,
    )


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

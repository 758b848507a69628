"""Converts the Cloud TPU API's raw protobuf messages to the fleet's values."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tpu_discovery._rules.addresses import DEFAULT_PORT, is_host
from tpu_discovery._rules.times import format_time

from ...fleet.node import Node
from ...fleet.notices import Notices, Symptom
from ...fleet.queued_resource import QueuedResource
from ...fleet.tpu import Worker
from .. import SourceError
from .errors import MALFORMED

_MAX_NODES = 10_000  # in one queued resource; far above any real one
_MAX_SYMPTOMS = 20  # of one node; each is repeated in every listing that the service gives


def to_node(node: Any, project: str, zone: str, name: str) -> Node:
    config = node.accelerator_config
    return Node(
        name=name,
        project=project,
        zone=zone,
        id=str(node.id) if node.id else None,
        created=_timestamp(node.create_time),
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
        notices=Notices(symptoms=_symptoms(node)),
    )


def to_queued_resource(resource: Any, project: str, zone: str, name: str) -> QueuedResource:
    state, error = enum_name(resource.state, "state"), resource.state.failed_data.error
    nodes = [
        replace(node, state=state, created=_timestamp(resource.create_time))
        for spec in resource.tpu.node_spec
        for node in _requested_nodes(spec, name, project, zone, spot=resource.HasField("spot"))
    ]
    return QueuedResource(
        name=name,
        state=state,
        initiator=enum_name(resource.state, "state_initiator"),
        error_code=error.code,
        error_message=_one_line(error.message),
        reserved=bool(resource.reservation_name)
        or resource.HasField("guaranteed")
        or any(spec.node.scheduling_config.reserved for spec in resource.tpu.node_spec),
        nodes=list({node.name: node for node in nodes}.values()),
    )


def zone_and_id(name: str, collection: str, zone: str | None) -> tuple[str, str] | None:
    """Split a full resource name, or return None if it is not in that collection and zone.

    The project is not compared, since Google may give its number in place of its id.
    """
    match = re.fullmatch(f"projects/[^/]+/locations/([^/]+)/{collection}/(.+)", name, re.DOTALL)
    return (match[1], match[2]) if match and zone in (None, match[1]) else None


def enum_name(message: Any, field: str) -> str:
    """Return the name of an enum field's value, or its number if the library does not know it."""
    number = getattr(message, field)
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def _timestamp(value: Any) -> str | None:
    return format_time(value.seconds) if value.seconds else None


def _one_line(message: str) -> str:
    return " ".join(message.split())[:500]


def _symptoms(node: Any) -> tuple[Symptom, ...]:
    """Return the latest symptoms, oldest first."""
    latest = sorted(node.symptoms, key=lambda each: each.create_time.seconds)[-_MAX_SYMPTOMS:]
    return tuple(
        Symptom(
            enum_name(each, "symptom_type"),
            _timestamp(each.create_time),
            each.worker_id or None,
            _one_line(each.details) or None,
        )
        for each in latest
    )


def _worker(endpoint: Any) -> Worker:
    """Treat a malformed address as missing, so that only this TPU is affected."""
    address, external = endpoint.ip_address, endpoint.access_config.external_ip
    port = endpoint.port or DEFAULT_PORT
    if not 0 < port < 65536:
        return Worker(None, DEFAULT_PORT)
    return Worker(address if is_host(address) else None, port, external if is_host(external) else None)


def _requested_nodes(spec: Any, request: str, project: str, zone: str, *, spot: bool) -> Iterator[Node]:
    slices = spec.multislice_params
    if slices.node_count > _MAX_NODES:
        raise SourceError(MALFORMED)
    numbered = [f"{slices.node_id_prefix or request}-{index}" for index in range(slices.node_count)]
    for name in numbered or [spec.node_id or request]:
        node = to_node(spec.node, project, zone, name)
        yield replace(node, spot=spot or node.spot, endpoints=(), health=None, health_description=None)

"""Builds TensorFlow's ClusterSpec from a list of endpoints."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._errors import InvalidRequest
from .addresses import join_endpoint, split_endpoint


def cluster_spec(
    endpoints: Sequence[str],
    job_name: str = "worker",
    coordinator_name: str | None = None,
    coordinator_address: str | None = None,
) -> dict[str, list[str]]:
    """Return what `tf.train.ClusterSpec` takes, or raise InvalidRequest."""
    spec = {_job("job_name", job_name): list(endpoints)}
    if coordinator_name is None and coordinator_address is None:
        return spec
    if coordinator_name is None or coordinator_address is None:
        raise InvalidRequest("coordinator_name and coordinator_address go together. Give both or neither.")
    if coordinator_name == job_name:
        raise InvalidRequest(
            f"A coordinator named {job_name!r} would replace the workers. Choose another coordinator_name.",
            parameter="coordinator_name",
        )
    spec[_job("coordinator_name", coordinator_name)] = [_coordinator(coordinator_address)]
    return spec


def _job(option: str, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,62}", name):
        raise InvalidRequest(
            f"{option} {name[:80]!r} is not a job name. "
            "Use a letter and then up to 62 letters, digits, underscores or hyphens.",
            parameter=option,
        )
    return name


def _coordinator(address: str) -> str:
    try:
        host, port = split_endpoint(address)
        if port is None:
            raise ValueError(f"{address!r} has no port")
    except ValueError as error:
        raise InvalidRequest(
            f"coordinator_address: {error}. Write it as HOST:PORT.", parameter="coordinator_address"
        ) from None
    return join_endpoint(host, port)

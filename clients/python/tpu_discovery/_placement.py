"""This process's place in a job: found from a TPU's name, or handed over by `exec` or `env`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _frameworks
from ._addresses import host_of, join_endpoint, split_endpoint
from ._errors import Ambiguous, InvalidRequest, Unavailable
from ._frameworks import COORDINATOR, MEGASCALE_PORT, PROCESS_COUNT, PROCESS_ID
from ._machine import this_machine
from ._options import ALLOWANCES, Keywords, Options, check_options
from ._ranks import own_rank, slice_sizes
from ._results import Resolution
from ._subjects import located, named
from ._targets import name_text

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._client import Client
    from ._service import Service


class Worker(NamedTuple):
    """This machine, as one of a TPU's workers."""

    tpu: Resolution
    slice_sizes: list[int]
    rank: int

    def variables(
        self, framework: str, coordinator_port: int | None, megascale_port: int | None
    ) -> dict[str, str]:
        ports = {"coordinator_port": coordinator_port, "megascale_port": megascale_port}
        return _frameworks.variables(framework, self.tpu.endpoints, self.slice_sizes, self.rank, **ports)


class Placement(NamedTuple):
    """What `jax.distributed.initialize` needs. `variables` are all that `env` gives for JAX."""

    coordinator_host: str
    coordinator_port: int
    worker_count: int
    rank: int
    variables: dict[str, str]


def find_worker(
    client: Client, name: str | Sequence[str] | None, rank: int | None, options: Keywords
) -> Worker:
    if rank is not None:
        _frameworks.check_rank(rank)  # neither an outage nor a wait may hide a bad one
    tpu = client.resolve(name, **options)
    sizes = slice_sizes(tpu, os.environ)
    hosts = [host_of(endpoint) for endpoint in _internal(client, name, tpu, options).endpoints]
    return Worker(tpu, sizes, own_rank(hosts, sizes, rank, this_machine(), os.environ))


def identify(
    client: Client, name: str | Sequence[str] | None, rank: int | None, where: Keywords
) -> dict[str, Any]:
    """What `/whoami` would say of this machine, by the rules that `exec` follows."""
    tpu, sizes, own = find_worker(client, name, rank, {**where, "allow": ALLOWANCES})
    index, worker = _frameworks.position(sizes, own)
    known = _description(client._service, name, tpu, check_options(where))
    whole = {"name": tpu.name, "zone": known.get("zone"), "project": known.get("project")}
    return {**whole, "slice": index, "worker": worker, "rank": own}


def _description(
    service: Service, name: str | Sequence[str] | None, tpu: Resolution, where: Options
) -> Mapping[str, Any]:
    if tpu.origin != "service":
        return {}
    try:
        target, options = named(name, where, "has no description")
    except Unavailable:  # the name came from /whoami
        target, _ = located(service, where)
        return {"zone": target.zone, "project": target.project}
    return service.describe(target, options)


def place(
    name: str | Sequence[str] | None = None,
    *,
    rank: int | None = None,
    client: Client,
    coordinator_port: int | None = None,
    megascale_port: int | None = None,
    **options: Unpack[Keywords],
) -> Placement:
    """With no name, a hand-over is the answer and nothing is asked, so an outage cannot split a job."""
    _frameworks.check_settings("jax", coordinator_port, megascale_port)
    if name_text(name) is None and any(os.environ.get(each) for each in (PROCESS_COUNT, PROCESS_ID)):
        return _amend(handed_over(os.environ), rank, coordinator_port, megascale_port)
    return _read(find_worker(client, name, rank, options).variables("jax", coordinator_port, megascale_port))


def _internal(
    client: Client, name: str | Sequence[str] | None, tpu: Resolution, options: Keywords
) -> Resolution:
    """An external address is on no interface of its machine, so workers are matched by internal ones."""
    if options.get("network") != "external" or tpu.origin != "service":
        return tpu
    internal: Keywords = {**options, "network": None, "generation": tpu.generation, "wait": None}
    return client.resolve(name, **internal)


def handed_over(environ: Mapping[str, str]) -> Placement:
    names = (COORDINATOR, PROCESS_COUNT, PROCESS_ID, _frameworks.WORKER_ID, _frameworks.HOSTNAMES)
    try:
        return _read({name: environ[name] for name in (*names, *_frameworks.MEGASCALE) if environ.get(name)})
    except ValueError as error:
        raise InvalidRequest(
            f"The variables from `tpu-discovery exec` are unusable ({error}). "
            f"Give a TPU's name, or unset {PROCESS_COUNT} and {PROCESS_ID}."
        ) from None


def _read(variables: dict[str, str]) -> Placement:
    if missing := [name for name in (COORDINATOR, PROCESS_COUNT, PROCESS_ID) if name not in variables]:
        raise ValueError(f"{missing[0]} is not set")
    host, port = split_endpoint(variables[COORDINATOR])
    if port is None:
        raise ValueError(f"{COORDINATOR} has no port")
    count, rank = variables[PROCESS_COUNT], variables[PROCESS_ID]
    if not all(re.fullmatch(r"[0-9]{1,9}", each) for each in (count, rank)) or int(rank) >= int(count):
        raise ValueError(f"there is no process {rank!r:.40} of {count!r:.40}")
    return Placement(host, port, int(count), int(rank), variables)


def _amend(handed: Placement, rank: int | None, port: int | None, megascale_port: int | None) -> Placement:
    if rank is not None and rank != handed.rank:
        raise Ambiguous(
            f"rank is {rank!r:.80}, but `tpu-discovery exec` started this process as rank {handed.rank}. "
            "Give the rank to `exec` alone."
        )
    variables = dict(handed.variables)
    variables[COORDINATOR] = join_endpoint(handed.coordinator_host, port or handed.coordinator_port)
    if megascale_port and MEGASCALE_PORT in variables:
        variables[MEGASCALE_PORT] = str(megascale_port)
    return _read(variables)

"""The variables that start one worker of a framework. The service and the client share this rendering.

Each comment names the source file that reads the variables under it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ._addresses import host_of, join_endpoint
from ._cluster_spec import cluster_spec
from ._errors import InvalidRequest
from ._options import check_port

FRAMEWORKS = ("jax", "torch", "tensorflow")

COORDINATOR = "JAX_COORDINATOR_ADDRESS"
PROCESS_COUNT = "TPU_DISCOVERY_PROCESS_COUNT"
PROCESS_ID = "TPU_DISCOVERY_PROCESS_ID"
WORKER_ID = "TPU_WORKER_ID"
HOSTNAMES = "TPU_WORKER_HOSTNAMES"
SLICE_COUNT = "MEGASCALE_NUM_SLICES"
SLICE_ID = "MEGASCALE_SLICE_ID"
MEGASCALE_PORT = "MEGASCALE_PORT"
MEGASCALE = ("MEGASCALE_COORDINATOR_ADDRESS", MEGASCALE_PORT, SLICE_COUNT, SLICE_ID)

_JAX_PORT = 8482
_TORCH_PORT = 29500
_MEGASCALE_PORT = 8081


def variables(
    framework: str,
    endpoints: Sequence[str],
    slice_sizes: Sequence[int],
    rank: int,
    *,
    coordinator_port: int | None = None,
    megascale_port: int | None = None,
) -> dict[str, str]:
    """Return the variables of the worker with this rank, or raise InvalidRequest.

    `slice_sizes` divides `endpoints` into slices. If it is empty, they are one slice.
    """
    check_settings(framework, coordinator_port, megascale_port)
    check_rank(rank, len(endpoints))
    sizes = slice_sizes or [len(endpoints)]
    index, worker = position(sizes, rank)
    first, own = host_of(endpoints[0]), endpoints[rank - worker :][: sizes[index]]
    if framework == "jax":
        chosen = {**_jax(first, coordinator_port or _JAX_PORT, len(endpoints), rank), **_slice(own, worker)}
    elif framework == "torch":
        chosen = {
            **_torch(first, coordinator_port or _TORCH_PORT, len(endpoints), rank),
            **_slice(own, worker),
        }
    else:
        chosen = _tensorflow(endpoints, rank)
    return {**chosen, **_megascale(first, megascale_port or _MEGASCALE_PORT, len(sizes), index)}


def shell(variables: Mapping[str, str]) -> str:
    """Return an `export` line for each variable, for `eval` in a POSIX shell."""
    import shlex

    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable's name")
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def check_settings(framework: str, coordinator_port: int | None, megascale_port: int | None) -> None:
    if framework not in FRAMEWORKS:
        raise InvalidRequest(f"framework is {framework!r:.80}. Use {' or '.join(FRAMEWORKS)}.")
    check_port("megascale_port", megascale_port)
    if check_port("coordinator_port", coordinator_port) and framework == "tensorflow":
        raise InvalidRequest("tensorflow has no coordinator_port. Set its workers' port with port.")


def check_rank(rank: object, worker_count: int | None = None) -> None:
    if isinstance(rank, bool) or not isinstance(rank, int) or (rank < 0 and worker_count is None):
        raise InvalidRequest(f"rank is {rank!r:.80}. Give a whole number, 0 or more.")
    if worker_count is not None and not 0 <= rank < worker_count:
        workers = "1 worker" if worker_count == 1 else f"{worker_count} workers"
        raise InvalidRequest(f"rank {rank} is out of range for {workers}. Give 0 to {worker_count - 1}.")


def position(slice_sizes: Sequence[int], rank: int) -> tuple[int, int]:
    """The index of a rank's slice, and its worker id within that slice."""
    for index, size in enumerate(slice_sizes):
        if rank < size:
            return index, rank
        rank -= size
    raise ValueError("the slices have too few workers")


def _jax(host: str, port: int, count: int, rank: int) -> dict[str, str]:
    return {
        # jax/_src/distributed.py
        COORDINATOR: join_endpoint(host, port),
        # tpu_discovery/_placement.py, since JAX has no variable for either
        PROCESS_COUNT: str(count),
        PROCESS_ID: str(rank),
    }


def _torch(host: str, port: int, count: int, rank: int) -> dict[str, str]:
    # torch/distributed/argparse_util.py, as the defaults of the flags in torch/distributed/run.py.
    # torchrun itself sets MASTER_ADDR, RANK and WORLD_SIZE for the processes that it starts.
    return {
        "PET_NNODES": str(count),
        "PET_NODE_RANK": str(rank),
        "PET_RDZV_BACKEND": "static",
        "PET_MASTER_ADDR": host,
        "PET_MASTER_PORT": str(port),
    }


def _tensorflow(endpoints: Sequence[str], rank: int) -> dict[str, str]:
    import json  # slow to import, and only this framework needs it

    # tensorflow/python/distribute/cluster_resolver/tfconfig_cluster_resolver.py
    config = {"cluster": cluster_spec(endpoints), "task": {"type": "worker", "index": rank}}
    return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}


def _slice(endpoints: Sequence[str], worker: int) -> dict[str, str]:
    # jax/_src/clusters/cloud_tpu_cluster.py and torch_xla/_internal/tpu.py. The latter makes
    # CLOUD_TPU_TASK_ID and TPU_PROCESS_ADDRESSES for each process, but only if they are unset.
    return {WORKER_ID: str(worker), HOSTNAMES: ",".join(map(host_of, endpoints))}


def _megascale(host: str, port: int, count: int, index: int) -> dict[str, str]:
    # libtpu, whose source is closed. jax/_src/clusters/cloud_tpu_cluster.py reads all but the port, and
    # Ray's get_tpu_coordinator_env_vars sets the same four in the same form.
    return dict(zip(MEGASCALE, (host, str(port), str(count), str(index)))) if count > 1 else {}

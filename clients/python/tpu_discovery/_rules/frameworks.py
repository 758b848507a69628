"""Builds the environment variables that start one worker of a JAX, PyTorch or TensorFlow job.

Each comment names the source file that reads the variables under it.
"""

from __future__ import annotations

import json
import re
import shlex
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Literal, get_args

from .._errors import InvalidRequest
from .addresses import check_port, host_of, join_endpoint
from .cluster_spec import cluster_spec

Framework = Literal["jax", "torch", "tensorflow"]
FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)

COORDINATOR = "JAX_COORDINATOR_ADDRESS"
PROCESS_COUNT = "TPU_DISCOVERY_PROCESS_COUNT"
PROCESS_ID = "TPU_DISCOVERY_PROCESS_ID"
MASTER_HOST = "PET_MASTER_ADDR"
MASTER_PORT = "PET_MASTER_PORT"
LOCAL_PROCESSES = "PET_NPROC_PER_NODE"
WORKER_ID = "TPU_WORKER_ID"
HOSTNAMES = "TPU_WORKER_HOSTNAMES"
SLICE_COUNT = "MEGASCALE_NUM_SLICES"
SLICE_ID = "MEGASCALE_SLICE_ID"
MEGASCALE_PORT = "MEGASCALE_PORT"
MEGASCALE_COORDINATOR = "MEGASCALE_COORDINATOR_ADDRESS"
MEGASCALE = (MEGASCALE_COORDINATOR, MEGASCALE_PORT, SLICE_COUNT, SLICE_ID)

_JAX_PORT = 8482
_TORCH_PORT = 29500
_MEGASCALE_PORT = 8081


class Job:
    """A job's layout, worked out once so that the variables of each process are cheap to build.

    `slice_sizes` divides `endpoints` into slices, and `processes_per_worker` has a number for each slice.
    If they are empty, there is one slice, with one process on each worker. `torch_processes` has the result
    of `torch_processes` for each slice, if that is known. `alone` says that the one slice is part of a
    larger job, and runs without the rest.
    """

    def __init__(
        self,
        framework: str,
        endpoints: Sequence[str],
        slice_sizes: Sequence[int] = (),
        processes_per_worker: Sequence[int] = (),
        *,
        torch_processes: Sequence[int | None] = (),
        coordinator_port: int | None = None,
        megascale_port: int | None = None,
        alone: bool = False,
    ) -> None:
        check_settings(framework, coordinator_port, megascale_port)
        sizes = slice_sizes or [len(endpoints)]
        self.coordinator = host_of(endpoints[0])
        self._framework = framework
        self._endpoints = endpoints
        self._processes = processes_per_worker or [1] * len(sizes)
        self._torch_processes = torch_processes or [None] * len(sizes)
        self._coordinator_port = coordinator_port
        self._megascale_port = megascale_port or _MEGASCALE_PORT
        self._alone = alone
        # For each slice, then for the end of the job: how many workers, and processes, come before it.
        self._ranks = [0, *accumulate(sizes)]
        self._ids = [0, *accumulate(size * each for size, each in zip(sizes, self._processes))]

    def variables(self, rank: int, process: int | None = None) -> dict[str, str]:
        """Return the variables of one process of the worker with this rank, or raise InvalidRequest."""
        index, id_in_slice, id_in_job = self.numbers(rank, process)
        return self.slice_variables(index, str(id_in_slice), str(id_in_job))

    def numbers(self, rank: int, process: int | None = None) -> tuple[int, int, int]:
        """Return a process's slice, its id within that slice, and its id within the job."""
        check_rank(rank, len(self._endpoints))
        index = bisect_right(self._ranks, rank) - 1
        count = self._processes[index]
        if (process is None and count > 1) or not 0 <= (process or 0) < count:
            containers = "1 TPU container" if count == 1 else f"{count} TPU containers"
            raise InvalidRequest(
                f"Each worker has {containers}. Give process, from 0 to {count - 1}.", parameter="process"
            )
        id_in_slice = (rank - self._ranks[index]) * count + (process or 0)
        return index, id_in_slice, self._ids[index] + id_in_slice

    def slice_variables(self, index: int, id_in_slice: str, id_in_job: str) -> dict[str, str]:
        """Return the variables of one process in the slice with this index.

        The ids are copied as text, so the service can pass placeholders and fill them in for each host.
        """
        first, count = self.coordinator, self._ids[-1]
        if self._framework == "tensorflow":
            chosen = _tensorflow(self._cluster, id_in_job)
        else:
            launcher, port = (_jax, _JAX_PORT) if self._framework == "jax" else (_torch, _TORCH_PORT)
            hosts = [host_of(each) for each in self._workers(index) for _ in range(self._processes[index])]
            chosen = launcher(first, self._coordinator_port or port, count, id_in_job)
            chosen.update(_slice(hosts, id_in_slice))
            if self._framework == "torch" and (on_worker := self._torch_processes[index]):
                chosen[LOCAL_PROCESSES] = str(max(on_worker // self._processes[index], 1))
        if self._alone:  # if these were unset, JAX would read the larger job's from the metadata server
            chosen.update({SLICE_COUNT: "1", SLICE_ID: "0"})
        return {**chosen, **_megascale(first, self._megascale_port, len(self._processes), index)}

    def _workers(self, index: int) -> Sequence[str]:
        return self._endpoints[self._ranks[index] : self._ranks[index + 1]]

    @cached_property
    def _cluster(self) -> str:
        """TensorFlow's ClusterSpec as JSON. The processes of one worker take consecutive ports."""
        tasks = [
            _port_after(endpoint, process) if process else endpoint
            for index, count in enumerate(self._processes)
            for endpoint in self._workers(index)
            for process in range(count)
        ]
        return json.dumps(cluster_spec(tasks), separators=(",", ":"))


def variables(
    framework: str,
    endpoints: Sequence[str],
    slice_sizes: Sequence[int],
    rank: int,
    *,
    coordinator_port: int | None = None,
    megascale_port: int | None = None,
) -> dict[str, str]:
    """Return the variables of the worker with this rank, or raise InvalidRequest."""
    job = Job(
        framework, endpoints, slice_sizes, coordinator_port=coordinator_port, megascale_port=megascale_port
    )
    return job.variables(rank)


def alone_warning(name: str | None, group: str) -> str:
    return f"{name!r} is one slice of {group!r}, and runs alone. For the whole job, name {group!r}."


def torch_processes(chips: int | None, accelerator_type: str | None) -> int | None:
    """Return how many processes PyTorch/XLA runs on a worker with this many chips."""
    # configure_topology in torch_xla/_internal/tpu.py: one for each chip, but two on TPU7x.
    return chips and chips * (2 if re.match("tpu7|v7", accelerator_type or "") else 1)


def shell(variables: Mapping[str, str]) -> str:
    """Return an `export` line for each variable, for `eval` in a POSIX shell."""
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable's name")
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def check_settings(framework: str, coordinator_port: int | None, megascale_port: int | None) -> None:
    if framework not in FRAMEWORKS:
        raise InvalidRequest(
            f"framework is {framework!r:.80}. Use {' or '.join(FRAMEWORKS)}.", parameter="framework"
        )
    check_port("megascale_port", megascale_port)
    if check_port("coordinator_port", coordinator_port) and framework == "tensorflow":
        raise InvalidRequest(
            "tensorflow has no coordinator_port. Set its workers' port with port.",
            parameter="coordinator_port",
        )


def check_rank(rank: object, worker_count: int | None = None) -> None:
    if isinstance(rank, bool) or not isinstance(rank, int) or (rank < 0 and worker_count is None):
        raise InvalidRequest(f"rank is {rank!r:.80}. Give a whole number, 0 or more.", parameter="rank")
    if worker_count is not None and not 0 <= rank < worker_count:
        workers = "1 worker" if worker_count == 1 else f"{worker_count} workers"
        raise InvalidRequest(
            f"rank {rank} is out of range for {workers}. Give 0 to {worker_count - 1}.", parameter="rank"
        )


def position(slice_sizes: Sequence[int], rank: int) -> tuple[int, int]:
    """Return the index of a rank's slice, and its worker id within that slice."""
    for index, size in enumerate(slice_sizes):
        if rank < size:
            return index, rank
        rank -= size
    raise ValueError("the slices have too few workers")


def _jax(host: str, port: int, count: int, process_id: str) -> dict[str, str]:
    return {
        # jax/_src/distributed.py
        COORDINATOR: join_endpoint(host, port),
        # tpu_discovery/_worker/jax_process.py, since JAX has no variable for either
        PROCESS_COUNT: str(count),
        PROCESS_ID: process_id,
    }


def _torch(host: str, port: int, count: int, process_id: str) -> dict[str, str]:
    # torch/distributed/argparse_util.py, as the defaults of the flags in torch/distributed/run.py.
    # torchrun itself sets MASTER_ADDR, RANK and WORLD_SIZE for the processes that it starts.
    return {
        "PET_NNODES": str(count),
        "PET_NODE_RANK": process_id,
        "PET_RDZV_BACKEND": "static",
        MASTER_HOST: host,
        MASTER_PORT: str(port),
    }


def _tensorflow(cluster: str, process_id: str) -> dict[str, str]:
    # tensorflow/python/distribute/cluster_resolver/tfconfig_cluster_resolver.py
    return {"TF_CONFIG": f'{{"cluster":{cluster},"task":{{"type":"worker","index":{process_id}}}}}'}


def _port_after(endpoint: str, steps: int) -> str:
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{int(port) + steps}"


def _slice(hosts: Sequence[str], process_id: str) -> dict[str, str]:
    # jax/_src/clusters/cloud_tpu_cluster.py and torch_xla/_internal/tpu.py. The latter makes
    # CLOUD_TPU_TASK_ID and TPU_PROCESS_ADDRESSES for each process, but only if they are unset.
    return {WORKER_ID: process_id, HOSTNAMES: ",".join(hosts)}


def _megascale(host: str, port: int, count: int, index: int) -> dict[str, str]:
    # libtpu, whose source is closed. jax/_src/clusters/cloud_tpu_cluster.py reads all but the port, and
    # Ray's get_tpu_coordinator_env_vars sets the same four in the same form.
    return dict(zip(MEGASCALE, (host, str(port), str(count), str(index)))) if count > 1 else {}

"""Inherited variables that would contradict or outrank a worker's own, and have to be unset."""

from __future__ import annotations

from collections.abc import Mapping

from ._environment import PROCESSES
from ._frameworks import HOSTNAMES, MEGASCALE, PROCESS_COUNT, PROCESS_ID, WORKER_ID
from ._host_lists import canonical_host, process_hosts

_TASK_ID = "CLOUD_TPU_TASK_ID"


def misleading(variables: Mapping[str, str], environ: Mapping[str, str]) -> list[str]:
    """The names in `environ` to unset when `variables` are set."""
    names = [*MEGASCALE, PROCESS_COUNT, PROCESS_ID]
    if "PET_MASTER_ADDR" in variables:
        names += ["PET_RDZV_ENDPOINT", "PET_STANDALONE"]  # torchrun prefers either to the master's address
    if WORKER_ID in variables and environ.get(_TASK_ID) != variables[WORKER_ID]:
        names.append(_TASK_ID)  # PyTorch/XLA prefers it to the worker id
    if HOSTNAMES in variables and not _may_describe(environ.get(PROCESSES, ""), variables[HOSTNAMES]):
        names.append(PROCESSES)
    return [name for name in names if name in environ and name not in variables]


def _may_describe(processes: str, hostnames: str) -> bool:
    """GKE sets the process list for libtpu, by DNS name. It stays unless it is plainly of another slice."""
    try:
        theirs = process_hosts(processes)
    except ValueError:
        return False
    ours = [canonical_host(host) for host in hostnames.split(",")]
    return len(theirs) == len(ours) and all(
        one == other or not (_is_address(one) and _is_address(other)) for one, other in zip(theirs, ours)
    )


def _is_address(host: str) -> bool:
    return ":" in host or host.rpartition(".")[2].isdigit()

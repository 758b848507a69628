"""What a slice's workload and pods mean: its status, and its workers in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_discovery._addresses import DEFAULT_PORT

from ...fleet.tpu import Status, Tpu, Worker, digest
from .nodes import Machine
from .pods import Pod
from .workloads import Shape, Workload

SOURCE = "kubernetes"

_MOST_WORKERS = 4096  # more than any slice has; a Job may declare two thousand million
_MOST_NAMED = 3  # troubled workers in one reason
_ABSENT = Worker(None, DEFAULT_PORT)


class _Verdict(NamedTuple):
    status: Status
    state: str
    reason: str | None = None
    advice: str | None = None
    workers: tuple[Worker, ...] = ()


@dataclass(frozen=True, slots=True)
class Slice:
    """All that one TPU is made from, so an equal slice can keep its TPU."""

    name: str
    workload: Workload
    shape: Shape
    pods: tuple[Pod, ...] = ()
    group: str | None = None
    position: int | None = None
    restarting: bool = False
    machine: Machine = field(default_factory=Machine)

    def to_tpu(self) -> Tpu:
        workload, parts = self.workload, self.machine.hardware()
        verdict = self._held() or self._by_pods(self.shape.size or 0)
        living = [(pod.seat.index, pod.uid, pod.address) for pod in self.pods if not pod.finished]
        return Tpu(
            name=self.name,
            source=SOURCE,
            zone=self.machine.zone,
            namespace=workload.namespace,
            status=verdict.status,
            state=verdict.state,
            reason=verdict.reason,
            advice=verdict.advice,
            generation=digest(workload.namespace, self.name, workload.uid, living, verdict.workers),
            accelerator_type=parts.accelerator_type,
            topology=parts.topology,
            chips=parts.chips,
            num_shards=parts.num_shards,
            spot=self.machine.spot,
            labels=workload.labels,
            created=workload.created,
            group=self.group,
            slice=self.position,
            multislice=self.group is not None,
            complete=verdict.status is Status.READY,
            workers=verdict.workers,
        )

    def _held(self) -> _Verdict | None:
        """The verdict, where the workload alone decides it."""
        workload, size, kind = self.workload, self.shape.size or 0, self.workload.kind
        if workload.ended:
            advice = f"Create the {kind} again, or use another TPU."
            hidden = (_ABSENT,) * size if size <= _MOST_WORKERS else ()
            return _Verdict(Status.GONE, workload.ended, workload.reason, advice, hidden)
        if workload.suspended:
            advice = f"Resume the {kind}, or wait for its queue to admit it."
            return _Verdict(Status.NOT_READY, "Suspended", f"the {kind} is suspended", advice)
        if self.restarting:
            return _Verdict(Status.NOT_READY, "Restarting", "its Job has failed or is being replaced")
        if flaw := self.shape.flaw or _odd_size(self.shape.size):
            return _Verdict(Status.NOT_READY, "Unordered", flaw, f"Check the {kind}'s spec.")
        return None

    def _by_pods(self, size: int) -> _Verdict:
        if not self.pods:
            return _Verdict(Status.NOT_READY, "Pending", "it has no pods yet")
        seats, strays = _seated(self.pods, size)
        troubles = [
            *strays,
            *(f"worker {i} {words}" for i, pods in enumerate(seats) if (words := _trouble(pods))),
        ]
        workers = tuple(map(_worker, seats))
        if troubles:
            advice = (
                f"Ask again when it is ready; `kubectl get pods -n {self.workload.namespace}` shows more."
            )
            return _Verdict(Status.NOT_READY, "Incomplete", _some(troubles), advice, workers)
        # Neither Running nor Ready is required: a pod may itself be waiting for this answer, in an init
        # container or before its readiness probe can pass.
        starting = any(pod.phase == "Pending" for pod in self.pods)
        return _Verdict(Status.READY, "Pending" if starting else "Running", workers=workers)


def _odd_size(size: int | None) -> str | None:
    if size is None:
        return "its number of workers is not known"
    return None if 0 < size <= _MOST_WORKERS else f"it declares {size} workers"


def _seated(pods: Sequence[Pod], size: int) -> tuple[list[list[Pod]], list[str]]:
    """The pods at each index, and what is wrong with the living pods that fit at none."""
    seats: list[list[Pod]] = [[] for _ in range(size)]
    strays = []
    for pod in pods:
        # Controllers do not number the only pod of a slice.
        index = 0 if size == 1 and pod.seat.index is None else pod.seat.index
        if index is not None and index < size:
            seats[index].append(pod)
        elif not pod.finished:
            words = "has no worker index" if index is None else f"is worker {index} of only {size}"
            strays.append(f"pod {pod.name} {words}")
    return seats, strays


def _trouble(pods: Sequence[Pod]) -> str | None:
    living = [pod for pod in pods if not pod.finished]
    if not living:
        if any(pod.phase == "Succeeded" for pod in pods):
            return "has finished"
        return "has failed" if pods else "is missing"
    if any(pod.terminating for pod in living):
        return "is terminating"
    if len(living) > 1:
        return f"is duplicated by pods {living[0].name} and {living[1].name}"
    if living[0].phase == "Unknown":
        return "is on a node that does not answer"
    if not living[0].address:
        return "has no address" if living[0].node else "is not scheduled"
    return None


def _worker(pods: Sequence[Pod]) -> Worker:
    if _trouble(pods):
        return _ABSENT
    return Worker(next(pod.address for pod in pods if not pod.finished), DEFAULT_PORT)


def _some(troubles: Sequence[str]) -> str:
    more = f"; and {len(troubles) - _MOST_NAMED} more" if len(troubles) > _MOST_NAMED else ""
    return "; ".join(troubles[:_MOST_NAMED]) + more

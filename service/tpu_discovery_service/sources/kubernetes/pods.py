"""A pod that asks for TPUs: the place that its controller gave it, and how it ended. Only numbers are kept
of its environment and annotations."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, replace

from msgspec import Raw, field

from ...fleet.tpu import PodState
from .hardware import Needs
from .wire import Condition, Labels, Message, Metadata, PodSpec, Resource, decode, first_true, number

MOST_WORKERS = 4096  # more than any slice has; a Job may declare two thousand million

_LWS = "leaderworkerset.sigs.k8s.io/"
_PER_POD = (_LWS, "statefulset.kubernetes.io/", "apps.kubernetes.io/", "controller-revision-hash")

Endings = tuple[tuple[int, PodState], ...]
"""For some indices of a Job, how the last deleted pod ended."""


@dataclass(frozen=True, slots=True)
class InJob:
    uid: str


@dataclass(frozen=True, slots=True)
class InLeaderGroup:
    group: str
    subgroup: int | None


@dataclass(frozen=True, slots=True)
class InRayReplica:
    cluster_uid: str
    group: str
    replica: int | str
    """Its number, or where it has none, the pod's name."""


Home = InJob | InLeaderGroup | InRayReplica


@dataclass(frozen=True, slots=True)
class Seat:
    home: Home
    index: int | None
    size: int | None = None
    """The slice's number of workers, where the controller writes that on its pods. Likewise the rest."""
    labels: Labels = ()
    subgroups: range | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    name: str
    namespace: str
    uid: str
    created: str | None
    seat: Seat
    phase: str
    state: PodState
    address: str | None
    node: str
    needs: Needs

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class PodHistory:
    """What the watch has seen of pods, and a listing no longer shows.

    A pod that exits with 0 when it is told to stop has not finished its work. Yet at the last it looks just
    like one that was deleted after finishing, and its Job may count it as done. A pod that did finish may be
    seen to go before its Job is seen to count it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deleted: dict[str, dict[int, PodState]] = {}

    def update(self, before: Pod, after: Pod | None) -> Pod | None:
        """The record to keep. `after` is None for a pod that was deleted."""
        if after is None:
            self._note_deletion(before)
        elif after.phase == "Succeeded":
            known = {PodState.RUNNING: after.state, PodState.TERMINATING: PodState.FAILED}
            state = known.get(before.state, before.state)
            return replace(after, state=state, address=after.address or before.address)
        return after

    def deleted(self, jobs: Collection[str]) -> dict[str, Endings]:
        """By the uid of each of these Jobs that has any. Other Jobs are forgotten."""
        with self._lock:
            self._deleted = {job: each for job, each in self._deleted.items() if each and job in jobs}
            return {job: tuple(each.items()) for job, each in self._deleted.items()}

    def _note_deletion(self, pod: Pod) -> None:
        home, index = pod.seat.home, pod.seat.index or 0
        if not isinstance(home, InJob) or index >= MOST_WORKERS or pod.phase == "Failed":
            return
        with self._lock:
            endings = self._deleted.setdefault(home.uid, {})
            if pod.state is PodState.RUNNING:  # it went while the watch was down
                endings.pop(index, None)
            else:
                endings[index] = PodState.FINISHED if pod.state is PodState.FINISHED else PodState.FAILED


class _Status(Message, frozen=True):
    phase: str = "Pending"
    address: str = field(name="podIP", default="")
    conditions: tuple[Condition, ...] = ()


class _Pod(Message, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: _Status = _Status()


def _reduce(raw: Raw) -> Pod | None:
    pod = decode(raw, _Pod)
    metadata = pod.metadata
    needs = Needs.of(pod.spec, metadata.annotations)
    if needs is None:
        return None
    seat = _in_job(metadata) or _in_leader_group(metadata) or _in_ray_replica(metadata, pod.spec)
    if seat is None:
        return None
    return Pod(
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        created=metadata.creation_timestamp,
        seat=seat,
        phase=pod.status.phase,
        state=_state(pod),
        address=pod.status.address or None,
        node=pod.spec.node_name,
        needs=needs,
    )


def _state(pod: _Pod) -> PodState:
    disrupted = first_true(pod.status.conditions, "DisruptionTarget")
    if pod.status.phase == "Succeeded":
        # Only a pod that still runs is given a grace period. One that always restarts cannot end by itself.
        stopped = (
            disrupted or pod.metadata.deletion_grace_period_seconds or pod.spec.restart_policy == "Always"
        )
        return PodState.FAILED if stopped else PodState.FINISHED
    if pod.status.phase == "Failed":
        return PodState.FAILED
    return PodState.TERMINATING if disrupted or pod.metadata.deletion_timestamp else PodState.RUNNING


def _in_job(pod: Metadata) -> Seat | None:
    # Every release writes the annotation; only newer ones add the label.
    key, job = "batch.kubernetes.io/job-completion-index", pod.controller("Job")
    return Seat(InJob(job.uid), number(pod.annotations.get(key, pod.labels.get(key)))) if job else None


def _in_leader_group(pod: Metadata) -> Seat | None:
    """The numbering is that of LeaderWorkerSet's own TPU_WORKER_ID: a leader with no TPU is no worker."""
    if not {f"{_LWS}name", f"{_LWS}group-index"} <= pod.labels.keys():
        return None
    group = f"{pod.labels[f'{_LWS}name']}-{pod.labels[f'{_LWS}group-index']}"
    index, size = number(pod.labels.get(f"{_LWS}worker-index")), number(pod.annotations.get(f"{_LWS}size"))
    if index and pod.annotations.get(f"{_LWS}leader-requests-tpus") != "true":
        index, size = index - 1, size and size - 1
    labels = tuple(sorted(label for label in pod.labels.items() if not label[0].startswith(_PER_POD)))
    subgroup_size = number(pod.annotations.get(f"{_LWS}subgroup-size"))
    if not subgroup_size:
        return Seat(InLeaderGroup(group, None), index, size, labels)
    # Each subgroup is a slice of its own. Subgroups of one pod count from 1 if a leader with no TPU has 0.
    subgroup = number(pod.labels.get(f"{_LWS}subgroup-index")) or 0
    first = int(subgroup_size == 1 and subgroup != index)
    subgroups = range(first, first + size // subgroup_size) if size and not size % subgroup_size else None
    return Seat(
        InLeaderGroup(group, subgroup), index and index % subgroup_size, subgroup_size, labels, subgroups
    )


def _in_ray_replica(pod: Metadata, spec: PodSpec) -> Seat | None:
    cluster, group = pod.controller("RayCluster"), pod.labels.get("ray.io/group")
    if not (cluster and group):
        return None
    # Where GKE's webhook numbered the pod, libtpu goes by that. KubeRay has numbered its own since 1.5.
    replica, index = number(pod.labels.get("replicaIndex", "").rpartition("-")[2]), _host_index(spec)
    if replica is None or index is None:
        replica = number(pod.labels.get("ray.io/worker-group-replica-index"))
        index = number(pod.labels.get("ray.io/replica-host-index"))
    return Seat(InRayReplica(cluster.uid, group, pod.name if replica is None else replica), index)


def _host_index(spec: PodSpec) -> int | None:
    """On TPU7x the webhook numbers a slice's containers in turn. On others a pod's containers share an id."""
    ids = [number(each.variables.get("TPU_WORKER_ID")) for each in spec.tpu_containers]
    if not ids or ids[0] is None:
        return None
    host = ids[0] // len(ids)
    return host if ids == list(range(host * len(ids), (host + 1) * len(ids))) else ids[0]


PODS = Resource("/api/v1", "pods", _reduce)

"""A pod that requests TPUs, and the place that its controller gave it. Only numbers are kept of its
environment and annotations."""

import re
from dataclasses import dataclass

from msgspec import Raw, field, json

from .nodes import Machine
from .wire import Condition, Container, Labels, Message, Metadata, PodSpec, Resource, first_true

_LWS = "leaderworkerset.sigs.k8s.io/"
_PER_POD = (_LWS, "statefulset.kubernetes.io/", "apps.kubernetes.io/", "controller-revision-hash")


@dataclass(frozen=True, slots=True)
class InJob:
    uid: str


@dataclass(frozen=True, slots=True)
class InLeaderGroup:
    name: str


@dataclass(frozen=True, slots=True)
class InRayReplica:
    cluster_uid: str
    group: str
    name: str


Home = InJob | InLeaderGroup | InRayReplica


@dataclass(frozen=True, slots=True)
class Seat:
    home: Home
    index: int | None
    size: int | None = None
    """The slice's number of workers, where the controller writes that on its pods. Likewise `labels`."""
    labels: Labels = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    name: str
    namespace: str
    uid: str
    created: str | None
    seat: Seat
    phase: str
    terminating: bool
    address: str | None
    node: str
    wants: Machine

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class _Status(Message, frozen=True):
    phase: str = "Pending"
    address: str = field(name="podIP", default="")
    conditions: tuple[Condition, ...] = ()


class _Pod(Message, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: _Status = _Status()


def _reduce(raw: Raw) -> Pod | None:
    pod = json.decode(raw, type=_Pod)
    metadata, container = pod.metadata, pod.spec.tpu_container
    if container is None:
        return None
    seat = _in_job(metadata) or _in_leader_group(metadata) or _in_ray_replica(metadata, container)
    if seat is None:
        return None
    return Pod(
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        created=metadata.creation_timestamp,
        seat=seat,
        phase=pod.status.phase,
        terminating=bool(
            metadata.deletion_timestamp or first_true(pod.status.conditions, "DisruptionTarget")
        ),
        address=pod.status.address or None,
        node=pod.spec.node_name,
        wants=Machine.of(pod.spec.node_selector),
    )


def _in_job(pod: Metadata) -> Seat | None:
    # Every release writes the annotation; only newer ones add the label.
    key, job = "batch.kubernetes.io/job-completion-index", pod.controller("Job")
    return Seat(InJob(job.uid), _number(pod.annotations.get(key, pod.labels.get(key)))) if job else None


def _in_leader_group(pod: Metadata) -> Seat | None:
    """The numbering is that of LeaderWorkerSet's own TPU_WORKER_ID: a leader with no TPU is no worker."""
    if not {f"{_LWS}name", f"{_LWS}group-index"} <= pod.labels.keys():
        return None
    name = f"{pod.labels[f'{_LWS}name']}-{pod.labels[f'{_LWS}group-index']}"
    index, size = _number(pod.labels.get(f"{_LWS}worker-index")), _number(pod.annotations.get(f"{_LWS}size"))
    if index and pod.annotations.get(f"{_LWS}leader-requests-tpus") != "true":
        index, size = index - 1, size and size - 1
    if subgroup_size := _number(pod.annotations.get(f"{_LWS}subgroup-size")):
        # Each subgroup is a slice of its own.
        name = f"{name}-{pod.labels.get(f'{_LWS}subgroup-index', '0')}"
        index, size = index and index % subgroup_size, subgroup_size
    labels = sorted(label for label in pod.labels.items() if not label[0].startswith(_PER_POD))
    return Seat(InLeaderGroup(name), index, size, tuple(labels))


def _in_ray_replica(pod: Metadata, container: Container) -> Seat | None:
    cluster, group = pod.controller("RayCluster"), pod.labels.get("ray.io/group")
    if not (cluster and group):
        return None
    # Where GKE's webhook numbered the pod, libtpu goes by that. KubeRay has numbered its own since 1.5.
    replica = _number(pod.labels.get("replicaIndex", "").rpartition("-")[2])
    index = _number(next((each.value for each in container.env if each.name == "TPU_WORKER_ID"), None))
    if replica is None or index is None:
        replica = _number(pod.labels.get("ray.io/worker-group-replica-index"))
        index = _number(pod.labels.get("ray.io/replica-host-index"))
    name = pod.name if replica is None else f"{cluster.name}-{group}-{replica}"
    return Seat(InRayReplica(cluster.uid, group, name), index)


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None


PODS = Resource("/api/v1", "pods", _reduce)

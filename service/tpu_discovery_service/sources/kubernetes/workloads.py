"""Jobs, JobSets and RayClusters: how many workers each declares, and whether it still runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Raw, json

from .nodes import Machine
from .wire import Condition, Labels, Message, Metadata, Owner, Resource, Template, first_true

# A Job has the last two from the moment that its outcome is certain, while its pods are still being stopped.
_ENDINGS = {
    "Complete": "Complete",
    "Completed": "Completed",
    "Failed": "Failed",
    "SuccessCriteriaMet": "Complete",
    "FailureTarget": "Failed",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    kind: str
    name: str
    namespace: str
    uid: str = ""
    created: str | None = None
    labels: Labels = ()
    suspended: bool = False
    ended: str | None = None
    """Complete, Completed, Failed or Deleting."""
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Shape:
    """What a workload declares about one slice."""

    size: int | None
    wants: Machine
    flaw: str | None = None
    """Why its pods can never be a whole slice."""


@dataclass(frozen=True, slots=True)
class Job:
    workload: Workload
    shape: Shape
    job_set: Owner | None


@dataclass(frozen=True, slots=True)
class JobSet:
    workload: Workload
    jobs: tuple[tuple[str, int, Shape], ...]
    """The name, replicas and shape of each replicated job that requests TPUs, in the order declared."""


@dataclass(frozen=True, slots=True)
class RayCluster:
    workload: Workload
    hosts: tuple[tuple[str, int], ...]
    """For each worker group, the pods in one replica."""


class _Status(Message, frozen=True):
    conditions: tuple[Condition, ...] = ()


class _JobSpec(Message, frozen=True):
    template: Template = Template()
    completions: int | None = None
    parallelism: int = 1
    completion_mode: str = ""
    suspend: bool = False


class _Job(Message, frozen=True):
    metadata: Metadata
    spec: _JobSpec
    status: _Status = _Status()


class _JobTemplate(Message, frozen=True):
    spec: _JobSpec = _JobSpec()


class _ReplicatedJob(Message, frozen=True):
    name: str
    template: _JobTemplate
    replicas: int = 1


class _JobSetSpec(Message, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...] = ()
    suspend: bool = False


class _JobSet(Message, frozen=True):
    metadata: Metadata
    spec: _JobSetSpec = _JobSetSpec()
    status: _Status = _Status()


class _WorkerGroup(Message, frozen=True):
    group_name: str
    num_of_hosts: int = 1


class _RaySpec(Message, frozen=True):
    worker_group_specs: tuple[_WorkerGroup, ...] = ()
    suspend: bool = False


class _RayCluster(Message, frozen=True):
    metadata: Metadata
    spec: _RaySpec = _RaySpec()


def _job(raw: Raw) -> Job | None:
    job = json.decode(raw, type=_Job)
    if not job.spec.template.spec.tpu_container:
        return None
    workload = _workload("Job", job.metadata, job.spec.suspend, job.status.conditions)
    return Job(workload, _shape(job.spec), job.metadata.controller("JobSet"))


def _job_set(raw: Raw) -> JobSet | None:
    whole = json.decode(raw, type=_JobSet)
    jobs = tuple(
        (each.name, each.replicas, _shape(each.template.spec))
        for each in whole.spec.replicated_jobs
        if each.template.spec.template.spec.tpu_container
    )
    workload = _workload("JobSet", whole.metadata, whole.spec.suspend, whole.status.conditions)
    return JobSet(workload, jobs) if jobs else None


def _ray_cluster(raw: Raw) -> RayCluster:
    cluster = json.decode(raw, type=_RayCluster)
    hosts = tuple((group.group_name, group.num_of_hosts) for group in cluster.spec.worker_group_specs)
    return RayCluster(_workload("RayCluster", cluster.metadata, cluster.spec.suspend, ()), hosts)


def _shape(spec: _JobSpec) -> Shape:
    size = spec.parallelism if spec.completions is None else spec.completions
    flaw = None
    if size > 1 and spec.completion_mode == "NonIndexed":
        flaw = "its completionMode is not Indexed, so its pods have no order"
    elif spec.parallelism < size:
        flaw = f"its parallelism lets only {spec.parallelism} of {size} workers run at once"
    return Shape(size, Machine.of(spec.template.spec.node_selector), flaw)


def _workload(kind: str, metadata: Metadata, suspended: bool, conditions: Sequence[Condition]) -> Workload:
    ending = first_true(conditions, *_ENDINGS)
    ended, reason = (_ENDINGS[ending.type], ending.reason or None) if ending else (None, None)
    return Workload(
        kind=kind,
        name=metadata.name,
        namespace=metadata.namespace,
        uid=metadata.uid,
        created=metadata.creation_timestamp,
        labels=tuple(sorted(metadata.labels.items())),
        suspended=suspended,
        ended="Deleting" if metadata.deletion_timestamp else ended,
        reason=reason,
    )


JOBS = Resource("/apis/batch/v1", "jobs", _job)
JOB_SETS = Resource("/apis/jobset.x-k8s.io/v1alpha2", "jobsets", _job_set, custom=True)
RAY_CLUSTERS = Resource("/apis/ray.io/v1", "rayclusters", _ray_cluster, custom=True)

"""Which slices a cluster has, and which pods are in each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .nodes import Machine
from .pods import Home, InJob, InLeaderGroup, InRayReplica, Pod
from .slice import Slice
from .workloads import Job, JobSet, RayCluster, Shape, Workload

# Each declared slice takes memory, and whoever may create a JobSet chooses the number.
_MOST_SLICES = 4096

_Homes = Mapping[tuple[str, Home], tuple[Pod, ...]]


@dataclass(frozen=True)
class Contents:
    pods: tuple[Pod, ...] = ()
    jobs: tuple[Job, ...] = ()
    job_sets: tuple[JobSet, ...] = ()
    ray_clusters: tuple[RayCluster, ...] = ()
    nodes: tuple[tuple[str, Machine], ...] = ()


def slices(contents: Contents) -> Iterator[Slice]:
    homes, nodes = _by_home(contents.pods), dict(contents.nodes)
    found = (*_of_jobs(contents, homes), *_of_leaders(homes), *_of_ray(contents.ray_clusters, homes))
    return (replace(each, machine=_machine(each, nodes)) for each in found)


def _by_home(pods: Sequence[Pod]) -> _Homes:
    homes: dict[tuple[str, Home], list[Pod]] = {}
    # A fixed order keeps replicas equal, whatever order each heard of the pods in.
    for pod in sorted(pods, key=lambda pod: pod.name):
        homes.setdefault((pod.namespace, pod.seat.home), []).append(pod)
    return {home: tuple(members) for home, members in homes.items()}


def _machine(found: Slice, nodes: Mapping[str, Machine]) -> Machine:
    pods = [pod for pod in found.pods if not pod.finished] or found.pods
    wanted = pods[0].wants if pods else found.shape.wants
    return next((nodes[pod.node] for pod in pods if pod.node in nodes), wanted)


def _of_jobs(contents: Contents, homes: _Homes) -> Iterator[Slice]:
    unclaimed = {(job.workload.namespace, job.workload.name): job for job in contents.jobs}
    attempts: dict[str, int] = {}
    for each in contents.jobs:
        if each.job_set:
            attempts[each.job_set.uid] = max(attempts.get(each.job_set.uid, 0), _attempt(each))
    for job_set in contents.job_sets:
        for declared in _declared(job_set):
            job = unclaimed.get((job_set.workload.namespace, declared.name))
            if job and job.job_set:
                del unclaimed[job.workload.namespace, declared.name]
            ours = job and job.job_set and job.job_set.uid == job_set.workload.uid
            yield _filled(declared, job, homes, attempts[job_set.workload.uid]) if job and ours else declared
    for job in unclaimed.values():
        # A Job whose JobSet is not known has a group but no position, so nobody is given a rank from it.
        group = job.job_set.name if job.job_set else None
        yield Slice(job.workload.name, job.workload, job.shape, _pods(job, homes), group=group)


def _declared(job_set: JobSet) -> list[Slice]:
    whole = job_set.workload
    if sum(max(replicas, 0) for _, replicas, _ in job_set.jobs) > _MOST_SLICES:
        return [Slice(whole.name, whole, Shape(None, Machine(), f"it has more than {_MOST_SLICES} slices"))]
    jobs = [(f"{name}-{index}", shape) for name, replicas, shape in job_set.jobs for index in range(replicas)]
    return [
        Slice(f"{whole.name}-{name}", whole, shape, group=whole.name, position=position)
        for position, (name, shape) in enumerate(jobs)
    ]


def _attempt(job: Job) -> int:
    """A JobSet restarts by replacing all of its Jobs, one after another."""
    text = dict(job.workload.labels).get("jobset.sigs.k8s.io/restart-attempt", "")
    return int(text) if text.isdecimal() else 0


def _filled(declared: Slice, job: Job, homes: _Homes, latest_attempt: int) -> Slice:
    whole, own = declared.workload, job.workload
    if own.ended == "Complete" and not whole.ended:
        whole = replace(whole, ended=own.ended, reason=own.reason)
    # The JobSet may yet replace a Job that has failed or is being deleted.
    restarting = own.ended in ("Failed", "Deleting") or _attempt(job) < latest_attempt
    return replace(declared, workload=whole, shape=job.shape, pods=_pods(job, homes), restarting=restarting)


def _pods(job: Job, homes: _Homes) -> tuple[Pod, ...]:
    return homes.get((job.workload.namespace, InJob(job.workload.uid)), ())


def _of_leaders(homes: _Homes) -> Iterator[Slice]:
    for (namespace, home), pods in homes.items():
        if isinstance(home, InLeaderGroup):
            living = [pod for pod in pods if not pod.finished] or pods
            first, sizes = living[0], {pod.seat.size for pod in living}
            workload = Workload(
                kind="LeaderWorkerSet",
                name=home.name,
                namespace=namespace,
                created=first.created,
                labels=first.seat.labels,
            )
            yield Slice(
                home.name, workload, Shape(sizes.pop() if len(sizes) == 1 else None, first.wants), pods
            )


def _of_ray(clusters: Sequence[RayCluster], homes: _Homes) -> Iterator[Slice]:
    by_uid = {cluster.workload.uid: cluster for cluster in clusters}
    for (_, home), pods in homes.items():
        if isinstance(home, InRayReplica) and (cluster := by_uid.get(home.cluster_uid)):
            size = dict(cluster.hosts).get(home.group)
            yield Slice(home.name, cluster.workload, Shape(size, pods[0].wants), pods)

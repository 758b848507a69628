"""Which slices a cluster has, which pods are in each, and which slices are one multislice job."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .hardware import Needs, Node
from .pods import Endings, Home, InJob, InLeaderGroup, InRayReplica, Pod
from .slice import Slice
from .wire import number
from .workloads import Job, JobSet, RayCluster, ReplicatedJob, Shape, Workload

# Each declared slice takes memory, and whoever may create a workload chooses the number.
_MOST_SLICES = 4096

_Homes = Mapping[tuple[str, Home], tuple[Pod, ...]]


@dataclass(frozen=True)
class Contents:
    pods: tuple[Pod, ...] = ()
    jobs: tuple[Job, ...] = ()
    job_sets: tuple[JobSet, ...] = ()
    ray_clusters: tuple[RayCluster, ...] = ()
    nodes: tuple[Node, ...] = ()
    deleted: Mapping[str, Endings] = field(default_factory=dict)
    """By the uid of the Job."""


def slices(contents: Contents) -> Iterator[Slice]:
    homes, nodes = _by_home(contents.pods), {node.name: node for node in contents.nodes}
    found = (*_of_jobs(contents, homes), *_of_leaders(homes), *_of_ray(contents.ray_clusters, homes))
    return (_on_nodes(each, nodes) for each in _without_clashes(found))


def _by_home(pods: Sequence[Pod]) -> _Homes:
    homes: dict[tuple[str, Home], list[Pod]] = {}
    # A fixed order keeps replicas equal, whatever order each heard of the pods in.
    for pod in sorted(pods, key=lambda pod: pod.name):
        homes.setdefault((pod.namespace, pod.seat.home), []).append(pod)
    return {home: tuple(members) for home, members in homes.items()}


def _living_or_all(pods: Sequence[Pod]) -> Sequence[Pod]:
    return [pod for pod in pods if not pod.ended] or pods


def _on_nodes(found: Slice, nodes: Mapping[str, Node]) -> Slice:
    known = tuple(nodes[pod.node] for pod in _living_or_all(found.pods) if pod.node in nodes)
    return replace(found, nodes=known) if known else found


def _without_clashes(found: Sequence[Slice]) -> Iterator[Slice]:
    """A group name that is derived may be taken. The group's slices then get no position, so no rank."""
    names = Counter((each.workload.namespace, each.name) for each in found)
    names.update((each.workload.namespace, each.group or "") for each in found if each.position == 0)
    for each in found:
        derived = each.group and each.group != each.workload.name
        clash = derived and names[each.workload.namespace, each.group or ""] > 1
        yield replace(each, position=None) if clash else each


def _of_jobs(contents: Contents, homes: _Homes) -> Iterator[Slice]:
    def filled(empty: Slice, job: Job) -> Slice:
        own = job.workload
        pods, deleted = homes.get((own.namespace, InJob(own.uid)), ()), contents.deleted.get(own.uid, ())
        return replace(empty, shape=job.shape, pods=pods, completed=job.completed, deleted=deleted)

    unclaimed = {(job.workload.namespace, job.workload.name): job for job in contents.jobs}
    owned: dict[str, dict[str, Job]] = {}
    for each in contents.jobs:
        if each.job_set:
            owned.setdefault(each.job_set.uid, {})[each.workload.name] = each
    for job_set in contents.job_sets:
        jobs = owned.get(job_set.workload.uid, {})
        for declared in _of_job_set(job_set, jobs):
            # The Job of an earlier JobSet of this name gives way too.
            if (job := unclaimed.get((job_set.workload.namespace, declared.name))) and job.job_set:
                del unclaimed[job.workload.namespace, declared.name]
            yield filled(declared, jobs[declared.name]) if declared.name in jobs else declared
    for job in unclaimed.values():
        alone = Slice(job.workload.name, job.workload, job.shape)
        if job.job_set:
            # Its JobSet is not known. With a group but no position, nobody is given a rank from it.
            alone = replace(alone, group=job.job_set.name, multislice=True, owner_uid=job.job_set.uid)
        yield filled(alone, job)


def _of_job_set(job_set: JobSet, jobs: Mapping[str, Job]) -> Iterator[Slice]:
    """Every slice that it declares, without pods."""
    whole = job_set.workload
    if sum(each.replicas for _, members in job_set.groups for each in members) > _MOST_SLICES:
        yield Slice(whole.name, whole, Shape(None, Needs(), f"it has more than {_MOST_SLICES} slices"))
        return
    attempt = max(map(_attempt, jobs.values()), default=0)
    for group, members in job_set.groups:
        found = [one for each in members for one in _of_replicated_job(whole, each, jobs, attempt)]
        yield from _positioned(group, found)


def _of_replicated_job(
    whole: Workload, declared: ReplicatedJob, jobs: Mapping[str, Job], latest_attempt: int
) -> Iterator[Slice]:
    names = [f"{whole.name}-{declared.name}-{index}" for index in range(declared.replicas)]
    complete = replace(whole, ended=whole.ended or "Complete", succeeded=True)
    # The JobSet counts its successful Jobs without naming them, so the count must cover all that are missing.
    missing_succeeded = declared.succeeded >= sum(n not in jobs or jobs[n].workload.succeeded for n in names)
    for name in names:
        job = jobs.get(name)
        if job is None:
            yield Slice(name, complete if missing_succeeded else whole, declared.shape)
        elif job.workload.succeeded and _attempt(job) == latest_attempt:
            yield Slice(name, replace(complete, reason=whole.reason or job.workload.reason), declared.shape)
        else:
            # The JobSet may yet replace a Job that has failed or is being deleted.
            restarting = job.workload.ended is not None or _attempt(job) < latest_attempt
            yield Slice(name, whole, declared.shape, restarting=restarting)


def _attempt(job: Job) -> int:
    """A JobSet restarts by replacing all of its Jobs, one after another."""
    return number(dict(job.workload.labels).get("jobset.sigs.k8s.io/restart-attempt")) or 0


def _of_leaders(homes: _Homes) -> Iterator[Slice]:
    groups: dict[tuple[str, str], dict[int, Slice]] = {}
    for (namespace, home), pods in homes.items():
        if isinstance(home, InLeaderGroup):
            living = _living_or_all(pods)
            first, sizes = living[0], {pod.seat.size for pod in living}
            name = home.group if home.subgroup is None else f"{home.group}-{home.subgroup}"
            workload = Workload(
                kind="LeaderWorkerSet",
                name=name,
                namespace=namespace,
                created=first.created,
                labels=first.seat.labels,
            )
            found = Slice(name, workload, Shape(sizes.pop() if len(sizes) == 1 else None, first.needs), pods)
            if home.subgroup is None:
                yield found
            else:
                groups.setdefault((namespace, home.group), {})[home.subgroup] = found
    for (_, group), subgroups in groups.items():
        yield from _joined(group, subgroups, _living_or_all(subgroups[min(subgroups)].pods)[0].seat.subgroups)


def _of_ray(clusters: Sequence[RayCluster], homes: _Homes) -> Iterator[Slice]:
    by_uid = {cluster.workload.uid: cluster for cluster in clusters}
    groups: dict[tuple[str, str], dict[int, Slice]] = {}
    for (_, home), pods in homes.items():
        if isinstance(home, InRayReplica) and (cluster := by_uid.get(home.cluster_uid)):
            declared = cluster.groups.get(home.group)
            shape = Shape(declared.hosts if declared else None, pods[0].needs)
            if isinstance(home.replica, str):
                yield Slice(home.replica, cluster.workload, shape, pods)
            else:
                name = f"{cluster.workload.name}-{home.group}-{home.replica}"
                replicas = groups.setdefault((home.cluster_uid, home.group), {})
                replicas[home.replica] = Slice(name, cluster.workload, shape, pods)
    for (uid, group), replicas in groups.items():
        declared = by_uid[uid].groups.get(group)
        numbers = range(declared.replicas) if declared and not declared.autoscales else None
        yield from _joined(f"{by_uid[uid].workload.name}-{group}", replicas, numbers)


def _joined(group: str, found: Mapping[int, Slice], declared: range | None) -> Iterable[Slice]:
    """Numbered slices as a group, with every number that is `declared` or in use; or apart, if independent.

    MEGASCALE_NUM_SLICES decides where it is set. Otherwise a fixed number of multi-host slices is one job.
    """
    sample = found[min(found)]
    asked = sample.shape.needs.slices
    if asked is None:
        several = declared is not None and (len(declared) > 1 or len(found) > 1)
        together = several and (sample.shape.size or 0) > 1
    else:
        together = asked != 1
    first = min(declared.start if declared else 0, *found)
    numbers = range(first, max(declared.stop if declared else 0, first + (asked or 0), max(found) + 1))
    if not together or len(numbers) < 2:
        return found.values()
    if len(numbers) > _MOST_SLICES:
        return [replace(each, group=group, multislice=True) for each in found.values()]
    return _positioned(
        group, [found.get(n) or replace(sample, name=f"{group}-{n}", pods=()) for n in numbers]
    )


def _positioned(group: str, members: Sequence[Slice]) -> list[Slice]:
    return [
        replace(each, group=group, position=position, multislice=len(members) > 1)
        for position, each in enumerate(members)
    ]

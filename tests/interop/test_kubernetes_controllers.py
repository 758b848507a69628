"""Pods that the real Job and StatefulSet controllers make, replace, count and delete.

The tests play the scheduler and the kubelet, and make a JobSet's Jobs as its controller would.
"""

import contextlib
import itertools
import signal
import subprocess
import time

import pytest

from tests.interop import kube_objects as kube
from tests.interop.cluster import Job, variables
from tests.interop.kube import ApiServer
from tests.interop.kube_objects import LWS
from tests.running import COMMAND, Service, eventually
from tpu_discovery_service.sources.kubernetes import cluster_sources

DISRUPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]
ME = "127.0.0.1"  # the address of a pod that runs a real client
HALVES = [kube.container("c0", 2), kube.container("c1", 2)]


class Namespace(kube.Namespace):
    def run(self, owner, *hosts, nodes=()):
        """Wait for the owner's new pods, then bind and start them in order. Returns their paths."""
        pods = f"/api/v1/namespaces/{self.name}/pods"

        def unbound():
            found = [
                pod["metadata"]["name"]
                for pod in self.api.call("GET", pods)["items"]
                if pod["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]
                and "nodeName" not in pod["spec"]
            ]
            return len(found) == len(hosts) and sorted(found)

        names = eventually(unbound, timeout=90)
        for name, host, node in zip(names, hosts, nodes or ["unlisted"] * len(hosts), strict=True):
            self.api.call(
                "POST", f"{pods}/{name}/binding", {"metadata": {"name": name}, "target": {"name": node}}
            )
            self.report(f"{pods}/{name}", "Running", podIP=host if host == ME else f"192.0.2.{host}")
        return [f"{pods}/{name}" for name in names]

    def report(self, pod, phase, **more):
        self.api.call("PATCH", f"{pod}/status", {"status": {"phase": phase, **more}})

    def remove(self, pod):
        """The kubelet's last step. The Job controller holds the pod until it has counted it."""
        self.api.request("DELETE", f"{pod}?gracePeriodSeconds=0")
        eventually(lambda: self.api.request("GET", pod).status == 404)

    def job(self, name, *hosts, **more):
        job = self.apply(kube.job(name, len(hosts), **{"backoffLimit": 0} | more))
        return job, self.run(job, *hosts)

    def counted(self, job):
        return self.api.call("GET", self.api.path(job, self.name))["status"].get("completedIndexes")


@pytest.fixture(scope="module")
def apiserver(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture(scope="module")
def kubeconfig(apiserver, tmp_path_factory):
    path = kube.prepare(apiserver, tmp_path_factory.mktemp("kube") / "config")
    apiserver.start_controllers()
    return path


@pytest.fixture(scope="module")
def service(kubeconfig):
    with Service("--kubeconfig", kubeconfig, "--refresh", 200) as service:
        yield service


@pytest.fixture
def here(apiserver, service):
    return Namespace(apiserver, service)


@pytest.fixture
def listed(here, kubeconfig):
    """A TPU as a replica that starts now sees it, with nothing remembered."""

    def read(name):
        [source] = cluster_sources(kubeconfig, [here.name])
        source.watch(lambda: None)
        try:
            return next(tpu for tpu in source.read(30).tpus if tpu.name == name)
        finally:
            source.close()

    return read


def identity(described):
    return {key: described[key] for key in ("generation", "uid")}


def test_workers_that_succeed_are_finished_and_the_generation_stays(here, listed):
    job, pods = here.job("train", 4, 3, 2, 1, template=kube.template(selector={}))
    assert here.hosts("train") == [4, 3, 2, 1]
    before = here.described("train", pods=["running"] * 4, processes_per_worker=1)
    made = [here.api.call("GET", pod)["metadata"] for pod in pods]
    assert [each["pod"] for each in before["workers"]] == [
        {"name": each["name"], "uid": each["uid"], "state": "running"} for each in made
    ]
    here.report(pods[3], "Succeeded")
    partly = ["running"] * 3 + ["finished"]
    found = here.described("train", reason="worker 3 has finished", pods=partly, **identity(before))
    assert found["workers"][3]["address"] is None
    assert (
        here.get("/tpus/train/endpoints", f"generation={before['generation']}&allow=not_ready").code
        == "not_ready"
    )
    assert (listed("train").generation, listed("train").finished) == (before["generation"], False)
    for pod in pods[:3]:
        here.report(pod, "Succeeded")
    eventually(lambda: here.counted(job) == "0-3")
    here.described("train", status="gone", state="Complete", pods=["finished"] * 4, **identity(before))
    assert listed("train").finished
    here.patch(job, {"metadata": {"finalizers": ["example.com/hold"]}})
    here.api.call("DELETE", here.api.path(job, here.name) + "?propagationPolicy=Background")
    assert (listed("train").state, listed("train").finished) == ("Complete", True)


def test_a_finished_worker_stays_so_after_its_pod_is_deleted(here, listed):
    _, pods = here.job("train", 1, 2, 3, 4, 5)
    before = here.described("train", status="ready")
    for pod in (pods[0], *pods[2:]):
        here.report(pod, "Succeeded")
        here.api.call("DELETE", pod)
    for pod in (pods[0], *pods[2:]):
        here.remove(pod)
    states = ["finished", "running", "finished", "finished", "finished"]
    here.described("train", status="not_ready", uid=before["uid"], pods=states)
    assert [(pod.state, bool(pod.name)) for pod in listed("train").pods] == [
        (s, s == "running") for s in states
    ]


def test_a_failed_pod_is_replaced_under_the_same_uid(here):
    job, pods = here.job("train", 1, 2, backoffLimit=1)
    before = here.described("train", status="ready")
    here.report(pods[1], "Failed")
    here.described("train", reason="worker 1 has failed", pods=["running", "failed"])
    here.run(job, 2)
    after = here.described("train", status="ready", uid=before["uid"])
    assert after["generation"] != before["generation"]
    assert [old == new for old, new in zip(before["workers"], after["workers"], strict=True)] == [True, False]


def test_a_job_that_fails_is_gone_and_its_successor_has_another_uid(here, listed):
    job, pods = here.job("train", 1, 2)
    before = here.described("train", status="ready")
    here.report(pods[1], "Failed")
    here.described("train", status="gone", state="Failed", uid=before["uid"], pods=["terminating", "failed"])
    assert not listed("train").finished
    here.api.call("DELETE", here.api.path(job, here.name) + "?propagationPolicy=Background")
    here.job("train", 1, 2)
    assert here.described("train", status="ready")["uid"] != before["uid"]


def test_a_deleted_pod_that_exits_with_0_has_not_finished(here, listed):
    job, pods = here.job("train", 1, 2, podReplacementPolicy="Failed")
    before = here.described("train", status="ready")
    here.api.call("DELETE", pods[1])
    here.described("train", pods=["running", "terminating"])
    here.report(pods[1], "Succeeded")
    eventually(lambda: here.counted(job) == "1")
    assert listed("train").pods[1].state == "failed"
    here.remove(pods[1])
    eventually(lambda: here.described("train")["workers"][1]["pod"]["name"] is None)
    after = here.described(
        "train", reason="worker 1 was stopped before it finished", pods=["running", "failed"]
    )
    assert after["generation"] != before["generation"]


def test_a_job_whose_pods_exit_with_0_as_their_nodes_shut_down_has_not_finished(here, listed):
    _, pods = here.job("train", 1, 2)
    for pod in pods:
        here.report(pod, "Succeeded", conditions=DISRUPTED)
    here.described("train", status="gone", state="Interrupted", pods=["failed", "failed"])
    assert not listed("train").finished


def test_a_job_that_meets_its_success_policy_has_finished(here, listed):
    _, pods = here.job("train", 1, 2, successPolicy={"rules": [{"succeededIndexes": "0"}]})
    here.report(pods[0], "Succeeded")
    here.described("train", status="gone", state="Complete", pods=["finished", "terminating"])
    here.report(pods[1], "Succeeded")
    here.remove(pods[1])
    here.described("train", status="gone", state="Complete", pods=["finished", "finished"])
    assert listed("train").finished


def test_a_suspended_job_shows_its_pods_terminating(here):
    job, _ = here.job("train", 1, 2)
    here.patch(job, {"spec": {"suspend": True}})
    found = here.described("train", state="Suspended", pods=["terminating"] * 2)
    assert "192.0.2." not in str(found)


def two_slices(here, *hosts, **more):
    spec = {"template": kube.template(selector={}, hostNetwork=True), **more}
    whole = here.apply(kube.job_set("ms", **{"slice-job": (2, kube.job_spec(2, **spec))}))
    jobs = [here.job(f"ms-slice-job-{n}", *hosts[2 * n : 2 * n + 2], owner=whole, **spec) for n in range(2)]
    return whole, jobs


def test_a_job_set_keeps_its_identity_when_one_job_completes_and_is_deleted(here, listed):
    whole, [_, (job, pods)] = two_slices(here, 1, 2, 3, 4)
    assert here.hosts("ms") == [1, 2, 3, 4]
    before = here.described("ms")
    for pod in pods:
        here.report(pod, "Succeeded")
    eventually(lambda: here.counted(job) == "0,1")
    partly = ["running", "running", "finished", "finished"]
    here.described("ms", pods=partly, **identity(before))
    here.patch(whole, {"status": {"replicatedJobsStatus": [{"name": "slice-job", "succeeded": 1}]}})
    path = here.api.path(job, here.name)
    here.api.call("DELETE", f"{path}?propagationPolicy=Foreground")
    eventually(lambda: here.api.request("GET", path).status == 404)
    here.described("ms", pods=partly, uid=before["uid"])
    assert listed("ms-slice-job-1").finished
    assert here.hosts("ms-slice-job-0") == [1, 2]


def test_each_stage_of_a_job_set_is_a_job_of_its_own(here):
    later = {"dependsOn": [{"name": "train", "status": "Complete"}]}
    whole = here.apply(kube.job_set("st", train=(1, kube.job_spec(2)), eval=(1, kube.job_spec(2), later)))
    _, pods = here.job("st-train-0", 1, 2, owner=whole)
    assert here.hosts("st") == [1, 2]
    for pod in pods:
        here.report(pod, "Succeeded")
    here.job("st-eval-0", 3, 4, owner=whole)
    assert here.hosts("st-eval") == [3, 4]
    found = here.get("/whoami", "ip=192.0.2.4").json
    assert (found["name"], found["slice"], found["rank"]) == ("st-eval", 0, 1)


def test_two_containers_are_two_processes_of_one_worker(here):
    template = kube.template(containers=HALVES, selector=kube.selector("2x2x2", "tpu7x"), hostNetwork=True)
    here.job("iron", 1, 2, template=template)
    here.described(
        "iron", status="ready", worker_count=2, processes_per_worker=2, accelerator_type="tpu7x-16"
    )


def test_a_sub_slice_has_its_own_shape(here):
    template = kube.template({kube.SLICE_TOPOLOGY: "2x4"}, selector={})
    job = here.apply(kube.job("sub", 2, template=template))
    here.run(job, 1, 2, nodes=[here.node(number, "4x4") for number in range(2)])
    here.described("sub", status="ready", accelerator_type="v6e-8", topology="2x4", chips=8)


def test_ray_replicas_are_one_job_to_a_pod_that_gives_no_name(here):
    cluster = here.apply(kube.ray_cluster("rm", "tpu-group", 2, replicas=2))
    for rank in range(4):
        here.start(kube.ray_pod(cluster, rank // 2, rank % 2, selector={}), rank + 1)
    assert here.hosts("rm-tpu-group") == [1, 2, 3, 4]
    found = here.get("/whoami", "ip=192.0.2.3").json
    assert (found["name"], found["slice"], found["rank"]) == ("rm-tpu-group", 1, 2)


def test_a_stateful_set_replaces_a_worker_of_a_leader_worker_set(here):
    labels = {f"{LWS}name": "serve", f"{LWS}group-index": "0"}
    template = kube.template({f"{LWS}size": "3"}, restartPolicy="Always")
    template["metadata"]["labels"] = labels
    spec = {"replicas": 2, "ordinals": {"start": 1}, "podManagementPolicy": "Parallel"}
    spec |= {"selector": {"matchLabels": labels}, "template": template}
    workers = here.apply(
        {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "serve-0"}, "spec": spec}
    )

    def run(*hosts):
        pods = here.run(workers, *hosts)
        for pod in pods:  # as LeaderWorkerSet's webhook does
            here.api.call("PATCH", pod, {"metadata": {"labels": {f"{LWS}worker-index": pod[-1]}}})
        return pods

    pods = run(2, 1)
    assert here.hosts("serve-0") == [2, 1]
    before = here.described("serve-0")
    here.api.call("DELETE", pods[1])
    here.described("serve-0", pods=["running", "terminating"])
    here.api.call("DELETE", f"{pods[1]}?gracePeriodSeconds=0")
    run(1)
    after = here.described("serve-0", status="ready", uid=before["uid"])
    old, new = (each["workers"][1]["pod"] for each in (before, after))
    assert (new["name"], new["uid"] == old["uid"]) == ("serve-0-2", False)
    assert after["generation"] != before["generation"]


@pytest.fixture
def launch(here, kubeconfig, tmp_path):
    """Start the client in the pod at ME. Its service sees this test's pods alone."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        here.service = stack.enter_context(
            Service("--kubeconfig", kubeconfig, "--namespace", here.name, "--refresh", 1)
        )

        def start(*arguments, **added):
            env = variables(TPU_DISCOVERY_URL=here.service.url, **added)
            job = Job([COMMAND, *arguments], env, tmp_path / str(next(numbers)))
            stack.callback(job.stop)
            return job

        yield start


def supervised(here, launch, name):
    """A job that gives no name, and runs until it is stopped."""
    here.described(name, status="ready")
    script = "echo size $TPU_DISCOVERY_PROCESS_COUNT; exec sleep 600"
    job = launch("exec", "--framework", "jax", "--stop-on-loss", "--", "sh", "-c", script)
    job.says("size 4")
    # A client takes no loss from a listing that is older than its job, and a quiet watch looks old.
    started = time.monotonic()
    eventually(lambda: int(here.get(f"/tpus/{name}").headers["Age"]) + 1 < time.monotonic() - started)
    return job


def assert_runs_on(job):
    """A loss reaches a job within a fraction of this time."""
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(3)


def test_a_supervised_job_outlives_a_pod_that_succeeds_but_not_one_that_fails(here, launch):
    # With a retry left, the Job does not itself stop the other pods.
    _, pods = here.job("train", ME, 11, 12, 13, backoffLimit=1)
    job = supervised(here, launch, "train")
    here.report(pods[3], "Succeeded")
    here.described("train", reason="worker 3 has finished")
    assert_runs_on(job)
    here.remove(pods[3])
    assert_runs_on(job)
    here.report(pods[1], "Failed")
    job.ends(5)


def test_a_supervised_job_outlives_a_slice_that_completes_but_not_a_failure(here, launch):
    whole, [(_, own), (other, pods)] = two_slices(here, ME, 11, 12, 13, backoffLimit=1)
    job = supervised(here, launch, "ms")
    for pod in pods:
        here.report(pod, "Succeeded")
    eventually(lambda: here.counted(other) == "0,1")
    assert_runs_on(job)
    here.patch(whole, {"status": {"replicatedJobsStatus": [{"name": "slice-job", "succeeded": 1}]}})
    here.api.call("DELETE", here.api.path(other, here.name) + "?propagationPolicy=Background")
    assert_runs_on(job)
    here.report(own[1], "Failed")
    job.ends(5)


def test_a_supervised_job_stops_when_a_pod_was_replaced_while_it_could_not_look(here, launch):
    made, pods = here.job("train", ME, 11, 12, 13, backoffLimit=1)
    job = supervised(here, launch, "train")
    job.process.send_signal(signal.SIGSTOP)
    try:
        here.remove(pods[2])
        here.run(made, 12)
        here.described("train", status="ready")
    finally:
        job.process.send_signal(signal.SIGCONT)
    job.ends(5)


def test_a_supervised_job_stops_when_another_slice_exits_with_0_on_preemption(here, launch):
    _, [_, (_, pods)] = two_slices(here, ME, 11, 12, 13)
    job = supervised(here, launch, "ms")
    for pod in pods:
        here.report(pod, "Succeeded", conditions=DISRUPTED)
    job.ends(5)


@pytest.mark.parametrize("worker", [0, 1])
def test_each_of_two_containers_keeps_its_own_id(here, launch, worker):
    template = kube.template(containers=HALVES, selector={}, hostNetwork=True)
    here.job("iron", *([ME, 11] if worker == 0 else [11, ME]), template=template)
    here.described("iron", status="ready")
    hosts = [f"iron-{index}.iron" for index in (0, 0, 1, 1)]
    given = {
        "TPU_WORKER_HOSTNAMES": ",".join(hosts),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{8471 + n % 2}" for n, host in enumerate(hosts)),
    }
    script = "echo $TPU_DISCOVERY_PROCESS_ID $TPU_DISCOVERY_PROCESS_COUNT $TPU_WORKER_ID"
    for own in (2 * worker, 2 * worker + 1):
        job = launch("exec", "--framework", "jax", "--", "sh", "-c", script, TPU_WORKER_ID=str(own), **given)
        assert job.ends() == f"{own} 4 {own}\n"


def test_a_pod_that_is_no_worker_gets_no_rank(here, launch):
    two_slices(here, 11, 12, 13, 14)
    here.described("ms", status="ready")
    job = launch("exec", "ms", "--framework", "jax", "--", "echo", "started", TPU_WORKER_ID="0")
    assert job.process.wait(60) != 0
    assert (job.output, "--rank" in job.errors) == ("", True), job.errors


def test_a_ray_pod_that_gives_no_name_starts_as_part_of_its_group(here, launch):
    cluster = here.apply(kube.ray_cluster("rm", "tpu-group", 2, replicas=2))
    for rank, address in enumerate(["192.0.2.11", "192.0.2.12", ME, "192.0.2.14"]):
        kube.start_pod(here.api, here.name, kube.ray_pod(cluster, rank // 2, rank % 2, selector={}), address)
    here.described("rm-tpu-group", status="ready")
    script = "echo $TPU_DISCOVERY_PROCESS_ID $TPU_DISCOVERY_PROCESS_COUNT $MEGASCALE_SLICE_ID"
    inherited = {"TPU_NAME": "tpu-group-1", "TPU_WORKER_ID": "0"}
    assert launch("exec", "--framework", "jax", "--", "sh", "-c", script, **inherited).ends() == "2 4 1\n"

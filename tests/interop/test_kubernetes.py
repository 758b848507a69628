"""Workloads in a real API server, as `serve --kubeconfig` answers for them with the read-only role."""

import pytest

from tests.interop import kube_objects as kube
from tests.running import Service, eventually

LWS = "leaderworkerset.sigs.k8s.io/"


class Namespace:
    """One test's corner of the cluster."""

    def __init__(self, apiserver, service):
        self.api, self.service, self.name = apiserver, service, apiserver.new_namespace()

    def apply(self, manifest):
        return self.api.apply(manifest, self.name)

    def patch(self, manifest, change, part=""):
        self.api.call("PATCH", self.api.path(manifest, self.name) + part, change)

    def start(self, manifest, host):
        return kube.start_pod(self.api, self.name, manifest, f"192.0.2.{host}")

    def running_job(self, name, *hosts, **more):
        job = self.apply(kube.job(name, len(hosts), **more))
        return job, [self.start(kube.job_pod(job, index), host) for index, host in enumerate(hosts)]

    def get(self, path, query=""):
        return self.service.get(f"{path}?namespace={self.name}&{query}")

    def described(self, name, **wanted):
        """The description, once it has these values."""
        seen = {}

        def matches():
            seen.update(self.get(f"/tpus/{name}").json)
            return wanted.items() <= seen.items()

        try:
            eventually(matches)
        except AssertionError:
            pytest.fail(f"wanted {wanted}, but saw {seen}")
        return seen

    def hosts(self, name):
        workers = self.described(name, status="ready")["workers"]
        return [int(worker["address"].rpartition(".")[2]) for worker in workers]


@pytest.fixture(scope="module")
def kubeconfig(apiserver, tmp_path_factory):
    kube.define(apiserver, "jobset.x-k8s.io", "v1alpha2", "JobSet")
    kube.define(apiserver, "ray.io", "v1", "RayCluster")
    path = tmp_path_factory.mktemp("kube") / "config"
    return apiserver.kubeconfig(path, {"token": kube.reader_token(apiserver)})


@pytest.fixture(scope="module")
def service(kubeconfig):
    # With so long an interval, only the watch can bring news in time.
    with Service("--kubeconfig", kubeconfig, "--refresh", 200) as service:
        yield service


@pytest.fixture
def here(apiserver, service):
    return Namespace(apiserver, service)


def test_the_role_can_neither_write_nor_read_secrets(apiserver):
    token = kube.reader_token(apiserver)
    created = apiserver.request("POST", "/api/v1/namespaces/default/pods", kube.pod("x"), token=token)
    assert (created.status, apiserver.request("GET", "/api/v1/secrets", token=token).status) == (403, 403)


def test_workers_are_in_the_order_of_their_indices(here):
    hosts = list(range(40, 28, -1))
    here.running_job("train", *hosts)
    assert here.hosts("train") == hosts
    assert here.get("/tpus/train/master").text == "grpc://192.0.2.40:8470\n"


def test_node_labels_outrank_the_selector(here):
    job = here.apply(kube.job("train", 1))
    here.described("train", reason="it has no pods yet", accelerator_type="v5litepod-4", zone=None)
    labels = {
        "cloud.google.com/gke-tpu-accelerator": "tpu7x",
        "cloud.google.com/gke-tpu-topology": "2x2x1",
        "cloud.google.com/gke-spot": "true",
        "topology.kubernetes.io/zone": "us-east5-a",
    }
    here.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": here.name, "labels": labels}})
    here.start(kube.job_pod(job, 0, node=here.name), 1)
    found = here.described("train", status="ready", zone="us-east5-a")
    hardware = [found[key] for key in ("accelerator_type", "topology", "chips", "num_shards", "spot")]
    assert hardware == ["tpu7x-8", "2x2x1", 4, 8, True]
    assert (found["source"], found["project"], found["labels"]) == ("kubernetes", None, {"team": "vision"})


def test_a_missing_duplicate_or_terminating_worker_is_named(here):
    job = here.apply(kube.job("train", 2))
    here.start(kube.job_pod(job, 0), 1)
    here.described("train", status="not_ready", reason="worker 1 is missing")
    refusal = here.get("/tpus/train/endpoints", "allow=not_ready")
    assert (refusal.code, "worker 1 is missing" in refusal.json["detail"]) == ("not_ready", True)
    old = here.start(kube.job_pod(job, 1), 2)
    here.start(kube.job_pod(job, 1, "b"), 3)
    here.described(
        "train", status="not_ready", reason="worker 1 is duplicated by pods train-1-a and train-1-b"
    )
    here.api.call("DELETE", old)
    assert "192.0.2.2" not in str(
        here.described("train", status="not_ready", reason="worker 1 is terminating")
    )
    here.api.call("DELETE", f"{old}?gracePeriodSeconds=0")
    assert here.hosts("train") == [1, 3]


def test_a_replaced_pod_changes_the_generation_on_every_replica(here, kubeconfig):
    job, pods = here.running_job("train", 1, 2)
    before = here.described("train", status="ready")["generation"]
    here.api.call("PATCH", f"{pods[1]}/status", {"status": {"phase": "Failed"}})
    here.described("train", reason="worker 1 has failed")
    here.start(kube.job_pod(job, 1, "b"), 2)
    after = here.described("train", status="ready")
    assert after["generation"] != before
    assert here.get("/tpus/train/master", f"generation={before}").code == "replaced"
    with Service("--kubeconfig", kubeconfig, "--namespace", here.name) as replica:
        eventually(lambda: replica.get("/readyz").status == 200)
        assert replica.get("/tpus/train").json == after


def test_a_pod_that_waits_in_an_init_container_is_answered(here):
    _, pods = here.running_job("train", 201, 202)
    here.api.call("PATCH", f"{pods[1]}/status", {"status": {"phase": "Pending"}})
    here.described("train", status="ready", state="Pending")
    assert here.get("/whoami", "ip=192.0.2.202").json["rank"] == 1


def test_a_finished_job_is_gone_and_a_deleted_one_is_not_found(here):
    job, _ = here.running_job("train", 1, 2)
    here.described("train", status="ready")
    failing = {"type": "FailureTarget", "status": "True", "reason": "BackoffLimitExceeded"}
    here.patch(job, {"status": {"conditions": [failing]}}, "/status")
    found = here.described("train", status="gone", state="Failed", reason="BackoffLimitExceeded")
    assert [worker["address"] for worker in found["workers"]] == [None, None]
    assert here.get("/tpus/train/master").status == 410
    here.api.call("DELETE", here.api.path(job, here.name) + "?propagationPolicy=Background")
    eventually(lambda: here.get("/tpus/train").status == 404)
    # The old Job's pods are still there, and are not the new one's.
    here.apply(kube.job("train", 2))
    here.described("train", status="not_ready", reason="it has no pods yet")


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"suspend": True}, "the Job is suspended"),
        ({"parallelism": 1}, "its parallelism lets only 1 of 2 workers run at once"),
        ({"completionMode": "NonIndexed"}, "its completionMode is not Indexed, so its pods have no order"),
        ({"completions": 99_999, "parallelism": 99_999}, "it declares 99999 workers"),
    ],
)
def test_a_job_that_cannot_be_a_slice_says_why(here, spec, reason):
    here.apply(kube.job("train", 2, **spec))
    assert here.described("train", status="not_ready")["reason"] == reason


def test_a_job_set_is_a_group_of_its_declared_slices(here):
    manifest = kube.job_set("big", head=(1, kube.job_spec(1, tpu=False)), part=(11, kube.job_spec(1)))
    whole = here.apply(manifest)
    jobs = [here.running_job(f"big-part-{index}", 100 + index, owner=whole)[0] for index in range(10)]
    here.described("big-part-9", status="ready")
    here.described("big", status="not_ready", reason="it has no pods yet")
    here.running_job("big-part-10", 110, owner=whole)
    assert here.hosts("big") == list(range(100, 111))
    identity = here.get("/whoami", "ip=192.0.2.110").json
    assert (identity["name"], identity["slice"], identity["rank"]) == ("big", 10, 10)
    here.patch(jobs[3], {"status": {"conditions": [{"type": "FailureTarget", "status": "True"}]}}, "/status")
    here.described("big", status="not_ready", state="Restarting")
    here.patch(whole, {"status": {"conditions": [{"type": "Failed", "status": "True"}]}})
    assert "192.0.2." not in str(here.described("big", status="gone", state="Failed"))


def test_a_job_set_in_mid_restart_is_not_ready(here):
    whole = here.apply(kube.job_set("mixed", part=(2, kube.job_spec(1))))
    jobs = [here.running_job(f"mixed-part-{index}", 100 + index, owner=whole)[0] for index in range(2)]
    assert here.hosts("mixed") == [100, 101]
    here.patch(jobs[0], {"metadata": {"labels": {"jobset.sigs.k8s.io/restart-attempt": "1"}}})
    here.described("mixed", status="not_ready", state="Restarting")


def test_a_job_set_that_is_still_scheduling_is_found_in_any_zone(here):
    here.apply(kube.job_set("early", part=(2, kube.job_spec(1))))
    here.described("early", status="not_ready")
    assert here.get("/tpus/early/master", "zone=us-east5-b").code == "not_ready"


def test_a_pod_that_is_about_to_be_disrupted_holds_back_its_slice(here):
    _, pods = here.running_job("doomed", 2, 3)
    assert here.hosts("doomed") == [2, 3]
    disruption = {"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}}
    here.api.call("PATCH", f"{pods[1]}/status", disruption)
    here.described("doomed", status="not_ready", reason="worker 1 is terminating")


def leader_group_pod(index, size, *, leader_has_tpu, subgroups=None):
    labels = {f"{LWS}name": "serve", f"{LWS}group-index": "0", f"{LWS}worker-index": str(index)}
    annotations = {f"{LWS}size": str(size)}
    if index and leader_has_tpu:
        annotations[f"{LWS}leader-requests-tpus"] = "true"
    if subgroups:
        annotations[f"{LWS}subgroup-size"] = "2"
        labels[f"{LWS}subgroup-index"] = str(subgroups[index])
    name = f"serve-0-{index}" if index else "serve-0"
    return kube.pod(name, labels=labels, annotations=annotations, tpu=bool(index) or leader_has_tpu)


@pytest.mark.parametrize(
    ("size", "options", "slices"),
    [
        (3, {"leader_has_tpu": True}, {"serve-0": [10, 11, 12]}),
        (3, {"leader_has_tpu": False}, {"serve-0": [11, 12]}),
        (
            4,
            {"leader_has_tpu": True, "subgroups": [0, 0, 1, 1]},
            {"serve-0-0": [10, 11], "serve-0-1": [12, 13]},
        ),
        (
            5,
            {"leader_has_tpu": False, "subgroups": [0, 0, 0, 1, 1]},
            {"serve-0-0": [11, 12], "serve-0-1": [13, 14]},
        ),
    ],
)
def test_a_leader_worker_set_group_is_a_slice(here, size, options, slices):
    for index in reversed(range(size)):
        here.start(leader_group_pod(index, size, **options), 10 + index)
    assert {name: here.hosts(name) for name in slices} == slices


def test_a_ray_replica_is_a_slice_by_either_numbering(here):
    cluster = here.apply(kube.ray_cluster("ray", tpu=2))
    group = {"ray.io/group": "tpu"}
    for index in (1, 0):
        own = {"ray.io/worker-group-replica-index": "0", "ray.io/replica-host-index": str(index)}
        here.start(kube.pod(f"own-{index}", owner=cluster, labels=group | own), 20 - index)
    hooked = {"owner": cluster, "labels": group | {"replicaIndex": "tpu-1"}}
    here.start(kube.pod("hooked-b", env={"TPU_WORKER_ID": "0"}, **hooked), 31)
    here.described("ray-tpu-1", reason="worker 1 is missing")
    here.start(kube.pod("hooked-a", env={"TPU_WORKER_ID": "1"}, **hooked), 30)
    assert (here.hosts("ray-tpu-0"), here.hosts("ray-tpu-1")) == ([20, 19], [31, 30])
    here.start(kube.pod("bare", owner=cluster, labels=group), 40)
    assert here.described("bare", status="not_ready")["reason"].startswith("pod bare has no worker index")


def test_only_slices_are_listed_and_nothing_private_leaves(here):
    here.apply(kube.job("cpu", 1, tpu=False))
    here.start(kube.pod("loose"), 9)
    here.running_job("train", 1)
    here.described("train", status="ready")
    assert [tpu["name"] for tpu in here.get("/tpus").json["tpus"]] == ["train"]
    texts = [here.service.get(path).text for path in ("/tpus", "/scopes", "/metrics", "/")]
    assert kube.PRIVATE not in "".join([*texts, here.get("/tpus/train").text, *here.service.lines])

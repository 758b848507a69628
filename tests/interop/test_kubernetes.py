"""Workloads in a real API server, as `serve --kubeconfig` answers for them with the read-only role.

No controller runs here, so a test can hold any state. test_kubernetes_controllers.py has the real ones.
"""

import pytest

from tests.interop import kube_objects as kube
from tests.interop.kube_objects import LWS
from tests.running import Service, eventually


@pytest.fixture(scope="module")
def kubeconfig(apiserver, tmp_path_factory):
    return kube.prepare(apiserver, tmp_path_factory.mktemp("kube") / "config")


@pytest.fixture(scope="module")
def service(kubeconfig):
    # With so long an interval, only the watch can bring news in time.
    with Service("--kubeconfig", kubeconfig, "--refresh", 200) as service:
        yield service


@pytest.fixture
def here(apiserver, service):
    return kube.Namespace(apiserver, service)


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
        assert replica.get("/tpus/train").json == here.get("/tpus/train").json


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


def leader_group_pod(index, size, *, leader_has_tpu, subgroups=None, subgroup_size=2, **more):
    labels = {f"{LWS}name": "serve", f"{LWS}group-index": "0", f"{LWS}worker-index": str(index)}
    annotations = {f"{LWS}size": str(size)}
    if index and leader_has_tpu:
        annotations[f"{LWS}leader-requests-tpus"] = "true"
    if subgroups:
        annotations[f"{LWS}subgroup-size"] = str(subgroup_size)
        labels[f"{LWS}subgroup-index"] = str(subgroups[index])
    name = f"serve-0-{index}" if index else "serve-0"
    return kube.pod(name, labels=labels, annotations=annotations, tpu=bool(index) or leader_has_tpu, **more)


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
    cluster = here.apply(kube.ray_cluster("ray", "tpu", 2))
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


def succeed(here, pod, **status):
    here.api.call("PATCH", f"{pod}/status", {"status": {"phase": "Succeeded", **status}})


def test_a_finished_pod_keeps_the_generation_though_it_loses_its_address(here):
    _, pods = here.running_job("train", 1, 2)
    before = here.described("train", status="ready")
    succeed(here, pods[1], podIP=None, podIPs=None)
    here.described("train", generation=before["generation"], pods=["running", "finished"])


def test_a_finished_pod_that_goes_before_its_job_counts_it_is_still_finished(here):
    _, pods = here.running_job("train", 1, 2)
    succeed(here, pods[1])
    here.api.call("DELETE", pods[1])
    here.running_job("later", 3)
    here.described("later", status="ready")
    last = here.described("train", reason="worker 1 has finished")["workers"][1]
    assert last["pod"] == {"name": None, "uid": None, "state": "finished"}


def test_evicting_a_pod_that_had_finished_does_not_undo_that(here):
    _, pods = here.running_job("train", 1, 2)
    before = here.described("train", status="ready")
    succeed(here, pods[1])
    succeed(here, pods[1], conditions=[{"type": "DisruptionTarget", "status": "True"}])
    here.running_job("later", 3)
    here.described("later", status="ready")
    here.described("train", generation=before["generation"], pods=["running", "finished"])


def test_a_slice_whose_pods_have_all_finished_is_gone_before_its_job_says_so(here):
    _, pods = here.running_job("train", 1, 2)
    before = here.described("train", status="ready")
    for pod in pods:
        succeed(here, pod)
    here.described("train", status="gone", state="Complete", generation=before["generation"])


def test_a_pod_that_should_run_for_ever_never_finishes(here):
    pods = [
        here.start(leader_group_pod(i, 2, leader_has_tpu=True, restartPolicy="Always"), i + 1) for i in (0, 1)
    ]
    succeed(here, pods[1])
    here.described("serve-0", reason="worker 1 has failed", pods=["running", "failed"])


def test_a_job_set_counts_only_the_missing_jobs_that_it_can_vouch_for(here):
    whole = here.apply(kube.job_set("big", part=(3, kube.job_spec(1))))
    here.running_job("big-part-2", 1, owner=whole)
    here.patch(whole, {"status": {"replicatedJobsStatus": [{"name": "part", "succeeded": 2}]}})
    here.described("big-part-0", status="gone", state="Complete", pods=["finished"])
    here.patch(whole, {"status": {"replicatedJobsStatus": [{"name": "part", "succeeded": 1}]}})
    here.described("big-part-0", status="not_ready", state="Pending")


def after(name, status="Complete"):
    return {"dependsOn": [{"name": name, "status": status}]}


@pytest.mark.parametrize(
    ("jobs", "groups"),
    [
        ({"a": {}, "b": {}}, {"st": "ab"}),
        ({"a": {}, "b": after("a", "Ready")}, {"st": "ab"}),
        ({"cpu": {}, "a": after("cpu"), "b": {}}, {"st": "ab"}),
        ({"a": {"groupName": "x"}, "b": {"groupName": "x"}, "cpu": {}}, {"st": "ab"}),
        ({"a": {}, "b": after("a"), "c": after("a")}, {"st": "a", "st-b": "bc"}),
        ({"a": {}, "b": after("a"), "c": after("b", "Ready")}, {"st": "a", "st-b": "bc"}),
        ({"a": {}, "cpu": after("a"), "b": after("cpu")}, {"st": "a", "st-b": "b"}),
        ({"a": {}, "b": after("a"), "c": after("b")}, {"st": "a", "st-b": "b", "st-c": "c"}),
        ({"a": {"groupName": "x"}, "b": {}, "c": {"groupName": "x"}}, {"st-x": "ac", "st": "b"}),
    ],
)
def test_a_job_set_has_a_group_for_the_jobs_that_run_together(here, jobs, groups):
    specs = {name: (1, kube.job_spec(2, tpu=name != "cpu"), more) for name, more in jobs.items()}
    here.apply(kube.job_set("st", **specs))
    for group, members in groups.items():
        slices = here.described(group, group=group)["slices"]
        assert [each["name"] for each in slices] == [f"st-{name}-0" for name in members]


def test_only_a_slice_with_fellows_names_its_group_to_a_launcher(here):
    for name, replicas in (("one", 1), ("two", 2)):
        whole = here.apply(kube.job_set(name, part=(replicas, kube.job_spec(1))))
        here.running_job(f"{name}-part-0", replicas, owner=whole)
        here.described(f"{name}-part-0", status="ready", group=name)
    groups = [here.get(f"/tpus/{name}-part-0/endpoints").json.get("group") for name in ("one", "two")]
    assert (groups, here.hosts("one")) == ([None, "two"], [1])


@pytest.mark.parametrize(
    ("subgroups", "options", "names"),
    [
        ([0, 0, 1, 1, 2, 2], {"leader_has_tpu": True}, [0, 1, 2]),
        ([0, 0, 0, 1, 1], {"leader_has_tpu": False}, [0, 1]),
        (
            [0, 1, 2, 3],
            {"leader_has_tpu": False, "subgroup_size": 1, "env": {"MEGASCALE_NUM_SLICES": ""}},
            [1, 2, 3],
        ),
    ],
)
def test_subgroups_are_one_group_from_their_first_pod(here, subgroups, options, names):
    size = len(subgroups)
    here.start(leader_group_pod(size - 1, size, subgroups=subgroups, **options), 9 + size)
    slices = here.described("serve-0", status="not_ready")["slices"]
    assert [each["name"] for each in slices] == [f"serve-0-{number}" for number in names]
    for index in range(size - 1):
        here.start(leader_group_pod(index, size, subgroups=subgroups, **options), 10 + index)
    assert here.hosts("serve-0") == list(range(10 if options["leader_has_tpu"] else 11, 10 + size))


@pytest.mark.parametrize(
    ("hosts", "spec", "asked", "running", "slices"),
    [
        (2, {"replicas": 3}, None, [0], 3),
        (2, {"replicas": 1, "minReplicas": 2}, None, [0], 2),
        (2, {"replicas": 9, "maxReplicas": 2}, None, [0], 2),
        (2, {"replicas": 2}, None, [0, 2], 3),
        (2, {"replicas": 2, "minReplicas": 2, "maxReplicas": 2, "autoscaling": True}, None, [0], 2),
        (2, {"replicas": 1, "autoscaling": True}, "2", [0], 2),
        (1, {"replicas": 2}, "2", [0], 2),
        (1, {"replicas": 2}, None, [0, 1], None),
        (2, {"replicas": 2}, "1", [0, 1], None),
        (2, {"replicas": 2, "autoscaling": True}, None, [0, 1], None),
        (2, {"replicas": 1}, None, [0], None),
    ],
)
def test_ray_replicas_are_a_whole_group_unless_independent(here, hosts, spec, asked, running, slices):
    cluster = here.apply(kube.ray_cluster("ray", "tpu", hosts, **spec))
    env = {"MEGASCALE_NUM_SLICES": asked} if asked else {}
    for replica in running:
        for index in range(hosts):
            here.start(kube.ray_pod(cluster, replica, index, env=env), 10 * replica + index + 1)
        here.described(f"ray-tpu-{replica}", status="ready", group=slices and "ray-tpu")
    if slices:
        found = here.described("ray-tpu", status="not_ready")["slices"]
        assert [each["name"] for each in found] == [f"ray-tpu-{number}" for number in range(slices)]
    else:
        assert here.get("/tpus/ray-tpu").code == "not_found"
        assert here.get("/whoami", "ip=192.0.2.1").json["name"] == "ray-tpu-0"


@pytest.mark.parametrize("obstacle", ["name", "size"])
def test_a_group_that_cannot_be_formed_gives_no_rank(here, obstacle):
    if obstacle == "name":
        whole = here.apply(kube.job_set("ray-tpu", part=(1, kube.job_spec(1))))
        here.running_job("ray-tpu-part-0", 9, owner=whole)
        here.described("ray-tpu", status="ready")
    cluster = here.apply(kube.ray_cluster("ray", "tpu", 2, replicas=2 if obstacle == "name" else 10**9))
    for index in range(2):
        here.start(kube.ray_pod(cluster, 0, index), index + 1)
    assert here.hosts("ray-tpu-0") == [1, 2]
    assert here.get("/whoami", "ip=192.0.2.1").code == "unavailable"
    assert here.get("/tpus/ray-tpu/endpoints").json.get("endpoints") == (
        ["192.0.2.9:8470"] if obstacle == "name" else None
    )


@pytest.mark.parametrize(
    "ids",
    [
        [["0", "1"], ["2", "3"]],
        [["0", "0"], ["1", "1"]],
        [["0"], ["0 1"]],
        [["0", "1"], ["0 2", "1 3"]],
    ],
    ids=["by container", "by pod", "repeated", "by container and repeated"],
)
def test_ray_worker_ids_are_read_as_the_webhook_writes_them(here, ids):
    cluster = here.apply(kube.ray_cluster("lab", "tpus", 2))
    for index, values in enumerate(ids):
        containers = [
            kube.container(f"c{n}", 4 // len(values), [("TPU_WORKER_ID", each) for each in value.split()])
            for n, value in enumerate(values)
        ]
        here.start(kube.ray_pod(cluster, 0, index, containers=containers), 12 - index)
    assert here.hosts("lab-tpus-0") == [12, 11]
    here.described("lab-tpus-0", processes_per_worker=len(ids[0]), chips=8)


@pytest.mark.parametrize(
    ("spec", "processes"),
    [
        ({"containers": [kube.container("log", 0), kube.container()]}, 1),
        ({"initContainers": [kube.container("check")]}, 1),
        ({"containers": [kube.container("log", 0)], "initContainers": [kube.container("check")]}, 1),
        ({"containers": [kube.container(f"c{n}", 1) for n in range(4)]}, 4),
    ],
)
def test_processes_are_the_containers_that_hold_tpus_at_once(here, spec, processes):
    here.apply(kube.job("train", 2, template=kube.template(**spec)))
    here.described("train", processes_per_worker=processes, chips=8)


def test_pods_with_different_numbers_of_processes_get_no_size(here):
    halves = [kube.container("a", 2), kube.container("b", 2)]
    here.start(leader_group_pod(0, 2, leader_has_tpu=True), 1)
    here.start(leader_group_pod(1, 2, leader_has_tpu=True, containers=halves), 2)
    here.described("serve-0", status="not_ready", reason="its pods have different numbers of TPU containers")


def placed_job(here, pools, topology, *, chips=4, env=(), shape=None, **node):
    """A running Job with a pod for each letter of `pools`, on a node of that pool."""
    pod = {"containers": [kube.container(chips=chips, env=env)], "selector": {}}
    pod["annotations"] = {kube.SLICE_TOPOLOGY: shape} if shape else {}
    node["chips"] = node.pop("host", 4)
    job = here.apply(kube.job("train", len(pools), template=kube.template(**pod)))
    for index, pool in enumerate(pools):
        name = here.node(index, topology, pool=pool, **node)
        here.start(kube.job_pod(job, index, node=name, **pod), index + 1)


CUBES = "a" * 16 + "b" * 16


@pytest.mark.parametrize(
    ("pools", "topology", "options", "hardware"),
    [
        ("aaaa", "4x4", {}, ("v6e-16", "4x4", 16)),
        ("aa", "4x4", {"shape": "2x4"}, ("v6e-8", "2x4", 8)),
        ("aaaa", "4x4", {"shape": kube.PRIVATE}, ("v6e-16", "4x4", 16)),
        (CUBES, "4x4x4", {"shape": "4x4x8", "accelerator": "tpu7x"}, ("tpu7x-256", "4x4x8", 128)),
        (
            CUBES,
            "4x4x8",
            {"accelerator": "tpu7x", "labels": {"cloud.google.com/gke-tpu-slice": "formed"}},
            ("tpu7x-256", "4x4x8", 128),
        ),
        ("a", "2x2", {"chips": 1}, ("v6e-1", "1x1", 1)),
        ("a", "2x4", {"host": 8}, ("v6e-4", "2x2", 4)),
        ("ab", "2x4", {"host": 8, "chips": 1}, ("v6e-2", None, 2)),
        ("abc", "2x2", {}, ("v6e-4", "2x2", 12)),
        ("a", "4x4", {"env": {"TPU_HOST_BOUNDS": "1,1,1"}}, ("v6e-4", "2x2", 4)),
        ("aa", "4x4", {"env": {"TPU_PROCESS_BOUNDS": "1,2,1"}}, ("v6e-8", None, 8)),
        ("aabb", "2x4", {"env": {"MEGASCALE_NUM_SLICES": "2"}}, ("v6e-8", "2x4", 16)),
    ],
)
def test_pods_that_can_work_are_ready_with_their_own_hardware(here, pools, topology, options, hardware):
    placed_job(here, pools, topology, **options)
    wanted = dict(zip(("accelerator_type", "topology", "chips"), hardware, strict=True))
    here.described("train", status="ready", **wanted)


SHORT = "its pods have {} chips, but the topology {} has {}".format
SPLIT = "its pods are in node pools a and b, but a {} slice is in one".format


@pytest.mark.parametrize(
    ("pools", "topology", "options", "reason"),
    [
        ("aa", "4x4", {}, SHORT(8, "4x4", 16)),
        ("a", "2x4", {}, SHORT(4, "2x4", 8)),
        ("aa", "8x8", {"shape": "4x4"}, SHORT(8, "4x4", 16)),
        ("aa", "4x4", {"env": {"TPU_HOST_BOUNDS": "2,2,1"}}, SHORT(8, "4x4", 16)),
        ("aabb", "4x4", {}, SPLIT("4x4")),
        ("aabb", "2x4", {}, SPLIT("2x4")),
        ("ab", "4x4", {"shape": "2x4"}, SPLIT("2x4")),
        ("ab", "2x4", {"env": {"MEGASCALE_NUM_SLICES": "2"}}, SPLIT("2x4")),
    ],
)
def test_pods_that_cannot_be_one_slice_say_why_and_resolve_if_allowed(here, pools, topology, options, reason):
    placed_job(here, pools, topology, **options)
    here.described("train", status="not_ready", state="Mismatched", reason=reason)
    allowed = eventually(lambda: here.get("/tpus/train/endpoints", "allow=not_ready").json.get("endpoints"))
    assert len(allowed) == len(pools)
    assert reason in here.get("/tpus/train/endpoints").json["detail"]


def test_a_job_short_of_its_selector_says_so_before_it_has_pods(here):
    here.apply(kube.job("train", 2, template=kube.template(selector=kube.selector("4x4"))))
    here.described("train", status="not_ready", reason=SHORT(8, "4x4", 16))


def test_tpus_that_come_by_claim_are_seen_and_other_devices_are_not(here):
    claim = {
        "containers": [{"name": "main", "image": "train", "resources": {"claims": [{"name": "chips"}]}}],
        "resourceClaims": [{"name": "chips", "resourceClaimTemplateName": "all-chips"}],
    }
    tolerant = {"selector": {}, "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}]}
    nodes = [here.node(index, "2x4") for index in range(2)]
    for name, placing in {"gpu": {"selector": {}}, "selected": {}, "tolerant": tolerant}.items():
        job = here.apply(kube.job(name, 2, template=kube.template(**claim, **placing)))
        for index, node in enumerate(nodes):
            here.start(kube.job_pod(job, index, node=node, **claim, **placing), index + 1)
    for name in ("selected", "tolerant"):
        here.described(name, status="ready", accelerator_type="v6e-8", chips=8, processes_per_worker=1)
    assert here.get("/tpus/gpu").code == "not_found"


def test_a_pod_on_a_node_that_is_not_ready_is_unhealthy(here):
    placed_job(here, "aa", "2x4")
    before = here.described("train", status="ready")["generation"]
    node = f"{here.name}-1"
    for ready, status in (("False", "unhealthy"), ("True", "ready"), ("Unknown", "unhealthy")):
        change = {"status": {"conditions": [{"type": "Ready", "status": ready}]}}
        here.api.call("PATCH", f"/api/v1/nodes/{node}/status", change)
        here.described("train", status=status, generation=before)
    assert f"worker 1 is on node {node}, which is not Ready" in here.get("/tpus/train/master").json["detail"]
    assert here.get("/tpus/train/master", "allow=unhealthy").text == "grpc://192.0.2.1:8470\n"


def test_only_slices_are_listed_and_nothing_private_leaves(here):
    here.apply(kube.job("cpu", 1, tpu=False))
    here.start(kube.pod("loose"), 9)
    here.running_job("train", 1)
    here.described("train", status="ready")
    assert [tpu["name"] for tpu in here.get("/tpus").json["tpus"]] == ["train"]
    texts = [here.service.get(path).text for path in ("/tpus", "/scopes", "/metrics", "/")]
    assert kube.PRIVATE not in "".join([*texts, here.get("/tpus/train").text, *here.service.lines])

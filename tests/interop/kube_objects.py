"""Kubernetes objects as their controllers write them, and the kubelet's part in a pod's life."""

import yaml

from tests.interop.machine import ROOT
from tests.running import eventually

INDEX = "batch.kubernetes.io/job-completion-index"
LWS = "leaderworkerset.sigs.k8s.io/"
SLICE_TOPOLOGY = "cloud.google.com/gke-tpu-slice-topology"
PRIVATE = "not-for-callers"


def selector(topology, accelerator="tpu-v6e-slice"):
    return {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": topology,
    }


V5E = selector("2x4", "tpu-v5-lite-podslice")


def container(name="main", chips=4, env=()):
    """`env` is a mapping, or pairs that may repeat a name."""
    pairs = [("API_KEY", PRIVATE), *(env.items() if isinstance(env, dict) else env)]
    limits = {"google.com/tpu": str(chips)} if chips else {"cpu": "1"}
    variables = [{"name": name, "value": value} for name, value in pairs]
    return {"name": name, "image": "train", "env": variables, "resources": {"limits": limits}}


def pod_spec(*, tpu=True, env=(), selector=V5E, **more):
    containers = [container(chips=4 if tpu else 0, env=env)]
    return {"containers": containers, "restartPolicy": "Never", "nodeSelector": selector} | more


def template(annotations=(), **spec):
    return {"metadata": {"annotations": dict(annotations)}, "spec": pod_spec(**spec)}


def job_spec(size, *, tpu=True, **more):
    indexed = {"completionMode": "Indexed", "completions": size, "parallelism": size}
    return indexed | {"template": template(tpu=tpu)} | more


def job(name, size, *, owner=None, **more):
    metadata = {"name": name, "labels": {"team": "vision"}, "ownerReferences": owned_by(owner)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job_spec(size, **more)}


def job_set(name, **jobs):
    """Each keyword is a replicated job: its replicas, its Job's spec, and any further fields."""
    replicated = [
        {"name": each, "replicas": replicas, "template": {"spec": spec}, **dict(*more)}
        for each, (replicas, spec, *more) in jobs.items()
    ]
    spec = {"replicatedJobs": replicated}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": spec,
    }


def ray_cluster(name, group, hosts, *, autoscaling=False, **more):
    groups = [{"groupName": group, "numOfHosts": hosts, **more}]
    spec = {"workerGroupSpecs": groups, "enableInTreeAutoscaling": autoscaling}
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": name}, "spec": spec}


def pod(name, *, owner=None, labels=(), annotations=(), node="unlisted", **spec):
    metadata = {
        "name": name,
        "labels": dict(labels),
        "annotations": {"note": PRIVATE, **dict(annotations)},
        "ownerReferences": owned_by(owner),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": pod_spec(**spec) | {"nodeName": node},
    }


def job_pod(owner, index, suffix="a", annotations=(), **more):
    name = f"{owner['metadata']['name']}-{index}-{suffix}"
    return pod(name, owner=owner, annotations={INDEX: str(index), **dict(annotations)}, **more)


def ray_pod(cluster, replica, index, **more):
    """As GKE's webhook leaves it."""
    group = cluster["spec"]["workerGroupSpecs"][0]["groupName"]
    labels = {"ray.io/group": group, "replicaIndex": f"{group}-{replica}"}
    env = {"TPU_WORKER_ID": str(index), "TPU_NAME": f"{group}-{replica}", **more.pop("env", {})}
    return pod(f"worker-{replica}-{index}", owner=cluster, labels=labels, env=env, **more)


def owned_by(owner):
    if owner is None:
        return []
    names = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True, **names}]


def start_pod(apiserver, namespace, manifest, address):
    """Create the pod and report it running. Returns its path."""
    pods = f"/api/v1/namespaces/{namespace}/pods"
    path = f"{pods}/{apiserver.call('POST', pods, manifest)['metadata']['name']}"
    apiserver.call("PATCH", f"{path}/status", {"status": {"phase": "Running", "podIP": address}})
    return path


def define(apiserver, group, version, kind):
    """Install a custom resource that takes any content."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    apiserver.apply(definition | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    eventually(lambda: plural in apiserver.request("GET", f"/apis/{group}/{version}").text)


def reader_token(apiserver):
    """Apply the role that the project ships, and return a token that has it."""
    for manifest in yaml.safe_load_all((ROOT / "deploy/kubernetes/rbac.yaml").read_text()):
        apiserver.apply(manifest)
    token = apiserver.token("default", "tpu-discovery")
    eventually(lambda: apiserver.request("GET", "/api/v1/nodes?limit=1", token=token).status == 200)
    return token


def prepare(apiserver, path):
    """Install the custom resources and the role, and write a kubeconfig that has the role."""
    define(apiserver, "jobset.x-k8s.io", "v1alpha2", "JobSet")
    define(apiserver, "ray.io", "v1", "RayCluster")
    return apiserver.kubeconfig(path, {"token": reader_token(apiserver)})


class Namespace:
    """One test's corner of the cluster."""

    def __init__(self, apiserver, service):
        self.api, self.service, self.name = apiserver, service, apiserver.new_namespace()

    def apply(self, manifest):
        return self.api.apply(manifest, self.name)

    def patch(self, manifest, change, part=""):
        self.api.call("PATCH", self.api.path(manifest, self.name) + part, change)

    def start(self, manifest, host):
        return start_pod(self.api, self.name, manifest, f"192.0.2.{host}")

    def running_job(self, name, *hosts, **more):
        made = self.apply(job(name, len(hosts), **more))
        return made, [self.start(job_pod(made, index), host) for index, host in enumerate(hosts)]

    def node(self, name, topology, *, pool="a", chips=4, accelerator="tpu-v6e-slice", labels=()):
        """Register a node that is Ready. Returns its name, which no other test has."""
        labels = selector(topology, accelerator) | {"cloud.google.com/gke-nodepool": pool, **dict(labels)}
        status = {
            "capacity": {"google.com/tpu": str(chips)},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": f"{self.name}-{name}", "labels": labels}
        self.api.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        return metadata["name"]

    def get(self, path, query=""):
        return self.service.get(f"{path}?namespace={self.name}&{query}")

    def described(self, name, **wanted):
        """The description, once it has these values. `pods` stands for the states of its workers' pods."""
        seen = {}

        def matches():
            seen.clear()
            seen.update(self.get(f"/tpus/{name}").json)
            seen["pods"] = [each["pod"] and each["pod"]["state"] for each in seen.get("workers", ())]
            return wanted.items() <= seen.items()

        try:
            eventually(matches)
        except AssertionError:
            raise AssertionError(f"wanted {wanted}, but saw {seen}") from None
        return seen

    def hosts(self, name):
        workers = self.described(name, status="ready")["workers"]
        return [int(worker["address"].rpartition(".")[2]) for worker in workers]

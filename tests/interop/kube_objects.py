"""Kubernetes objects as their controllers write them, and the kubelet's part in a pod's life."""

import yaml

from tests.interop.machine import ROOT
from tests.running import eventually

V5E = {
    "cloud.google.com/gke-tpu-accelerator": "tpu-v5-lite-podslice",
    "cloud.google.com/gke-tpu-topology": "2x4",
}
INDEX = "batch.kubernetes.io/job-completion-index"
PRIVATE = "not-for-callers"


def pod_spec(*, tpu=True, env=(), selector=V5E):
    variables = [{"name": name, "value": value} for name, value in {"API_KEY": PRIVATE, **dict(env)}.items()]
    limits = {"google.com/tpu": "4"} if tpu else {"cpu": "1"}
    container = {"name": "main", "image": "train", "env": variables, "resources": {"limits": limits}}
    return {"containers": [container], "restartPolicy": "Never", "nodeSelector": selector}


def job_spec(size, *, tpu=True, **more):
    indexed = {"completionMode": "Indexed", "completions": size, "parallelism": size}
    return indexed | {"template": {"spec": pod_spec(tpu=tpu)}} | more


def job(name, size, *, owner=None, **more):
    metadata = {"name": name, "labels": {"team": "vision"}, "ownerReferences": owned_by(owner)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job_spec(size, **more)}


def job_set(name, **jobs):
    """Each keyword is a replicated job: its replicas, and its Job's spec."""
    replicated = [
        {"name": each, "replicas": replicas, "template": {"spec": spec}}
        for each, (replicas, spec) in jobs.items()
    ]
    spec = {"replicatedJobs": replicated}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name},
        "spec": spec,
    }


def ray_cluster(name, **hosts):
    spec = {"workerGroupSpecs": [{"groupName": group, "numOfHosts": n} for group, n in hosts.items()]}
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


def job_pod(owner, index, suffix="a", **more):
    name = f"{owner['metadata']['name']}-{index}-{suffix}"
    return pod(name, owner=owner, annotations={INDEX: str(index)}, **more)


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

"""The events of Kubernetes slices, against a stand-in server."""

import itertools
import json

import pytest

from tests.interop import kube_objects as kube
from tests.running import eventually
from tests.service.sources.test_kubernetes import cluster, path, rig, server  # noqa: F401

SPOT = {"cloud.google.com/gke-spot": "true"}
DISRUPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]


class Story:
    """A Job of two workers. Each step returns the types of the events that it gave the Job."""

    def __init__(self, cluster, rig):  # noqa: F811
        self.cluster, self.rig, self.count, self.seen = cluster, rig, itertools.count(1), 0
        self.nodes = {
            name: cluster.add({"kind": "Node", "metadata": {"name": name, "labels": kube.V5E | labels}})
            for name, labels in (("spot", SPOT), ("plain", {}))
        }

    def create(self, labels=(), **spec):
        self.job = self.made(kube.job("train", 2, **spec))
        self.job["metadata"]["labels"] |= dict(labels)
        return self.send(self.job, "ADDED")

    def run(self, index, node="spot", **spec):
        """Start a pod. Its events are reported with the next step's."""
        number = next(self.count)
        pod = self.made(kube.job_pod(self.job, index, number, node=node, **spec))
        pod["status"] = {"phase": "Running", "podIP": f"192.0.2.{number}"} if node else {}
        self.deliver(pod, "ADDED")
        return pod

    def start(self, node="spot", **spec):
        self.create()
        pods = self.run(0, node, **spec), self.run(1, node, **spec)
        assert self.news() == "ready"
        return pods

    def status(self, changed, **status):
        changed["status"] = changed.get("status", {}) | status
        return self.send(changed)

    def end(self, condition):
        return self.status(self.job, conditions=[{"type": condition, "status": "True"}])

    def suspend(self, value):
        self.job["spec"]["suspend"] = value
        return self.send(self.job)

    def delete(self, gone):
        self.cluster.objects[self.cluster.objects.index(gone)] = {"kind": "Deleted"}
        return self.send(gone, "DELETED")

    def made(self, manifest):
        made = self.cluster.add(manifest)
        made["metadata"]["creationTimestamp"] = f"2026-01-02T03:{len(self.cluster.objects):02}:00Z"
        return made

    def send(self, changed, kind="MODIFIED"):
        self.deliver(changed, kind)
        return self.news()

    def deliver(self, changed, kind):
        """A new slice follows the change in its watch, so that slice's event shows that both were seen."""
        plural, name = f"{changed['kind'].lower()}s", f"mark{next(self.count)}"
        if plural == "pods":
            mark = kube.pod(name, labels={f"{kube.LWS}name": name, f"{kube.LWS}group-index": "0"})
        else:
            mark = kube.job(f"{name}-0", 1)
        mark = self.cluster.add(mark)
        for each, how in ((changed, kind), (mark, "ADDED")):
            plural = f"{each['kind'].lower()}s"
            eventually(lambda plural=plural: plural not in self.cluster.events)
            self.cluster.events[plural] = json.dumps({"type": how, "object": each}).encode()
        assert self.rig.get(f"/events?name={name}-0&wait=20").json["events"]

    def news(self):
        events = self.rig.get("/events?name=train").json["events"]
        new, self.seen = events[self.seen :], len(events)
        return " ".join(event["type"] for event in new)


@pytest.fixture
def story(cluster, rig):  # noqa: F811
    made = Story(cluster, rig)
    with rig:
        eventually(lambda: rig.get("/readyz").status == 200)
        yield made


def test_pods_that_are_evicted_one_after_another_are_one_preemption(story):
    first, second = story.start()
    assert story.status(first, conditions=DISRUPTED) == "preempted"
    assert story.delete(first) == "not_ready"
    assert story.status(second, conditions=DISRUPTED) == ""
    assert "preempted" not in story.delete(second)
    _, again = story.run(0), story.run(1)
    assert story.news() == "ready"
    assert story.status(again, conditions=DISRUPTED) == "preempted"
    assert story.rig.get("/report").json["total"]["preemptions"] == 2


def test_a_failed_pod_that_lingers_until_its_job_fails_is_one_preemption(story):
    first, second = story.start()
    assert story.status(first, phase="Failed", conditions=DISRUPTED) == "preempted"
    story.run(0, node="")
    assert story.status(second, phase="Failed") == ""
    assert story.end("Failed") == ""
    assert story.delete(story.job) == "removed"


def test_a_lingering_pod_is_not_blamed_for_what_happens_to_its_replacement(story):
    first, _ = story.start()
    assert story.status(first, phase="Failed", conditions=DISRUPTED) == "preempted"
    replacement = story.run(0)
    assert story.news() == "ready"
    assert story.status(replacement, phase="Failed") == "not_ready"
    assert story.delete(replacement) == ""
    assert story.end("Failed") == "failed"


def test_a_pod_is_preempted_even_if_its_spot_node_was_deleted_first(story):
    first, _ = story.start()
    story.delete(story.nodes["spot"])
    assert story.status(first, phase="Failed", conditions=DISRUPTED).endswith("preempted")


def test_a_selector_says_that_an_unlisted_node_is_spot(story):
    first, _ = story.start("unlisted", selector=kube.V5E | SPOT)
    assert story.status(first, conditions=DISRUPTED) == "preempted"


def test_a_disrupted_pod_on_another_node_is_replaced_and_not_preempted(story):
    first, _ = story.start("plain")
    assert story.status(first, phase="Failed", conditions=DISRUPTED) == "not_ready"
    story.run(0, "plain")
    assert story.news() == "replaced ready"
    assert story.end("Failed") == "failed"


@pytest.mark.parametrize(
    ("reason", "own_reason", "kind"),
    [
        ("TerminationByKubelet", "Terminated", "preempted"),
        ("DeletionByTaintManager", "", "preempted"),
        ("DeletionByPodGC", "", "preempted"),
        ("EvictionByEvictionAPI", "", "not_ready"),
        ("PreemptionByScheduler", "", "not_ready"),
        ("TerminationByKubelet", "Evicted", "not_ready"),
        ("TerminationByKubelet", "Preempting", "not_ready"),
    ],
)
def test_only_the_loss_of_a_spot_node_is_a_preemption(story, reason, own_reason, kind):
    first, _ = story.start()
    assert story.status(first, reason=own_reason, conditions=[DISRUPTED[0] | {"reason": reason}]) == kind


def test_a_job_finishes_once(story):
    pods = story.start()
    assert [story.status(pod, phase="Succeeded") for pod in pods] == ["not_ready", "finished"]
    assert story.end("Complete") == ""


def test_a_job_in_kueue_is_requested_and_then_stopped_by_suspension(story):
    assert story.create({"kueue.x-k8s.io/queue-name": "main"}, suspend=True) == "requested"
    assert story.suspend(False) == ""
    first, _ = story.run(0), story.run(1)
    assert story.news() == "ready"
    assert story.rig.get("/report").json["total"]["seconds_in_queue"]["count"] == 1
    assert story.suspend(True) == "stopped"
    assert story.delete(first) == ""

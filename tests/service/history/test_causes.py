"""Which cause the history gives a TPU's end, and how it counts requests that ask for one name."""

import time

import pytest

from tests.running import metric
from tests.service.history.test_events import Story, events
from tests.service.rig import OTHER_ZONE, ZONE, Rig, node_name
from tests.service.sources.test_queued_resources import request_name, sources
from tpu_discovery_service.fleet.replacement import LABEL, replacement_labels

JOB, NODE = request_name("job"), node_name("job")
SPOT = {"schedulingConfig": {"spot": True}}


class Restarting(Story):
    """Its replica is stopped during every change."""

    def __init__(self, start):
        self.start = start
        super().__init__(start())

    def then(self, *_changes):
        self.rig.__exit__()
        self.rig = self.start()
        return super().then()


@pytest.fixture(params=[1, -1], ids=["nodes first", "requests first"])
def story(request, start, emulator):
    return Story(start(*sources(emulator.grpc_url)[:: request.param]))


@pytest.fixture
def restarting(emulator, tmp_path):
    story = Restarting(lambda: Rig(*sources(emulator.grpc_url), state_dir=tmp_path).__enter__())
    yield story
    story.rig.__exit__()


def labels_after(emulator, name="job"):
    """What `create --replace` would put on the replacement of what has this name now."""
    listed = (tpu for source in sources(emulator.grpc_url) for tpu in source.read(30).tpus)
    return replacement_labels(tpu for tpu in listed if name in (tpu.name, tpu.group))


def run_earlier(cloud, **options):
    """Google's times are in whole seconds, so a request that is to be made again must be older."""
    created = time.strftime("%FT%TZ", time.gmtime(time.time() - 60))
    cloud.queue(JOB, spot=True, state="ACTIVE", **options)
    cloud.put_queued(cloud.get(JOB) | {"createTime": created})
    for spec in cloud.get(JOB)["tpu"]["nodeSpec"]:
        cloud.update(node_name(spec["nodeId"]), createTime=created)


def one_name_many_requests(story, cloud, nodes):
    def each(kinds):
        return " ".join([kinds] * len(nodes))

    a, b, c, d = map(request_name, "abcd")
    for request in (b, a):  # the later one is listed first
        assert story.then(cloud.queue(request, node_ids=nodes, spot=True)) == each("requested")
        assert story.then(cloud.advance(request, "ACTIVE")) == each("ready")
        assert story.then(cloud.advance(request, "SUSPENDING")) == each("preempted")
        assert story.then(cloud.advance(request, "SUSPENDED")) == ""
    assert story.then(cloud.queue(c, node_ids=nodes, state="FAILED")) == each("requested failed")
    assert story.then(cloud.queue(d, node_ids=nodes, spot=True)) == each("requested")
    assert story.then(cloud.advance(d, "ACTIVE")) == each("ready")
    assert story.then(cloud.delete(a)) == ""
    assert story.then(cloud.advance(d, "SUSPENDING", initiator="USER")) == each("stopped")
    assert story.then(cloud.delete(d)) == each("removed")
    assert story.then(cloud.create(node_name(nodes[0]))) == "appeared ready"
    assert story.then(cloud.delete(node_name(nodes[0]))) == "removed"
    assert (story.then(cloud.delete(c)), story.last["group"]) == (each("removed"), "c")
    assert story.rig.get("/report").json["total"]["preemptions"] == 2 * len(nodes)


@pytest.mark.parametrize("nodes", [["job"], ["job-0", "job-1"]])
def test_each_request_for_a_name_counts_once(story, cloud, nodes):
    one_name_many_requests(story, cloud, nodes)
    counter = f'tpu_discovery_preemptions_total{{accelerator_type="v4-8",zone="{ZONE}"}}'
    assert metric(story.rig.url, counter) == 2 * len(nodes)


def test_each_request_for_a_name_counts_once_through_restarts(restarting, cloud):
    one_name_many_requests(restarting, cloud, ["job"])


def test_requests_in_two_zones_have_their_own_events(story, cloud):
    far = request_name("job", OTHER_ZONE)
    assert story.then(cloud.queue(JOB, spot=True), cloud.queue(far, spot=True)) == "requested requested"
    assert (story.then(cloud.advance(far, "FAILED")), story.last["zone"]) == ("failed", OTHER_ZONE)
    assert story.then(cloud.advance(JOB, "ACTIVE")) == "ready"
    assert story.then(cloud.advance(JOB, "SUSPENDING", initiator="USER")) == "stopped"
    assert (story.then(cloud.delete(JOB)), story.last["zone"]) == ("removed", ZONE)


def test_a_request_that_fails_beside_a_running_namesake_is_recorded(story, cloud):
    story.then(cloud.create(NODE))
    assert story.then(cloud.queue(request_name("rival"), node_ids=["job"])) == "requested"
    assert story.then(cloud.advance(request_name("rival"), "FAILED")) == "failed"


@pytest.mark.parametrize("node", [None, "PREEMPTED"])
@pytest.mark.parametrize(
    ("state", "error", "kinds", "reason"),
    [
        ("FAILED", "stockout", "failed", "stockout"),
        ("SUSPENDED", None, "failed", "Google ended it before it was ready"),
        ("DELETING", None, "failed", "Google ended it before it was ready"),
        (None, None, "failed removed", "Google ended it before it was ready"),
    ],
)
def test_a_request_that_was_never_ready_has_failed(story, cloud, node, state, error, kinds, reason):
    assert story.then(cloud.queue(JOB, spot=True)) == "requested"
    assert story.then(cloud.advance(JOB, "PROVISIONING")) == ""
    assert story.then(node and cloud.update(NODE, state=node)) == ""
    assert story.then(cloud.advance(JOB, "SUSPENDING")) == ""
    assert story.then(cloud.advance(JOB, state, error=error) if state else cloud.delete(JOB)) == kinds
    assert events(story.rig, "?type=failed")[0]["reason"] == reason


@pytest.mark.parametrize(("state", "kind"), [("FAILED", "failed"), ("SUSPENDED", "preempted")])
def test_after_a_gap_the_request_s_last_state_says_whether_it_ran(restarting, cloud, state, kind):
    assert restarting.then(cloud.queue(JOB, spot=True)) == "requested"
    assert restarting.then(cloud.advance(JOB, "PROVISIONING")) == ""
    assert restarting.then(cloud.advance(JOB, "SUSPENDING")) == ""
    assert restarting.then(cloud.advance(JOB, state)) == kind


def test_a_slice_that_was_ready_before_its_request_failed_was_not_preempted(story, cloud):
    story.then(cloud.queue(JOB, node_count=2, spot=True))
    story.then(cloud.advance(JOB, "PROVISIONING"))
    assert story.then(cloud.update(node_name("job-0"), state="READY")) == "ready"
    assert story.then(cloud.advance(JOB, "SUSPENDING")) == "not_ready"
    assert story.then(cloud.advance(JOB, "FAILED")) == "failed failed"


def test_a_node_that_was_unhealthy_from_the_start_has_failed(story, cloud):
    story.then(cloud.create(NODE, state="CREATING", **SPOT))
    assert story.then(cloud.update(NODE, state="READY", health="UNHEALTHY_MAINTENANCE")) == "unhealthy"
    assert story.then(cloud.preempt(NODE)) == "failed"


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({}, "stopped"),
        (SPOT, "not_ready"),
        (SPOT | {"health": "UNHEALTHY_MAINTENANCE"}, "not_ready"),
        ({"health": "UNHEALTHY_MAINTENANCE"}, "not_ready"),
        ({"state": "CREATING"}, ""),
    ],
)
def test_a_deletion_is_a_stop_only_if_nothing_else_can_have_come_first(story, cloud, fields, kinds):
    story.then(cloud.create(NODE, **fields))
    assert story.then(cloud.update(NODE, state="DELETING")) == kinds
    assert story.then(cloud.delete(NODE)) == "removed"


def test_a_lost_node_outweighs_the_user_who_deletes_its_request(restarting, cloud):
    restarting.then(cloud.queue(JOB, spot=True, state="ACTIVE"))
    cloud.preempt(NODE)
    assert restarting.then(cloud.advance(JOB, "SUSPENDING", initiator="USER", nodes=False)) == "preempted"


@pytest.mark.parametrize("zone", [ZONE, OTHER_ZONE])
@pytest.mark.parametrize("seen", ["", "deleting", "deleting absent", "lost deleting absent"])
@pytest.mark.parametrize("queued", [False, True], ids=["node", "request"])
def test_a_preemption_that_was_cleared_is_told_by_the_replacement(story, cloud, emulator, queued, seen, zone):
    def step(name, _change):
        if name in seen:
            story.then()

    story.then(run_earlier(cloud) if queued else cloud.create(NODE, **SPOT))
    step("lost", cloud.advance(JOB, "SUSPENDED") if queued else cloud.preempt(NODE))
    labels = labels_after(emulator)
    step("deleting", cloud.advance(JOB, "DELETING") if queued else cloud.update(NODE, state="DELETING"))
    step("absent", cloud.delete(JOB if queued else NODE))
    if queued:
        story.then(cloud.queue(request_name("job", zone), spot=True, labels=labels))
        story.then(cloud.advance(request_name("job", zone), "ACTIVE"))
    else:
        story.then(cloud.create(node_name("job", zone), labels=labels, **SPOT))
    endings = events(story.rig, "?type=preempted,stopped,failed,replaced")
    assert [(each["type"], each["zone"], each["status"]) for each in endings] == [("preempted", ZONE, "gone")]
    assert story.rig.get("/report").json["total"]["seconds_to_preemption"]["count"] == 1


def test_a_preemption_that_was_cleared_while_the_service_was_down(restarting, cloud, emulator):
    restarting.then(run_earlier(cloud, node_count=2))
    cloud.advance(JOB, "SUSPENDED")
    cloud.queue(JOB, node_count=2, spot=True, labels=labels_after(emulator))
    assert restarting.then() == "preempted requested preempted requested"
    assert restarting.then() == ""


@pytest.mark.parametrize("value", ["preempted-00000000", "preempted", "stopped-00000000_", ""])
def test_a_label_that_names_another_tpu_gives_no_cause(story, cloud, value):
    story.then(cloud.create(NODE, **SPOT))
    assert story.then(cloud.create(NODE, labels={LABEL: value}, **SPOT)) == "replaced"


def test_a_label_never_speaks_of_its_own_tpu(story, cloud, emulator):
    same_second = {"createTime": "2026-01-01T00:00:00Z", **SPOT}
    cloud.create(NODE, state="PREEMPTED", **same_second)
    story.then(cloud.create(NODE, labels=labels_after(emulator), **same_second))
    assert story.then(cloud.delete(NODE)) == "removed"


def test_the_label_fits_google_s_limit_and_leaves_out_what_a_person_ended(cloud, emulator):
    cloud.queue(JOB, node_count=2)
    cloud.advance(JOB, "SUSPENDED", initiator="USER")
    assert labels_after(emulator) == {}
    for name in "abcde":
        cloud.queue(request_name(name), node_ids=["job"], state="SUSPENDED")
    assert len(labels_after(emulator)[LABEL]) <= 63

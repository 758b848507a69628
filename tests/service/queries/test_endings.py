"""Whose ending a refusal gives, when several TPUs could speak for a name."""

import pytest

from tests.service.rig import OTHER_ZONE, ZONE, node_name
from tests.service.sources.test_queued_resources import JOB, request_name, rig  # noqa: F401


def ending(service, path="/tpus/job/master"):
    return service.refresh().get(path).json.get("ending")


@pytest.mark.parametrize("zone", [ZONE, OTHER_ZONE])
@pytest.mark.parametrize("queued", [True, False])
def test_a_dead_request_is_not_blamed_for_a_later_tpu_s_deletion(cloud, rig, zone, queued):  # noqa: F811
    cloud.queue(request_name("a"), node_ids=["job"], state="SUSPENDED")
    assert ending(rig) == "preempted"
    later = request_name("b", zone) if queued else node_name("job", zone)
    cloud.queue(later, node_ids=["job"], state="ACTIVE") if queued else cloud.create(later)
    assert rig.refresh().get("/tpus/job/master").status == 200
    cloud.delete(later)
    assert ending(rig) is None
    assert ending(rig, "/tpus/a/master") == "preempted"
    assert ending(rig, f"/tpus/job/master?zone={ZONE}") == (None if zone == ZONE else "preempted")


def test_the_request_that_ended_last_says_why(cloud, rig):  # noqa: F811
    cloud.queue(JOB, state="ACTIVE")
    cloud.queue(request_name("job", OTHER_ZONE), state="FAILED")
    cloud.put_queued(cloud.get(request_name("job", OTHER_ZONE)) | {"createTime": "2099-01-01T00:00:00Z"})
    rig.refresh()
    cloud.advance(JOB, "SUSPENDED", initiator="USER")
    assert ending(rig) == "stopped"


def test_a_group_gives_the_ending_of_a_slice_that_has_one(cloud, rig):  # noqa: F811
    cloud.queue(JOB, node_count=2, state="ACTIVE")
    cloud.update(node_name("job-0"), state="DELETING")
    cloud.preempt(node_name("job-1"))
    assert ending(rig) == "preempted"

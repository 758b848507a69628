"""`run --restart --on-loss` with the real `create --queued`, when the next TPU does not come as asked."""

import pytest

from tests.interop.cluster import ZONE, node
from tests.interop.job_rig import CREATE, NEW_ADDRESSES, REQUEST, jobs_on
from tests.running import eventually
from tpu_discovery import NotFound


def start(rig, on_loss, *flags):
    """Return a job that runs on a queued TPU, that TPU's host, and the host that the next will have."""
    old, new = rig.queued_tpu(), rig.hosts.start(NEW_ADDRESSES[0])
    rig.cluster.cloud.set_addresses(NEW_ADDRESSES[:1])
    return rig.sprawl("--restart", "--on-loss", on_loss, *flags, workers=1), old, new


def state(rig):
    try:
        return rig.cluster.cloud.get(REQUEST)["state"]["state"]
    except NotFound:
        return None


def requests(rig):
    return rig.cluster.cloud.calls().get("CreateQueuedResource", 0)


def test_a_tpu_whose_time_runs_out_is_replaced_and_so_is_a_request_that_fails(rig):
    cloud = rig.cluster.cloud
    job, old, new = start(rig, rig.line(CREATE))
    cloud.stock_out(ZONE, after_provisioning=True)
    cloud.advance(REQUEST, "SUSPENDING", initiator="SERVICE")
    old.switch_off()
    cloud.advance(REQUEST, "SUSPENDED", initiator="SERVICE")
    eventually(lambda: (requests(rig) and state(rig) == "FAILED") or requests(rig) > 1, timeout=90)
    cloud.restock(ZONE)
    job.says("running", 2)
    assert requests(rig) >= 2
    assert jobs_on(new)


@pytest.mark.parametrize("ending", ["FAILED", "deleted"])
def test_a_request_that_on_loss_left_waiting_is_made_again_if_it_fails_but_not_if_deleted(
    rig, tmp_path, ending
):
    cloud = rig.cluster.cloud
    # The first time it returns once the request is made, as `gcloud ... queued-resources create` does.
    first = f"echo asking; until [ -e {tmp_path}/made ]; do sleep 0.05; done"
    job, _, _ = start(rig, f"if [ -e {tmp_path}/made ]; then {rig.line(CREATE)}; else {first}; fi")
    cloud.advance(REQUEST, "SUSPENDED", initiator="SERVICE")
    job.tells("asking\n")
    cloud.queue(REQUEST)
    (tmp_path / "made").touch()
    job.tells("WAITING_FOR_RESOURCES")
    if ending == "FAILED":
        cloud.advance(REQUEST, "FAILED", error="stockout")
        job.says("running", 2)
    else:
        cloud.delete(REQUEST)
        job.ends(5)
    assert requests(rig) == (ending == "FAILED")


@pytest.mark.parametrize("who", ["create", "run"])
def test_a_replacement_that_is_born_unhealthy_is_replaced_and_runs_nothing(rig, tmp_path, who):
    cloud = rig.cluster.cloud
    create = rig.line(f"{CREATE} --repair-timeout 1")
    first = f"echo asking; until [ -e {tmp_path}/made ]; do sleep 0.05; done"
    on_loss = create if who == "create" else f"if [ -e {tmp_path}/made ]; then {create}; else {first}; fi"
    job, _, new = start(rig, on_loss, "--repair-timeout", 1)
    cloud.deliver_unhealthy(ZONE)
    cloud.advance(REQUEST, "SUSPENDED", initiator="SERVICE")
    if who == "run":
        job.tells("asking\n")
        cloud.queue(REQUEST, addresses=NEW_ADDRESSES[:1], state="ACTIVE")
        cloud.maintain(node("train"))
        (tmp_path / "made").touch()
        job.tells("Restart 2 of 10")
    else:
        eventually(lambda: requests(rig) and state(rig) == "ACTIVE", timeout=90)
    assert "Accepted" not in new.log
    cloud.restock(ZONE)
    job.says("running", 2)
    assert cloud.get(node("train"))["health"] == "HEALTHY"
    assert requests(rig) >= 1 + (who == "create")

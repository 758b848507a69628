"""What `run` does when its TPU is lost, through the real ssh to real sshd servers."""

import signal

import pytest

from tests.interop.cluster import ZONE, node
from tests.interop.job_rig import ADDRESSES, CREATE, NEW_ADDRESSES, OTHER_ZONE, REQUEST, jobs_on
from tests.running import eventually
from tpu_discovery import NotFound


def test_a_loss_stops_the_job_and_runs_the_users_command(rig):
    hosts = rig.tpu()
    job = rig.sprawl("--on-loss", "echo told $((1 + 1))")
    rig.cluster.preempt("train")
    assert "told" not in job.ends(5)
    assert "error: The job has lost its TPU (PREEMPTED)." in job.errors
    assert job.errors.endswith("told 2\n")
    assert jobs_on(*hosts) == []


def test_a_loss_ends_run_although_the_hosts_hang(rig):
    (host,) = rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl(workers=1)
    host.kill("", signal.SIGSTOP)
    rig.cluster.preempt("train")
    job.ends(5)


def test_a_host_that_vanishes_before_its_preemption_is_listed_counts_as_a_loss(rig):
    hosts = rig.tpu()
    job = rig.sprawl()
    hosts[0].switch_off()
    job.tells("Out of touch with train-w0")
    rig.cluster.preempt("train")
    job.ends(5)


def test_a_failure_during_an_outage_is_not_blamed_on_the_program(rig):
    hosts = rig.tpu()
    job = rig.sprawl()
    rig.cluster.service.stop()
    eventually(lambda: "The job runs on" in job.errors)
    (hosts[0].home / "fail").touch()
    job.ends(3)
    assert "train-w0 failed first, with status 3. Whether the TPU was lost is not known." in job.errors


def test_restart_waits_for_a_new_generation_and_has_a_limit(rig, tmp_path):
    rig.tpu()
    job = rig.sprawl("--restart", "--max-restarts", 1, "--on-loss", f"echo once >> {tmp_path}/lost")
    rig.cluster.preempt("train")
    eventually(lambda: "waiting for a new TPU" in job.errors)
    rig.cluster.cloud.delete(node("train"))
    new = rig.tpu(addresses=NEW_ADDRESSES)
    eventually(lambda: job.output.count("running") == 5)
    rig.cluster.preempt("train")
    job.ends(5)
    assert "Raise --max-restarts" in job.errors
    assert (tmp_path / "lost").read_text() == "once\n"
    assert jobs_on(*new) == []


def test_restart_waits_while_the_name_is_requested_in_two_zones(rig):
    rig.queued_tpu()
    cloud, other = rig.cluster.cloud, REQUEST.replace(ZONE, OTHER_ZONE)
    job = rig.start(
        "train", "--restart", "--grace", 1, "--", "sh", "-c", "echo running; test -e new || sleep 600"
    )
    job.says("train-w0: running")
    cloud.advance(REQUEST, "SUSPENDING")
    eventually(lambda: "Restart 1" in job.errors)
    cloud.queue(REQUEST)
    cloud.queue(other, addresses=NEW_ADDRESSES[:1])
    eventually(lambda: "ambiguous" in job.errors)
    (rig.hosts.start(NEW_ADDRESSES[0]).home / "new").touch()
    cloud.advance(other, "ACTIVE")
    cloud.delete(REQUEST)
    assert job.ends().count("running") == 2


def test_a_second_loss_soon_after_backs_off(rig):
    rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl("--restart", workers=1)
    rig.cluster.cloud.delete(node("train"))
    rig.tpu(addresses=NEW_ADDRESSES[:1])
    eventually(lambda: job.output.count("running") == 2)
    rig.cluster.preempt("train")
    eventually(lambda: "Restart 2 of 10, in 10 s." in job.errors)
    assert "Restart 1 of 10.\n" in job.errors
    job.process.send_signal(signal.SIGINT)
    job.ends(130)


def test_a_failed_on_loss_command_ends_the_run(rig):
    rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl("--restart", "--on-loss", "exit 9", workers=1)
    rig.cluster.preempt("train")
    job.ends(5)
    assert "The --on-loss command failed, with status 9" in job.errors


def test_an_on_loss_command_that_found_no_capacity_is_tried_again_within_the_limit(rig):
    rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl("--restart", "--max-restarts", 2, "--on-loss", "echo asking; exit 5", workers=1)
    rig.cluster.preempt("train")
    job.ends(5)
    assert job.errors.count("asking\n") == 2
    assert "with status 5. No restart is left, of 2." in job.errors


def test_a_restart_goes_on_if_on_loss_fails_because_the_tpu_is_back(rig, tmp_path):
    rig.tpu(addresses=ADDRESSES[:1])
    refuse = f"echo asking; until [ -e {tmp_path}/back ]; do sleep 0.05; done; exit 2"
    job = rig.sprawl("--restart", "--on-loss", refuse, workers=1)
    rig.cluster.preempt("train")
    eventually(lambda: "asking" in job.errors)
    rig.tpu(addresses=NEW_ADDRESSES[:1])
    (tmp_path / "back").touch()
    eventually(lambda: job.output.count("running") == 2)
    assert "the name has a TPU again" in job.errors


def assert_on_loss_did_not_run(job):
    job.ends(5)
    assert "asking\n" not in job.errors
    assert job.errors.endswith("so --on-loss is not run.\n")


@pytest.mark.parametrize(("seen", "flags"), [("DELETING", ["--restart"]), (None, ["--restart"]), (None, [])])
def test_on_loss_does_not_run_for_a_deleted_tpu(rig, seen, flags):
    rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl(*flags, "--on-loss", "echo asking", workers=1)
    if seen:
        rig.cluster.cloud.update(node("train"), state=seen)
    else:
        rig.cluster.cloud.delete(node("train"))
    assert_on_loss_did_not_run(job)


def test_on_loss_does_not_run_for_a_stopped_tpu(rig):
    (host,) = rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl("--restart", "--on-loss", "echo asking", "--heartbeat-timeout", 3, workers=1)
    rig.cluster.cloud.update(node("train"), state="STOPPED")
    eventually(lambda: rig.cluster.service.get("/tpus/train").json["state"] == "STOPPED")
    host.switch_off()
    assert_on_loss_did_not_run(job)


@pytest.mark.parametrize("initiator", ["USER", "SERVICE"])
def test_a_node_that_goes_before_its_request_says_why_is_waited_on(rig, initiator):
    rig.queued_tpu()
    job = rig.sprawl("--restart", "--on-loss", "echo asking; exit 9", workers=1)
    rig.cluster.cloud.update(node("train"), state="DELETING")
    eventually(lambda: "for Google to say who" in job.errors)
    rig.cluster.cloud.delete(node("train"))
    eventually(lambda: rig.cluster.service.get("/tpus/train").json["state"] == "ACTIVE")
    rig.cluster.cloud.advance(REQUEST, "SUSPENDED", initiator=initiator)
    job.ends(5)
    assert ("asking\n" in job.errors) == (initiator == "SERVICE")


@pytest.mark.parametrize("other", [REQUEST.replace(ZONE, OTHER_ZONE), f"{REQUEST}-old"])
def test_another_requests_failure_is_not_taken_for_a_preemption(rig, other):
    rig.cluster.cloud.queue(other, node_ids=["train"], state="FAILED")
    rig.queued_tpu()
    job = rig.sprawl("--restart", "--on-loss", "echo asking", workers=1)
    rig.cluster.cloud.delete(REQUEST)
    assert_on_loss_did_not_run(job)


@pytest.mark.parametrize("when", ["asking", "Restart 2 of 10"])
def test_a_preempted_tpu_that_is_deleted_between_two_tries_is_not_asked_for_again(rig, tmp_path, when):
    rig.tpu(addresses=ADDRESSES[:1])
    wait = f"until [ -e {tmp_path}/deleted ]; do sleep 0.05; done;" * (when == "asking")
    job = rig.sprawl("--restart", "--on-loss", f"echo asking; {wait} exit 5", workers=1)
    rig.cluster.preempt("train")
    eventually(lambda: when in job.errors)
    rig.cluster.cloud.delete(node("train"))
    (tmp_path / "deleted").touch()
    job.ends(5)
    assert (job.errors.count("asking\n"), job.errors.endswith("is not run.\n")) == (1, True)


@pytest.mark.parametrize("namesake", ["FAILED", "WAITING_FOR_RESOURCES"])
def test_on_loss_is_tried_again_after_a_stockout_whatever_another_zone_has(rig, namesake):
    other = REQUEST.replace(ZONE, OTHER_ZONE)
    rig.cluster.cloud.queue(other, state="FAILED")
    rig.tpu(addresses=ADDRESSES[:1])
    rig.cluster.cloud.stock_out(ZONE)
    rig.cluster.cloud.set_addresses(NEW_ADDRESSES[:1])
    rig.hosts.start(NEW_ADDRESSES[0])
    job = rig.sprawl("--restart", "--on-loss", rig.line(CREATE.replace("--queued", "")), workers=1)
    rig.cluster.cloud.advance(other, namesake)
    rig.cluster.cloud.preempt(node("train"))
    eventually(lambda: "Restart 2 of 10" in job.errors)
    rig.cluster.cloud.heal()
    eventually(lambda: job.output.count("running") == 2, timeout=90)


@pytest.mark.parametrize("ending", ["SUSPENDED", "deleted"])
def test_on_loss_runs_again_for_a_replacement_that_is_lost_unseen_but_not_deleted(rig, tmp_path, ending):
    cloud, new = rig.cluster.cloud, REQUEST.replace(ZONE, OTHER_ZONE)
    rig.tpu(addresses=ADDRESSES[:1])
    wait = f"echo asking; until [ -e {tmp_path}/made ]; do sleep 0.05; done; rm {tmp_path}/made"
    job = rig.sprawl("--restart", "--on-loss", wait, workers=1)
    rig.cluster.preempt("train")
    eventually(lambda: "asking" in job.errors)
    cloud.queue(new, state="SUSPENDED")
    (tmp_path / "made").touch()
    eventually(lambda: "Restart 2 of 10" in job.errors)
    if ending == "deleted":  # the first TPU's preemption is still listed, and must not count again
        cloud.delete(new)
        job.ends(5)
    eventually(lambda: job.errors.count("asking\n") == 1 + (ending != "deleted"), timeout=90)


@pytest.mark.parametrize("when", ["running", "starting", "waiting in"])
def test_delete_ends_a_job_that_would_make_its_tpu_again(rig, tmp_path, when):
    cloud = rig.cluster.cloud
    rig.queued_tpu()
    cloud.stock_out(ZONE)
    wait = f"until [ -e {tmp_path}/deleted ]; do sleep 0.05; done;" * (when == "starting")
    job = rig.sprawl("--restart", "--on-loss", f"echo starting; {wait} {rig.line(CREATE)}", workers=1)
    if when != "running":
        cloud.advance(REQUEST, "SUSPENDED")
        eventually(lambda: when in job.errors, timeout=90)
    rig.cluster.start("sh", "-c", rig.line("delete train --yes")).ends()
    (tmp_path / "deleted").touch()
    cloud.heal()
    job.ends(5)
    assert cloud.calls().get("CreateQueuedResource", 0) == (when == "waiting in")
    with pytest.raises(NotFound):
        cloud.get(REQUEST)


def test_a_replacement_that_is_deleted_after_on_loss_has_ended_is_not_waited_for(rig):
    rig.tpu(addresses=ADDRESSES[:1])
    job = rig.sprawl("--restart", "--on-loss", "true", workers=1)
    rig.cluster.preempt("train")
    eventually(lambda: "waiting for a new TPU" in job.errors)
    rig.cluster.cloud.queue(REQUEST)
    eventually(lambda: "WAITING_FOR_RESOURCES" in job.errors)
    rig.cluster.cloud.delete(node("train"))
    rig.cluster.cloud.delete(REQUEST)
    job.ends(5)


def test_an_interrupted_on_loss_command_gets_to_finish(rig):
    rig.tpu(addresses=ADDRESSES[:1])
    create = (
        "sh -c 'trap \"sleep 1; echo withdrawn; exit 1\" TERM; echo creating; sleep 600 & wait'; echo next"
    )
    job = rig.sprawl("--restart", "--on-loss", create, workers=1)
    rig.cluster.preempt("train")
    eventually(lambda: "creating" in job.errors)
    job.process.terminate()
    job.ends(143)
    assert job.errors.endswith("withdrawn\n")

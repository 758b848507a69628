"""A JAX job of several processes, through what befalls its connections, its watcher and its workers."""

import os
import re
import signal

import pytest

from tests.interop.cluster import PROGRAMS, free_ports, node
from tests.interop.job_rig import ADDRESSES, NEW_ADDRESSES
from tests.interop.relay import Relay
from tests.running import eventually

WORKERS = ADDRESSES[:2]


class Training:
    """resumable_sum.py, on a TPU of two workers."""

    def __init__(self, rig, bucket):
        self._rig, self._bucket = rig, bucket
        self.hosts = rig.tpu(addresses=WORKERS, JAX_PLATFORMS="cpu")
        (self._port,) = free_ports(1)

    def start(self, *flags):
        program = (self._rig.cluster.python, PROGRAMS / "gloo_on_loopback.py", PROGRAMS / "resumable_sum.py")
        own = ("--framework", "jax", "--coordinator-port", self._port)
        return self._rig.start("train", *own, *flags, "--", *program, self._bucket)

    @property
    def step(self):
        return int((self._bucket / "step").read_text())

    def goes_on(self, watcher=None):
        """Wait for three more steps, and for the watcher to show them."""
        step = self.step + 3
        eventually(lambda: self.step >= step)
        for worker in range(len(WORKERS)) if watcher else ():
            watcher.says(f"train-w{worker}: step {step}: sum 3")

    def finish(self):
        (self._bucket / "finish").touch()


@pytest.fixture
def training(rig, tmp_path):
    (tmp_path / "bucket").mkdir()
    return Training(rig, tmp_path / "bucket")


def progress(output, worker):
    """The program's own lines, without Gloo's."""
    return re.findall(rf"^train-w{worker}: ((?:from step|step|saved|finished).*)$", output, re.MULTILINE)


def steps(first, last):
    return [f"from step {first}", *(f"step {step + 1}: sum 3" for step in range(first, last))]


def test_it_outlives_its_sessions_its_link_a_rival_and_its_watcher(rig, training):
    relay = rig.hosts.enter_context(Relay(WORKERS, rig.hosts.port))
    job = training.start("-o", f"Port={relay.port}")
    job.says(": step 1:", 2)

    training.hosts[0].kill("sshd")
    job.tells("Every worker is in touch again")
    training.goes_on(job)

    logins = [host.log.count("Accepted") for host in training.hosts]
    relay.go_silent()
    training.goes_on(job)
    assert [host.log.count("Accepted") for host in training.hosts] == [count + 1 for count in logins]

    rival = training.start()
    assert rival.ends(4) == ""
    assert re.search(r"train-w0 is held by the job of trainer .*started at .*gloo_on_loopback", rival.errors)
    training.goes_on(job)

    os.killpg(job.process.pid, signal.SIGKILL)
    job.ends(-signal.SIGKILL)
    training.goes_on()
    attached = rig.start("train", command="attach")
    training.goes_on(attached)
    training.finish()
    attached.ends()

    whole = [*steps(0, training.step), "finished"]
    for worker in range(len(WORKERS)):
        assert progress(attached.output, worker) == whole
        shown = progress(job.output, worker)
        assert shown == whole[: len(shown)]
    assert sorted(rig.ask("attach").output.splitlines()) == sorted(attached.output.splitlines())
    relay.close()
    eventually(lambda: not any(host.processes() for host in training.hosts))


def test_it_saves_and_exits_with_0_in_a_slow_preemption_and_resumes_on_the_next_tpu(rig, training):
    cloud = rig.cluster.cloud
    job = training.start("--restart", "--on-loss", "echo asking")
    job.says(": step 1:", 2)
    cloud.maintain(node("train"))
    training.goes_on(job)
    training.hosts[1].kill("python", signal.SIGTERM)  # as a shutdown script does
    job.says("saved step", 2)
    job.tells("UNHEALTHY_MAINTENANCE")
    saved = training.step
    for host in training.hosts:
        host.switch_off()
    job.tells("Out of touch")
    assert "asking" not in job.errors

    cloud.preempt(node("train"))
    job.tells("asking\n")
    rig.tpu(addresses=NEW_ADDRESSES, JAX_PLATFORMS="cpu")
    job.says(f": from step {saved}\n", 2)
    training.goes_on(job)
    training.finish()
    job.ends()
    for worker in range(len(WORKERS)):
        resumed = [*steps(saved, training.step), "finished"]
        assert progress(job.output, worker) == [*steps(0, saved), f"saved step {saved}", *resumed]
    assert job.errors.count("asking\n") == 1


def test_it_resumes_on_the_same_tpu_after_a_worker_reboots(rig, training):
    job = training.start("--restart", "--on-loss", "echo asking", "--grace", 1)
    job.says(": step 3:", 2)
    training.hosts[1].switch_off()
    job.tells("Out of touch with train-w1")
    training.hosts[1].switch_on()
    job.says(": from step", 4)
    training.goes_on(job)
    assert "train-w1 shut down or rebooted" in job.errors
    assert "asking" not in job.errors
    starts = [int(each) for each in re.findall(r": from step (\d+)", job.output)]
    assert starts[:2] == [0, 0]
    assert starts[2] == starts[3] >= 3

    rig.ask("cancel")
    job.ends(143)
    logs = rig.ask("logs")
    assert logs.errors.count("restarted, as run 2") == 2
    assert progress(logs.output, 0) == progress(job.output, 0)
    eventually(lambda: not any(host.processes() for host in training.hosts))

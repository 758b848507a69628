"""Jobs on workers that are shared, have a chip in use, run out of disk or processes, or are oddly set up."""

import errno
import os
import re
import signal

import pytest

from tests.interop.job_rig import ADDRESSES, jobs_on
from tests.interop.machine import tool
from tests.running import eventually

ONE = ADDRESSES[:1]
JOB = ("--framework", "jax")
ADMIN, GUEST = ("--user", "admin"), ("--user", "guest")
ACCOUNTS = {"admin": True, "guest": False, "trainer": False}
UNTIL_GO = "until [ -e /tmp/go ]; do sleep 0.05; done"
LOCK = "/tmp/libtpu_lockfile"
# It holds a chip as libtpu does.
HOLD = """
import fcntl, os, sys, time
file = open(sys.argv[1], "a")
fcntl.lockf(file, fcntl.LOCK_EX)
open(f"/tmp/holding-{os.getpid()}", "w")
time.sleep(600)
"""
# It takes every process that its account may have, and keeps them until /tmp/go appears.
FORKS = """
import os, time
for _ in range(200):
    try:
        if not os.fork():
            os.execvp("sleep", ["sleep", "600"])
    except BlockingIOError:
        print("no more")
        break
for tick in range(6000):
    print("tick", tick)
    if os.path.exists("/tmp/go"):
        raise SystemExit(3)
    time.sleep(0.1)
"""

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a host accounts of its own.")


def add_chips(host):
    host.path("/dev/vfio").mkdir()
    for name in ("/dev/accel0", "/dev/vfio/0", "/dev/vfio/vfio"):
        host.path(name).touch()
        host.path(name).chmod(0o666)


def hold(rig, host, path, *flags):
    """Leave a process that has this file open and locked, outside any job. Return its id on the host."""
    before = set(host.path("/tmp").glob("holding-*"))
    line = ("sh", "-c", 'setsid -f "$@" >/dev/null 2>&1', "sh", "python3", "-c", HOLD, path)
    rig.start("train", *flags, "--", *line, command="ssh").ends()
    (new,) = eventually(lambda: set(host.path("/tmp").glob("holding-*")) - before)
    return int(new.name.removeprefix("holding-"))


def chip_holders(rig, *flags):
    return [[(each["pid"], each["user"]) for each in worker["chip_holders"]] for worker in rig.ps(*flags)]


def fill_disk(host):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        host.path(host.home / "checkpoint").write_bytes(bytes(1 << 20))


def numbers(count):
    return [f"train-w0: {number}" for number in range(1, count + 1)]


@needs_root
def test_another_account_sees_a_job_but_cannot_read_it_and_needs_sudo_to_stop_it(rig):
    hosts = rig.tpu(addresses=ADDRESSES[:2], accounts=ACCOUNTS)
    job = rig.sprawl(*JOB, "--retries", 1, workers=2)
    for worker in rig.ps(*GUEST):
        assert (worker["job"]["owner"], worker["job"]["state"]) == ("trainer", "running")
    rival = rig.start("train", *GUEST, *JOB, "--", "touch", "/tmp/ran")
    rival.ends(4)
    assert "is held by the job of trainer" in rival.errors
    assert not any(host.path("/tmp/ran").exists() for host in hosts)

    for command in ("logs", "attach"):
        refused = rig.ask(command, *GUEST, status=7)
        assert (refused.output, "Only its own account can read" in refused.errors) == ("", True)
    search = ("--worker", 0, "--", "grep", "-rl", "running", "/var/home/trainer")
    assert ".log" in rig.start("train", *search).ends()
    assert rig.start("train", *GUEST, *search).ends(2) == ""

    assert "add --all" in rig.ask("cancel", *ADMIN, status=4).errors
    assert "That takes sudo" in rig.ask("cancel", *GUEST, "--all", status=4).errors
    assert [worker["job"]["state"] for worker in rig.ps()] == ["running"] * 2
    assert len(jobs_on(*hosts)) >= 8
    assert job.process.poll() is None

    assert "On 2 workers, stopped the job of trainer" in rig.ask("cancel", *ADMIN, "--all").errors
    assert jobs_on(*hosts) == []
    assert job.ends(143).count("running") == 2
    rig.start("train", *GUEST, *JOB, "--", "true").ends()


@needs_root
def test_it_takes_sudo_to_stop_another_accounts_process_that_holds_a_chip(rig):
    (host,) = rig.tpu(addresses=ONE, accounts=ACCOUNTS)
    add_chips(host)
    device, lock = (hold(rig, host, path) for path in ("/dev/accel0", LOCK))
    assert chip_holders(rig, *ADMIN) == [[(device, "trainer"), (lock, "trainer")]]
    assert chip_holders(rig, *GUEST) == [[(lock, "trainer")]]  # only root sees another's open files
    refused = rig.ask("cancel", *GUEST, "--all", status=1)
    assert "It could not be stopped." in refused.errors
    assert "That takes sudo" in refused.errors
    assert rig.ask("cancel", *ADMIN, "--all").errors.count("It is stopped.") == 2
    assert "python3" not in host.processes().values()


@pytest.mark.parametrize("path", ["/dev/accel0", "/dev/vfio/0", LOCK])
def test_a_process_that_holds_a_chip_is_named_and_only_cancel_all_stops_it(rig, path):
    hosts = rig.tpu(addresses=ADDRESSES[:2])
    add_chips(hosts[1])
    hold(rig, hosts[1], "/dev/vfio/vfio", "--worker", 1)  # which is no chip
    pid = hold(rig, hosts[1], path, "--worker", 1)
    named = f"On train-w1, process {pid} of trainer holds a chip: python3 -c"
    assert named in rig.ask("ps").output

    job = rig.start("train", *JOB, "--", "sh", "-c", "echo started >&2; exit $TPU_WORKER_ID")
    job.ends(1)
    before, after = job.errors.split("train-w1: started")
    assert named in before
    assert named in after

    rig.ask("cancel")
    assert chip_holders(rig) == [[], [(pid, "trainer")]]
    assert named in rig.ask("cancel", "--all").errors
    assert list(hosts[1].processes().values()).count("python3") == 1


def test_a_jobs_own_hold_on_a_chip_is_not_reported(rig):
    (host,) = rig.tpu(addresses=ONE)
    add_chips(host)
    script = f'python3 -c "$0" /dev/accel0 & python3 -c "$0" {LOCK} & {UNTIL_GO}; exit 3'
    job = rig.start("train", *JOB, "--", "sh", "-c", script, HOLD)
    eventually(lambda: len([*host.path("/tmp").glob("holding-*")]) == 2)
    assert chip_holders(rig) == [[]]
    host.path("/tmp/go").touch()
    job.ends(3)
    assert "holds a chip" not in job.errors


@needs_root  # the limit does not apply to root, as whom other hosts would run
@pytest.mark.parametrize("end", ["failure", "ctrl-c", "cancel"])
def test_a_job_that_reaches_its_process_limit_is_still_watched_and_stopped(rig, end):
    (host,) = rig.tpu(addresses=ONE, accounts=ACCOUNTS)
    add_chips(host)
    host.path("/var/home/trainer/.bashrc").write_text("ulimit -u 30\n")
    job = rig.start("train", *JOB, "--", "python3", "-c", FORKS)
    job.says("no more")
    host.kill("sshd")
    job.says("tick 10\n")
    assert rig.ps()[0]["job"]["state"] == "running"
    if end == "failure":
        host.path("/tmp/go").touch()
    elif end == "cancel":
        rig.ask("cancel", "--all")
    else:
        job.process.terminate()
    ticks = re.findall(r"tick (\d+)", job.ends(3 if end == "failure" else 143))
    assert ticks == [str(each) for each in range(len(ticks))]
    assert jobs_on(host) == []


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_stops_no_job_and_loses_neither_its_output_nor_its_status(rig, when):
    (host,) = rig.tpu(addresses=ONE, disk="256k")
    if when == "before":
        fill_disk(host)
    job = rig.start("train", *JOB, "--", "sh", "-c", f"seq 1000; {UNTIL_GO}; seq 1001 200000; exit 3")
    job.says(": 1000\n")
    if when == "during":
        fill_disk(host)
    host.path("/tmp/go").touch()
    assert job.ends(3).splitlines() == numbers(200_000)
    assert rig.ask("attach", status=3).output.splitlines() == numbers(200_000)
    assert rig.start("train", *JOB, "--", "echo", "next").ends() == "train-w0: next\n"
    assert rig.ask("logs").output == "train-w0: next\n"


def test_a_status_outlasts_a_full_disk_a_silent_watcher_and_the_next_job(rig):
    (host,) = rig.tpu(addresses=ONE, disk="256k")
    job = rig.start("train", *JOB, "--", "sh", "-c", f"echo running; {UNTIL_GO}; seq 500000; exit 3")
    job.says("running")
    job.process.send_signal(signal.SIGSTOP)  # its connection stays open, as when a laptop sleeps
    fill_disk(host)
    host.path("/tmp/go").touch()
    eventually(lambda: rig.ps()[0]["job"]["state"] == "failed")
    rig.start("train", *JOB, "--wait", 120, "--", "true").ends()
    job.process.send_signal(signal.SIGCONT)
    job.ends(3)
    assert "bytes of output were not kept" in job.errors


def test_a_log_that_has_lost_its_end_says_so(rig):
    (host,) = rig.tpu(addresses=ONE)
    rig.start("train", *JOB, "--", "seq", 100_000).ends()
    (log,) = host.home.rglob("*.log")
    os.truncate(log, 200_000)
    for command in ("logs", "attach"):
        shown = rig.ask(command)
        assert shown.output.splitlines()[:1000] == numbers(1000)
        assert shown.errors.count("bytes of output were not kept") == 1


@pytest.mark.parametrize("flags", [(), JOB])
def test_a_command_that_kills_its_supervisor_is_not_run_again(rig, flags):
    (host,) = rig.tpu(addresses=ONE)
    rig.start("train", *flags, "--", "sh", "-c", "mkdir first && kill -9 $PPID || touch second").ends(255)
    assert not (host.home / "second").exists()


@pytest.mark.parametrize("flags", [(), JOB])
def test_a_command_that_kills_every_python_goes_on(rig, flags):
    (host,) = rig.tpu(addresses=ONE)
    hold(rig, host, LOCK)
    job = rig.start("train", *flags, "--", "sh", "-c", "pkill -9 -f 'pytho[n]'; echo $?; sleep 0.2; exit 3")
    assert job.ends(3) == "train-w0: 0\n"
    assert "Out of touch" not in job.errors
    assert chip_holders(rig) == [[]]


def test_a_job_whose_python_is_killed_from_beside_it_has_failed(rig):
    (host,) = rig.tpu(addresses=ONE)
    job = rig.start("train", *JOB, "--", "python3", "-c", "import time; print('running'); time.sleep(600)")
    job.says("running")
    rig.start("train", "--", "pkill", "-9", "-f", "python").ends()
    job.ends(137)
    assert "train-w0 failed first, with status 137 (SIGKILL)" in job.errors
    assert host.log.count("Accepted") == 2


def test_what_a_login_prints_is_not_taken_for_output(rig):
    (host,) = rig.tpu(addresses=ONE)
    (host.home / ".bashrc").write_text(
        r"""seq 30000; seq 30000 >&2; printf '{"job": 1}\n\377 no end'; export SEEN=1"""
    )
    for flags in ((), JOB):
        assert rig.start("train", *flags, "--", "printenv", "SEEN").ends() == "train-w0: 1\n"
    assert rig.ps()[0]["job"]["state"] == "finished"


def test_a_worker_with_no_python3_is_named_at_once_and_nothing_starts(rig):
    rig.cluster.create("train", *ADDRESSES[:2])
    good, bare = rig.hosts.start(ADDRESSES[0]), rig.hosts.start(ADDRESSES[1], PATH="/nowhere")
    job = rig.start("train", "--", "/bin/touch", "ran")
    job.ends(255)
    assert re.search(r"error: Cannot connect to train-w1 .* Install python3 on it", job.errors)
    assert bare.log.count("Accepted") <= 2
    assert not (good.home / "ran").exists()


def test_python_3_8_is_enough(rig):
    (host,) = rig.tpu(addresses=ONE, PATH=f"{tool('python3.8').parent}:{os.defpath}")
    add_chips(host)
    version = rig.start(
        "train", "--", "sh", "-c", "/proc/$PPID/exe -V; pkill -9 -f 'pytho[n]'; echo alive"
    ).ends()
    assert re.fullmatch(r"train-w0: Python 3\.8\.\d+\ntrain-w0: alive\n", version)
    pid = hold(rig, host, "/dev/accel0")
    job = rig.sprawl(*JOB, "--retries", 1, workers=1)
    rig.start("train", *JOB, "--", "true").ends(4)
    assert chip_holders(rig) == [[(pid, "trainer")]]
    rig.ask("cancel", "--all")
    job.ends(143)
    assert rig.ask("logs").output == "train-w0: running\n"
    eventually(lambda: not host.processes())

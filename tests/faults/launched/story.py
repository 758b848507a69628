"""One job on a TPU of its own, from its start to its end, and each thing that can be done to it.

A step is written `ACTION+FAULT+FAULT`. The faults run beside the action, and none is a cause to stop the job.
A step waits until the job runs on every worker. One that begins with `!` does not, so it lands in the start,
the restart or the stop.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.launcher.jobs import rig
from tests.service.rig import node_name

from .truth import MAIN, Truth, lines_in

_ROOT = Path(__file__).parents[3]
_PATIENCE = 120  # seconds; only a run that has already failed waits so long
_LONG = 70  # seconds; more than any time-out of a connection or a claim
_FAILED, _HELD, _LOST, _ABORTED, _CANCELLED, _REBOOTED = 3, 4, 5, 134, 143, 255
_OUTAGE = threading.Lock()  # all stories share the API


class _Over(Exception):
    """A rule is broken, so the rest of the story would prove nothing."""


class Story:
    def __init__(self, name, steps, *, seed, restart, cluster, addresses, folder, bug=""):
        folder.mkdir(parents=True)
        self.name, self.steps, self.folder = name, steps, folder
        self.truth = Truth(folder / "record")
        self.traces = Counter()
        self.lines_checked = 0
        self._restart, self._bug = restart, bug
        self._cluster, self._cloud, self._node = cluster, cluster.cloud, node_name(name)
        self._addresses, self._homes = addresses, []
        self._random = random.Random(f"{seed} {name}")
        self._size = self._random.choice((2, 3))
        self._commands, self._rivals = {}, {}
        self._numbers = itertools.count()
        self._down = Counter()  # for how many reasons each host refuses logins
        self._lock = threading.Lock()
        self._status = None  # the job's, once it has been given a cause to end
        self._is_whole = True  # the TPU is listed as ready, and its workers have power
        self._watcher = self._follower = self._dismissed = None

    def play(self):
        faults = []
        try:
            with ThreadPoolExecutor(8) as pool, self._noting_errors():
                self._create()
                for step in self.steps:
                    action, *beside = step.lstrip("!").split("+")
                    if self._watcher and not step.startswith("!"):
                        self._await_steady(faults)
                    elif self._watcher:
                        self._until("a first start", lambda: self.truth.of(MAIN))
                    self._is_whole = not action.startswith(("reboot", "repair", "preempt"))
                    faults += [pool.submit(self._inject, each, self._random.random()) for each in beside]
                    self.truth.note("fault", step)
                    getattr(self, action)()
                    self.traces[action] += 1
                self._until("the end", lambda: self._has_left() and all(each.done() for each in faults))
                self._check_the_end()
        finally:
            for command in self._commands:
                command.process.kill()
                command.process.wait()
            for home in self._homes:
                self._power_off(home)
        for command, who in self._commands.items():
            self.truth.check_output(who, command.output, ())
            self.lines_checked += command.output.count("\n")
        return self

    # Actions. Each waits for its own trace, or leaves that to the checks of the end.

    def launch(self):
        restart = ("--restart", "--on-loss", f"echo asked >>{self.truth.path}") * self._restart
        self._watcher = self._run(MAIN, math.inf, "--wait", *restart)

    def go_on(self):
        pass

    def reboot(self):
        self._cause(restarts=self._restart, status=None if self._restart else _REBOOTED)
        home = self._random.choice(self._homes)
        with self._refusing(home):
            self._power_off(home)
            time.sleep(self._random.uniform(0, 2))
        self._is_whole = True
        time.sleep(self._random.uniform(0, 2))

    def repair(self):
        self._until("a run to abort", lambda: len(self.truth.running()) == self._size)
        waits = self._watcher.errors.count("Waiting up to")
        self._fall_ill(str(_ABORTED))
        self._until("a wait for repair", lambda: self._watcher.errors.count("Waiting up to") > waits)
        for home in self._homes:
            (home / MAIN).unlink()
        self._cloud.update(self._node, health="HEALTHY")
        self._await_listing()

    def preempt_aborting(self):
        self._preempt(str(_ABORTED))

    def preempt_saving(self):
        self._preempt("0")

    def preempt_vanishing(self):
        self._preempt(None)

    def kill_watcher(self):
        time.sleep(self._random.uniform(0, 0.5))
        self._replace_watcher(signal.SIGKILL, -signal.SIGKILL)

    def hang_up(self):
        self._replace_watcher(signal.SIGHUP, 128 + signal.SIGHUP)

    def queue_rival(self):
        rival = self._start_rival("--wait")
        self._until("a rival's wait", lambda: "Waiting for the job" in rival.errors)

    def finish(self):
        self._status = 0  # and that is no cause to stop a worker
        self._order("0", self._homes)

    def fail(self):
        self._cause(status=_FAILED)
        self._order(str(_FAILED), [self._random.choice(self._homes)])

    def cancel(self):
        self._cause(status=_CANCELLED)
        self._expect(self._start("cancel"), 0)
        self._check_cancelled()

    def terminate(self):
        self._cause(status=_CANCELLED)
        self._watcher.process.terminate()
        self._expect(self._watcher, _CANCELLED)
        self._check_cancelled()

    # Faults. Each returns whether it left a trace.

    def drop_link(self, choose):
        return sum(self._drop(choose.choice(range(self._size)), 0) for _ in range(choose.randint(1, 3))) > 0

    def link_down(self, choose):
        return self._drop(choose.choice(range(self._size)), choose.uniform(1, 3))

    def long_link_down(self, choose):
        return self._drop(choose.choice(range(self._size)), _LONG)

    def freeze_watcher(self, choose, seconds=None):
        self._until("a watcher", lambda: self._watcher not in (None, self._dismissed))
        process = self._watcher.process
        process.send_signal(signal.SIGSTOP)
        try:
            self._until("a frozen watcher", lambda: process.poll() is not None or _state(process.pid) == "T")
            was_frozen = process.poll() is None
            time.sleep(seconds or choose.uniform(1, 3))
        finally:
            process.send_signal(signal.SIGCONT)
        return was_frozen or (not self._has_left() and self.freeze_watcher(choose, seconds))

    def long_freeze(self, choose):
        return self.freeze_watcher(choose, _LONG)

    def api_outage(self, choose):
        with _OUTAGE:
            self._cloud.fail(503)
            try:
                self._until("a stale listing", lambda: self._cluster.service.get("/tpus").stale)
                time.sleep(choose.uniform(0.5, 2))
            finally:
                self._cloud.heal()
        return True

    def rival(self, choose):
        self._until("a TPU for the rival", lambda: self._is_whole)
        rival = self._start_rival()
        self._until("the rival's end", lambda: rival.process.poll() is not None)
        return True

    # The TPU.

    def _create(self):
        addresses = self._random.sample(self._addresses, self._size)  # often those of the last TPU
        with self._lock:
            for home in self._homes:
                home.rename(f"{home}-{next(self._numbers)}")
            self._down.clear()
            self._homes = [self.folder / each for each in addresses]
            for home in self._homes:
                home.mkdir()
                (home / "links").touch()
        self._cloud.create(self._node, addresses=addresses)
        self._await_listing()

    def _await_listing(self):
        def is_listed():
            reply = self._cluster.service.get(f"/tpus/{self.name}/hosts")
            return reply.status == 200 and all(home.name in reply.text for home in self._homes)

        self._until("a listing", is_listed)
        self._is_whole = True

    def _fall_ill(self, status):
        self._cause(restarts=self._restart, status=None if self._restart else _LOST)
        self._cloud.update(self._node, health="UNHEALTHY_MAINTENANCE")
        if status:
            self._order(status, self._homes)

    def _preempt(self, status):
        asked = self.truth.on_loss_calls
        self._fall_ill(status)
        if status:
            self._until("the program's exit", lambda: not self.truth.running())
            time.sleep(self._random.uniform(1, 3))
        for home in self._homes:
            with self._lock:
                self._down[home] += 1
            self._power_off(home)
        self.truth.note("erased")
        time.sleep(self._random.uniform(0, 2))
        self._cloud.preempt(self._node)
        if self._restart:
            self._until("--on-loss", lambda: self.truth.on_loss_calls > asked)
            self._create()
            time.sleep(self._random.uniform(0, 1))

    def _power_off(self, home):
        rig.switch_off(home)
        while pids := _processes_in(home):  # such as a login that was under way
            rig.kill(pids)
        self.truth.note("off", home.name)

    @contextlib.contextmanager
    def _refusing(self, home):
        with self._lock:
            homes = self._homes
            if is_current := home in homes:
                self._down[home] += 1
                (home / "down").touch()
        yield
        with self._lock:
            if is_current and homes is self._homes:
                self._down[home] -= 1
                if not self._down[home]:
                    rig.switch_on(home)

    def _drop(self, rank, seconds):
        """Return whether a link was dropped, and then made again or no longer needed."""

        def links():
            with self._lock:
                return (self._homes[rank] / "links").read_text().split()

        self._until("a link", lambda: any(map(rig.is_alive, links())) or self._has_left())
        before, home = links(), self._homes[rank]
        with self._refusing(home) if seconds else contextlib.nullcontext():
            dropped = {*map(int, before)} & {*_processes_in(home)}
            rig.kill(dropped)
            time.sleep(seconds)
        if not dropped:  # it closed by itself just then
            return not self._has_left() and self._drop(rank, seconds)
        self._until("a new link", lambda: links()[-1:] != before[-1:] or self._has_left())
        return True

    # Commands.

    def _start(self, verb, *flags):
        path = [
            str(Path(rig.__file__).with_name("bin")),
            str(Path(sys.executable).parent),
            os.environ["PATH"],
        ]
        variables = {
            "PATH": os.pathsep.join(path),
            "PYTHONPATH": _ROOT,
            **dict.fromkeys(("HOSTS", "HOME", "XDG_CACHE_HOME"), self.folder),
            "TPU_DISCOVERY_URL": self._cluster.service.url,
        }
        line = [sys.executable, "-m", f"{__package__}.command", self._bug, verb, self.name]
        line += ["--network", "internal", "--timeout", _PATIENCE, *flags]
        number = f"{next(self._numbers)}-{verb}"
        command = rig.Command(line, self.folder, number, env=os.environ | variables)
        self._commands[command] = number
        return command

    def _run(self, job, lines, *flags):
        program = ("python3", "-IS", Path(__file__).with_name("program.py"), self.truth.path, job, lines)
        return self._start("run", "--framework", "jax", "--grace", 2, *flags, "--", *program)

    def _start_rival(self, *flags):
        job = f"rival{next(self._numbers)}"
        rival = self._run(job, 10, *flags)
        self._rivals[job] = rival, (0,) if flags else (0, _HELD)
        return rival

    def _replace_watcher(self, number, status):
        last = self._dismissed = self._watcher
        last.process.send_signal(number)
        self._expect(last, status, self._status)
        self._follower = self._start("logs", "--follow")
        self._watcher = self._start("attach")

    def _has_left(self):
        return self._status is not None and self._watcher.process.poll() is not None

    def _order(self, status, homes):
        for home in homes:
            (home / MAIN).write_text(status)

    def _cause(self, *, restarts=0, status=None):
        self._status = status
        self.truth.note("cause", int(restarts), self._size)

    # Checks.

    def _await_steady(self, faults):
        def is_steady():
            running = self.truth.running()
            return len(running) == self._size and {each.pid for each in running} <= shown()

        def shown():
            return lines_in(self._watcher.output).keys()

        self._until("the faults' end", lambda: all(each.done() for each in faults))
        self._until("the job on every worker", is_steady)
        self.truth.note("steady")

    def _check_the_end(self):
        truth, watcher = self.truth, self._watcher
        self._expect(watcher, self._status)
        for each in truth.running():
            if rig.is_alive(each.pid):
                truth.broke("outlived_cancel", f"the watcher has left {each}")
        last_run = list({each.rank: each for each in truth.of(MAIN)}.values())
        is_first = self._commands[watcher].endswith("run")
        truth.check_output("the watcher", watcher.output, truth.of(MAIN) if is_first else last_run)
        if not is_first:
            self._expect(self._follower, *((0, _LOST) if self._status == _LOST else (0,)))
            truth.check_output("logs --follow", self._follower.output, truth.of(MAIN))
        for job, (rival, statuses) in self._rivals.items():
            self._expect(rival, *statuses)
            if len(truth.of(job)) != (0 if rival.process.returncode else self._size):
                truth.broke("wrong_status", f"{job} got {rival.process.returncode}, after {truth.of(job)}")
            truth.check_output(job, rival.output, truth.of(job))
        # `logs` and `attach` show the account's last job.
        if (last := list(truth.programs.values())[-1]).job == MAIN and not last.erased:
            logs, attach = self._start("logs"), self._start("attach")
            self._expect(logs, 0)
            # A watcher that is ended between two runs leaves the last one's status on the workers.
            between_runs = (_REBOOTED, _ABORTED) * self.steps[-1].startswith("!terminate")
            self._expect(attach, self._status, *between_runs)
            truth.check_output("logs", logs.output, truth.of(MAIN))
            kept, shown = lines_in(logs.output), lines_in(watcher.output)
            if is_first and any(len(shown[pid]) < len(kept[pid]) for pid in kept):
                truth.broke("line_lost", "`logs` shows lines that the watcher did not")

    def _check_cancelled(self):
        self.truth.note("cancelled")
        for each in self.truth.of(MAIN):
            if {each.pid, each.daemon} & {*_processes_in(self.folder / each.address)}:
                self.truth.broke("outlived_cancel", each)

    def _expect(self, command, *statuses):
        who = self._commands[command]
        self._until(f"the exit of {who}", lambda: command.process.poll() is not None)
        if command.process.returncode not in statuses:
            self.truth.broke(
                "wrong_status", f"{who} exited with {command.process.returncode}, not {statuses}"
            )

    def _inject(self, fault, seed):
        with self._noting_errors():
            choose = random.Random(seed)
            time.sleep(0 if fault == "rival" else choose.uniform(0, 1))
            self.truth.note("fault", fault)
            if getattr(self, fault)(choose):
                self.traces[fault] += 1
            elif self._status is None:  # or else the job ended first
                self.truth.broke("no_trace", fault)

    def _until(self, what, check):
        deadline = time.monotonic() + _PATIENCE
        while True:
            self.truth.update()
            if self.truth.violations:
                raise _Over
            if check():
                return
            if time.monotonic() > deadline:
                self.truth.broke("no_trace", f"waited {_PATIENCE} s for {what}")
            self._check_watcher()
            time.sleep(0.05)

    def _check_watcher(self):
        watcher = self._watcher
        status = watcher and watcher.process.poll()
        if status is not None and self._status is None and watcher is not self._dismissed:
            self.truth.broke("wrong_status", f"{self._commands[watcher]} exited with {status}, with no cause")

    @contextlib.contextmanager
    def _noting_errors(self):
        try:
            yield
        except _Over:
            pass
        except BaseException as error:  # this also ends the other threads' waits
            self.truth.broke("suite_error", repr(error))
            raise


def _processes_in(home):
    """Return the processes of a host, all of which work in its folder."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/cwd") == str(home):
                found.append(int(pid))
    return found


def _state(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]

"""The emulator, two replicas and the load, for the length of one run."""

import contextlib
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.running import eventually
from tpu_discovery_service.emulator.server import Emulator
from tpu_discovery_service.fleet.snapshot import Timing

from .fleet import Fleet
from .history import History, Span
from .memory import Memory
from .records import CLIENT
from .replica import ROOT, Replica

TIMING = Timing(refresh=0.3, deadline=1.0, max_stale=10.0)

_LONGEST_RUN = 900  # seconds, after which the load and the churn stop by themselves
_PAGE_SIZE = 5  # so that each listing has three pages


class Rig:
    def __init__(self, seed, folder, bug=None):
        self.chance = random.Random(f"{seed} faults")
        self.history = History()
        self.memory = Memory()
        self.streams = []
        """Each load process's replica and file of answers. The client's come last."""
        self._seed, self._folder, self._bug = seed, folder, bug

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            emulator = stack.enter_context(Emulator())
            self.cloud = emulator.cloud
            self.cloud.set_page_size(_PAGE_SIZE)
            self.fleet = Fleet(self.cloud, self.history, random.Random(f"{self._seed} fleet"))
            self.replicas = []
            for name, url in (("grpc", emulator.grpc_url), ("rest", emulator.url)):
                self.replicas.append(Replica(name, url, self._folder, TIMING, self._bug))
                stack.callback(self.replicas[-1].close)
                self.replicas[-1].launch()
            for replica in self.replicas:
                replica.await_worker()
            self.recover()
            stack.enter_context(self._background())
            stack.enter_context(self._load())
            yield

    def recover(self):
        """End every fault, and wait until both replicas are fresh."""
        self.cloud.heal()
        for replica in self.replicas:
            replica.relay.heal()
        for replica in self.replicas:
            eventually(replica.is_fresh)

    def either(self):
        return self.chance.choice(self.replicas)

    @contextlib.contextmanager
    def down(self, replica, *, wiped=False):
        """Tell the checker that the replica need not answer meanwhile, nor if `wiped` keep its listing."""
        since = time.monotonic()
        yield
        span = Span(replica.name, since, time.monotonic())
        self.history.down.append(span)
        if wiped:
            self.history.wiped.append(span)

    @contextlib.contextmanager
    def _background(self):
        stop = threading.Event()
        with ThreadPoolExecutor() as threads:
            churn = threads.submit(self.fleet.churn, stop, _LONGEST_RUN)
            sampling = threads.submit(self.memory.watch, self.replicas, stop, _LONGEST_RUN)
            try:
                yield
            finally:
                stop.set()
        churn.result()
        sampling.result()

    @contextlib.contextmanager
    def _load(self):
        urls = [replica.url for replica in self.replicas]
        callers = [(replica.name, [replica.url]) for replica in self.replicas]
        callers += [(CLIENT, urls), (CLIENT, urls[::-1])]
        processes = []
        with contextlib.ExitStack() as stack:  # leaving it closes each one's input, and waits
            for number, (name, asked) in enumerate(callers):
                path = self._folder / f"{name}-{number}.answers"
                self.streams.append((name, path))
                arguments = [path, str(_LONGEST_RUN), f"{self._seed}/{number}", *asked]
                command = [sys.executable, "-m", "tests.faults.load", *arguments]
                pipe = subprocess.PIPE
                processes.append(
                    stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT))
                )
            for process in processes:
                assert process.stdout.readline(), "a load process did not start"
            yield
        assert not any(process.returncode for process in processes), "a load process failed"

"""Changes the emulator's TPUs, and notes each change in the history."""

import threading
import time

from .history import ABSENT, GONE, NOT_READY, READY

PROJECT = "faults"
ZONES = ("europe-west4-a", "us-central2-b")
STEADY = ("steady-0", "steady-1")
TARGETS = ("target-0", "target-1")  # changed only by the faults that name them
CHURNING = tuple(f"churn-{number}" for number in range(8))
NAMES = (*STEADY, *TARGETS, *CHURNING)

_WORKERS = 4
_CHURN_GAP = 0.15  # seconds


class Fleet:
    """Has barely more addresses than workers, so that a freed address soon belongs to another TPU."""

    def __init__(self, cloud, history, chance):
        self._cloud = cloud
        self._history = history
        self._chance = chance
        self._lock = threading.Lock()
        self._pool = [f"192.0.2.{host}" for host in range(2, 2 + _WORKERS * (len(NAMES) + 1))]
        self.addresses = {}
        for name in NAMES:
            self.create(name)

    def create(self, name, addresses=None, *, ready=True):
        """In place of any TPU of that name."""
        with self._lock:
            self.addresses.pop(name, None)
            taken = {address for held in self.addresses.values() for address in held}
            addresses = addresses or self._chance.sample([a for a in self._pool if a not in taken], _WORKERS)
            self._create(name, addresses, ready)

    def swap(self, one, other):
        """Delete both, and create each with the addresses that the other had."""
        with self._lock:
            first, second = self.addresses[one], self.addresses[other]
            self._change(other, ABSENT, (), self._cloud.delete)
            self._create(one, second, True)
            self._create(other, first, True)

    def preempt(self, name):
        with self._lock:
            self._change(name, GONE, (), self._cloud.preempt)

    def delete(self, name):
        with self._lock:
            del self.addresses[name]
            self._change(name, ABSENT, (), self._cloud.delete)

    def churn(self, stop, seconds):
        """Keep the truth moving, so that an old answer is also a wrong one."""
        for _ in range(int(seconds / _CHURN_GAP)):
            if stop.wait(_CHURN_GAP):
                return
            name, roll = self._chance.choice(CHURNING), self._chance.random()
            if self._history.versions[name][-1].status != READY or roll < 0.6:
                self.create(name)
            elif roll < 0.7:
                self.create(name, ready=False)
            elif roll < 0.9:
                self.preempt(name)
            else:
                self.delete(name)

    def _create(self, name, addresses, ready):
        def create(path):
            state = "READY" if ready else "CREATING"
            self._cloud.create(path, accelerator_type="v4-32", addresses=addresses, state=state)

        self.addresses[name] = addresses
        endpoints = [f"{address}:8470" for address in addresses] if ready else ()
        self._change(name, READY if ready else NOT_READY, endpoints, create)

    def _change(self, name, status, endpoints, act):
        began = time.monotonic()
        act(f"projects/{PROJECT}/locations/{ZONES[int(name[-1]) % 2]}/nodes/{name}")
        self._history.change(name, status, endpoints, began, time.monotonic())

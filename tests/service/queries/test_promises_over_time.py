"""Any sequence of events in the cloud, held against a model of what the service may answer."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.service.rig import OTHER_ZONE, TIMING, ZONE, Rig, cloud_source, node_name
from tpu_discovery_service.emulator.server import Emulator

ZONES = {"a": ZONE, "b": ZONE, "c": OTHER_ZONE}
names = st.sampled_from(sorted(ZONES))
# So few addresses that they are soon reused.
addresses = st.lists(st.sampled_from(["192.0.2.2", "192.0.2.3", "192.0.2.4"]), min_size=1, unique=True)


@dataclass(frozen=True)
class Truth:
    life: int
    addresses: tuple
    preempted: bool = False


@dataclass(frozen=True)
class Seen:
    """What the service last learnt of a zone."""

    tpus: dict
    at: float
    failed: bool = False


class CloudAndService(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        emulator = self.stack.enter_context(Emulator())
        self.cloud = emulator.cloud
        self.rig = self.stack.enter_context(Rig(cloud_source(emulator.grpc_url)))
        self.truth, self.seen, self.lives, self.generations = {}, {}, 0, {}

    def teardown(self):
        self.stack.close()

    @rule(name=names, addresses=addresses)
    def create_or_recreate(self, name, addresses):
        self.delete(name)
        self.lives += 1
        self.cloud.create(node_name(name, ZONES[name]), addresses=addresses)
        self.truth[name] = Truth(self.lives, tuple(addresses))

    @rule(name=names)
    def preempt(self, name):
        if name in self.truth:
            self.cloud.preempt(node_name(name, ZONES[name]))
            self.truth[name] = replace(self.truth[name], preempted=True)

    @rule(name=names)
    def delete(self, name):
        if self.truth.pop(name, None):
            self.cloud.delete(node_name(name, ZONES[name]))

    @rule(seconds=st.sampled_from([1, 34, 150, 299]))
    def pass_time(self, seconds):
        self.rig.now += seconds

    @rule()
    def refresh(self):
        self.refresh_without(())

    @rule(lost=st.sampled_from([(ZONE,), (OTHER_ZONE,), (ZONE, OTHER_ZONE)]))
    def refresh_without(self, lost):
        self.cloud.set_unreachable(lost)
        self._refresh(lost)

    @rule()
    def refresh_in_an_outage(self):
        self.cloud.fail(503)
        self._refresh((ZONE, OTHER_ZONE))

    def _refresh(self, lost):
        self.rig.refresh()
        self.cloud.heal()
        for zone in (ZONE, OTHER_ZONE):
            if zone not in lost:
                self.seen[zone] = Seen(dict(self.truth), self.rig.now)
            elif zone in self.seen:
                self.seen[zone] = replace(self.seen[zone], failed=True)

    @invariant()
    def answers_are_those_of_the_last_good_listing(self):
        for name, zone in ZONES.items():
            self._check(self.rig.get(f"/tpus/{name}/endpoints?zone={zone}"), name, self.seen.get(zone))

    def _check(self, reply, name, seen):
        if seen is None or (age := self.rig.now - seen.at) >= TIMING.max_stale:
            assert reply.code == "unavailable"
            return
        stale = seen.failed or age >= 35
        assert (int(reply.headers["Age"]), reply.stale) == (age, stale)
        tpu = seen.tpus.get(name)
        if tpu is None:
            assert reply.code == ("unavailable" if stale else "not_found")
        elif tpu.preempted:
            assert reply.code == "gone"
        else:
            assert reply.json["endpoints"] == [f"{address}:8470" for address in tpu.addresses]
            assert self.generations.setdefault(reply.json["generation"], tpu.life) == tpu.life


@pytest.mark.parametrize("examples", [10, pytest.param(40, marks=pytest.mark.slow)])
def test_no_dead_addresses_and_survived_outages(examples):
    limits = settings(CloudAndService.TestCase.settings, max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(CloudAndService, settings=limits)

"""Each rule of the checker passes what is right and catches what is just past it."""

import pytest

from tests.faults.checker import Checker
from tests.faults.history import ABSENT, GONE, NOT_READY, READY, History, Span
from tests.faults.memory import Memory
from tests.faults.records import CLIENT, NO_REPLY, Answer, Recorder, read
from tpu_discovery_service.fleet.snapshot import Timing

OLD, NEW = ("192.0.2.3:8470", "192.0.2.2:8470"), ("192.0.2.5:8470", "192.0.2.4:8470")
STATES = {0: (READY, OLD), 100: (READY, NEW), 200: (GONE, ()), 300: (ABSENT, ()), 400: (NOT_READY, ())}


def at(moment, status=READY, endpoints=(), age=0, stale=False):
    return Answer(moment, moment + 0.01, "tpu", status, age, stale, endpoints)


def broken(*, down=(), wiped=(), **streams):
    history = History(down=[Span(*span) for span in down], wiped=[Span(*span) for span in wiped])
    for moment, (status, endpoints) in STATES.items():
        history.change("tpu", status, endpoints, moment, moment + 0.001)
    checker = Checker(history, Timing(refresh=0.3, deadline=1, max_stale=10))
    for replica, answers in streams.items():
        checker.check(replica, answers)
    return list(checker.violations.elements())


@pytest.mark.parametrize(
    ("rule", "right", "wrong"),
    [
        ("never_true", at(50, READY, OLD), at(50, READY, OLD[:1])),
        ("never_true", at(100, READY, NEW), at(99, READY, NEW)),
        ("reordered", at(50, READY, OLD), at(50, READY, OLD[::-1])),
        ("older_than_age", at(102.9, READY, OLD, age=2), at(103.1, READY, OLD, age=2)),
        ("past_max_stale", at(109.9, READY, OLD, 10, True), at(110.1, READY, OLD, 10, True)),
        ("past_max_stale", at(50, READY, OLD, 10, True), at(50, READY, OLD, 11, True)),
        ("not_marked_stale", at(50, READY, OLD, 6, True), at(50, READY, OLD, 6)),
        ("no_age", at(50, READY, OLD), at(50, READY, OLD, age=None)),
        ("false_404", at(300, ABSENT), at(299, ABSENT)),
        ("false_404", at(400.9, ABSENT), at(401.1, ABSENT)),
        ("false_409", at(400, NOT_READY), at(50, NOT_READY)),
        ("false_410", at(300.9, GONE), at(301.1, GONE)),
        ("unexpected_status", at(250, GONE), at(250, 400)),
    ],
)
def test_one_answer(rule, right, wrong):
    assert broken(a=[right]) == []
    assert broken(a=[wrong]) == [rule]


def test_a_replica_never_steps_back_but_another_may_lag():
    new, old = at(100.1, READY, NEW), at(100.2, READY, OLD)
    assert broken(a=[new, old]) == ["stepped_back"]
    assert broken(a=[new], b=[old]) == []
    assert broken(**{CLIENT: [new, old]}) == []


def test_a_replica_replies_unless_it_was_taken_down():
    assert broken(a=[at(50, NO_REPLY)], down=[("a", 49, 51)]) == []
    assert broken(a=[at(50, NO_REPLY)], down=[("b", 49, 51), ("a", 40, 49)]) == ["no_reply"]


def test_a_listing_is_served_until_it_expires_even_across_a_restart():
    good = at(50, READY, OLD, age=2)
    assert broken(a=[good, at(57.1, 503)]) == []
    assert broken(a=[good, at(56.9, 503)], down=[("a", 52, 54)]) == ["listing_dropped"]
    assert broken(a=[good, at(56.9, 503)], wiped=[("a", 52, 54)]) == []


def test_a_name_that_was_deleted_may_be_unknown():
    assert broken(a=[at(298, GONE), at(299, 503)]) == ["listing_dropped"]
    assert broken(a=[at(298, GONE), at(301, 503)]) == []


def test_a_call_may_fail_only_if_no_replica_can_answer():
    streams = {"a": [at(50, READY, OLD)], "b": [at(50, READY, OLD)], CLIENT: [at(55, 503)]}
    assert broken(**streams, down=[("a", 54, 56)]) == ["failed_call"]
    assert broken(**streams, down=[("a", 54, 56), ("b", 54, 56)]) == []
    assert broken(**streams | {"b": [at(45, READY, OLD)]}, down=[("a", 54, 56)]) == []


def test_memory_may_warm_up_but_not_keep_growing():
    memory = Memory()
    memory.samples["warm", 1] = [(second, 80 + min(second, 10)) for second in range(100)]
    memory.samples["leaking", 2] = [(second, 80 + second / 10) for second in range(100)]
    memory.samples["brief", 3] = [(second, 80 + second) for second in range(10)]
    assert {life.replica: life.flat for life in memory.lives()} == {"warm": True, "leaking": False}


def test_every_recorded_answer_is_read_back(tmp_path):
    answers = [at(moment, READY, OLD) for moment in range(4321)]
    with Recorder(tmp_path / "answers") as recorder:
        for answer in answers:
            recorder.add(answer)
    assert list(read(tmp_path / "answers")) == answers

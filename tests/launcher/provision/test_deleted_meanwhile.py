"""What a person deletes while `create` is at work is not made again."""

import pytest

from tests.launcher.provision.rig import BOTH, CREATE, QUEUE, A, B, in_turn, path, queued
from tpu_discovery_launcher.provision.lost import note_lost

pytestmark = pytest.mark.parametrize("rig", ["rest"], indirect=True)
DELETE = ("delete", "trainer", "--project", "lab", "--yes")
REPLACE = (*QUEUE, "--zone", A, "--replace")


def assert_nothing_is_made(rig, outcome, creates):
    assert (outcome.status, rig.requests(), rig.zones()) == (1, {}, []), outcome.errors
    assert rig.count("CreateQueuedResource") + rig.count("CreateNode") == creates


@pytest.mark.parametrize("zones", [(), ("--zone", A), ("--zone", B)])
def test_a_waiting_request_in_any_zone_ends_them_all(rig, zones):
    rig.cloud.stock_out(A)
    rig.cloud.stock_out(B)
    outcome = rig.run(*QUEUE, *BOTH, on_pause=rig.after(5, lambda: rig.run(*DELETE, *zones)))
    assert_nothing_is_made(rig, outcome, 2)
    assert "deleted or stopped" in outcome.last


def test_what_another_zone_delivers_afterwards_is_deleted(rig):
    rig.cloud.set_provisioning_time(60)
    rig.cloud.stock_out(B)
    outcome = rig.run(
        *QUEUE, *BOTH, on_pause=rig.after(5, lambda: rig.cloud.advance(queued(B), "DELETING")), timeout=90
    )
    assert (outcome.status, rig.zones()) == (1, [])


def test_a_failed_request_during_the_back_off(rig):
    rig.cloud.stock_out(A, kind="internal")
    deleted = []
    delete = rig.after(5, lambda: (deleted.append(rig.run(*DELETE).status), rig.cloud.heal()))
    assert_nothing_is_made(rig, rig.run(*QUEUE, "--zone", A, on_pause=delete), 1)
    assert deleted == [0]


@pytest.mark.parametrize("first_seen", ["DELETING", "not found"])
def test_a_node_that_is_still_creating(rig, first_seen):
    rig.cloud.set_operation_time(30)
    steps = [lambda: rig.cloud.update(path(A), state="DELETING")] * (first_seen == "DELETING")
    delete = in_turn(lambda: None, *steps, lambda: rig.cloud.delete(path(A)))
    assert_nothing_is_made(rig, rig.run(*CREATE, *BOTH, on_pause=delete), 1)


def test_delete_follows_the_same_create_into_another_zone(rig):
    def deliver():
        rig.cloud.put_queued(request)
        rig.cloud.advance(queued(B), "ACTIVE")
        rig.cloud.advance(queued(A), "ACTIVE")

    rig.cloud.set_provisioning_time(600)
    rig.run(*QUEUE, *BOTH, timeout=1)
    request = rig.cloud.get(queued(B))
    rig.cloud.delete(queued(B))
    outcome = rig.run(*DELETE, on_pause=in_turn(deliver))
    assert (outcome.status, rig.requests(), rig.zones()) == (0, {}, [])


@pytest.mark.parametrize(("initiator", "code"), [("USER", 1), ("SERVICE", 0), (None, 1)])
def test_a_node_that_goes_before_its_request_says_who_took_it(rig, initiator, code):
    def lose_the_node():
        rig.cloud.advance(queued(A), "ACTIVE")
        rig.cloud.update(path(A), state="DELETING")
        rig.cloud.heal()

    def say_who():
        if initiator:
            rig.cloud.advance(queued(A), "SUSPENDED", initiator=initiator)

    rig.cloud.stock_out(A)
    steps = in_turn(lose_the_node, lambda: rig.cloud.delete(path(A)), *[lambda: None] * 8, say_who)
    status = rig.run(*QUEUE, "--zone", A, on_pause=steps, timeout=300).status
    assert (status, rig.count("CreateQueuedResource"), len(rig.requests())) == (code, 2 - code, 1 - code)


def test_a_node_that_is_stopped_is_left_and_named(rig):
    rig.cloud.deliver_unhealthy(A)
    outcome = rig.run(
        *CREATE, *BOTH, on_pause=rig.after(5, lambda: rig.cloud.update(path(A), state="STOPPED"))
    )
    assert (outcome.status, rig.zones(), rig.command(A) in outcome.last) == (1, [A], True)


def test_a_namesake_that_replace_is_waiting_to_delete(rig):
    rig.cloud.queue(queued(A), state="SUSPENDING")
    assert_nothing_is_made(rig, rig.run(*REPLACE, on_pause=in_turn(lambda: rig.cloud.delete(queued(A)))), 0)


@pytest.mark.parametrize(("replaces", "code", "left"), [(True, 0, []), (False, 5, [A])])
def test_delete_follows_a_replace_that_got_there_first_but_no_other_create(rig, replaces, code, left):
    def get_there_first():
        if replaces:
            rig.cloud.advance(queued(A), "SUSPENDED")
        else:
            rig.cloud.delete(queued(A))
        assert rig.run(*REPLACE).status == 0

    rig.cloud.set_quirks(["hidden-metadata"])
    rig.cloud.queue(queued(A), state="SUSPENDING")
    outcome = rig.run(*DELETE, on_pause=in_turn(get_there_first))
    assert (outcome.status, rig.zones(), "is deleted" in outcome.last) == (code, left, not left)


@pytest.mark.parametrize("state", ["DELETING", None])
def test_a_lost_tpu_after_run_has_started_its_on_loss_command(rig, monkeypatch, state):
    if state:
        rig.cloud.queue(queued(A), state=state)
    with note_lost(("lab", A, "trainer")) as note:
        monkeypatch.setenv(*note.variables.popitem())
        assert (rig.run(*REPLACE).status, rig.count("CreateQueuedResource")) == (1, 0)


@pytest.mark.parametrize("first", [DELETE, (*CREATE, "--zone", A, "--replace")])
def test_an_on_loss_script_may_delete_the_lost_tpu_itself(rig, monkeypatch, first):
    rig.cloud.create(path(A), state="PREEMPTED")
    rig.cloud.stock_out(A)
    with note_lost(("lab", A, "trainer")) as note:
        monkeypatch.setenv(*note.variables.popitem())
        rig.run(*first)
        rig.cloud.heal()
        assert (rig.zones(), rig.run(*REPLACE).status, rig.zones()) == ([], 0, [A])

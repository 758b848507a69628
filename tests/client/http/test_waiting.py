"""`wait` and `watch` against scripted replicas."""

import math
from itertools import islice

import pytest

from tests.client.stand_ins import STALE, Script, answer, described, hang, hang_up, problem, reply
from tpu_discovery import Client, Denied, Gone, InvalidRequest, NotReady, Unavailable

UNCHANGED = b"HTTP/1.1 304 Not Modified\r\n\r\n"
FULL = problem(429, "too_many_requests", headers={"Retry-After": "1"})
OWN = {"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://192.0.2.7:8470"}


def ready(generation="g1", age=0):
    return answer({"ETag": f'"{generation}"', "Age": age}, generation=generation)


def refusal(status, code, age=0, detail="Why.", **members):
    return problem(status, code, detail, {"ETag": f'"{code}{len(detail)}"', "Age": age}, **members)


CREATING = refusal(409, "not_ready", state="CREATING")


def told(changes, count):
    return [(change.status, change.lost) for change in islice(changes, count)]


def test_a_long_wait_is_a_chain_of_polls(serve):
    script = Script(CREATING, UNCHANGED, ready())
    assert Client(serve(script).url).resolve("demo", zone="z", wait=math.inf).generation == "g1"
    assert len(script.seen) == 3
    for _, head in script.seen[1:]:
        assert head.startswith("GET /tpus/demo/endpoints?zone=z&wait=25.000 ")
        assert '\r\nIf-None-Match: "not_ready4"\r\n' in head


@pytest.mark.parametrize(
    ("step", "error"), [(refusal(410, "gone"), Gone), (refusal(403, "forbidden"), Denied)]
)
def test_what_waiting_cannot_mend_ends_it(serve, step, error):
    with pytest.raises(error):
        Client(serve(Script(CREATING, step)).url).resolve("demo", wait=math.inf)


def test_a_wait_rides_out_failures(serve):
    script = Script(problem(503, "unavailable"), CREATING, hang_up, hang_up, ready())
    assert Client(serve(script).url).resolve("demo", wait=60).generation == "g1"


@pytest.mark.parametrize("step", [CREATING, problem(409, "not_ready"), hang_up, FULL], ids=range(4))
def test_a_service_that_never_holds_is_not_hammered(serve, step):
    script = Script(step)
    with pytest.raises((NotReady, Unavailable)):
        Client(serve(script).url).resolve("demo", wait=0.5)
    assert 2 <= len(script.seen) <= 9


def test_retry_after_is_honoured(serve):
    script = Script(CREATING, FULL, ready())
    Client(serve(script).url).resolve("demo", wait=60)
    assert script.times[2] - script.times[1] >= 1


def test_a_full_service_leaves_its_last_word_standing(serve):
    with pytest.raises(NotReady):
        Client(serve(Script(CREATING, FULL)).url).resolve("demo", wait=0.3)


def test_a_replica_that_falls_silent_leaves_time_for_another(serve):
    second = serve(ready())
    client = Client([serve(Script(CREATING, hang)).url, second.url], timeout=1)
    assert client.resolve("demo", wait=1.2).generation == "g1"
    assert second.targets == ["/tpus/demo/endpoints"]


def test_a_wait_outlasts_a_busy_service_rather_than_fall_back(serve, setenv):
    setenv(OWN)
    assert Client(serve(Script(FULL, ready())).url).resolve("demo", wait=60).origin == "service"


def test_a_nameless_wait_holds_whoami(serve):
    identity = reply(200, {"name": "demo", "rank": 0})
    script = Script(refusal(404, "not_found"), identity, ready())
    assert Client(serve(script).url).resolve(wait=60).name == "demo"
    assert ["&wait=" in head for _, head in script.seen[1:3]] == [True, False]


def test_the_wait_command_ends_at_its_timeout_unless_it_is_given_a_wait(serve, cli):
    assert cli("wait", "demo", "--timeout", "0.2", "--url", serve(CREATING).url)[0] == 4
    slow = serve(Script(CREATING, FULL, ready()))  # which takes a second
    assert cli("wait", "demo", "--timeout", "0.5", "--wait", "60", "--url", slow.url)[0] == 0
    assert cli("wait", "demo", "--timeout", "0")[0] == 2


def test_a_wait_prefers_any_replica_to_a_stale_one_and_that_to_none(serve, dead_url):
    stale = serve(answer(STALE, generation="old")).url
    assert Client([stale, serve(ready()).url]).resolve("demo", wait=60).generation == "g1"
    assert Client([stale, dead_url]).resolve("demo", wait=60).generation == "old"


def test_a_dead_service_falls_back_without_waiting(dead_url, setenv):
    setenv(OWN)
    assert Client(dead_url).resolve("demo", wait=math.inf).origin == "environment"


def test_the_environment_never_overrules_not_ready(serve, setenv):
    setenv(OWN)
    with pytest.raises(Unavailable):
        Client(serve(Script(CREATING, hang_up)).url).resolve("demo", wait=0.3)


def test_a_foreign_tpu_name_falls_to_the_hosts_without_waiting(serve, setenv):
    setenv({"TPU_NAME": "ray-group", "TPU_WORKER_HOSTNAMES": "192.0.2.7"})
    assert Client(serve(refusal(404, "not_found")).url).endpoints(wait=math.inf) == ["192.0.2.7:8470"]


@pytest.mark.parametrize("wait", [-1, math.nan, True, "5"])
def test_a_bad_wait_is_refused(wait):
    with pytest.raises(InvalidRequest, match="wait is"):
        Client().resolve("demo", wait=wait)


@pytest.mark.parametrize(("name", "since"), [("local", None), ("a b", None), ("demo", ""), ("demo", 5)])
def test_a_bad_watch_is_refused_before_it_is_iterated(name, since):
    with pytest.raises(InvalidRequest):
        Client().watch(name, since=since)


def test_a_watch_tells_each_change_once(serve):
    script = Script(
        refusal(404, "not_found", 50),
        refusal(404, "not_found", 45, "Other words."),
        ready("g1", 40),
        described(generation="g1", uid="u1"),
        UNCHANGED,
        ready("g2", 30),
        *[described(generation="g2", uid="u2")] * 2,
        refusal(404, "not_found", 20),
        ready("g3", 10),
    )
    assert told(Client(serve(script).url).watch("demo"), 6) == [
        *[("not_found", False), ("ready", False), ("replaced", True)],
        *[("ready", False), ("not_found", True), ("ready", False)],
    ]


def test_an_outage_is_told_once_and_is_no_loss(serve, setenv):
    setenv(OWN)
    script = Script(ready(), described(generation="g1"), *[problem(503, "upstream_denied")] * 3, ready())
    changes = Client(serve(script).url).watch("demo")
    assert told(changes, 3) == [("ready", False), ("unavailable", False), ("ready", False)]


def test_a_poll_that_is_turned_away_is_no_outage(serve):
    full = problem(429, "too_many_requests", headers={"Retry-After": 0})
    script = Script(ready(age=9), described(generation="g1"), full, refusal(410, "gone", generation="g1"))
    assert told(Client(serve(script).url).watch("demo"), 2) == [("ready", False), ("gone", True)]


@pytest.mark.parametrize("age", [30, 10], ids=["older", "perhaps older"])
def test_a_watch_does_not_step_back_behind_a_balancer(serve, age):
    script = Script(ready("g2", 10), described(), refusal(410, "gone", age), refusal(409, "unhealthy"))
    assert told(Client(serve(script).url).watch("demo"), 2) == [("ready", False), ("unhealthy", False)]


def test_a_preemption_is_told_on_the_reply_that_brings_it(serve):
    script = Script(ready(age=4), described(generation="g1"), refusal(410, "gone", generation="g1"))
    assert told(Client(serve(script).url).watch("demo"), 2)[1] == ("gone", True)
    assert len(script.seen) == 3


@pytest.mark.parametrize(
    ("steps", "first"),
    [
        ([ready("g1", 30)], ("ready", False)),
        ([ready("g2")], ("replaced", True)),
        ([refusal(404, "not_found")], ("not_found", True)),
        ([ready("g0", 30), ready("g1")], ("ready", False)),
    ],
    ids=["same", "replaced", "deleted", "lagging"],
)
def test_a_watch_starts_from_what_the_caller_knows(serve, steps, first):
    client = Client(serve(Script(ready("g1", 5), *steps)).url)
    assert told(client.watch("demo", since=client.resolve("demo")), 1) == [first]

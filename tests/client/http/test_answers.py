"""What the client makes of the service's answers."""

import json
import pickle

import pytest

import tpu_discovery
from tests.client.stand_ins import ENDPOINTS, FRESH, STALE, answer, described, listed, problem, reply, tpu
from tpu_discovery import Client, DiscoveryError, Unavailable


def test_a_resolution_has_the_answer_in_its_order(serve):
    found = Client(serve(answer(added_later=1)).url).resolve("demo")
    assert (found.name, found.master, found.endpoints) == ("demo", "grpc://192.0.2.9:8470", ENDPOINTS)
    assert (found.origin, found.generation, found.age, found.stale) == ("service", "g1", 2, False)
    assert found.slices == [{"name": "demo", "worker_count": 2}]
    assert found.cluster_spec() == {"worker": ENDPOINTS}


def test_the_short_cuts_agree_with_resolve(serve):
    client = Client(serve(answer()).url)
    assert (client.master("demo"), client.endpoints("demo")) == ("grpc://192.0.2.9:8470", ENDPOINTS)
    spec = client.cluster_spec("demo", job_name="tpu", coordinator_name="chief", coordinator_address="c:1")
    assert spec == {"tpu": ENDPOINTS, "chief": ["c:1"]}


def test_a_resolution_is_a_value(serve):
    found, later, other = (
        Client(serve(each).url).resolve("demo") for each in (answer(), answer(STALE), answer(generation="g2"))
    )
    found.endpoints.clear()
    with pytest.raises(AttributeError):
        found.master = ""
    assert found == later == pickle.loads(pickle.dumps(found)) != other
    assert len({found, later, other}) == 2
    assert repr(ENDPOINTS) in repr(found)


@pytest.mark.parametrize(
    ("header", "stale"),
    [
        ("tpu-discovery; hit; ttl=0", False),
        ("tpu-discovery; hit; ttl=-1", True),
        ('"tpu-discovery";ttl=-1;hit, edge; ttl=60', True),
        ("tpu-discovery; hit; ttl=3, edge; ttl=-9", False),
        ("tpu-discovery; ttl=-1\r\nCache-Status: edge; ttl=60", True),
        ('edge; detail="a, tpu-discovery; ttl=-1", tpu-discovery; ttl=3', False),
        ("tpu-discovery-edge; ttl=-1", False),
    ],
)
def test_only_the_services_own_ttl_says_stale(serve, header, stale):
    assert Client(serve(answer({"Cache-Status": header})).url).resolve("demo").stale is stale


def test_describe_and_list_are_plain_data_with_an_age(serve):
    unchecked = [{"scope": "p/z", "code": "unavailable", "detail": "Down."}]
    tpus = Client(serve(listed(tpu(), unchecked=unchecked, headers=STALE)).url).list()
    assert (json.loads(json.dumps(tpus)), tpus.unchecked, tpus.age, tpus.stale) == (
        [tpu()],
        unchecked,
        42,
        True,
    )
    one = pickle.loads(pickle.dumps(Client(serve(described()).url).describe("demo")))
    assert (one["workers"][1]["address"], one.age, one.stale) == ("192.0.2.2", 2, False)


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "invalid_request", "InvalidRequest"),
        (414, "invalid_request", "InvalidRequest"),
        (401, "unauthenticated", "Denied"),
        (403, "forbidden", "Denied"),
        (404, "not_found", "NotFound"),
        (409, "ambiguous", "Ambiguous"),
        (409, "not_ready", "NotReady"),
        (409, "unhealthy", "NotReady"),
        (409, "replaced", "Gone"),
        (410, "gone", "Gone"),
        (409, "added_later", "DiscoveryError"),
    ],
)
def test_a_refusal_is_overruled_by_no_replica_and_no_variable(serve, setenv, status, code, kind):
    setenv({"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://192.0.2.5"})
    first, second = serve(problem(status, code, headers=FRESH, state="S")), serve(answer())
    with pytest.raises(DiscoveryError) as caught:
        Client([first.url, second.url], timeout=60).resolve("demo")
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is getattr(tpu_discovery, kind)
    assert (str(error), error.code, error.problem["state"]) == ("The cause. The fix.", code, "S")
    assert not second.requests


@pytest.mark.parametrize(
    "foreign",
    [
        *(reply(200, body) for body in (b"", b"\xff", b"[" * 100_000, {}, [], None, {"status": "ok"})),
        *(answer(endpoints=each) for each in ([], "a:1", [1], ["a"], ["a:1", "$(b):1"], ["a:1\n"])),
        answer(generation=None),
        answer(slices=[{}]),
        reply(204, b""),
        reply(404, [], "application/problem+json"),
        reply(404, {"title": "Not Found"}, "application/problem+json"),
        problem(400, "gone"),
    ],
    ids=range(19),
)
def test_what_is_not_this_api_is_an_outage_and_never_an_empty_answer(serve, foreign):
    client = Client(serve(foreign).url)
    for call in (lambda: client.resolve("demo"), lambda: client.describe("demo"), client.list):
        with pytest.raises(Unavailable, match="not this API"):
            call()


def test_an_errors_message_is_one_harmless_line(serve):
    with pytest.raises(DiscoveryError) as caught:
        Client(serve(problem(410, "gone", "a\nb\x1b[2J\u202e")).url).resolve("demo")
    assert str(caught.value) == r"a b\x1b[2J\u202e"


def test_an_error_has_the_answers_cause_and_parameter_through_a_pickle(serve):
    refusal = problem(400, "invalid_request", cause="not_listed", parameter="source")
    with pytest.raises(DiscoveryError) as caught:
        Client(serve(refusal).url).resolve("demo", source="x")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.cause, copy.parameter) == ("invalid_request", "not_listed", "source")


def test_an_outage_keeps_the_services_cause_and_leads_with_its_words(serve, dead_url):
    with pytest.raises(Unavailable, match=r"^Loading\. The service at") as caught:
        Client(serve(problem(503, "unavailable", "Loading.", cause="still_loading")).url).resolve("demo")
    assert caught.value.cause == "still_loading"
    with pytest.raises(Unavailable) as caught:
        Client(dead_url).resolve("demo")
    assert caught.value.cause == "unreachable"

"""What the environment answers, and refuses to answer, when the service cannot."""

import json

import pytest

from tests.client.stand_ins import ENDPOINTS, answer, hang, problem, reply
from tpu_discovery import Client, NotFound, Unavailable

KUBE = "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS"
HOSTS = "TPU_WORKER_HOSTNAMES"
PROCESSES = "TPU_PROCESS_ADDRESSES"
FULL = "projects/p/locations/z/nodes/demo"

ONE = {KUBE: "grpc://192.0.2.5:8470"}
SLICE = {HOSTS: "192.0.2.3,192.0.2.2"}
DEMO = {"TPU_NAME": "demo"}
FIVE = ["192.0.2.5:8470"]
PAIR = ["192.0.2.3:8470", "192.0.2.2:8470"]
POD = ["192.0.2.18:8470", "192.0.2.20:8470", "192.0.2.21:8470", "192.0.2.19:8470"]


def config(name="demo", **members):
    return {"TPU_CONFIG": json.dumps({"tpu_node_name": name, "project": "p", "zone": "z", **members})}


ANSWERS = {
    "one endpoint": (None, ONE, FIVE),
    "order is kept": ("demo", {KUBE: ",".join(f"grpc://{each}" for each in POD)}, POD),
    "spaces and a last comma": ("demo", {KUBE: "grpc://192.0.2.3:8470, 192.0.2.2,"}, PAIR),
    "newlines": ("demo", {KUBE: " grpc://192.0.2.3 ,\n grpc://192.0.2.2\r\n"}, PAIR),
    "own ports": ("demo", {KUBE: "grpc://w0:1,grpc://[2001:db8::1]:2"}, ["w0:1", "[2001:db8::1]:2"]),
    "no scheme": (None, {KUBE: "192.0.2.3,192.0.2.2:8470"}, PAIR),
    "address in TPU_NAME": ("demo", {"TPU_NAME": "grpc://192.0.2.5"}, FIVE),
    "empty is unset": (None, {KUBE: " ", "TPU_NAME": "grpc://192.0.2.5", "TPU_CONFIG": ""}, FIVE),
    "empty name is no name": ("", ONE, FIVE),
    "endpoints outrank TPU_NAME": (None, {**ONE, "TPU_NAME": "grpc://192.0.2.6"}, FIVE),
    "endpoints outrank hosts": ("demo", {**ONE, **SLICE, **DEMO}, FIVE),
    "local names no other TPU": ("demo", {**ONE, "TPU_NAME": "local"}, FIVE),
    "a list of one": (["demo"], ONE, FIVE),
    "hosts of this TPU": ("demo", {**SLICE, **DEMO}, PAIR),
    "hosts by TPU_CONFIG": ("demo", {**SLICE, **config()}, PAIR),
    "hosts by full TPU_NAME": ("demo", {**SLICE, "TPU_NAME": FULL}, PAIR),
    "hosts for a full name": (FULL, {**SLICE, **config()}, PAIR),
    "hosts for TPU_NAME": (None, {**SLICE, **DEMO}, PAIR),
    "hosts for no name": (None, SLICE, PAIR),
    "IPv6": (None, {HOSTS: "2001:db8::1,[2001:db8::2]"}, ["[2001:db8::1]:8470", "[2001:db8::2]:8470"]),
    "triples": (None, {HOSTS: "w0:8471:192.0.2.3,w1:8471:192.0.2.2"}, PAIR),
    "IPv6 triples": (None, {HOSTS: "w0:8471:2001:db8::1"}, ["[2001:db8::1]:8470"]),
    "ports of libtpu are dropped": (None, {PROCESSES: "192.0.2.3:8471,192.0.2.2:8471"}, PAIR),
    "processes outrank host names": (None, {PROCESSES: "192.0.2.5:8471", **SLICE}, FIVE),
    "a process for each chip": (None, {PROCESSES: "w0:8476,w0:8477", **SLICE}, PAIR),
    "a rejected variable gives way": ("demo", {KUBE: "grpc://", **SLICE, **DEMO}, PAIR),
    "localhost for no name": (None, {HOSTS: "localhost", PROCESSES: "local"}, ["localhost:8470"]),
    "a local cluster": ("demo", {HOSTS: "127.0.0.1,127.0.0.2", **DEMO}, ["127.0.0.1:8470", "127.0.0.2:8470"]),
    "one slice": (None, {**SLICE, "MEGASCALE_NUM_SLICES": "1"}, PAIR),
}

REFUSALS = {
    "nothing set": ("demo", {}, KUBE),
    "nothing set and no name": (None, {}, "No name was given"),
    "a name is not an address": (None, DEMO, "TPU_NAME is not an address"),
    "a name among the endpoints": ("demo", {KUBE: "demo"}, KUBE),
    "another TPU": ("demo", {**ONE, "TPU_NAME": "other"}, "'other', according to TPU_NAME"),
    "another in TPU_CONFIG": ("demo", {**ONE, **config("other")}, "according to TPU_CONFIG"),
    "names disagree": ("demo", {**ONE, **DEMO, **config("other")}, "according to TPU_CONFIG"),
    "address of another": ("demo", {"TPU_NAME": "grpc://192.0.2.5", **config("other")}, "'other'"),
    "one of a list": ("demo", {**ONE, "TPU_NAME": "demo,other"}, "according to TPU_NAME"),
    "a list": (["demo", "other"], ONE, "not a list"),
    "a comma list": ("demo,other", {**SLICE, "TPU_NAME": "demo,other"}, "not a list"),
    "an unnamed slice": ("demo", SLICE, "neither TPU_NAME nor TPU_CONFIG"),
    "another slice": ("demo", {**SLICE, "TPU_NAME": "demo-2"}, "neither TPU_NAME nor TPU_CONFIG"),
    "another zone": ("projects/p/locations/y/nodes/demo", {**ONE, **config()}, "zone 'z', not 'y'"),
    "another project": ("projects/q/locations/z/nodes/demo", {**ONE, "TPU_NAME": FULL}, "project 'p'"),
    "an unconfirmed place": (FULL, {**SLICE, **DEMO}, "no variable confirms"),
    "endpoints of an unconfirmed place": (FULL, ONE, "no variable confirms"),
    "an unconfirmed zone": (FULL, {**SLICE, **config(zone=None)}, "the zone 'z'"),
    "a damaged TPU of the job": ("demo", {**ONE, "TPU_DISCOVERY_JOB_TPU": "{"}, "TPU_DISCOVERY_JOB_TPU"),
    "warning text": (
        None,
        {HOSTS: "WARNING: no workers were found, set `TPU_WORKER_HOSTNAMES`, or stop."},
        HOSTS,
    ),
    "one bad host": (None, {HOSTS: "192.0.2.2,not a host"}, HOSTS),
    "a cut-off address": (None, {HOSTS: "192.0.2.2,192.0.2"}, HOSTS),
    "a gap": (None, {HOSTS: "192.0.2.2,,192.0.2.3"}, "empty entry"),
    "a gap at the start": ("demo", {KUBE: ",grpc://192.0.2.2"}, "empty entry"),
    "only commas": (None, {HOSTS: ",,"}, "empty entry"),
    "a bad port": ("demo", {KUBE: "grpc://192.0.2.2:84700"}, KUBE),
    "a bad triple": (None, {HOSTS: "w0:port:192.0.2.2"}, HOSTS),
    "bad endpoints and no name": (None, {KUBE: "grpc://", **SLICE}, KUBE),
    "IPv6 that hides a port": (None, {PROCESSES: "2001:db8::1:8471"}, "bracket"),
    "the word local": (None, {PROCESSES: "local"}, PROCESSES),
    "repeated hosts": (None, {PROCESSES: "w0:8476,W0.:8477"}, "repeated"),
    "repeated IPv6": (None, {HOSTS: "2001:db8::1,2001:DB8:0::1"}, "repeated"),
    "localhost": ("demo", {HOSTS: "localhost", **DEMO}, "localhost"),
    "localhost for TPU_NAME": (None, {PROCESSES: "LocalHost:8471", **DEMO}, "localhost"),
    "localhost by number": ("demo", {HOSTS: "127.0.0.1", **DEMO}, "localhost"),
    "several slices": (None, {**SLICE, "MEGASCALE_NUM_SLICES": "2"}, "MEGASCALE_NUM_SLICES"),
    "unknown slices": ("demo", {**SLICE, **DEMO, "MEGASCALE_NUM_SLICES": "two"}, "MEGASCALE_NUM_SLICES"),
    "TPU_CONFIG is not JSON": ("demo", {**ONE, "TPU_CONFIG": "{"}, "TPU_CONFIG"),
    "TPU_CONFIG is a list": (None, {"TPU_CONFIG": "[]"}, "TPU_CONFIG"),
    "TPU_CONFIG is too deep": (None, {"TPU_CONFIG": "[" * 50_000}, "TPU_CONFIG"),
    "TPU_CONFIG has no text": (None, config(["demo"]), "tpu_node_name"),
    "TPU_NAME is malformed": (None, {"TPU_NAME": "my tpu"}, "TPU_NAME"),
}


@pytest.mark.parametrize(("name", "variables", "endpoints"), ANSWERS.values(), ids=ANSWERS)
def test_the_environment_answers(setenv, name, variables, endpoints):
    setenv(variables)
    found = Client().resolve(name)
    assert (found.endpoints, found.master) == (endpoints, f"grpc://{endpoints[0]}")
    assert (found.origin, found.generation, found.age, found.stale) == ("environment", None, None, False)


@pytest.mark.parametrize(("name", "variables", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_the_environment_refuses_and_says_why(setenv, name, variables, reason):
    setenv(variables)
    with pytest.raises(Unavailable) as caught:
        Client().resolve(name)
    assert reason in str(caught.value)


@pytest.mark.parametrize("name", ["demo", None])
@pytest.mark.parametrize("variables", [ONE, SLICE])
@pytest.mark.parametrize(
    "option",
    [
        {"network": "external"},
        {"generation": "g1"},
        {"max_age": 0},
        {"namespace": "team"},
        {"source": "inventory"},
        {"zone": "y"},
        {"project": "q"},
    ],
    ids=str,
)
def test_the_environment_does_not_answer_what_only_the_service_can_check(setenv, name, variables, option):
    setenv({**variables, **config()})
    with pytest.raises(Unavailable, match=f"(No fallback|No name was given).*({'|'.join(option)}|external)"):
        Client().resolve(name, **option)


@pytest.mark.parametrize("variables", [{**ONE, **config()}, {HOSTS: "192.0.2.5", "TPU_NAME": FULL}])
def test_options_that_the_environment_confirms_are_met(setenv, variables):
    setenv(variables)
    options = {"zone": "z", "project": "p", "network": "internal", "allow": "unhealthy", "port": 22}
    assert Client().endpoints("demo", **options) == ["192.0.2.5:22"]


def test_a_call_with_no_name_needs_no_place_confirmed(setenv):
    setenv({**SLICE, **DEMO})
    assert Client().endpoints(project="p", zone="z") == PAIR
    with pytest.raises(Unavailable, match="no variable confirms"):
        Client().env("demo", framework="jax", rank=0, project="p")


@pytest.mark.parametrize(
    "behaviour",
    [
        hang,
        b"",
        problem(503, "unavailable"),
        problem(503, "upstream_denied"),
        reply(500, b"oops", "text/plain"),
        reply(404, b"<h1>Not Found</h1>", "text/html"),
        reply(403, {"code": "forbidden", "detail": "a gateway's JSON"}),
        problem(404, "no_route"),
        reply(200, b"<h1>Sign in</h1>", "text/html"),
    ],
    ids=range(9),
)
def test_an_outage_falls_back_with_one_warning(serve, setenv, caplog, behaviour):
    setenv(ONE)
    url = serve(behaviour).url
    assert Client(url, timeout=0.3).endpoints("demo") == FIVE
    [record] = caplog.records
    assert (record.name, record.levelname) == ("tpu_discovery", "WARNING")
    assert KUBE in record.getMessage()
    assert url in record.getMessage()


@pytest.mark.parametrize("name", ["demo", None])
def test_a_busy_replica_may_know_better_than_the_environment(serve, setenv, dead_url, name):
    setenv({**SLICE, **DEMO})
    urls = [serve(problem(503, "unavailable")).url, serve(problem(429, "too_many_requests")).url, dead_url]
    with pytest.raises(Unavailable, match=r"only busy.*--wait") as caught:
        Client(urls).resolve(name)
    assert caught.value.code == "too_many_requests"


def test_a_busy_service_lets_a_launch_use_only_the_slice_that_it_runs_on(serve, setenv):
    client = Client(serve(problem(429, "too_many_requests")).url)
    setenv({**DEMO, HOSTS: "192.0.2.11,192.0.2.12", "TPU_WORKER_ID": "1"})
    with pytest.raises(Unavailable, match="only busy"):
        client.env("demo", framework="torch")
    setenv({HOSTS: "192.0.2.11,127.0.0.1"})
    assert client.env("demo", framework="torch")["PET_NODE_RANK"] == "1"


@pytest.mark.parametrize("name", ["demo", None])
@pytest.mark.parametrize("variables", [ONE, SLICE])
def test_the_environment_is_never_fresh(setenv, name, variables):
    setenv({**variables, **DEMO})
    with pytest.raises(Unavailable, match="only the service can give a fresh answer"):
        Client().resolve(name, fresh=True)
    with pytest.raises(Unavailable, match="only the service can give a fresh answer"):
        Client().env(name, framework="jax", rank=0, fresh=True)


def test_the_service_outranks_the_environment(serve, setenv, caplog):
    setenv({**ONE, **SLICE, **DEMO})
    assert Client(serve(answer()).url).endpoints("demo") == ENDPOINTS
    assert not caplog.records


def test_fallback_can_be_turned_off(setenv):
    setenv(ONE)
    with pytest.raises(Unavailable, match="cannot be reached"):
        Client(fallback=False).resolve("demo")


def test_the_error_gives_both_causes_and_keeps_the_code(serve):
    service = serve(problem(503, "upstream_denied", "Grant tpu.nodes.list.", unchecked=[]))
    with pytest.raises(Unavailable, match=r"Grant tpu\.nodes\.list\. The service .* No fallback") as caught:
        Client(service.url).resolve("demo")
    assert (caught.value.code, caught.value.problem["unchecked"]) == ("upstream_denied", [])


@pytest.mark.parametrize("variables", [{**ONE, **DEMO}, SLICE, {"TPU_NAME": "local"}])
def test_an_address_for_no_name_needs_no_service_and_is_no_fallback(serve, setenv, caplog, variables):
    setenv(variables)
    service = serve(answer())
    assert Client(service.url, fallback=False).resolve().origin == "environment"
    assert (service.requests, caplog.records) == ([], [])


@pytest.mark.parametrize(
    ("variables", "options", "target"),
    [
        ({**DEMO, **config("other"), **SLICE}, {}, "/tpus/demo/endpoints"),
        ({KUBE: "", "TPU_NAME": FULL}, {}, "/tpus/demo/endpoints?zone=z&project=p"),
        (config(), {}, "/tpus/demo/endpoints?zone=z&project=p"),
        (config(project=123), {"zone": "y"}, "/tpus/demo/endpoints?zone=y&project=123"),
    ],
)
def test_a_name_from_the_environment_goes_to_the_service(serve, setenv, variables, options, target):
    setenv(variables)
    service = serve(answer())
    assert Client(service.url).resolve(**options).origin == "service"
    assert service.targets == [target]


def test_an_unknown_tpu_name_falls_to_the_host_variables(serve, setenv, caplog):
    setenv({**SLICE, "TPU_NAME": "ray-group-0"})
    assert Client(serve(problem(404, "not_found")).url).endpoints() == PAIR
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("name", "variables", "fallback"),
    [
        ("demo", {**SLICE, **DEMO}, True),
        (None, {**SLICE, **config()}, True),
        (None, {HOSTS: "localhost", **DEMO}, True),
        (None, DEMO, True),
        (None, {**SLICE, **DEMO}, False),
    ],
)
def test_any_other_unknown_name_stays_not_found(serve, setenv, name, variables, fallback):
    setenv(variables)
    with pytest.raises(NotFound):
        Client(serve(problem(404, "not_found")).url, fallback=fallback).resolve(name)

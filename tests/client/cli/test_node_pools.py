"""`Client.node_pools` and the `node-pools` command."""

import json

import pytest

from tests.client.stand_ins import FRESH, STALE, problem, reply
from tpu_discovery import Client, InvalidRequest, Unavailable
from tpu_discovery._cli import main

SELECTOR = {"cloud.google.com/gke-nodepool": "work"}
TOLERATION = {"key": "team", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
UNCHECKED = {"scope": "serving", "code": "unavailable", "detail": "It is down."}


def pool(**changes):
    return {"name": "work", "cluster": "a", "node_selector": SELECTOR, "tolerations": [TOLERATION], **changes}


def pools(*each, unchecked=(), headers=FRESH):
    return reply(200, {"node_pools": each, "unchecked": unchecked}, headers=headers)


@pytest.fixture
def run(capsys, serve):
    def run_command(behaviour, *arguments):
        return (main(["node-pools", *arguments, "--url", serve(behaviour).url]), *capsys.readouterr())

    return run_command


def test_the_list_carries_its_staleness_and_gaps(serve):
    service = serve(pools(pool(), unchecked=[UNCHECKED], headers=STALE))
    with Client(service.url) as client:
        found = client.node_pools("work", cluster="us-central2/a")
    assert (found, found.unchecked, found.stale) == ([pool()], [UNCHECKED], True)
    assert service.targets == ["/node-pools/work?cluster=us-central2%2Fa"]


@pytest.mark.parametrize("options", [{"name": ""}, {"name": "a/b"}, {"name": ["a"]}, {"cluster": 1}])
def test_a_bad_argument_is_refused_even_in_an_outage(options):
    with pytest.raises(InvalidRequest):
        Client().node_pools(**options)


@pytest.mark.parametrize("listed", [[], [pool(name="b")], [pool(node_selector={})], [pool(tolerations=[1])]])
def test_a_malformed_answer_is_an_outage(serve, listed):
    with pytest.raises(Unavailable, match="not this API"):
        Client(serve(pools(*listed)).url).node_pools("work")


def test_the_table_names_clusters_only_if_they_differ(run):
    assert "CLUSTER" not in run(pools(pool(), pool(name="more")))[1]
    assert "CLUSTER" in run(pools(pool(), pool(cluster="b")))[1]


def test_warnings_stay_out_of_the_json(run):
    status, output, errors = run(pools(pool(), unchecked=[UNCHECKED], headers=STALE), "--json")
    expected = {"node_pool_names": ["work"], "node_pools": [pool()], "unchecked": [UNCHECKED]}
    assert (status, json.loads(output)) == (0, expected)
    assert "stale" in errors
    assert "serving was not checked" in errors


def test_one_pool_shows_its_taints_and_instructions(run):
    _, output, _ = run(pools(pool(instructions="First.\nSecond.")), "work")
    assert output.endswith("team=true:NoSchedule\n\nFirst.\nSecond.\n")


def test_the_fragment_quotes_all_text(run):
    odd = {"key": "a: b\nhostNetwork: true", "operator": "Equal", "value": "", "effect": None}
    described = pool(node_selector={"no": "010"}, tolerations=[TOLERATION, odd], tpu_chips_per_node=4)
    assert run(pools(described), "work", "--pod-spec")[1].splitlines() == [
        "nodeSelector:",
        '  "no": "010"',
        "tolerations:",
        '- key: "team"',
        '  operator: "Equal"',
        '  value: "true"',
        '  effect: "NoSchedule"',
        r'- key: "a: b\nhostNetwork: true"',
        '  operator: "Equal"',
        '  value: ""',
        "# For a whole node, give a container: resources: {limits: {google.com/tpu: 4}}",
    ]


def test_the_fragment_as_json(run):
    _, output, _ = run(pools(pool(tolerations=[])), "work", "--pod-spec", "--json")
    assert json.loads(output) == {"nodeSelector": SELECTOR}


@pytest.mark.parametrize(
    ("behaviour", "arguments", "status"),
    [(pools(pool()), ["--pod-spec"], 2), (problem(404, "not_found"), ["work"], 3), (pools(), [], 0)],
)
def test_without_a_result_nothing_is_printed(run, behaviour, arguments, status):
    assert run(behaviour, *arguments)[:2] == (status, "")

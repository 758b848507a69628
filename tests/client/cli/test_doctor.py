"""`doctor` agrees with resolution, outlasts broken settings, and keeps secrets."""

import json

import pytest

from tests.client.stand_ins import ENDPOINTS, STALE, answer, problem, reply

SECRET = "s3cr3t-" + "x9" * 60
FRESH_SCOPE = {"scope": "p/a", "freshness": "fresh", "error": None}
# Names that no machine has, so that the rank does not depend on where the tests run.
WORKERS = ["w0.invalid:8470", "w1.invalid:8470"]


@pytest.fixture
def replica(serve):
    def start(*scopes, resolution=None, token=None):
        def behaviour(connection, stop):
            request = server.requests[-1]
            if token and f"Bearer {token}\r\n" not in request:
                connection.sendall(problem(401, "unauthenticated"))
            elif request.startswith("GET /scopes "):
                connection.sendall(reply(200, {"scopes": [FRESH_SCOPE, *scopes]}))
            else:
                connection.sendall(resolution or answer(endpoints=WORKERS))

        server = serve(behaviour)
        return server.url

    return start


@pytest.fixture
def doctor(cli):
    """Gives the exit code, and each subject's findings as one text."""

    def run(*arguments):
        status, output, _ = cli("doctor", "--json", *arguments)
        report, found = json.loads(output), {}
        assert report["resolves"] == (status == 0) == (report["code"] is None)
        for check in report["checks"]:
            found[check["subject"]] = found.get(check["subject"], "") + "{level}: {detail}\n".format(**check)
        return status, found

    return run


def test_failing_notices_are_only_noted(doctor, replica):
    url = replica({"scope": "notices:p/b", "freshness": "never_loaded", "error": {"detail": "It is down."}})
    status, found = doctor("demo", "--url", url)
    assert (status, [line.partition(":")[0] for line in found[url].splitlines()]) == (0, ["ok", "note"])


def test_each_replica_is_asked_by_itself(doctor, replica, serve, dead_url):
    failing = {"scope": "p/b", "freshness": "never_loaded", "error": {"detail": "Grant the role."}}
    good, stranger = replica(failing), serve(reply(200, {"scopes": [1]})).url
    status, found = doctor("demo", "--url", f"{good},{dead_url},{stranger}")
    assert status == 0
    assert found[good].splitlines() == [
        "ok: It answers without a token. Fresh: 1 of 2 scopes.",
        "error: Scope p/b is never loaded. Grant the role.",
    ]
    assert found[dead_url].startswith("error: ")
    assert "not this API" in found[stranger]


@pytest.mark.parametrize(
    ("needed", "sent", "status", "verdict"),
    [
        (SECRET, SECRET, 0, "the token works"),
        (None, SECRET, 0, "the token is untested"),
        (SECRET, "wrong", 7, "Check TPU_DISCOVERY_TOKEN"),
        (SECRET, "", 7, "Set TPU_DISCOVERY_TOKEN"),
    ],
    ids=range(4),
)
def test_it_says_whether_the_token_works(doctor, replica, setenv, needed, sent, status, verdict):
    setenv({"TPU_DISCOVERY_TOKEN": sent})
    result, found = doctor("demo", "--url", url := replica(token=needed))
    assert (result, verdict in found[url]) == (status, True)


@pytest.mark.parametrize("name", [(), ("demo",), ("local",), ("a b",), ("demo", "--no-fallback")])
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"TPU_NAME": "demo", "TPU_WORKER_HOSTNAMES": "a,b"},
        {"TPU_NAME": "other", "TPU_WORKER_HOSTNAMES": "a,a"},
        {"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://192.0.2.5", "TPU_WORKER_ID": "x"},
        {"TPU_CONFIG": "{", "TPU_PROCESS_ADDRESSES": ",,a", "MEGASCALE_NUM_SLICES": "\udcff"},
        {"TPU_NAME": "grpc://", "TPU_DISCOVERY_PROCESS_ID": "1"},
        {"TPU_DISCOVERY_URL": "nonsense"},
        {"TPU_DISCOVERY_TOKEN": "two \udcff words"},
    ],
)
def test_it_exits_as_resolution_does(cli, doctor, setenv, variables, name):
    setenv(variables)
    assert doctor(*name)[0] == cli("doctor", *name)[0] == cli("master", *name)[0]


def test_one_broken_setting_hides_no_other(doctor, replica, setenv, dead_url, tmp_path):
    setenv({"TPU_DISCOVERY_TOKEN": "two words", "TPU_DISCOVERY_CA_FILE": str(tmp_path / "absent")})
    good = replica()
    status, found = doctor("demo", "--timeout", "nan", "--url", f"{good},{dead_url.replace('http', 'https')}")
    errors = {subject for subject, text in found.items() if text.startswith("error")}
    assert (status, found[good][:2]) == (2, "ok")
    assert errors >= {"token", "timeout", "ca-file", "result"}


def test_each_variable_is_judged_even_if_outranked(doctor, setenv):
    setenv({"TPU_NAME": "grpc://192.0.2.5", "TPU_WORKER_HOSTNAMES": "a,a", "TPU_CONFIG": '{"zone": "z"}'})
    _, found = doctor()
    assert "TPU_NAME is the answer" in found["name"]
    assert found["TPU_CONFIG"] == "ok: It gives the zone 'z'.\n"
    assert found["TPU_WORKER_HOSTNAMES"].startswith("warning: It is unusable ('a' is rep")
    assert "TPU_WORKER_ID" in found["not set"]


@pytest.mark.parametrize(
    ("endpoints", "verdict"),
    [
        ("", "note: If the service failed, so would resolution"),
        (",".join(WORKERS), "ok: If the service failed, KUBE_"),
        (ENDPOINTS[0], "with other endpoints"),
    ],
)
def test_it_says_what_an_outage_would_do(doctor, replica, setenv, endpoints, verdict):
    setenv({"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": endpoints})
    assert verdict in doctor("demo", "--url", replica())[1]["fallback"]


def test_fallback_and_staleness_are_warnings(doctor, replica, setenv):
    assert doctor("demo", "--url", replica(resolution=answer(STALE)))[1]["result"].startswith("warning")
    setenv({"TPU_NAME": "demo", "TPU_WORKER_HOSTNAMES": "a,b"})
    assert doctor()[1]["fallback"].startswith("warning: Using TPU_WORKER_HOSTNAMES for 'demo'")


@pytest.mark.parametrize(
    ("worker", "verdict"),
    [("1", "ok: This machine is rank 1"), ("", "note: This machine ("), ("2", "warning: `env` and `exec`")],
)
def test_it_says_which_worker_this_is(doctor, replica, setenv, worker, verdict):
    setenv({"TPU_WORKER_ID": worker})
    status, found = doctor("demo", "--url", replica())
    assert (status, found["worker"][: len(verdict)]) == (0, verdict)


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_DISCOVERY_TOKEN": SECRET},
        {"TPU_DISCOVERY_TOKEN": f"Bearer {SECRET}"},
        {"TPU_DISCOVERY_TOKEN": SECRET, "TPU_NAME": f"/{SECRET}", "TPU_WORKER_ID": SECRET},
        {"TPU_DISCOVERY_URL": f"http://me:{SECRET}@127.0.0.1:1"},
        {"TPU_DISCOVERY_URL": f"http://127.0.0.1:1?token={SECRET}"},
        {"http_proxy": f"ftp://me:{SECRET}@127.0.0.1:1"},
        {"TPU_CONFIG": json.dumps({"tpu_node_name": "demo", "key": SECRET})},
        {"TPU_CONFIG": SECRET},
        {"TPU_NAME": f"grpc://me:{SECRET[:20]}@192.0.2.5:1"},
    ],
    ids=range(9),
)
def test_no_secret_is_printed(cli, replica, setenv, variables, form):
    echo = variables.get("TPU_DISCOVERY_TOKEN", "")
    stale = {"scope": f"p/{echo}", "freshness": "stale", "error": {"detail": echo}}
    setenv({"TPU_DISCOVERY_URL": replica(stale, resolution=problem(404, "not_found", echo)), **variables})
    shown = "".join(cli("doctor", "--use-proxy", *form)[1:])
    assert "result" in shown
    assert "s3cr3t" not in shown
    assert "x9x9" not in shown

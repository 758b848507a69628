"""The built-in commands: what goes to which stream, and the exit codes."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from tests.client.stand_ins import ENDPOINTS, STALE, answer, described, listed, problem, tpu
from tpu_discovery._cli import main


@pytest.fixture
def run(capsys, serve, setenv):
    """Runs a command line against a service that sends `behaviour`; gives the exit code and both streams."""

    def run_command(line, behaviour=None):
        if behaviour is not None:
            setenv({"TPU_DISCOVERY_URL": serve(behaviour).url})
        return (main(line.split(" ") if line else []), *capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("master demo", "grpc://192.0.2.9:8470\n"),
        ("endpoints demo", "192.0.2.9:8470\n192.0.2.2:8470\n"),
        ("endpoints demo --format grpc", "grpc://192.0.2.9:8470,grpc://192.0.2.2:8470\n"),
        ("master local", "\n"),
        ("endpoints local", ""),
        ("cluster-spec local", "null\n"),
    ],
)
def test_results_go_to_standard_output(run, line, output):
    assert run(line, answer()) == (0, output, "")


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("master demo --json", {"master": "grpc://192.0.2.9:8470"}),
        ("cluster-spec demo", {"worker": ENDPOINTS}),
        (
            "cluster-spec demo --json --job-name j --coordinator-name c --coordinator-address c:1",
            {"j": ENDPOINTS, "c": ["c:1"]},
        ),
    ],
)
def test_results_as_json(run, line, result):
    assert json.loads(run(line, answer())[1]) == result


def test_endpoints_as_json_say_where_they_came_from(run):
    sent = json.loads(answer().partition(b"\r\n\r\n")[2])
    shown = json.loads(run("endpoints demo --json", answer())[1])
    assert shown == {**sent, "origin": "service", "age": 2, "stale": False}


def test_flags_reach_the_service(run, serve):
    service = serve(answer())
    run(
        f"master b a --url {service.url} --zone z --project p --namespace n --source s --network external"
        " --port 22 --allow unhealthy --allow not_ready --max-age 1.5 --generation g"
    )
    service.behaviour = listed()
    filters = "--status gone --zone z --project p --source s --accelerator-type t --label a=b --label c="
    run(f"list --url {service.url} {filters}")
    assert service.targets == [
        "/tpus/b,a/endpoints?zone=z&project=p&namespace=n&source=s&network=external"
        "&port=22&allow=unhealthy%2Cnot_ready&max_age=1.5&generation=g",
        "/tpus?status=gone&zone=z&project=p&source=s&accelerator_type=t&label=a%3Db&label=c%3D",
    ]


def test_list_is_a_table(run):
    other = tpu(name="a-longer-name", status="gone", state="PREEMPTED", topology=None, worker_count=0)
    other |= {"created": None, "spot": True, "labels": {}, "ends_at": in_hours(-1)}
    lines = run("list", listed(tpu(created=in_hours(-80)), other))[1].splitlines()
    assert [line[:89].rstrip() for line in lines] == [
        "NAME           STATUS  STATE      TYPE   TOPOLOGY  CHIPS  WORKERS  ZONE           PROJECT",
        "demo           ready   READY      v4-16  2x2x2     8      2        us-central2-b  p",
        "a-longer-name  gone    PREEMPTED  v4-16  -         8      0        us-central2-b  p",
    ]
    assert [line[91:] for line in lines] == ["AGE  SPOT  LABELS", "3d   no    team=vision", "-    yes   -"]


def in_hours(hours):
    return (datetime.now(timezone.utc) + timedelta(hours=hours)).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.mark.parametrize(
    ("notices", "shown"),
    [
        ({"maintenance": {"start": 60, "status": "PENDING"}}, "maintenance in 2d"),
        ({"maintenance": {"start": None, "status": "ONGOING"}}, "maintenance under way"),
        ({"maintenance": {"start": "soon"}}, "maintenance announced"),
        ({"ends_at": 5.5, "symptoms": [{"type": "LOW_MEMORY"}] * 2}, "ends in 5h, LOW_MEMORY"),
        ({"ends_at": -2.5, "symptoms": 7, "maintenance": "?"}, "ends 2h ago"),
    ],
)
def test_list_shows_notices_when_a_tpu_has_one(run, notices, shown):
    def dated(members):
        times = {
            k: in_hours(v)
            for k, v in members.items()
            if k in ("start", "ends_at") and not isinstance(v, str) and v
        }
        return {k: dated(v) if isinstance(v, dict) else v for k, v in members.items()} | times

    head, *rows = run("list", listed(tpu(**dated(notices)), tpu()))[1].splitlines()
    assert [row[head.index("NOTICE") : head.index("LABELS")].strip() for row in rows] == [shown, "-"]


def test_describe_shows_notices(run):
    start, end = in_hours(30.5), in_hours(34.5)
    window = {"start": start, "end": end, "type": "SCHEDULED", "status": "PENDING"}
    symptom = {"type": "OUT_OF_MEMORY", "time": start, "worker": "1", "details": "\x1b[2Jfull"}
    output = run("describe demo", described(maintenance=window, ends_at=end, symptoms=[symptom]))[1]
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert f"maintenance: SCHEDULED, PENDING, from {start} until {end}, in 30h" in lines
    assert f"ends_at: {end}, in 34h" in lines
    assert lines[lines.index("SYMPTOM TIME WORKER DETAILS") + 1].startswith(f"OUT_OF_MEMORY {start} 1 ")
    assert "\x1b" not in output


def test_describe_passes_on_the_order(run, serve):
    service = serve(described())
    run(f"describe demo --order name --url {service.url}")
    assert service.targets == ["/tpus/demo?order=name"]


def test_describe_gives_instances_and_no_ranks_where_the_order_is_unknown(run):
    worker = {"rank": None, "slice": 0, "worker": None, "address": "192.0.2.9", "port": 8470}
    output = run("describe demo", described(order="unknown", workers=[worker | {"instance": "demo-k3v9"}]))[1]
    assert [line.split() for line in output.splitlines()[-2:]] == [
        ["SLICE", "INSTANCE", "ADDRESS", "PORT", "EXTERNAL"],
        ["0", "demo-k3v9", "192.0.2.9", "8470", "-"],
    ]


def test_list_shows_sources_when_they_differ(run):
    table = run("list", listed(tpu(), tpu(source="inventory")))[1]
    assert [line.split()[-2] for line in table.splitlines()] == ["SOURCE", "cloud-tpu", "inventory"]


def test_an_empty_list_says_so_on_standard_error(run):
    assert run("list", listed()) == (0, "", "tpu-discovery: No TPUs to show.\n")


def test_list_warns_of_unchecked_scopes(run):
    unchecked = [{"scope": "p/z", "code": "unavailable", "detail": "It is down."}]
    status, output, errors = run("list --json", listed(tpu(), unchecked=unchecked))
    assert (status, json.loads(output)) == (0, {"tpus": [tpu()], "unchecked": unchecked})
    assert errors == "tpu-discovery: warning: TPUs may be missing: p/z was not checked. It is down.\n"


def test_describe_shows_members_and_workers(run):
    lines = [" ".join(line.split()) for line in run("describe demo", described())[1].splitlines()]
    assert {"status: ready", "spot: no", "labels: team=vision", "slices: demo (2 workers)"} < set(lines)
    assert lines[-2:] == ["0 0 0 192.0.2.9 8470 -", "1 0 1 192.0.2.2 8470 -"]
    assert json.loads(run("describe demo --json", described(workers=[]))[1]) == tpu(workers=[])


@pytest.mark.parametrize(
    ("line", "behaviour"),
    [
        ("master demo", answer(STALE)),
        ("describe demo", described(STALE)),
        ("list", listed(tpu(), headers=STALE)),
    ],
    ids=range(3),
)
def test_a_stale_answer_comes_with_a_warning(run, line, behaviour):
    status, output, errors = run(line, behaviour)
    assert (status, "stale" in output, "stale" in errors, "42 s" in errors) == (0, False, True, True)


def test_fallback_warns_once_and_can_be_turned_off(run, setenv):
    setenv({"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://192.0.2.5"})
    status, output, errors = run("endpoints demo")
    assert (status, output, errors.count("\n")) == (0, "192.0.2.5:8470\n", 1)
    assert errors.startswith("tpu-discovery: warning: Using KUBE_")
    assert run("endpoints demo --no-fallback")[:2] == (6, "")


@pytest.mark.parametrize(
    ("status", "code", "exit_code"),
    [
        (400, "invalid_request", 2),
        (409, "ambiguous", 2),
        (404, "not_found", 3),
        (409, "not_ready", 4),
        (409, "unhealthy", 4),
        (410, "gone", 5),
        (409, "replaced", 5),
        (503, "upstream_denied", 6),
        (429, "too_many_requests", 6),
        (401, "unauthenticated", 7),
        (403, "forbidden", 7),
    ],
)
def test_each_error_is_one_line_and_an_exit_code(run, status, code, exit_code):
    result, output, errors = run("master demo --json", problem(status, code, "The cause.\nThe fix."))
    assert (result, output, errors.count("\n")) == (exit_code, "", 1)
    assert "The cause. The fix." in errors


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "a command must come first"),
        ("--url x list", "a command must come first"),
        ("lst", "'lst' is not a command. Use list, "),
        ("list --bogus", "--bogus. See `tpu-discovery list --help`"),
        ("list --time 1", "--time"),
        ("list --timeout soon", "--timeout"),
        ("list --timeout nan", "timeout"),
        ("list --status up", "--status"),
        ("list --label team", "KEY=VALUE"),
        ("list --label a=b --label a=c", "two values"),
        ("list --url localhost", "url"),
        ("master ", "empty name"),
        ("master a\nb", "not a TPU name"),
        ("master demo --port 0", "port"),
        ("endpoints demo --json --format grpc", "Give one"),
        ("cluster-spec demo --job-name 1", "job_name"),
    ],
)
def test_a_usage_error_is_one_line(run, line, cause):
    status, output, errors = run(line)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


NASTY = "a\x1b[2J\x9b\r\n\u202e\ud800b"


@pytest.mark.parametrize(
    ("line", "behaviour"),
    [
        ("list", listed(tpu(name=NASTY), unchecked=[{"scope": NASTY, "detail": NASTY}])),
        ("list --json", listed(tpu(name=NASTY))),
        ("describe demo", described(reason=NASTY, labels={NASTY: NASTY}, workers=[{"address": NASTY}])),
        ("master demo", problem(404, "not_found", NASTY)),
    ],
    ids=range(4),
)
def test_the_service_cannot_steer_the_terminal(run, line, behaviour):
    shown = "".join(run(line, behaviour)[1:])
    assert "[2J" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("text", ["5400", "5400s", "90m", "1.5h", "1h30m"])
def test_every_length_of_time_is_read_alike(cli, serve, text):
    service = serve(answer())
    assert (
        cli("master", "demo", "--url", service.url, "--max-age", text, "--wait", text, "--timeout", text)[0]
        == 0
    )
    assert service.targets == ["/tpus/demo/endpoints?max_age=5400"]


@pytest.mark.parametrize("text", ["soon", "1h30", "m", "1 h", "-5s", "nan"])
def test_a_bad_length_of_time_is_refused(cli, text):
    status, _, errors = cli("master", "demo", f"--wait={text}")
    assert (status, "wait" in errors) == (2, True)

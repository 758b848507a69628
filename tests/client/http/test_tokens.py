"""Tokens from a function, a file or a command: when they are renewed, and that none is ever shown."""

import base64
import itertools
import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.client.stand_ins import FRESH, Script, answer, described, problem, reply
from tests.client.worker.test_exec import alive
from tests.running import eventually
from tpu_discovery import Cancelled, Client, Denied, DiscoveryError, Unavailable

FIXED, COMMAND, FILE = (f"TPU_DISCOVERY_{end}" for end in ("TOKEN", "TOKEN_COMMAND", "CLIENT_TOKEN_FILE"))
SECRET = "s3cr3t/x9x9x9x9+x9x9x9x9x9x9x9=="
REFUSED = problem(401, "unauthenticated")
READY = answer({**FRESH, "ETag": '"a"'})
GONE = problem(410, "gone", generation="g1", headers={"ETag": '"b"'})


def jwt(seconds, **claims):
    parts = {"alg": "RS256"}, {"exp": time.time() + seconds, **claims}, "signature"
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().strip("=") for part in parts)


def token_in(head):
    found = re.search(r"\r\nAuthorization: Bearer (\S+)", head)
    return found and found[1]


def sent(service):
    return list(map(token_in, service.requests))


def traceback_of(caught):
    return traceback.format_exception(caught.type, caught.value, caught.tb)


class Source:
    """A token function that gives or raises each step in turn. The last one repeats."""

    def __init__(self, *steps):
        self.calls = 0
        self._steps = steps

    def __call__(self):
        step = self._steps[min(self.calls, len(self._steps) - 1)]
        self.calls += 1
        if isinstance(step, BaseException):
            raise step
        return step


@pytest.fixture
def gate(serve):
    """A service that gives its `answer` to the callers whose token is in its `tokens`."""

    def behaviour(connection, stop):
        head = service.requests[-1]
        if token_in(head) not in service.tokens:
            connection.sendall(REFUSED)
        elif re.match(r"GET /scopes", head):
            connection.sendall(reply(200, {"scopes": []}))
        else:
            connection.sendall(described() if re.match(r"GET /tpus/demo[ ?]", head) else service.answer)

    service = serve(behaviour)
    service.tokens, service.answer = set(), READY
    return service


@pytest.fixture
def command(setenv, tmp_path, monkeypatch):
    """Sets the command, which runs in a scratch folder. Gives a function that counts its runs."""
    monkeypatch.chdir(tmp_path)
    (runs := tmp_path / "runs").touch()

    def set_command(script):
        setenv({COMMAND: f"echo >> runs; {script}"})
        return lambda: len(runs.read_text())

    return set_command


def written_pid(path):
    eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    return int(path.read_text())


def test_the_argument_comes_first_then_the_token_the_command_and_the_file(serve, monkeypatch, tmp_path):
    service = serve(READY)
    (tmp_path / "token").write_text("file")
    for name, value in {FILE: str(tmp_path / "token"), COMMAND: "echo command", FIXED: "fixed"}.items():
        monkeypatch.setenv(name, value)
        Client(service.url).resolve("demo")
    for token in (lambda: "function\n", ""):
        Client(service.url, token=token).resolve("demo")
    monkeypatch.setenv(FIXED, " ")
    Client(service.url).resolve("demo")
    assert sent(service) == ["file", "command", "fixed", "function", None, "command"]


@pytest.mark.parametrize(
    "data",
    [
        b"abc",
        b"\xef\xbb\xbfabc\r\n",
        b"\n \tabc \r\r",
        "abc\xa0\r\n".encode("utf-16"),
        "abc\n".encode("utf-16-be"),
        b"# caf\xe9\nToken of the team\nabc\nanother\n",
        b"abc  # the team's\nanother\n",
        b"abc\x1a",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(serve, setenv, tmp_path, data):
    (tmp_path / "token").write_bytes(data)
    setenv({FILE: "~/token", "HOME": str(tmp_path)})
    Client((service := serve(READY)).url).resolve("demo")
    assert sent(service) == ["abc"]


def test_a_file_is_read_again_and_its_last_token_outlives_it(serve, setenv, tmp_path):
    service, link = serve(READY), tmp_path / "token"
    setenv({FILE: str(link)})
    client = Client(service.url)
    for token in ("first", "second"):  # the kubelet swaps a link too
        (tmp_path / token).write_text(token)
        (tmp_path / "new").symlink_to(token)
        (tmp_path / "new").replace(link)
        eventually(lambda token=token: client.resolve("demo") and sent(service)[-1] == token)
    link.unlink()
    time.sleep(1.1)
    client.resolve("demo")
    assert sent(service)[-1] == "second"


def test_threads_and_later_calls_share_one_run(serve, command):
    runs = command("sleep 0.3; echo 'A notice, as some tools print'; echo abc")
    client = Client((service := serve(READY)).url, timeout=30)
    assert (client.master("local"), runs()) == ("", 0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client.resolve, ["demo"] * 24))
    assert (runs(), set(sent(service))) == (1, {"abc"})


def test_a_command_gets_no_input_and_may_leave_an_agent(program, serve, command, tmp_path):
    command('sleep 60 & echo $! > agent; ! (: < /dev/tty) && echo "got$(cat)"')
    line = [program, "exec", "demo", "--url", (service := serve(READY)).url, "--", "cat"]
    done = subprocess.run(line, input="typed", capture_output=True, text=True, timeout=30, check=True)
    os.kill(written_pid(tmp_path / "agent"), signal.SIGKILL)
    assert (done.stdout, set(sent(service))) == ("typed", {"got"})


def test_a_slow_command_ends_the_call_on_time_and_serves_the_next(serve, command, tmp_path):
    runs = command("until [ -e go ]; do sleep 0.05; done; echo abc")
    client, cancel = Client(serve(READY).url, timeout=0.5), threading.Event()
    with pytest.raises(Unavailable, match="did not finish in time"):
        client.resolve("demo")
    threading.Timer(0.1, cancel.set).start()
    with pytest.raises(Cancelled):
        client.resolve("demo", wait=600, cancel=cancel)
    (tmp_path / "go").touch()
    assert (client.resolve("demo", wait=30).origin, runs()) == ("service", 1)


def test_a_command_that_hangs_is_stopped(serve, command, tmp_path, monkeypatch):
    monkeypatch.setattr("tpu_discovery._http.token_sources.LONGEST_RUN", 0.5)
    command("trap '' TERM; sleep 600 & echo $! > pid; wait")
    with pytest.raises(Unavailable, match="was stopped after"):
        Client(serve(READY).url, timeout=30).resolve("demo")
    eventually(lambda: not alive(written_pid(tmp_path / "pid")))


def test_a_command_does_not_outlive_its_program(program, command, tmp_path):
    command("sleep 600 & echo $! > pid; wait")
    with subprocess.Popen([program, "list"]) as process:
        pid = written_pid(tmp_path / "pid")
        process.kill()
    eventually(lambda: not alive(pid))


def test_a_failure_is_seen_where_children_cannot_be_waited_for(serve, command):
    command("echo oops; exit 3")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(Unavailable, match="status 3"):
            Client(serve(READY).url, timeout=30).resolve("demo")
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_run_gets_its_own_token(serve):
    parent, release = os.getpid(), threading.Event()

    def token():
        return "child" if os.getpid() != parent else release.wait(60) and "parent"

    client = Client((service := serve(READY)).url, token=token, timeout=0.3)
    with pytest.raises(Unavailable):
        client.resolve("demo")
    if not (child := os.fork()):
        try:
            client.resolve("demo", wait=10)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    release.set()
    client.resolve("demo", wait=30)
    assert (sent(service)[0], sent(service)[-1]) == ("child", "parent")


def test_a_jwt_is_renewed_before_it_expires(serve):
    old, new = jwt(4), jwt(3600)
    client = Client((service := serve(READY)).url, token=(source := Source(old, new)))
    eventually(lambda: client.resolve("demo") and sent(service)[-1] == new)
    client.resolve("demo")
    assert (sent(service)[0], source.calls) == (old, 2)


def test_a_jwt_is_renewed_before_a_poll_that_would_outlast_it(serve):
    old, new = jwt(20), jwt(3600)
    changes = Client((service := serve(READY)).url, token=Source(old, new)).watch("demo")
    next(changes)
    time.sleep(1.1)
    service.behaviour = GONE
    assert next(changes).lost
    assert [token_in(head) for head in service.requests if "wait=25" in head] == [new]


def test_a_token_that_is_still_good_covers_for_a_failing_source(serve):
    source = Source(old := jwt(20), OSError())
    changes = Client((service := serve(READY)).url, token=source).watch("demo")
    next(changes)
    time.sleep(1.1)
    service.behaviour = GONE
    assert (next(changes).lost, set(sent(service)), source.calls > 1) == (True, {old}, True)


@pytest.mark.parametrize(
    "token", [jwt(-3600), jwt(0, exp="soon"), jwt(0, exp=10**400), "a.b.c", "a.W10.c"], ids=range(5)
)
def test_the_service_is_the_judge_of_an_odd_token(serve, token):
    client = Client((service := serve(READY)).url, token=(source := Source(token)))
    for _ in range(3):
        client.resolve("demo")
    assert (sent(service), source.calls) == ([token] * 3, 1)


@pytest.mark.parametrize(
    "refusal", [REFUSED, reply(401, b"<h1>No</h1>", "text/html")], ids=["service", "gateway"]
)
def test_a_401_gets_one_new_token(serve, refusal):
    replies = iter([refusal, READY, refusal, READY, refusal, refusal])
    service = serve(lambda connection, stop: connection.sendall(next(replies)))
    client = Client(service.url, token=(source := Source(*"abcdef")))
    assert client.resolve("demo") == client.resolve("demo")
    with pytest.raises(Denied if refusal is REFUSED else Unavailable):
        client.resolve("demo")
    assert (sent(service), source.calls) == (list("abbccd"), 4)


@pytest.mark.parametrize(("refusal", "calls"), [(REFUSED, 2), (problem(403, "forbidden"), 1)], ids=[401, 403])
def test_a_caller_that_is_refused_does_not_renew_for_each_call(serve, refusal, calls):
    client = Client((service := serve(refusal)).url, token=(source := Source("wrong")))
    for _ in range(4):
        with pytest.raises(Denied):
            client.resolve("demo")
    assert (len(service.requests), source.calls) == (4, calls)


def test_threads_that_are_refused_together_share_one_renewal(serve, command):
    runs = command("sleep 0.3; wc -l < runs")
    client = Client((service := serve(READY)).url, timeout=30)
    client.resolve("demo")
    together = threading.Barrier(4)

    def refuse_all_at_once(connection, stop):
        refuses = len(service.requests) <= 5
        if refuses:
            together.wait(30)
        connection.sendall(REFUSED if refuses else READY)

    service.behaviour = refuse_all_at_once
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client.resolve, ["demo"] * 4))
    assert (runs(), sent(service)) == (2, ["1"] * 5 + ["2"] * 4)


@pytest.mark.parametrize("trouble", ["", jwt(-5)], ids=["empty", "expired"])
def test_a_watch_carries_on_through_a_failing_file(gate, setenv, tmp_path, trouble):
    setenv({FILE: str(file := tmp_path / "token")})
    file.write_text("old")
    gate.tokens = {"old"}
    changes = Client(gate.url).watch("demo")
    assert next(changes).status == "ready"
    file.write_text(trouble)
    gate.tokens = {"new"}
    outage = next(changes)
    assert (outage.status, outage.lost, outage.error.code) == ("unavailable", False, "no_token")
    file.write_text("new")
    assert next(changes).status == "ready"
    file.write_text("wrong")
    gate.tokens = set()
    with pytest.raises(Denied):
        next(changes)


def test_a_wait_and_a_follower_carry_on_through_a_failing_source(serve, gate, caplog):
    gate.tokens = {"abc"}
    assert Client(gate.url, token=Source(OSError(), "abc")).resolve("demo", wait=30).origin == "service"
    events = [{"id": n, "type": "ready", "name": "demo", "time": "2026-01-02T03:04:05Z"} for n in "12"]
    first, second = (reply(200, {"events": [each], "next": each["id"], "gaps": []}) for each in events)
    script = Script(first, REFUSED, second)
    follower = Client(serve(script).url, token=Source(OSError(), "old", "new")).events(follow=True)
    assert list(itertools.islice(follower, 2)) == events
    assert (token_in(script.seen[-1][1]), "after=1" in script.seen[-1][1]) == ("new", True)
    assert "raised OSError" in caplog.text


def test_a_supervised_job_is_watched_through_renewals_and_failures(program, gate, command, tmp_path):
    command("cat token || { echo wrong; false; }")
    (file := tmp_path / "token").write_text("old")
    gate.tokens = {"old"}
    line = f"{program} exec demo --url {gate.url} --stop-on-loss -- sh -c 'echo up; exec sleep 60'"
    with subprocess.Popen(shlex.split(line), stdout=-1, stderr=-1, text=True) as process:
        try:
            assert process.stdout.readline() == "up\n"
            file.unlink()
            gate.tokens = {"new"}
            assert re.search("The job runs on.* exited with status 1", process.stderr.readline())
            file.write_text("new")
            gate.answer = GONE
            assert process.wait(60) == 5
        finally:
            process.kill()
    assert "wrong" not in sent(gate)


def test_a_hung_command_is_no_part_of_a_supervised_job(program, gate, command, tmp_path):
    command("[ -e once ] && { trap '' TERM; echo $$ > pid; exec sleep 600; }; touch once; echo abc")
    gate.tokens = {"abc"}
    line = (
        f"{program} exec demo --url {gate.url} --stop-on-loss --grace 600 -- sh -c 'echo up; exec sleep 60'"
    )
    with subprocess.Popen(shlex.split(line), stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            gate.tokens = set()
            pid = written_pid(tmp_path / "pid")
            process.terminate()
            assert process.wait(20) == -signal.SIGTERM
        finally:
            process.kill()
    eventually(lambda: not alive(pid))


FAILURES = {
    "raised KeyError": lambda: {}[SECRET],
    "returned something else": SECRET.encode,
    "status 3": {COMMAND: f"echo {SECRET}; echo {SECRET} >&2; exit 3"},
    "not on PATH": {COMMAND: SECRET},
    "printed no token": {COMMAND: f"echo Bearer {SECRET}"},
    "several lines": {COMMAND: f"echo {SECRET}; echo {SECRET}"},
    "printed over 64 KiB": {COMMAND: f"yes {SECRET}"},
    "was killed": {COMMAND: "kill -s KILL 0"},
    "No such file": {FILE: SECRET},
    "Is a directory": {FILE: "/"},
    "with no token": {FILE: os.devnull},
    "file of over 64 KiB": {FILE: "/dev/zero"},
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failing_source_is_an_outage_that_quotes_nothing(serve, setenv, caplog, capfd, cause):
    source, service = FAILURES[cause], serve(REFUSED)
    setenv({} if callable(source) else source)
    client = Client(service.url, token=source if callable(source) else None, timeout=30)
    with pytest.raises(Unavailable, match=cause) as caught:
        client.resolve("demo")
    setenv({"TPU_NAME": "demo", "TPU_WORKER_HOSTNAMES": "a,b"})
    assert (caught.value.code, client.resolve("demo").origin) == ("no_token", "environment")
    assert cause in caplog.text
    assert not sent(service)
    assert "x9x9" not in repr((traceback_of(caught), caplog.text, capfd.readouterr()))


def test_a_failing_source_is_not_asked_for_each_call(dead_url):
    client = Client(dead_url, token=(source := Source(OSError())))
    for _ in range(20):
        with pytest.raises(Unavailable, match="raised OSError"):
            client.list()
    assert source.calls < 5


@pytest.mark.parametrize("status", [401, 502])
@pytest.mark.parametrize("token", [SECRET, jwt(3600, sub="x9x9" * 9)], ids=["opaque", "jwt"])
def test_a_gateway_that_echoes_old_and_new_tokens_shows_neither(serve, status, token):
    new = f"{token[:-4]}x9x9x9"
    forms = [token, new, quote(token, safe=""), token[:24], new.rpartition(".")[0]]
    document = {"code": "unauthenticated", "detail": f"Saw {' '.join(forms)}.", "headers": {new: [token]}}
    body = json.dumps(document).replace("/", r"\/").replace("=", r"\u003d").encode()
    script = Script(REFUSED, reply(status, body, "application/problem+json"))
    client = Client(serve(script).url, token=Source(token, new))
    with pytest.raises(DiscoveryError, match=r"Saw \[token\] \[token\] \[token\] \[token\]") as caught:
        client.resolve("demo")
    shown = repr((client, traceback_of(caught), pickle.dumps(caught.value)))
    assert not re.search("x9x9|s3cr3t|eyJ", shown)


def test_a_pickle_has_the_source_and_not_its_token(serve, command, tmp_path):
    runs, service = command("cat token"), serve(READY)
    (tmp_path / "token").write_text(SECRET)
    (client := Client(service.url, timeout=30)).resolve("demo")
    data = pickle.dumps(client)
    assert b"x9x9" not in data
    pickle.loads(data).resolve("demo")
    assert (sent(service), runs()) == ([SECRET] * 2, 2)


def test_a_pickle_has_no_token_from_the_environment(serve, setenv):
    setenv({"TPU_DISCOVERY_TOKEN": SECRET})
    data = pickle.dumps(Client((service := serve(READY)).url))
    setenv({"TPU_DISCOVERY_TOKEN": "the-copy-s-own"})
    pickle.loads(data).resolve("demo")
    assert (b"x9x9" in data, sent(service)) == (False, ["the-copy-s-own"])


@pytest.mark.parametrize(("host", "count"), [("a-1.us.run.app", 1), ("a.RUN.app.", 1), ("overrun.app", 0)])
def test_cloud_run_gets_the_token_in_its_own_header_too(serve, setenv, host, count):
    setenv({"http_proxy": (proxy := serve(READY)).url})  # so the name is neither looked up nor dialled
    Client(f"http://{host}", token="abc", use_proxy=True).resolve("demo")
    assert sent(proxy) == ["abc"]
    assert proxy.requests[0].count("\r\nX-Serverless-Authorization: Bearer abc\r\n") == count


def test_doctor_says_whose_token_it_is_after_one_run(cli, serve, command, setenv, tmp_path):
    claims = {"iss": "https://issuer.test", "aud": ["tpus"], "sub": "7", "email": "job@example.com"}
    (tmp_path / "token").write_text(token := jwt(0, exp=4102444800, email_verified=True, **claims))
    runs = command("cat token")
    setenv({FILE: "unused"})
    stale = {"scope": "p/a", "freshness": "stale", "error": {"detail": f"Saw {token}."}}
    output = cli("doctor", "demo", "--url", serve(reply(200, {"scopes": [stale]})).url)[1]
    assert f"token: It comes from {COMMAND}." in output
    assert "the issuer 'https://issuer.test', the audience ['tpus'], the caller 'job@example.com'" in output
    assert "It expires at 2100-01-01T00:00:00Z." in output
    assert f"ignored: {FILE}, since {COMMAND} is set." in output
    assert ("Saw [hidden]." in output, "eyJ" in output, runs()) == (True, False, 1)


def test_doctor_explains_a_failing_source_and_still_checks_the_replicas(cli, gate, command):
    command(f"echo {SECRET}; false")
    status, output, errors = cli("doctor", "demo", "--url", gate.url)
    assert re.search(rf"error +token: No token for the service: {COMMAND} exited with status 1", output)
    assert (status, f"Correct {COMMAND}" in output, "x9x9" in output + errors) == (6, True, False)

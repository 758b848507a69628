"""`targets` prints this API's answer as it is, or nothing."""

import json
import os
import subprocess

import pytest

from tests.client.stand_ins import FRESH, STALE, problem, reply

BODIES = {
    "prometheus": '[{"targets": ["192.0.2.9:9100"],\t"labels": {"a": "é"}}]\n',
    "ansible": '{"_meta": {"hostvars": {"demo-0": {"ansible_host": "192.0.2.9"}}}}',
    "ssh-config": "# tpu-discovery\n\nHost demo-0\n\tHostName 192.0.2.9\n",
}


def rendered(kind, headers=FRESH):
    return reply(200, BODIES[kind].encode(), headers=headers)


@pytest.mark.parametrize("kind", BODIES)
def test_the_answer_is_printed_as_it_is(cli, serve, kind):
    assert cli("targets", kind, "--url", serve(rendered(kind)).url) == (0, BODIES[kind], "")


def test_flags_reach_the_service(cli, serve):
    service = serve(rendered("ssh-config"))
    filters = "--status ready --zone z --project p --namespace n --source s --accelerator-type t --label a=b"
    cli(*f"targets ssh-config --url {service.url} {filters} --network external --port 2 --user a@b".split())
    assert service.targets == [
        "/targets/ssh-config?status=ready&zone=z&project=p&namespace=n&source=s&accelerator_type=t"
        "&label=a%3Db&network=external&port=2&user=a%40b"
    ]


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(
    "behaviour",
    [
        reply(200, b"<html>Sign in</html>\n", "text/html", FRESH),
        reply(200, b"", headers=FRESH),
        reply(200, b"\xff\n", headers=FRESH),
        reply(200, b"# tpu-discovery-other\n", headers=FRESH),
        reply(200, b"# tpu-discovery\nHost de", headers=FRESH),
        reply(200, [{"targets": "a"}], headers=FRESH),
        reply(200, {"_meta": {"hostvars": {"a": 1}}}, headers=FRESH),
        reply(200, []),
        reply(404, b"# tpu-discovery\n", "text/plain"),
        problem(503, "unavailable"),
    ],
    ids=range(10),
)
def test_nothing_else_is_printed(cli, serve, kind, behaviour):
    assert cli("targets", kind, "--url", serve(behaviour).url)[:2] == (6, "")


@pytest.mark.parametrize("kind", BODIES)
def test_a_look_alike_is_passed_over_for_the_next_replica(cli, serve, kind):
    other, real = serve(rendered(kind, {})), serve(rendered(kind))
    assert cli("targets", kind, "--url", f"{other.url},{real.url}")[:2] == (0, BODIES[kind])
    assert len(real.requests) == 1


def test_a_stale_answer_warns_beside_the_file(cli, serve):
    status, output, errors = cli("targets", "ansible", "--url", serve(rendered("ansible", STALE)).url)
    assert (status, output, "stale" in errors) == (0, BODIES["ansible"], True)


def test_it_speaks_ansibles_script_protocol(cli, serve):
    command = ("targets", "ansible", "--url", serve(rendered("ansible")).url)
    assert cli(*command, "--list") == (0, BODIES["ansible"], "")
    assert json.loads(cli(*command, "--host", "demo-0")[1]) == {"ansible_host": "192.0.2.9"}
    assert cli(*command, "--host", "other")[:2] == (3, "")


@pytest.mark.parametrize(
    "line",
    [
        "nagios",
        "ansible a,",
        "prometheus --user a",
        "prometheus --list",
        "ssh-config --host a",
        "ssh-config --user=",
        "ssh-config --user \udcff",
        "ansible --list --host a",
        "ansible --port 0",
    ],
    ids=ascii,
)
def test_bad_flags_are_refused_without_a_service(cli, line):
    assert cli("targets", *line.split())[:2] == (2, "")


@pytest.mark.parametrize("line", ["targets ansible", "doctor", "completion bash", "--help"])
def test_a_closed_pipe_is_quiet(program, serve, setenv, line):
    setenv({"TPU_DISCOVERY_URL": serve(rendered("ansible")).url})
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run([program, *line.split()], stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (141, b"")

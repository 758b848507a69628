"""Prints the public surface of the package installed beside this Python: the parts named, or else all.

It looks as a user's program would, through imports, `--help`, commands and requests.
"""

import inspect
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from enum import EnumType
from pathlib import Path
from typing import get_origin, is_typeddict
from unittest.mock import Mock

import yaml

import tpu_discovery
from tests.running import COMMAND, Service, eventually, fetch
from tpu_discovery_service.emulator.server import Emulator

MODULES = ["tpu_discovery", "tpu_discovery.jax", "tpu_discovery.tensorflow"]
# What the docs import from other modules, and the members of those that they use.
IN_THE_DOCS = [
    "tpu_discovery._rules.addresses.DEFAULT_PORT",
    "tpu_discovery._rules.addresses.is_host",
    "tpu_discovery._rules.names.is_name",
    "tpu_discovery_service.emulator.server.Emulator",
    "tpu_discovery_service.files.to_text",
    "tpu_discovery_service.flags.Flag",
    "tpu_discovery_service.flags.Values",
    "tpu_discovery_service.flags.existing_file",
    "tpu_discovery_service.fleet.node.Node",
    "tpu_discovery_service.fleet.node.Node.to_tpu",
    "tpu_discovery_service.fleet.scope.Kind",
    "tpu_discovery_service.fleet.scope.Kind.RECORD",
    "tpu_discovery_service.fleet.scope.Reading",
    "tpu_discovery_service.fleet.scope.Scope",
    "tpu_discovery_service.fleet.tpu.Tpu",
    "tpu_discovery_service.fleet.tpu.Worker",
    "tpu_discovery_service.sources.SourceError",
    "tpu_discovery_service.sources.table.SourceType",
]
# These have no flag of `serve`.
OTHER_VARIABLES = {
    "TPU_DISCOVERY_URL": "master train",
    "TPU_DISCOVERY_TOKEN": "master train",
    "TPU_DISCOVERY_CA_FILE": "master train --url https://127.0.0.1:9",
    "TPU_DISCOVERY_API_ENDPOINT": "delete train --project example --zone us-east5-b --dry-run",
}
_PLACE = "--project example --zone us-east5-b"
_CREATE = "--project example --accelerator-type v4-8 --version base --zone"
COMMANDS = [
    "--version",
    "list --json",
    "describe demo-v4-32 --json",
    "master demo-v4-32 --json",
    "endpoints demo-v4-32 --json",
    "hosts demo-v4-32 --json",
    "hosts demo-v7x-32 --json",
    "events --json",
    "report --json",
    "cluster-spec demo-v4-32 --json",
    "wait demo-v4-32 --json",
    "whoami demo-v4-8 --json",
    "env demo-v4-8 --framework jax --json",
    "exec demo-v4-8 --framework jax -- false",
    "exec demo-v4-8 --framework jax --stop-on-loss -- false",
    "exec demo-v4-8 --framework jax -- /dev/null",
    "exec demo-v4-8 --framework jax -- no-such-program",
    "node-pools tpu-pool --pod-spec",
    "targets ssh-config",
    "doctor demo-v4-32 --json",
    "completion bash",
    "master --no-such-flag",
    "master no-such-tpu",
    "master demo-v7x-32",
    "master demo-creating",
    "master demo-unhealthy",
    "wait demo-creating --wait 0.1",
    "master demo-preempted",
    "wait demo-preempted",
    "master demo-v4-32 --generation other",
    "master demo-v4-32 --url http://127.0.0.1:9",
    "TPU_DISCOVERY_TOKEN=wrong master demo-v4-32",
    "run demo-preempted -- true",
    "ssh demo-creating",
    "serve",
    f"create train {_CREATE} us-east5-b --json",
    f"create train {_CREATE} us-east5-b",
    f"create other {_CREATE} out-of-stock",
    f"create other {_CREATE} out-of-quota",
    f"delete train {_PLACE} --yes --json",
    f"delete train {_PLACE} --yes",
    f"create queued {_CREATE} us-east5-b --queued --json",
    f"delete queued {_PLACE} --queued --yes --json",
    "delete train --project denied --zone us-east5-b --yes",
]
_NODE = "projects/demo-project/locations/us-central2-b/nodes"
REQUESTS = [
    *("/tpus", "/tpus/demo-v4-32", "/tpus/demo-v4-32/master", "/tpus/demo-v4-32/endpoints"),
    *("/tpus/demo-v4-32/cluster-spec", "/tpus/demo-v4-32/env?framework=tensorflow&rank=0"),
    *(f"/tpus/demo-multislice/env?framework={framework}&rank=0" for framework in ("jax", "torch")),
    *("/whoami?ip=192.0.2.5", "/node-pools", "/scopes", "/healthz", "/readyz", "/", "/fleet/demo-v4-32"),
    *(f"/targets/{kind}?accelerator_type=v2-8" for kind in ("prometheus", "ansible", "ssh-config")),
    *(f"/v1/{_NODE}/demo-v4-32", f"/v1/{_NODE}/no-such-tpu", "/tpus?no_such_parameter=1"),
    *(f"/tpus/demo-{name}/master" for name in ("v4-33", "creating", "unhealthy", "preempted")),
    "/tpus/demo-v4-32/master?generation=other",
    *("/tpus/demo-v4-32/hosts?format=json", "/tpus/demo-v7x-32/endpoints", "/events", "/report"),
    *("/history", "/queue", "/pools", "/reference", "/health", "/ready"),
]
_ZONE = "projects/example/locations/us-east5-b"
_COMPUTE = "projects/example/zones/us-east5-b"
EMULATOR_REQUESTS = [
    ("POST", f"/emulator/{_ZONE}/nodes/a", {"acceleratorType": "v4-16", "workers": 2, "readyAfter": 1}),
    ("PUT", f"/emulator/{_ZONE}/nodes/a", {"state": "READY"}),
    ("PATCH", f"/emulator/{_ZONE}/nodes/a", {"health": "HEALTHY"}),
    ("POST", f"/emulator/{_ZONE}/nodes/a:preempt", {}),
    ("DELETE", f"/emulator/{_ZONE}/nodes/a", {}),
    ("POST", f"/emulator/{_ZONE}/queuedResources/a", {"nodeCount": 2}),
    ("POST", f"/emulator/{_ZONE}/queuedResources/a:advance", {"state": "ACTIVE"}),
    ("PUT", f"/emulator/{_ZONE}/queuedResources/a", {}),
    ("DELETE", f"/emulator/{_ZONE}/queuedResources/a", {}),
    ("PUT", f"/emulator/{_ZONE}/clusters/a/nodePools/a", {}),
    ("DELETE", f"/emulator/{_ZONE}/clusters/a/nodePools/a", {}),
    ("PUT", "/emulator/machineTypes/a", {"guestCpus": 2}),
    ("POST", f"/emulator/{_COMPUTE}/instances/a", {}),
    ("POST", f"/emulator/{_COMPUTE}/instances/a:repair", {}),
    ("POST", f"/emulator/{_COMPUTE}/instanceGroupManagers/a", {}),
    ("GET", f"/emulator/{_COMPUTE}/instanceGroupManagers/a:instances", {}),
    ("POST", f"/emulator/{_COMPUTE}/instanceGroupManagers/a:preempt", {}),
    ("DELETE", f"/emulator/{_COMPUTE}/instanceGroupManagers/a", {}),
    ("POST", "/emulator/paging", {"by": "offset"}),
    ("POST", "/emulator/operation-time", {"seconds": 1}),
    ("POST", "/emulator/stock-out", {"zone": "us-east5-b", "atOnce": True}),
    ("POST", "/emulator/restock", {"zone": "us-east5-b"}),
    ("POST", "/emulator/fail", {"status": 503}),
    ("POST", "/emulator/delay", {"seconds": 1}),
    ("POST", "/emulator/garble", {"kind": "html"}),
    ("POST", "/emulator/unreachable", {"zones": ["us-east5-b"]}),
    ("POST", "/emulator/page-size", {"size": 1}),
    ("POST", "/emulator/heal", {}),
    ("GET", "/emulator/calls", {}),
]
_DEFAULTS = {
    "COLUMNS": "1000",
    "TPU_DISCOVERY_URL": "http://127.0.0.1:9",
    "TPU_DISCOVERY_API_ENDPOINT": "http://127.0.0.1:9",
    "TPU_DISCOVERY_BIND": "127.0.0.1:0",
}
_TOKEN = "token-for-the-demo"
# A flag or nothing; then its value, or an argument's choices; then its help.
_HELP_ENTRY = re.compile(r"^  (?:-\w(?: \S+)?, )?(--[a-z-]+|(?=\{))( ?\S+)?(.*(?:\n {4,}.*)*)", re.MULTILINE)
_HEADERS = ("Age", "Cache-Status", "ETag", "Retry-After")


def python():
    """Each name's signature, or its value."""
    sys.modules["jax"] = sys.modules["tensorflow"] = frameworks = Mock()
    frameworks.distribute.cluster_resolver.TPUClusterResolver = type("TPUClusterResolver", (), {})
    exported = [f"{module}.{name}" for module in MODULES for name in pkgutil.resolve_name(module).__all__]
    found = {name: _described(pkgutil.resolve_name(name)) for name in (*exported, *IN_THE_DOCS)}
    for name in exported:
        if inspect.isclass(value := pkgutil.resolve_name(name)):
            found |= _methods(name, value)
    # `release` is the emulator's own, and no page shows it.
    cloud = _methods("Emulator.cloud", type(Emulator().cloud))
    found |= _methods("Emulator", Emulator) | {k: v for k, v in cloud.items() if "release" not in k}
    return dict(sorted(found.items()))


def objects():
    """The attributes and base classes of what the library returns and raises."""
    with (
        _demo() as service,
        tpu_discovery.Client(service.url, token=_TOKEN) as client,
        Emulator() as emulator,
    ):
        name = "demo-v4-32"
        made = [client.resolve(name), next(client.watch(name)), client.describe(name), client.list()]
        made += [client.node_pools(), emulator]
    classes = filter(inspect.isclass, (getattr(tpu_discovery, name) for name in tpu_discovery.__all__))
    found = {}
    for each in (*made, *(kind("detail") for kind in classes if issubclass(kind, Exception))):
        bases = type(each).__mro__[1:-1]
        inherited = {name for base in bases if base.__module__ == "builtins" for name in dir(base)}
        words = [name for name in dir(each) if not (name.startswith("_") or name in inherited)]
        words += [f"is {base.__name__}" for base in bases if base is not BaseException]
        found[type(each).__name__] = words + ([f"code {each.code}"] if isinstance(each, Exception) else [])
    return found


def flags():
    """`--json` is a switch, `--port=` takes a value, `--format=grpc` is a choice, `--grace(30)` a default."""
    commands = re.findall(r"^  ([a-z-]+)  ", _run("--help").stdout, re.MULTILINE)
    return {command: _flags(command) for command in commands}


def variables():
    """The commands that read each variable. A bad value shows it: the refusal names the variable."""
    bare = (flag.strip("-=") for flag in _flags("serve") if re.fullmatch(r"--[a-z-]+=?", flag))
    names = (flag.upper().replace("-", "_") for flag in bare)
    probes = [*((f"TPU_DISCOVERY_{name}", "serve") for name in names), *OTHER_VARIABLES.items()]
    found = {}
    for name, line in probes:
        if name in _run(*line.split(), **{name: "bad\N{SECTION SIGN}"}).stderr:
            found.setdefault(line.split()[0], []).append(name)
    with tempfile.TemporaryDirectory() as folder, Emulator() as emulator:  # any text can name a folder
        env = os.environ | {"TPU_DISCOVERY_STATE_DIR": folder}
        with Service("--project", "example", "--api-endpoint", emulator.url, env=env) as service:
            service.await_ready()
        found["serve"] += ["TPU_DISCOVERY_STATE_DIR"] if os.listdir(folder) else []
    return found


def commands():
    """Each command line's exit code, and the members of the JSON that it prints."""
    found = {}
    with _demo() as service, Emulator() as emulator:
        emulator.cloud.stock_out("out-of-stock")
        emulator.cloud.stock_out("out-of-quota", kind="quota")
        emulator.cloud.fail(reason="IAM_PERMISSION_DENIED", project="denied")
        env = {"TPU_DISCOVERY_URL": service.url, "TPU_DISCOVERY_TOKEN": _TOKEN}
        for line in COMMANDS:
            words = line.split()
            own = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
            words += ["--api-endpoint", emulator.url] if words[0] in ("create", "delete") else []
            done = _run(*words, **env | own)
            found[line] = {"exit": done.returncode}
            if done.stdout.startswith("{"):  # `events` prints an object on each line
                found[line]["prints"] = _members(json.JSONDecoder().raw_decode(done.stdout)[0])
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
        line = [COMMAND, "watch", "demo-v4-32", "--json"]
        with subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | env) as watch:
            printed = _members(json.loads(watch.stdout.readline()))
            watch.send_signal(signal.SIGINT)
            watch.wait(30)
        found["watch demo-v4-32 --json, then Ctrl-C"] = {"exit": watch.returncode, "prints": printed}
        with subprocess.Popen([COMMAND, "list"], stdout=subprocess.PIPE, env=os.environ | env) as listing:
            listing.stdout.close()
        found["list, into a closed pipe"] = {"exit": listing.returncode}
    return found


def routes():
    """Each route's parameters: `format=grpc` is a choice, and `format(json)` a default."""
    with _demo() as service:
        document = _get(service, "/openapi.json").json
    return {path: _parameters(item, document) for path, item in document["paths"].items()}


def answers():
    """Each answer's status, type, headers and error code, and the members of its body."""
    with _demo() as service:
        found = {path: _answer(_get(service, path)) for path in REQUESTS}
        return found | {"/tpus, with no token": _answer(service.get("/tpus"))}


def metrics():
    """Each metric's labels."""
    with _demo() as service:
        exposition = _get(service, "/metrics").text
    found = {}
    for name in re.findall(r"^# TYPE (tpu_discovery_\w+)(?<!_created) ", exposition, re.MULTILINE):
        sample = re.search(rf"^{name}(_count)?\{{.*", exposition, re.MULTILINE)
        found[name] = re.findall(r'[{,](\w+)="', sample[0]) if sample else []
    return found


def emulator():
    """The statuses of its control API."""
    with Emulator() as running:
        return {
            f"{method} {path}": fetch(running.url, path, method=method, body=json.dumps(body)).status
            for method, path, body in EMULATOR_REQUESTS
        }


@contextmanager
def _demo():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokens").write_text(_TOKEN)
        with Service("--demo", "--refresh", 0.5, "--token-file", Path(folder, "tokens")) as service:
            eventually(
                lambda: all(each["age"] is not None for each in _get(service, "/scopes").json["scopes"])
            )
            yield service


def _get(service, path):
    return service.get(path, headers={"Authorization": f"Bearer {_TOKEN}"})


def _run(*arguments, **variables):
    env = os.environ | _DEFAULTS | variables
    line = [COMMAND, *arguments]
    return subprocess.run(line, env=env, input="", capture_output=True, text=True, timeout=60, check=False)


def _described(value):
    """A signature without its types, or a number. Of anything else, only that it exists counts."""
    if isinstance(value, int):
        return value
    if isinstance(value, EnumType) or is_typeddict(value) or get_origin(value) or not callable(value):
        return None
    parameters = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def _default(value):
    """A value that can be written as a literal: an enum's name, or for another object its type's name."""
    plain = isinstance(value, str | int | float | tuple | frozenset | type | None)
    return getattr(value, "name", value if plain else type(value).__name__)


def _methods(name, kind):
    """The public ones that the project wrote."""
    return {
        f"{name}.{member}": None if member.startswith("_") else _described(value)
        for member, value in inspect.getmembers(kind, inspect.isroutine)
        if (not member.startswith("_") or member in ("__enter__", "__exit__"))
        and str(getattr(value, "__module__", "")).startswith("tpu_discovery")
    }


def _flags(command):
    words = []
    for flag, value, text in _HELP_ENTRY.findall(_run(command, "--help").stdout):
        if flag not in ("", "--help"):
            words.append(f"{flag}=" if value else flag)
        if choices := re.fullmatch(r" ?\{(.*)\}", value):
            words += [f"{flag}={choice}".lstrip("=") for choice in choices[1].split(",")]
        words += [f"{flag}({default})" for default in re.findall(r"default: (\d[\d.:]*\b)", text)]
    return words


def _parameters(item, document):
    def whole(part):
        if "$ref" not in part:
            return part
        section, name = part["$ref"].split("/")[2:]
        return document["components"][section][name]

    words = []
    for parameter in map(whole, (*item.get("parameters", ()), *item["get"].get("parameters", ()))):
        if parameter["in"] != "path":
            name, schema = parameter["name"], whole(parameter["schema"])
            choices = whole(schema.get("items", schema)).get("enum", ())
            words += [f"{name}={choice}" for choice in choices] or [name]
            words += [f"{name}({schema['default']})"] if "default" in schema else []
    return words


def _answer(reply):
    media_type = reply.headers.get_content_type()
    found = {"head": [reply.status, media_type, *(name for name in _HEADERS if name in reply.headers)]}
    if media_type == "application/problem+json":
        found["head"].append(reply.code)
    return found | ({"body": _members(reply.json)} if media_type.endswith("json") else {})


def _members(value):
    """The JSON type of each member, with None for null. The objects in an array are merged."""
    if isinstance(value, dict):
        return {name: _members(member) for name, member in value.items()}
    if isinstance(value, list):
        if not (value and isinstance(value[0], dict)):
            return "array"
        pairs = [pair for each in value for pair in _members(each).items()]
        return [dict(pairs) | {name: kind for name, kind in pairs if kind}]
    return {str: "string", int: "number", float: "number", bool: "boolean"}.get(type(value))


def _as_yaml(part):
    """A line for each entry, or as few as its details fit on."""
    node = yaml.representer.SafeRepresenter(default_flow_style=True, sort_keys=False).represent_data(part)
    node.flow_style = False
    return textwrap.indent(yaml.serialize(node, Dumper=yaml.SafeDumper, width=96), "  ")


if __name__ == "__main__":
    parts = (python, objects, flags, variables, commands, routes, answers, metrics, emulator)
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"{part.__name__}:\n{_as_yaml(part())}", end="")

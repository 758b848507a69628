"""The OpenAPI document, held against the running service."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import Service


def test_the_document_has_every_route(rig):
    routes = {rule.rule.replace("<", "{").replace(">", "}") for rule in rig.replica.app.url_map.iter_rules()}
    assert routes == rig.get("/openapi.json").json["paths"].keys()


def test_the_document_has_every_parameter(rig):
    document = rig.get("/openapi.json").json
    for path, item in document["paths"].items():
        listed = [*item.get("parameters", []), *item["get"].get("parameters", [])]
        shared = document["components"]["parameters"]
        parameters = [shared[each["$ref"].rpartition("/")[2]] if "$ref" in each else each for each in listed]
        if names := {each["name"] for each in parameters if each["in"] == "query"}:
            refusal = rig.get(re.sub("{.*?}", "train", path) + "?unknown=1").text
            assert set(re.search(r"It takes ([\w, ]*)", refusal)[1].split(", ")) == names


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "flags", [["--phases", "examples"], pytest.param([], marks=pytest.mark.slow)], ids=["examples", "all"]
)
def test_schemathesis_finds_no_fault(tmp_path, flags):
    # A short interval keeps each miss from waiting for its early refresh.
    with Service("--demo", "--refresh", 0.02) as service:
        names = [tpu["name"] for tpu in service.get("/tpus").json["tpus"]]
        settings = Path(__file__).with_name("schemathesis.toml").read_text()
        (tmp_path / "schemathesis.toml").write_text(f"{settings}\n[dictionaries.names]\nvalues = {names}\n")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
        ran = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr

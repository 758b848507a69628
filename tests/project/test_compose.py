import os
from pathlib import Path

import pytest
import yaml

from tests.running import COMMAND, Service, eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
DEMO = SERVICES["demo"]


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_published_on_loopback_only(name):
    assert {port.split(":")[0] for port in SERVICES[name]["ports"]} == {"127.0.0.1"}


def test_its_arguments_serve_the_demo():
    env = {**os.environ, **DEMO.get("environment", {}), "TPU_DISCOVERY_BIND": "127.0.0.1:0"}
    with Service(command=(COMMAND, *DEMO["command"]), bind=None, env=env) as service:
        eventually(lambda: service.get("/readyz").status == 200)
        assert service.get("/tpus/demo-v4-32/master").text.startswith("grpc://")


def test_prometheus_is_given_its_files_and_scrapes_the_demo():
    prometheus = SERVICES["prometheus"]
    flags = dict(flag.split("=") for flag in prometheus["command"])
    mounts = {inside: outside for outside, inside, *_ in (each.split(":") for each in prometheus["volumes"])}
    inside = Path(flags["--config.file"])
    config = yaml.safe_load((DEPLOY / mounts[str(inside)]).read_text())

    assert flags["--storage.tsdb.path"] in mounts  # all else is read-only
    (rules,) = (DEPLOY / mounts[str(inside.with_name(name))] for name in config["rule_files"])
    assert (rules.is_file(), rules.is_symlink()) == (True, False)  # a link would lead out of the mount
    (job,) = config["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"demo:{DEMO['ports'][0].rpartition(':')[2]}"]}]

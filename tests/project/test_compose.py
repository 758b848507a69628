import os
from pathlib import Path

import yaml

from tests.running import COMMAND, Service, eventually

DEMO = yaml.safe_load((Path(__file__).parents[2] / "deploy/compose.yaml").read_text())["services"]["demo"]


def test_the_demo_is_published_on_loopback_only():
    assert {port.split(":")[0] for port in DEMO["ports"]} == {"127.0.0.1"}


def test_its_arguments_serve_the_demo():
    env = {**os.environ, **DEMO.get("environment", {}), "TPU_DISCOVERY_BIND": "127.0.0.1:0"}
    with Service(command=(COMMAND, *DEMO["command"]), bind=None, env=env) as service:
        eventually(lambda: service.get("/readyz").status == 200)
        assert service.get("/tpus/demo-v4-32/master").text.startswith("grpc://")

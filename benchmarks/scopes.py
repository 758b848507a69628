"""50 projects of 10 zones, which are 1,000 scopes, with two TPUs in each zone."""

import time

from tests.running import eventually, fetch
from tpu_discovery_service.emulator.server import Emulator

from .bystander import bystander
from .processes import service
from .rounds import Figures

_PROJECTS = [f"bench-{index}" for index in range(50)]
_ZONES = [f"us-central{index}-a" for index in range(10)]
_SECONDS = 30
_LATENCY = 0.1  # seconds for each call
_UNCACHED = "/tpus/tpu-bench-0-us-central0-a-0/endpoints?max_age={}"


def measure() -> Figures:
    with Emulator() as emulator:
        for project in _PROJECTS:
            for zone in _ZONES:
                for index in range(2):
                    name = f"projects/{project}/locations/{zone}/nodes/tpu-{project}-{zone}-{index}"
                    emulator.cloud.create(name, accelerator_type="v4-32")
        flags = [*(f"--project={each}" for each in _PROJECTS), *(f"--zone={each}" for each in _ZONES)]
        with service(*flags, "--api-endpoint", emulator.grpc_url) as replica:

            def scopes() -> list[dict[str, object]]:
                return fetch(replica.url, "/scopes").json["scopes"]

            def scrape() -> float:
                longest, deadline = 0.0, time.monotonic() + _SECONDS
                while (began := time.monotonic()) < deadline:
                    assert fetch(replica.url, "/metrics").status == 200
                    longest = max(longest, time.monotonic() - began)
                return longest

            emulator.cloud.delay(_LATENCY)
            eventually(lambda: all(scope["freshness"] == "fresh" for scope in scopes()), timeout=120)
            cpu, calls = replica.cpu_seconds(), sum(emulator.cloud.calls().values())
            time.sleep(_SECONDS)
            figures = {
                "idle, % of a core": 100 * (replica.cpu_seconds() - cpu) / _SECONDS,
                "calls a minute": (sum(emulator.cloud.calls().values()) - calls) * 60 / _SECONDS,
            }
            with bystander(replica.url, [_UNCACHED, "/healthz", "/readyz"]) as longest:
                figures["/metrics, scraped without pause, longest, s"] = scrape()
            figures["uncached look-up meanwhile, longest, s"] = longest.pop(_UNCACHED)
            figures |= {f"{path} meanwhile, longest, s": seconds for path, seconds in longest.items()}
            return figures | {
                "oldest listing, s": max(scope["age"] for scope in scopes()),
                "threads": replica.threads(),
                "peak MB": replica.peak_megabytes(),
            }

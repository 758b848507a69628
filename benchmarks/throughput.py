"""Cached look-ups a second, beside Consul and nginx."""

from functools import partial

from tests.running import fetch

from . import fleets, peers, wrk
from .processes import service
from .rounds import Figures, alternate


def measure() -> Figures:
    path = fleets.endpoints_path(0)
    figures = {}
    with fleets.fleet(1, 4) as emulator, service(*fleets.flags(emulator)) as replica:
        body = fetch(replica.url, path).body
        with peers.consul(body) as consul, peers.nginx(body) as nginx:
            urls = {
                "tpu-discovery": replica.url + path,
                "Consul catalog": consul.url + peers.CATALOG,
                "Consul KV": f"{consul.url}{peers.KEY}?raw",
                "nginx": nginx.url + path,
            }
            for kind, reconnect in (("kept alive", False), ("new connections", True)):
                runs = {name: partial(wrk.run, url, reconnect=reconnect) for name, url in urls.items()}
                for name, (rate, p99_ms) in alternate(runs).items():
                    figures |= {f"{kind}, {name}, a second": rate, f"{kind}, {name}, p99 ms": p99_ms}
    return figures

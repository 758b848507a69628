"""A real Prometheus on a free loopback port."""

import re
import subprocess
from urllib.parse import urlencode

import yaml

from tests.interop.machine import tool
from tests.running import eventually, fetch


class Prometheus:
    """Runs with `config`, a dict, for the length of a `with` block. Relative paths in it start at `folder`.

    It scrapes and evaluates each second, unless `config` has a `global` section. It looks for new targets
    only every five seconds, so wait for the first samples with `eventually`.
    """

    def __init__(self, folder, config):
        self._config, self._log = folder / "prometheus.yml", folder / "prometheus.log"
        self._data = folder / "prometheus-data"
        often = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
        self._config.write_text(yaml.safe_dump(often | config))

    def __enter__(self):
        command = [
            tool("prometheus"),
            f"--config.file={self._config}",
            f"--storage.tsdb.path={self._data}",
            "--web.listen-address=127.0.0.1:0",
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            eventually(lambda: "Server is ready" in self.log or self._process.poll() is not None, timeout=120)
            assert self._process.poll() is None, self.log
            listening = eventually(lambda: re.search(r'"Listening on" address=(\S+)', self.log))
            self.url = f"http://{listening[1]}"
            eventually(lambda: fetch(self.url, "/-/ready").status == 200)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def api(self, path, **parameters):
        """The `data` of a call to `/api/v1/PATH`, which must succeed."""
        reply = fetch(self.url, f"/api/v1/{path}?{urlencode(parameters)}")
        assert reply.status == 200, f"{parameters}: {reply.text}"
        return reply.json["data"]

    def query(self, expression):
        """The labels and present value of each series."""
        found = self.api("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

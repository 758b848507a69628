"""The service as a real process, and plain HTTP requests to it."""

import http.client
import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

COMMAND = str(Path(sys.executable).with_name("tpu-discovery"))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        """The error's code, or None for an answer."""
        return self.json["code"] if self.status >= 400 else None

    @property
    def stale(self):
        return int(self.headers["Cache-Status"].rpartition("ttl=")[2]) < 0


def fetch(url, path, *, method="GET", headers=None, body=None, timeout=30):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def eventually(check, timeout=30):
    """Return the first true value of `check()`. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def metric(url, sample):
    """The value of one sample, written as it is in the exposition; 0 if it is absent."""
    lines = fetch(url, "/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{sample} "))


class Service:
    """`tpu-discovery serve` on a free loopback port, for the length of a `with` block."""

    def __init__(self, *flags, env=None, command=(COMMAND, "serve"), bind="127.0.0.1:0", cwd=None):
        arguments = [*command, *(["--bind", bind] if bind else []), *map(str, flags)]
        self.process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=env, cwd=cwd)
        self.lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            eventually(lambda: self.events("listening") or not self._reader.is_alive(), timeout=60)
            assert self.events("listening"), "".join(self.lines)
        except BaseException:
            self.stop()
            raise
        self.url = self.events("listening")[0]["url"]
        return self

    def __exit__(self, *_):
        self.stop()

    def get(self, path, **options):
        return fetch(self.url, path, **options)

    def await_ready(self):
        eventually(lambda: self.get("/readyz").status == 200)

    def events(self, name):
        logged = (json.loads(line) for line in self.lines[:] if line.startswith("{"))
        return [line for line in logged if line.get("event") == name]

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join(10)

    def _read(self):
        with self.process.stderr as stream:
            for line in stream:
                self.lines.append(line)

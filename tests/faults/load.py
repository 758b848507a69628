"""A process that asks for endpoints and records every answer.

It stops when its standard input closes, or at its limit of time or of calls.
"""

import argparse
import functools
import json
import random
import re
import select
import socket
import sys
import time
from urllib.parse import urlsplit

from tpu_discovery import Client, DiscoveryError

from .fleet import NAMES
from .records import NO_REPLY, Answer, Recorder

_MOST_CALLS = 5_000_000
_RAW_RATE = 4000  # calls a second, at most
_CLIENT_GAP = 0.004  # seconds between calls
_TIMEOUT = 5.0
_STATUS = {"not_found": 404, "not_ready": 409, "gone": 410, "unavailable": 503, "upstream_denied": 503}
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)")
_AGE = re.compile(rb"\r\nAge: (\d+)\r\nCache-Status: [^\r]*ttl=(-?)")


class RawCaller:
    """Asks one replica for every name in turn, pipelined on a keep-alive connection."""

    def __init__(self, url):
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._socket = None
        self._buffer = b""
        request = "GET /tpus/{}/endpoints HTTP/1.1\r\nHost: replica\r\nPrefer: wait=0\r\n\r\n"
        self._requests = "".join(map(request.format, NAMES)).encode()

    def call(self, record):
        """Return the pause before the next round."""
        sent, name = time.monotonic(), NAMES[0]
        try:
            self._socket = self._socket or socket.create_connection(self._address, _TIMEOUT)
            self._socket.sendall(self._requests)
            for name in NAMES:
                head, body = self._reply()
                status, age = int(head[9:12]), _AGE.search(head)
                standing = (int(age[1]), bool(age[2])) if age else (None, False)
                endpoints = _endpoints(body) if status == 200 else ()
                record(Answer(sent, time.monotonic(), name, status, *standing, endpoints))
        except OSError:
            record(Answer(sent, time.monotonic(), name, NO_REPLY))
            if self._socket:
                self._socket.close()
            self._socket, self._buffer = None, b""
            return 0.02
        return max(0, sent + len(NAMES) / _RAW_RATE - time.monotonic())

    def _reply(self):
        while (end := self._buffer.find(b"\r\n\r\n")) < 0:
            self._receive()
        head = self._buffer[:end]
        whole = end + 4 + int(_LENGTH.search(head)[1])
        while len(self._buffer) < whole:
            self._receive()
        body, self._buffer = self._buffer[end + 4 : whole], self._buffer[whole:]
        return head, body

    def _receive(self):
        data = self._socket.recv(65536)
        if not data:
            raise ConnectionResetError
        self._buffer += data


class ClientCaller:
    """Asks through the real client, with every replica and no fallback."""

    def __init__(self, urls, seed):
        self._client = Client(urls, timeout=_TIMEOUT, fallback=False)
        self._chance = random.Random(seed)
        self._refused = {}

    def call(self, record):
        # The service holds a 404 or 410 for a refresh, so a name that was just refused gets a rest.
        name = self._chance.choice(NAMES)
        sent = time.monotonic()
        if sent < self._refused.get(name, 0):
            return _CLIENT_GAP
        try:
            found = self._client.resolve(name)
        except DiscoveryError as error:
            record(Answer(sent, time.monotonic(), name, _STATUS.get(error.code, NO_REPLY)))
            if error.code in ("not_found", "gone"):
                self._refused[name] = sent + 3
        else:
            record(Answer(sent, time.monotonic(), name, 200, found.age, found.stale, tuple(found.endpoints)))
        return _CLIENT_GAP


@functools.lru_cache(256)
def _endpoints(body):
    return tuple(json.loads(body)["endpoints"])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output")
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed")
    parser.add_argument("urls", nargs="+", help="one for raw calls, or several for the client")
    args = parser.parse_args()
    caller = RawCaller(args.urls[0]) if len(args.urls) == 1 else ClientCaller(args.urls, args.seed)
    deadline = time.monotonic() + args.seconds
    print("started", flush=True)
    with Recorder(args.output) as recorder:
        while time.monotonic() < deadline and recorder.count < _MOST_CALLS:
            if select.select([sys.stdin], [], [], caller.call(recorder.add))[0]:
                return
    sys.exit("The load reached its limit before the run ended.")


if __name__ == "__main__":
    main()

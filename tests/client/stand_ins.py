"""Small servers on 127.0.0.1 that answer as the service does, or misbehave."""

import contextlib
import itertools
import json
import socket
import threading
import time

ENDPOINTS = ["192.0.2.9:8470", "192.0.2.2:8470"]
FRESH = {"Age": "2", "Cache-Status": "tpu-discovery; hit; ttl=3"}
STALE = {"Age": "42", "Cache-Status": "tpu-discovery; hit; ttl=-30"}


class StandIn:
    """Records each request's head, and answers with `behaviour`: bytes, or `function(connection, stop)`."""

    def __init__(self, behaviour, tls=None):
        self.behaviour = behaviour
        self.requests = []
        self._tls = tls
        self._stop = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    @property
    def targets(self):
        return [request.split(" ")[1] for request in self.requests]

    def close(self):
        self._stop.set()
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._thread.join()
        self._listener.close()

    def _accept(self):
        while True:
            connection, _ = self._listener.accept()
            if self._stop.is_set():
                connection.close()
                return
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, plain):
        with contextlib.suppress(OSError), plain, self._secure(plain) as connection:
            head = b""
            while b"\r\n\r\n" not in head and (data := connection.recv(65536)):
                head += data
            self.requests.append(head.decode("latin-1"))
            if callable(self.behaviour):
                self.behaviour(connection, self._stop)
            else:
                connection.sendall(self.behaviour)

    def _secure(self, plain):
        return self._tls.wrap_socket(plain, server_side=True) if self._tls else plain


def reply(status, body, content_type="application/json", headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Content-Type": content_type, "Content-Length": len(data), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + data


def answer(headers=FRESH, **changes):
    document = {
        "name": "demo",
        "generation": "g1",
        "master": f"grpc://{ENDPOINTS[0]}",
        "endpoints": ENDPOINTS,
        "slices": [{"name": "demo", "worker_count": 2}],
    }
    return reply(200, {**document, **changes}, headers=headers)


def problem(status, code, detail="The cause. The fix.", headers=None, **members):
    document = {"type": "about:blank", "title": code, "status": status, "code": code, "detail": detail}
    return reply(status, {**document, **members}, "application/problem+json", headers)


def tpu(**changes):
    return {
        "name": "demo",
        "source": "cloud-tpu",
        "uid": "u1",
        "project": "p",
        "zone": "us-central2-b",
        "status": "ready",
        "state": "READY",
        "reason": None,
        "accelerator_type": "v4-16",
        "topology": "2x2x2",
        "chips": 8,
        "spot": False,
        "labels": {"team": "vision"},
        "slices": [{"name": "demo", "worker_count": 2}],
        "worker_count": 2,
        **changes,
    }


def described(headers=FRESH, **changes):
    workers = [
        {"rank": n, "slice": 0, "worker": n, "address": address, "port": 8470, "external_address": None}
        for n, address in enumerate(["192.0.2.9", "192.0.2.2"])
    ]
    return reply(200, tpu(**{"workers": workers, **changes}), headers=headers)


def listed(*tpus, unchecked=(), headers=FRESH):
    return reply(200, {"tpus": tpus, "unchecked": unchecked}, headers=headers)


class Script:
    """Keeps connections open, and gives each request the next step: bytes, or a behaviour that ends the
    connection. The last step repeats. `seen` has each request's connection number and head."""

    def __init__(self, *steps):
        self.seen = []
        self.times = []
        self.ended = threading.Semaphore(0)
        self._steps = list(steps)
        self._numbers = itertools.count()

    @property
    def connections(self):
        return [number for number, _ in self.seen]

    def __call__(self, connection, stop):
        number, head = next(self._numbers), None  # the stand-in has read the first request
        with contextlib.suppress(OSError):
            while head != "":
                self.seen.append((number, head))
                self.times.append(time.monotonic())
                step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
                if callable(step):
                    step(connection, stop)
                    break
                connection.sendall(step)
                head = connection.recv(65536).decode()
        self.ended.release()


def hang_up(connection, stop):
    connection.shutdown(socket.SHUT_RDWR)


def hang(connection, stop):
    stop.wait()


def trickle(start, piece):
    """Keep sending until the test is over, so that only a deadline on the whole call can end it."""

    def behaviour(connection, stop):
        connection.sendall(start)
        while not stop.wait(0.02):
            connection.sendall(piece)

    return behaviour

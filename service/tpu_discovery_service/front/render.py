"""Asks Flask for an answer, on a thread, so that hits go on meanwhile."""

import asyncio
import io
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, unquote_to_bytes
from wsgiref.types import WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Response

from .answer import Answer, too_many
from .contract import NOTE, Note
from .policy import Policy
from .request import Request

# Rendering holds the interpreter, so more threads add no speed. A second lets others pass a long rendering.
_THREADS = 2


class Renderer:
    def __init__(self, app: WSGIApplication, policy: Policy) -> None:
        self._app = app
        self._policy = policy
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="render")
        self._probe_thread = ThreadPoolExecutor(1, thread_name_prefix="probe")
        self._open_thread = ThreadPoolExecutor(1, thread_name_prefix="open")
        self._in_flight = {self._threads: 0, self._probe_thread: 0, self._open_thread: 0}
        self._busy = too_many(
            f"{policy.max_renders} other answers are being prepared. Try again in a moment."
        )

    def render(self, request: Request) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        threads = self._lane(request)
        if self._in_flight[threads] >= self._policy.max_renders:
            refused = loop.create_future()
            refused.set_result(self._busy)
            return refused
        self._in_flight[threads] += 1
        note = Note(self._policy.gate.caller(request), self._policy.gate.origin(request))
        job = loop.run_in_executor(threads, self._render, request, note)
        job.add_done_callback(lambda _: self._landed(threads))
        return asyncio.shield(job)  # it stays in the queue, and so in the count, even if its client leaves

    def close(self) -> None:
        for threads in self._in_flight:
            threads.shutdown(wait=False, cancel_futures=True)

    def _lane(self, request: Request) -> ThreadPoolExecutor:
        """What anyone may ask for queues apart, so that strangers cannot crowd out those with a way in."""
        if request.target in self._policy.probes:
            return self._probe_thread
        return self._open_thread if self._policy.gate.is_open(request) else self._threads

    def _landed(self, threads: ThreadPoolExecutor) -> None:
        self._in_flight[threads] -= 1

    def _render(self, request: Request, note: Note) -> Answer:
        response = Response.from_app(self._app, _environ(request) | {NOTE: note}, buffered=True)
        return Answer(response.status_code, response.headers, response.get_data(), note)


def _environ(request: Request) -> WSGIEnvironment:
    """No header is passed on: a view cannot then depend on what the cache key leaves out."""
    path, _, query = request.target.partition(b"?")
    if not path.startswith(b"/"):  # the absolute form, scheme://host/path
        path = b"/" + b"".join(path.split(b"/", 3)[3:])
    return {
        "REQUEST_METHOD": "GET" if request.method == b"HEAD" else request.method.decode(),
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote_to_bytes(path).decode("latin-1"),
        "QUERY_STRING": quote(query, safe=string.punctuation),
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }

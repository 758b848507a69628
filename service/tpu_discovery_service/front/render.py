"""Asks Flask for an answer, on a thread, so that hits go on meanwhile."""

import asyncio
import io
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, unquote_to_bytes
from wsgiref.types import WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Response

from .answer import Answer
from .contract import NOTE, Note
from .request import Request

# Rendering holds the interpreter, so more threads add no speed. These let a probe pass a long rendering.
_THREADS = 3


class Renderer:
    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="render")

    def render(self, request: Request) -> asyncio.Future[Answer]:
        return asyncio.get_running_loop().run_in_executor(self._threads, self._render, request)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _render(self, request: Request) -> Answer:
        note = Note(request.peer, f"http://{request.headers.get(b'host', b'').strip().decode('latin-1')}")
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

"""Runs the emulator's HTTP and gRPC servers in background threads of the calling process."""

import os
import selectors
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import grpc
from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from tpu_discovery import DiscoveryError, InvalidRequest, NotFound
from tpu_discovery._rules.addresses import join_endpoint

from .apis.calls import EmulatedError
from .apis.discovery import discovery_routes
from .apis.transports import error_response, grpc_handlers, rest_routes
from .cloud import Cloud
from .control import control_routes

_Address = tuple[str, int]

_ANY_LOOPBACK_PORT = ("127.0.0.1", 0)
_MAX_BODY_BYTES = 16 * 2**20
_GRPC_THREADS = 256  # started on demand; each delayed call occupies one


class Emulator:
    """Serves `cloud` over REST and gRPC. Do not fork while it runs.

    If it is started again after `stop`, it keeps its ports and its resources.
    """

    def __init__(
        self,
        bind: _Address = _ANY_LOOPBACK_PORT,
        grpc_bind: _Address | None = _ANY_LOOPBACK_PORT,
        *,
        cloud: Cloud | None = None,
    ) -> None:
        self.cloud = cloud or Cloud()
        self._bind = bind
        self._grpc_bind = grpc_bind
        self._running: ExitStack | None = None

    @property
    def url(self) -> str:
        """The base URL of REST, the discovery document and the control API."""
        return _url("http", self._bind)

    @property
    def grpc_url(self) -> str:
        return _url("grpc", self._grpc_bind)

    def start(self) -> Self:
        """Return once it is listening. Raises InvalidRequest if it cannot listen on an address."""
        if self._running:
            return self
        with ExitStack() as running:
            running.callback(self.cloud.release)
            with _bind_errors_explained(self._bind):
                http = _HttpServer(self._bind, _create_app(self.cloud))
            running.callback(http.stop)
            self._bind = (self._bind[0], http.port)
            if self._grpc_bind:
                with _bind_errors_explained(self._grpc_bind):
                    rpc = _GrpcServer(self._grpc_bind, grpc_handlers(self.cloud.dispatcher))
                running.callback(rpc.stop)
                self._grpc_bind = (self._grpc_bind[0], rpc.port)
            self._running = running.pop_all()
        return self

    def stop(self) -> None:
        if self._running:
            self._running.close()
        self._running = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class _HttpServer:
    """Starts serving when it is constructed. Raises OSError if it cannot listen."""

    def __init__(self, address: _Address, app: Flask) -> None:
        # Bind here, because werkzeug exits the process if it finds the port taken.
        with _listen(address) as listening:
            host, self.port = listening.getsockname()[:2]
            self._server = make_server(
                host, self.port, app, threaded=True, request_handler=_QuietHandler, fd=listening.fileno()
            )
        self._server.timeout = 0
        self._stopped, self._stop = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="emulator-http", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._stop:
            self._stop.send(b"x")
        self._thread.join()

    def _serve(self) -> None:
        """Like `serve_forever`, which would notice a stop only at its next poll."""
        with self._server, self._stopped, selectors.DefaultSelector() as selector:
            selector.register(self._server, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while all(key.fileobj is self._server for key, _ in selector.select()):
                self._server.handle_request()


class _GrpcServer:
    """Starts serving when it is constructed. Raises OSError if it cannot listen."""

    def __init__(self, address: _Address, handlers: list[grpc.GenericRpcHandler]) -> None:
        # Try the address first, because gRPC logs a long error and raises one that gives no cause.
        with _listen(address) as trial:
            host = trial.getsockname()[0]
        self._threads = ThreadPoolExecutor(_GRPC_THREADS, "emulator-grpc")
        # By default gRPC would share a port with another emulator, and calls would go to either.
        self._server = grpc.server(self._threads, handlers, options=[("grpc.so_reuseport", 0)])
        try:
            self.port = self._server.add_insecure_port(join_endpoint(host, address[1]))
        except RuntimeError as error:
            raise OSError("gRPC cannot bind it") from error
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()
        self._threads.shutdown()


class _QuietHandler(WSGIRequestHandler):
    def log(self, type: str, message: str, *args: Any) -> None:
        """Log nothing."""


def _listen(address: _Address) -> socket.socket:
    return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)


@contextmanager
def _bind_errors_explained(address: _Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        raise InvalidRequest(
            f"The emulator cannot listen on {join_endpoint(*address)}: {cause}. "
            "Give another address, or port 0 for any free port."
        ) from error


def _url(scheme: str, address: _Address | None) -> str:
    if not (address and address[1]):
        raise RuntimeError(f"The emulator has no {scheme} port. Give it an address, and start it.")
    return f"{scheme}://{join_endpoint(*address)}"


def _create_app(cloud: Cloud) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_BODY_BYTES
    for blueprint in (rest_routes(cloud.dispatcher), discovery_routes(), control_routes(cloud)):
        app.register_blueprint(blueprint)
    app.register_error_handler(EmulatedError, error_response)
    app.register_error_handler(DiscoveryError, _invalid_or_missing)
    app.register_error_handler(HTTPException, _http_error)
    app.register_error_handler(RecursionError, _nested_too_deeply)
    return app


def _invalid_or_missing(error: DiscoveryError) -> tuple[Response, int]:
    return error_response(EmulatedError(404 if isinstance(error, NotFound) else 400, str(error)))


def _nested_too_deeply(_: RecursionError) -> tuple[Response, int]:
    # This is not caught at parsing, since a body that parses can still be too deep to quote in an error.
    return error_response(EmulatedError(400, "The body is nested too deeply. Send a flatter one."))


def _http_error(error: HTTPException) -> tuple[Response, int]:
    methods = sorted(set(getattr(error, "valid_methods", None) or ()) - {"HEAD", "OPTIONS"})
    fix = f"Use {' or '.join(methods)}." if methods else "See docs/emulator.md for the emulator's routes."
    message = f"{request.method} {request.path:.200}: {error.name}. {fix}"
    return error_response(EmulatedError(error.code or 500, message))

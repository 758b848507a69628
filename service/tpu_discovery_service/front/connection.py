"""One client's connection. llhttp parses; this keeps replies in order and bounds bytes and time.

The service only reads, so a request is a head, and any body is dropped.
"""

import asyncio
import heapq
import logging
import math
from dataclasses import dataclass, field
from typing import cast

import httptools

from .answer import problem
from .front import Front, Reply
from .policy import Patience
from .request import CLOSE, KEEP_ALIVE, Request

_log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 * 1024  # URL, headers and body, with those of any requests queued before it
_BODY = frozenset({b"content-length", b"transfer-encoding"})
_ONE_WRITE = 16 * 1024  # a longer body is not copied to join its head


@dataclass
class Connections:
    """What all connections share."""

    front: Front
    patience: Patience
    now: float
    """The loop's time at the last tick, which is exact enough for deadlines."""
    most: int
    secure: bool
    open: set["Connection"] = field(default_factory=set)

    def admit(self, connection: "Connection") -> None:
        """At the limit, make room by closing those nearest to their deadlines: the silent, then the idle.

        To turn newcomers away instead would let silent connections shut out probes.
        """
        if len(self.open) >= self.most:
            for each in heapq.nsmallest(self.most // 100 + 1, self.open, key=lambda each: each.deadline):
                self.open.discard(each)
                each.abort()
        self.open.add(connection)


class Connection(asyncio.Protocol):
    __slots__ = (
        "_all",
        "_blocked",
        "_current",
        "_ending",
        "_headers",
        "_parser",
        "_peer",
        "_queue",
        "_target",
        "_task",
        "_transport",
        "_unanswered",
        "deadline",
    )

    def __init__(self, connections: Connections) -> None:
        self._all = connections
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._unanswered = 0
        self._queue: list[Request] = []
        self._task: asyncio.Task[None] | None = None
        self._blocked = False
        self._ending = False
        self.deadline = connections.now + connections.patience.sending

    def end(self) -> None:
        """Close, after the reply that is being made if there is one."""
        self._ending = True
        if self._task is None:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer: str = (transport.get_extra_info("peername") or [""])[0]
        self._all.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open.discard(self)
        self._parser = None  # it refers back to this object
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        while data and self._parser:
            room = MAX_REQUEST_BYTES - self._unanswered
            if room <= 0:
                self._refuse(f"The request is longer than {MAX_REQUEST_BYTES} bytes. Send a shorter one.")
                return
            part, data = data[:room], data[room:]
            self._unanswered += len(part)
            try:
                self._parser.feed_data(part)
            except httptools.HttpParserUpgrade as offer:  # declined by answering as usual
                data = part[offer.args[0] :] + data
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError:
                self._refuse("The request is not valid HTTP/1.1. Check the URL's scheme and escaping.")

    def eof_received(self) -> bool:
        """A client that has only stopped sending still gets its reply. A waiter that does so has left."""
        if self._task is None or self._may_wait or not self._transport.can_write_eof():
            return False
        (self._queue[-1] if self._queue else self._current).connection = CLOSE
        return True

    @property
    def _may_wait(self) -> bool:
        return any(b"wait=" in request.target for request in (self._current, *self._queue))

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        if self._task is None and self._parser:
            self.deadline = self._all.now + self._all.patience.idle
        self._work()

    # Called by the parser.

    def on_url(self, part: bytes) -> None:
        if not (self._target or self._task or self._blocked):
            self.deadline = self._all.now + self._all.patience.sending
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        earlier = self._headers.get(name)
        self._headers[name] = value if earlier is None else earlier + b", " + value

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser is None:
            return
        # After an offer to upgrade the parser skips no body, which would then pass for the next request.
        if not parser.should_keep_alive() or (parser.should_upgrade() and _BODY & self._headers.keys()):
            connection, self._parser = CLOSE, None
        else:
            connection = KEEP_ALIVE if b"connection" in self._headers else b""
        self._queue.append(
            Request(
                parser.get_method(), self._target, self._headers, self._peer, self._all.secure, connection
            )
        )
        self._target, self._headers = b"", {}
        self._work()

    # Replies, one at a time and in order.

    def _work(self) -> None:
        while self._queue and not (self._task or self._blocked or self._transport.is_closing()):
            request = self._queue.pop(0)
            if not self._queue:
                self._unanswered = 0
            if reply := self._all.front.at_once(request):
                self._send(request, reply)
            else:
                self.deadline = math.inf
                self._current = request
                self._task = asyncio.get_running_loop().create_task(self._answer(request))

    async def _answer(self, request: Request) -> None:
        try:
            reply = await self._all.front.in_time(request)
        except Exception:
            _log.exception("Unexpected error while answering a request")
            failure = problem(500, "internal", "The service failed. Its log has the details.")
            reply = self._all.front.refuse(request, failure)
        self._task = None
        self._send(request, reply)
        self._work()

    def _send(self, request: Request, reply: Reply) -> None:
        head, body = reply
        if self._transport.is_closing():
            return
        if len(body) < _ONE_WRITE:
            self._transport.write(head + body)
        else:
            self._transport.writelines(reply)
        last = self._ending or request.connection is CLOSE
        patience = self._all.patience
        self.deadline = self._all.now + (patience.reading if last or self._blocked else patience.idle)
        if last:
            self._transport.close()

    def _refuse(self, detail: str) -> None:
        """Give up on the connection. Closing with input unread would reset it and lose the refusal."""
        if self._parser is None:  # what follows a last request is ignored
            return
        self._parser = None
        if self._task or self._queue:  # a refusal would be taken for the reply to an earlier request
            self.abort()
            return
        request = Request(b"GET", b"", {}, self._peer, self._all.secure, CLOSE)
        self._transport.writelines(self._all.front.refuse(request, problem(400, "invalid_request", detail)))
        if self._transport.can_write_eof():
            self._transport.write_eof()
        self.deadline = self._all.now + self._all.patience.refused

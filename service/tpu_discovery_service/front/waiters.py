"""Requests that are held until their answer changes. They hold no thread."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from urllib.parse import unquote_to_bytes

from .answer import Answer
from .answers import Answers
from .request import Request

MAX_WAIT = 300
SECONDS = r"[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"

_SECONDS = re.compile(SECONDS.encode())
_CHECKS_AT_A_TIME = 50  # about a millisecond, after which hits get a turn


def without_wait(request: Request) -> tuple[Request, float] | None:
    """The request as the cache knows it, and its `?wait=`. A bad one is left for Flask to refuse."""
    path, _, query = request.target.partition(b"?")
    pairs = query.split(b"&")
    waits = [pair for pair in pairs if pair.startswith(b"wait=")]
    text = unquote_to_bytes(waits[0].removeprefix(b"wait=")) if len(waits) == 1 else b""
    if not _SECONDS.fullmatch(text) or float(text) > MAX_WAIT:
        return None
    pairs.remove(waits[0])
    return replace(request, target=path + b"?" + b"&".join(pairs) if pairs else path), float(text)


@dataclass
class _Group:
    """Those who wait on one answer. They share one check of it, and one rendering of the next."""

    request: Request
    members: dict[asyncio.Future[Answer | None], None] = field(default_factory=dict)
    """In order of arrival."""
    renewal: asyncio.Task[Answer] | None = None


class Waiters:
    """For the event loop's thread alone."""

    def __init__(self, answers: Answers, clock: Callable[[], float]) -> None:
        self.count = 0
        self.released = False
        self._answers = answers
        self._clock = clock
        self._groups: dict[Answer, _Group] = {}
        self._sweep: asyncio.Task[None] | None = None
        self._sweep_wanted = False

    async def next_answer(self, request: Request, answer: Answer, deadline: float) -> Answer | None:
        """The answer that replaces this one, or None at the deadline (in the loop's time) or on release."""
        loop = asyncio.get_running_loop()
        member: asyncio.Future[Answer | None] = loop.create_future()
        group = self._groups.get(answer) or self._groups.setdefault(answer, _Group(request))
        group.members[member] = None
        timer = loop.call_at(deadline, _wake, member, None)
        self.count += 1
        try:
            self._check(answer, group)  # a refresh may have come while the answer was being rendered
            return await member
        finally:
            self.count -= 1
            timer.cancel()
            del group.members[member]
            if not group.members:
                del self._groups[answer]

    def check_all(self) -> None:
        """Wake the waiters whose answer no longer holds."""
        self._sweep_wanted = True
        if self._groups and (self._sweep is None or self._sweep.done()):
            self._sweep = asyncio.get_running_loop().create_task(self._check_in_turns())

    def release(self) -> None:
        self.released = True
        for group in self._groups.values():
            for member in group.members:
                _wake(member, None)

    async def _check_in_turns(self) -> None:
        while self._sweep_wanted:
            self._sweep_wanted = False
            for index, (answer, group) in enumerate(list(self._groups.items()), 1):
                self._check(answer, group)
                if index % _CHECKS_AT_A_TIME == 0:
                    await asyncio.sleep(0)

    def _check(self, answer: Answer, group: _Group) -> None:
        if group.members and group.renewal is None and answer.basis and answer.basis.outdated(self._clock()):
            group.renewal = asyncio.get_running_loop().create_task(self._answers.get(group.request))
            group.renewal.add_done_callback(lambda done: _renewed(group, done))


def _renewed(group: _Group, done: asyncio.Task[Answer]) -> None:
    group.renewal = None
    # After a failure each waiter asks for itself, and reports what it meets.
    answer = None if done.cancelled() or done.exception() else done.result()
    for member in group.members:
        _wake(member, answer)


def _wake(member: asyncio.Future[Answer | None], answer: Answer | None) -> None:
    if not member.done():
        member.set_result(answer)

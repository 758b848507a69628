"""Finds which of a worker's two addresses this machine can reach."""

import errno
import ipaddress
import selectors
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from enum import Enum, auto

PATIENCE = 3.0  # seconds; ssh then waits longer, for the external address
HEAD_START = 0.5  # a round trip to another continent, which a machine in the same room always wins


class Answer(Enum):
    OPEN = auto()
    REFUSED = auto()
    NONE = auto()


def is_routable(address: str) -> bool:
    """Google's external addresses are public. The emulator's are in ranges for documentation."""
    with suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return parsed.is_global or parsed.is_loopback
    return False


def knock(other: str, preferred: str, port: int, head_start: float) -> Mapping[str, Answer]:
    """Dial both at once. Stop when the preferred one is open, or `head_start` seconds after any answer."""
    answers = dict.fromkeys((other, preferred), Answer.NONE)
    deadline = time.monotonic() + PATIENCE
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for address in answers:
            with suppress(OSError):
                family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
                dialling = stack.enter_context(socket.socket(family, kind))
                dialling.setblocking(False)
                if (status := dialling.connect_ex(target)) in (0, errno.EINPROGRESS):
                    selector.register(dialling, selectors.EVENT_WRITE, (address, dialling))
                elif status == errno.ECONNREFUSED:
                    answers[address] = Answer.REFUSED
        while selector.get_map() and answers[preferred] is not Answer.OPEN:
            if not (events := selector.select(deadline - time.monotonic())):
                break
            for key, _mask in events:
                address, dialling = key.data
                selector.unregister(dialling)
                status = dialling.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                answers[address] = {0: Answer.OPEN, errno.ECONNREFUSED: Answer.REFUSED}.get(
                    status, Answer.NONE
                )
                if answers[address] is not Answer.NONE:
                    deadline = min(deadline, time.monotonic() + head_start)
    return answers

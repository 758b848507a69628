"""The signals that end `run`."""

import contextlib
import signal
from collections.abc import Callable, Iterator

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def handled(handler: Callable[[int], object]) -> Iterator[None]:
    """Pass each one to `handler` for the length of the block. One that is ignored, as by nohup, stays so."""
    before = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in _ENDING
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)

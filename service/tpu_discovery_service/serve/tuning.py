"""Settings of the worker's whole process."""

import contextlib
import gc
import logging
import resource
import sys

_log = logging.getLogger(__name__)

_SPARE_FILES = 256  # descriptors kept for upstreams, probes and requests that do not wait


def room_for_waiters(wanted: int) -> int:
    """Raise the file limit as far as is allowed, and return how many of the wanted waiters fit in it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, wanted + _SPARE_FILES):  # macOS refuses an unlimited soft limit
        with contextlib.suppress(ValueError, OSError):
            if limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
    fitting = min(wanted, soft - min(_SPARE_FILES, soft // 2))
    if fitting < wanted:
        fields = {"event": "waiters_limited", "max_waiters": fitting}
        message = "The limit of %d open files leaves room for %d waiters. For more, raise `ulimit -Hn`."
        _log.info(message, soft, fitting, extra={"fields": fields})
    return fitting


def favour_latency() -> None:
    """Keep refreshes and the garbage collector from holding up answers. Call it once all is imported."""
    # The event loop waits this long for the interpreter each time that a refresh holds it.
    sys.setswitchinterval(0.0005)
    # Modules live for ever, so no collection need walk them. The service makes almost no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)

"""Settings of the worker's whole process."""

import contextlib
import gc
import logging
import resource
import sys

_log = logging.getLogger(__name__)

_SPARE_FILES = 256  # descriptors kept for upstreams, probes and requests that do not wait
_MOST_OTHERS = 20_000  # connections beside the waiters'


def make_room(wanted: int) -> tuple[int, int]:
    """Raise the file limit as far as allowed. Return the most waiters, and the most connections in all."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, wanted + _SPARE_FILES):  # macOS refuses an unlimited soft limit
        with contextlib.suppress(ValueError, OSError):
            if limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
    spare = min(_SPARE_FILES, soft // 2)
    fitting = min(wanted, soft - spare)
    if fitting < wanted:
        fields = {"event": "waiters_limited", "max_waiters": fitting}
        message = "The limit of %d open files leaves room for %d waiters. For more, raise `ulimit -Hn`."
        _log.info(message, soft, fitting, extra={"fields": fields})
    return fitting, min(fitting + _MOST_OTHERS, soft - spare // 2)


def favour_latency() -> None:
    """Keep refreshes and the garbage collector from holding up answers. Call it once all is imported."""
    # The event loop waits this long for the interpreter each time that a refresh holds it.
    sys.setswitchinterval(0.0005)
    # Modules live for ever, so no collection need walk them. The service makes almost no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)

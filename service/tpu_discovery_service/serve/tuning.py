"""Settings of the worker's whole process."""

import contextlib
import gc
import logging
import resource
import sys

_log = logging.getLogger(__name__)

_SPARE_FILES = 256  # descriptors kept for upstreams, probes and requests that do not wait
_MOST_OTHERS = 20_000  # connections beside the waiters'
MOST_SCOPES = 1024  # refreshing more than this at the default interval takes too much of the replica's core


def warn_of_scopes(count: int) -> None:
    if count > MOST_SCOPES:
        message = "%d scopes are over the limit of %d, so listings may be late. Leave out --zone, to list "
        message += "each project's zones together, or divide the projects among services."
        _log.warning(message, count, MOST_SCOPES, extra={"fields": {"event": "too_many_scopes"}})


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

"""The errors that the client raises. There is one class for each way in which a caller may react."""

from __future__ import annotations


class DiscoveryError(Exception):
    """A name did not resolve. The message names the cause and the fix.

    `code` is the HTTP API's error code, and `cause` a stable word that may be finer. `parameter` names the
    query parameter at fault, if one is. `problem` is the service's whole answer, with members such as
    `state` and `candidates`; it is empty when the error did not come from the service.
    """

    code = "unavailable"

    def __init__(
        self,
        detail: str,
        *,
        code: str | None = None,
        problem: dict[str, object] | None = None,
        cause: str | None = None,
        parameter: str | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = code or self.code
        self.problem = problem or {}
        self.cause = cause or self.code
        self.parameter = parameter


class InvalidRequest(DiscoveryError, ValueError):
    """A name, option or setting is malformed."""

    code = "invalid_request"


class Denied(DiscoveryError):
    """The caller is not authenticated, or is not allowed to use the service."""

    code = "forbidden"


class NotFound(DiscoveryError):
    """Every scope that could hold the TPU was listed, and none has it."""

    code = "not_found"


class Ambiguous(DiscoveryError):
    """The name is in use in several places, or this machine's rank is unclear."""

    code = "ambiguous"


class NotReady(DiscoveryError):
    """The TPU exists but is not ready, or is unhealthy. Waiting may help."""

    code = "not_ready"


class Gone(DiscoveryError):
    """The TPU was preempted, is being deleted, or was replaced. Waiting does not help."""

    code = "gone"


class Unavailable(DiscoveryError):
    """Neither the service nor the fallback could answer. The TPU may well be running."""

    code = "unavailable"


class Cancelled(BaseException):
    """The call's `cancel` event was set. This says nothing about the TPU or the service.

    Like `asyncio.CancelledError`, it is not an Exception, so that a loop that retries on errors ends too.
    """

    def __init__(self, detail: str = "The call was cancelled: its `cancel` event is set.") -> None:
        super().__init__(detail)


def is_pending(outcome: object) -> bool:
    """Return whether this error says that the name's TPU is yet to come, so that waiting may help."""
    if isinstance(outcome, Ambiguous):
        return outcome.problem.get("transient") is True
    return isinstance(outcome, (NotFound, NotReady))


def reworded(error: DiscoveryError, detail: str) -> DiscoveryError:
    """Return an error that differs only in its message."""
    return type(error)(
        detail, code=error.code, problem=error.problem, cause=error.cause, parameter=error.parameter
    )

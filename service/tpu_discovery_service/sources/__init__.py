"""One module for each upstream. Each lists one scope and translates its errors."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from ..fleet.scope import Failure, Reading, Scope


class SourceError(Exception):
    """The scope could not be listed in full."""

    def __init__(self, detail: str, *, denied: bool = False) -> None:
        self.failure = Failure(" ".join(detail.split()), denied)
        super().__init__(self.failure.detail)


class Source(Protocol):
    @property
    def scope(self) -> Scope: ...

    def read(self, timeout: float) -> Reading:
        """List the whole scope within `timeout` seconds, or raise SourceError. One thread calls this."""


@runtime_checkable
class Watching(Protocol):
    """A source that hears of changes, so that they need not wait for the next interval."""

    def watch(self, changed: Callable[[], None]) -> None:
        """Start watching, and call `changed`, from any thread, whenever `read` has news."""

    def close(self) -> None: ...

"""One module for each upstream. Each lists one scope and translates its errors."""

from typing import Protocol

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

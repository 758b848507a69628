"""How a view tells the front what its answer rests on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

NOTE = "tpu_discovery.note"
"""The key of a request's Note in its WSGI environment."""


@dataclass(frozen=True, slots=True)
class Standing:
    """How an answer stands, in times on the front's clock."""

    since: float | None
    """Age counts from here. None if the answer rests on no listing."""
    stale_at: float
    until: float
    """Time alone will not change the answer, or this standing, before then."""
    miss: bool
    """A newer listing might give a better answer."""


class Basis(Protocol):
    def standing(self, now: float) -> Standing | None:
        """None if the view would now answer otherwise. Cheap: it is asked on every hit."""

    def outdated(self, now: float) -> bool:
        """Whether the view's answer would now differ in more than its wording."""

    def missing(self, now: float) -> bool:
        """Whether the view's answer would now be a miss, this one or another."""

    def ask_early(self) -> Callable[[], bool] | None:
        """Ask for newer listings, and return a test for their arrival, or None if none will come."""


@dataclass
class Note:
    """Filled in while Flask handles a request. An answer with no basis is never kept or shared."""

    caller: str = ""
    """The client's address. A view that reads this or `origin` must give no basis."""
    origin: str = ""
    """The scheme and host by which the client reached the service."""
    route: str = "none"
    basis: Basis | None = None
    standing: Standing | None = None
    """As it was when the view read its data."""
    passing: bool = False
    """The answer is an error that a waiter waits through."""

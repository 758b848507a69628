"""How a view tells the front what its answer rests on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

NOTE = "tpu_discovery.note"
"""The key of a request's Note in its WSGI environment."""

Epoch = Callable[[], Hashable]
"""Gives another value whenever any answer may have changed."""
Asked = frozenset[Any]
"""Scopes, which the front only hands back."""


@dataclass(slots=True)
class Standing:
    """How an answer stands, in times on the front's clock."""

    since: float | None
    """Age counts from here. None if the answer rests on no listing."""
    read_at: float
    """Each listing that the answer rests on was asked for at this time or later."""
    stale_at: float
    until: float
    """Time alone will not change the answer, or this standing, before then."""
    miss: bool
    """A newer listing might give a better answer."""


class EarlyRefresh(Protocol):
    def over(self) -> bool: ...


class Basis(Protocol):
    def standing(self, now: float) -> Standing | None:
        """None if the view would now answer otherwise. Cheap: it is asked on every hit."""

    def outdated(self) -> bool:
        """Whether the view's answer would now differ in more than its wording."""

    @property
    def epoch(self) -> Epoch | None:
        """If there is one, `outdated` cannot change until its value does."""

    def missing(self) -> bool:
        """Whether the view's answer would now be a miss, this one or another."""

    def ask_for_miss(self) -> EarlyRefresh:
        """Ask for newer listings of the scopes that lack the name. They may be refused."""

    def ask_fresh(self, asked: Asked) -> tuple[EarlyRefresh, Asked] | None:
        """Ask for new listings of the scopes that have the name; or, for a miss, of all that could.

        Those already `asked` are left out. None if that leaves none.
        """

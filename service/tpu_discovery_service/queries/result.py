"""The result of a query to a snapshot."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

from ..fleet.listing import ScopeState
from ..fleet.scope import Scope

T_co = TypeVar("T_co", covariant=True)


class Code(StrEnum):
    """From the most permanent to the most transient. A list of names fails with the first that applies."""

    INVALID_REQUEST = "invalid_request"
    AMBIGUOUS = "ambiguous"
    UNORDERED = "unordered"
    GONE = "gone"
    REPLACED = "replaced"
    NOT_FOUND = "not_found"
    UPSTREAM_DENIED = "upstream_denied"
    UNAVAILABLE = "unavailable"
    NOT_READY = "not_ready"
    UNHEALTHY = "unhealthy"


_TRANSIENT = (Code.NOT_FOUND, Code.UPSTREAM_DENIED, Code.UNAVAILABLE, Code.NOT_READY, Code.UNHEALTHY)


@dataclass(frozen=True)
class Refusal:
    """Why there is no answer. It holds no time or age, so that equal listings give equal bytes."""

    code: Code
    detail: str
    name: str | None = None
    members: tuple[tuple[str, object], ...] = ()
    """More members for the error's JSON."""
    cause: str | None = None
    """A stable word that is finer than the code, if there is one."""
    postscript: str = ""
    """The end of the message, such as where the service looked. Suggested names come before it."""

    @property
    def transient(self) -> bool:
        """Whether a wait carries on through it. An ambiguous name says so in a member, for clients too."""
        return self.code in _TRANSIENT or ("transient", True) in self.members


@dataclass(slots=True)  # not frozen, which would double the time of one host's look-up
class Result(Generic[T_co]):
    outcome: T_co | Refusal
    content: Hashable = None
    """A small fingerprint of the outcome. `key` adds the refusal, if there is one."""
    depends_on: Sequence[ScopeState] = ()
    """The scopes that the outcome was read from. The oldest gives its age."""
    missed_in: Sequence[Scope] = ()
    """The scopes where an early refresh might give a better answer."""
    until: float = math.inf
    """When the outcome changes with time alone, other than by a listing turning stale or expiring."""
    by_age: bool = False
    """True if the outcome depends on the listings' ages, so that any refresh may change it."""
    hints: Hashable = None
    """Anything else that the message depends on. A change in this alone wakes no waiter."""
    positions: tuple[int, ...] | None = None
    """`Snapshot.positions(depends_on)`, given in its place where many results share it."""

    @property
    def key(self) -> Hashable:
        return self.content, self.outcome if isinstance(self.outcome, Refusal) else None

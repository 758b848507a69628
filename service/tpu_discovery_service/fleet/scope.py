"""Scopes, and what one attempt to list a scope can yield."""

from dataclasses import dataclass

from .tpu import Tpu


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where TPUs are, or where to look for them. None is anywhere."""

    source: str | None = None
    project: str | None = None
    zone: str | None = None
    namespace: str | None = None

    def holds(self, tpu: Tpu) -> bool:
        return (
            self.source in (None, tpu.source)
            and self.project in (None, tpu.project)
            and self.zone in (None, tpu.zone)
            and self.namespace in (None, tpu.namespace)
        )


@dataclass(frozen=True, kw_only=True)
class Scope:
    """One thing to list: a project's nodes in a zone or in every zone, or an inventory file."""

    name: str
    source: str
    project: str | None = None
    zone: str | None = None
    """None where the scope can hold TPUs of any zone."""
    live: bool = True
    """False for a record of the past, such as a file. A live scope outranks it wherever they overlap."""


@dataclass(frozen=True)
class Reading:
    """All that a scope holds, but for the zones that upstream could not reach."""

    tpus: tuple[Tpu, ...]
    unreachable: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Failure:
    """Why a scope could not be listed. `detail` is one line that names the cause and the fix."""

    detail: str
    denied: bool = False

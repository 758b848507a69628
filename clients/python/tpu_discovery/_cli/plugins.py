"""Finds and loads what other packages add through entry points. Both are slow, so they are done on demand."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from .._errors import DiscoveryError, InvalidRequest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def find(group: str) -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    if sys.version_info >= (3, 10):
        found = entry_points(group=group)
    else:
        found = entry_points().get(group, ())
    return {entry.name: entry for entry in found}


def load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise DiscoveryError(
            f"`{entry.name}` cannot be loaded ({error}). Install its package again."
        ) from error


def needs_full_package(feature: str) -> InvalidRequest:
    return InvalidRequest(
        f"`{feature}` needs the full package. Install tpu-discovery (Python 3.11 or later) "
        "in place of tpu-discovery-client."
    )

"""One page of a long list."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

ROWS = 100


@dataclass(frozen=True)
class Sheet(Generic[T]):
    rows: Sequence[T]
    number: int
    last: int
    skipped: int
    total: int


def sheet(rows: Sequence[T], number: int) -> Sheet[T]:
    """A page past the end is the last one, since the list may shrink under an open tab."""
    last = max(1, math.ceil(len(rows) / ROWS))
    number = min(number, last)
    skipped = (number - 1) * ROWS
    return Sheet(rows[skipped : skipped + ROWS], number, last, skipped, len(rows))

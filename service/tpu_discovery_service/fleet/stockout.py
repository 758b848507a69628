"""Telling a zone that is out of TPUs from a project that is out of quota."""

import re

STOCKOUT = "stockout"

_RESOURCE_EXHAUSTED = 8  # google.rpc.Code, which quota errors share
_CAPACITY = re.compile(
    r"capacity|stock.?out|out of stock|resource_pool_exhausted|(not have|n't have|not) enough resources",
    re.IGNORECASE,
)
# "Insufficient reserved capacity" comes with the same code, and is about the project's reservation.
_THE_PROJECTS_OWN = re.compile(r"quota|reserved capacity|your reservation", re.IGNORECASE)


def is_stockout(code: int, message: str) -> bool:
    """Only where Google says so: an opaque internal error may be a stockout, but is not called one."""
    about_the_zone = _CAPACITY.search(message) and not _THE_PROJECTS_OWN.search(message)
    return code == _RESOURCE_EXHAUSTED and bool(about_the_zone)

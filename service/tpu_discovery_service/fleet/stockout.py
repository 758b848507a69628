"""Telling a zone that is out of TPUs from a project that is out of quota."""

import re

STOCKOUT = "stockout"

_RESOURCE_EXHAUSTED = 8  # google.rpc.Code, which quota errors share
_CAPACITY = re.compile(
    r"capacity|stock.?out|out of stock|resource_pool_exhausted|(not have|n't have|not) enough resources",
    re.IGNORECASE,
)
_RESERVATION = re.compile(
    r"reserved capacity|your reservation|no (matching )?reservation|reservation (\S+ )?(was )?not found",
    re.IGNORECASE,
)
_RESERVATION_CODES = (5, _RESOURCE_EXHAUSTED, 9)  # also NOT_FOUND and FAILED_PRECONDITION


def is_stockout(code: int, message: str, *, reserved: bool = True) -> bool:
    """Only where Google says so: an opaque internal error may be a stockout, but is not called one.

    Google also words a stockout as trouble with a reservation, to a request that asked for none.
    """
    if "quota" in message.lower():
        return False
    if _RESERVATION.search(message):
        return not reserved and code in _RESERVATION_CODES
    return code == _RESOURCE_EXHAUSTED and bool(_CAPACITY.search(message))

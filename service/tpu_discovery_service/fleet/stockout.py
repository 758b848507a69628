"""Telling a zone that is out of TPUs from a project that is out of quota."""

import re

STOCKOUT = "stockout"

_RESOURCE_EXHAUSTED = 8  # google.rpc.Code, which quota errors share
_CAPACITY = re.compile(
    r"capacity|stock.?out|out of stock|(not have|n't have|not) enough resources", re.IGNORECASE
)


def is_stockout(code: int, message: str) -> bool:
    return code == _RESOURCE_EXHAUSTED and bool(_CAPACITY.search(message)) and "quota" not in message.lower()

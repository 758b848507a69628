"""The fleet page's table and totals: filtering, sorting and paging."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

from tpu_discovery import InvalidRequest

from ...fleet.tpu import Ending, Status, Tpu
from ..parameters import Parameters
from . import links
from .search import LONGEST, search

T = TypeVar("T")

ROWS = 100

_COLUMNS = ("name", "status", "type", "chips", "workers", "zone", "created")
_TROUBLE = "trouble"

PARAMETERS = {
    "q": (),
    "status": (_TROUBLE, *Status),
    "zone": (),
    "accelerator_type": (),
    "sort": tuple(sign + column for column in _COLUMNS for sign in ("", "-")),
    "page": (),
}

_MOST_URGENT_FIRST = (Status.GONE, Status.UNHEALTHY, Status.NOT_READY, Status.READY)
_DIGITS = re.compile("[0-9]+")


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: Sequence[T]
    number: int
    last: int
    skipped: int
    total: int


def paginate(rows: Sequence[T], number: int, size: int = ROWS) -> Page[T]:
    """A page past the end is the last one, since the list may shrink under an open tab."""
    last = max(1, math.ceil(len(rows) / size))
    number = min(number, last)
    skipped = (number - 1) * size
    return Page(rows[skipped : skipped + size], number, last, skipped, len(rows))


@dataclass(frozen=True, kw_only=True)
class TableView:
    """The filters, order and page in a URL. Empty means any."""

    q: str
    status: str
    zone: str
    accelerator_type: str
    sort: str
    page: int

    @classmethod
    def of(cls, params: Parameters) -> Self:
        text = params.text("q") or ""
        if len(text) > LONGEST:
            raise InvalidRequest(f"q is too long. Give at most {LONGEST} characters.", parameter="q")
        return cls(
            q=text,
            status=params.choice("status", PARAMETERS["status"]) or "",
            zone=params.text("zone") or "",
            accelerator_type=params.text("accelerator_type") or "",
            sort=params.choice("sort", PARAMETERS["sort"]) or "status",
            page=params.count("page") or 1,
        )

    @property
    def narrowed(self) -> bool:
        return bool(self.q or self.status or self.zone or self.accelerator_type)

    def link(self, **changes: object) -> str:
        """The URL with these changes; on the first page, unless they name another."""
        wanted = vars(replace(self, page=1)) | changes
        usual = {"sort": "status", "page": 1}
        return links.url("/", {name: value for name, value in wanted.items() if value != usual.get(name)})

    def rows(self, tpus: Sequence[Tpu]) -> Page[Tpu]:
        rows = search(list(filter(self._passes, tpus)), self.q)
        rows.sort(key=lambda tpu: (natural(tpu.name), tpu.project or "", tpu.zone or "", tpu.source))
        column = self.sort.lstrip("-")
        if self.sort != "name":
            rows.sort(key=lambda tpu: _key(tpu, column), reverse=self.sort != column)
        return paginate(rows, self.page)

    def _passes(self, tpu: Tpu) -> bool:
        return (
            (in_trouble(tpu) if self.status == _TROUBLE else self.status in ("", tpu.status))
            and self.zone in ("", tpu.zone)
            and self.accelerator_type in ("", tpu.accelerator_type)
        )


def in_trouble(tpu: Tpu) -> bool:
    return tpu.status is not Status.READY and not tpu.finished


def natural(text: str) -> str:
    """A key by which v4-8 comes before v4-32."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), text)


def _key(tpu: Tpu, column: str) -> tuple[int, str]:
    numbers = {"status": _urgency(tpu), "chips": tpu.chips, "workers": len(tpu.workers)}
    if column in numbers:
        return numbers[column] or 0, ""
    texts = {"name": tpu.name, "type": tpu.accelerator_type, "zone": tpu.zone}
    return 0, (tpu.created or "") if column == "created" else natural(texts[column] or "")


def _urgency(tpu: Tpu) -> int:
    """Lowest first. Of those not ready, the ones that are stopped or still waiting come last."""
    expected = tpu.ending is Ending.STOPPED or not (tpu.ending or tpu.by_address or tpu.due)
    rank = len(_MOST_URGENT_FIRST) if tpu.finished else _MOST_URGENT_FIRST.index(tpu.status)
    return 2 * rank + (expected and tpu.status is Status.NOT_READY)


@dataclass(frozen=True)
class Total:
    status: Status
    tpus: int
    chips: int
    unsized: int
    """The TPUs whose chips are not known, and so not counted."""


def totals(tpus: Sequence[Tpu]) -> list[Total]:
    chips: dict[Status, list[int | None]] = {status: [] for status in Status}
    for tpu in tpus:
        chips[tpu.status].append(tpu.chips)
    return [Total(status, len(own), sum(filter(None, own)), own.count(None)) for status, own in chips.items()]


def options(values: Iterable[str | None]) -> list[str]:
    """The values for a menu."""
    return sorted(filter(None, set(values)), key=lambda value: (natural(value), value))

"""Reads the service's history page by page, and follows it through outages and changes of replica."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._errors import InvalidRequest, Unavailable
from .._http.cancelling import raise_if_set
from .._http.failover import Hold
from .._http.options import Options
from .._http.polling import Backoff, lasted
from .._http.responses import EventPage
from .._http.routes import Service
from .._results import Event
from .._rules.names import parse_ref
from .._rules.terminal import printable
from .._rules.times import duration_seconds

_PAGE = 1000  # events
_MOST_IDS = 50_000  # remembered; another replica repeats two minutes of events
# A history that has begun again, as on a new disk, may reuse an id for a later event of the same kind.
# So events that are more seconds apart than this are not repeats.
_SAME_EVENT = 300
_MOST_GAPS = 1000  # kept by a follower
_FURTHEST_BACK = 999_999_999  # seconds; the service takes nine digits
_CAUSES = {
    "before": "the history does not go back that far",
    "down": "the service was not running",
    "outage": "the service could not list them",
    "lost": "the service could not keep its history",
}


class Events(Iterator[Event]):
    """An iterator of events, oldest first, for one thread. Each is a dict."""

    def __init__(
        self, service: Service, query: list[tuple[str, str]], follow: bool, warn: Callable[[str], None]
    ) -> None:
        if follow and "until" in dict(query):
            raise InvalidRequest("A follower goes on for ever, so it takes no until. Leave one of them out.")
        self._service = service
        self._follow = follow
        self._warn = warn
        self._ago = duration_seconds(dict(query).get("since", ""))
        self._query = [each for each in query if self._ago is None or each[0] != "since"]
        self._began = time.monotonic()
        self._cursor: str | None = None
        self._backoff = Backoff(service.cancel)
        self._gaps: dict[tuple[str, str], dict[str, Any]] = {}
        self._events = _without_repeats(self._endless_pages() if follow else self._pages(self._fetch(None)))

    def __next__(self) -> Event:
        raise_if_set(self._service.cancel)  # a page may hold many more
        return next(self._events)

    @property
    def gaps(self) -> list[dict[str, Any]]:
        """The times when the service could not see, so that events may be late or missing."""
        return list(self._gaps.values())

    def _pages(self, page: EventPage) -> Iterator[EventPage]:
        yield page
        while len(page.events) >= _PAGE:
            yield (page := self._fetch(None))

    def _endless_pages(self) -> Iterator[EventPage]:
        """As in `Poll`, only a service that has just answered is asked to hold a request."""
        hold, failing = None, False
        while True:
            self._backoff.sleep()
            sent, blind = time.monotonic(), self._open_gaps()
            try:
                page = self._fetch(hold)
            except Unavailable as error:
                if not failing:
                    self._warn(f"{error} Still trying.")
                hold, failing = None, True
                self._backoff.pause()
                continue
            if page.events or lasted(hold, sent):
                self._backoff.reset()
            elif hold:
                self._backoff.pause()
            hold, failing = Hold(None, self._service.longest_hold), False
            if self._open_gaps() - blind:  # another replica may see what this one cannot
                self._service.pass_over()
                self._backoff.pause()
                hold = None
            yield page

    def _fetch(self, hold: Hold | None) -> EventPage:
        query = [*self._query, ("limit", str(_PAGE))]
        if self._cursor is not None:
            query.append(("after", self._cursor))
        elif self._ago is not None:  # it counts back from the call, however late the first answer comes
            query.append(("since", f"{min(self._ago + time.monotonic() - self._began, _FURTHEST_BACK):.3f}s"))
        page = self._service.events(query, hold, self._backoff)
        self._cursor = page.next
        for gap in page.gaps:
            key = gap["start"], gap["reason"]
            # The end of a `before` gap moves on, as old events are dropped.
            ends = gap["reason"] != "before"
            if key not in self._gaps or (ends and self._gaps[key].get("end") != gap.get("end")):
                self._gaps[key] = gap
                self._warn(gap_warning(gap))
        if self._follow and len(self._gaps) > (most := max(_MOST_GAPS, len(page.gaps))):
            self._gaps = dict(list(self._gaps.items())[-most:])
        return page

    def _open_gaps(self) -> set[tuple[str, str]]:
        return {key for key, gap in self._gaps.items() if gap.get("end") is None}


def subject_query(name: str | Sequence[str] | None, place: Options) -> list[tuple[str, str]]:
    """Return the parameters for these TPUs in this place. No name means every TPU, and not this job's own."""
    if name is None:
        return place.query()
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, Sequence) or not all(isinstance(each, str) for each in names):
        raise InvalidRequest(f"name is {name!r:.80}. Give a name or a list of names.")
    ref = parse_ref(",".join(names))
    return [("name", ref.name), *place.narrowed_to(ref).query()]


def gap_warning(gap: Mapping[str, Any]) -> str:
    period = f"from {gap['start']} to {gap['end']}" if gap.get("end") else f"since {gap['start']}"
    cause = _CAUSES.get(gap["reason"], gap["reason"])
    return printable(f"Events may be missing {period}, for {', '.join(gap['scopes'])}: {cause}.")


def _without_repeats(pages: Iterator[EventPage]) -> Iterator[Event]:
    seen: OrderedDict[str, float] = OrderedDict()
    for page in pages:
        for seconds, event in page.events:
            earlier = seen.get(event["id"])
            if earlier is None or abs(seconds - earlier) > _SAME_EVENT:
                seen[event["id"]] = seconds
                seen.move_to_end(event["id"])
                if len(seen) > _MOST_IDS:
                    seen.popitem(last=False)
                yield event

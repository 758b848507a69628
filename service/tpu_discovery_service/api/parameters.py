"""Reads a request's names and parameters, or raises InvalidRequest with the cause and the fix."""

import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import TypeVar

from flask import request

from tpu_discovery import InvalidRequest
from tpu_discovery._rules.addresses import parse_port
from tpu_discovery._rules.names import check_names, is_name, is_project
from tpu_discovery._rules.times import duration_seconds, unix_seconds

from ..fleet.scope import Place
from ..fleet.tpu import Status
from ..front.request import MAX_WAIT, parse_seconds
from ..queries.list_tpus import Filter
from ..queries.lookup import AddressOptions
from ..sources.table import tpu_source_names

E = TypeVar("E", bound=StrEnum)

_LAST_SECOND = 253_402_300_799  # of the year 9999; a later time could not be written back

PLACE = ("project", "zone", "namespace", "source")
WAITING = ("wait", "fresh")
ADDRESS_OPTIONS = ("network", "port", "allow", "max_age", "generation", "order", *WAITING)
FILTER = (*PLACE, "status", "accelerator_type", "label")


def names(text: str) -> tuple[str, ...]:
    return check_names(text.split(","))


class Parameters:
    """An unknown parameter is an error, since ignoring a misspelt one could return the wrong TPU."""

    def __init__(self, *known: str, given: Mapping[str, list[str]] | None = None) -> None:
        """The parameters are those of Flask's request, unless they are `given`."""
        self._args = request.args.to_dict(flat=False) if given is None else given
        for name in self._args:
            if name not in known:
                takes = f"It takes {', '.join(known)}." if known else "It takes none."
                detail = f"This route has no parameter {name[:80]!r}. {takes}"
                raise InvalidRequest(detail, cause="unknown_parameter", parameter=name[:80])
        # The front removes these when they are valid.
        if "wait" in self._args:
            raise bad_value(
                "wait",
                self.text("wait") or "",
                f"a number of seconds from 0 to {MAX_WAIT}, or a duration such as 1m30s",
            )
        if "fresh" in self._args:
            raise bad_value("fresh", self.text("fresh") or "", "true or false")

    def all(self, name: str) -> list[str]:
        return self._args.get(name, [])

    def text(self, name: str) -> str | None:
        values = self._args.get(name)
        if values and len(values) > 1:
            raise InvalidRequest(f"{name} is given {len(values)} times. Give it once.", parameter=name)
        return values[0] if values else None

    def word(self, name: str) -> str | None:
        value = self.text(name)
        if value is not None and not (is_project if name == "project" else is_name)(value):
            raise bad_value(name, value, "letters, digits and _ . ~ + % -, or leave it out")
        return value

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        value = self.text(name)
        if value is not None and value not in choices:
            raise bad_value(name, value, " or ".join(choices))
        return value

    def members(self, name: str, choices: Collection[E]) -> frozenset[E]:
        """Given as a comma list, or by repeating the parameter."""
        values = [value for given in self.all(name) for value in given.split(",")]
        for value in values:
            if value not in choices:
                raise bad_value(name, value, " or ".join(choices))
        return frozenset(choice for choice in choices if choice in values)

    def port(self, name: str) -> int | None:
        value = self.text(name)
        try:
            return None if value is None else parse_port(value)
        except ValueError:
            raise bad_value(name, value or "", "a whole number from 1 to 65535") from None

    def count(self, name: str) -> int | None:
        value = self.text(name)
        if value is not None and not (value.isascii() and value.isdigit() and len(value) <= 9):
            raise bad_value(name, value, "a whole number with no sign")
        return None if value is None else int(value)

    def seconds(self, name: str) -> float | None:
        value = self.text(name)
        if value is not None and parse_seconds(value) is None:
            raise bad_value(name, value, "a number of seconds, such as 0.5, or a duration such as 1m30s")
        return None if value is None else parse_seconds(value)

    def time(self, name: str, now: float, default: str | None = None) -> float | None:
        """Return Unix seconds, from an RFC 3339 time or one that counts back from `now`."""
        value = default if (given := self.text(name)) is None else given
        if value is None:
            return None
        if (ago := duration_seconds(value)) is not None:  # a bare number might be meant as a year
            return max(0, now - ago)
        seconds = unix_seconds(re.sub(r"(:[0-9.]+) ", r"\1+", value))  # an unescaped + arrives as a space
        if seconds is None:
            raise bad_value(
                name, value, "a time such as 2026-01-02T03:04:05Z, or 90m, 1h or 7d for so long ago"
            )
        return min(max(0, seconds), _LAST_SECOND)

    def names(self) -> frozenset[str]:
        """Given as a comma list in `name`, or by repeating it."""
        given = [name for each in self.all("name") for name in each.split(",")]
        try:
            return frozenset(check_names(list(dict.fromkeys(given))) if given else ())
        except InvalidRequest as error:
            raise InvalidRequest(str(error), parameter="name") from None

    def place(self) -> Place:
        self.choice("source", tpu_source_names())
        return Place(**{name: self.word(name) for name in PLACE})

    def external(self) -> bool:
        return self.choice("network", ("internal", "external")) == "external"

    def by_name(self) -> bool:
        return self.choice("order", ("name",)) is not None

    def options(self) -> AddressOptions:
        return AddressOptions(
            external=self.external(),
            port=self.port("port"),
            allow=self.members("allow", (Status.UNHEALTHY, Status.NOT_READY)),
            max_age=self.seconds("max_age"),
            generation=self.word("generation"),
        )

    def filter(self) -> Filter:
        return Filter(
            place=self.place(),
            statuses=self.members("status", tuple(Status)) or frozenset(Status),
            accelerator_type=self.word("accelerator_type"),
            labels=frozenset(map(_label, self.all("label"))),
        )


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise bad_value("label", text, "KEY=VALUE")
    return key, value


def bad_value(name: str, value: str, expected: str) -> InvalidRequest:
    return InvalidRequest(f"{name}={value[:80]!r} is not valid. Use {expected}.", parameter=name)

"""A flag's value: from the command line, else its variable, else its default."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from tpu_discovery._errors import InvalidRequest

from .command import FLAGS

T = TypeVar("T")


class Options:
    """Each `parse` raises ValueError with the cause; it is reported with the flag or variable at fault."""

    def __init__(self, args: argparse.Namespace, environ: Mapping[str, str]) -> None:
        self._given: dict[str, tuple[str, list[str]]] = {}
        for flag in FLAGS:
            values, text = getattr(args, flag.name.replace("-", "_")), environ.get(flag.variable, "").strip()
            if values is None and text:
                parts = [part.strip() for part in text.split(",")] if flag.repeats else [text]
                self._given[flag.name] = flag.variable, [part for part in parts if part]
            else:
                self._given[flag.name] = f"--{flag.name}", values or [flag.default] * bool(flag.default)

    def all(self, name: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        origin, values = self._given[name]
        return tuple(dict.fromkeys(parsed(origin, value, parse) for value in values))

    def optional(self, name: str, parse: Callable[[str], T]) -> T | None:
        return self.one(name, parse) if self._given[name][1] else None

    def one(self, name: str, parse: Callable[[str], T]) -> T:
        origin, values = self._given[name]
        return parsed(origin, values[-1], parse)

    def switch(self, name: str) -> bool:
        return bool(self.optional(name, _boolean))


def parsed(origin: str, value: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(value)
    except ValueError as error:
        # What precedes an @ in a URL is a password.
        shown = f"...@{value.rpartition('@')[2]}" if "://" in value and "@" in value else value
        raise InvalidRequest(f"{origin} {shown[:200]!r} is not valid: {error}.") from None


def existing_file(text: str) -> Path:
    try:
        Path(text).stat()
    except OSError as error:
        raise ValueError(f"{str(error.strerror).lower()}; check the path") from None
    return Path(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("it must be true or false")
    return text.lower() in ("1", "true", "yes", "on")

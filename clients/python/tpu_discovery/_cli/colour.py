"""Colour for the one word of a line that says how things stand.

A line stays plain text until it is written, so widths are true and outside text is still made safe.
"""

from __future__ import annotations

import os
from typing import TextIO

from .._text import printable

_RED, _GREEN, _YELLOW = 31, 32, 33
_COLOURS = {
    **dict.fromkeys(("ready", "ok"), _GREEN),
    **dict.fromkeys(("not_ready", "unhealthy", "unavailable", "warning"), _YELLOW),
    **dict.fromkeys(("gone", "replaced", "not_found", "error"), _RED),
}


class _Marked(str):
    coloured: str


def marked(before: str, word: str, after: str) -> str:
    """Return the three as one line, whose `word` is coloured on a terminal if it is a status."""
    text = printable(before + word + after)
    if word not in _COLOURS or not text.startswith(before + word):  # making it safe may move the word
        return text
    line = _Marked(text)
    line.coloured = f"{before}\x1b[{_COLOURS[word]}m{word}\x1b[0m{text[len(before + word) :]}"
    return line


def render(line: str, *, in_colour: bool) -> str:
    return line.coloured if in_colour and isinstance(line, _Marked) else printable(line)


def suits(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

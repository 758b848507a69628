"""All output: results on standard output, the rest on standard error, none of it able to steer a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from .._errors import DiscoveryError
from .._text import printable
from . import colour


def show(lines: Iterable[str]) -> None:
    with _writing_result():
        _write(sys.stdout, lines)


def show_file(text: str) -> None:
    """Byte for byte, whatever the locale, unless it goes to a terminal."""
    if sys.stdout is None or sys.stdout.isatty():
        show(text.splitlines())
        return
    with _writing_result():
        rest = memoryview(text.encode())
        while rest:  # an unbuffered stream may take only a part
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.flush()


def show_json(value: object) -> None:
    import json

    show(json.dumps(value, indent=2).split("\n"))


def warn(message: str) -> None:
    tell(f"warning: {message}")


def tell(message: str) -> None:
    kind, colon, rest = message.partition(":")  # such as "error" or "warning"
    try:
        _write(sys.stderr, [colour.marked("tpu-discovery: ", kind, colon + rest)])
    except OSError:
        _discard(sys.stderr)


def redraw(line: str) -> None:
    """Replace the last line of standard error, which must be a terminal. It is cut so as not to wrap."""
    with contextlib.suppress(OSError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        sys.stderr.write(f"\r{printable(line)[: width - 1]}\x1b[K")
        sys.stderr.flush()


def discard_output() -> None:
    _discard(sys.stdout)


@contextlib.contextmanager
def _writing_result() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_output()
        raise DiscoveryError(f"Cannot write the result ({error.strerror}).") from error


def _discard(stream: TextIO) -> None:
    """Python flushes once more as it exits, and would report the same failure."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _write(stream: TextIO | None, lines: Iterable[str]) -> None:
    if stream is None:  # the program was started with this descriptor closed
        return
    in_colour = colour.suits(stream)
    text = "".join(f"{colour.render(line, in_colour=in_colour)}\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()

"""Reads an inventory file as text, without the notices that `2>&1` saves along with gcloud's output."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ...files import open_nonblocking, to_text
from .. import SourceError

SOURCE = "inventory"

MAX_BYTES = 32 * 2**20  # 1,000 TPUs of 64 workers come to 22 MiB as UTF-16 JSON
MAX_LINES = 1_000_000

_LISTING = "the output of `gcloud compute tpus tpu-vm list --zone ZONE --format=json`"
SAVE_AGAIN = f"Save {_LISTING}."
OR_SAVE_AGAIN = f"Or save {_LISTING}."
SAVE_INSTANCES_AGAIN = "Save the whole output of `gcloud compute instances list --format=json`."
SPLIT = "Split it, and repeat its flag for each part."

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CHUNK = re.compile(r".{1,65536}+[^\x1b]*+", re.DOTALL)

# Windows PowerShell puts the program's name before the first line of standard error.
_POWERSHELL = r"(?:gcloud|python3?)(?:\.cmd|\.exe|\.ps1)? :(?: |$)"
_NOTICE_START = (
    rf"{_POWERSHELL}|(?:WARNING|INFO|DEBUG|NOTE):|Updates are available"
    r"|To take a quick anonymous survey|Your active configuration is:|(?:\$ |PS [^>\n]*> )gcloud "
)
_DATA_LINE = (
    r"""[ \t]*+(?:[#{}\]]|\[[ \t]*+(?:$|\{|\][ \t]*$)|-+(?: |$)|\.\.\.$"""
    r"""|["']?[\w<.-]++["']?:(?: |$)|"\w+":|NAME\s|name,)"""
)
_ONE_LINE = r"Listed \d+ items?\.|```\w*$|//.*"  # fences and comments come with text pasted from a page
# A notice starts in the first column, where no string of the data can, and runs until the data resumes.
# A possessive group of lines would take part of the data too on Python 3.11.2, which Debian 12 has.
_NOTICE = re.compile(rf"^(?:(?:{_NOTICE_START})(?s:.*?)(?=\n{_DATA_LINE}|\Z)|{_ONE_LINE})", re.MULTILINE)
_FAILURE = re.compile(
    rf"^(?:(?:{_POWERSHELL})?ERROR:|{_POWERSHELL}The term |[\w/-]+: (?:(?:line )?\d+: )?gcloud: ).*",
    re.MULTILINE,
)
_STATUS = re.compile("PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|INVALID_ARGUMENT|UNAVAILABLE")
_INCOMPLETE = re.compile(r"unreachable|did\s+not\s+(?:respond|succeed)|may\s+be\s+incomplete", re.IGNORECASE)
_TABLE = re.compile(r"\s*+(?=NAME(?:[ \t]+[A-Z_]+\s|: .*\n[A-Z_]+:)|name,\w)")
_FLATTENED = re.compile(r"^[\w.]{0,40}?network_?[Ee]ndpoints[\[.][\w.\[\]]{1,80}+:", re.MULTILINE)
_NOTHING_LISTED = re.compile(rf"^(?:{_POWERSHELL})?Listed 0 items\.", re.MULTILINE)


class InventoryError(Exception):
    """Gives the cause and the fix. It must not quote the file, whose metadata holds keys and scripts."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message)
        self.where = where

    def describe(self, path: Path) -> str:
        return f"{path}, {self.where}: {self}" if self.where else f"{path}: {self}"


@contextmanager
def open_inventory(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file. An OSError or InventoryError in the block becomes a SourceError that names it."""
    try:
        mode = path.stat().st_mode  # checked first, because merely opening a device or a pipe has effects
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise InventoryError(
                f"this is {kind}, not a regular file. Save the listing to a file, and give its path."
            )
        with open_nonblocking(path) as file:
            yield file
    except InventoryError as error:
        raise SourceError(error.describe(path)) from None
    except FileNotFoundError:
        raise SourceError(f"{path}: there is no such file. Check the path.") from None
    except OSError as error:
        raise SourceError(
            f"{path}: the file cannot be read ({error.strerror}). Check the path and permissions."
        ) from None


def read_bytes(file: BinaryIO) -> bytes:
    """Read from the start of the file, past any buffer, so that a second call sees what was written since."""
    if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
        raise InventoryError(f"the file is over {MAX_BYTES >> 20} MiB. {SPLIT}")
    return os.pread(file.fileno(), size, 0)


def listing_text(data: bytes) -> str:
    """Return the JSON or YAML alone. Notices become blank lines, so that line numbers stay right."""
    text = to_text(data).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        cause = "the file is binary or mixes encodings, as when PowerShell's >> adds to a UTF-8 file."
        raise InventoryError(f"{cause} {SAVE_AGAIN}", line_at(text, text.index("\0")))
    if text.count("\n") > MAX_LINES:
        raise InventoryError(f"the file has over {MAX_LINES:,} lines. {SPLIT}")
    # Chunks bound the memory of `sub`, which holds a string for every match.
    text = "".join(_COLOUR.sub("", chunk[0]) for chunk in _CHUNK.finditer(text))
    return _without_notices(text.removesuffix("\x1a"))  # DOS's end-of-file mark


def line_at(text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"line {line}"


def _without_notices(text: str) -> str:
    """Raise InventoryError if gcloud failed, warned of an incomplete listing, or printed another format."""
    if failure := _FAILURE.search(text):
        status = _STATUS.search(failure[0])
        raise InventoryError(
            f"the file holds an error from gcloud{f' ({status[0]})' if status else ''}, not a listing. "
            "Run the command in a terminal, fix what it reports, and save its output again.",
            line_at(text, failure.start()),
        )
    data = _NOTICE.sub(_blank_lines, text)
    if table := _TABLE.match(data):
        cause = "this is gcloud's table or CSV, not the nodes' own fields."
        fix = SAVE_INSTANCES_AGAIN if "MACHINE_TYPE" in data[table.end() :][:300].upper() else SAVE_AGAIN
        raise InventoryError(f"{cause} {fix}", line_at(data, table.end()))
    if flattened := _FLATTENED.search(data):  # it would parse as YAML, giving nodes with no workers
        raise InventoryError(
            f"this is gcloud's flattened output. {SAVE_AGAIN}", line_at(data, flattened.start())
        )
    return "[]" if not data.strip() and _NOTHING_LISTED.search(text) else data


def _blank_lines(notice: re.Match[str]) -> str:
    if _INCOMPLETE.search(notice[0]):
        line = line_at(notice.string, notice.start())
        raise InventoryError(f"gcloud warns that the listing is incomplete. {SAVE_AGAIN}", line)
    return "\n" * notice[0].count("\n")

"""The token file: one bearer token a line, reread when it changes."""

import codecs
import hashlib
import hmac
import logging
import os
import re
from pathlib import Path

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * 1024
_TOKEN = re.compile(r"[A-Za-z0-9._~+/:!$%&*@^?|-][!#-&(-+\--~]*")  # visible ASCII, with no quote or comma


class Tokens:
    """Only hashes are kept. An empty or unreadable file lets no one in."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: bytes | str | None = None
        self._hashes: tuple[bytes, ...] = ()
        self.reread()

    def accepts(self, token: bytes) -> bool:
        """Takes the same time whichever token matches, and however much of one."""
        given = hashlib.sha256(token).digest()
        return sum(hmac.compare_digest(given, known) for known in self._hashes) > 0

    def reread(self) -> None:
        """Reading so small a file costs no more than asking whether it has changed, and misses no edit."""
        try:
            data = _read(self._path)
            seen: bytes | str = hashlib.sha256(data).digest()
        except OSError as error:
            data, seen = b"", str(error.strerror or error)
        if seen == self._seen:
            return
        self._seen = seen
        tokens, bad_lines = _parse(data)
        self._hashes = tuple({hashlib.sha256(token.encode()).digest() for token in tokens})
        self._report(seen if isinstance(seen, str) else "it holds no token", bad_lines)

    def _report(self, cause: str, bad_lines: list[int]) -> None:
        fields = {"fields": {"event": "tokens_read", "count": len(self._hashes)}}
        if bad_lines:
            message = (
                "Ignoring line %s of %s. Write one token a line, in ASCII, with no space, quote or comma."
            )
            _log.warning(message, ", ".join(map(str, bad_lines[:10])), self._path)
        if self._hashes:
            _log.info("Read %d from the token file %s", len(self._hashes), self._path, extra=fields)
        else:
            _log.warning("No token is accepted until %s is put right: %s", self._path, cause, extra=fields)


def _read(path: Path) -> bytes:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        data = file.read(MAX_FILE_BYTES + 1) or b""
    if len(data) > MAX_FILE_BYTES:
        raise OSError(f"it is over {MAX_FILE_BYTES // 1024} KiB")
    return data


def _parse(data: bytes) -> tuple[list[str], list[int]]:
    """The tokens, and the numbers of the lines that are neither a token, a comment nor blank."""
    tokens, bad_lines = [], []
    for number, line in enumerate(re.split(r"\r*\n|\r", _decode(data)), 1):
        text = re.sub(r"(^|\s)#.*", "", line.replace("\ufeff", "").replace("\x1a", "")).strip()
        if _TOKEN.fullmatch(text):
            tokens.append(text)
        elif text:
            bad_lines.append(number)
    return tokens, bad_lines


def _decode(data: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[:2].count(0) == 1:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    return data.decode("utf-8", "replace")

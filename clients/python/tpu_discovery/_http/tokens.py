"""The token that a client sends, and how it is kept out of errors."""

from __future__ import annotations

import base64
import json
import math
import re
import threading
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import quote

from .._errors import DiscoveryError
from .transport import Reply

FIXED = "TPU_DISCOVERY_TOKEN"
COMMAND = "TPU_DISCOVERY_TOKEN_COMMAND"
# TPU_DISCOVERY_TOKEN_FILE has a service's secrets, and is never read.
FILE = "TPU_DISCOVERY_CLIENT_TOKEN_FILE"

_WORD = 8  # a token with fewer characters may also be an ordinary word of a reply
_TELLING = 16  # this many characters of a token are hidden even if the rest was cut off
_JWT = re.compile(r"eyJ[\w-]{8,}\.[\w.-]*", re.ASCII)


class Token(NamedTuple):
    text: str

    def __repr__(self) -> str:
        return "Token([hidden])"

    @property
    def claims(self) -> dict[str, Any]:
        """What a JWT says of itself, which is not verified. Any other token has none."""
        try:
            _, payload, _ = self.text.split(".")
            claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        except (ValueError, RecursionError):
            return {}
        return claims if isinstance(claims, dict) else {}

    @property
    def expiry(self) -> float:
        """In Unix seconds, or infinity if it is not known."""
        exp = self.claims.get("exp")
        return float(exp) if isinstance(exp, (int, float)) and 0 <= exp < 1e11 else math.inf


class Tokens:
    """A token that never changes. The empty one is not sent."""

    def __init__(self, name: str = "token", text: str = "") -> None:
        self.name = name
        self.seen: tuple[str, ...] = (text,) if text else ()

    def get(self, deadline: float, hold: float = 0, cancel: threading.Event | None = None) -> Token | None:
        """Return the token for a request that may be held for `hold` seconds, or raise Unavailable."""
        return Token(self.seen[0]) if self.seen else None

    def processes(self) -> Collection[int]:
        """Return the children of this process that are getting a token."""
        return ()

    def accepted(self) -> None:
        """Note that a token was not refused."""

    def after_refusal(self, refused: Token, deadline: float, cancel: threading.Event | None) -> Token:
        """Return the newest token after a 401, which may be the same. Raise Unavailable if that fails."""
        return refused

    def raise_if_expired(self, refused: Token, refusal: DiscoveryError) -> None:
        """Raise Unavailable if the refusal is the fault of what renews the token."""

    def hidden_in(self, reply: Reply) -> Reply:
        """Return the reply without tokens. A gateway's error may quote the request, and errors get logged."""
        if reply.status < 400 or not self.seen:
            return reply
        try:
            text = json.dumps(json.loads(reply.body))  # each encoder escapes other characters
        except (ValueError, RecursionError):  # nothing is quoted from such a reply
            return reply
        text = _JWT.sub("[token]", text)
        forms = [form for each in self.seen for form in (json.dumps(each)[1:-1], quote(each, safe=""))]
        for form in forms:  # whole ones go first, since two tokens may begin alike
            before = "Bearer " if len(form) < _WORD else ""
            text = text.replace(before + form, f"{before}[token]")
        for form in forms:
            if len(form) > _TELLING:
                text = without_beginnings(text, form, _TELLING, "[token]")
        return reply._replace(body=text.encode())


def without_beginnings(text: str, secret: str, shortest: int, mark: str) -> str:
    """Replace the secret with the mark, and also each beginning of it that has `shortest` characters."""
    kept = []
    while (start := text.find(secret[:shortest])) >= 0:
        size = next(size for size in range(len(secret), 0, -1) if text.startswith(secret[:size], start))
        kept.append(text[:start])
        text = text[start + size :]
    return mark.join([*kept, text])

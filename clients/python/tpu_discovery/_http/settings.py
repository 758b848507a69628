"""The settings for reaching the service. Each comes from its argument, or else from its variable."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Callable, Sequence

from .._errors import InvalidRequest
from .tokens import COMMAND, FILE, FIXED, Tokens
from .transport import BaseUrl, parse_url

DEFAULT_URL = "http://127.0.0.1:8400"


def check_urls(url: str | Sequence[str] | None) -> list[BaseUrl]:
    """Return each replica's URL, without repeats."""
    setting = "url"
    if url is None or url == "":
        setting, url = "TPU_DISCOVERY_URL", os.environ.get("TPU_DISCOVERY_URL", "").strip() or DEFAULT_URL
    if not isinstance(url, Sequence) or not all(isinstance(each, str) for each in url):
        raise InvalidRequest(f"url must be a string such as {DEFAULT_URL}, or a list of them.")
    texts = (url if isinstance(url, str) else ",".join(url)).split(",")
    try:
        urls = [parse_url(text.strip()) for text in texts if text.strip()] or [parse_url("")]
    except ValueError as error:
        raise InvalidRequest(f"{setting} is unusable ({error}). Write it like {DEFAULT_URL}.") from None
    return list(dict.fromkeys(urls))


def token_variables() -> list[str]:
    """Return those that are set. The first counts."""
    return [name for name in (FIXED, COMMAND, FILE) if os.environ.get(name, "").strip()]


def check_token(token: str | Callable[[], str] | None) -> Tokens:
    """Return the client's tokens. No function, file or command is read until a request needs it."""
    setting = "token"
    if token is None:
        setting = next(iter(token_variables()), FIXED)
        token = os.environ.get(setting, "").strip()
    if callable(token) or setting in (COMMAND, FILE):
        from .renewal import RenewedTokens
        from .token_sources import Command, File, Function

        if callable(token):
            return RenewedTokens(Function(token))
        return RenewedTokens(Command(token) if setting == COMMAND else File(token))
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise InvalidRequest(f"{setting} is not a token. Use one word of visible ASCII characters.")
    return _VariableToken(setting, token) if setting == FIXED else Tokens(setting, token)


class _VariableToken(Tokens):
    """The caller never saw this secret, so it stays out of a pickle. The copy reads its own environment."""

    def __reduce__(self) -> tuple[Callable[[None], Tokens], tuple[None]]:
        return check_token, (None,)


def check_ca_file(ca_file: object) -> str | None:
    """Return the file's absolute path. It is loaded now, since a later failure would look like an outage."""
    setting = "ca_file"
    if ca_file is None:
        setting, ca_file = "TPU_DISCOVERY_CA_FILE", os.environ.get("TPU_DISCOVERY_CA_FILE", "").strip()
    if not ca_file:
        return None
    try:
        path = os.path.abspath(ca_file)  # type: ignore[call-overload]
        ssl.create_default_context(cafile=path)
    except (OSError, TypeError, ValueError) as error:
        cause = (
            error.strerror
            if isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
            else "not PEM"
        )
        raise InvalidRequest(
            f"{setting} {ca_file!r} is unusable ({cause}). Give a file of PEM certificates."
        ) from None
    return str(path)

"""The refusals of the pages for people. They stand alone, since the stylesheet is refused too."""

import base64
import hashlib
import html

from .response import CacheInfo, Response

_STYLE = "body{max-width:34rem;margin:15vh auto;padding:0 1rem;font:16px/1.5 system-ui,sans-serif}"
_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_HASH}'; base-uri 'none'; frame-ancestors 'none'"
_WORDS = {
    401: (
        "Sign in",
        "The token is missing or wrong. <a href>Reload this page</a>, and the browser asks for a user name "
        "and a password. Type any user name, and <strong>the token as the password</strong>.</p><p>"
        "A token is a line of the service's <code>--token-file</code>. Ask whoever runs the service for one.",
    ),
    403: (
        "Not allowed",
        "Your address is in no <code>--allow-network</code> of this service. Connect from one that is. "
        "Behind a proxy, the service needs <code>--trusted-proxy</code> too.",
    ),
}


def refusal_page(status: int, *headers: tuple[str, str], detail: str | None = None) -> Response:
    title, words = _WORDS.get(status, ("Try again", ""))
    words = html.escape(detail) if detail else words
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title} · tpu-discovery</title><style>{_STYLE}</style><h1>{title}</h1><p>{words}</p>\n"
    )
    own = ("Content-Type", "text/html; charset=utf-8"), ("Content-Security-Policy", _POLICY)
    return Response(status, (*own, *headers), page.encode(), CacheInfo())

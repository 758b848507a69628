"""Renders templates. They escape everything, and are served under a strict content security policy."""

import functools

from flask import Response
from jinja2 import Environment, PackageLoader, StrictUndefined

from tpu_discovery import __version__

from ...fleet.scope import Place
from ..history import timestamp
from . import changes, links, table, words

_HEADERS = (
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("Referrer-Policy", "no-referrer"),
)


def render(template: str, status: int = 200, /, **values: object) -> Response:
    text = _templates().get_template(template).render(values)
    return Response(text.encode(errors="replace"), status, _HEADERS, mimetype="text/html")


@functools.cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(version=__version__, links=links, Place=Place, scopes=())
    templates.filters.update(
        number="{:,}".format,
        timestamp=timestamp,
        words=words.spaced,
        why=words.why,
        duration=words.duration,
        recent=changes.recent,
        options=table.options,
    )
    return templates

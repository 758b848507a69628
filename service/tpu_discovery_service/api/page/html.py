"""Turns a template into a response, with everything escaped and a strict content security policy."""

from flask import Response
from jinja2 import Environment, PackageLoader, StrictUndefined

from tpu_discovery._version import __version__

from ...fleet.scope import Place
from . import links

_HEADERS = (
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("Referrer-Policy", "no-referrer"),
)


class Pages:
    def __init__(self) -> None:
        self._templates = Environment(
            loader=PackageLoader(__name__.rpartition(".")[0]),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.globals.update(version=__version__, links=links, Place=Place)
        self._templates.filters.update(number="{:,}".format, words=lambda code: code.replace("_", " "))

    def render(self, template: str, status: int = 200, /, **values: object) -> Response:
        text = self._templates.get_template(template).render(values)
        return Response(text.encode(errors="replace"), status, _HEADERS, mimetype="text/html")

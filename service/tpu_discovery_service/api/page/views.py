"""The pages' routes."""

import functools
from importlib import resources

from flask import Blueprint, Response, abort

from ...cache.refresher import Refresher
from ..basis import ask
from ..operations import openapi_document
from ..problems import Refused, explain
from ..query import PLACE, Query, names
from . import detail, overview, reference, table
from .html import Pages
from .questions import Fleet, One, about_fleet, about_one

_ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}


def blueprint(refresher: Refresher) -> Blueprint:
    routes = Blueprint("page", __name__)
    pages, history = Pages(), refresher.history
    contents = functools.cache(lambda: reference.contents(openapi_document()))

    @routes.get("/")
    def fleet() -> Response:
        choice = table.Choice.of(Query(*table.PARAMETERS))
        found = ask(refresher, lambda snapshot, now: about_fleet(snapshot, now, history.events))
        return _fleet_page(pages, found, choice)

    @routes.get("/fleet/<name>")
    def tpu(name: str) -> Response:
        query = Query(*PLACE, "page")
        wanted, place, number = names(name), query.place(), query.count("page") or 1
        found = ask(refresher, lambda snapshot, now: about_one(snapshot, now, history.events, wanted, place))
        return _tpu_page(pages, found, number)

    @routes.get("/reference")
    def api_reference() -> Response:
        return pages.render("reference.html", api=contents())

    @routes.get("/static/<file>")
    def asset(file: str) -> Response:
        if file not in _ASSETS:
            abort(404)
        return Response((resources.files(__package__) / "static" / file).read_bytes(), mimetype=_ASSETS[file])

    return routes


def _fleet_page(pages: Pages, fleet: Fleet, choice: table.Choice) -> Response:
    tpus = fleet.tpus()
    unknown = not tpus and fleet.incomplete
    return pages.render(
        "fleet.html",
        503 if unknown else 200,
        scopes=fleet.scopes,
        counts=fleet.counts(),
        events=fleet.events,
        unknown=unknown,
        totals=overview.totals(tpus),
        zones=overview.options((tpu.zone for tpu in tpus), choice.zone),
        types=overview.options((tpu.accelerator_type for tpu in tpus), choice.accelerator_type),
        choice=choice,
        rows=choice.rows(tpus),
    )


def _tpu_page(pages: Pages, one: One, number: int) -> Response:
    shared = {"name": one.name, "scopes": one.scopes, "events": one.events}
    if isinstance(one.outcome, Refused):
        status, words, members = explain(one.outcome)
        code = one.outcome.refusal.code
        return pages.render("refusal.html", status, code=code, words=words, members=members, **shared)
    return pages.render("tpu.html", tpu=detail.of(one.outcome, one.place, number), **shared)

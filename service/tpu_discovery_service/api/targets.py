"""The routes under /targets."""

import re
from functools import partial

from flask import Blueprint, Response, jsonify

from tpu_discovery._errors import InvalidRequest

from ..cache.refresher import Refresher
from ..fleet.targets import Targets, targets
from . import target_formats
from .basis import ask
from .query import FILTER, HOLD, Query
from .tpus import text

_OPTIONS = (*FILTER, "network", "port", *HOLD)


def blueprint(refresher: Refresher) -> Blueprint:
    routes = Blueprint("targets", __name__, url_prefix="/targets")

    def workers(query: Query) -> Targets:
        wanted, external = query.filter(), query.external()
        return ask(refresher, partial(targets, wanted=wanted, external=external))()

    @routes.get("/prometheus")
    def prometheus() -> Response:
        query = Query(*_OPTIONS)
        port = query.port("port")
        return jsonify(target_formats.prometheus(workers(query), port))

    @routes.get("/ansible")
    def ansible() -> Response:
        query = Query(*_OPTIONS, "user")
        port, user = query.port("port"), _user(query)
        return jsonify(target_formats.ansible(workers(query), port, user))

    @routes.get("/ssh-config")
    def ssh_config() -> Response:
        query = Query(*_OPTIONS, "user")
        port, user = query.port("port"), _user(query)
        return text(*target_formats.ssh_config(workers(query), port, user))

    return routes


def _user(query: Query) -> str | None:
    user = query.text("user")
    if user is not None and not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", user):
        raise InvalidRequest(
            f"user={user[:80]!r} is not valid. Use up to 64 letters, digits and signs _ . @ -"
        )
    return user

"""The routes about the service itself. The front keeps none of their answers."""

import functools
from importlib import resources

import yaml
from flask import Blueprint, Response, jsonify
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from tpu_discovery._version import __version__

from ..cache.refresher import Refresher
from ..fleet.listing import ScopeState
from ..fleet.refusals import trouble
from ..fleet.scope import Kind
from ..fleet.snapshot import Snapshot
from .problems import problem
from .query import Query
from .tpus import text

_BESIDE_TPUS = (Kind.REQUESTS, Kind.NODE_POOLS)  # a replica that has only these resolves nothing


def blueprint(refresher: Refresher, registry: CollectorRegistry) -> Blueprint:
    routes = Blueprint("operations", __name__)
    store = refresher.store
    document = functools.cache(openapi_document)

    @routes.get("/scopes")
    def scopes() -> Response:
        Query()
        snapshot, now = store.snapshot, store.clock()
        return jsonify(scopes=[_scope(snapshot, state, now) for state in snapshot.states])

    @routes.get("/healthz")
    def healthz() -> Response:
        if not refresher.healthy:
            return problem(503, "unavailable", "A refresh has stopped. Restart the service.")
        return text("ok")

    @routes.get("/readyz")
    def readyz() -> Response:
        states = list(store.snapshot.states)
        states = [state for state in states if state.scope.kind not in _BESIDE_TPUS] or states
        if any(state.loaded for state in states):
            return text("ok")
        # Anyone may ask this, so it names no project.
        return problem(503, trouble(states[0])[0], "No listing has loaded yet. /scopes and the log say why.")

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.get("/openapi.json")
    def openapi() -> Response:
        return jsonify(document())

    return routes


def _scope(snapshot: Snapshot, state: ScopeState, now: float) -> dict[str, object]:
    listing = state.listing
    freshness = snapshot.freshness(state, now)
    code, detail = trouble(state)
    return {
        "scope": state.scope.name,
        "source": state.scope.source,
        "project": state.scope.project,
        "zone": state.scope.zone,
        "freshness": freshness,
        "age": listing and round(now - listing.started, 3),
        "count": listing and listing.count,
        "error": None if freshness == "fresh" else {"code": code, "detail": detail},
    }


def openapi_document() -> object:
    document = yaml.safe_load(resources.files(__package__).joinpath("openapi.yaml").read_text("utf-8"))
    document["info"]["version"] = __version__
    return document

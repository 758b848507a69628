"""Every error, as RFC 9457 JSON."""

import re
from collections.abc import Sequence

from flask import Flask, Response, current_app, request
from rapidfuzz import process
from rapidfuzz.distance import OSA
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from tpu_discovery import InvalidRequest

from ..fleet.listing import ScopeState
from ..front.response import OUTSIDE_PREFIX, PROBLEM_TYPE, Headers, problem_body
from ..queries.result import Code, Refusal

_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.NOT_FOUND: 404,
    Code.AMBIGUOUS: 409,
    Code.UNORDERED: 409,
    Code.NOT_READY: 409,
    Code.UNHEALTHY: 409,
    Code.REPLACED: 409,
    Code.GONE: 410,
    Code.UNAVAILABLE: 503,
    Code.UPSTREAM_DENIED: 503,
}
_WORTH_RETRYING = (Code.NOT_READY, Code.UNHEALTHY, Code.UNAVAILABLE)
_MOST_NEAR_MATCHES = 3

RETRY_AFTER = "RETRY_AFTER"
"""The key in Flask's config for that header's value."""


class Refused(Exception):
    def __init__(self, refusal: Refusal, states: Sequence[ScopeState]) -> None:
        self.refusal = refusal
        self.states = states


def handle_errors(app: Flask) -> None:
    app.register_error_handler(Refused, _refused)
    app.register_error_handler(InvalidRequest, _refused)
    app.register_error_handler(HTTPException, _from_flask)


def problem(status: int, code: str, detail: str, cause: str | None = None) -> Response:
    return Response(problem_body(status, code, detail, cause), status, content_type=PROBLEM_TYPE)


def explain(error: Refused) -> tuple[int, str, dict[str, object]]:
    """Return the error's status, detail and other JSON members."""
    refusal = error.refusal
    detail = refusal.detail
    members = ({"name": refusal.name} if refusal.name else {}) | dict(refusal.members)
    if refusal.code is Code.NOT_FOUND and refusal.name:
        members["near_matches"] = near = _near_matches(refusal.name, error.states)
        if near:
            detail += f" Did you mean {' or '.join(near)}?"
    return _STATUS[refusal.code], f"{detail} {refusal.postscript}".strip(), members


def rendered(error: Refused | InvalidRequest, retry_after: str) -> tuple[int, Headers, bytes]:
    """Return the error's status, headers and body. This works outside a Flask request."""
    headers: Headers = (("Content-Type", PROBLEM_TYPE),)
    if isinstance(error, InvalidRequest):
        at_fault = {"parameter": error.parameter} if error.parameter else {}
        return 400, headers, problem_body(400, "invalid_request", str(error), error.cause, **at_fault)
    status, detail, members = explain(error)
    if error.refusal.code in _WORTH_RETRYING:
        headers += (("Retry-After", retry_after),)
    return status, headers, problem_body(status, error.refusal.code, detail, error.refusal.cause, **members)


def _refused(error: Refused | InvalidRequest) -> Response:
    status, headers, body = rendered(error, current_app.config[RETRY_AFTER])
    return Response(body, status, headers)


def _near_matches(name: str, states: Sequence[ScopeState]) -> list[str]:
    names = {
        other
        for state in states
        if state.listing
        for other in (*state.listing.by_name, *state.listing.groups)
    } - {name}
    matches = process.extract(
        name,
        sorted(names),
        scorer=OSA.normalized_similarity,
        processor=str.lower,
        score_cutoff=0.7,
        limit=_MOST_NEAR_MATCHES,
    )
    return [match for match, _, _ in matches]


def _no_route(prefix: str, path: str) -> str:
    """Released clients tell this from "no such TPU" by its first words."""
    ways = f"Try {prefix}/tpus/NAME/master; {prefix}/openapi.json lists them all."
    if prefix and path.startswith(f"{OUTSIDE_PREFIX}/"):
        return f"There is no route outside {prefix}/ (--path-prefix), and a proxy must not strip it. {ways}"
    return f"There is no route {prefix + path[:200]!r}. {ways}"


def _from_flask(error: HTTPException) -> Response:
    prefix = request.script_root
    # A 404 would tell a script whose $NAME is unset that there is no such TPU.
    if isinstance(error, NotFound) and re.match(r"/tpus/(/|$|[^/]+/[^/]+/)", request.path):
        detail = (
            f"The TPU's name is empty or has a slash. Give the short name, as in {prefix}/tpus/NAME/master."
        )
        return problem(400, "invalid_request", detail)
    if isinstance(error, NotFound):
        return problem(404, "not_found", _no_route(prefix, request.path), "no_route")
    if isinstance(error, MethodNotAllowed):
        response = problem(405, "invalid_request", "The service only reads. Use GET.")
        response.headers["Allow"] = "GET, HEAD"
        return response
    if error.code and error.code < 500:
        return problem(error.code, "invalid_request", f"{error.description} See {prefix}/openapi.json.")
    return problem(500, "internal", "The service failed. Its log has the details.")

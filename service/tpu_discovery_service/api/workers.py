"""The routes by which a host learns which worker it is, and what to hand its framework."""

import ipaddress
from dataclasses import asdict

from flask import Blueprint, Response, jsonify, request

from tpu_discovery import _frameworks
from tpu_discovery._errors import InvalidRequest

from ..cache.refresher import Refresher
from ..fleet.whoami import whoami
from .basis import ask, note
from .query import PLACE, TERMS, Query
from .tpus import resolve

_MOST_ADDRESSES = 16
_PORTS = ("coordinator_port", "megascale_port")


def blueprint(refresher: Refresher) -> Blueprint:
    routes = Blueprint("workers", __name__)

    @routes.get("/whoami")
    def get_whoami() -> Response:
        place = Query(*PLACE, "ip").place()
        addresses = _addresses(request.args.getlist("ip") or [note().caller])
        found = ask(refresher, lambda snapshot, now: whoami(snapshot, now, addresses, place), keep=False)
        return jsonify(asdict(found))

    @routes.get("/tpus/<name>/env")
    def env(name: str) -> Response:
        query = Query(*PLACE, *TERMS, "framework", "rank", "format", *_PORTS)
        framework = query.choice("framework", _frameworks.FRAMEWORKS)
        if framework is None:
            raise InvalidRequest(f"Give framework={' or '.join(_frameworks.FRAMEWORKS)}.")
        rank, form = query.count("rank"), query.choice("format", ("json", "shell"))
        ports = {option: query.port(option) for option in _PORTS}
        selection, endpoints = resolve(refresher, name, query)
        if rank is None and len(endpoints) > 1:
            raise InvalidRequest(f"Give rank, from 0 to {len(endpoints) - 1}. /whoami tells a host its own.")
        sizes = [len(tpu.workers) for tpu in selection.slices]
        variables = _frameworks.variables(framework, endpoints, sizes, rank or 0, **ports)
        if form == "shell":
            return Response(_frameworks.shell(variables).rstrip("\n") + "\n", mimetype="text/plain")
        return jsonify(variables)

    return routes


def _addresses(texts: list[str]) -> list[str]:
    if len(texts) > _MOST_ADDRESSES:
        raise InvalidRequest(f"ip is given {len(texts)} times. Give at most {_MOST_ADDRESSES} addresses.")
    return list(dict.fromkeys(map(_address, texts)))


def _address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise InvalidRequest(f"ip={text[:80]!r} is not valid. Use an IPv4 or IPv6 address.") from None
    return str(getattr(address, "ipv4_mapped", None) or address)

"""/whoami and /env, which tell a host which worker it is and what variables its framework needs.

Every host of a job asks in the same second, and each gets a different answer. So a view prepares what they
share, and gives the front a function that makes one host's response without Flask.
"""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
from flask import Blueprint, current_app
from flask import Response as FlaskResponse

from tpu_discovery import InvalidRequest
from tpu_discovery._rules import frameworks
from tpu_discovery._rules.addresses import IPV4

from ..fleet.scope import Place
from ..fleet.snapshot import Snapshot
from ..fleet.tpu import Selection
from ..front.response import CacheInfo, Prefix, Response, json_body
from ..queries import refusals
from ..queries.result import Result
from ..queries.whoami import whoami
from ..refresh.refresher import Refresher
from .parameters import ADDRESS_OPTIONS, PLACE, WAITING, Parameters, bad_value
from .paths import PER_HOST
from .problems import RETRY_AFTER, Refused, rendered
from .revalidation import Query, ask, cache_info
from .tpus import AddressQueries

_MOST_ADDRESSES = 16
_PORTS = ("coordinator_port", "megascale_port")
_JSON = (("Content-Type", "application/json"),)
_TEXT = (("Content-Type", "text/plain; charset=utf-8"),)
_BYTES_PER_WORKER = 400  # memory that a job's variables take, measured and rounded up

# Placeholders for a process's two ids. No address has an @, and neither JSON nor the shell quotes one.
_ID_IN_SLICE, _ID_IN_JOB = b"@s", b"@j"

_ForHost = Callable[[Parameters, str, CacheInfo], Response | None]


def blueprint(refresher: Refresher, queries: AddressQueries) -> Blueprint:
    routes = Blueprint("workers", __name__)

    @routes.get("/whoami")
    def get_whoami() -> FlaskResponse:
        params = Parameters(*PLACE, *WAITING, "ip", "order")
        place, by_name = params.place(), params.by_name()
        ask(refresher, partial(_index_addresses, place=place))
        return _for_each_host(("ip",), partial(_identity, refresher, place, by_name))

    @routes.get("/tpus/<name>/env")
    def env(name: str) -> FlaskResponse:
        params = Parameters(*PLACE, *ADDRESS_OPTIONS, "framework", *PER_HOST, "format", *_PORTS)
        framework = params.choice("framework", frameworks.FRAMEWORKS)
        if framework is None:
            raise InvalidRequest(
                f"Give framework={' or '.join(frameworks.FRAMEWORKS)}.", parameter="framework"
            )
        form = params.choice("format", ("json", "shell"))
        ports = {option: params.port(option) for option in _PORTS}
        _for_each_host(PER_HOST, _refuse_bad_parameters)  # used if the TPU does not resolve
        selection, endpoints = queries.resolve(name, params)
        sizes = [len(tpu.workers) for tpu in selection.slices]
        processes = [tpu.processes_per_worker for tpu in selection.slices]
        torch = [frameworks.torch_processes(t.chips_per_worker, t.accelerator_type) for t in selection.slices]
        job = frameworks.Job(
            framework,
            endpoints,
            sizes,
            processes,
            torch_processes=torch,
            alone=bool(selection.part_of),
            **ports,
        )
        cache_info().size = _BYTES_PER_WORKER * len(endpoints)
        return _for_each_host(PER_HOST, _Variables(job, selection, cache_info(), shell=form == "shell").of)

    return routes


def _for_each_host(known: Sequence[str], answer: _ForHost) -> FlaskResponse:
    """Have the front call `answer` for each request, with that host's own parameters.

    The response is a placeholder. The front sends what `answer` gives, or the view's error if that is None.
    """
    route, retry_after = cache_info().route, current_app.config[RETRY_AFTER]

    def per_host(own: Mapping[str, list[str]], caller: str) -> Response | None:
        own_info = CacheInfo(route=route)
        try:
            return answer(Parameters(*known, given=own), caller, own_info)
        except (InvalidRequest, Refused) as error:
            return Response(*rendered(error, retry_after), own_info)

    cache_info().per_host = per_host
    return FlaskResponse(status=204)


def _index_addresses(snapshot: Snapshot, now: float, place: Place) -> Result[None]:
    """Build the index of addresses on a render thread, since that is too slow for the event loop."""
    whoami(snapshot, now, (), place)
    return Result(None)


def _identity(
    refresher: Refresher, place: Place, by_name: bool, params: Parameters, caller: str, own: CacheInfo
) -> Response:
    addresses = _addresses(params.all("ip") or [caller])
    found = Query(refresher, partial(whoami, addresses=addresses, place=place, by_name=by_name)).ask(own)
    return Response(200, _JSON, msgspec.json.encode(found._asdict()) + b"\n", own)


def _refuse_bad_parameters(params: Parameters, caller: str, own: CacheInfo) -> None:
    params.count("rank")
    params.count("process")
    _addresses(params.all("ip"))


class _Variables:
    """A job's variables, rendered once for each slice with placeholders for a process's ids."""

    def __init__(self, job: frameworks.Job, selection: Selection, shared: CacheInfo, *, shell: bool) -> None:
        self._job = job
        self._revalidator = shared.revalidator
        self._headers = _TEXT if shell else _JSON
        self._templates: list[tuple[Prefix, bytes]] = []
        self._ranks: dict[str, tuple[int, ...]] = {}
        self._workers = 0
        prefix = Prefix(b"")
        for index, tpu in enumerate(selection.slices):
            variables = job.slice_variables(index, _ID_IN_SLICE.decode(), _ID_IN_JOB.decode())
            body = frameworks.shell(variables).encode() if shell else json_body(variables)
            start, at, rest = body.partition(b"@")
            # Shared by slices: TF_CONFIG lists every worker.
            prefix = prefix if prefix.data == start else Prefix(start)
            self._templates.append((prefix, at + rest))
            for address, workers in tpu.by_address.items():
                self._ranks[address] = (*self._ranks.get(address, ()), *(self._workers + w for w in workers))
            self._workers += len(tpu.workers)

    def of(self, params: Parameters, caller: str, own: CacheInfo) -> Response:
        rank, process, given = params.count("rank"), params.count("process"), params.all("ip")
        if given and rank is not None:
            raise InvalidRequest("rank and ip both say which worker this is. Give one.")
        addresses = _addresses(given or [caller]) if rank is None else []
        own.revalidator = self._revalidator  # the errors from here on depend on the listing
        rank = self._rank_at(addresses, own) if rank is None else rank
        index, id_in_slice, id_in_job = self._job.numbers(rank, process)
        prefix, rest = self._templates[index]
        rest = rest.replace(_ID_IN_SLICE, b"%d" % id_in_slice).replace(_ID_IN_JOB, b"%d" % id_in_job)
        return Response(200, self._headers, rest, own, prefix)

    def _rank_at(self, addresses: Sequence[str], own: CacheInfo) -> int:
        ranks = {rank for address in addresses for rank in self._ranks.get(address, ())}
        if len(ranks) > 1:
            raise Refused(refusals.several_ranks(" or ".join(addresses), ranks), ())
        if not ranks and self._workers > 1:
            own.transient = True  # a new pod may ask before it is listed
            raise InvalidRequest(
                f"No worker of this TPU has the address {' or '.join(addresses)}. Give rank, from 0 to "
                f"{self._workers - 1}; or behind NAT or a proxy, the host's own address as ip.",
                cause="unknown_address",
            )
        return min(ranks, default=0)


def _addresses(texts: list[str]) -> list[str]:
    if len(texts) > _MOST_ADDRESSES:
        raise InvalidRequest(
            f"ip is given {len(texts)} times. Give at most {_MOST_ADDRESSES} addresses.", parameter="ip"
        )
    return list(dict.fromkeys(map(_address, texts)))


def _address(text: str) -> str:
    if IPV4.fullmatch(text):  # `ipaddress` would take as long as the rest of the answer
        return text
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise bad_value("ip", text, "an IPv4 or IPv6 address") from None
    return str(getattr(address, "ipv4_mapped", None) or address)

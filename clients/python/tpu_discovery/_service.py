"""The routes of the HTTP API, as calls."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from . import _answers
from ._errors import InvalidRequest
from ._node_pools import NodePoolList
from ._options import Options
from ._results import Description, Resolution, TpuList
from ._targets import Target
from ._transport.dialer import Dialer
from ._transport.failover import Replicas
from ._transport.replies import Reply
from ._transport.urls import Url, parse_url, quote
from ._version import __version__

if TYPE_CHECKING:
    from ._polling import Poll

DEFAULT_URL = "http://127.0.0.1:8400"
_MOST_ADDRESSES = 16  # that /whoami takes

T = TypeVar("T")


class Service:
    def __init__(
        self,
        url: str | Sequence[str] | None,
        token: str | None,
        timeout: float,
        use_proxy: bool,
        ca_file: object,
    ) -> None:
        urls = _urls(url)
        self._token = _token(token)
        headers = {
            "User-Agent": f"tpu-discovery/{__version__}",
            "Accept": "application/json, application/problem+json",
            "Accept-Encoding": "identity",
            **({"Authorization": f"Bearer {self._token}"} if self._token else {}),
        }
        self.url = ",".join(map(str, urls))
        trusted = _certificates(ca_file) if any(each.tls for each in urls) else None
        self._replicas = Replicas([Dialer(each, headers, use_proxy, trusted) for each in urls])
        self._timeout = timeout

    def resolve(self, target: Target, options: Options) -> Resolution:
        return self._get(f"{_path(target)}/endpoints", options.query(), _answers.resolution)

    def describe(self, target: Target, options: Options) -> Description:
        return self._get(_path(target), options.query(), _answers.description)

    def tpus(self, query: list[tuple[str, str]]) -> TpuList:
        return self._get("/tpus", query, _answers.tpu_list)

    def node_pools(self, name: str | None, cluster: str | None) -> NodePoolList:
        path = "/node-pools" if name is None else f"/node-pools/{quote(name)}"
        query = [] if cluster is None else [("cluster", cluster)]
        return self._get(path, query, partial(_answers.node_pool_list, name))

    def whoami(self, addresses: Sequence[str], options: Options) -> Target:
        place = Options(options.zone, options.project, options.namespace, options.source)
        query = [*place.query(), *(("ip", address) for address in addresses[:_MOST_ADDRESSES])]
        return self._get("/whoami", query, _answers.own_tpu)

    def poll(self, target: Target, options: Options) -> Poll:
        from ._polling import Poll  # brings in `random`, which only waiting needs

        path = _with_query(f"{_path(target)}/endpoints", options.query())
        return Poll(self._replicas, path, partial(self._interpret, _answers.resolution), self._timeout)

    def close(self) -> None:
        self._replicas.close()

    def _get(self, path: str, query: list[tuple[str, str]], read: Callable[[Any, Reply], T]) -> T:
        return self._replicas.get(_with_query(path, query), partial(self._interpret, read), self._timeout)

    def _interpret(self, read: Callable[[Any, Reply], T], reply: Reply) -> T:
        # A gateway's error may quote the request, and errors end up in logs.
        if reply.status != 200 and self._token:
            body = reply.body.replace(f"Bearer {self._token}".encode(), b"Bearer [token]")
            reply = reply._replace(body=body)
        return _answers.interpret(read, reply)


def _path(target: Target) -> str:
    return "/tpus/" + ",".join(map(quote, target.names))


def _with_query(path: str, query: list[tuple[str, str]]) -> str:
    return f"{path}?{'&'.join(f'{name}={quote(value)}' for name, value in query)}" if query else path


def _urls(url: str | Sequence[str] | None) -> list[Url]:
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


def _token(token: str | None) -> str:
    setting = "token"
    if token is None:
        setting, token = "TPU_DISCOVERY_TOKEN", os.environ.get("TPU_DISCOVERY_TOKEN", "")
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise InvalidRequest(f"{setting} is not a token. Use one word of visible ASCII characters.")
    return token


def _certificates(ca_file: object) -> str | None:
    """A bad file is an error now. Found at the first call, it would look like an outage."""
    import ssl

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

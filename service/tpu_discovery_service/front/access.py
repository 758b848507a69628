"""Who is calling, and whether they may."""

import base64
import binascii
import functools
import ipaddress
import re
from collections.abc import Collection, Sequence

from .answer import Answer, problem
from .request import Request
from .tokens import Tokens

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_REMEMBERED = 32_768  # addresses; parsing one costs as much as the rest of a cached answer


class Gate:
    """With no tokens and no networks, everyone gets in."""

    def __init__(
        self,
        tokens: Tokens | None = None,
        networks: Sequence[Network] = (),
        proxies: Sequence[Network] = (),
        open_paths: Collection[str] = (),
    ) -> None:
        self._tokens = tokens
        self._guarded = bool(tokens or networks)
        self._open_paths = frozenset(path.encode() for path in open_paths)
        self._allowed = functools.lru_cache(_REMEMBERED)(functools.partial(_within, networks))
        self._is_proxy = functools.lru_cache(_REMEMBERED)(functools.partial(_within, proxies))
        self._refusal = _unauthenticated() if tokens else _forbidden()

    def refusal(self, request: Request) -> Answer | None:
        if not self._guarded or self._allowed(self.caller(request)) or self._has_token(request):
            return None
        return None if self.is_open(request) else self._refusal

    def is_open(self, request: Request) -> bool:
        return request.target.partition(b"?")[0] in self._open_paths

    def caller(self, request: Request) -> str:
        """The nearest address that is not a trusted proxy's. What lies beyond it could be made up."""
        address = request.peer
        hops = request.headers.get(b"x-forwarded-for")
        for hop in reversed(hops.split(b",")) if hops is not None else ():
            if not self._is_proxy(address):
                break
            address = _without_port(hop.strip()[:64].decode("latin-1"))
        return address

    def origin(self, request: Request) -> str:
        """The scheme and host by which the caller reached the service."""
        scheme, host = b"https" if request.secure else b"http", request.headers.get(b"host", b"")
        if self._is_proxy(request.peer):
            forwarded = request.headers.get(b"x-forwarded-proto", b"").partition(b",")[0].strip().lower()
            scheme = forwarded if forwarded in (b"http", b"https") else scheme
        return (scheme + b"://" + host.strip()).decode("latin-1")

    def tick(self) -> None:
        if self._tokens:
            self._tokens.reread()

    def _has_token(self, request: Request) -> bool:
        token = _token(request.headers.get(b"authorization", b""))
        return bool(self._tokens and token and self._tokens.accepts(token))


def _token(authorization: bytes) -> bytes:
    """A bearer token; or Basic's password, which is all that a browser can be asked for."""
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""


def _within(networks: Sequence[Network], text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in networks)


def _without_port(hop: str) -> str:
    match = re.fullmatch(r"\[(.+)\](?::[0-9]+)?|([0-9.]+):[0-9]+", hop)
    return match[1] or match[2] if match else hop


def _unauthenticated() -> Answer:
    detail = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set TPU_DISCOVERY_TOKEN."
    challenges = [("WWW-Authenticate", f'{scheme} realm="tpu-discovery"') for scheme in ("Bearer", "Basic")]
    return problem(401, "unauthenticated", detail, *challenges)


def _forbidden() -> Answer:
    detail = "Your address is in no --allow-network. Behind a proxy, the service needs --trusted-proxy too."
    return problem(403, "forbidden", detail)

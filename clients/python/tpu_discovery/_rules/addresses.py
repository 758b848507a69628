"""Parses and formats hosts, ports and endpoints."""

from __future__ import annotations

import ipaddress
import re

from .._errors import InvalidRequest

DEFAULT_PORT = 8470

_LABEL = r"[A-Za-z0-9_](?:[A-Za-z0-9_-]{0,61}[A-Za-z0-9_])?"
_HOST_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*\.?")
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
IPV4 = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_IPV4_ENDPOINT = re.compile(rf"({IPV4.pattern}):([1-9][0-9]{{0,3}})")


def is_host(text: str) -> bool:
    """Return whether `text` is an IPv4 address, an IPv6 address without brackets, or a host name."""
    if IPV4.fullmatch(text):
        return True
    if ":" in text:
        return _is_ipv6(text)
    # A numeric last label marks a damaged IPv4 address, which a resolver would read as some other one.
    numeric = text.rstrip(".").rpartition(".")[2].isdigit()
    return len(text) <= 253 and not numeric and _HOST_NAME.fullmatch(text) is not None


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.IPv6Address(text).scope_id is None
    except ValueError:
        return False


def parse_port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 1 <= int(text) <= 65535):
        raise ValueError(f"{text[:40]!r} is not a port from 1 to 65535")
    return int(text)


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(endpoint: str) -> str:
    """Return the host of an endpoint that `join_endpoint` made."""
    return endpoint.rpartition(":")[0].strip("[]")


def split_endpoint(text: str) -> tuple[str, int | None]:
    """Parse `host`, `host:port`, `[v6]`, `[v6]:port` or a bare IPv6 address, or raise ValueError."""
    if usual := _IPV4_ENDPOINT.fullmatch(text):
        return usual[1], int(usual[2])
    if is_host(text):
        return text, None
    match = re.fullmatch(r"(?:\[([^\]]*:[^\]]*)\]|([^:]*))(?::([^:]*))?", text)
    if not match or not is_host(host := match[1] or match[2]):
        raise ValueError(f"{text[:80]!r} is not a host or host:port")
    return host, None if match[3] is None else parse_port(match[3])


def check_port(option: str, port: object) -> int | None:
    if port is None:
        return None
    if isinstance(port, bool) or not isinstance(port, int) or not 1 <= port <= 65535:
        raise InvalidRequest(
            f"{option} is {port!r:.80}. Give a whole number from 1 to 65535.", parameter=option
        )
    return port

"""The proxy and the certificate authorities for calls to Google.

gRPC and requests read different variables. This module makes any of them apply to both.
"""

import functools
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies

from .endpoint import Endpoint

_GRPC_AUTHORITIES = "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
_AUTHORITY_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    _GRPC_AUTHORITIES,
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def grpc_proxy(endpoint: Endpoint) -> str | None:
    """Return the proxy's URL, which may hold a password. Raise InvalidProxyURL if gRPC cannot use it."""
    proxies = get_environ_proxies(str(endpoint), os.environ.get("no_grpc_proxy"))  # noqa: SIM112
    # gRPC itself falls back to http_proxy, in lower case only, even for TLS.
    proxy = (
        proxies.get("grpc") or proxies.get("https") or ("http_proxy" in os.environ and proxies.get("http"))
    )
    if not proxy or endpoint.scheme != "https":
        return None
    url = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme == "http" and parts.hostname:
            return url if parts.port else f"http://{parts.netloc}:80"
    raise requests.exceptions.InvalidProxyURL


def grpc_authorities() -> bytes:
    """Return the authorities to trust, as PEM. They include the public ones unless gRPC's variable is set."""
    public = "" if os.environ.get(_GRPC_AUTHORITIES) else _certificates(DEFAULT_CA_BUNDLE_PATH)
    return (public + _authorities()).encode()


def unusable_authority_variables() -> list[str]:
    return [
        name for name in _AUTHORITY_VARIABLES if os.environ.get(name) and not _certificates(os.environ[name])
    ]


def trusting(session: requests.Session) -> requests.Session:
    """Make the session trust the configured authorities, as well as those that come with requests."""
    session.mount("https://", _Adapter(_authorities()))
    return session


class _Adapter(HTTPAdapter):
    def __init__(self, authorities: str) -> None:
        super().__init__()
        self._authorities = authorities

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
        conn.conn_kw["ca_cert_data"] = self._authorities or None


def _authorities() -> str:
    """Return the certificates that the variables name, or the system's if no variable is set."""
    named = dict.fromkeys(filter(None, map(os.environ.get, _AUTHORITY_VARIABLES)))
    return "".join(map(_certificates, named or [ssl.get_default_verify_paths().openssl_cafile]))


def _certificates(paths: str) -> str:
    """Return the certificates in a file or in OpenSSL-style folders. Like OpenSSL, skip unreadable ones."""
    found = ""
    for path in map(Path, filter(None, paths.split(os.pathsep))):
        with suppress(OSError, ValueError):
            files = sorted(path.glob(f"{'[0-9a-f]' * 8}.[0-9]")) if path.is_dir() else [path]
            texts = (file.read_text("latin-1") for file in files if file.is_file())
            pem = "".join(f"{each}\n" for text in texts for each in _CERTIFICATE.findall(text))
            found += _checked(pem)
    return found


@functools.lru_cache(8)  # a bundle takes 20 ms to parse, and every new session needs it
def _checked(pem: str) -> str:
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    return pem

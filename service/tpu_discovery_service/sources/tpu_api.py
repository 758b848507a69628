"""A connection to the Cloud TPU API, through Google's library."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import google.auth
import grpc
import requests
from google.api_core import grpc_helpers
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.transport.requests import Request
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport, TpuRestTransport

from . import SourceError
from .endpoint import OWN_DOCUMENT, DiscoveryUrl, Endpoint
from .google_errors import MALFORMED, translated

_ACCESS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A shared connection would carry gRPC's own back-off, of up to two minutes, over to a new channel.
    ("grpc.use_local_subchannel_pool", 1),
)


class TpuApi:
    """For one thread. It connects at first use, since a connection made before `fork` mixes up replies."""

    def __init__(self, where: Endpoint | DiscoveryUrl) -> None:
        self._where = where
        self._client: tpu_v2.TpuClient | None = None
        self._credentials: Credentials | None = None

    @contextmanager
    def calling(self, project: str, permission: str, timeout: float) -> Iterator[tpu_v2.TpuClient]:
        """Lend the client. Errors come out as SourceError, and the next call then connects afresh."""
        try:
            with translated(project, permission):
                self._client = self._client or self._connect(timeout)
                if self._credentials and not self._credentials.valid:
                    # Left to gRPC, a revoked key would look like an outage.
                    self._credentials.refresh(functools.partial(Request(), timeout=timeout))  # type: ignore[no-untyped-call]
                yield self._client
        except SourceError:
            self.close()
            raise

    def close(self) -> None:
        if self._client:
            self._client.transport.close()  # type: ignore[no-untyped-call]
        self._client = self._credentials = None

    def _connect(self, timeout: float) -> tpu_v2.TpuClient:
        where = self._where
        endpoint = where if isinstance(where, Endpoint) else _discover(where.url, timeout)
        if endpoint.scheme == "http":
            return tpu_v2.TpuClient(transport=_Rest(endpoint))
        if endpoint.scheme == "grpc":
            channel = grpc.insecure_channel(
                endpoint.address, (*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0))
            )
        else:
            self._credentials, _ = google.auth.default(scopes=[_ACCESS_SCOPE])
            channel = grpc_helpers.create_channel(
                endpoint.address, credentials=self._credentials, options=_CHANNEL_OPTIONS
            )
        return tpu_v2.TpuClient(transport=TpuGrpcTransport(host=endpoint.address, channel=channel))


class _Rest(TpuRestTransport):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(host=str(endpoint), credentials=AnonymousCredentials())  # type: ignore[no-untyped-call]
        self._session.trust_env = False  # no proxy and no .netrc
        self._session.hooks["response"].append(_refuse_foreign_json)


def _refuse_foreign_json(response: requests.Response, **_: Any) -> None:
    """The library drops what it does not know, so it would read `[]` or `{"ok": 1}` as an empty fleet."""
    if not response.ok or re.match(rb'\s*\{\s*"(nodes|queuedResources)"\s*:\s*\[', response.content):
        return
    try:
        fields = json.loads(response.content)
    except ValueError:
        fields = None
    known = {"nodes", "queuedResources", "nextPageToken", "unreachable"}
    if not (isinstance(fields, dict) and fields.keys() <= known):
        raise SourceError(MALFORMED)


def _discover(url: str, timeout: float) -> Endpoint:
    fix = "Check --api-discovery-url and TPU_API_DISCOVERY_URL, which overrides it."
    shown = url.partition("?")[0]  # the query may hold an API key
    try:
        response = requests.get(url, timeout=timeout)
        response.raise_for_status()
        document = response.json()
        endpoint = Endpoint.parse(document["rootUrl"])
    except (ValueError, LookupError, TypeError) as error:
        raise SourceError(f"{shown} is not a discovery document with a usable rootUrl. {fix}") from error
    except requests.RequestException as error:
        raise SourceError(f"The discovery document at {shown} cannot be fetched. {fix}") from error
    if document.get("ownerName") == OWN_DOCUMENT:
        raise SourceError(f"{shown} is tpu-discovery's own document: the service would ask itself. {fix}")
    return endpoint

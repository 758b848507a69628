"""A connection to the Cloud TPU API, through Google's library."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import grpc
from google.api_core import grpc_helpers
from google.auth.credentials import AnonymousCredentials, Credentials
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport, TpuRestTransport

from . import SourceError
from .endpoint import DiscoveryUrl, Endpoint
from .google_access import default_credentials, keep_valid, locate, refuse_foreign_json
from .google_errors import translated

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
                keep_valid(self._credentials, timeout)
                yield self._client
        except SourceError:
            self.close()
            raise

    def close(self) -> None:
        if self._client:
            self._client.transport.close()  # type: ignore[no-untyped-call]
        self._client = self._credentials = None

    def _connect(self, timeout: float) -> tpu_v2.TpuClient:
        endpoint = locate(self._where, timeout)
        if endpoint.scheme == "http":
            return tpu_v2.TpuClient(transport=_Rest(endpoint))
        if endpoint.scheme == "grpc":
            channel = grpc.insecure_channel(
                endpoint.address, (*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0))
            )
        else:
            self._credentials = default_credentials()
            channel = grpc_helpers.create_channel(
                endpoint.address, credentials=self._credentials, options=_CHANNEL_OPTIONS
            )
        return tpu_v2.TpuClient(transport=TpuGrpcTransport(host=endpoint.address, channel=channel))


class _Rest(TpuRestTransport):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(host=str(endpoint), credentials=AnonymousCredentials())  # type: ignore[no-untyped-call]
        self._session.trust_env = False  # no proxy and no .netrc
        self._session.hooks["response"].append(partial(refuse_foreign_json, ("nodes", "queuedResources")))

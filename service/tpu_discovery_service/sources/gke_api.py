"""Connections to the GKE and Compute Engine APIs, both over REST."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from google.api_core.exceptions import from_http_response
from google.auth.credentials import AnonymousCredentials
from google.cloud import container_v1
from google.cloud.container_v1.services.cluster_manager.transports import ClusterManagerRestTransport
from requests import Session

from . import SourceError
from .endpoint import DiscoveryUrl, Endpoint
from .google_access import Login, locate, refuse_foreign_json
from .google_errors import MALFORMED, TIMED_OUT, Call, translated
from .google_network import trusting

_NO_GRPC = (
    "Node pools need the Compute Engine API, which has no gRPC. "
    "Give the emulator's http:// URL as the API endpoint, not its grpc:// one."
)


@dataclass(frozen=True)
class Hosts:
    container: str
    compute: str


GOOGLE = Hosts("https://container.googleapis.com", "https://compute.googleapis.com")


@dataclass(frozen=True)
class Machine:
    vcpus: int
    accelerators: int
    """The largest count of one type."""


class GkeApi:
    """For one thread, after any `fork`. Its methods raise only SourceError; deadlines are monotonic."""

    def __init__(self, where: Endpoint | DiscoveryUrl, google: Hosts, project: str, deadline: float) -> None:
        """`where` is the TPU API's endpoint. If that is an emulator, it stands in for `google` too."""
        self._project = project
        endpoint = locate(where, _left(deadline))
        if endpoint.scheme == "grpc":
            raise SourceError(_NO_GRPC)
        emulated = endpoint.scheme == "http"
        self._hosts = Hosts(str(endpoint), str(endpoint)) if emulated else google
        with translated(Call(project, "container.clusters.get")):
            self._login = None if emulated else Login()
            transport = _Rest(self._hosts.container, self._login)
            self._container = container_v1.ClusterManagerClient(transport=transport)
        # It also calls Compute Engine, whose library takes seconds and 150 MB to import.
        self._session = transport.session

    def node_pools(self, cluster: str, deadline: float) -> list[Any]:
        """As raw protobuf. The API has no pages."""
        with translated(Call(self._project, "container.clusters.get")):
            if self._login:
                self._login.keep_valid(_left(deadline))
            reply = self._container.list_node_pools(parent=cluster, timeout=_left(deadline), retry=None)
            return list(type(reply).pb(reply).node_pools)

    def machine(self, zone: str, name: str, deadline: float) -> Machine | None:
        """None if the zone has no such machine type."""
        path = f"projects/{self._project}/zones/{quote(zone, '')}/machineTypes/{quote(name, '')}"
        with translated(Call(self._project, "compute.machineTypes.get")):
            response = self._session.get(f"{self._hosts.compute}/compute/v1/{path}", timeout=_left(deadline))
            if response.status_code == 404:
                return None
            if not response.ok:
                raise from_http_response(response)  # type: ignore[no-untyped-call]
            return _machine(response.json())

    def close(self) -> None:
        self._session.close()


class _Rest(ClusterManagerRestTransport):
    def __init__(self, host: str, login: Login | None) -> None:
        credentials = login.credentials if login else AnonymousCredentials()  # type: ignore[no-untyped-call]
        super().__init__(host=host, credentials=credentials)
        self.session: Session = self._session
        self.session.hooks["response"].append(partial(refuse_foreign_json, ("nodePools",)))
        if login:
            trusting(self.session)
            self._session._auth_request = login.request  # for the token that it fetches after a 401
        else:
            self.session.trust_env = False  # no proxy and no .netrc


def _machine(fields: Any) -> Machine:
    vcpus = fields.get("guestCpus")
    counts = [each.get("guestAcceleratorCount", 0) for each in fields.get("accelerators", ())]
    if not all(type(number) is int and number >= 0 for number in (vcpus, *counts)) or not vcpus:
        raise SourceError(MALFORMED)
    return Machine(vcpus, max(counts, default=0))


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise SourceError(TIMED_OUT)
    return left

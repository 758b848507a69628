"""The guest attributes of a Cloud TPU: the host key and the instance name that each worker has published."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tpu_discovery import Unavailable
from tpu_discovery_service.sources.google.endpoint import TPU_API, DiscoveryUrl, Endpoint

from . import gcloud

_CALL_SECONDS = 5.0
_PROCESS_SECONDS = 30.0
_CHILD = f"from {__name__} import main; main()"


@dataclass(frozen=True)
class Guest:
    host_key: str | None = None
    instance: str | None = None


@dataclass(frozen=True)
class Google:
    """Where the Cloud TPU API is. With `direct`, this process has already logged in to it."""

    where: Endpoint | DiscoveryUrl = TPU_API
    direct: bool = False

    @property
    def emulated(self) -> bool:
        return not str(self.where).startswith("https:")

    @property
    def has_credentials(self) -> bool:
        return self.direct or self.emulated or gcloud.has_default_credentials()

    def guests(self, node: str) -> list[Guest]:
        """Return what each worker has published, in worker order. Raises Unavailable."""
        return [_guest(each) for each in (_read(self.where, node) if self.direct else self._read_apart(node))]

    def _read_apart(self, node: str) -> list[dict[str, str]]:
        """Use another process. Google's libraries write to standard error, and can abort one that exits."""
        line = [sys.executable, "-P", "-c", _CHILD, str(self.where), node]
        try:
            done = subprocess.run(
                line, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROCESS_SECONDS, check=False
            )
            found: list[dict[str, str]] | str = json.loads(done.stdout)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise Unavailable("The Cloud TPU API could not be asked.") from error
        if isinstance(found, str):
            raise Unavailable(found)
        return found


def main() -> None:
    """Print the attributes, or why they cannot be read, as JSON."""
    try:
        json.dump(_read(Endpoint.parse(sys.argv[1]), sys.argv[2]), sys.stdout)
    except Unavailable as error:
        json.dump(str(error), sys.stdout)


def _read(where: Endpoint | DiscoveryUrl, node: str) -> list[dict[str, str]]:
    from tpu_discovery_service.sources import SourceError
    from tpu_discovery_service.sources.google.connection import TpuApi, shared_connection

    api = TpuApi(where, shared_connection(where))
    try:
        with api.calling(node.split("/")[1], "tpu.nodes.get", _CALL_SECONDS) as client:
            reply = client.get_guest_attributes({"name": node}, timeout=_CALL_SECONDS, retry=None)
    except SourceError as error:
        raise Unavailable(str(error)) from error
    return [{item.key: item.value for item in each.query_value.items} for each in reply.guest_attributes]


def _guest(attributes: Mapping[str, str]) -> Guest:
    """Any process on the worker can write these, and they go into command lines."""
    key, name = attributes.get("ssh-ed25519", ""), attributes.get("hostname", "")
    return Guest(
        f"ssh-ed25519 {key}" if re.fullmatch(r"AAAA[A-Za-z0-9+/]{64}", key) else None,
        name if re.fullmatch(r"[a-z][a-z0-9-]{0,62}", name) else None,
    )

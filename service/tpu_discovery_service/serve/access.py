"""The flags that say who may call, and how."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tpu_discovery._errors import InvalidRequest

from ..front.access import Gate, Network
from ..front.tls import Certificate
from ..front.tokens import Tokens
from .options import Options, existing_file


@dataclass(frozen=True, kw_only=True)
class Access:
    token_file: Path | None
    networks: tuple[Network, ...]
    proxies: tuple[Network, ...]
    unauthenticated: bool
    tls: tuple[Path, Path] | None

    @property
    def may_leave_loopback(self) -> bool:
        return bool(self.token_file or self.networks or self.unauthenticated)

    def open_gate(self, open_paths: Collection[str]) -> Gate:
        return Gate(
            Tokens(self.token_file) if self.token_file else None, self.networks, self.proxies, open_paths
        )

    def load_certificate(self) -> Certificate | None:
        """Raises InvalidRequest."""
        try:
            return Certificate(*self.tls) if self.tls else None
        except ValueError as error:
            raise InvalidRequest(str(error)) from None


def read_access(options: Options) -> Access:
    chain, key = options.optional("tls-cert", existing_file), options.optional("tls-key", existing_file)
    if bool(chain) != bool(key):
        raise InvalidRequest("--tls-cert and --tls-key go together. Give both or neither.")
    access = Access(
        token_file=options.optional("token-file", _token_file),
        networks=options.all("allow-network", _network),
        proxies=options.all("trusted-proxy", _network),
        unauthenticated=options.switch("allow-unauthenticated"),
        tls=(chain, key) if chain and key else None,
    )
    if access.unauthenticated and (access.token_file or access.networks):
        raise InvalidRequest(
            "--allow-unauthenticated contradicts --token-file and --allow-network. Drop one."
        )
    return access


def _token_file(text: str) -> Path:
    path = existing_file(text)
    if not path.is_file():
        raise ValueError("it must be a regular file, since it is read again and again")
    return path


def _network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text)
    except ValueError:
        raise ValueError(
            "it must be an address, or a network such as 192.0.2.0/24 with no host bits set"
        ) from None

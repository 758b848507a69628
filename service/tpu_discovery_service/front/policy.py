"""The front's settings: limits, timeouts, access control and the TLS certificate."""

import logging
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from .access import AccessControl
from .reloader import Reloader

_log = logging.getLogger(__name__)


class Certificate:
    """A TLS context, which `tick` reloads when the certificate's or the key's file changes."""

    def __init__(self, chain: Path, key: Path) -> None:
        """Raises ValueError."""
        self._files = chain, key
        self._seen = self._stamps()
        self.context = self._load()
        self._reloader = Reloader(f"{chain} and {key}", self._reload)

    def tick(self) -> None:
        self._reloader.tick()

    def _reload(self) -> None:
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            self.context = self._load()
        except ValueError as error:
            _log.warning("Keeping the old certificate. %s", error, extra={"fields": {"event": "tls_failed"}})
        else:
            _log.info("Reloaded %s", self._files[0], extra={"fields": {"event": "tls_reloaded"}})

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        chain, key = self._files
        try:
            context.load_cert_chain(chain, key, password="")  # with none, OpenSSL would prompt
        except OSError as error:
            cause = getattr(error, "reason", None) or (
                "not PEM" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise ValueError(
                f"Cannot use --tls-cert {chain} with --tls-key {key} ({cause}). "
                "Give a PEM certificate and its unencrypted key."
            ) from None
        return context

    def _stamps(self) -> object:
        try:
            return [
                (status.st_ino, status.st_ctime_ns, status.st_size) for status in map(Path.stat, self._files)
            ]
        except OSError:
            return None


@dataclass(frozen=True)
class Timeouts:
    """Seconds until a connection is closed."""

    sending: float = 10  # for a request to arrive in full, or a TLS handshake to end
    idle: float = 75  # between requests; longer than the minute for which most proxies reuse a connection
    reading: float = 30  # for the client to take a reply
    refused: float = 2  # for the client to stop sending and see a refusal, or to finish sending in a drain


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_waiters: int
    max_connections: int
    max_renders: int = 4096
    """The most renderings queued for Flask, which is two seconds of work. One name may take half."""
    access: AccessControl = field(default_factory=AccessControl)
    log_requests: bool = False
    certificate: Certificate | None = None
    timeouts: Timeouts = Timeouts()
    path_prefix: str = ""
    """Such as /tpu-discovery. It is taken off each request as it arrives, so all else sees plain paths."""
    on_demand: bool = False
    """True if the replica is started for its first request. That request then counts as having arrived before
    the first listings, and needs no early refresh."""

"""Whom the front serves, and how much."""

from dataclasses import dataclass, field

from .access import Gate
from .tls import Certificate


@dataclass(frozen=True)
class Patience:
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
    """Distinct answers queued for Flask, which is two seconds of work. One name may take half."""
    gate: Gate = field(default_factory=Gate)
    certificate: Certificate | None = None
    patience: Patience = Patience()
    probes: frozenset[bytes] = frozenset({b"/healthz", b"/readyz", b"/metrics"})
    """Each has a thread of its own, so that no other request keeps it waiting."""

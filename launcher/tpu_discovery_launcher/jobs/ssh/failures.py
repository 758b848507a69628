"""Reads why ssh failed. It has one exit status for every failure, so only its words tell."""

import re
from dataclasses import dataclass
from enum import Enum, auto

FAILED = 255  # the exit status of ssh itself


@dataclass(frozen=True)
class SshFailure:
    """Why a try to log in failed, with the likely cause and the fix. If `final`, trying again cannot help."""

    message: str
    final: bool = False
    untried: bool = False
    """The next try uses a user or keys that have not failed yet. It needs no pause, and no message."""


class Cause(Enum):
    CHANGED_KEY = auto()
    UNKNOWN_KEY = auto()
    TOO_MANY_KEYS = auto()
    DENIED = auto()
    REFUSED = auto()
    UNREACHABLE = auto()
    CLOSED = auto()
    OTHER = auto()


# The first match wins. What a jump host's own ssh says is followed by the words of CLOSED.
_PATTERNS = {
    Cause.CHANGED_KEY: r"IDENTIFICATION HAS CHANGED|[Hh]ost key for \S+ has changed",
    Cause.UNKNOWN_KEY: r"Host key verification failed|KnownHostsCommand failed",
    Cause.CLOSED: r"kex_exchange_identification|banner exchange|Connection (closed|reset) by",
    Cause.TOO_MANY_KEYS: r"Too many authentication failures",
    Cause.DENIED: r"Permission denied \(",
    Cause.REFUSED: r"Connection refused",
    Cause.UNREACHABLE: r"timed out|No route to host|is unreachable|Host is down|Could not resolve",
}
_TUNNEL_ADVICE = {
    r"\b4033\b|Handshake status 40": "IAP refused you. You need roles/iap.tunnelResourceAccessor, "
    "and for a Cloud TPU roles/tpu.admin.",
    r"\b4003\b": "IAP cannot reach sshd. Unless the worker is still starting, allow TCP port 22 from "
    "35.235.240.0/20 in its firewall, and turn on Private Google Access.",
    r"gcloud auth login": "gcloud is not logged in. Run `gcloud auth login`.",
}


def cause_of(said: str) -> Cause:
    return next((cause for cause, pattern in _PATTERNS.items() if re.search(pattern, said)), Cause.OTHER)


def tunnel_advice(said: str) -> str:
    other = "The IAP tunnel failed. It opens only once the TPU is ready. Check `gcloud auth list` too."
    return next((advice for pattern, advice in _TUNNEL_ADVICE.items() if re.search(pattern, said)), other)


def trial_failure(log: str) -> str | None:
    """Return the errors in a debug log, or None if all that was missing is a key's passphrase."""
    if "debug1: Server accepts key" in log:
        return None
    return re.sub(r"(?m)^(debug\d: |OpenSSH_|Warning: Permanently added ).*\n", "", log)


def last_words(said: str) -> str:
    """Return ssh's words as one sentence, without its long warning of a changed key."""
    said = re.sub(r"@@@.*(?=Host key for )", "", said, flags=re.DOTALL)
    words = " ".join(said.split())[-600:]
    return f"{words.rstrip('.')}." if words else "ssh failed."

"""The names under which ssh knows a worker. `/targets/ssh-config`, `run` and `ssh` share its known hosts."""

from __future__ import annotations

import re

from .._errors import InvalidRequest


def safe(name: str) -> str:
    """Return the name as one word that ssh cannot take for an option or a pattern."""
    return re.sub(r"^-|[^A-Za-z0-9_.-]", "_", name)


def worker_suffix(tpu_name: str, worker: int, instance: str | None) -> str:
    """Return `w` and the worker id. A host that has none gives its instance, and gets that name's end."""
    return f"w{worker}" if instance is None else safe(instance.removeprefix(f"{tpu_name}-"))


def host_key_alias(host: str, generation: str | None) -> str:
    """Addresses are reused, so a host key is tied to the worker and its TPU's generation."""
    return safe(f"{host}.{generation}")


def check_user(user: str | None) -> str | None:
    if user is not None and not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", user):
        raise InvalidRequest(
            f"user={user[:80]!r} is not valid. Use up to 64 letters, digits and _ . @ -", parameter="user"
        )
    return user

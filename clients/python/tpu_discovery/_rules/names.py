"""What a TPU may be called, and how a name, a full name or a list of them is parsed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .._errors import InvalidRequest

MAX_NAME_LENGTH = 253
MAX_NAMES = 256

# Google's only documented pattern for ids. Dots alone are left out: URLs give them another meaning.
_NAME = re.compile(rf"(?!\.+\Z)[A-Za-z0-9_.~+%-]{{1,{MAX_NAME_LENGTH}}}")


class TpuRef(NamedTuple):
    """One or more TPU names, with the project and zone that came with them."""

    names: tuple[str, ...]
    project: str | None = None
    zone: str | None = None

    @property
    def name(self) -> str:
        return ",".join(self.names)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names of one request, or raise InvalidRequest."""
    if not 1 <= len(names) <= MAX_NAMES:
        raise InvalidRequest(f"Give from 1 to {MAX_NAMES} TPU names, not {len(names)}.")
    seen = set()
    for name in names:
        if not is_name(name):
            raise InvalidRequest(
                f"{name[:80]!r} is not a TPU name. "
                f"Use 1 to {MAX_NAME_LENGTH} letters, digits and the signs _ . ~ + % -"
            )
        if name in seen:
            raise InvalidRequest(f"{name!r} is in the list twice. Name each TPU once.")
        seen.add(name)
    return tuple(names)


def check_pool_name(name: object) -> str:
    if not (isinstance(name, str) and is_name(name)):
        raise InvalidRequest(f"{name!r:.80} is not a node pool's name. Give one name, such as default-pool.")
    return name


def is_project(text: str) -> bool:
    """Return whether `text` is a project id. One that belongs to an organisation may be domain:id."""
    return is_name(text.replace(":", "-"))


def parse_ref(text: str) -> TpuRef:
    """Parse a comma list of names or of `projects/P/locations/Z/nodes/N`, or raise InvalidRequest."""
    if is_name(text):
        return TpuRef((text,))
    parts = [_parse_one(part.strip()) for part in text.split(",")]
    places = {(part.project, part.zone) for part in parts}
    if len(places) > 1:
        raise InvalidRequest(
            "The full names in a list must all have one project and zone. Use short names for all of them."
        )
    return TpuRef(check_names([part.name for part in parts]), *places.pop())


def _parse_one(text: str) -> TpuRef:
    if "/" not in text:
        return TpuRef((text,))
    match = re.fullmatch(r"projects/([\w.:-]+)/locations/([\w.-]+)/nodes/([^/]+)", text, re.ASCII)
    if not match:
        raise InvalidRequest(
            f"{text[:80]!r} is not a TPU name. Write NAME, projects/P/locations/Z/nodes/NAME or grpc://HOST:PORT."
        )
    return TpuRef((match[3],), match[1], match[2])

"""The label with which a new TPU says how Google ended those that were deleted to make room for it.

A lost TPU can be deleted and replaced before the service has listed the loss. The label is then all that
is left of it. Its value is such as `preempted-1a2b3c4d`, with `_` between several.
"""

import re
from collections.abc import Iterable

from .tpu import BY_GOOGLE, Ending, Tpu, digest

LABEL = "tpu-discovery-replaces"

_MOST = 3  # a label's value may have 63 characters
_ENTRY = re.compile("(preempted|failed)-([0-9a-f]{8})")


def replacement_labels(deleted: Iterable[Tpu]) -> dict[str, str]:
    """Return the new TPU's labels. Give each deleted node, or any placeholder of each deleted request."""
    lost = (tpu for tpu in deleted if tpu.ending in BY_GOOGLE)
    entries = sorted({f"{tpu.ending}-{fingerprint(tpu, tpu.created)}" for tpu in lost}, reverse=True)
    return {LABEL: "_".join(entries[:_MOST])} if entries else {}  # preemptions come first


def replaced_by(tpu: Tpu) -> dict[str, Ending]:
    """Return how each TPU that this one replaced had ended, by fingerprint."""
    entries = _ENTRY.findall(dict(tpu.labels).get(LABEL, ""))
    return {replaced: Ending(ending) for ending, replaced in entries}


def fingerprint(tpu: Tpu, created: str | None) -> str:
    """Identifies a node or a whole request. It leaves out the project, which may be an id or a number."""
    return digest(tpu.zone, tpu.group, None if tpu.group else tpu.name, created)[:8]

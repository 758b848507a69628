"""Turn a Cloud TPU's name into its endpoints and ClusterSpec. Start with `Client`."""

import typing as _typing

from ._client import Client
from ._errors import (
    Ambiguous,
    Cancelled,
    Denied,
    DiscoveryError,
    Gone,
    InvalidRequest,
    NotFound,
    NotReady,
    Unavailable,
)
from ._results import (
    Change,
    Description,
    Event,
    EventType,
    NodePoolList,
    Resolution,
    Status,
    Summary,
    TpuList,
    Worker,
)
from ._rules.frameworks import Framework
from ._version import __version__

if _typing.TYPE_CHECKING:
    from ._watch.events import Events

__all__ = [
    "Ambiguous",
    "Cancelled",
    "Change",
    "Client",
    "Denied",
    "Description",
    "DiscoveryError",
    "Event",
    "EventType",
    "Events",
    "Framework",
    "Gone",
    "InvalidRequest",
    "NodePoolList",
    "NotFound",
    "NotReady",
    "Resolution",
    "Status",
    "Summary",
    "TpuList",
    "Unavailable",
    "Worker",
    "__version__",
]

if not _typing.TYPE_CHECKING:  # a checker would take any misspelt name for an attribute

    def __getattr__(name: str) -> object:
        """Load `Events` on first use, since a look-up needs nothing of watching."""
        if name != "Events":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._watch.events import Events

        return Events

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

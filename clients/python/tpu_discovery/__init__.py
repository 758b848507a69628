"""Turn a Cloud TPU's name into its endpoints and ClusterSpec. Start with `Client`."""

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

"""One call to an emulated API, on either transport."""

import threading
from dataclasses import dataclass

from .messages import Encoding
from .names import Parent

TPU = "tpu.googleapis.com"
GKE = "container.googleapis.com"
COMPUTE = "compute.googleapis.com"
METHODS = (
    "ListNodes",
    "GetNode",
    "CreateNode",
    "DeleteNode",
    "GetOperation",
    "ListQueuedResources",
    "GetQueuedResource",
    "ListNodePools",
    "GetMachineType",
)


@dataclass(frozen=True)
class Caller:
    """What a transport knows of who asks."""

    encoding: Encoding
    released: threading.Event
    """Setting it ends the call's delay. A transport does so if it sees the caller leave."""


@dataclass(frozen=True)
class Call:
    """What faults are matched against, and what errors name."""

    service: str
    method: str
    permission: str
    resource: str
    parent: Parent
    page: int | None = None
    """From 1; None for a call that is not a listing."""

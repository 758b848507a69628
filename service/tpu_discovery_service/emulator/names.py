"""Google's resource names."""

import re
from dataclasses import dataclass
from typing import Self

from tpu_discovery._errors import InvalidRequest

EVERY_ZONE = "-"

_PARENT = r"projects/([\w.:-]{1,100})/locations/([\w-]{1,63})"
# Wider than what Google accepts, so that a test can see how its reader takes an odd name.
_NODE = rf"{_PARENT}/nodes/[^/\ud800-\udfff]{{1,300}}"


@dataclass(frozen=True)
class Parent:
    project: str
    zone: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(_PARENT, text, re.ASCII)
        if not match:
            raise InvalidRequest(f"{text!a:.120} is not a parent. Write projects/PROJECT/locations/ZONE.")
        return cls(match[1], match[2])

    @classmethod
    def of_node(cls, name: object) -> Self:
        match = re.fullmatch(_NODE, name, re.ASCII) if isinstance(name, str) else None
        if not match or match[2] == EVERY_ZONE:
            raise InvalidRequest(
                f"{name!a:.120} is not a node's name. Write projects/PROJECT/locations/ZONE/nodes/NAME."
            )
        return cls(match[1], match[2])

    @property
    def prefix(self) -> str:
        """What the name of everything under this parent starts with."""
        return f"projects/{self.project}/locations/" if self.zone == EVERY_ZONE else f"{self}/"

    def __str__(self) -> str:
        return f"projects/{self.project}/locations/{self.zone}"

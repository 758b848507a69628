"""Where a job's name is, in any zone of its project. A namesake that is someone else's does not count."""

import contextlib

from tpu_discovery import DiscoveryError, Summary
from tpu_discovery._jobs import JobFinder

from ..provision.resources import MAKER_LABEL

_RUNNING = ("ready", "unhealthy")


class Whereabouts:
    """A stranger ran in another zone while the job's TPU did, or is there and has another maker."""

    def __init__(self, finder: JobFinder) -> None:
        self._asked = finder
        self._anywhere = finder.in_any_zone()
        self._zone: str | None = None
        self._maker: str | None = None
        self._beside: set[tuple[str | None, str | None]] | None = None

    def settle(self, zone: str | None) -> None:
        """Note that the job's TPU is in this zone."""
        self._zone = zone
        with contextlib.suppress(DiscoveryError):
            listed = self._anywhere.namesakes()
            own = [tpu for tpu in listed if tpu["zone"] == zone]
            self._maker = next((tpu["labels"].get(MAKER_LABEL) for tpu in own), None)
            self._beside = {_key(tpu) for tpu in listed if tpu not in own and tpu["status"] in _RUNNING}

    def finder(self) -> JobFinder:
        """Return a finder for the name, which is held to one zone if it would otherwise meet a stranger."""
        if self._zone is None or self._beside is None:
            return self._asked
        try:
            listed = self._anywhere.namesakes()
        except DiscoveryError:
            return self._anywhere.within(zone=self._zone)
        if not any(map(self._is_stranger, listed)):
            return self._anywhere
        living = [tpu for tpu in listed if tpu["status"] != "gone" and not self._is_stranger(tpu)]
        best = min(living, key=lambda tpu: tpu["status"] != "ready", default=None)
        return self._anywhere.within(zone=best["zone"] if best else self._zone)

    def namesakes(self) -> list[Summary]:
        """Return every TPU and request of the name, dead ones too, apart from strangers."""
        finder = self._asked if self._beside is None else self._anywhere
        return [tpu for tpu in finder.namesakes() if not self._is_stranger(tpu)]

    def within(self, zone: str | None) -> JobFinder:
        return self._asked.within(zone=zone)

    def has_stranger_in(self, zone: str | None) -> bool:
        with contextlib.suppress(DiscoveryError):
            listed = (tpu for tpu in self._anywhere.namesakes() if tpu["status"] == "ready")
            return any(tpu["zone"] == zone and self._is_stranger(tpu) for tpu in listed)
        return False

    def _is_stranger(self, tpu: Summary) -> bool:
        maker = tpu["labels"].get(MAKER_LABEL)
        others = bool(maker and self._maker and maker != self._maker)
        return tpu["zone"] != self._zone and (others or _key(tpu) in (self._beside or ()))


def _key(tpu: Summary) -> tuple[str | None, str | None]:
    return tpu["zone"], tpu["created"]

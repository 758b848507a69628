"""The copy of one scope's listings that outlives a restart."""

import contextlib
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..fleet.listing import Listing, ScopeState
from ..fleet.node_pool import NodePool
from ..fleet.scope import Scope
from ..fleet.tpu import Tpu
from . import copy_format, private_files
from .copy_format import Body, Header, Zone
from .moment import Moment, date_of

_log = logging.getLogger(__name__)

_States = tuple[ScopeState, ...]


class DiskCopy:
    """For the scope's own thread. Nothing is raised: a copy is worth having, but never worth an outage.

    The copy is rewritten only when its content changes, or something else has changed the file. A small
    stamp beside it says when that content was last listed.
    """

    def __init__(self, folder: Path, scope: Scope) -> None:
        self._scope = scope
        self._path = folder / f"{copy_format.file_stem(scope)}.json"
        self._stamp = self._path.with_suffix(".stamp")
        self._saved: tuple[object, Header] | None = None
        self.failing = False

    def save(self, states: _States, now: float) -> None:
        """Call this before serving the states, or a kill could leave a copy older than an answer given."""
        whole = states[0].listing
        if whole is None:
            return
        content = [(state.scope, state.listing and state.listing.digest) for state in states]
        listed = Moment.ago(now - whole.started)
        try:
            if self._saved is None or self._saved[0] != (content, private_files.identity(self._path)):
                self._saved = None
                header = self._write(whole, states[1:], listed, now)
                self._saved = (content, private_files.identity(self._path)), header
            private_files.write(
                self._stamp, copy_format.encode_header(replace(self._saved[1], listed=listed)), durable=False
            )
        except OSError as error:
            self._after_failure(states, error)
        else:
            self.failing = False

    def load(self, now: float, max_stale: float) -> _States | None:
        """The states as they were saved, or None if the scope never was.

        A copy that cannot be served gives lapsed states, so that a file does not answer in their place.
        """
        try:
            header, body = self._read()
            if not os.access(self._path.parent, os.W_OK):
                raise ValueError("its folder cannot be written, so it may lack a later change")
            whole = _listing(body.tpus, self._last_listed(header), now, body.node_pools)
            zones = [self._zone_state(zone, now) for zone in body.zones]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self._tell(logging.WARNING, "copy_ignored", f"Ignoring {self._path}: {error}")
            return (ScopeState(self._scope, lapsed=True),)
        age, split_off = now - whole.started, frozenset(zone.zone for zone in body.zones)
        states = (ScopeState(self._scope, whole, split_off=split_off), *zones)
        if age >= max_stale:
            self._tell(logging.INFO, "copy_ignored", f"Ignoring {self._path}: it is older than --max-stale")
            return tuple(replace(state, lapsed=True) for state in states)
        self._tell(logging.INFO, "copy_restored", f"Serving {self._scope.name} from a copy {age:.0f} s old")
        return states

    def _write(self, whole: Listing, split_off: _States, listed: Moment, now: float) -> Header:
        zones = tuple(_zone(state, now) for state in split_off)
        body = copy_format.encode_body(Body(tuple(whole), whole.node_pools, zones))
        header = Header.of(self._scope, body, listed)
        private_files.remove_drafts(self._path)
        private_files.write(self._path, copy_format.encode_header(header) + body, durable=True)
        return header

    def _read(self) -> tuple[Header, Body]:
        return copy_format.decode(private_files.read(self._path), self._scope)

    def _last_listed(self, header: Header) -> Moment:
        with contextlib.suppress(OSError, ValueError):
            stamp = copy_format.decode_header(private_files.read(self._stamp))
            if replace(stamp, listed=header.listed) == header:
                return stamp.listed
        return header.listed

    def _zone_state(self, zone: Zone, now: float) -> ScopeState:
        scope = replace(self._scope, name=zone.scope, zone=zone.zone)
        listing = _listing(zone.tpus, zone.listed, now) if zone.listed else None
        return ScopeState(scope, listing, lapsed=zone.lapsed)

    def _after_failure(self, states: _States, error: OSError) -> None:
        """Keep the old copy, unless it has an address that has since been withdrawn."""
        with contextlib.suppress(OSError, ValueError):
            body = self._read()[1]
            present = {tpu.digest for state in states for tpu in state.listing or ()}
            saved = (*body.tpus, *(tpu for zone in body.zones for tpu in zone.tpus))
            if any(tpu.digest not in present and tpu.by_address for tpu in saved):
                private_files.destroy(self._path)
        if not self.failing:
            cause = f"Cannot save {self._scope.name} in {self._path.parent} ({error.strerror})"
            fix = "A restart during an outage may have no answers. Check --state-dir."
            self._tell(logging.WARNING, "copy_failed", f"{cause}. {fix}")
        self.failing = True

    def _tell(self, level: int, event: str, message: str) -> None:
        _log.log(level, "%s", message, extra={"fields": {"event": event, "scope": self._scope.name}})


def _zone(state: ScopeState, now: float) -> Zone:
    listed = Moment.ago(now - state.listing.started) if state.listing else None
    return Zone(state.scope.name, state.scope.zone or "", listed, tuple(state.listing or ()), state.lapsed)


def _listing(tpus: Iterable[Tpu], listed: Moment, now: float, pools: tuple[NodePool, ...] = ()) -> Listing:
    age = listed.age()
    if age is None:
        raise ValueError("it is dated in the future")
    return replace(Listing.of(tpus, now - age, now - age, pools), date=date_of(listed.wall))

"""Bugs to plant in a real replica, each with the faults that expose it and the rule that must catch it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tpu_discovery_service.cache.disk import DiskCopy
from tpu_discovery_service.cache.poller import Poller
from tpu_discovery_service.fleet import addresses
from tpu_discovery_service.fleet.listing import ScopeState
from tpu_discovery_service.fleet.scope import Failure, Reading
from tpu_discovery_service.fleet.snapshot import Snapshot
from tpu_discovery_service.front.front import Front


class Bug(NamedTuple):
    plant: Callable[[], None]
    kinds: tuple[str, ...]
    rule: str


BUGS = {}


def _bug(rule, *kinds):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, kinds, rule)

    return register


def _wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: wrapper(real, *args))


@_bug("reordered", "preempt")
def sorts_workers():
    _wrap(addresses, "endpoints", lambda real, *args: sorted(real(*args)))


@_bug("never_true", "preempt")
def skips_a_worker():
    _wrap(addresses, "endpoints", lambda real, *args: real(*args)[1:])


@_bug("older_than_age", "one_replica_cut_off")
def failure_resets_age():
    def failed(real, state, failure, now):
        listing = state.listing and replace(state.listing, started=now)
        return replace(real(state, failure, now), listing=listing)

    _wrap(ScopeState, "failed", failed)


@_bug("past_max_stale", "outage_past_max_stale")
def never_expires():
    Snapshot.usable = lambda snapshot, state, now: state.listing


@_bug("false_404", "upstream_5xx")
def outage_reads_as_empty():
    def read(real, poller):
        outcome = real(poller)
        return Reading((), frozenset()) if isinstance(outcome, Failure) else outcome

    _wrap(Poller, "_read", read)


@_bug("failed_call", "upstream_5xx")
def failure_drops_listing():
    _wrap(ScopeState, "failed", lambda real, *args: replace(real(*args), listing=None))


@_bug("listing_dropped", "restart_in_outage")
def ignores_disk_copy():
    DiskCopy.load = lambda *_: None


@_bug("memory_grew", "outage_past_max_stale", "upstream_hang", "preempt", "delete", "upstream_429")
def keeps_every_request():
    kept = []
    _wrap(Front, "at_once", lambda real, front, request: kept.append(request) or real(front, request))

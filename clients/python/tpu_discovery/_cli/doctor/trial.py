"""One real resolution, and what follows from it: this machine's rank, and what an outage would do."""

from __future__ import annotations

import argparse
import os

from ..._addresses import host_of
from ..._environment import Environment, Unusable
from ..._errors import DiscoveryError, NotFound
from ..._frameworks import position
from ..._machine import this_machine
from ..._options import Keywords, check_options
from ..._ranks import own_rank, slice_sizes
from ..._resolver import Listener
from ..._results import Resolution
from ..._subjects import named
from .. import flags
from .findings import Finding, counted


class _Notes(Listener):
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def chose(self, reason: str) -> None:
        self.findings.append(Finding("note", "name", reason))

    def warn(self, message: str) -> None:
        self.findings.append(Finding("warning", "fallback", message))


def run(args: argparse.Namespace) -> tuple[DiscoveryError | None, list[Finding]]:
    """Return the error that resolution raises, if any, and the findings."""
    notes = _Notes()
    where = Keywords(zone=args.zone, project=args.project, namespace=args.namespace, source=args.source)
    try:
        with flags.client(args) as client:
            client._listener = notes
            found = client.resolve(flags.names(args), **where)
    except DiscoveryError as error:
        return error, [*notes.findings, Finding("error", "result", str(error))]
    outage = [_outage(args, where, found)] if found.origin == "service" else []
    worker = [_worker(found)] if found.endpoints else []
    return None, [*notes.findings, _result(found), *outage, *worker]


def _result(found: Resolution) -> Finding:
    origin = "The name itself" if found.origin == "literal" else f"The {found.origin}"
    subject = f" for {found.name!r}" if found.name else ""
    detail = f"{origin} gives {counted(found.endpoints, 'worker')}{subject}, and the master {found.master!r}."
    if found.stale:
        return Finding("warning", "result", f"{detail} Its listing is stale: {found.age} s old.")
    return Finding("ok", "result", detail)


def _outage(args: argparse.Namespace, where: Keywords, found: Resolution) -> Finding:
    nothing = "If the service failed, so would resolution"
    if args.no_fallback:
        return Finding("note", "fallback", f"{nothing}: --no-fallback was given.")
    try:
        target, options = named(flags.names(args), check_options(where), "needs no fallback")
        variable, spare = Environment(os.environ).stand_in(target, options, hosts_only=False)
    except Unusable as why:
        return Finding("note", "fallback", f"{nothing}. The environment cannot stand in: {why}.")
    except DiscoveryError:  # the name came from /whoami
        return Finding("note", "fallback", f"{nothing}: only the service knows this machine's TPU.")
    detail = f"If the service failed, {variable} would answer"
    if spare.endpoints == found.endpoints:
        return Finding("ok", "fallback", f"{detail}, with the same endpoints.")
    return Finding("warning", "fallback", f"{detail}, with other endpoints. Check that they are this TPU's.")


def _worker(found: Resolution) -> Finding:
    hosts, machine = [host_of(endpoint) for endpoint in found.endpoints], this_machine()
    try:
        sizes = slice_sizes(found, os.environ)
        rank = own_rank(hosts, sizes, None, machine, os.environ)
    except NotFound as error:  # as on a laptop, where all else works
        return Finding("note", "worker", str(error))
    except DiscoveryError as error:
        return Finding("warning", "worker", f"`env` and `exec` would fail. {error}")
    index, worker = position(sizes, rank)
    match = "Its address or host name matches" if machine.matches(hosts) else "No address of its own matches"
    return Finding("ok", "worker", f"This machine is rank {rank}: worker {worker} of slice {index}. {match}.")

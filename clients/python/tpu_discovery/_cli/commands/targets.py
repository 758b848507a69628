"""`targets`: the workers, as a file for Prometheus, Ansible or ssh."""

from __future__ import annotations

import argparse
import json

from ..._errors import InvalidRequest, NotFound
from ..._http.options import NETWORKS, Keywords, check_options, filter_query
from ..._http.responses import TargetsFile
from ..._rules import terminal
from ..._rules.names import parse_ref
from .. import flags, output

_TARGET_FORMATS = ("prometheus", "ansible", "ssh-config")


def add_command(subparsers: flags.Subparsers) -> None:
    summary = "print the workers for Prometheus, Ansible or ssh"
    parser = flags.add_command(subparsers, "targets", summary, _run, has_result=False)
    parser.add_argument("program", choices=_TARGET_FORMATS, help="the program to write for")
    parser.add_argument("name", nargs="*", metavar="NAME", help="only these TPUs or groups (default: all)")
    flags.add_filters(parser)
    group = parser.add_argument_group("addresses")
    group.add_argument("--network", choices=NETWORKS, help="which addresses to use (default: internal)")
    group.add_argument("--port", type=int, help="the port to scrape, or to log in on")
    group.add_argument("--user", help="the login name, for ansible and ssh-config")
    inventory = parser.add_argument_group("as Ansible's inventory script").add_mutually_exclusive_group()
    inventory.add_argument("--list", action="store_true", help="print the whole inventory (the default)")
    inventory.add_argument("--host", metavar="NAME", help="print only this host's variables")


def _run(args: argparse.Namespace) -> int:
    _check_targets(args)
    file = _targets_file(args)
    output.warn_if_stale(file)
    if args.host is None:
        terminal.show_file(file.text)
    else:
        terminal.show_json(_host_variables(file.text, args.host))
    return 0


def _check_targets(args: argparse.Namespace) -> None:
    if args.program != "ansible" and (args.list or args.host is not None):
        raise InvalidRequest("--list and --host are for `targets ansible`. Leave them out.")
    if args.user is not None and args.program == "prometheus":
        raise InvalidRequest("--user is for ansible and ssh-config. Leave it out.")
    if args.user is not None and not (args.user and args.user.isprintable()):
        raise InvalidRequest(f"--user is {args.user[:80]!r}. Give a login name, or leave it out.")


def _targets_file(args: argparse.Namespace) -> TargetsFile:
    ref = parse_ref(",".join(args.name)) if args.name else None
    place = check_options(Keywords(zone=args.zone, project=args.project))
    place = place.narrowed_to(ref) if ref else place
    filters = {"status": args.status, **flags.place(args), "accelerator_type": args.accelerator_type}
    query = [
        *([("name", ref.name)] if ref else []),
        *filter_query({**filters, "zone": place.zone, "project": place.project}, flags.labels(args)),
        *check_options(Keywords(network=args.network, port=args.port)).query(),
        *([("user", args.user)] if args.user else []),
    ]
    service = flags.service(args)
    if ref:  # the route only filters, so a misspelt name would give an empty file
        service.summary(ref, place._replace(namespace=args.namespace or None, source=args.source or None))
    elif args.direct:
        # The route omits a scope that has always been denied. --direct has no earlier listing, so one
        # denied call would drop that scope's TPUs from the file without a warning.
        output.warn_if_incomplete(service.tpus(filter_query(filters, flags.labels(args))), "TPUs")
    return service.targets(args.program, query)


def _host_variables(inventory: str, host: str) -> object:
    hosts = json.loads(inventory)["_meta"]["hostvars"]
    if host not in hosts:
        raise NotFound(f"The inventory has no host {host[:80]!r}. Leave out --host to see them all.")
    return hosts[host]

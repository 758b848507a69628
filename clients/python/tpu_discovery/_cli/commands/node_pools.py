"""`node-pools`: how to schedule onto GKE node pools."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._errors import InvalidRequest
from ..._rules import terminal
from .. import flags, output, tables

# Each Kubernetes resource, and the member of a node pool that says how much of it a node has.
_RESOURCES = {"google.com/tpu": "tpu_chips_per_node", "nvidia.com/gpu": "allocatable_gpu_per_node"}


# Keys that YAML reads as text without quotes.
_PLAIN_KEY = re.compile(r"key|operator|value|effect|[a-z][a-z.]*/[a-z][a-z-]*")


def add_command(subparsers: flags.Subparsers) -> None:
    parser = flags.add_command(subparsers, "node-pools", "show how to schedule onto GKE node pools", _run)
    parser.add_argument("name", nargs="?", metavar="NAME", help="one pool (default: all of them)")
    parser.add_argument("--cluster", metavar="[[PROJECT/]LOCATION/]NAME", help="only in this cluster")
    parser.add_argument(
        "--pod-spec", action="store_true", help="print the part of a Pod's spec that puts it on this pool"
    )


def _run(args: argparse.Namespace) -> int:
    if args.pod_spec and args.name is None:
        raise InvalidRequest("--pod-spec is for one pool. Give its name; `node-pools` lists them.")
    pools = flags.client(args, "node pools").node_pools(args.name, cluster=args.cluster)
    output.warn_if_stale(pools)
    output.warn_if_incomplete(pools, "Pools")
    if args.json and args.pod_spec:
        terminal.show_json(_pod_spec(pools[0]))
    elif args.json:
        names = [pool["name"] for pool in pools]
        terminal.show_json({"node_pool_names": names, "node_pools": pools, "unchecked": pools.unchecked})
    elif args.pod_spec:
        terminal.show(_pod_spec_yaml(pools[0]))
    elif pools:
        terminal.show(tables.pool_table(pools) if args.name is None else tables.pool_lines(pools[0]))
    else:
        terminal.tell("No node pools to show.")
    return 0


def _pod_spec(pool: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a Pod's spec that puts it on the pool. A toleration with no effect matches all."""
    tolerations = [{k: v for k, v in each.items() if v is not None} for each in pool["tolerations"]]
    return {"nodeSelector": pool["node_selector"], **({"tolerations": tolerations} if tolerations else {})}


def _pod_spec_yaml(pool: Mapping[str, Any]) -> Iterator[str]:
    spec = _pod_spec(pool)
    yield "nodeSelector:"
    yield from (f"  {line}" for line in _yaml_pairs(spec["nodeSelector"]))
    if "tolerations" in spec:
        yield "tolerations:"
    for toleration in spec.get("tolerations", ()):
        yield from (f"{' ' if index else '-'} {line}" for index, line in enumerate(_yaml_pairs(toleration)))
    for resource, member in _RESOURCES.items():
        if isinstance(count := pool.get(member), int):
            yield f"# For a whole node, give a container: resources: {{limits: {{{resource}: {count}}}}}"


def _yaml_pairs(members: Mapping[str, object]) -> Iterator[str]:
    """Yield `key: value` lines. A JSON string is valid YAML, and keeps `true`, `010` and `a: b` as text."""
    for key, value in members.items():
        yield f"{key if _PLAIN_KEY.fullmatch(key) else json.dumps(key)}: {json.dumps(value)}"

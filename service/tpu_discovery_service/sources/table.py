"""The table of sources. The flags of `serve`, the values of ?source= and the hints in a 404 come from it."""

import importlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from tpu_discovery import InvalidRequest

from ..flags import Flag, Values, existing_file, matching
from . import Source


@dataclass(frozen=True, kw_only=True)
class SourceType:
    """One row of the table: a kind of source, and the flags that turn it on."""

    name: str
    """The `source` of its scopes and TPUs."""
    title: str
    """What messages call it."""
    module: str
    """It has `open_sources(values)`, which returns a Source for each scope. It is imported only when used."""
    flags: tuple[Flag, ...]
    """Any of these turns the source on."""
    filters: tuple[Flag, ...] = ()
    """Flags that narrow what it lists."""
    options: tuple[Flag, ...] = ()
    """Other flags that it reads. Unlike filters, they may be given while it is off."""
    check: Callable[[Values], None] = lambda values: None
    """Raises InvalidRequest if flags that are valid alone do not go together."""
    lists_tpus: bool = True
    """If False, it is not a value of ?source=, and a 404 does not suggest it."""
    local: bool = False
    """It uses no network. If it is the only scope, a failure to read it stops `serve` at start-up."""

    def is_on(self, values: Values) -> bool:
        return any(values.get(flag.name) for flag in self.flags)

    def open(self, values: Values) -> list[Source]:
        """Return a Source for each scope that the flags ask for."""
        if not self.is_on(values):
            return []
        return list(importlib.import_module(self.module, __package__).open_sources(values))

    def flag_names(self, separator: str) -> str:
        return separator.join(f"--{flag.name}" for flag in self.flags)


_project = matching(
    r"([a-z0-9.-]{1,63}:)?[a-z0-9][a-z0-9-]{0,62}",
    "one project's id, such as my-project; repeat the flag for more",
)
_zone = matching(
    r"-|[a-z][a-z0-9]{0,30}(-[a-z0-9]{1,30}){2,3}",
    "one zone, such as us-central2-b; repeat the flag for more",
)
_namespace = matching(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "one Kubernetes namespace; repeat the flag for more"
)


PROJECT = Flag(
    "project", "list this project's TPUs through the Cloud TPU API", "PROJECT", _project, repeats=True
)
ZONE = Flag("zone", "list only this zone of each project (default: every zone)", "ZONE", _zone, repeats=True)


def only_zones(given: Sequence[str]) -> tuple[str, ...]:
    """Return the zones that the values of --zone allow, or none if they mean every zone."""
    return () if "-" in given else tuple(given)


def _cluster(text: str) -> tuple[str | None, str, str]:
    match = re.fullmatch(r"(?:([^/]+)/)?([a-z][a-z0-9-]{0,62})/([a-z][a-z0-9-]{0,62})", text)
    if not match:
        raise ValueError("it must be LOCATION/NAME or PROJECT/LOCATION/NAME")
    return match[1] and _project(match[1]), match[2], match[3]


def _check_clusters(values: Values) -> None:
    for project, location, name in values["gke-cluster"]:
        if not project and len(values["project"]) != 1:
            raise InvalidRequest(
                f"'{location}/{name}', in --gke-cluster or TPU_DISCOVERY_GKE_CLUSTER, names no project. "
                "Write PROJECT/LOCATION/NAME, or give exactly one --project."
            )


def _check_compute(values: Values) -> None:
    if values["compute"] and not values["project"]:
        raise InvalidRequest("--compute lists each --project in Compute Engine. Give at least one --project.")


# fmt: off
SOURCES = (
    SourceType(
        name="cloud-tpu", title="the Cloud TPU API", module=".google.cloud_tpu",
        flags=(PROJECT,),
        filters=(ZONE,),
    ),
    SourceType(
        name="compute", title="Compute Engine", module=".compute.source",
        flags=(Flag("compute", "also list the TPU instances and instance groups of each --project"),),
        options=(
            Flag("order", "number hosts by instance name where Compute Engine gives no order",
                 "name", matching("name", "name")),
        ),
        check=_check_compute,
    ),
    SourceType(
        name="inventory", title="inventory files", module=".inventory", local=True,
        flags=(
            Flag("inventory", "serve what gcloud's list or describe printed, as JSON or YAML",
                 "FILE", existing_file, repeats=True),
        ),
    ),
    SourceType(
        name="kubernetes", title="Kubernetes", module=".kubernetes",
        flags=(
            Flag("kubeconfig", "watch the TPU pods of this file's current cluster",
                 "FILE", existing_file, repeats=True),
            Flag("in-cluster", "watch the TPU pods of the cluster that the service runs in"),
        ),
        filters=(
            Flag("namespace", "watch only this namespace (default: every namespace)",
                 "NAMESPACE", _namespace, repeats=True),
        ),
    ),
    SourceType(
        name="gke", title="GKE node pools", module=".google.node_pools", lists_tpus=False,
        flags=(
            Flag("gke-cluster", "list this cluster's node pools",
                 "[PROJECT/]LOCATION/NAME", _cluster, repeats=True),
        ),
        check=_check_clusters,
    ),
)
# fmt: on


def open_all(types: Iterable[SourceType], values: Values) -> list[Source]:
    """Return a source for each scope that the flags ask for, with files last."""
    return [source for each in sorted(types, key=lambda each: each.local) for source in each.open(values)]


def tpu_source_names() -> list[str]:
    return [source.name for source in SOURCES if source.lists_tpus]


def describe_unused(used: Collection[str]) -> tuple[str, ...]:
    """Describe each source of TPUs whose name is not in `used`, with the flags that would turn it on."""
    unused = (source for source in SOURCES if source.lists_tpus and source.name not in used)
    return tuple(f"{source.title} ({source.flag_names(', ')})" for source in unused)


def check_flags(values: Values) -> None:
    """Raise InvalidRequest if the sources' flags do not go together."""
    for source in SOURCES:
        source.check(values)
        for flag in source.filters:
            if values[flag.name] and not source.is_on(values):
                raise InvalidRequest(
                    f"--{flag.name} only narrows what is listed from {source.title}. "
                    f"Add {source.flag_names(' or ')}, or leave it out."
                )

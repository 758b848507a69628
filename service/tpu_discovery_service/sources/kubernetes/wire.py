"""The parts of Kubernetes' JSON that every kind shares. The decoder skips whatever is not declared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Raw, Struct

Record = TypeVar("Record")
Labels = tuple[tuple[str, str], ...]

_TPU = "google.com/tpu"


@dataclass(frozen=True)
class Resource(Generic[Record]):
    """A kind of object, and how to reduce one to a record: None for an object that is of no interest."""

    root: str
    plural: str
    reduce: Callable[[Raw], Record | None]
    custom: bool = False
    """A cluster need not have it."""
    selector: str = ""

    def path(self, namespace: str | None) -> str:
        return (
            f"{self.root}/namespaces/{namespace}/{self.plural}" if namespace else f"{self.root}/{self.plural}"
        )


class Message(Struct, rename="camel", frozen=True):
    pass


class Owner(Message, frozen=True):
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(Message, frozen=True):
    name: str
    uid: str
    namespace: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    def controller(self, kind: str) -> Owner | None:
        return next((one for one in self.owner_references if one.controller and one.kind == kind), None)


class Condition(Message, frozen=True):
    type: str
    status: str
    reason: str = ""


class Variable(Message, frozen=True):
    name: str
    value: str = ""


class Resources(Message, frozen=True):
    limits: dict[str, str | float] = {}
    requests: dict[str, str | float] = {}


class Container(Message, frozen=True):
    resources: Resources = Resources()
    env: tuple[Variable, ...] = ()

    @property
    def has_tpu(self) -> bool:
        amounts = (self.resources.limits.get(_TPU, 0), self.resources.requests.get(_TPU, 0))
        return any(amount not in (0, "0") for amount in amounts)


class PodSpec(Message, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}

    @property
    def tpu_container(self) -> Container | None:
        return next((each for each in self.containers + self.init_containers if each.has_tpu), None)


class Template(Message, frozen=True):
    spec: PodSpec = PodSpec()


def first_true(conditions: Iterable[Condition], *types: str) -> Condition | None:
    return next((each for each in conditions if each.type in types and each.status == "True"), None)

"""Commands to copy. Every word that comes from a listing is quoted for the shell."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from ...fleet.scope import Place
from ...fleet.selection import Selection
from ...fleet.tpu import Status
from . import links


class Command(NamedTuple):
    purpose: str
    line: str


def commands(selection: Selection, place: Place) -> list[Command]:
    return [*_own(selection, place), *_upstream(selection)]


def _own(selection: Selection, place: Place) -> Iterator[Command]:
    name, status = selection.name, selection.worst.status
    flags = [f"--{field}={value}" for field, value in vars(place).items() if value]

    def line(*words: str) -> str:
        operands = ["--", name] if name.startswith("-") else [name]
        return shlex.join(["tpu-discovery", *words, *flags, *operands])

    if status is Status.READY:
        yield Command("List the endpoints", line("endpoints"))
        yield Command("Get the ClusterSpec", line("cluster-spec"))
        yield Command("Get rank 0's variables for JAX", line("env", "--framework=jax", "--rank=0"))
        path = shlex.quote(links.api(name, place, "/endpoints"))
        token = '-H "Authorization: Bearer $TPU_DISCOVERY_TOKEN"'
        yield Command("Ask with curl", f'curl -fsS {token} "$TPU_DISCOVERY_URL"{path}')
    else:
        yield Command("Describe it", line("describe"))
        if status is not Status.GONE:
            yield Command("Wait until it is ready", line("wait"))
    yield Command("Follow its changes", line("watch"))


def _upstream(selection: Selection) -> Iterator[Command]:
    tpu = selection.slices[0]
    if tpu.namespace:
        words = ["kubectl", "get", "pods", f"--namespace={tpu.namespace}", "--output=wide"]
        yield Command("List the namespace's pods", shlex.join(words))
    elif tpu.project and tpu.zone and selection.worst.status is Status.READY and tpu.name[0] != "-":
        where = [f"--project={tpu.project}", f"--zone={tpu.zone}", "--worker=0"]
        words = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", tpu.name, *where]
        yield Command("Log in to the first worker", shlex.join(words))

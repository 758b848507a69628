"""A note from `run` to its `--on-loss` command: this TPU was lost to Google, and is still listed.

If `create --replace` then finds it gone, a person has deleted it since. When `create` or `delete` deletes it,
it removes the note. So a script can call `create` more than once, and `run` learns whose doing that was.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_discovery_service.fleet.tpu import Selection

from .resources import Phase, Ref, Resource

_VARIABLE = "TPU_DISCOVERY_LOST_FILE"


@dataclass(frozen=True)
class LostTpu:
    path: Path
    project: str = ""
    zone: str = ""
    name: str = ""
    unwell_uid: str = ""
    """Set if Google has not ended it, but `run` has given up waiting for its repair."""

    @property
    def variables(self) -> dict[str, str]:
        return {_VARIABLE: str(self.path)}

    @property
    def forgotten(self) -> bool:
        return not self.path.exists()

    def is_among(self, refs: Iterable[Ref]) -> bool:
        return (self.project, self.zone, self.name) in ((ref.project, ref.zone, ref.name) for ref in refs)

    def is_beyond_repair(self, found: Resource) -> bool:
        unwell = found.phase in (Phase.UNHEALTHY, Phase.PENDING) and bool(found.tpus)
        return unwell and Selection(self.name, found.tpus).uid == self.unwell_uid

    def forget_if_among(self, deleted: Iterable[Resource]) -> None:
        if any(each.ref.zone == self.zone and self.name in (each.ref.name, *each.names) for each in deleted):
            self.path.unlink(missing_ok=True)


@contextmanager
def note_lost(place: Sequence[str]) -> Iterator[LostTpu]:
    """`place` is a project, a zone, a name and perhaps an `unwell_uid`. It is empty if nothing is listed."""
    with tempfile.TemporaryDirectory(prefix="tpu-discovery-") as folder:
        note = LostTpu(Path(folder, "lost"), *place)
        note.path.write_text(" ".join(place))
        yield note


def read_lost() -> LostTpu | None:
    with suppress(KeyError, OSError, ValueError):
        path = Path(os.environ[_VARIABLE])
        project, zone, name, *rest = path.read_text().split()
        return LostTpu(path, project, zone, name, *rest[:1])
    return None

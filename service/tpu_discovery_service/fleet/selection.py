"""What a name stands for: one slice, or several in order."""

from dataclasses import dataclass

from .tpu import Status, Tpu, digest

_BEST_FIRST = tuple(Status)


@dataclass(frozen=True)
class Selection:
    name: str
    slices: tuple[Tpu, ...]

    @property
    def generation(self) -> str:
        generations = [tpu.generation for tpu in self.slices]
        return generations[0] if len(generations) == 1 else digest(*generations)

    @property
    def uid(self) -> str | None:
        """None if a slice has none, as in a disk copy that an earlier release saved."""
        uids = [tpu.uid for tpu in self.slices]
        return uids[0] if len(uids) == 1 else None if None in uids else digest(*uids)

    @property
    def part_of(self) -> str | None:
        """If this is one slice of a multislice job, named alone: that job's name."""
        first = self.slices[0]
        return first.group if first.multislice and len(self.slices) == 1 and self.name == first.name else None

    @property
    def worst(self) -> Tpu:
        """The first slice with the worst status. Its status and state are those of the whole."""
        return max(self.slices, key=lambda tpu: _BEST_FIRST.index(tpu.status))

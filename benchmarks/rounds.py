"""Alternating rounds, so that a noisy spell falls on every contestant alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence

ROUNDS = 3

Figures = dict[str, float]


def alternate(contestants: Mapping[str, Callable[[], Sequence[float]]]) -> dict[str, list[float]]:
    """The median, over the rounds, of each of a contestant's figures."""
    results: dict[str, list[Sequence[float]]] = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, contestant in contestants.items():
            results[name].append(contestant())
    return {name: list(map(statistics.median, zip(*rounds, strict=True))) for name, rounds in results.items()}

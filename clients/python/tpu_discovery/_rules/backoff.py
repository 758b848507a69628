"""Exponential back-off, for every loop that retries."""


def backoff(failures: int, first: float, longest: float) -> float:
    """Return the pause after a failure that `failures` others came before: `first`, doubled for each."""
    return min(first * 2.0 ** min(failures, 64), longest)

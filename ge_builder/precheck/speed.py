"""Tell what is slow from what met a busy moment: only what lags in nearly every round is named."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

FIRST_ROUNDS = 3
MOST_ROUNDS = 9
"""Further rounds are run only while something still looks slow."""
_SHARE_OF_ROUNDS = 0.75

Key = TypeVar("Key")


def upper_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 3 // 4]


def laggards(
    speeds: Mapping[Key, Sequence[float]],
    ratio: float,
    usual: Callable[[Sequence[float]], float] = statistics.median_high,
) -> dict[Key, float]:
    """The items at least `ratio` times slower than usual, each with the usual speed. `speeds` has a value a round.

    The high median makes the faster of two the measure of the slower.
    """
    norms = [usual(values) for values in zip(*speeds.values(), strict=True)]
    return {
        key: statistics.median(norms)
        for key, rounds in speeds.items()
        if sum(speed * ratio <= norm for speed, norm in zip(rounds, norms, strict=True))
        >= _SHARE_OF_ROUNDS * len(norms)
    }

"""No verdict on a randomly damaged sharding contradicts a float64 simulation."""

import pytest

from tests.support.mutants import sweep


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 320), marks=pytest.mark.slow)], ids=lambda seeds: str(len(seeds))
)
def test_no_verdict_is_false_and_few_are_undecided(seeds):
    counts, false = sweep(seeds)
    assert false == []
    assert not counts[False, "undecided", False], "a right sharding was not proved"
    assert counts[True, "refuted", True] >= 9 * counts[True, "undecided", True]
    assert counts[True, "refuted", True] > len(seeds) / 3

"""The kinds of mistake, and words that their accounts share."""

from __future__ import annotations

import enum
from typing import TypeAlias

from ge_builder.analysis.proof.terms import Factors
from ge_builder.analysis.proof.values import Held

READS_PADDING = "reads padding as if it were data. Cut the padding off first, or mask it."
PAIRS_WRONGLY = "pairs parts that don't belong together. Give the rank the same range of each, along the same axis."
ADDS_TO_PARTIAL = (
    "adds a value that is complete to a partial sum, and no all-reduce completes that sum. "
    "All-reduce the partial sum first."
)
TAKES_PARTIAL = "is not linear, and takes a partial sum. All-reduce the sum first."


class Mistake(enum.StrEnum):
    MISSING_REDUCTION = "missing reduction"
    SURPLUS_REDUCTION = "surplus reduction"
    WRONG_REDUCTION = "wrong reduction"
    WRONG_GROUP = "wrong group"
    WRONG_SCALE = "wrong scale"
    WRONG_OFFSET = "wrong offset"
    WRONG_AXIS = "wrong axis"
    WRONG_ORDER = "wrong order"
    PADDING = "unmasked padding"
    COUNTED_ON_EVERY_RANK = "counted on every rank"
    NONLINEAR_ON_PARTIAL = "nonlinear operator on a partial sum"
    MISSING_TERM = "missing term"
    MISMATCHED_CALLS = "mismatched collectives"
    OTHER = "different computation"


Finding: TypeAlias = tuple[Held, Mistake, str]
"""A wrong node's result, its mistake, and a sentence that goes on from its name and gives the fix."""


def product_words(factors: Factors) -> str:
    leaves = [atom.leaf.name for atom, _ in factors if atom.leaf]
    if len(factors) == len(leaves) == 1:
        return leaves[0]
    return f"the product with {leaves[-1]}" if leaves else "a value" if factors else "a constant"


def group_words(held: Held) -> str:
    assert held.group is not None
    return f'group "{held.group[1]}" ({held.group[2]} ranks)'

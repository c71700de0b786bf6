"""Say in words what a rank holds in a value."""

from __future__ import annotations

import math

from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.landmarks import Landmarks, amounts, by_factors, nearly, position
from ge_builder.analysis.proof.tensors import Tensor
from ge_builder.analysis.proof.terms import Factors, Term, generic
from ge_builder.analysis.proof.values import Held

_SYMBOLIC = 1 << 64
"""Sizes that vary stand as numbers above this."""


class Holdings:
    def __init__(self, landmarks: Landmarks) -> None:
        self._landmarks = landmarks

    def partial_sum(self, held: Held) -> tuple[Factors, int, int] | None:
        """If it sums fewer products of some kind than the one-rank graph does: which, how many, and of how many."""
        for block in held.tensor.blocks:
            for factors, own in amounts(block.terms).items():
                theirs = [amounts(x.block.terms)[factors].products for x in self._landmarks.having(factors)]
                if theirs and own.products < max(theirs) and own.products not in theirs:
                    return factors, own.products, max(theirs)
        return None

    def is_part(self, held: Held) -> bool:
        """Whether it is some of the elements of one of the one-rank graph's values."""
        found = self._landmarks.located(held) if held.tensor.blocks and held.is_plain else None
        return found is not None and bool(_pieces(held, *found) or _box(*found))

    def is_scattered(self, held: Held) -> bool:
        """Whether its elements, in whatever order, don't fill a box of the one-rank graph's value."""
        found = self._landmarks.located(held)
        return found is not None and bool(_pieces(held, *found))

    def label(self, held: Held) -> str:
        """A few words for an edge of a drawing."""
        if not held.tensor.blocks:
            return "empty"
        if self.partial_sum(held):
            return "partial sum"
        if (found := self._landmarks.located(held)) is None:
            return "whole" if not any(term.factors for term in held.tensor.terms) else "this rank's own"
        return _pieces(held, *found) or _box(*found) or "whole"

    def describe(self, held: Held) -> str:
        tensor, where = held.tensor, f"on rank {held.rank}"
        if held.sorted is not None:
            return f"rows that are sorted by expert {where}, from {held.at.label}"
        if not any(term.factors for term in tensor.terms):
            numbers = {sum(term.coefficient for term in block.terms) for block in tensor.blocks}
            return f"the number {numbers.pop():g}" if len(numbers) == 1 else f"constants {where}"
        if partial := self.partial_sum(held):
            factors, own, full = partial
            share = self._share(tensor, factors, own, full)
            return f"a partial sum over {share} {where}, from {_maker(held, factors).at.label}"
        made = "" if held.at.is_start else f", from {held.at.label}"
        if tensor.foreign:
            return f"something that the one-rank graph never computes, {where}{made}"
        if (found := self._landmarks.located(held)) is None:
            return f"pieces of {_leaves(tensor) or 'several values'} {where}{made or f', made by {held.at.label}'}"
        value, box = found
        part, scale = _pieces(held, value, box) or _box(value, box), _scale(tensor, value.tensor)
        subject = _leaves(value.tensor) if value.at.is_start else ""
        subject = subject or f"the one-rank graph's {value.at.name}"
        return f"{scale}{part or 'all'} of {subject} {where}{made or f', made by {held.at.label}'}"

    def _share(self, tensor: Tensor, factors: Factors, own: int, full: int) -> str:
        if full > _SYMBOLIC:
            return "some of the terms"
        term = next(term for term in tensor.terms if term.factors == factors)
        for mark in self._landmarks.having(factors):
            whole: Term = by_factors(mark.block.terms)[factors][0]
            found = position(term.offset, [whole], mark.block.extent) if len(whole.sums) == 1 else None
            if found is not None and term.products == own and len(term.sums) <= 1:
                return f"indices {found[-1]}-{found[-1] + own - 1} of {full}"
        return f"{own} of {full} terms"


def _maker(held: Held, factors: Factors) -> Held:
    """The call that summed this kind of product, on the way to a value."""

    def sums(x: Held) -> set[object]:
        return {term.products for term in x.tensor.terms if term.factors == factors}

    while (earlier := next((x for x in held.sources if sums(x) & sums(held)), None)) is not None:
        held = earlier
    return held


def _box(value: Held, box: list[tuple[int, int]]) -> str:
    sizes = generic(shape_of(value.type))
    cut = [(axis, *span) for axis, span in enumerate(box) if span != (0, sizes[axis])]
    return " and ".join(
        f"a part of axis {axis}" if sizes[axis] > _SYMBOLIC else f"{start}-{stop - 1} of {sizes[axis]} on axis {axis}"
        for axis, start, stop in cut
    )


def _pieces(held: Held, value: Held, box: list[tuple[int, int]]) -> str:
    """What to say of a part that does not fill its box, such as a rank's share of a fused QKV."""
    own, sizes = generic(shape_of(held.type)), generic(shape_of(value.type))
    if math.prod(own) >= math.prod(stop - start for start, stop in box):
        return ""
    cut = [axis for axis, size in enumerate(sizes) if len(own) == len(sizes) and own[axis] != size]
    is_plain = len(cut) == 1 and own[cut[0]] < sizes[cut[0]] <= _SYMBOLIC
    return f"pieces of {sizes[cut[0]]} on axis {cut[0]}" if is_plain else "pieces"


def _leaves(tensor: Tensor) -> str:
    atoms = dict.fromkeys(atom for term in tensor.terms for atom, _ in term.factors)
    return " and ".join(atom.leaf.name for atom in atoms if atom.leaf) if all(x.leaf for x in atoms) else ""


def _scale(tensor: Tensor, like: Tensor) -> str:
    own, theirs = (
        amounts(tensor.blocks[0].terms),
        {k: x for block in like.blocks for k, x in amounts(block.terms).items()},
    )
    ratios = [
        own[factors].coefficient / theirs[factors].coefficient
        for factors in own
        if factors in theirs and theirs[factors].coefficient
    ]
    return (
        f"{ratios[0]:.4g} times "
        if ratios and not nearly(ratios[0], 1) and all(nearly(x, ratios[0]) for x in ratios)
        else ""
    )

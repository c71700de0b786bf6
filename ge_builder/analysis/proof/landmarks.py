"""The one-rank graph's values, indexed so that a rank's formula can be located among them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ge_builder.analysis.proof.atoms import PICKS
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.tensors import Block, Tensor
from ge_builder.analysis.proof.terms import Factors, Term, Terms, Vector, generic, moved
from ge_builder.analysis.proof.values import Held

_MOST_TRIES = 24


class Landmark(NamedTuple):
    """A block of one of the one-rank graph's values."""

    held: Held
    tensor: Tensor
    block: Block


class Amount(NamedTuple):
    """How much of one kind of product a sum holds."""

    products: int
    coefficient: float
    """Their mean one."""
    error: float = 0.0
    """How far rounding may have moved it, relatively."""

    def is_as_large(self, other: Amount) -> bool:
        leeway = min(0.004, self.error + other.error + 1e-6)
        return abs(self.coefficient - other.coefficient) <= leeway * abs(other.coefficient)


def by_factors(terms: Terms) -> dict[Factors, list[Term]]:
    found: dict[Factors, list[Term]] = {}
    for term in terms:
        found.setdefault(term.factors, []).append(term)
    return found


def amounts(terms: Terms) -> dict[Factors, Amount]:
    found = {}
    for factors, own in by_factors(terms).items():
        counts = generic(tuple(term.products for term in own))
        mean = sum(term.coefficient * (n / sum(counts)) for term, n in zip(own, counts, strict=True))
        found[factors] = Amount(sum(counts), mean, max(term.error for term in own))
    return found


def ancestors(ends: Iterable[Held]) -> list[Held]:
    """These values and all that went into them, in the order that they were made."""
    found = set(ends)
    pending = list(found)
    while pending:
        fresh = [x for x in pending.pop().sources if x not in found]
        found.update(fresh)
        pending += fresh
    return sorted(found, key=lambda held: held.order)


class Landmarks:
    def __init__(self, values: Sequence[Held]) -> None:
        self.values = values
        self._blocks: dict[Factors, list[Landmark]] = {}
        self._by_atom: dict[object, list[Factors]] = {}
        for held in values:
            for tensor in filter(None, (held.tensor, held.tensor.sealed)):
                for block in tensor.blocks:
                    for factors in by_factors(block.terms):
                        self._blocks.setdefault(factors, []).append(Landmark(held, tensor, block))
        for factors in self._blocks:
            for atom, _ in factors:
                self._by_atom.setdefault(atom, []).append(factors)

    def having(self, factors: Factors) -> Sequence[Landmark]:
        return self._blocks.get(factors, ())

    def is_part_of_a_product(self, factors: Factors) -> bool:
        atoms = {atom for atom, _ in factors}
        if self.having(tuple(x for x in factors if x[0].key[0] != PICKS)):  # picked from rows that are all the same
            return True
        return any(atoms <= {atom for atom, _ in other} for other in self._by_atom.get(factors[0][0], ()))

    def fits(self, block: Block) -> bool:
        """Whether the one-rank graph combines these atoms at these coordinates, in whatever amounts."""
        own = {factors: terms for factors, terms in by_factors(block.terms).items() if not _is_a_number(terms)}
        if not all(self.having(factors) or self.is_part_of_a_product(factors) for factors in own):
            return False
        own = {factors: terms for factors, terms in own.items() if self.having(factors)}
        for factors, terms in own.items():
            theirs = [
                (x, mark.block.extent)
                for mark in self.having(factors)
                for x in mark.block.terms
                if x.factors == factors
            ]
            theirs = list(dict.fromkeys(theirs))
            points = (point for term in terms[:8] for point in corners([term], block.extent))
            if not all(any(position(point, [x], extent) is not None for x, extent in theirs) for point in points):
                return False
            if not all(_sums_alike(term, theirs) for term in terms[:8] if term.sums):
                return False
        if not all(self._is_one_sum(terms) for terms in own.values() if len(terms) > 1):
            return False
        return len(own) < 2 or self._fit_together(own, block.extent)

    def _is_one_sum(self, terms: Sequence[Term]) -> bool:
        """Whether terms of one kind belong to the same element of some value, where that is one term."""
        marks = [(by_factors(x.block.terms)[terms[0].factors], x.block.extent) for x in self.having(terms[0].factors)]
        for theirs, extent in marks:
            places = [position(term.offset, theirs[:1], extent) for term in terms[:16]]
            if len(theirs) > 1 or (None not in places and len({tuple((x or ())[: len(extent)]) for x in places}) == 1):
                return True
        return False

    def _fit_together(self, own: dict[Factors, list[Term]], extent: Vector) -> bool:
        marks = [(by_factors(x.block.terms), x.block.extent) for x in self.having(next(iter(own)))]
        marks = [(theirs, size) for theirs, size in marks if own.keys() <= theirs.keys()]
        if not marks or any(len(theirs[factors]) > 1 for theirs, _ in marks for factors in own):
            return True
        # A value that was summed further holds these kinds at any pair of places, so it says nothing.
        alike = [x for x in marks if all(len(x[0][k][0].sums) <= len(terms[0].sums) for k, terms in own.items())]
        marks = alike or marks
        # Where the sums begin was checked for each kind alone. Here it is how the kinds move along the digits.
        joint = dict.fromkeys((tuple(theirs[factors][0] for factors in own), size) for theirs, size in marks)
        points = corners([terms[0]._replace(sums=()) for terms in own.values()], extent)
        return all(any(position(point, terms, size) is not None for terms, size in joint) for point in points)

    def located(self, held: Held) -> tuple[Held, list[tuple[int, int]]] | None:
        """The one-rank value that this one is a box of, and the box. Sizes that vary stand as very large numbers."""
        first, last = held.tensor.blocks[0], max(held.tensor.blocks, key=lambda x: generic(x.start))
        first = min(held.tensor.blocks, key=lambda x: generic(x.start))
        factors = next((x for x in by_factors(first.terms) if x), None)
        marks = [x for x in self.having(factors or ()) if x.tensor is x.held.tensor]
        marks.sort(key=lambda x: (x.held.at.op_type != held.at.op_type, x.held.type.rank != held.type.rank))
        for value in dict.fromkeys(x.held for x in marks):
            ends = [_place_in(value, first, at_end=False), _place_in(value, last, at_end=True)]
            if ends[0] is not None and ends[1] is not None:
                return value, [(a, b + 1) for a, b in zip(ends[0], ends[1], strict=True)]
        return None


def _is_a_number(terms: Sequence[Term]) -> bool:
    """Whether they are one number, such as a size or a mask's infinity. A rank's own is as right as any."""
    numbers: list[list[object]] = [[], [("count",)], [("infinity",)]]
    return all([atom.key for atom, _ in x.factors] in numbers and not any(map(any, x.steps)) for x in terms)


def _sums_alike(term: Term, theirs: Sequence[tuple[Term, Vector]]) -> bool:
    """Whether a term's sums stay within one element of one of the one-rank graph's values."""
    points = list(corners([term._replace(steps=())], ()))
    for other, extent in theirs:
        places = [position(point, [other], extent) for point in points]
        if None not in places and len({tuple((x or ())[: len(extent)]) for x in places}) == 1:
            return True
    return len(theirs) > _MOST_TRIES or not any(other.sums for other, _ in theirs)


def _place_in(value: Held, block: Block, *, at_end: bool) -> list[int] | None:
    """The index in `value` of the first or the last element of a rank's block."""
    own = by_factors(block.terms)
    if not (terms := [x[0] for x in own.values()]):
        return None
    point = tuple(x for term in terms for x in term.offset)
    for step, size in zip(_steps(terms), block.extent, strict=False) if at_end else ():
        point = moved(point, step, size - 1)
    for other in value.tensor.blocks:
        theirs = by_factors(other.terms)
        if (
            theirs.keys() == own.keys()
            and (found := position(point, [theirs[x][0] for x in own], other.extent)) is not None
        ):
            flat = 0
            for size, start, index in zip(generic(value.tensor.digits), generic(other.start), found, strict=False):
                flat = flat * size + start + index
            place = []
            for size in reversed(generic(shape_of(value.type))):
                flat, index = divmod(flat, size)
                place.append(index)
            return place[::-1]
    return None


def _steps(terms: Sequence[Term]) -> list[Vector]:
    return [tuple(x for step in steps for x in step) for steps in zip(*(term.steps for term in terms), strict=True)]


def _modes(terms: Sequence[Term], extent: Vector) -> list[tuple[int, list[int]]]:
    """The extent and the vector of each digit, then of each sum, with the terms' coordinates side by side."""
    modes = list(zip(extent, _steps(terms), strict=True))
    widths = [len(term.offset) for term in terms]
    for k, term in enumerate(terms):
        before, after = (0,) * sum(widths[:k]), (0,) * sum(widths[k + 1 :])
        modes += [(size, before + vector + after) for size, vector in term.sums]
    return [(generic((size,))[0], generic(vector)) for size, vector in modes]


def corners(terms: Sequence[Term], extent: Vector) -> Iterator[Vector]:
    """The first point, the last, and the second and the last along each digit and each sum."""
    first = last = tuple(generic(tuple(x for term in terms for x in term.offset)))
    yield first
    for size, vector in _modes(terms, extent):
        if size > 1:
            yield from (moved(first, tuple(vector), times) for times in {1, size - 1})
            last = moved(last, tuple(vector), size - 1)  # type: ignore[assignment]
    yield last


def lies_within(term: Term, extent: Vector, other: Term, size: Vector) -> bool:
    """Whether a box of one atom's elements lies in another."""
    return all(position(point, [other], size) is not None for point in corners([term], extent))


def position(point: Vector, terms: Sequence[Term], extent: Vector) -> list[int] | None:
    """The index along each digit, then along each sum, at which these terms have the coordinates `point`."""
    return _position(point, tuple(Term(1.0, 0.0, (), *term[3:]) for term in terms), extent)


@functools.lru_cache(maxsize=1 << 14)
def _position(point: Vector, terms: Sequence[Term], extent: Vector) -> list[int] | None:
    first = generic(tuple(x for term in terms for x in term.offset))
    modes = _modes(terms, extent)
    found = _solved([a - b for a, b in zip(generic(point), first, strict=True)], dict(enumerate(modes)))
    return None if found is None else [found.get(k, 0) for k in range(len(modes))]


def _solved(rest: list[int], modes: dict[int, tuple[int, list[int]]]) -> dict[int, int] | None:
    modes = {k: mode for k, mode in modes.items() if mode[0] > 1 and any(mode[1])}
    if not modes:
        return None if any(rest) else {}
    best: tuple[int, int, int] | None = None
    for k, (size, vector) in modes.items():
        low, high = 0, size - 1
        for row, step in enumerate(vector):
            if step:
                reach = [(n - 1) * other[row] for j, (n, other) in modes.items() if j != k]
                ends = rest[row] - sum(max(x, 0) for x in reach), rest[row] - sum(min(x, 0) for x in reach)
                a, b = ends if step > 0 else ends[::-1]
                low, high = max(low, -(-a // step)), min(high, b // step)
        if best is None or high - low < best[2] - best[1]:
            best = k, low, high
        if high <= low:
            break
    assert best is not None
    k, low, high = best
    others = {j: mode for j, mode in modes.items() if j != k}
    for index in range(low, min(high + 1, low + _MOST_TRIES)):
        found = _solved([x - index * step for x, step in zip(rest, modes[k][1], strict=True)], others)
        if found is not None:
            return found | {k: index}
    return None


def nearly(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=0.012)

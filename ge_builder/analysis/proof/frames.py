"""Lay a call's operands over each other by their factors, compute block by block, and gather the result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ge_builder.analysis.proof.tensors import (
    EMPTY,
    Block,
    Tensor,
    aligned,
    arranged,
    clipped,
    coalesced,
    count,
    put,
    whole,
)
from ge_builder.analysis.proof.terms import Term, Terms, Vector, equal, simplified, summed_over
from ge_builder.ir.polynomial import Number

Shape: TypeAlias = Sequence[tuple[str, Number]]
"""A tensor's factors in row-major order, each with its size."""
Operand: TypeAlias = tuple[Tensor, Shape]


class Cell(NamedTuple):
    """A box of a frame's digits in which each operand is one sum of terms."""

    start: Vector
    extent: Vector
    operands: Sequence[Terms]

    def slice(self, digit: int, index: int) -> Cell:
        at = self.start[digit] + index
        parts = [clipped(Block(self.start, self.extent, terms), digit, at, at + 1) for terms in self.operands]
        return Cell(put(self.start, digit, at), put(self.extent, digit, 1), [x.terms for x in parts if x])


class Frame:
    """The digits of the factors that a call's operands share.

    An operand's other factors are read whole. Its terms then sum over them, with the element's place among them as
    one more coordinate, so that an argument's identity does not depend on how it is cut into blocks.
    """

    def __init__(self, operands: Sequence[Operand], shared: Shape) -> None:
        names = dict(shared)
        shapes = [
            [(name if name in names else f"{k} {at}", size) for at, (name, size) in enumerate(shape)]
            for k, (_, shape) in enumerate(operands)
        ]
        tensors, radix = aligned([tensor for tensor, _ in operands], shapes)
        self.digits: list[Number] = []
        self._places: dict[str, range] = {}
        for name, size in names.items():
            first = len(self.digits)
            self.digits += radix.get(name, [size] * (size != 1))
            self._places[name] = range(first, len(self.digits))
        self._blocks = []
        for tensor, shape in zip(tensors, shapes, strict=True):
            places = [at for name, _ in shape for at in self._places.get(name) or [-1] * len(radix[name])]
            self._blocks.append(self._laid_out(tensor, places))

    def _laid_out(self, tensor: Tensor, places: Sequence[int]) -> Sequence[Block]:
        order = [places.index(at) if at in places else -1 for at in range(len(self.digits))]
        private = [digit for digit, at in enumerate(places) if at < 0]
        if not private:
            return arranged(tensor, order, self.digits).blocks
        strides = {digit: count(tensor.digits[k] for k in private if k > digit) for digit in private}
        blocks = []
        for start, extent, terms in tensor.blocks:
            place = sum(start[digit] * stride for digit, stride in strides.items())
            placed = []
            for coefficient, error, factors, offset, steps, sums in terms:
                steps = tuple([(strides.get(digit, 0), *step) for digit, step in enumerate(steps)])
                sums = tuple([(n, (0, *vector)) for n, vector in sums])
                term = Term(coefficient, error, factors, (place, *offset), steps, sums)
                placed.append(summed_over(term, private, extent, order))
            start = tuple([start[k] if k >= 0 else 0 for k in order])
            extent = tuple([extent[k] if k >= 0 else size for k, size in zip(order, self.digits, strict=True)])
            blocks.append(Block(start, extent, tuple(placed)))
        return blocks

    def cells(self) -> Iterator[Cell]:
        return overlay(self.digits, self._blocks)

    def digits_of(self, names: Iterable[str]) -> list[int]:
        return [digit for name in names for digit in self._places[name]]

    def gathered(
        self,
        blocks: Iterable[Block],
        shape: Shape,
        summed: Collection[str] = (),
        extreme: Callable[[Terms, int], Terms] | None = None,
    ) -> Tensor:
        """The result, from blocks over the frame's digits. It repeats along factors that the frame lacks.

        With `extreme`, the `summed` factors list the members of a set, and it gives their maximum or minimum.
        """
        order = [digit for name, size in shape for digit in self._places.get(name, [-1] * (size != 1))]
        new = iter(size for name, size in shape if name not in self._places and size != 1)
        digits = [self.digits[digit] if digit >= 0 else next(new) for digit in order]
        if not (gone := self.digits_of(summed)):
            return coalesced(arranged(Tensor(self.digits, blocks), order, digits))
        parts = [
            Block(
                tuple([start[k] if k >= 0 else 0 for k in order]),
                tuple([extent[k] if k >= 0 else size for k, size in zip(order, digits, strict=True)]),
                tuple(
                    [summed_over(x, [k for k in gone if not extreme or any(x.steps[k])], extent, order) for x in terms]
                ),
            )
            for start, extent, terms in blocks
        ]
        found = [
            Block(start, extent, extreme(terms, len(digits)) if extreme else simplified(terms))
            for start, extent, (terms,) in overlay(digits, [parts])
        ]
        return coalesced(Tensor(digits, found))


def overlay(digits: Sequence[Number], operands: Sequence[Sequence[Block]]) -> Iterator[Cell]:
    """Cut the digits into boxes that no block's edge crosses. Blocks of one operand that overlap are added."""
    pending = [((0,) * len(digits), tuple(digits), operands)]
    while pending:
        start, extent, parts = pending.pop()
        edge = _middle_edge(start, extent, parts)
        if edge is None:
            terms = [x[0].terms if len(x) == 1 else tuple([term for block in x for term in block.terms]) for x in parts]
            yield Cell(start, extent, terms)
            continue
        digit, at = edge
        for low, high in ((at, start[digit] + extent[digit]), (start[digit], at)):
            inside = [[part for block in x if (part := clipped(block, digit, low, high))] for x in parts]
            pending.append((put(start, digit, low), put(extent, digit, high - low), inside))  # type: ignore[arg-type]


def _middle_edge(start: Vector, extent: Vector, operands: Sequence[Sequence[Block]]) -> tuple[int, Number] | None:
    smaller = [block for blocks in operands for block in blocks if block.extent != extent]
    if not smaller:
        return None
    first, length, _ = smaller[len(smaller) // 2]
    digit = next(k for k, size in enumerate(extent) if length[k] != size)
    return digit, first[digit] if first[digit] != start[digit] else first[digit] + length[digit]


def combined(tensors: Sequence[Tensor], function: Callable[[Sequence[Terms]], Terms]) -> Tensor:
    """`function` of the terms of tensors that have one shape."""
    if tensors[0] is EMPTY:
        return EMPTY
    shape = [("all", count(tensors[0].digits))]
    frame = Frame([(tensor, shape) for tensor in tensors], shape)
    return frame.gathered((Block(x.start, x.extent, function(x.operands)) for x in frame.cells()), shape)


def total(tensors: Sequence[Tensor]) -> Tensor:
    return combined(tensors, lambda operands: simplified([term for terms in operands for term in terms]))


def differences(a: Tensor, b: Tensor) -> Iterator[Cell]:
    """The cells in which two tensors of one shape have different formulas."""
    if a is not b and a is not EMPTY:
        shape = [("all", count(a.digits))]
        yield from (cell for cell in Frame([(a, shape), (b, shape)], shape).cells() if not equal(*cell.operands))


def same(a: Tensor, b: Tensor) -> bool:
    return next(differences(a, b), None) is None


def mapped(tensor: Tensor, function: Callable[[Terms], Terms]) -> Tensor:
    blocks = [Block(start, extent, function(terms)) for start, extent, terms in tensor.blocks]
    return Tensor(tensor.digits, blocks) if blocks else EMPTY


def zeros(size: Number) -> Tensor:
    return whole([size], ())

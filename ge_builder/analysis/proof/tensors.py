"""Symbolic tensors, and the ways to move their elements.

A tensor's elements stand in row-major order, numbered in a mixed radix: its digits. Those are as fine as the reshapes
so far have needed, and say nothing of the axes, so a reshape changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ge_builder.analysis.proof.terms import (
    Term,
    Terms,
    Unsupported,
    Vector,
    difference,
    generic,
    moved,
    stretched,
    summed_over,
)
from ge_builder.ir.polynomial import Number, Undecidable, exact_quotient, is_whole, surely_at_most

T = TypeVar("T")
MOST_BLOCKS = 4096


class PastTheEnd(Unsupported):
    """Elements are taken from beyond an axis, whatever the sizes."""


class Block(NamedTuple):
    """A box of digits whose elements are one sum of terms. Steps along a digit of extent 1 are zero."""

    start: Vector
    extent: Vector
    terms: Terms


class Tensor:
    """Blocks that fill the digits without overlap. No digit has size 1, and an empty tensor has no blocks."""

    __slots__ = ("blocks", "digits", "sealed")

    def __init__(self, digits: Sequence[Number], blocks: Iterable[Block]) -> None:
        self.digits, self.blocks = tuple(digits), tuple(blocks)
        self.sealed: Tensor | None = None
        """The same tensor with one product in each block, once it was needed."""
        if len(self.blocks) > MOST_BLOCKS:
            raise Unsupported(f"a value falls into more than {MOST_BLOCKS} pieces")

    @property
    def terms(self) -> Iterator[Term]:
        return (term for block in self.blocks for term in block.terms)

    @property
    def foreign(self) -> bool:
        """Whether it holds something that the one-rank graph never computes."""
        return any(atom.foreign for block in self.blocks for term in block.terms for atom, _ in term.factors)


EMPTY = Tensor((0,), ())


def count(sizes: Iterable[Number]) -> Number:
    return math.prod(sizes)


def whole(shape: Sequence[Number], terms: Terms) -> Tensor:
    """A tensor of one block, whose terms have a step for each axis."""
    return of_blocks(shape, [Block((0,) * len(shape), tuple(shape), terms)])


def of_blocks(shape: Sequence[Number], blocks: Iterable[Block]) -> Tensor:
    """A tensor from blocks over digits that may have size 1, and whose steps there may be anything."""
    if 0 in shape:
        return EMPTY
    kept = [k for k, size in enumerate(shape) if size != 1]
    return Tensor([shape[k] for k in kept], (_over(block, kept) for block in blocks))


def _over(block: Block, kept: Sequence[int]) -> Block:
    start, extent, terms = block
    steps = [k if extent[k] != 1 else -1 for k in kept]
    terms = tuple([summed_over(term, (), (), steps) for term in terms])
    return Block(tuple([start[k] for k in kept]), tuple([extent[k] for k in kept]), terms)


def put(items: tuple[T, ...], at: int, *new: T, replaces: int = 1) -> tuple[T, ...]:
    return items[:at] + new + items[at + replaces :]


def _in_order(a: Number, b: Number) -> tuple[Number, Number]:
    """The smaller and the larger. Sizes that may be equal need no case for that."""
    if type(a) is type(b) is int:
        return (a, b) if a <= b else (b, a)
    return (a, b) if surely_at_most(a, b) else (b, a) if surely_at_most(b, a) or b <= a else (a, b)


def clipped(block: Block, digit: int, low: Number, high: Number) -> Block | None:
    """The part of a block from `low` to `high` along a digit."""
    first, extent = block.start[digit], block.extent[digit]
    if first == low and first + extent == high:
        return block
    if high <= first or first + extent <= low:
        return None
    start = _in_order(first, low)[1]
    length = _in_order(first + extent, high)[0] - start
    terms = []
    for coefficient, error, factors, offset, steps, sums in block.terms:
        offset = moved(offset, steps[digit], start - first)
        steps = put(steps, digit, (0,) * len(offset)) if length == 1 else steps
        terms.append(Term(coefficient, error, factors, offset, steps, sums))
    return Block(put(block.start, digit, start), put(block.extent, digit, length), tuple(terms))


def divided(a: Number, b: Number) -> Number | None:
    """`a / b`, if `b` always divides `a`."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient = exact_quotient(a, b)
    return quotient if quotient is not None and is_whole(quotient) else None


def _split(tensor: Tensor, digit: int, outer: Number, inner: Number) -> Tensor:
    blocks = []
    for block in tensor.blocks:
        low, high = block.start[digit], block.start[digit] + block.extent[digit]
        while low != high:
            row, column = low // inner, low % inner
            rows = 0 if column else (high - low) // inner
            rows, columns = (rows, inner) if rows > 0 else (1, min(inner - column, high - low))
            part = clipped(block, digit, low, low := low + rows * columns)
            assert part is not None
            terms = []
            for term in part.terms:
                step, zero = term.steps[digit], (0,) * len(term.offset)
                both = zero if rows == 1 else stretched(step, inner), zero if columns == 1 else step
                terms.append(term._replace(steps=put(term.steps, digit, *both)))
            blocks.append(Block(put(part.start, digit, row, column), put(part.extent, digit, rows, columns), (*terms,)))
    return Tensor(put(tensor.digits, digit, outer, inner), blocks)


def _runs_on(block: Block, digit: int, inner: Number) -> bool:
    """Whether a block's elements are evenly spaced through this digit and the next."""
    return block.extent[digit] == 1 or (
        block.extent[digit + 1] == inner
        and all(term.steps[digit] == stretched(term.steps[digit + 1], inner) for term in block.terms)
    )


def _merge(tensor: Tensor, digit: int) -> Tensor:
    """One digit in place of two. A block that does not run on through them is cut into its rows."""
    inner, blocks = tensor.digits[digit + 1], []
    for block in tensor.blocks:
        for part in [block] if _runs_on(block, digit, inner) else unrolled(block, digit):
            (row, column), (rows, columns) = part.start[digit : digit + 2], part.extent[digit : digit + 2]
            start = put(part.start, digit, row * inner + column, replaces=2)
            terms = tuple([term._replace(steps=put(term.steps, digit)) for term in part.terms])
            blocks.append(Block(start, put(part.extent, digit, rows * columns, replaces=2), terms))
    return Tensor(put(tensor.digits, digit, tensor.digits[digit] * inner, replaces=2), blocks)


def unrolled(block: Block, digit: int) -> list[Block]:
    first, extent = block.start[digit], block.extent[digit]
    if not isinstance(extent, int):
        raise Undecidable(extent, 1)
    if extent > MOST_BLOCKS:
        raise Unsupported(f"a value falls into more than {MOST_BLOCKS} pieces")
    return [part for k in range(extent) if (part := clipped(block, digit, first + k, first + k + 1))]


def regrouped(tensor: Tensor, sizes: Sequence[Number]) -> tuple[Tensor, list[range]]:
    """The tensor with digits of which consecutive ones make up each of `sizes`, and which those are."""
    groups, digit = [], 0
    for size in sizes:
        first = digit
        while size != 1:
            if digit == len(tensor.digits):
                raise Undecidable(count(tensor.digits), count(sizes))
            own = tensor.digits[digit]
            if (rest := 1 if own == size else divided(size, own)) is not None:
                size, digit = rest, digit + 1
            elif (inner := divided(own, size)) is not None:
                tensor = _split(tensor, digit, size, inner)
            elif isinstance(own, int) and isinstance(size, int) and (common := math.gcd(own, size)) > 1:
                tensor = _split(tensor, digit, common, own // common)
            elif digit + 1 < len(tensor.digits):
                tensor = _merge(tensor, digit)
            else:
                raise Undecidable(own, size)
        groups.append(range(first, digit))
    if digit < len(tensor.digits):
        raise Undecidable(count(tensor.digits), count(sizes))
    return tensor, groups


def _with_one_digit(tensor: Tensor, outer: Number, size: Number, inner: Number) -> tuple[Tensor, int]:
    """The tensor with a single digit for the middle one of three sizes, also if that is 1, and that digit's place."""
    tensor, (_, middle, _) = regrouped(tensor, (outer, size, inner))
    digit = middle.start
    for _ in middle[1:]:
        tensor = _merge(tensor, digit)
    if middle:
        return tensor, digit
    order = [*range(digit), -1, *range(digit, len(tensor.digits))]
    return arranged(tensor, order, put(tensor.digits, digit, 1, replaces=0)), digit


def arranged(tensor: Tensor, order: Sequence[int], digits: Sequence[Number]) -> Tensor:
    """The tensor with its digits in this order. Along a new digit, -1, the elements repeat."""
    if list(order) == list(range(len(tensor.digits))):
        return tensor
    blocks = [
        Block(
            tuple([start[k] if k >= 0 else 0 for k in order]),
            tuple([extent[k] if k >= 0 else size for k, size in zip(order, digits, strict=True)]),
            tuple([summed_over(term, (), (), order) for term in terms]),
        )
        for start, extent, terms in tensor.blocks
    ]
    return Tensor(digits, blocks)


def _unit(tensors: Iterable[tuple[Tensor, range]], sizes: Sequence[Number]) -> Number:
    """The largest run of these tensors' inner digits that divides all of `sizes`: cutting there keeps it whole."""
    best: Number = 1
    for digits in dict.fromkeys(tuple(tensor.digits[own.start + 1 : own.stop]) for tensor, own in tensors):
        for first in range(len(digits)):
            unit = count(digits[first:])
            if all(divided(size, unit) is not None for size in sizes):
                best = max(best, unit, key=lambda size: generic((size,)))
                break
    return best


def narrowed(tensor: Tensor, shape: Sequence[Number], axis: int, start: Number, length: Number) -> Tensor:
    """`length` indices of an axis, from `start`."""
    if length == shape[axis]:
        return tensor
    if length == 0 or tensor is EMPTY:
        return EMPTY
    if start < 0 or not start + length <= shape[axis]:
        kind = PastTheEnd if surely_at_most(1, length) and surely_at_most(0, start) else Unsupported
        raise kind(f"{length} elements from {start} on are taken from an axis of {shape[axis]}")
    outer, inner = count(shape[:axis]), count(shape[axis + 1 :])
    tensor, (_, own, _) = regrouped(tensor, (outer, shape[axis], inner))
    unit = _unit([(tensor, own)], (start, length))
    tensor, digit = _with_one_digit(tensor, outer, shape[axis] // unit, unit * inner)
    low, high = start // unit, (start + length) // unit
    parts = (clipped(block, digit, low, high) for block in tensor.blocks)
    blocks = [part._replace(start=put(part.start, digit, part.start[digit] - low)) for part in parts if part]
    digits = put(tensor.digits, digit, high - low)
    return of_blocks(digits, blocks) if high - low == 1 else Tensor(digits, blocks)


def joined(parts: Sequence[tuple[Tensor, Number]], outer: Number, inner: Number) -> Tensor:
    """Tensors of the shapes [outer, length, inner], each with its length, laid end to end along the middle."""
    parts = [(tensor, length) for tensor, length in parts if length != 0]
    if len(parts) < 2 or 0 in (outer, inner):
        return parts[0][0] if parts else EMPTY
    grouped = [regrouped(tensor, (outer, length, inner)) for tensor, length in parts]
    unit = _unit(((tensor, groups[1]) for tensor, groups in grouped), [length for _, length in parts])
    lengths = [length // unit for _, length in parts]
    shapes = [[("outer", outer), (f"part {k}", length), ("inner", unit * inner)] for k, length in enumerate(lengths)]
    tensors, radix = aligned([tensor for tensor, _ in grouped], shapes)
    blocks, position = [], 0
    for tensor, length in zip(tensors, lengths, strict=True):
        tensor, digit = _with_one_digit(tensor, outer, length, unit * inner)
        blocks += [x._replace(start=put(x.start, digit, x.start[digit] + position)) for x in tensor.blocks]
        position += length  # type: ignore[assignment]
    return coalesced(Tensor([*radix["outer"], position, *radix["inner"]], blocks))


def aligned(
    tensors: Sequence[Tensor], shapes: Sequence[Sequence[tuple[str, Number]]]
) -> tuple[list[Tensor], dict[str, list[Number]]]:
    """Tensors whose shapes are named sizes, regrouped until each name has the same digits in all, and those digits."""
    tensors = list(tensors)
    radix = {name: [size] * (size != 1) for shape in shapes for name, size in shape}
    settled = 0
    for turn in range(len(tensors) * 64):
        k = turn % len(tensors)
        names = [name for name, _ in shapes[k]]
        wanted = [size for name in names for size in radix[name]]
        if tuple(wanted) != tensors[k].digits:
            tensors[k], groups = regrouped(tensors[k], wanted)
            if len(wanted) != len(tensors[k].digits):
                settled, parts = 0, iter(groups)
                for name in names:
                    radix[name] = [tensors[k].digits[digit] for _ in radix[name] for digit in next(parts)]
        settled += 1
        if settled == len(tensors):
            break
    return tensors, radix


def coalesced(tensor: Tensor) -> Tensor:
    """The tensor with neighbouring blocks that continue each other as one."""
    blocks = list(tensor.blocks)
    for digit in reversed(range(len(tensor.digits)) if len(blocks) > 1 else ()):
        lines: dict[object, list[Block]] = {}
        for block in blocks:
            lines.setdefault((put(block.start, digit), put(block.extent, digit)), []).append(block)
        blocks = []
        for line in lines.values():
            first, *others = sorted(line, key=lambda block: generic(block.start))
            blocks.append(first)
            for block in others:
                both = _continued(blocks[-1], block, digit)
                blocks[-1:] = [both] if both else [blocks[-1], block]
    return tensor if len(blocks) == len(tensor.blocks) else Tensor(tensor.digits, blocks)


def _continued(a: Block, b: Block, digit: int) -> Block | None:
    m, n = a.extent[digit], b.extent[digit]
    if a.start[digit] + m != b.start[digit] or len(a.terms) != len(b.terms):
        return None
    terms = []
    for x, y in zip(a.terms, b.terms, strict=True):
        if (x.coefficient, x.factors, x.sums) != (y.coefficient, y.factors, y.sums):
            return None
        gap = difference(y.offset, x.offset)
        step = x.steps[digit] if m != 1 else y.steps[digit] if n != 1 else gap
        steps = put(x.steps, digit, step)
        if gap != stretched(step, m) or put(y.steps, digit, y.steps[digit] if n != 1 else step) != steps:
            return None
        terms.append(x._replace(error=max(x.error, y.error), steps=steps))
    return Block(a.start, put(a.extent, digit, m + n), tuple(terms))

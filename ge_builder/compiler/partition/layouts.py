"""Which indices of a tensor each rank holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ge_builder.compiler.shares import length, nested_shards
from ge_builder.ir import Shape, TensorType, polynomial, sizes
from ge_builder.ir.polynomial import Number

Span: TypeAlias = tuple[int, int]
_USUAL_SIZE = 128
"""Stands for a size that varies, where two plans are compared."""


class Stripe(NamedTuple):
    """A stretch of an axis, from `start`, in which the units of a cut follow each other, `width` indices each.

    A fused gate and up weight has two stripes. On an axis whose size varies there is only one, which fills the axis by
    running through the units `repeats` times.
    """

    start: int
    width: Number
    repeats: Number = 1


class Cut(NamedTuple):
    """Units that the ranks share out, such as heads, and where they lie. Every rank holds what is outside the stripes.

    `levels` ends with the number of units. Before it are those of the cuts that this one refines, as the KV heads
    stand before the query heads of each.
    """

    levels: tuple[Number, ...]
    stripes: tuple[Stripe, ...]

    @property
    def units(self) -> Number:
        return self.levels[-1]

    @property
    def covered(self) -> Number:
        return sum(stripe.repeats * self.units * stripe.width for stripe in self.stripes)


Layout: TypeAlias = tuple[tuple[int, Cut], ...]
"""A tensor's cuts, each with its axis, the outermost level first. With none, every rank holds all of it."""


def along(axis: int, size: int) -> Layout:
    """The layout in which each rank holds its `shard` of an axis."""
    return ((axis, Cut((sizes.number_of(size),), (Stripe(0, 1),))),)


def cuts_on(layout: Layout, axis: int) -> tuple[Cut, ...]:
    return tuple(cut for other, cut in layout if other == axis)


def usual(size: int) -> int:
    """A size as a number, with a usual value for what varies."""
    if type(size) is not sizes.Size:
        return size if size >= 0 else _USUAL_SIZE
    return _usual(size.polynomial)


@functools.lru_cache(maxsize=1024)
def _usual(size: Number) -> int:
    found = polynomial.substituted(size, lambda _: _USUAL_SIZE)
    return found if isinstance(found, int) else _USUAL_SIZE


def usual_elements(x: TensorType) -> int:
    return math.prod(map(usual, x.shape)) if x.ranked else _USUAL_SIZE


class Place(NamedTuple):
    """A rank of the group that shares the work."""

    rank: int
    size: int

    def units(self, levels: tuple[Number, ...]) -> slice:
        """This rank's units of a cut into a fixed number."""
        return _shards(levels, self)[-1]

    def share(self, levels: tuple[Number, ...]) -> Number:
        if isinstance(levels[-1], int):
            return length(self.units(levels))
        return (levels[-1] + (self.size - 1 - self.rank)) // self.size

    def is_copy(self, levels: tuple[Number, ...]) -> bool:
        """Whether the rank before holds the same units, because there are too few for all."""
        if not (self.rank and isinstance(levels[-1], int)):
            return False
        return _shards(levels, self) == _shards(levels, Place(self.rank - 1, self.size))

    def spans(self, size: int, cuts: tuple[Cut, ...]) -> tuple[Span, ...]:
        """The indices that this rank holds of an axis of a fixed size."""
        return _spans(size, cuts, self)

    def length(self, size: int, cuts: tuple[Cut, ...]) -> int:
        if size >= 0:
            return sum(stop - start for start, stop in self.spans(size, cuts))
        for cut in cuts:
            size = sizes.times(sizes.quotient(size, sizes.size_of(cut.units)), sizes.size_of(self.share(cut.levels)))
        return size

    def shape(self, shape: Shape, layout: Layout) -> Shape:
        local = list(shape)
        for axis in {axis for axis, _ in layout}:
            local[axis] = self.length(shape[axis], cuts_on(layout, axis))
        return tuple(local)


def places(size: int) -> list[Place]:
    return [Place(rank, size) for rank in range(size)]


@functools.lru_cache(maxsize=1 << 12)
def _shards(levels: Sequence[int], place: Place) -> list[slice]:
    return nested_shards(levels, *place)


@functools.lru_cache(maxsize=1 << 14)
def _spans(size: int, cuts: tuple[Cut, ...], place: Place) -> tuple[Span, ...]:
    others: list[Span] = []
    for cut in cuts:
        own, units = place.units(cut.levels), fixed(cut.units)
        for start, width in ((stripe.start, fixed(stripe.width)) for stripe in cut.stripes):
            others += [(start, start + own.start * width), (start + own.stop * width, start + units * width)]
    return without((0, size), others)


def without(whole: Span, gaps: Iterable[Span]) -> tuple[Span, ...]:
    """What is left of a span."""
    (position, end), left = whole, []
    for start, stop in sorted(gap for gap in gaps if gap[0] < gap[1]):
        left.append((position, min(start, end)))
        position = max(position, stop)
    return tuple(span for span in (*left, (position, end)) if span[0] < span[1])


def fixed(number: Number) -> int:
    assert isinstance(number, int)
    return number

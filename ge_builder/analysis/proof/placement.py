"""Which part of one of the one-rank graph's inputs, outputs or variables each rank holds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ge_builder.analysis.proof.frames import zeros
from ge_builder.analysis.proof.tensors import Tensor, count, joined, narrowed, put
from ge_builder.analysis.proof.terms import Vector, generic
from ge_builder.ir import Array
from ge_builder.ir.origin import Origin
from ge_builder.ir.polynomial import Number

_MOST_OFFSETS = 64


class Range(NamedTuple):
    start: Number
    length: Number


Part: TypeAlias = tuple[tuple[Range, ...], ...]
"""For each axis, the ranges that a rank holds, laid end to end."""


def part_of(tensor: Tensor, shape: Vector, part: Part) -> Tensor:
    for axis, ranges in enumerate(part):
        pieces = [(narrowed(tensor, shape, axis, *held), held.length) for held in ranges]
        tensor = joined(pieces, count(shape[:axis]), count(shape[axis + 1 :])) if pieces else zeros(0)
        shape = put(shape, axis, sum(held.length for held in ranges))
    return tensor


def part_of_array(array: Array, part: Part) -> Array:
    for axis, ranges in enumerate(part):
        if ranges != (Range(0, array.shape[axis]),):
            array = array.take(
                np.concatenate([np.arange(*generic((x.start, x.start + x.length))) for x in ranges]), axis
            )
    return array


def _starts(whole: Number, lengths: Mapping[int, Number], rank: int) -> Iterator[Number]:
    """Where a rank's range begins if the parts stand in rank order; several copies of them may follow each other."""
    before = sum(length for other, length in lengths.items() if other < rank)
    if sum(lengths.values()) == whole:
        yield before
        return
    listed, position = [lengths[k] for k in sorted(lengths)], sorted(lengths).index(rank)
    copies = next((n for n in range(2, len(lengths) + 1) if n * whole == sum(lengths.values())), None)
    if copies is None:
        return
    if listed == [length for length in listed[::copies] for _ in range(copies)]:
        yield sum(listed[::copies][: position // copies])
    yield next((before - k * whole for k in reversed(range(copies)) if k * whole <= before), 0)


def in_rank_order(whole: Vector, shapes: Mapping[int, Vector], rank: int) -> Iterator[Part]:
    """The parts that the ranks' shapes suggest for `rank`, the likeliest first."""
    own = shapes[rank]
    if any(len(shape) != len(whole) for shape in shapes.values()):
        return
    starts = [
        [0] if own[axis] == size else list(_starts(size, {k: x[axis] for k, x in shapes.items()}, rank))
        for axis, size in enumerate(whole)
    ]
    for axis in [axis for axis, size in enumerate(whole) if own[axis] != size][1:]:
        starts[axis].reverse()  # in a grid of ranks, neighbours differ along the later axis
    for corner in itertools.product(*starts):
        if all(start + length <= size for start, length, size in zip(corner, own, whole, strict=True)):
            yield tuple((Range(start, length),) for start, length in zip(corner, own, strict=True))


def anywhere(whole: Sequence[int], own: Sequence[int]) -> Iterator[Part]:
    """Every box of a rank's shape; first those at multiples of its size."""
    if len(whole) == len(own):
        offsets = [(range(size - n + 1), max(n, 1)) for size, n in zip(whole, own, strict=True)]
        starts = [[*span[::n], *(at for at in span if at % n)] for span, n in offsets]
        for corner in itertools.islice(itertools.product(*starts), _MOST_OFFSETS):
            yield tuple((Range(start, length),) for start, length in zip(corner, own, strict=True))


def by_origin(origin: Origin | None, whole: Vector) -> Iterator[Part]:
    """The part that a variable's first value was cut as, from a source of the whole variable's shape."""
    unturned = tuple(range(len(whole)))
    if origin is None or not all(x.source.shape == whole and x.order == unturned for x in origin.pieces):
        return
    ranges = [sorted({(x.at[axis], x.start[axis], x.shape[axis]) for x in origin.pieces}) for axis in unturned]
    if count(map(len, ranges)) == len(origin.pieces):
        yield tuple(tuple(Range(start, length) for _, start, length in held) for held in ranges)


def covers(whole: Sequence[int], parts: Sequence[Part]) -> bool:
    """Whether some rank holds each element."""
    edges = [
        sorted({0, size} | {at for part in parts for x in part[axis] for at in (x.start, x.start + x.length)})
        for axis, size in enumerate(whole)
    ]
    return all(
        any(
            all(any(x.start <= at < x.start + x.length for x in held) for at, held in zip(corner, part, strict=True))
            for part in parts
        )
        for corner in itertools.product(*(axis[:-1] for axis in edges))
    )

"""A weight's origin: which elements of which whole weights it holds. Nothing here reads an element but `read`."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from ge_builder._arrays import Array, aligned_empty
from ge_builder.error import DTypeError, InvalidValueError
from ge_builder.ir.dtypes import DataType, dtype_name, to_numpy

T = TypeVar("T")
Region: TypeAlias = tuple[slice, ...]
"""One slice per axis, each with a start and a stop."""
Reader: TypeAlias = Callable[[Region], Array]

MOST_PIECES = 1 << 14
_BLOCK = 1 << 21
"""Elements that are read at a time, so that a conversion or a transpose never holds a weight twice."""
_ZEROS = "zeros"


@dataclass(frozen=True, slots=True)
class WeightSource:
    """A whole weight. Two sources are the same weight when they are equal, in one process or across files."""

    key: str
    shape: tuple[int, ...]
    dtype: DataType
    name: str = field(default="", compare=False)
    reader: Reader | None = field(default=None, compare=False, repr=False)

    @classmethod
    def new(cls, shape: Sequence[int], dtype: DataType, name: str = "", reader: Reader | None = None) -> WeightSource:
        """The weight called `name`, or with no name a weight that equals no other."""
        return cls(f"name:{name}" if name else unique_key(), tuple(shape), dtype, name, reader)

    @classmethod
    def of_zeros(cls, shape: Sequence[int], dtype: DataType, *, readable: bool = True) -> WeightSource:
        return cls(_ZEROS, tuple(shape), dtype, "", _read_zeros if readable else None)

    @property
    def zeros(self) -> bool:
        """Whether every element is known to be 0."""
        return self.key == _ZEROS


def unique_key() -> str:
    return f"object:{os.urandom(12).hex()}"


def _read_zeros(region: Region) -> Array:
    return np.broadcast_to(np.False_, [part.stop - part.start for part in region])


class Run(NamedTuple):
    """`length` indices along one axis of a source, `step` apart."""

    axis: int
    step: int
    length: int


Runs: TypeAlias = tuple[Run, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of a weight that comes from one source.

    `at` is the box's first index in the weight, and `start` is that element's index in the source. `axes` has, for
    each axis of the box, the runs that it walks through in the source, outermost first. An axis of size 1 has no
    run, and an axis has several only after a reshape. `casts` are the dtypes that the elements pass through.
    """

    source: WeightSource
    start: tuple[int, ...]
    axes: tuple[Runs, ...]
    at: tuple[int, ...]
    casts: tuple[DataType, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_length, self.axes))

    @property
    def dtype(self) -> DataType:
        return self.casts[-1] if self.casts else self.source.dtype

    @property
    def region(self) -> Region:
        """The smallest region of the source that holds the piece; the piece is all of it if it has an `order`."""
        return _span(self.start, [run for runs in self.axes for run in runs])

    @property
    def order(self) -> tuple[int, ...] | None:
        """The permutation for which the piece is `source[region].transpose(order)`, or None if it was reshaped."""
        walked = [runs[0].axis for runs in self.axes if runs]
        plain = all(len(runs) <= 1 and all(run.step == 1 for run in runs) for runs in self.axes)
        if not plain or len(self.axes) != len(self.start) or len(set(walked)) < len(walked):
            return None
        others = (axis for axis in range(len(self.start)) if axis not in walked)
        return tuple(runs[0].axis if runs else next(others) for runs in self.axes)

    def cut(self, axis: int, low: int, high: int) -> Iterator[Piece]:
        """The parts of the piece that lie from `low` to `high` on an axis of the weight."""
        runs, first = self.axes[axis], self.at[axis]
        low, high = max(low - first, 0), min(high - first, size := _length(runs))
        if high - low == size:
            yield self
            return
        for position, corner, lengths in _boxes([run.length for run in runs], low, high):
            start = list(self.start)
            for run, index in zip(runs, corner, strict=True):
                start[run.axis] += index * run.step
            kept = _tidy(Run(run.axis, run.step, length) for run, length in zip(runs, lengths, strict=True))
            axes, at = _put(self.axes, axis, kept), _put(self.at, axis, first + position)
            yield Piece(self.source, tuple(start), axes, at, self.casts)

    def moved(self, axis: int, distance: int) -> Piece:
        if not distance:
            return self
        return Piece(self.source, self.start, self.axes, _put(self.at, axis, self.at[axis] + distance), self.casts)


@dataclass(frozen=True, slots=True)
class Origin:
    """A weight as pieces that fill its shape without overlap."""

    shape: tuple[int, ...]
    dtype: DataType
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, source: WeightSource) -> Origin:
        """All of a source."""
        corner = (0,) * len(source.shape)
        axes = tuple([(Run(axis, 1, size),) if size > 1 else () for axis, size in enumerate(source.shape)])
        return cls(source.shape, source.dtype, () if 0 in source.shape else (Piece(source, corner, axes, corner),))

    @classmethod
    def join(cls, parts: Sequence[Origin], axis: int) -> Origin:
        """`parts` laid end to end along an axis."""
        first = parts[0]
        if not -len(first.shape) <= axis < len(first.shape):
            raise InvalidValueError(f"a weight of shape {list(first.shape)} has no axis {axis} to join along")
        axis %= len(first.shape)
        if any(part.dtype is not first.dtype for part in parts):
            raise DTypeError(f"joined weights need one dtype, not {', '.join(dtype_name(x.dtype) for x in parts)}")
        if any(len(x.shape) != len(first.shape) or _put(x.shape, axis, 0) != _put(first.shape, axis, 0) for x in parts):
            raise InvalidValueError(f"shapes {[list(part.shape) for part in parts]} can't be joined along axis {axis}")
        ends = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        pieces = [piece.moved(axis, end) for part, end in zip(parts, ends, strict=False) for piece in part.pieces]
        return cls(_put(first.shape, axis, ends[-1]), first.dtype, tuple(pieces))

    @property
    def sources(self) -> list[WeightSource]:
        return list(dict.fromkeys(piece.source for piece in self.pieces))

    @property
    def readable(self) -> bool:
        return all(piece.source.reader is not None for piece in self.pieces)

    def without_readers(self) -> Origin:
        """The same origin, which keeps no array or file alive."""
        return replace(self, pieces=tuple(replace(x, source=replace(x.source, reader=None)) for x in self.pieces))

    def take(self, region: Sequence[slice]) -> Origin:
        """The part under slices with no step, which follow Python's rules. Axes that are left out stay whole."""
        shape, pieces = self.shape, self.pieces
        for axis, part in enumerate(region):
            span = range(shape[axis])[part]
            if span.step != 1:
                raise InvalidValueError(f"a part of a weight is taken by slices with no step, not by {part}")
            if len(span) < shape[axis]:
                parts = (x for piece in pieces for x in piece.cut(axis, span.start, span.stop))
                shape, pieces = _put(shape, axis, len(span)), tuple(x.moved(axis, -span.start) for x in parts)
        return Origin(shape, self.dtype, pieces)

    def transpose(self, order: Sequence[int]) -> Origin:
        if sorted(order) != list(range(len(self.shape))):
            raise InvalidValueError(f"{list(order)} is not an order of the axes of shape {list(self.shape)}")
        pieces = [
            Piece(x.source, x.start, tuple(x.axes[k] for k in order), tuple(x.at[k] for k in order), x.casts)
            for x in self.pieces
        ]
        return Origin(tuple(self.shape[k] for k in order), self.dtype, tuple(pieces))

    def convert(self, dtype: DataType) -> Origin:
        if dtype is self.dtype:
            return self
        return Origin(self.shape, dtype, tuple(replace(piece, casts=(*piece.casts, dtype)) for piece in self.pieces))

    def reshape(self, shape: Sequence[int]) -> Origin | None:
        """The same elements in another shape, or None if saying so takes more than `MOST_PIECES` pieces."""
        shape = tuple(shape)
        if min(shape, default=0) < 0 or math.prod(shape) != math.prod(self.shape):
            raise InvalidValueError(f"a weight of shape {list(self.shape)} can't be reshaped to {list(shape)}")
        pieces, axis = self.pieces, 0
        for old, new in _matching_axes(self.shape, shape) if pieces else ():
            flat = (x for piece in pieces for x in _flattened(piece, axis, old))
            pieces = tuple(itertools.islice((x for y in flat for x in _unflattened(y, axis, new)), MOST_PIECES + 1))
            if len(pieces) > MOST_PIECES:
                return None
            axis += len(new)
        return Origin(shape, self.dtype, pieces)

    def read(self) -> Array:
        """All the elements, as a new array. Only the regions that the pieces hold are read."""
        array = aligned_empty(self.shape, to_numpy(self.dtype))
        for piece in self.pieces:
            runs = [run for runs in piece.axes for run in runs]
            region = [slice(at, at + size) for at, size in zip(piece.at, piece.shape, strict=True)]
            box = array[tuple(region)] if region else array
            _fill(box.reshape([run.length for run in runs]), piece, piece.start, runs)
        return array


def _length(runs: Iterable[Run]) -> int:
    return math.prod([run.length for run in runs])


def _put(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _tidy(runs: Iterable[Run]) -> Runs:
    """The runs without those of length 1, and with each that continues the one before it merged into it."""
    kept: list[Run] = []
    for run in runs:
        if kept and kept[-1].axis == run.axis and kept[-1].step == run.step * run.length:
            kept[-1] = run._replace(length=run.length * kept[-1].length)
        elif run.length != 1:
            kept.append(run)
    return tuple(kept)


def _span(start: Sequence[int], runs: Iterable[Run]) -> Region:
    last = list(start)
    for run in runs:
        last[run.axis] += (run.length - 1) * run.step
    return tuple(slice(first, end + 1) for first, end in zip(start, last, strict=True))


def _boxes(sizes: Sequence[int], low: int, high: int) -> Iterator[tuple[int, list[int], list[int]]]:
    """The flat positions from `low` to `high` of a shape, as boxes: each one's flat position, corner and shape."""
    if len(sizes) == 1 and low < high:
        yield low, [low], [high - low]
        return
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    while low < high:
        corner = [low // stride % size for stride, size in zip(strides, sizes, strict=True)]
        axis = next(axis for axis, stride in enumerate(strides) if low % stride == 0 and low + stride <= high)
        length = min(sizes[axis] - corner[axis], (high - low) // strides[axis])
        yield low, corner, [*[1] * axis, length, *sizes[axis + 1 :]]
        low += length * strides[axis]


def _matching_axes(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Two shapes of one size, cut into the shortest stretches of axes that hold equally many elements."""
    while old or new:
        i, j = int(bool(old)), int(bool(new))
        while (left := math.prod(old[:i])) != (right := math.prod(new[:j])):
            i, j = (i + 1, j) if left < right else (i, j + 1)
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def _flattened(piece: Piece, axis: int, sizes: Sequence[int]) -> Iterator[Piece]:
    """The piece with the weight's axes of these sizes, from `axis`, as one. It is cut where it has gaps there."""
    end = axis + len(sizes)
    lengths = piece.shape[axis:end]
    outer = next((k for k, length in enumerate(lengths) if length > 1), len(sizes))
    if lengths[outer + 1 :] != tuple(sizes[outer + 1 :]):
        for index in range(piece.at[axis + outer], piece.at[axis + outer] + lengths[outer]):
            for part in piece.cut(axis + outer, index, index + 1):
                yield from _flattened(part, axis, sizes)
        return
    position = sum(at * math.prod(sizes[k + 1 :]) for k, at in enumerate(piece.at[axis:end]))
    runs = _tidy(itertools.chain(*piece.axes[axis:end]))
    axes, at = (*piece.axes[:axis], runs, *piece.axes[end:]), (*piece.at[:axis], position, *piece.at[end:])
    yield replace(piece, axes=axes, at=at)


def _unflattened(piece: Piece, axis: int, sizes: Sequence[int]) -> Iterator[Piece]:
    """The piece with one axis of the weight split into axes of these sizes."""
    low, length = piece.at[axis], piece.shape[axis]
    boxes = list(_boxes(sizes, low, low + length)) if sizes else [(0, [], [])]
    if len(boxes) > 1:
        cuts = [(position, position + math.prod(lengths)) for position, _, lengths in boxes]
    elif (split := _factored(piece.axes[axis], boxes[0][2])) is not None:
        at = (*piece.at[:axis], *boxes[0][1], *piece.at[axis + 1 :])
        yield replace(piece, axes=(*piece.axes[:axis], *split, *piece.axes[axis + 1 :]), at=at)
        return
    else:
        row = length // next(size for size in boxes[0][2] if size > 1)
        cuts = [(position, position + row) for position in range(low, low + length, row)]
    for first, end in cuts:
        for part in piece.cut(axis, first, end):
            yield from _unflattened(part, axis, sizes)


def _factored(runs: Runs, sizes: Sequence[int]) -> list[Runs] | None:
    """The runs of one axis, shared out among axes of these sizes; None if the sizes don't divide them."""
    left, axes = list(runs), []
    for size in reversed(sizes):
        taken: list[Run] = []
        while size > 1:
            run = left.pop()
            if size % run.length and run.length % size:
                return None
            if run.length > size:
                left.append(Run(run.axis, run.step * size, run.length // size))
            taken.append(run._replace(length=min(size, run.length)))
            size //= taken[-1].length
        axes.append(tuple(reversed(taken)))
    return axes[::-1]


def _fill(target: Array, piece: Piece, start: Sequence[int], runs: Sequence[Run]) -> None:
    """Read into `target`, which has one axis per run."""
    region = _span(start, runs)
    extents = tuple(part.stop - part.start for part in region)
    if (division := _division(runs, extents)) is not None:
        which, length = division
        run = runs[which]
        for first in range(0, run.length, length):
            part = _put(tuple(runs), which, run._replace(length=min(length, run.length - first)))
            box = target[(*[slice(None)] * which, slice(first, first + length))]
            _fill(box, piece, _put(tuple(start), run.axis, start[run.axis] + first * run.step), part)
        return
    if piece.source.reader is None:
        raise InvalidValueError(f"the weight {piece.source.name or list(piece.source.shape)} has no elements to read")
    block = np.asarray(piece.source.reader(region))
    if block.shape != extents:
        raise InvalidValueError(f"a Weight's read function gave shape {block.shape} for the region {region}")
    strides = [block.strides[run.axis] * run.step for run in runs]
    raw = np.lib.stride_tricks.as_strided(block.view(f"V{block.itemsize}"), target.shape, strides, writeable=False)
    block = raw.view(block.dtype)  # as_strided knows only NumPy's own dtypes
    for dtype in (piece.source.dtype, *piece.casts)[:-1]:
        block = block.astype(to_numpy(dtype), copy=False)
    target[...] = block


def _division(runs: Sequence[Run], extents: Sequence[int]) -> tuple[int, int] | None:
    """The run along which to divide a read that has gaps or is too large, and the length of each part."""
    outermost_first = sorted(range(len(runs)), key=lambda k: (runs[k].axis, -runs[k].step))
    longer = [k for k in outermost_first if runs[k].length > 1]
    for k in longer:
        has_gaps = extents[runs[k].axis] > _length(run for run in runs if run.axis == runs[k].axis)
        if has_gaps and (runs[k].length <= 64 or _length(runs) // runs[k].length >= 1024):  # else reads would be tiny
            return k, 1
    if (spanned := math.prod(extents)) > _BLOCK:
        return longer[0], max(1, runs[longer[0]].length * _BLOCK // spanned)
    return None

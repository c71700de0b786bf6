"""Rectangular parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.inference.rules import integer_vector
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import END, int64_vector, known_ints, shape_of, vector_of

_TYPES = d.BASIC | d.FLOAT8S
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
Ints = Sequence[int | None]


def _equally_long(**vectors: TensorType) -> list[Ints] | None:
    """The integers of each vector, or None while nothing tells how many there are."""
    found = [integer_vector(name, x) for name, x in vectors.items()]
    lengths = {len(ints) for ints in found if ints is not None}
    if len(lengths) > 1:
        raise ShapeError(" and ".join(f"{name} {x}" for name, x in vectors.items()) + " must be equally long")
    return [(None,) * max(lengths) if ints is None else ints for ints in found] if lengths else None


class Slice(Mover):
    """y = x[offsets[0] : offsets[0] + size[0], ...], which must lie inside x. A size of -1 runs to the end."""

    _SLICED = _TYPES | d.FLOAT4S | d.dtypes("FLOAT8_E8M0")
    proto = Proto([Input("x", _SLICED), Input("offsets", d.INDEX), Input("size", d.INDEX)], [Output("y", _SLICED)])

    def infer(self, x: TensorType, offsets: TensorType, size: TensorType) -> TensorType:
        vectors = _equally_long(offsets=offsets, size=size)
        if vectors is None:
            return TensorType(x.dtype, (-1,) * x.rank if x.ranked else UNKNOWN_RANK)
        shape = x.shape if x.ranked else (-1,) * len(vectors[0])
        if len(vectors[0]) != len(shape):
            raise ShapeError(f"offsets {offsets} and size {size} must have one element per axis of x {x}")
        sizes = []
        for axis, (full, start, count) in enumerate(zip(shape, *vectors, strict=True)):
            if (start or 0) < 0 or (count or 0) < -1 or 0 <= full < (start or 0) + max(count or 0, 0):
                wanted = " and ".join(f"{k} {n}" for k, n in (("offset", start), ("size", count)) if n is not None)
                raise OutOfRangeError(f"a slice of {wanted} does not lie inside axis {axis} of x {x}")
            rest = -1 if start is None or full < 0 else full - start
            sizes.append(-1 if count is None else rest if count == -1 else count)
        return TensorType(x.dtype, tuple(sizes))

    def kernel(self, x: Array, offsets: Array, size: Array) -> Array:
        spans = zip(offsets.ravel().tolist(), self.results[0].shape, strict=True)
        return np.asarray(x[tuple(slice(start, start + count) for start, count in spans)])

    def lower(self, onnx: Emitter, x: Operand, offsets: Operand, size: Operand) -> Operand:
        if not x.rank:
            return x
        starts, counts = int64_vector(onnx, offsets), int64_vector(onnx, size)
        if starts.value is not None and counts.value is not None and -1 not in x.shape:
            return onnx.Slice(x, starts, starts.value + self.results[0].shape)
        shape = shape_of(onnx, x)
        room = shape - starts
        counts = onnx.Where(onnx.Equal(counts, -1), room, counts)
        # ONNX clamps what lies outside.
        onnx.require(onnx.GreaterOrEqual(onnx.Min(starts, counts, room - counts), 0))
        return onnx.Slice(x, starts, starts + counts)


@dataclass(frozen=True)
class _Cut:
    """What entry number `entry` of begin, end and strides does to `axis` of x."""

    entry: int
    axis: int
    shrinks: bool
    from_start: bool
    to_end: bool

    def index(self, begin: Any, end: Any, strides: Any) -> slice:
        start, stop = begin[self.entry], end[self.entry]
        return slice(None if self.from_start else start, None if self.to_end else stop, strides[self.entry])


class StridedSlice(Mover):
    """y = x[begin[0]:end[0]:strides[0], ...], as Python slices it; further axes are kept whole.

    Bit i of a mask changes entry i, and the first match wins: `ellipsis_mask` makes it `...`, `new_axis_mask` makes
    it `None`, `shrink_axis_mask` makes it the integer begin[i], and `begin_mask` and `end_mask` leave out a bound.
    Indexing a tensor, as in `x[1:, ..., 0]`, builds this operator.
    """

    proto = Proto(
        [Input("x", _TYPES), Input("begin", d.INDEX), Input("end", d.INDEX), Input("strides", d.INDEX)],
        [Output("y", _TYPES)],
        [Attr(name, d.Int, 0) for name in _MASKS],
    )

    def _layout(self, entries: int, rank: int) -> list[_Cut | int | None]:
        """In order: a cut, an axis that is kept whole, or None for a new axis."""
        ellipses = [k for k in range(entries) if self.ellipsis_mask >> k & 1]
        if len(ellipses) > 1:
            raise OperatorError("an index can hold only one ellipsis, but ellipsis_mask has several bits set")
        cuts = [k for k in range(entries) if not (self.ellipsis_mask | self.new_axis_mask) >> k & 1]
        if len(cuts) > rank:
            raise OutOfRangeError(f"there are {len(cuts)} indices for the {rank} axes of x")
        axes = iter(range(rank))
        layout: list[_Cut | int | None] = []
        for k in range(entries):
            if k in cuts:
                bits = (bool(mask >> k & 1) for mask in (self.shrink_axis_mask, self.begin_mask, self.end_mask))
                layout.append(_Cut(k, next(axes), *bits))
            else:
                layout.extend([next(axes) for _ in range(rank - len(cuts))] if k in ellipses else [None])
        return [*layout, *axes]

    def infer(self, x: TensorType, begin: TensorType, end: TensorType, strides: TensorType) -> TensorType:
        vectors = _equally_long(begin=begin, end=end, strides=strides)
        if vectors is None or not x.ranked:
            return TensorType(x.dtype, UNKNOWN_RANK)
        sizes = []
        for item in self._layout(len(vectors[0]), x.rank):
            if not isinstance(item, _Cut):
                sizes.append(1 if item is None else x.shape[item])
            elif not item.shrinks:
                sizes.append(_length(item, x.shape[item.axis], *vectors))
            elif (index := vectors[0][item.entry]) is not None and 0 <= x.shape[item.axis] <= max(index, ~index):
                raise OutOfRangeError(f"index {index} is out of range for axis {item.axis} of x {x}")
        return TensorType(x.dtype, tuple(sizes))

    def kernel(self, x: Array, begin: Array, end: Array, strides: Array) -> Array:
        vectors = [vector.ravel().tolist() for vector in (begin, end, strides)]
        index: list[Any] = [slice(None)] * x.ndim
        for cut in self._layout(begin.size, x.ndim):
            if isinstance(cut, _Cut):
                index[cut.axis] = vectors[0][cut.entry] if cut.shrinks else cut.index(*vectors)
        return x[(*index, ...)].reshape(self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, begin: Operand, end: Operand, strides: Operand) -> Operand:
        steps = known_ints(strides)
        if -1 in (*begin.shape, *end.shape):
            raise NoOnnxForm("the number of indices is known only at run time")
        layout = self._layout(len(steps), x.rank)
        cuts = [item for item in layout if isinstance(item, _Cut)]
        cuts = [c for c in cuts if c.shrinks or not (c.from_start and c.to_end and steps[c.entry] == 1)]
        y = _emit_cuts(onnx, x, cuts, begin, end, steps) if cuts else x
        if shrunk := [cut.axis for cut in cuts if cut.shrinks]:
            y = onnx.Squeeze(y, shrunk)  # fails where an index was out of range, since nothing is left then
        kept = [item for item in layout if not (isinstance(item, _Cut) and item.shrinks)]
        added = [k for k, item in enumerate(kept) if item is None]
        return onnx.Unsqueeze(y, added) if added else y


def _length(cut: _Cut, size: int, begin: Ints, end: Ints, strides: Ints) -> int:
    if strides[cut.entry] == 0:
        raise OperatorError(f"strides[{cut.entry}] is 0, and a slice's step can't be")
    needed = [strides] + [begin] * (not cut.from_start) + [end] * (not cut.to_end)
    if size < 0 or any(vector[cut.entry] is None for vector in needed):
        return -1
    return len(range(size)[cut.index(begin, end, strides)])


def _emit_cuts(onnx: Emitter, x: Operand, cuts: list[_Cut], begin: Operand, end: Operand, steps: list[int]) -> Operand:
    # ONNX clamps backward slices differently, so such an axis is reversed and cut forward: x[a:b:-s] = x[::-1][~a:~b:s]
    backward = [cut.axis for cut in cuts if not cut.shrinks and steps[cut.entry] < 0]
    if backward:
        x = onnx.Slice(x, [-1] * len(backward), [-END] * len(backward), backward, [-1] * len(backward))

    def bound(vector: Operand, cut: _Cut, offset: int = 0) -> int | Operand:
        if vector.value is not None:
            known = known_ints(vector)[cut.entry]
            return ~known if cut.axis in backward else min(known + offset, END)
        value = onnx.Gather(int64_vector(onnx, vector), [cut.entry])
        return -1 - value if cut.axis in backward else value + offset if offset else value

    def stop(cut: _Cut) -> int | Operand:
        if not cut.shrinks:
            return END if cut.to_end else bound(end, cut)
        after = bound(begin, cut, 1)
        return (after or END) if isinstance(after, int) else onnx.Where(onnx.Equal(after, 0), END, after)

    starts = [0 if cut.from_start and not cut.shrinks else bound(begin, cut) for cut in cuts]
    strides = [1 if cut.shrinks else min(abs(steps[cut.entry]), 2**62) for cut in cuts]
    stops = [stop(cut) for cut in cuts]
    return onnx.Slice(x, vector_of(onnx, *starts), vector_of(onnx, *stops), [cut.axis for cut in cuts], strides)

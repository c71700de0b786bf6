"""Slices that name the axes they cut."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.shape.slicing import _MASKS, _Cut, _emit_cuts, _equally_long, _length
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.inference.rules import distinct_axes, integer_vector
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import known_ints


class StridedSliceV2(Mover):
    """y = x cut to begin[i]:end[i]:strides[i] along axes[i], as Python slices it: ONNX's Slice.

    `axes` are the leading ones by default, and `strides` are 1. Bit k of a mask speaks of axis k of x:
    `begin_mask` and `end_mask` leave out a bound, and `shrink_axis_mask` takes the one element at `begin`.
    """

    _TYPES = d.BASIC | d.FLOAT8S | d.dtypes("BOOL FLOAT8_E8M0")
    proto = Proto(
        [
            Input("x", _TYPES),
            Input("begin", d.INDEX),
            Input("end", d.INDEX),
            OptionalInput("axes", d.INDEX),
            OptionalInput("strides", d.INDEX),
        ],
        [Output("y", _TYPES)],
        [Attr(name, d.Int, 0) for name in _MASKS],
    )
    refuses = dict.fromkeys(("ellipsis_mask", "new_axis_mask"), "its meaning beside `axes` is not documented")

    def _cuts(self, axes: Any, count: int, rank: int) -> list[_Cut]:
        if axes and len(axes) != count:
            raise ShapeError(f"axes {list(axes)} must name one axis for each of the {count} elements of begin")
        named = distinct_axes(axes or range(count), rank, "axes")
        if any(self.shrink_axis_mask >> axis & 1 for axis in range(rank) if axis not in named):
            raise OperatorError(f"shrink_axis_mask={self.shrink_axis_mask} names an axis that is not sliced")
        masks = (self.shrink_axis_mask, self.begin_mask, self.end_mask)
        return [_Cut(k, axis, *(bool(mask >> axis & 1) for mask in masks)) for k, axis in enumerate(named)]

    def infer(
        self, x: TensorType, begin: TensorType, end: TensorType, axes: TensorType | None, strides: TensorType | None
    ) -> TensorType:
        vectors = _equally_long(begin=begin, end=end, **({} if strides is None else {"strides": strides}))
        named = () if axes is None else integer_vector("axes", axes)
        if not x.ranked or self.ellipsis_mask or self.new_axis_mask:
            return TensorType(x.dtype, UNKNOWN_RANK)
        if vectors is None or named is None or None in named:
            return TensorType(x.dtype, UNKNOWN_RANK if self.shrink_axis_mask else (-1,) * x.rank)
        starts, stops, steps = (*vectors, (1,) * len(vectors[0]))[:3]
        sizes = dict(enumerate(x.shape))
        for cut in self._cuts(named, len(starts), x.rank):
            size, index = sizes[cut.axis], starts[cut.entry]
            if not cut.shrinks:
                sizes[cut.axis] = _length(cut, size, starts, stops, steps)
            elif index is not None and 0 <= size <= max(index, ~index):
                raise OutOfRangeError(f"index {index} is out of range for axis {cut.axis} of x {x}")
            else:
                del sizes[cut.axis]
        return TensorType(x.dtype, tuple(sizes.values()))

    def kernel(self, x: Array, begin: Array, end: Array, axes: Array | None, strides: Array | None) -> Array:
        vectors = [v.ravel().tolist() for v in (begin, end, np.ones_like(begin) if strides is None else strides)]
        index: list[Any] = [slice(None)] * x.ndim
        for cut in self._cuts(() if axes is None else axes.ravel().tolist(), begin.size, x.ndim):
            index[cut.axis] = vectors[0][cut.entry] if cut.shrinks else cut.index(*vectors)
        return x[(*index, ...)]

    def lower(
        self, onnx: Emitter, x: Operand, begin: Operand, end: Operand, axes: Operand | None, strides: Operand | None
    ) -> Operand:
        if -1 in (*begin.shape, *end.shape):
            raise NoOnnxForm("the number of indices is known only at run time")
        count = begin.shape[0] if begin.rank else 1
        cuts = self._cuts(axes and known_ints(axes), count, x.rank)
        y = _emit_cuts(onnx, x, cuts, begin, end, known_ints(strides) if strides else [1] * count) if cuts else x
        shrunk = [cut.axis for cut in cuts if cut.shrinks]
        return onnx.Squeeze(y, shrunk) if shrunk else y

"""Slices that name the axes they cut."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.shape.slicing import _MASKS, StridedSlice, _Cut
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import distinct_axes, integer_vector, product
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import known_ints


class _AlongAxes(StridedSlice):
    """A call of StridedSliceV2 as a StridedSlice whose entries cut the axes `named`, or the leading ones."""

    def __init__(self, call: Op, named: Any) -> None:
        super().__init__(call.node)
        self.results, self._named = call.results, named

    def _layout(self, entries: int, rank: int) -> list[_Cut | int | None]:
        if self._named and len(self._named) != entries:
            raise ShapeError(f"axes {list(self._named)} must name one axis for each of the {entries} elements of begin")
        layout: list[_Cut | int | None] = list(range(rank))
        masks = (self.shrink_axis_mask, self.begin_mask, self.end_mask)
        for entry, axis in enumerate(distinct_axes(self._named or range(entries), rank, "axes")):
            layout[axis] = _Cut(entry, axis, *(bool(mask >> axis & 1) for mask in masks))
        if any(isinstance(axis, int) and self.shrink_axis_mask >> axis & 1 for axis in layout):
            raise OperatorError(f"shrink_axis_mask={self.shrink_axis_mask} names an axis that is not sliced")
        return layout


def _ones(count: int) -> Array:
    return np.ones(count, np.int64)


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
    reads_part_of = ("x",)

    def infer(
        self, x: TensorType, begin: TensorType, end: TensorType, axes: TensorType | None, strides: TensorType | None
    ) -> TensorType:
        named = () if axes is None else integer_vector("axes", axes)
        if not x.ranked or self.ellipsis_mask or self.new_axis_mask:
            return TensorType(x.dtype, UNKNOWN_RANK)
        if named is None or None in named or begin.size < 0:
            return TensorType(x.dtype, UNKNOWN_RANK if self.shrink_axis_mask else (-1,) * x.rank)
        return _AlongAxes(self, named).infer(x, begin, end, strides or TensorType.of(_ones(begin.size)))

    def index_rule(
        self, x: TensorType, begin: TensorType, end: TensorType, axes: TensorType | None, strides: TensorType | None
    ) -> IndexRule | None:
        if begin.size < 0 or (axes is not None and axes.value is None):
            return None
        sliced = _AlongAxes(self, axes and axes.ints)
        return sliced.index_rule(x, begin, end, strides or TensorType.of(_ones(begin.size)))

    def kernel(self, x: Array, begin: Array, end: Array, axes: Array | None, strides: Array | None) -> Array:
        sliced = _AlongAxes(self, None if axes is None else axes.ravel().tolist())
        return sliced.kernel(x, begin, end, _ones(begin.size) if strides is None else strides)

    def lower(
        self, onnx: Emitter, x: Operand, begin: Operand, end: Operand, axes: Operand | None, strides: Operand | None
    ) -> Operand:
        steps = strides or onnx.constant(_ones(max(product(begin.shape), 0)))
        return _AlongAxes(self, axes and known_ints(axes)).lower(onnx, x, begin, end, steps)

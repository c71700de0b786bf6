"""Sort along an axis, and find extremes with their places. As in PyTorch, NaN sorts above infinity."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.reduction.ranking import ArgMaxV2, _TopK
from ge_builder.ops.families.reduction.reduce import any_over
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import (
    axis_of,
    index_dtype,
    may_equal,
    require_in_range,
    require_integer,
    require_real,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, is_float, known_int, only_for_export

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


class Sort(_TopK):
    """y1 = x sorted along `axis`, and y2 = where each element was, as `y2_dtype`. NaN counts as the greatest.

    Equal elements keep their order. Without `stable` a board may give them in any order; here it is the same.
    """

    _TYPES = d.FLOATS | d.INTEGER
    proto = Proto(
        [Input("x", _TYPES)],
        [Output("y1", _TYPES), Output("y2", d.INDEX)],
        [
            Attr("axis", d.Int, -1),
            Attr("descending", d.Bool, False),
            Attr("stable", d.Bool, False),
            Attr("y2_dtype", d.Type, d.INT32),
        ],
    )

    @property
    def dim(self) -> int:
        return int(self.axis)

    @property
    def largest(self) -> bool:
        return bool(self.descending)

    def infer(self, x: TensorType, *_: Any) -> tuple[TensorType, TensorType]:
        require_real("x", x)
        if x.ranked:
            axis_of(self.axis, max(x.rank, 1))
        return x, TensorType(index_dtype("y2_dtype", self.y2_dtype), x.shape)

    def kernel(self, x: Array, *_: Any) -> tuple[Array, Array]:
        return super().kernel(x, np.array(x.shape[self.axis] if x.ndim else 1))

    def lower(self, onnx: Emitter, x: Operand, *_: Any) -> tuple[Operand, Operand]:
        size = onnx.dim(x, self.axis) if x.rank else onnx.constant([1])
        size.shape = (1,)
        return super().lower(onnx, x, size)


def _first_extreme(onnx: Emitter, x: Operand, axis: int, greatest: bool) -> Operand:
    """The index of the first NaN along `axis`, or else of the first extreme; the axis is kept with size 1."""
    if x.shape[axis] < 0:
        onnx.require(onnx.Greater(onnx.dim(x, axis), 0))
    index = (onnx.ArgMax if greatest else onnx.ArgMin)(as_number(onnx, x), axis=axis)
    if not is_float(x):
        return index
    nan = onnx.IsNaN(x)  # ONNX Runtime skips these
    return onnx.Where(any_over(onnx, nan, (axis,), 1), onnx.ArgMax(onnx.cast(nan, d.UINT8), axis=axis), index)


class _ExtremeWithValue(Op):
    any_rank = any_dtype = True
    greatest: ClassVar[bool]

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [index_dtype("indice_dtype", self.indice_dtype), operands[0].dtype]

    def infer(self, x: TensorType) -> list[TensorType]:
        require_real("x", x)
        shape = x.shape
        if x.ranked:
            axis = axis_of(self.dimension, max(x.rank, 1), "dimension")
            if x.rank and shape[axis] == 0:
                raise ShapeError(f"x {x} has no element along dimension {self.dimension} to choose")
            shape = shape[:axis] + (1,) * bool(self.keep_dims and x.rank) + shape[axis + 1 :]
        return [TensorType(dtype, shape if x.ranked else UNKNOWN_RANK) for dtype in self.result_dtypes(x)]

    def index_rule(self, x: TensorType) -> IndexRule | None:
        if not x.rank:
            return None
        y = spelt_axes(x.rank, {self.dimension: "1" if self.keep_dims else ""})
        return IndexRule({"x": spelt_axes(x.rank)}, {"indice": y, "values": y})

    def decompose(self, expansion: Expansion, x: Value) -> list[Value] | None:
        if not (x.type.rank and self.greatest):
            return None
        call, axis = expansion.call, self.dimension % x.type.rank
        index = call("ArgMaxV2", x, axis, dtype=self.indice_dtype)
        values = call("ReduceMax", x, [axis], keep_dims=self.keep_dims)
        return [call("Unsqueeze", index, axes=[axis]) if self.keep_dims else index, values]

    def kernel(self, x: Array) -> list[Array]:
        rows = np.atleast_1d(x)
        index = (np.argmax if self.greatest else np.argmin)(rows, self.dimension, keepdims=True)
        return [y.reshape(self.results[0].shape) for y in (index, np.take_along_axis(rows, index, self.dimension))]

    def lower(self, onnx: Emitter, x: Operand) -> list[Operand]:
        if not x.rank:
            return [onnx.constant(np.int64(0)), x]
        axis = self.dimension % x.rank
        index = _first_extreme(onnx, x, axis, self.greatest)
        both = [index, onnx.GatherElements(x, index, axis=axis)]
        return both if self.keep_dims else [onnx.Squeeze(y, [axis]) for y in both]


for _name, _word in (("ArgMaxWithValue", "greatest"), ("ArgMinWithValue", "least")):
    define(
        _name,
        _ExtremeWithValue,
        f"indice, values = the place and the value of the {_word} element along `dimension`.\n\n"
        "The axis is dropped, or kept as 1 with `keep_dims`. The first of equal elements wins, and so does a NaN.",
        Proto(
            [Input("x", d.FLOATS | d.INDEX)],
            [Output("indice", d.INDEX), Output("values", d.FLOATS | d.INDEX)],
            [Attr("dimension", d.Int), Attr("keep_dims", d.Bool, False), Attr("indice_dtype", d.Type, d.INT32)],
        ),
        greatest=_word == "greatest",
    )


class ArgMin(ArgMaxV2):
    """y = the index of the least element along `dimension`, which is dropped.

    The first of equal elements wins, and so does a NaN.
    """

    proto = ArgMaxV2.proto
    decompose = None  # type: ignore[assignment]

    def kernel(self, x: Array, dimension: Array) -> Array:
        return np.asarray(np.argmin(x, dimension.item()))

    def lower(self, onnx: Emitter, x: Operand, dimension: Operand) -> Operand:
        axis = known_int(dimension)
        if not x.rank:
            return onnx.constant(np.int64(0))
        return onnx.Squeeze(_first_extreme(onnx, x, axis % x.rank, greatest=False), [axis])


class SearchSorted(Op):
    """out = where each of `values` would go in the ascending last axis of `sorted_sequence`: `torch.searchsorted`.

    That is before equal elements, or after them with `right`. A vector serves all values; otherwise the two agree on
    every axis but the last. `sorter` holds the indices that sort a sequence which is not sorted.
    """

    _TYPES = d.SIGNED | d.dtypes("FLOAT16 FLOAT UINT8")
    proto = Proto(
        [Input("sorted_sequence", _TYPES), Input("values", _TYPES), OptionalInput("sorter", {d.INT64})],
        [Output("out", d.INDEX)],
        [Attr("dtype", d.Type, d.INT64), Attr("right", d.Bool, False)],
    )
    promotes = ("sorted_sequence", "values")
    one_dtype = True

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [index_dtype("dtype", self.dtype)]

    def infer(self, sequence: TensorType, values: TensorType, sorter: TensorType | None) -> TensorType:
        require_real("sorted_sequence", sequence)
        if not sequence.rank or (sequence.rank > 1 and not may_equal(sequence.shape[:-1], values.shape[:-1])):
            raise ShapeError(
                f"sorted_sequence {sequence} must be a vector, or agree with values {values} on every axis but the last"
            )
        if sorter is not None:
            require_integer("sorter", sorter)
            require_shape("sorter", sorter, sequence.shape, "that of sorted_sequence")
            require_in_range("sorter", sorter, 0, sequence.shape[-1], f"the last axis of sorted_sequence {sequence}")
        return TensorType(self.result_dtypes()[0], values.shape)

    def index_rule(self, sequence: TensorType, *_: object) -> IndexRule:
        rows = spelt_axes(sequence.rank - 1)
        values = f"{rows} v" if rows else "..."
        return IndexRule({"sorted_sequence": f"{rows} _", "values": values, "sorter": f"{rows} _"}, {"out": values})

    def kernel(self, sequence: Array, values: Array, sorter: Array | None) -> Array:
        ordered = sequence if sorter is None else np.take_along_axis(sequence, sorter, -1)
        out = np.empty(values.shape, np.int64)
        for row in np.ndindex(ordered.shape[:-1]):
            out[row] = np.searchsorted(ordered[row], values[row], "right" if self.right else "left")
        return out

    def lower(self, onnx: Emitter, sequence: Operand, values: Operand, sorter: Operand | None) -> Operand:
        only_for_export(onnx, "ONNX compares each value with the whole sequence, where NumPy bisects")
        row = onnx.Unsqueeze(as_number(onnx, sequence), [-2]) if sequence.rank > 1 else as_number(onnx, sequence)
        column = onnx.Unsqueeze(as_number(onnx, values), [-1])
        before = (onnx.LessOrEqual if self.right else onnx.Less)(row, column)
        if is_float(values):  # NaN sorts last
            nan = onnx.IsNaN(column)
            before = onnx.Or(before, nan if self.right else onnx.And(nan, onnx.Not(onnx.IsNaN(row))))
        return onnx.ReduceSum(onnx.cast(before, d.INT64), [values.rank], keepdims=0)

"""The greatest or least elements along an axis. As in PyTorch, NaN ranks above infinity."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ge_builder.error import OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.reduction.reduce import any_over
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import axis_of, index_dtype, integer_scalar, require_real, size_in, with_size
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, int64_vector, is_float, known_int

_ABOVE_FLOAT32 = 1e300


class ArgMaxV2(Op):
    """y = the index of the greatest element along `dimension`, which is dropped.

    The first of equal elements wins, and NaN counts as the greatest.
    """

    proto = Proto(
        [Input("x", d.NUMBER), Input("dimension", d.INDEX)], [Output("y", d.INDEX)], [Attr("dtype", d.Type, d.INT64)]
    )
    any_rank = any_dtype = True

    def infer(self, x: TensorType, dimension: TensorType) -> TensorType:
        dtype, given = index_dtype("dtype", self.dtype), integer_scalar("dimension", dimension)
        if not x.ranked:
            return TensorType(dtype, UNKNOWN_RANK)
        if given is None:
            return TensorType(dtype, (-1,) * (x.rank - 1))
        axis = axis_of(given, max(x.rank, 1), "dimension")
        if x.rank and x.shape[axis] == 0:
            raise ShapeError(f"x {x} has no element along dimension {given}, so none can be chosen")
        return TensorType(dtype, x.shape[:axis] + x.shape[axis + 1 :])

    def index_rule(self, x: TensorType, dimension: TensorType) -> IndexRule | None:
        if dimension.value is None or not x.rank:
            return None
        return IndexRule({"x": axes(x.rank)}, {"y": axes(x.rank, {dimension.value.item(): ""})})

    def decompose(self, expansion: Expansion, x: Value, dimension: Value) -> Value | None:
        """The least position that holds the maximum, so that a split axis takes two small reductions."""
        if dimension.type.value is None or x.type.rank < 1 or x.type.dtype not in FLOATING | INTEGRAL:
            return None
        call, axis = expansion.call, dimension.type.value.item() % x.type.rank
        if not 0 < (size := x.type.shape[axis]) < 2**31:
            return None
        is_best = call("Equal", x, call("ReduceMax", x, [axis], keep_dims=True))
        if x.type.dtype in FLOATING:
            is_best = call("LogicalOr", is_best, call("NotEqual", x, x))
        positions = np.arange(size, dtype=np.int32).reshape(size, *[1] * (x.type.rank - axis - 1))
        first = call("ReduceMin", call("SelectV2", is_best, positions, np.int32(size)), [axis])
        return expansion.cast(first, index_dtype("dtype", self.dtype))

    def kernel(self, x: Array, dimension: Array) -> Array:
        return np.asarray(np.argmax(x, dimension.item()))

    def lower(self, onnx: Emitter, x: Operand, dimension: Operand) -> Operand:
        axis = known_int(dimension)
        if not x.rank:
            return onnx.constant(np.int64(0))
        axis %= x.rank
        if x.shape[axis] < 0:
            onnx.require(onnx.Greater(onnx.dim(x, axis), 0))
        y = onnx.ArgMax(as_number(onnx, x), axis=axis, keepdims=0)
        if not is_float(x):
            return y
        nan = onnx.IsNaN(x)  # ONNX Runtime skips these
        return onnx.Where(
            any_over(onnx, nan, (axis,), 0), onnx.ArgMax(onnx.cast(nan, d.UINT8), axis=axis, keepdims=0), y
        )


class _TopK(Op):
    any_rank = any_dtype = True
    most_axes = 8
    indices_dtype = int(d.INT32)

    def infer(self, x: TensorType, k: TensorType) -> tuple[TensorType, TensorType]:
        require_real("x", x)
        count, shape = integer_scalar("k", k), x.shape
        if count is not None and count < 0:
            raise OutOfRangeError(f"k is {count}, and must not be negative")
        if x.ranked:
            axis = axis_of(self.dim, max(x.rank, 1), "dim")
            size = x.shape[axis] if x.rank else 1
            if count is not None and (0 <= size < count or not (x.rank or count)):
                raise OutOfRangeError(f"k is {count}, but x {x} has {size} elements along dim {self.dim}")
            shape = with_size(shape, axis, size_in(k)) if x.rank else ()
        return TensorType(x.dtype, shape), TensorType(index_dtype("indices_dtype", self.indices_dtype), shape)

    def index_rule(self, x: TensorType, *_: TensorType) -> IndexRule | None:
        if not x.rank:
            return None
        spelt = axes(x.rank, {self.dim: "_"})
        return IndexRule({"x": spelt}, {port.name: spelt for port in self.proto.outputs})

    def kernel(self, x: Array, k: Array) -> tuple[Array, Array]:
        if not x.ndim:
            return x, np.zeros(())
        rows = np.moveaxis(x, self.dim, -1)
        if self.largest:  # sorting the reversed rows keeps the lowest index first among equals
            order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(rows, kind="stable")
        indices = np.moveaxis(order[..., : k.item()], -1, self.dim)
        return np.take_along_axis(x, indices, self.dim), indices

    def lower(self, onnx: Emitter, x: Operand, k: Operand) -> tuple[Operand, Operand]:
        if not x.rank:
            onnx.require(onnx.Equal(k, 1))
            return x, onnx.constant(np.int64(0))
        count = int64_vector(onnx, k)
        if x.dtype is d.FLOAT:  # ONNX Runtime does not order NaN; in double there is room for it above infinity
            keys = onnx.Where(onnx.IsNaN(x), math.inf, onnx.Min(onnx.cast(x, d.DOUBLE), _ABOVE_FLOAT32))
            indices = self._best(onnx, keys, count)
        elif x.dtype is d.DOUBLE:  # NaN ties with infinity, after a first sort that puts it on the right side
            nan = onnx.IsNaN(x)
            order = self._best(onnx, onnx.cast(nan, d.INT32), onnx.dim(x, self.dim))
            keys = onnx.GatherElements(onnx.Where(nan, math.inf, x), order, axis=self.dim)
            indices = onnx.GatherElements(order, self._best(onnx, keys, count), axis=self.dim)
        else:
            indices = self._best(onnx, as_number(onnx, x), count)
        return onnx.GatherElements(x, indices, axis=self.dim), indices

    def _best(self, onnx: Emitter, keys: Operand, count: Operand) -> Operand:
        return onnx.multi("TopK", [keys.dtype, d.INT64], keys, count, axis=self.dim, largest=int(self.largest))[1]


_SORTED, _LARGEST, _DIM = Attr("sorted", d.Bool, True), Attr("largest", d.Bool, True), Attr("dim", d.Int, -1)


class TopK(_TopK):
    """values, indices = the k greatest elements along `dim`, or the least without `largest`, best first.

    Equal elements come lowest index first, and NaN counts as the greatest. With `sorted=False` a board
    may give any order; here it is the same.
    """

    proto = Proto(
        [Input("x", d.REAL_NUMBER), Input("k", {d.INT32})],
        [Output("values", d.REAL_NUMBER), Output("indices", {d.INT32})],
        [_SORTED, _LARGEST, _DIM],
    )


class TopKV2(_TopK):
    """values, indices = as TopK, with `indices` of `indices_dtype`.

    Equal elements come lowest index first, as in TopK (a guess).
    """

    proto = Proto(
        [Input("x", d.REAL_NUMBER), Input("k", d.INDEX)],
        [Output("values", d.REAL_NUMBER), Output("indices", d.INDEX)],
        [_SORTED, _DIM, _LARGEST, Attr("indices_dtype", d.Int, int(d.INT32))],
    )
    notes = ("Warns of a scalar x.",)

    def limits(self, x: TensorType, k: TensorType) -> Iterator[str]:
        if not x.rank:
            yield f"x {x} must have an axis"

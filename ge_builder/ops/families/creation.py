"""Tensors made from a few numbers or from another's shape."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.inference.rules import axis_of, integer_scalar, require_integer, require_one_element, sizes_in
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import (
    as_scalar,
    int64_vector,
    is_float,
    require_no_negatives,
    shape_of,
    where,
    widened_if,
)


class Range(Op):
    """y = start, start + delta, ... up to `limit`, which is included only with `is_closed`.

    A `delta` that leads away from the limit gives an empty vector. Dtypes promote as in Add (suggested).
    """

    _TYPES = d.FLOATS | d.INDEX | {d.DOUBLE}
    proto = Proto(
        [Input("start", _TYPES), Input("limit", _TYPES), Input("delta", _TYPES)],
        [Output("y", _TYPES)],
        [Attr("is_closed", d.Bool, False)],
    )
    promotes = ("start", "limit", "delta")
    any_rank = any_dtype = True

    def infer(self, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        if start.typed and start.dtype not in FLOATING | INTEGRAL:
            raise DTypeError(f"start {start}, limit and delta must be real numbers")
        first, last, step = map(_number, ("start", "limit", "delta"), (start, limit, delta))
        if step == 0:
            raise OperatorError("delta is 0, so the range would never end")
        if first is None or last is None or step is None:
            return TensorType(start.dtype, (-1,))
        if isinstance(step, int):
            count = (last - first) // step + 1 if self.is_closed else -((first - last) // step)
        else:
            steps = min(max((last - first) / step, -1), 2.0**63)
            count = math.floor(steps) + 1 if self.is_closed else math.ceil(steps)
        if count >= 2**63:
            raise OutOfRangeError(f"the range from {first} to {last} by {step} has too many elements")
        return TensorType(start.dtype, (max(int(count), 0),))

    def kernel(self, start: Array, limit: Array, delta: Array) -> Array:
        wide = np.float64 if start.dtype.kind == "f" else start.dtype
        return (
            start.astype(wide).ravel() + np.arange(self.results[0].shape[0]).astype(wide) * delta.astype(wide).ravel()
        )

    def lower(self, onnx: Emitter, start: Operand, limit: Operand, delta: Operand) -> Operand:
        wide = d.DOUBLE if is_float(start) else d.INT64
        first, last, step = (onnx.cast(as_scalar(onnx, x), wide) for x in (start, limit, delta))
        if wide is d.INT64:
            return onnx.Range(first, last + onnx.Sign(step) if self.is_closed else last, step)
        # ONNX's own Range adds delta again and again, and drifts.
        steps = (last - first) / step
        onnx.require(onnx.Less(onnx.Abs(steps) + 0 * step, 2.0**63))
        count = onnx.Floor(steps) + 1 if self.is_closed else onnx.Ceil(steps)
        return first + onnx.Range(0, count, 1) * step


def _number(name: str, x: TensorType) -> float | None:
    require_one_element(name, x)
    if x.value is None or not x.typed:
        return None
    with np.errstate(over="ignore"):
        number: float = x.value.astype(to_numpy(x.dtype)).item()
    if not math.isfinite(number):
        raise OperatorError(f"{name} is {number}, and must be finite")
    return number


class Fill(Op):
    """y = a tensor of shape `dims` whose every element is the scalar `value`."""

    _TYPES = d.BASIC - d.dtypes("COMPLEX32") | d.dtypes("BOOL STRING")
    proto = Proto([Input("dims", d.INDEX), Input("value", _TYPES)], [Output("y", _TYPES)])
    moves = ("value",)
    any_rank = any_dtype = True

    def infer(self, dims: TensorType, value: TensorType) -> TensorType:
        require_one_element("value", value)
        return TensorType(value.dtype, sizes_in("dims", dims))

    def kernel(self, dims: Array, value: Array) -> Array:
        return np.full(self.results[0].shape, value.reshape(()))

    def lower(self, onnx: Emitter, dims: Operand, value: Operand) -> Operand:
        require_no_negatives(onnx, dims)
        return onnx.Expand(widened_if(onnx, as_scalar(onnx, value), [d.BF16]), int64_vector(onnx, dims))


class OneHot(Op):
    """y[..., k, ...] = on_value where x[...] == k, else off_value, for k below `depth` along the new axis `axis`.

    As in TensorFlow, an index outside that range gives only `off_value`. The values promote as in Add (suggested).
    """

    proto = Proto(
        [
            Input("x", d.INDEX | {d.UINT8}),
            Input("depth", d.INDEX),
            Input("on_value", d.BASIC),
            Input("off_value", d.BASIC),
        ],
        [Output("y", d.BASIC)],
        [Attr("axis", d.Int, -1)],
    )
    promotes = ("on_value", "off_value")
    any_rank = any_dtype = True

    def infer(self, x: TensorType, depth: TensorType, on_value: TensorType, off_value: TensorType) -> TensorType:
        require_integer("x", x)
        require_one_element("on_value", on_value)
        require_one_element("off_value", off_value)
        size = integer_scalar("depth", depth)
        if size is not None and size < 0:
            raise OutOfRangeError(f"depth is {size}, and must not be negative")
        if not x.ranked:
            return TensorType(on_value.dtype, UNKNOWN_RANK)
        axis = axis_of(self.axis, x.rank + 1)
        return TensorType(on_value.dtype, (*x.shape[:axis], -1 if size is None else size, *x.shape[axis:]))

    def kernel(self, x: Array, depth: Array, on_value: Array, off_value: Array) -> Array:
        hot = np.moveaxis(x[..., None] == np.arange(depth.item()), -1, self.axis)
        return np.where(hot, on_value.reshape(()), off_value.reshape(()))

    def lower(self, onnx: Emitter, x: Operand, depth: Operand, on_value: Operand, off_value: Operand) -> Operand:
        require_no_negatives(onnx, depth)
        axis = axis_of(self.axis, x.rank + 1)
        classes = onnx.Range(0, onnx.cast(as_scalar(onnx, depth), d.INT64), 1)
        if axis < x.rank:
            classes = onnx.Unsqueeze(classes, range(1, x.rank + 1 - axis))
        hot = onnx.Equal(onnx.Unsqueeze(onnx.cast(x, d.INT64), [axis]), classes)
        return where(onnx, hot, as_scalar(onnx, on_value), as_scalar(onnx, off_value))


class _Like(Op):
    moves = ("x",)
    any_rank = any_dtype = True
    number: ClassVar[int]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def kernel(self, x: Array) -> Array:
        return np.full_like(x, self.number, order="C")

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Expand(onnx.constant(self.number, d.FLOAT if x.dtype is d.BF16 else x.dtype), shape_of(onnx, x))


for _name, _number_made, _dtypes in (
    ("ZerosLike", 0, d.BASIC | d.FLOAT8S | d.FLOAT4S | d.dtypes("VARIANT")),
    ("OnesLike", 1, d.FLOATS | d.SIGNED | d.dtypes("DOUBLE UINT8 UINT16 COMPLEX128 BOOL")),
):
    define(
        _name,
        _Like,
        f"y = a tensor of x's shape and dtype whose every element is {_number_made}.",
        Proto([Input("x", _dtypes)], [Output("y", _dtypes)]),
        number=_number_made,
    )


class _Triangle(Op):
    any_rank = any_dtype = True
    upper: ClassVar[bool]

    @property
    def _diagonal(self) -> int:
        return max(-(2**40), min(int(self.diagonal), 2**40))  # further out nothing changes, and sums would overflow

    def infer(self, x: TensorType) -> TensorType:
        if x.ranked and x.rank < 2:
            raise ShapeError(f"x {x} must have at least 2 dimensions")
        return x

    def kernel(self, x: Array) -> Array:
        return (np.triu if self.upper else np.tril)(x, self._diagonal)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        x = onnx.cast(x, d.INT64) if x.dtype is d.INT32 else x
        return onnx.Trilu(x, np.int64(self._diagonal), upper=int(self.upper))


for _name, _sign, _dtypes in (("Tril", "<=", d.BASIC - d.COMPLEXES), ("Triu", ">=", d.BASIC)):
    define(
        _name,
        _Triangle,
        f"y[..., i, j] = x[..., i, j] where j - i {_sign} diagonal, and 0 elsewhere.",
        Proto([Input("x", _dtypes | {d.BOOL})], [Output("y", _dtypes | {d.BOOL})], [Attr("diagonal", d.Int, 0)]),
        upper=_name == "Triu",
    )

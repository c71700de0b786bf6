"""Tensors made from a few numbers or from another's shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Proto, TensorType, polynomial, sizes
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, axes, elementwise
from ge_builder.ops.inference.rules import (
    axis_of,
    promote,
    require_integer,
    require_one_element,
    size_in,
    sizes_in,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import (
    as_scalar,
    int64_vector,
    known_int,
    only_for_export,
    require_no_negatives,
    shape_of,
    where,
    widened_if,
)

_BOUNDS = ("start", "limit", "delta")


class Range(Op):
    """y = start, start + delta, ... up to `limit`, which is included only with `is_closed`.

    Operands of several dtypes give float32, as in GE, unless all are integers: those promote as in Add.
    """

    _TYPES = d.FLOATS | d.INDEX | {d.DOUBLE}
    proto = Proto(
        [Input("start", _TYPES), Input("limit", _TYPES), Input("delta", _TYPES)],
        [Output("y", _TYPES)],
        [Attr("is_closed", d.Bool, False)],
    )
    any_rank = any_dtype = True
    notes = (
        "Warns of a `delta` that leads away from the limit, which gives an empty vector here.",
        "Warns of integer tensors of two dtypes, for which GE infers float32.",
    )

    def limits(self, *operands: TensorType) -> Iterator[str]:
        first, last, step = map(_number, _BOUNDS, operands)
        if first is not None and last is not None and step is not None and (last - first) * step < 0:
            yield f"delta={step} leads away from the limit"
        dtypes = {x.dtype for x in operands if x.value is None or x.dtype is not d.INT64}  # Python's ints aside
        if len(dtypes) > 1 and dtypes <= INTEGRAL:
            yield "integers of two dtypes give float32 there; convert with Cast"

    def infer(self, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        dtype = _range_dtype(start, limit, delta)
        first, last, step = map(_number, _BOUNDS, (start, limit, delta))
        if step == 0:
            raise OperatorError("delta is 0, so the range would never end")
        if first is None or last is None or step is None:
            return TensorType(dtype, (self._symbolic_count(start, limit, step),))
        if all(isinstance(number, int) for number in (first, last, step)):
            count = (last - first) // step + 1 if self.is_closed else -((first - last) // step)
        else:
            steps = min(max((last - first) / step, -1), 2.0**63)
            count = math.floor(steps) + 1 if self.is_closed else math.ceil(steps)
        if count >= 2**63:
            raise OutOfRangeError(f"the range from {first} to {last} by {step} has too many elements")
        return TensorType(dtype, (max(int(count), 0),))

    def _symbolic_count(self, start: TensorType, limit: TensorType, step: float | None) -> int:
        """The number of elements as a `Size`, if the bounds follow from sizes; else -1."""
        (first,), (last,) = (x.elements or (None,) for x in (start, limit))
        if not (isinstance(first, int) and isinstance(last, int) and isinstance(step, int)):
            return -1
        span = (sizes.number_of(last) - sizes.number_of(first)) * (1 if step > 0 else -1) + int(self.is_closed)
        return sizes.size_of((polynomial.greatest(span, 0) + abs(step) - 1) // abs(step))

    def kernel(self, start: Array, limit: Array, delta: Array) -> Array:
        wide = np.int64 if self.results[0].dtype in INTEGRAL else np.float64
        return (
            start.astype(wide).ravel() + np.arange(self.results[0].shape[0]).astype(wide) * delta.astype(wide).ravel()
        )

    def lower(self, onnx: Emitter, start: Operand, limit: Operand, delta: Operand) -> Operand:
        wide = d.INT64 if self.results[0].dtype in INTEGRAL else d.DOUBLE
        if self.results[0].dtype is d.INT64 and (
            self.is_closed or delta.value is None or abs(known_int(delta)) > 2**16
        ):
            only_for_export(onnx, "ONNX Runtime's count of the elements may overflow")
        first, last, step = (onnx.cast(as_scalar(onnx, x), wide) for x in (start, limit, delta))
        if wide is d.INT64:
            return onnx.Range(first, last + onnx.Sign(step) if self.is_closed else last, step)
        # ONNX's own Range adds delta again and again, and drifts.
        steps = (last - first) / step
        onnx.require(onnx.Less(onnx.Abs(steps) + 0 * step, 2.0**63))
        count = onnx.Floor(steps) + 1 if self.is_closed else onnx.Ceil(steps)
        return first + onnx.Range(0, count, 1) * step


def _range_dtype(*operands: TensorType) -> DataType:
    for name, x in zip(_BOUNDS, operands, strict=True):
        if x.typed and x.dtype not in FLOATING | INTEGRAL | {d.BOOL}:
            raise DTypeError(f"{name} {x} must be a real number")
    dtypes = {x.dtype for x in operands}
    if dtypes == {d.BOOL}:
        raise DTypeError("start, limit and delta are bools, and must be real numbers")
    if len(dtypes) > 1 and dtypes & FLOATING and d.UNDEFINED not in dtypes:
        return d.FLOAT
    return functools.reduce(promote, dtypes)


def _number(name: str, x: TensorType) -> float | None:
    require_one_element(name, x)
    if x.value is None or not x.typed:
        return None
    number: float = x.value.item()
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

    def index_rule(self, dims: TensorType, value: TensorType) -> IndexRule:
        y = axes(self.results[0].rank)
        return IndexRule({"value": "1 " * value.rank}, {"y": y}, linear=["value"], states={"dims": y}, copies=True)

    def kernel(self, dims: Array, value: Array) -> Array:
        return np.full(self.results[0].shape, value.reshape(()))

    def lower(self, onnx: Emitter, dims: Operand, value: Operand) -> Operand:
        require_no_negatives(onnx, dims)
        return onnx.Expand(widened_if(onnx, as_scalar(onnx, value), [d.BF16]), int64_vector(onnx, dims))


class OneHot(Op):
    """y[..., k, ...] = on_value where x[...] == k, else off_value, for k below `depth` along the new axis `axis`.

    As in TensorFlow, an index outside that range gives only `off_value`. Of `depth` and the two values, only the
    first element counts.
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
    one_dtype = any_rank = any_dtype = True
    notes = ("Warns of an `axis` below -1, which counts from the end here.",)

    def limits(self, *_: TensorType) -> Iterator[str]:
        if self.axis < -1:
            yield f"axis={self.axis} must be -1 or above"

    def infer(self, x: TensorType, depth: TensorType, on_value: TensorType, off_value: TensorType) -> TensorType:
        require_integer("x", x)
        require_integer("depth", depth)
        for name, operand in (("depth", depth), ("on_value", on_value), ("off_value", off_value)):
            if operand.size == 0:
                raise ShapeError(f"{name} {operand} must hold an element")
        size = size_in(depth)
        if depth.value is not None and size < 0:
            raise OutOfRangeError(f"depth is {size}, and must not be negative")
        if not x.ranked:
            return TensorType(on_value.dtype, UNKNOWN_RANK)
        axis = axis_of(self.axis, x.rank + 1)
        return TensorType(on_value.dtype, (*x.shape[:axis], size, *x.shape[axis:]))

    def index_rule(self, x: TensorType, depth: TensorType, on_value: TensorType, _: TensorType) -> IndexRule:
        linear = ["on_value off_value"] * (on_value.dtype is not d.BOOL)
        return IndexRule(
            {"x": axes(x.rank + 1, {self.axis: ""})}, {"y": axes(x.rank + 1, {self.axis: "_"})}, linear=linear
        )

    def kernel(self, x: Array, depth: Array, on_value: Array, off_value: Array) -> Array:
        hot = np.moveaxis(x[..., None] == np.arange(depth.flat[0]), -1, self.axis)
        return np.asarray(np.where(hot, on_value.flat[0], off_value.flat[0]))

    def lower(self, onnx: Emitter, x: Operand, depth: Operand, on_value: Operand, off_value: Operand) -> Operand:
        depth, on_value, off_value = (_first(onnx, operand) for operand in (depth, on_value, off_value))
        require_no_negatives(onnx, depth)
        axis = axis_of(self.axis, x.rank + 1)
        classes = onnx.Range(0, onnx.cast(depth, d.INT64), 1)
        if axis < x.rank:
            classes = onnx.Unsqueeze(classes, range(1, x.rank + 1 - axis))
        hot = onnx.Equal(onnx.Unsqueeze(onnx.cast(x, d.INT64), [axis]), classes)
        return where(onnx, hot, on_value, off_value)


def _first(onnx: Emitter, x: Operand) -> Operand:
    return as_scalar(onnx, x) if set(x.shape) <= {1} else onnx.Gather(onnx.Reshape(x, [-1]), np.int64(0))


class _Like(Op):
    moves = ("x",)
    any_rank = any_dtype = True
    number: ClassVar[int]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self, linear=["x"] * (self.number == 0))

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
    most_axes = 8
    upper: ClassVar[bool]

    @property
    def _diagonal(self) -> int:
        return max(-(2**40), min(int(self.diagonal), 2**40))  # further out nothing changes, and sums would overflow

    def infer(self, x: TensorType) -> TensorType:
        if x.ranked and x.rank < 2:
            raise ShapeError(f"x {x} must have at least 2 dimensions")
        return x

    def index_rule(self, x: TensorType) -> IndexRule:
        return IndexRule({"x": "... i j"}, {"y": "... i j"}, whole="i j", linear=["x"])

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

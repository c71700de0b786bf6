"""Sums with a scaled term. Half precision is computed in float32 and rounded once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.inference.rules import broadcast, promote, require_float, require_integer, require_one_element
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_scalar, is_float

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


def _proto(names: Sequence[str], allowed: frozenset[DataType], *attrs: Attr) -> Proto:
    return Proto([Input(name, allowed) for name in names], [Output("y", allowed)], attrs)


@dataclass
class _Term:
    """A value whose arithmetic adds operators to an expansion."""

    expansion: Expansion
    value: Value

    def _with(self, op_type: str, other: _Term | float) -> _Term:
        operand = other.value if isinstance(other, _Term) else float(other)
        return _Term(self.expansion, self.expansion.call(op_type, self.value, operand))

    __add__, __mul__ = functools.partialmethod(_with, "Add"), functools.partialmethod(_with, "Mul")
    __truediv__ = functools.partialmethod(_with, "RealDiv")


class _Formula(Op):
    """An operator whose `formula` serves arrays, ONNX operands and terms. The inputs that it `promotes` broadcast."""

    any_rank = any_dtype = one_dtype = True
    linear: ClassVar[Sequence[str]] = ()

    @property
    def stays_whole(self) -> bool:
        """Whether integers give a whole result. If not, they are computed in float64 and truncated."""
        return True

    def formula(self, *operands: Any) -> Any:
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> TensorType:
        tensors = dict(zip(self.promotes, operands, strict=False))
        for factor in operands[len(tensors) :]:
            require_one_element("value", factor)
            if operands[0].dtype in INTEGRAL and self.stays_whole:
                require_integer("value", factor)
        return TensorType(operands[0].dtype, broadcast(**tensors))

    def index_rule(self, *operands: TensorType) -> IndexRule:
        linear = self.linear if operands[0].dtype in FLOATING else ()
        return IndexRule(dict.fromkeys(self.promotes, "..."), {"y": "..."}, linear=linear)

    def decompose(self, expansion: Expansion, *operands: Value) -> Value | None:
        count = len(self.promotes)
        dtype = functools.reduce(promote, [x.type.dtype for x in operands[:count]])
        if dtype not in FLOATING:
            return None
        values = [*operands[:count], *(expansion.call("Reshape", factor, []) for factor in operands[count:])]
        wide = d.DOUBLE if dtype is d.DOUBLE else d.FLOAT
        return expansion.cast(self.formula(*(_Term(expansion, expansion.cast(x, wide)) for x in values)).value, dtype)

    def kernel(self, *operands: Array) -> Array:
        count, inexact = len(self.promotes), operands[0].dtype.kind in "fc"
        wide = operands[0].dtype if inexact else np.int64 if self.stays_whole else np.float64
        arrays = [*operands[:count], *(factor.reshape(()) for factor in operands[count:])]
        y = np.asarray(self.formula(*(x.astype(wide, copy=False) for x in arrays)))
        return y if inexact or self.stays_whole else converted(y, self.results[0].dtype)

    def lower(self, onnx: Emitter, *operands: Operand) -> Operand:
        count, inexact = len(self.promotes), is_float(operands[0])
        wide = operands[0].dtype if inexact else d.INT64 if self.stays_whole else d.DOUBLE
        tensors = [*operands[:count], *(as_scalar(onnx, factor) for factor in operands[count:])]
        y: Operand = self.formula(*(onnx.cast(x, wide) for x in tensors))
        return y if inexact or self.stays_whole else emit_converted(onnx, y, self.results[0].dtype)


def _number(value: float) -> float:
    """`value`, as an int if it is one that fits in int64."""
    return int(value) if float(value).is_integer() and abs(value) < 2**63 else float(value)


class Adds(_Formula):
    """y = x + value, in x's dtype. An integer plus a fraction is truncated toward zero."""

    proto = _proto(["x"], d.FLOATS | d.INDEX | {d.INT16}, Attr("value", d.Float))
    promotes = ("x",)

    @property
    def stays_whole(self) -> bool:
        return isinstance(_number(self.value), int)

    def formula(self, *operands: Any) -> Any:
        return operands[0] + _number(self.value)


class Axpy(_Formula):
    """y = x1 + alpha * x2, with broadcasting. With integers, a fractional result is truncated toward zero."""

    promotes = ("x1", "x2")
    proto = _proto(promotes, d.FLOATS | {d.INT32}, Attr("alpha", d.Float))
    linear = ("x1 x2",)

    @property
    def stays_whole(self) -> bool:
        return isinstance(_number(self.alpha), int)

    def formula(self, *operands: Any) -> Any:
        x1, x2 = operands
        return x1 + x2 * _number(self.alpha)


class AxpyV2(_Formula):
    """y = x1 + alpha * x2, with broadcasting, in the common dtype of all three. Integers wrap around."""

    promotes = ("x1", "x2", "alpha")
    proto = _proto(promotes, d.FLOATS | d.INDEX | d.dtypes("INT8 UINT8 BOOL"))
    linear, one_dtype = ("x1 x2",), False

    def formula(self, *operands: Any) -> Any:
        x1, x2, alpha = operands
        return x1 + x2 * alpha


class Addcmul(_Formula):
    """y = input_data + value * x1 * x2, with broadcasting. `value` holds one number, and does not change the dtype."""

    promotes = ("input_data", "x1", "x2")
    proto = _proto([*promotes, "value"], d.FLOATS | d.INDEX | d.dtypes("INT8 UINT8 DOUBLE"))
    linear = ("input_data x1", "input_data x2")

    def formula(self, *operands: Any) -> Any:
        input_data, x1, x2, value = operands
        return input_data + value * x1 * x2


class Addcdiv(_Formula):
    """y = input_data + value * x1 / x2, with broadcasting. `value` holds one number, and does not change the dtype.

    Integers are divided exactly, and the sum is truncated toward zero.
    """

    promotes = ("input_data", "x1", "x2")
    _TYPES = d.FLOATS | {d.DOUBLE, d.INT64}
    proto = Proto(
        [Input("input_data", _TYPES), Input("x1", _TYPES), Input("x2", _TYPES), Input("value", _TYPES | {d.INT32})],
        [Output("y", _TYPES)],
    )
    stays_whole = False
    linear = ("input_data x1",)

    def formula(self, *operands: Any) -> Any:
        input_data, x1, x2, value = operands
        return input_data + value * x1 / x2


class Lerp(Op):
    """y = start + weight * (end - start), with broadcasting. A weight of 1 gives exactly `end`, as in PyTorch."""

    promotes = ("start", "end", "weight")
    proto = _proto(promotes, d.FLOATS)
    any_rank = any_dtype = one_dtype = True

    def infer(self, start: TensorType, end: TensorType, weight: TensorType) -> TensorType:
        require_float("start", start)
        return TensorType(start.dtype, broadcast(start=start, end=end, weight=weight))

    def index_rule(self, *_: TensorType) -> IndexRule:
        return elementwise(self, linear=["start end"])

    def decompose(self, expansion: Expansion, *operands: Value) -> Value:
        call, (start, end, weight) = expansion.call, map(expansion.widened, operands)
        y = call("Add", start, call("Mul", weight, call("Sub", end, start)))
        return expansion.cast(y, functools.reduce(promote, [x.type.dtype for x in operands]))

    def kernel(self, start: Array, end: Array, weight: Array) -> Array:
        near = np.abs(weight) < 0.5
        return np.asarray(np.where(near, start, end) + np.where(near, weight, weight - 1) * (end - start))

    def lower(self, onnx: Emitter, start: Operand, end: Operand, weight: Operand) -> Operand:
        near = onnx.Less(onnx.Abs(weight), 0.5)
        return onnx.Where(near, start, end) + onnx.Where(near, weight, weight - 1) * (end - start)

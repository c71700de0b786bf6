"""The four divisions, which differ in how they round."""

from __future__ import annotations

import operator

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Array, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.elementwise.binary import Binary, binary_proto
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.inference.rules import require_real
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, is_float

_REALS = d.FLOATS | d.SIGNED | d.dtypes("UINT8 UINT16 DOUBLE")
_WHOLE = INTEGRAL | {d.BOOL}


class _Division(Binary):
    one_dtype = True

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        y = super().infer(x1, x2)
        if y.dtype in _WHOLE and x2.value is not None and not x2.value.all():
            raise OperatorError(f"x2 {x2} holds a zero, and integers can't be divided by zero")
        return y

    def index_rule(self, x1: TensorType, x2: TensorType) -> IndexRule:
        return elementwise(self, linear=() if x1.dtype in _WHOLE else self.linear)


class _Flooring(_Division):
    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        require_real("x1", x1)
        return super().infer(x1, x2)


def _truncated_quotient(onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
    """The processor traps on an integer divisor of 0, and on the lowest integer over -1, so neither reaches Div."""
    if x2.value is not None and not (x2.value == -1).any():
        return x1 / x2
    zero, minus_one = onnx.Equal(x2, 0), onnx.Equal(x2, -1)
    onnx.require(onnx.Not(zero))
    return onnx.Where(minus_one, -x1, x1 / onnx.Where(onnx.Or(zero, minus_one), 1, x2))


def _overshoots(onnx: Emitter, remainder: Operand, x2: Operand) -> Operand:
    """Where the truncated quotient lies above the floored one."""
    return onnx.And(onnx.Not(onnx.Equal(remainder, 0)), onnx.Xor(onnx.Less(remainder, 0), onnx.Less(x2, 0)))


def _floored_quotient(onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
    x1, x2 = as_number(onnx, x1), as_number(onnx, x2)
    quotient = _truncated_quotient(onnx, x1, x2)
    return quotient - onnx.cast(_overshoots(onnx, x1 - quotient * x2, x2), x1.dtype)


class Div(_Division):
    """y = x1 / x2, with broadcasting. Integers floor (-7 / 2 = -4), and their divisor must not be zero.

    The `/` of tensors builds this operator.
    """

    proto = binary_proto(_REALS | d.COMPLEXES)
    linear = ("x1",)
    on_sizes = operator.floordiv

    def kernel(self, x1: Array, x2: Array) -> Array:
        return np.asarray(x1 / x2 if x1.dtype.kind in "fc" else x1 // x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        return x1 / x2 if is_float(x1) else _floored_quotient(onnx, x1, x2)


class RealDiv(_Division):
    """y = x1 / x2, with broadcasting. Integers truncate (-7 / 2 = -3), and their divisor must not be zero.

    Bools give float32.
    """

    _TYPES = _REALS | d.dtypes("COMPLEX64 COMPLEX128")
    proto = Proto([Input("x1", _TYPES | {d.BOOL}), Input("x2", _TYPES | {d.BOOL})], [Output("y", _TYPES)])
    linear = ("x1",)
    on_sizes = staticmethod(lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b))

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        if x1.dtype is d.BOOL:
            return TensorType(d.FLOAT, Binary.infer(self, x1, x2).shape)
        return super().infer(x1, x2)

    def kernel(self, x1: Array, x2: Array) -> Array:
        if x1.dtype.kind not in "iu":
            return np.asarray(x1 / x2)
        quotient, remainder = np.divmod(x1, x2)
        return np.asarray(quotient + ((remainder != 0) & (quotient < 0)))

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        if x1.dtype is d.BOOL:
            x1, x2 = onnx.cast(x1, d.FLOAT), onnx.cast(x2, d.FLOAT)
        return x1 / x2 if is_float(x1) else _truncated_quotient(onnx, x1, x2)


class FloorDiv(_Flooring):
    """y = floor(x1 / x2), with broadcasting. An integer divisor must not be zero.

    A float quotient is rounded before the floor is taken, so 1 over 0.1 gives 10 where Python's `//` gives 9.
    """

    proto = binary_proto(_REALS)
    on_sizes = operator.floordiv

    def kernel(self, x1: Array, x2: Array) -> Array:
        return np.asarray(np.floor(x1 / x2) if x1.dtype.kind == "f" else x1 // x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        return onnx.Floor(x1 / x2) if is_float(x1) else _floored_quotient(onnx, x1, x2)


class FloorMod(_Flooring):
    """y = x1 % x2, as in Python: the result has the sign of x2. An integer divisor must not be zero.

    The operands broadcast.
    """

    proto = binary_proto(d.FLOATS | d.INDEX | {d.DOUBLE})
    on_sizes = operator.mod

    def kernel(self, x1: Array, x2: Array) -> Array:
        return np.asarray(x1 % x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        x1, x2 = as_number(onnx, x1), as_number(onnx, x2)
        remainder = onnx.Mod(x1, x2, fmod=1) if is_float(x1) else x1 - _truncated_quotient(onnx, x1, x2) * x2
        return onnx.Where(_overshoots(onnx, remainder, x2), remainder + x2, remainder)

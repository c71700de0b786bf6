"""Bound, round or classify each element."""

from __future__ import annotations

import math

import numpy as np

from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.elementwise.binary import ClipByValue, binary_proto
from ge_builder.ops.families.elementwise.division import _Flooring, _truncated_quotient
from ge_builder.ops.families.elementwise.unary import _proto, _Rounding, _Unary
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, is_float, shape_of

_REALS = d.FLOATS | {d.DOUBLE}


class ClipByValueV2(ClipByValue):
    """y = min(max(x, clip_value_min), clip_value_max): `torch.clamp`. NaN stays NaN.

    Where the bounds cross, the upper wins, unlike in ClipByValue.
    """

    proto = Proto(
        [Input("x", d.NUMBER), Input("clip_value_min", d.NUMBER), Input("clip_value_max", d.NUMBER)],
        [Output("y", d.NUMBER)],
    )

    def kernel(self, x: Array, low: Array, high: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(x, low), high))

    def lower(self, onnx: Emitter, x: Operand, low: Operand, high: Operand) -> Operand:
        return onnx.Min(onnx.Max(as_number(onnx, x), as_number(onnx, low)), as_number(onnx, high))


class Ceil(_Rounding):
    """y = the least whole number that is not below x"""

    proto = _proto(_REALS)

    def kernel(self, x: Array) -> Array:
        return np.ceil(x) if x.dtype.kind == "f" else x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Ceil(x) if is_float(x) else x


class Trunc(_Rounding):
    """output_y = input_x without its fraction, so rounded toward zero"""

    _TYPES = d.FLOATS | d.dtypes("INT8 INT32 UINT8")
    proto = Proto([Input("input_x", _TYPES)], [Output("output_y", _TYPES)])

    def kernel(self, x: Array) -> Array:
        return np.trunc(x) if x.dtype.kind == "f" else x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Where(onnx.Greater(x, 0), onnx.Floor(x), onnx.Ceil(x)) if is_float(x) else x


class Mod(_Flooring):
    """y = x1 - trunc(x1 / x2) * x2, as C's `fmod`: the result has the sign of x1. An integer divisor must not be zero.

    The operands broadcast.
    """

    proto = binary_proto(_REALS | d.INDEX | d.dtypes("INT8 UINT8"))

    def kernel(self, x1: Array, x2: Array) -> Array:
        return np.asarray(np.fmod(x1, x2))

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        x1, x2 = as_number(onnx, x1), as_number(onnx, x2)
        return onnx.Mod(x1, x2, fmod=1) if is_float(x1) else x1 - _truncated_quotient(onnx, x1, x2) * x2


class Sign(_Unary):
    """y = -1, 0 or 1, by the sign of x. As in PyTorch, NaN gives 0, and a complex number gives x / |x|."""

    proto = _proto(d.REAL_NUMBER | d.dtypes("COMPLEX64 COMPLEX128"))

    def kernel(self, x: Array) -> Array:
        if x.dtype.kind == "c":
            return np.where(x == 0, 0, x / np.abs(x))
        return np.asarray((x > 0).astype(np.int8) - (x < 0))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        x = as_number(onnx, x)
        return onnx.cast(onnx.Greater(x, 0), x.dtype) - onnx.cast(onnx.Less(x, 0), x.dtype)


class IsInf(_Unary):
    """y = whether x is infinite, with either sign"""

    proto = Proto([Input("x", _REALS)], [Output("y", {d.BOOL})])

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(d.BOOL, x.shape)

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.isinf(x))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.IsInf(x) if is_float(x) else onnx.Expand(np.False_, shape_of(onnx, x))


class NanToNum(_Rounding):
    """y = x, with `nan` in place of NaN, `posinf` in place of infinity and `neginf` in place of minus infinity."""

    proto = _proto(d.FLOATS, [Attr(name, d.Float) for name in ("nan", "posinf", "neginf")])

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.nan_to_num(x, nan=self.nan, posinf=self.posinf, neginf=self.neginf))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if not is_float(x):
            return x
        y = onnx.Where(onnx.IsNaN(x), float(self.nan), x)
        y = onnx.Where(onnx.Equal(x, math.inf), float(self.posinf), y)
        return onnx.Where(onnx.Equal(x, -math.inf), float(self.neginf), y)

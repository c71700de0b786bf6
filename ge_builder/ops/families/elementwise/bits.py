"""Operations on the bits of integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ge_builder.ir import Array, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import define
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.elementwise.binary import Binary, binary_proto
from ge_builder.ops.families.elementwise.unary import _proto, _Unary
from ge_builder.ops.inference.rules import broadcast, require_dtype, require_integer
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number

_WHOLE = INTEGRAL | {d.BOOL}


class _Bitwise(Binary):
    numpy: ClassVar[Callable[[Array, Array], Array]]

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        require_dtype("x1", x1, _WHOLE, "an integer")
        return super().infer(x1, x2)

    def kernel(self, x1: Array, x2: Array) -> Array:
        return type(self).numpy(x1, x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        return onnx.multi(self.proto.name, 1, as_number(onnx, x1), as_number(onnx, x2))[0]


for _word, _sign, _numpy in (("And", "&", np.bitwise_and), ("Or", "|", np.bitwise_or), ("Xor", "^", np.bitwise_xor)):
    define(
        f"Bitwise{_word}",
        _Bitwise,
        f"y = x1 {_sign} x2, bit by bit, with broadcasting.",
        binary_proto(d.INTEGER),
        numpy=_numpy,
    )


class Invert(_Unary):
    """y = ~x: each bit flipped"""

    proto = _proto(d.INTEGER)

    def infer(self, x: TensorType) -> TensorType:
        require_dtype("x", x, _WHOLE, "an integer")
        return x

    def kernel(self, x: Array) -> Array:
        return ~x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Not(x) if x.dtype is d.BOOL else onnx.BitwiseNot(x)


class RightShift(Binary):
    """z = x >> y, with broadcasting; a signed x keeps its sign.

    As in TensorFlow, y is first clipped to between 0 and one less than the number of bits.
    """

    proto = Proto([Input("x", d.INTEGER), Input("y", d.INTEGER)], [Output("z", d.INTEGER)])
    promotes = ("x", "y")

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        require_integer("x", x1)
        return TensorType(x1.dtype, broadcast(x=x1, y=x2))

    def kernel(self, x: Array, y: Array) -> Array:
        return np.asarray(x >> np.clip(y, 0, 8 * x.itemsize - 1))

    def lower(self, onnx: Emitter, x: Operand, y: Operand) -> Operand:
        # ONNX shifts only unsigned numbers, so a negative x is inverted before and after.
        bits = 8 * to_numpy(self.results[0].dtype).itemsize
        count = onnx.Where(onnx.Less(y, 0), 0, onnx.Where(onnx.Less(y, bits), y, bits - 1))
        sign = -onnx.cast(onnx.Less(x, 0), x.dtype)
        unsigned = (onnx.cast(operand, d.UINT64) for operand in (onnx.BitwiseXor(x, sign), count))
        return onnx.BitwiseXor(onnx.cast(onnx.BitShift(*unsigned, direction="RIGHT"), x.dtype), sign)

"""Arithmetic on each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ge_builder.ir import Array, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.rules import broadcast


class _Binary(Op):
    promotes = ("x1", "x2")
    any_rank = any_dtype = True
    numpy: ClassVar[Callable[[Array, Array], Array]]
    onnx_type: ClassVar[str]

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return TensorType(x1.dtype, broadcast(x1=x1, x2=x2))

    def kernel(self, x1: Array, x2: Array) -> Array:
        return type(self).numpy(x1, x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        if x1.dtype is d.BOOL:
            raise NoOnnxForm("ONNX has no arithmetic on bool")
        return onnx.multi(self.onnx_type, 1, x1, x2)[0]


_ARITHMETIC = d.UNARY | d.SIGNED | d.dtypes("BOOL UINT8")
for _name, _formula, _dtypes, _numpy in (
    ("Add", "x1 + x2", _ARITHMETIC | d.dtypes("STRING"), np.add),
    ("Mul", "x1 * x2", _ARITHMETIC | d.dtypes("UINT16"), np.multiply),
):
    define(
        _name,
        _Binary,
        f"y = {_formula}, with broadcasting, in the operands' common dtype.",
        Proto([Input("x1", _dtypes), Input("x2", _dtypes)], [Output("y", _dtypes)]),
        numpy=_numpy,
        onnx_type=_name,
    )

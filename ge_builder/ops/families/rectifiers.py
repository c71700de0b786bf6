"""Activations that treat negative and positive elements differently."""

from __future__ import annotations

import numpy as np

from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.inference.rules import require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

_REALS = d.FLOATS | {d.DOUBLE}


class LeakyRelu(Op):
    """y = x where x > 0, and negative_slope * x elsewhere. The slope is 0 by default, unlike PyTorch's."""

    family = "activation"
    proto = Proto([Input("x", _REALS)], [Output("y", _REALS)], [Attr("negative_slope", d.Float, 0.0)])

    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        return x

    def kernel(self, x: Array) -> Array:
        return np.where(x > 0, x, x * self.negative_slope)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.FLOAT:
            return onnx.LeakyRelu(x, alpha=float(self.negative_slope))
        return onnx.Where(onnx.Greater(x, 0), x, x * self.negative_slope)

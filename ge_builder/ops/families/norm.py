"""Normalisation."""

from __future__ import annotations

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.emitter import Emitter, Operand
from ge_builder.ops.rules import may_equal, require_float


class RmsNorm(Op):
    """rstd = 1 / sqrt(mean(x * x) + epsilon) over gamma's axes, the last of x; y = x * rstd * gamma."""

    proto = Proto(
        [Input("x", d.FLOATS), Input("gamma", d.FLOATS)],
        [Output("y", d.FLOATS), Output("rstd", {d.FLOAT})],
        [Attr("epsilon", d.Float, 1e-6)],
    )

    def infer(self, x: TensorType, gamma: TensorType) -> tuple[TensorType, TensorType]:
        require_float("x", x)
        if not 0 < gamma.rank <= x.rank or not may_equal(x.shape[-gamma.rank :], gamma.shape):
            raise ShapeError(f"gamma {gamma} must match the last axes of x {x}")
        return x, TensorType(d.FLOAT, x.shape[: -gamma.rank] + (1,) * gamma.rank)

    def kernel(self, x: Array, gamma: Array) -> tuple[Array, Array]:
        mean_square = np.sum(x * x, axis=tuple(range(-gamma.ndim, 0)), keepdims=True) / gamma.size
        rstd = 1 / np.sqrt(mean_square + self.epsilon)
        return x * rstd * gamma, rstd

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand) -> tuple[Operand, Operand]:
        mean_square = onnx.ReduceMean(x * x, range(-gamma.rank, 0))
        rstd = onnx.Reciprocal(onnx.Sqrt(mean_square + self.epsilon))
        return x * rstd * onnx.cast(gamma, x.dtype), rstd

"""Layer normalisation as PyTorch states it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.norm.layer import spell_layer_norm
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import integer_vector, may_equal, require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import known_ints

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the biased variance over `axes`, which are kept with size 1."""
    over, count = tuple(axes), math.prod(x.shape[axis] for axis in axes)
    mean = (x.sum(over, np.float64, keepdims=True) / count).astype(x.dtype)
    return mean, (np.square(x - mean).sum(over, np.float64, keepdims=True) / count).astype(x.dtype)


def lower_moments(onnx: Emitter, x: Operand, axes: Sequence[int]) -> tuple[Operand, Operand]:
    """`moments` in ONNX."""
    mean = onnx.ReduceMean(x, list(axes))
    centred = x - mean
    return mean, onnx.ReduceMean(centred * centred, list(axes))


class LayerNormV4(Op):
    """y = (x - mean) * rstd * gamma + beta over the last axes of x, whose sizes `normalized_shape` lists.

    rstd = 1 / sqrt(variance + epsilon), with the biased variance. `mean` and `rstd` are float32 and keep those axes
    with size 1. gamma and beta have the shape `normalized_shape`, and are 1 and 0 when left out.
    """

    family = "norm"
    proto = Proto(
        [
            Input("x", d.FLOATS),
            Input("normalized_shape", d.INDEX),
            OptionalInput("gamma", d.FLOATS),
            OptionalInput("beta", d.FLOATS),
        ],
        [Output("y", d.FLOATS), Output("mean", d.FLOATS), Output("rstd", d.FLOATS)],
        [Attr("epsilon", d.Float, 1e-5)],
    )

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[0].dtype, d.FLOAT, d.FLOAT]

    def infer(
        self, x: TensorType, normalized_shape: TensorType, gamma: TensorType | None, beta: TensorType | None
    ) -> tuple[TensorType, ...]:
        require_float("x", x)
        given = integer_vector("normalized_shape", normalized_shape)
        if given is None:
            return x, *[TensorType(d.FLOAT, (-1,) * x.rank)] * 2
        kept, sizes = x.rank - len(given), tuple(-1 if size is None else size for size in given)
        if not 0 <= kept < x.rank or not may_equal(x.shape[kept:], sizes):
            raise ShapeError(f"normalized_shape {list(sizes)} must list the sizes of one or more last axes of x {x}")
        for name, weight in (("gamma", gamma), ("beta", beta)):
            if weight is not None:
                require_shape(name, weight, x.shape[kept:], f"the normalised axes of x {x}")
        return x, *[TensorType(d.FLOAT, x.shape[:kept] + (1,) * len(given))] * 2

    def index_rule(self, x: TensorType, normalized_shape: TensorType, *_: object) -> IndexRule | None:
        if (count := normalized_shape.size) < 0:
            return None
        whole, moment = " ".join(f"h{k}" for k in range(count)), "..." + " 1" * count
        inputs = {"x": f"... {whole}", "gamma": whole, "beta": whole}
        return IndexRule(inputs, {"y": f"... {whole}", "mean": moment, "rstd": moment}, whole=whole)

    def decompose(
        self, expansion: Expansion, x: Value, normalized_shape: Value, gamma: Value | None, beta: Value | None
    ) -> list[Value] | None:
        if (count := normalized_shape.type.size) < 0:
            return None
        y, mean, _, rstd = spell_layer_norm(expansion, x, gamma, beta, count, self.epsilon)
        return [y, expansion.cast(mean, d.FLOAT), expansion.cast(rstd, d.FLOAT)]

    def kernel(self, x: Array, normalized_shape: Array, gamma: Array | None, beta: Array | None) -> tuple[Array, ...]:
        mean, variance = moments(x, range(-normalized_shape.size, 0))
        rstd = 1 / np.sqrt(variance + self.epsilon)
        y = (x - mean) * (rstd if gamma is None else rstd * gamma)
        return y if beta is None else y + beta, mean, rstd

    def lower(
        self, onnx: Emitter, x: Operand, normalized_shape: Operand, gamma: Operand | None, beta: Operand | None
    ) -> tuple[Operand, ...]:
        sizes = known_ints(normalized_shape)
        for operand in (x, gamma, beta):
            if operand is not None and min(operand.shape[-len(sizes) :]) < 0:
                onnx.require(onnx.Equal(onnx.Shape(operand, start=-len(sizes)), sizes))
        mean, variance = lower_moments(onnx, x, range(-len(sizes), 0))
        rstd = onnx.Reciprocal(onnx.Sqrt(variance + self.epsilon))
        scale = onnx.Expand(onnx.constant(1, x.dtype), sizes) if gamma is None else onnx.cast(gamma, x.dtype)
        shift = beta and onnx.cast(beta, x.dtype)
        if x.dtype is d.FLOAT and all(sizes):
            weights = [scale, shift] if shift else [scale]  # ONNX Runtime crashes on an empty name for the last input
            return onnx.LayerNormalization(x, *weights, axis=-len(sizes), epsilon=float(self.epsilon)), mean, rstd
        y = (x - mean) * rstd * scale
        return y if shift is None else y + shift, mean, rstd

"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.norm.parts import (
    are_known,
    last_axes,
    lower_mean,
    mean_over,
    spell_mean,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import axis_of, may_equal, require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


def spell_layer_norm(
    parts: Expansion, x: Value, gamma: Value | None, beta: Value | None, count: int, epsilon: float
) -> tuple[Value, Value, Value, Value]:
    """A layer norm over the last `count` axes in simpler operators: y, and the widened mean, variance and rstd."""
    wide, axes = parts.widened(x), range(-count, 0)
    mean = spell_mean(parts, wide, axes)
    centred = parts.call("Sub", wide, mean)
    variance = spell_mean(parts, parts.call("Square", centred), axes)
    rstd = parts.call("Rsqrt", parts.call("Add", variance, epsilon))
    y = parts.call("Mul", centred, rstd)
    for op_type, weight in (("Mul", gamma), ("Add", beta)):
        if weight is not None:
            y = parts.call(op_type, y, parts.cast(weight, wide.type.dtype))
    return parts.cast(y, x.type.dtype), mean, variance, rstd


class LayerNorm(Op):
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, over all axes from `begin_norm_axis`.

    The default, 0, normalises the whole tensor; pass -1 for the last axis. `mean` and the biased `variance` keep those
    axes with size 1, and are float32 if gamma is. gamma and beta have the shape of x's last axes.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("gamma", d.FLOATS), Input("beta", d.FLOATS)],
        [Output("y", d.FLOATS), Output("mean", d.FLOATS), Output("variance", d.FLOATS)],
        [Attr("begin_norm_axis", d.Int, 0), Attr("begin_params_axis", d.Int, 0), Attr("epsilon", d.Float, 1e-7)],
    )
    notes = ("Warns of gamma and beta that differ in dtype or shape, or whose dtype is neither x's nor float32.",)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        x, gamma = (operand.dtype for operand in operands[:2])
        return [x, *[gamma if x in d.HALVES and gamma in (d.FLOAT, d.UNDEFINED) else x] * 2]

    def _axes(self, rank: int) -> range:
        return range(axis_of(self.begin_norm_axis, max(rank, 1), "begin_norm_axis"), rank)

    def infer(self, x: TensorType, gamma: TensorType, beta: TensorType) -> tuple[TensorType, ...]:
        require_float("x", x)
        axes = self._axes(x.rank)
        axis_of(self.begin_params_axis, max(x.rank, 1), "begin_params_axis")
        for name, weight in (("gamma", gamma), ("beta", beta)):
            if weight.rank > x.rank or not may_equal(x.shape[x.rank - weight.rank :], weight.shape):
                raise ShapeError(f"{name} {weight} must match the last axes of x {x}")
        moment = TensorType(self.result_dtypes(x, gamma)[1], x.shape[: axes.start] + (1,) * len(axes))
        return x, moment, moment

    def limits(self, x: TensorType, gamma: TensorType, beta: TensorType) -> Iterator[str]:
        if gamma.dtype is not beta.dtype or gamma.rank != beta.rank:
            yield "gamma and beta differ in dtype or shape"
        if gamma.dtype not in (x.dtype, d.FLOAT):
            yield "gamma has neither the dtype of x nor float32"

    def index_rule(self, x: TensorType, gamma: TensorType, beta: TensorType) -> IndexRule:
        count = len(self._axes(x.rank))
        own, normalised = f"... {last_axes(count)}", last_axes(count)
        weights = [last_axes(weight.rank) if weight.rank <= count else own for weight in (gamma, beta)]
        moment = "..." + " 1" * count
        return IndexRule(
            {"x": own, "gamma": weights[0], "beta": weights[1]},
            {"y": own, "mean": moment, "variance": moment},
            whole=normalised,
        )

    def decompose(self, parts: Expansion, x: Value, gamma: Value, beta: Value) -> list[Value] | None:
        if not are_known(x, gamma, beta):
            return None
        y, mean, variance, _ = spell_layer_norm(parts, x, gamma, beta, len(self._axes(x.type.rank)), self.epsilon)
        return [y, *(parts.cast(moment, self.results[1].dtype) for moment in (mean, variance))]

    def kernel(self, x: Array, gamma: Array, beta: Array) -> tuple[Array, ...]:
        axes = self._axes(x.ndim)
        mean = mean_over(x, axes)
        centred = x - mean
        variance = mean_over(centred * centred, axes)
        return centred / np.sqrt(variance + self.epsilon) * gamma + beta, mean, variance

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand, beta: Operand) -> tuple[Operand, ...]:
        axes = self._axes(x.rank)
        mean = lower_mean(onnx, x, axes)
        centred = x - mean
        variance = lower_mean(onnx, centred * centred, axes)
        gamma, beta = onnx.cast(gamma, x.dtype), onnx.cast(beta, x.dtype)
        if x.dtype is d.FLOAT and 0 < len(axes) == gamma.rank == beta.rank:
            y = onnx.LayerNormalization(x, gamma, beta, axis=axes.start, epsilon=float(self.epsilon))
        else:
            y = centred / onnx.Sqrt(variance + self.epsilon) * gamma + beta
        return y, mean, variance

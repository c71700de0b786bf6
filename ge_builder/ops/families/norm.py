"""Normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.inference.rules import axis_of, may_equal, merge, promote, require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand


def _mean(x: Array, axes: Sequence[int]) -> Array:
    """`np.mean` would warn of an empty tensor."""
    mean: Array = x.sum(tuple(axes), keepdims=True) / math.prod(x.shape[axis] for axis in axes)
    return mean


def _lower_mean(onnx: Emitter, x: Operand, axes: Sequence[int]) -> Operand:
    return onnx.ReduceMean(x, axes) if axes else x


class _RmsNorm(Op):
    def normalised_types(self, name: str, x: TensorType, gamma: TensorType) -> tuple[TensorType, TensorType]:
        require_float(name, x)
        kept = x.rank - gamma.rank
        if kept < 0 or not may_equal(x.shape[kept:], gamma.shape):
            raise ShapeError(f"gamma {gamma} must match the last axes of {name} {x}")
        return x, TensorType(d.FLOAT, x.shape[:kept] + (1,) * gamma.rank)

    def normalise(self, x: Array, gamma: Array) -> tuple[Array, Array]:
        rstd = 1 / np.sqrt(_mean(x * x, range(-gamma.ndim, 0)) + self.epsilon)
        return x * rstd * gamma, rstd

    def lower_normalise(self, onnx: Emitter, x: Operand, gamma: Operand) -> tuple[Operand, Operand]:
        gamma = onnx.cast(gamma, x.dtype)
        rstd = onnx.Reciprocal(onnx.Sqrt(_lower_mean(onnx, x * x, range(-gamma.rank, 0)) + self.epsilon))
        if x.dtype is d.FLOAT and gamma.rank:
            return onnx.RMSNormalization(x, gamma, axis=-gamma.rank, epsilon=float(self.epsilon)), rstd
        return x * rstd * gamma, rstd


class RmsNorm(_RmsNorm):
    """rstd = 1 / sqrt(mean(x * x) + epsilon) over gamma's axes, the last of x; y = x * rstd * gamma.

    `rstd` is float32 and keeps those axes with size 1.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("gamma", d.FLOATS)],
        [Output("y", d.FLOATS), Output("rstd", {d.FLOAT})],
        [Attr("epsilon", d.Float, 1e-6)],
    )

    def infer(self, x: TensorType, gamma: TensorType) -> tuple[TensorType, TensorType]:
        return self.normalised_types("x", x, gamma)

    kernel = _RmsNorm.normalise
    lower = _RmsNorm.lower_normalise


class AddRmsNorm(_RmsNorm):
    """x = x1 + x2, the next residual; y and rstd are RmsNorm(x, gamma).

    Half-precision values stay in float32 until the end. A2 and A3 chips round in between, and differ by a few ulps.
    """

    proto = Proto(
        [Input("x1", d.FLOATS), Input("x2", d.FLOATS), Input("gamma", d.FLOATS)],
        [Output("y", d.FLOATS), Output("rstd", {d.FLOAT}), Output("x", d.FLOATS)],
        [Attr("epsilon", d.Float, 1e-6)],
    )
    promotes = ("x1", "x2")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        dtype = promote(operands[0].dtype, operands[1].dtype)
        return [dtype, d.FLOAT, dtype]

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType) -> tuple[TensorType, ...]:
        if not may_equal(x1.shape, x2.shape):
            raise ShapeError(f"x1 {x1} and x2 {x2} must have the same shape")
        x = TensorType(x1.dtype, merge(x1.shape, x2.shape))
        return *self.normalised_types("x1", x, gamma), x

    def kernel(self, x1: Array, x2: Array, gamma: Array) -> tuple[Array, ...]:
        x = x1 + x2
        return *self.normalise(x, gamma), x

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, gamma: Operand) -> tuple[Operand, ...]:
        x = x1 + x2
        return *self.lower_normalise(onnx, x, gamma), x


class LayerNorm(Op):
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, over all axes from `begin_norm_axis`.

    The default, 0, normalises the whole tensor; pass -1 for the last axis. `mean` and the biased `variance` keep those
    axes with size 1. gamma and beta have the shape of x's last axes, which a board wants to be those from
    `begin_params_axis`.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("gamma", d.FLOATS), Input("beta", d.FLOATS)],
        [Output("y", d.FLOATS), Output("mean", d.FLOATS), Output("variance", d.FLOATS)],
        [Attr("begin_norm_axis", d.Int, 0), Attr("begin_params_axis", d.Int, 0), Attr("epsilon", d.Float, 1e-7)],
    )

    def _axes(self, rank: int) -> range:
        return range(axis_of(self.begin_norm_axis, max(rank, 1), "begin_norm_axis"), rank)

    def infer(self, x: TensorType, gamma: TensorType, beta: TensorType) -> tuple[TensorType, ...]:
        require_float("x", x)
        axes = self._axes(x.rank)
        axis_of(self.begin_params_axis, max(x.rank, 1), "begin_params_axis")
        for name, weight in (("gamma", gamma), ("beta", beta)):
            if weight.rank > x.rank or not may_equal(x.shape[x.rank - weight.rank :], weight.shape):
                raise ShapeError(f"{name} {weight} must match the last axes of x {x}")
        moment = TensorType(x.dtype, x.shape[: axes.start] + (1,) * len(axes))
        return x, moment, moment

    def kernel(self, x: Array, gamma: Array, beta: Array) -> tuple[Array, ...]:
        axes = self._axes(x.ndim)
        mean = _mean(x, axes)
        centred = x - mean
        variance = _mean(centred * centred, axes)
        return centred / np.sqrt(variance + self.epsilon) * gamma + beta, mean, variance

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand, beta: Operand) -> tuple[Operand, ...]:
        axes = self._axes(x.rank)
        mean = _lower_mean(onnx, x, axes)
        centred = x - mean
        variance = _lower_mean(onnx, centred * centred, axes)
        gamma, beta = onnx.cast(gamma, x.dtype), onnx.cast(beta, x.dtype)
        if x.dtype is d.FLOAT and 0 < len(axes) == gamma.rank == beta.rank:
            y = onnx.LayerNormalization(x, gamma, beta, axis=axes.start, epsilon=float(self.epsilon))
        else:
            y = centred / onnx.Sqrt(variance + self.epsilon) * gamma + beta
        return y, mean, variance


class BatchNorm(Op):
    """y = (x - mean) / sqrt(variance + epsilon) * scale + offset, for each channel.

    With `is_training`, the default, mean and the biased variance are those of the batch; otherwise they are the inputs.
    The other outputs are not documented, and follow TensorFlow: `reserve_space_1` and `reserve_space_2` are the mean
    and variance that were used, and `reserve_space_3` is [0]. In inference `batch_mean` and `batch_variance` repeat
    the inputs. In training they are the batch's mean and unbiased variance, averaged with the inputs if those are
    given: input * (1 - exponential_avg_factor) + batch * exponential_avg_factor.
    """

    proto = Proto(
        [
            Input("x", d.FLOATS),
            Input("scale", {d.FLOAT}),
            Input("offset", {d.FLOAT}),
            OptionalInput("mean", {d.FLOAT}),
            OptionalInput("variance", {d.FLOAT}),
        ],
        [
            Output("y", d.FLOATS),
            Output("batch_mean", {d.FLOAT}),
            Output("batch_variance", {d.FLOAT}),
            *(Output(f"reserve_space_{k}", {d.FLOAT}) for k in (1, 2, 3)),
        ],
        [
            Attr("epsilon", d.Float, 1e-4),
            Attr("data_format", d.String, "NHWC"),
            Attr("is_training", d.Bool, True),
            Attr("exponential_avg_factor", d.Float, 1.0),
        ],
    )
    choices = {"data_format": ("NHWC", "NCHW", "NDHWC", "NCDHW")}

    def _channel_axis(self, rank: int) -> int:
        return rank - 1 if self.data_format.endswith("C") else 1

    def _other_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis != self._channel_axis(rank)]

    def _averaged(self, running: Any, batch: Any) -> Any:
        factor = self.exponential_avg_factor
        return batch if running is None or factor == 1 else running * (1 - factor) + batch * factor

    def infer(self, x: TensorType, *vectors: TensorType | None) -> tuple[TensorType, ...]:
        require_float("x", x)
        if x.rank < 2:
            raise ShapeError(f"x {x} must have a batch axis and a channel axis")
        if not self.is_training and None in vectors:
            raise OperatorError("is_training=False needs the inputs mean and variance")
        channels = x.shape[self._channel_axis(x.rank)]
        for port, vector in zip(self.proto.inputs[1:], vectors, strict=True):
            if vector is not None:
                require_shape(port.name, vector, (channels,), f"the channels of x {x} as {self.data_format}")
                channels = max(channels, vector.shape[0])
        return x, *[TensorType(d.FLOAT, (channels,))] * 4, TensorType(d.FLOAT, (1,))

    def kernel(self, x: Array, *vectors: Any) -> list[Array]:
        axes = self._other_axes(x.ndim)
        scale, offset, mean, variance = (None if v is None else np.expand_dims(v, axes) for v in vectors)
        moments: list[Any] = [mean, variance, mean, variance]
        if self.is_training:
            count = math.prod(x.shape[axis] for axis in axes)
            moments[2] = _mean(x, axes)
            moments[3] = _mean(np.square(x - moments[2]), axes)
            unbiased = moments[3] * (count / max(count - 1, 1))
            moments[:2] = self._averaged(mean, moments[2]), self._averaged(variance, unbiased)
        y = (x - moments[2]) / np.sqrt(moments[3] + self.epsilon) * scale + offset
        return [y, *(moment.ravel() for moment in moments), np.zeros(1)]

    def lower(self, onnx: Emitter, x: Operand, *vectors: Any) -> list[Operand]:
        axes = self._other_axes(x.rank)
        scale, offset, mean, variance = (v and onnx.Unsqueeze(onnx.cast(v, x.dtype), axes) for v in vectors)
        moments = [mean, variance, mean, variance]
        if self.is_training:
            moments[2] = onnx.ReduceMean(x, axes)
        centred = x - moments[2]
        if self.is_training:
            moments[3] = onnx.ReduceMean(centred * centred, axes)
            count = onnx.cast(onnx.Size(x) / onnx.Size(scale), x.dtype)
            unbiased = moments[3] * (count / onnx.Max(count - 1, 1))
            moments[:2] = self._averaged(mean, moments[2]), self._averaged(variance, unbiased)
        y = centred * (scale / onnx.Sqrt(moments[3] + self.epsilon)) + offset
        return [y, *(onnx.Reshape(moment, [-1]) for moment in moments), onnx.constant(np.zeros(1, np.float32))]

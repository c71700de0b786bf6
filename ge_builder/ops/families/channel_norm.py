"""Normalisation with a scale and a shift for each channel: by batch or by group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.activation import _lower_swish, sigmoid
from ge_builder.ops.families.layer_norm import lower_moments, moments
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.formats import channel_axis
from ge_builder.ops.inference.rules import product, require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand


class _PerChannel(Op):
    """The first input is x, and each other one a vector with an element for each channel."""

    def channel_axis(self, rank: int) -> int:
        return channel_axis(self.node, 0, rank)

    def other_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis != self.channel_axis(rank)]

    def channels(self, x: TensorType, *vectors: TensorType | None) -> int:
        """Check the operands, and return the number of channels."""
        require_float("x", x)
        if x.rank < 2:
            raise ShapeError(f"x {x} must have a batch axis and a channel axis")
        axis = self.channel_axis(x.rank)
        for port, vector in zip(self.proto.inputs[1:], vectors, strict=True):
            if vector is not None:
                require_float(port.name, vector)
                require_shape(port.name, vector, (x.shape[axis],), f"the channels of x {x}, along axis {axis}")
        return x.shape[axis]

    def rule(self, rank: int, whole: str = "") -> IndexRule:
        """The rule by which each channel is computed alone."""
        ports = [{port.name: "c" for port in side} for side in (self.proto.inputs, self.proto.outputs)]
        spelt = spelt_axes(rank, {self.channel_axis(rank): "c"})
        return IndexRule(ports[0] | {"x": spelt}, ports[1] | {"y": spelt}, whole=whole)

    def spread(self, x: Array, vector: Array) -> Array:
        return np.expand_dims(widened(vector), self.other_axes(x.ndim))

    def lower_spread(self, onnx: Emitter, x: Operand, vector: Operand) -> Operand:
        axis = self.channel_axis(x.rank)
        if min(x.shape[axis], vector.shape[0]) < 0:
            onnx.require(onnx.Equal(onnx.dim(x, axis), onnx.dim(vector, 0)))
        return onnx.Unsqueeze(onnx.cast(vector, x.dtype), self.other_axes(x.rank))


class BNInfer(_PerChannel):
    """y = (x - mean) / sqrt(variance + epsilon) * scale + offset, for each channel.

    The channels are axis 1 of x, or the last if its format tag says so.
    """

    family = "norm"
    proto = Proto(
        [Input("x", d.FLOATS), *(Input(name, {d.FLOAT}) for name in ("scale", "offset", "mean", "variance"))],
        [Output("y", d.FLOATS)],
        [Attr("epsilon", d.Float)],
    )

    def infer(self, x: TensorType, *vectors: TensorType) -> TensorType:
        self.channels(x, *vectors)
        return x

    def index_rule(self, x: TensorType, *_: TensorType) -> IndexRule:
        return self.rule(x.rank)

    def kernel(self, x: Array, *vectors: Array) -> Array:
        scale, offset, mean, variance = (self.spread(x, vector) for vector in vectors)
        return np.asarray((x - mean) * (scale / np.sqrt(variance + self.epsilon)) + offset)

    def lower(self, onnx: Emitter, x: Operand, *vectors: Operand) -> Operand:
        scale, offset, mean, variance = (self.lower_spread(onnx, x, vector) for vector in vectors)
        return (x - mean) * (scale / onnx.Sqrt(variance + self.epsilon)) + offset


class BatchNormV3(_PerChannel):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, for each channel: `torch.native_batch_norm`.

    With `is_training`, the default, mean and the biased variance are the batch's, and `running_mean` and `running_var`
    move in place by `momentum` toward that mean and the unbiased variance. Otherwise those two are used, and stay.
    `save_mean` is the mean that was used. Despite its name `save_rstd` is the variance, as on A2 and A3 chips; Ascend
    950 gives 1 / sqrt(variance + epsilon). A board writes these two only in training. The channels are axis 1 of x, or
    the last if its format tag says so.
    """

    family = "norm"
    _RUNNING = (Input("running_mean", d.FLOATS), Input("running_var", d.FLOATS))
    proto = Proto(
        [Input("x", d.FLOATS), Input("weight", d.FLOATS), Input("bias", d.FLOATS), *_RUNNING],
        [Output("y", d.FLOATS), *_RUNNING, Output("save_mean", {d.FLOAT}), Output("save_rstd", {d.FLOAT})],
        [Attr("epsilon", d.Float, 1e-5), Attr("momentum", d.Float, 0.1), Attr("is_training", d.Bool, True)],
    )
    moves = ("running_mean", "running_var")
    notes = ("Warns unless x has 4 or 5 axes, with the channels along axis 1.",)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[0].dtype, operands[3].dtype, operands[4].dtype, d.FLOAT, d.FLOAT]

    def infer(self, x: TensorType, *vectors: TensorType) -> list[TensorType]:
        return [x, *vectors[2:], *[TensorType(d.FLOAT, (self.channels(x, *vectors),))] * 2]

    def limits(self, x: TensorType, *_: TensorType) -> Iterator[str]:
        if x.rank not in (4, 5) or self.channel_axis(x.rank) != 1:
            yield f"x {x} is neither NCHW nor NCDHW"

    def _moved(self, running: Any, batch: Any) -> Any:
        return running * (1 - self.momentum) + batch * self.momentum

    def index_rule(self, x: TensorType, *_: TensorType) -> IndexRule:
        return self.rule(x.rank, " ".join(f"a{axis}" for axis in self.other_axes(x.rank) if self.is_training))

    def kernel(self, x: Array, *vectors: Array) -> list[Array]:
        weight, bias, mean, variance = (self.spread(x, vector) for vector in vectors)
        running_mean, running_var = vectors[2:]
        if self.is_training:
            axes = self.other_axes(x.ndim)
            count = np.float64(math.prod(x.shape[axis] for axis in axes))
            mean, variance = moments(x, axes)
            running_mean[...] = self._moved(widened(running_mean), mean.ravel())
            running_var[...] = self._moved(widened(running_var), variance.ravel() * (count / (count - 1)))
        y = (x - mean) * (weight / np.sqrt(variance + self.epsilon)) + bias
        return [y, running_mean, running_var, mean.flatten(), variance.flatten()]

    def lower(self, onnx: Emitter, x: Operand, *vectors: Operand) -> list[Operand]:
        weight, bias, mean, variance = (self.lower_spread(onnx, x, vector) for vector in vectors)
        running = list(vectors[2:])
        if self.is_training:
            count = onnx.cast(onnx.Size(x) / onnx.Size(weight), x.dtype)
            batch = lower_moments(onnx, x, self.other_axes(x.rank))
            moved = self._moved(mean, batch[0]), self._moved(variance, batch[1] * (count / (count - 1)))
            running, (mean, variance) = [onnx.Reshape(vector, [-1]) for vector in moved], batch
        y = (x - mean) * (weight / onnx.Sqrt(variance + self.epsilon)) + bias
        return [y, *running, onnx.Reshape(mean, [-1]), onnx.Reshape(variance, [-1])]


class _GroupNorm(_PerChannel):
    notes = ("Warns when gamma or beta has another dtype than x.",)
    activate_silu = False
    gives_variance: ClassVar[bool] = False
    flat_moments: ClassVar[bool] = False

    def channel_axis(self, rank: int) -> int:
        return 1

    def check_attrs(self) -> None:
        if self.num_groups < 1:
            raise OperatorError(f"num_groups={self.num_groups} must be above 0")

    def infer(self, x: TensorType, gamma: TensorType | None, beta: TensorType | None) -> list[TensorType]:
        if (channels := self.channels(x, gamma, beta)) > 0 and channels % self.num_groups:
            raise ShapeError(f"the {channels} channels of x {x} don't divide into num_groups={self.num_groups}")
        shape = (x.shape[0], self.num_groups)
        return [x, *[TensorType(x.dtype, (product(shape),) if self.flat_moments else shape)] * 2]

    def limits(self, x: TensorType, gamma: TensorType | None, beta: TensorType | None) -> Iterator[str]:
        for name, vector in (("gamma", gamma), ("beta", beta)):
            if vector is not None and vector.dtype is not x.dtype:
                yield f"{name} is {dtype_name(vector.dtype)} and x is {dtype_name(x.dtype)}"

    def index_rule(self, x: TensorType, *_: object) -> IndexRule:
        spelt, moment = "n (g c)" + " _" * (x.rank - 2), "(n g)" if self.flat_moments else "n g"
        return IndexRule(
            {"x": spelt, "gamma": "(g c)", "beta": "(g c)"},
            {port.name: spelt if port.name == "y" else moment for port in self.proto.outputs},
            {"g": self.num_groups},
            whole="c",
            states={"num_groups": "g"},
        )

    def kernel(self, x: Array, gamma: Array | None, beta: Array | None) -> list[Array]:
        groups = x.reshape(len(x), self.num_groups, math.prod(x.shape[1:]) // self.num_groups)
        mean, variance = moments(groups, [2])
        rstd = 1 / np.sqrt(variance + self.eps)
        y = ((groups - mean) * rstd).reshape(x.shape)
        y = y if gamma is None else y * self.spread(x, gamma)
        y = y if beta is None else y + self.spread(x, beta)
        saved = [moment.reshape(self.results[1].shape) for moment in (mean, variance if self.gives_variance else rstd)]
        return [y * sigmoid(y) if self.activate_silu else y, *saved]

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand | None, beta: Operand | None) -> list[Operand]:
        if x.shape[1] < 0:
            onnx.require(onnx.Equal(onnx.Mod(onnx.dim(x, 1), self.num_groups), 0))
        width = onnx.ReduceProd(onnx.Shape(x, start=1)) / self.num_groups
        groups = onnx.Reshape(x, onnx.Concat(onnx.dim(x, 0), [self.num_groups], width, axis=0), allowzero=1)
        mean, variance = lower_moments(onnx, groups, [2])
        rstd = onnx.Reciprocal(onnx.Sqrt(variance + self.eps))
        y = onnx.Reshape((groups - mean) * rstd, onnx.Shape(x), allowzero=1)
        y = y if gamma is None else y * self.lower_spread(onnx, x, gamma)
        y = y if beta is None else y + self.lower_spread(onnx, x, beta)
        saved = [
            onnx.Reshape(moment, [-1]) if self.flat_moments else onnx.Squeeze(moment, [2])
            for moment in (mean, variance if self.gives_variance else rstd)
        ]
        return [_lower_swish(onnx, y, 1.0) if self.activate_silu else y, *saved]


def _group_attrs(data_format: str, eps: float) -> list[Attr]:
    return [
        Attr("num_groups", d.Int),
        Attr("data_format", d.String, data_format),
        Attr("eps", d.Float, eps),
        Attr("is_training", d.Bool, True),
    ]


class GroupNorm(_GroupNorm):
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta, for x of shape [N, C, ...] and a gamma and beta of [C].

    `mean` and the biased `variance` are those of each of `num_groups` runs of channels, with the shape
    [N, num_groups]. As on a board, `data_format` and `is_training` change nothing.
    """

    family = "norm"
    _TYPES = d.dtypes("FLOAT16 FLOAT")
    proto = Proto(
        [Input("x", _TYPES), Input("gamma", _TYPES), Input("beta", _TYPES)],
        [Output("y", _TYPES), Output("mean", _TYPES), Output("variance", _TYPES)],
        _group_attrs("NCHW", 1e-4),
    )
    gives_variance = True


_WITH_RSTD = [Output(name, d.FLOATS) for name in ("y", "mean", "rstd")]


class GroupNormV2(_GroupNorm):
    """y as in GroupNorm. `mean` and rstd = 1 / sqrt(variance + eps) are vectors of N * num_groups elements."""

    family = "norm"
    proto = Proto([Input(name, d.FLOATS) for name in ("x", "gamma", "beta")], _WITH_RSTD, _group_attrs("NHWC", 1e-5))
    flat_moments = True


class GroupNormSilu(_GroupNorm):
    """y = z * sigmoid(z), or z itself without `activate_silu`, where z is GroupNorm's y.

    gamma and beta are 1 and 0 when left out. `mean` and rstd = 1 / sqrt(variance + eps) are [N, num_groups].
    """

    family = "norm"
    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("gamma", d.FLOATS), OptionalInput("beta", d.FLOATS)],
        _WITH_RSTD,
        [Attr("num_groups", d.Int), Attr("eps", d.Float, 1e-5), Attr("activate_silu", d.Bool, True)],
    )

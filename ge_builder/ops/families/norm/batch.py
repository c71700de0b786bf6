"""Batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ir.sizes import agreed
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.norm.parts import mean_over
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand


class BatchNorm(Op):
    """y = (x - mean) / sqrt(variance + epsilon) * scale + offset, for each channel.

    With `is_training`, the default, mean and the biased variance are those of the batch; otherwise they are the inputs.
    In inference `batch_mean` and `reserve_space_1` repeat mean, and `batch_variance` and `reserve_space_2` variance.

    In training `batch_mean` and `batch_variance` are input * (1 - exponential_avg_factor) + batch * that factor, with
    the batch's unbiased variance; an absent mean counts as 0 and an absent variance as 1. `reserve_space_1` is the
    batch's mean and `reserve_space_2` its 1 / sqrt(variance + epsilon). `reserve_space_3` is always [0].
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
    notes = ("Warns of an x that has not the 4 or 5 axes of `data_format`.",)

    def _channel_axis(self, rank: int) -> int:
        return rank - 1 if self.data_format.endswith("C") else 1

    def _other_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis != self._channel_axis(rank)]

    def _averaged(self, running: Any, start: float, batch: Any) -> Any:
        factor = self.exponential_avg_factor
        return batch if factor == 1 else batch * factor + (start if running is None else running) * (1 - factor)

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
                channels = agreed(channels, vector.shape[0])
        return x, *[TensorType(d.FLOAT, (channels,))] * 4, TensorType(d.FLOAT, (1,))

    def limits(self, x: TensorType, *_: object) -> Iterator[str]:
        if x.rank != len(self.data_format):
            yield f"x has {x.rank} axes, and data_format {self.data_format} has {len(self.data_format)}"

    def index_rule(self, x: TensorType, *_: object) -> IndexRule:
        channel = self._channel_axis(x.rank)
        own = axes(x.rank, {channel: "c"})
        inputs, outputs = ({port.name: "c" for port in ports} for ports in (self.proto.inputs, self.proto.outputs[:5]))
        whole = axes(x.rank, {channel: ""}) if self.is_training else ""
        return IndexRule(inputs | {"x": own}, outputs | {"y": own}, whole=whole)

    def kernel(self, x: Array, *vectors: Any) -> list[Array]:
        others = self._other_axes(x.ndim)
        scale, offset, mean, variance = (None if v is None else np.expand_dims(v, others) for v in vectors)
        moments: list[Any] = [mean, variance, mean, variance]
        if self.is_training:
            count = math.prod(x.shape[axis] for axis in others)
            moments[2] = mean_over(x, others)
            moments[3] = mean_over(np.square(x - moments[2]), others)
            unbiased = moments[3] * (count / max(count - 1, 1))
            moments[:2] = self._averaged(mean, 0, moments[2]), self._averaged(variance, 1, unbiased)
        rstd = 1 / np.sqrt(moments[3] + self.epsilon)
        y = (x - moments[2]) * rstd * scale + offset
        moments[3] = rstd if self.is_training else variance
        return [y, *(moment.ravel() for moment in moments), np.zeros(1)]

    def lower(self, onnx: Emitter, x: Operand, *vectors: Any) -> list[Operand]:
        others = self._other_axes(x.rank)
        scale, offset, mean, variance = (v and onnx.Unsqueeze(onnx.cast(v, x.dtype), others) for v in vectors)
        moments = [mean, variance, mean, variance]
        if self.is_training:
            moments[2] = onnx.ReduceMean(x, others)
        centred = x - moments[2]
        if self.is_training:
            moments[3] = onnx.ReduceMean(centred * centred, others)
            count = onnx.cast(onnx.Size(x) / onnx.Size(scale), x.dtype)
            unbiased = moments[3] * (count / onnx.Max(count - 1, 1))
            moments[:2] = self._averaged(mean, 0, moments[2]), self._averaged(variance, 1, unbiased)
        deviation = onnx.Sqrt(moments[3] + self.epsilon)
        y = centred * (scale / deviation) + offset
        moments[3] = 1 / deviation if self.is_training else variance
        return [y, *(onnx.Reshape(moment, [-1]) for moment in moments), onnx.constant(np.zeros(1, np.float32))]

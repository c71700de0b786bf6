"""Activations that treat negative and positive elements differently."""

from __future__ import annotations

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.activation import _Activation, _OnEachElement, _unary
from ge_builder.ops.families.elementwise.transcendental import lower_expm1
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.formats import channel_axis
from ge_builder.ops.inference.rules import broadcast_shapes, require_dtype, require_float, require_one_element
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_scalar, is_float, only_for_export

_REALS = d.FLOATS | {d.DOUBLE}


class LeakyRelu(_Activation):
    """y = x where x > 0, and negative_slope * x elsewhere. The slope is 0 by default, unlike PyTorch's."""

    family = "activation"
    proto = _unary(_REALS, Attr("negative_slope", d.Float, 0.0))

    def kernel(self, x: Array) -> Array:
        return np.where(x > 0, x, x * self.negative_slope)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.FLOAT:
            return onnx.LeakyRelu(x, alpha=float(self.negative_slope))
        return onnx.Where(onnx.Greater(x, 0), x, x * self.negative_slope)


class PRelu(Op):
    """y = x where x > 0, and weight * x elsewhere.

    A vector `weight` holds one slope, or one for each channel: along axis 1, or the last if x's format tag says so.
    A weight of another rank broadcasts with x.
    """

    family = "activation"
    proto = Proto([Input("x", d.FLOATS), Input("weight", d.FLOATS)], [Output("y", d.FLOATS)])

    def _added_axes(self, rank: int, weight_rank: int) -> tuple[int, ...]:
        """The axes of size 1 that line a weight up with x."""
        return tuple(range(1, rank - channel_axis(self.node, 0, rank))) if weight_rank == 1 else ()

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        require_float("x", x)
        shape = broadcast_shapes(x.shape, weight.shape + (1,) * len(self._added_axes(x.rank, weight.rank)))
        if shape is None:
            raise ShapeError(f"weight {weight} must hold one slope, or one for each channel of x {x}")
        return TensorType(x.dtype, shape)

    def index_rule(self, x: TensorType, weight: TensorType) -> IndexRule:
        if weight.rank != 1 or not x.rank:
            return elementwise(self)
        spelt = spelt_axes(x.rank, {channel_axis(self.node, 0, x.rank): "c"})
        return IndexRule({"x": spelt, "weight": "c"}, {"y": spelt})

    def kernel(self, x: Array, weight: Array) -> Array:
        return np.where(x > 0, x, x * np.expand_dims(weight, self._added_axes(x.ndim, weight.ndim)))

    def lower(self, onnx: Emitter, x: Operand, weight: Operand) -> Operand:
        slope, added = onnx.cast(weight, x.dtype), self._added_axes(x.rank, weight.rank)
        return onnx.Where(onnx.Greater(x, 0), x, x * (onnx.Unsqueeze(slope, added) if added else slope))


class Elu(_Activation):
    """y = scale * x where x > 0, and scale * alpha * (exp(input_scale * x) - 1) elsewhere."""

    family = "activation"
    proto = _unary(_REALS, *(Attr(name, d.Float, 1.0) for name in ("alpha", "scale", "input_scale")))

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.where(x > 0, x, np.expm1(x * self.input_scale) * self.alpha) * self.scale)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Where(onnx.Greater(x, 0), x, lower_expm1(onnx, x * self.input_scale) * self.alpha) * float(
            self.scale
        )


class ThresholdV2(Op):
    """y = x where x > threshold, and `value` (or 0) elsewhere, also for NaN. Both hold one number, in x's dtype."""

    family = "activation"
    _TYPES = d.FLOATS | d.INDEX | d.dtypes("INT8 UINT8")
    proto = Proto(
        [Input("x", _TYPES), Input("threshold", _TYPES), OptionalInput("value", _TYPES)], [Output("y", _TYPES)]
    )

    def infer(self, x: TensorType, threshold: TensorType, value: TensorType | None) -> TensorType:
        require_dtype("x", x, d.REAL_NUMBER, "a floating-point or integer")
        require_one_element("threshold", threshold)
        if value is not None:
            require_one_element("value", value)
        return x

    def index_rule(self, *_: object) -> IndexRule:
        return IndexRule({"x": "..."}, {"y": "..."})

    def kernel(self, x: Array, threshold: Array, value: Array | None) -> Array:
        def like_x(number: Array) -> Array:
            return converted(number, self.results[0].dtype).astype(x.dtype).reshape(())

        return np.where(x > like_x(threshold), x, 0 if value is None else like_x(value))

    def lower(self, onnx: Emitter, x: Operand, threshold: Operand, value: Operand | None) -> Operand:
        def like_x(number: Operand) -> Operand:
            return onnx.rounded(emit_converted(onnx, as_scalar(onnx, number), x.ge_dtype), x.ge_dtype)

        return onnx.Where(onnx.Greater(x, like_x(threshold)), x, 0 if value is None else like_x(value))


def _lower_ramp(onnx: Emitter, x: Operand, alpha: float, beta: float) -> Operand:
    return onnx.Min(onnx.Max(x * alpha + beta, 0), 1)


class HardSigmoid(_OnEachElement):
    """output_y = min(max(alpha * input_x + beta, 0), 1). An integer result is truncated."""

    family = "activation"
    _TYPES = d.FLOATS | {d.INT32}
    proto = Proto(
        [Input("input_x", _TYPES)],
        [Output("output_y", _TYPES)],
        [Attr("alpha", d.Float, 0.16666666), Attr("beta", d.Float, 0.5)],
    )

    def infer(self, x: TensorType) -> TensorType:
        require_dtype("input_x", x, d.REAL_NUMBER, "a floating-point or integer")
        return x

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.clip((x if x.dtype.kind == "f" else x.astype(np.float32)) * self.alpha + self.beta, 0, 1))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return _lower_ramp(onnx, x if is_float(x) else onnx.cast(x, d.FLOAT), self.alpha, self.beta)


class HardSwish(_Activation):
    """y = x * min(max(x / 6 + 0.5, 0), 1)."""

    family = "activation"
    proto = _unary(d.dtypes("FLOAT16 FLOAT"))
    also_on_boards = frozenset({d.BF16})

    def kernel(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x / 6 + 0.5, 0, 1))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return x * _lower_ramp(onnx, x, 1 / 6, 0.5)


def _lower_softplus(onnx: Emitter, x: Operand) -> Operand:
    if x.dtype is d.DOUBLE:
        only_for_export(onnx, "ONNX Runtime has no float64 Softplus")
    return onnx.Softplus(x)


class LogSigmoid(_Activation):
    """y = log(1 / (1 + exp(-x))), with no overflow."""

    family = "activation"
    proto = _unary(d.FLOATS)

    def kernel(self, x: Array) -> Array:
        return np.asarray(-np.logaddexp(0, -x))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return -_lower_softplus(onnx, -x)


class Mish(_Activation):
    """y = x * tanh(log(1 + exp(x)))."""

    family = "activation"
    proto = _unary(d.FLOATS)

    def kernel(self, x: Array) -> Array:
        return np.asarray(x * np.tanh(np.logaddexp(0, x)))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return x * onnx.Tanh(_lower_softplus(onnx, x))

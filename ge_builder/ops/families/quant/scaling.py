"""Quantise and dequantise each element with given scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, TensorType, Value
from ge_builder.ir.dtypes import COMPUTABLE, FLOATING
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant import packing, steps
from ge_builder.ops.families.quant.arithmetic import (
    INT4,
    QUANTISED,
    WIDE_FLOATS,
    Formula,
    Tensor,
)
from ge_builder.ops.families.quant.checks import output_dtype
from ge_builder.ops.families.quant.limits import odd_int4, quantised_output, unlisted_output
from ge_builder.ops.families.quant.per_axis import laid_along, laid_in_parts, require_along, rule_along
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.inference.rules import (
    broadcasts_to,
    differ,
    dtype_attr,
    may_equal,
    require_float,
    require_integer,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm

_TARGETS = d.FLOAT8S | {d.INT8, INT4}
_HALF_OR_FLOAT = d.dtypes("FLOAT16 FLOAT")
_TORCH_DTYPES = {
    "torch.qint8": d.INT8,
    "torch.quint8": d.UINT8,
    "torch.qint32": d.INT32,
    "torch.float8_e5m2": DataType.DT_FLOAT8_E5M2,
    "torch.float8_e4m3fn": DataType.DT_FLOAT8_E4M3FN,
    "torch.hifloat8": DataType.DT_HIFLOAT8,
}
_MODES = {"round": "round", "floor": "floor", "ceil": "ceil", "ceiling": "ceil", "trunc": "trunc", "truncate": "trunc"}


class _Quant(Formula):
    spelling: ClassVar[Any]
    notes = (
        "The hybrid `round_mode` serves only hifloat8, and an 8-bit float is only rounded; other uses are refused.",
        "The boards spell `round_mode` with a capital in AscendQuant, and without in AscendQuantV2.",
    )

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, _TARGETS | QUANTISED)
        if self.round_mode.lower() not in (*_MODES, "hybrid"):
            modes = ", ".join(repr(self.spelling(mode)) for mode in ("round", "floor", "ceil", "trunc"))
            raise OperatorError(f"round_mode={self.round_mode!r} is not valid; use one of {modes}")

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [DataType(self.dst_type)]

    def limits(self, *operands: Any) -> Iterator[str]:
        yield from quantised_output(self, DataType(self.dst_type), operands[0])
        if self.round_mode != self.spelling(self.round_mode):
            yield f"round_mode={self.round_mode!r} is spelt {self.spelling(self.round_mode)!r} in this operator"

    def typed(self, x: TensorType) -> TensorType:
        require_float("x", x)
        mode, dtype = _MODES.get(self.round_mode.lower()), DataType(self.dst_type)
        if dtype in COMPUTABLE and (mode is None or (dtype in FLOATING and mode != "round")):
            raise UnsupportedError(f"round_mode={self.round_mode!r} is not defined for {dtype.name}")
        return TensorType(dtype, x.shape)

    def scaled(self, on: Any, x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        t = on.real(x) * scale
        t = t * scale if self.sqrt_mode else t
        return on.quantised(t if offset is None else t + offset, self.results[0].dtype, _MODES[self.round_mode.lower()])

    def decompose_scaled(self, parts: Expansion, x: Value, scale: Value | float, offset: Value | float | None) -> Any:
        t = steps.apply(parts, "Mul", steps.cast(parts, x), scale)
        t = steps.apply(parts, "Add", steps.apply(parts, "Mul", t, scale if self.sqrt_mode else None), offset)
        return steps.quantised(parts, t, DataType(self.dst_type), _MODES[self.round_mode.lower()])


class AscendQuant(_Quant):
    """y = round(x * scale + offset), ties to even, clipped to the range of `dst_type`. Unlike ONNX, it multiplies.

    `sqrt_mode` applies the scale twice. `round_mode` is "Round", "Floor", "Ceil" or "Trunc". An 8-bit float is the
    nearest one, and NaN gives the integer 0. An A2 computes in float16, so it may differ by 1.
    """

    proto = Proto(
        [Input("x", _HALF_OR_FLOAT)],
        [Output("y", _TARGETS)],
        [
            Attr("scale", d.Float),
            Attr("offset", d.Float),
            Attr("sqrt_mode", d.Bool, False),
            Attr("round_mode", d.String, "Round"),
            Attr("dst_type", d.Int, int(d.INT8)),
        ],
    )
    spelling = staticmethod(str.title)
    any_rank = True

    def infer(self, x: TensorType) -> TensorType:
        return self.typed(x)

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self)

    def decompose(self, parts: Expansion, x: Value) -> Any:
        return self.decompose_scaled(parts, x, self.scale, self.offset)

    def compute(self, on: Any, x: Tensor) -> Tensor:
        return self.scaled(on, x, self.scale, self.offset)


class AscendQuantV2(_Quant):
    """y = round(x * scale + offset), ties to even, clipped to the range of `dst_type`. Unlike ONNX, it multiplies.

    `scale` and `offset` hold one number, or a vector along `axis`, or broadcast to x. The rest is as in `AscendQuant`,
    with `round_mode` in lower case.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("scale", d.FLOATS), OptionalInput("offset", d.FLOATS)],
        [Output("y", _TARGETS)],
        [
            Attr("sqrt_mode", d.Bool, False),
            Attr("round_mode", d.String, "round"),
            Attr("dst_type", d.Int, int(d.INT8)),
            Attr("axis", d.Int, -1),
        ],
    )
    spelling = staticmethod(str.lower)

    def infer(self, x: TensorType, scale: TensorType, offset: TensorType | None) -> TensorType:
        require_along(x, self.axis, scale=scale, offset=offset)
        return self.typed(x)

    def index_rule(self, *operands: Any) -> IndexRule:
        return rule_along(self, self.axis, *operands)

    def decompose(self, parts: Expansion, x: Value, scale: Value, offset: Value | None) -> Any:
        return self.decompose_scaled(
            parts, x, *(laid_in_parts(parts, factor, x, self.axis) for factor in (scale, offset))
        )

    def compute(self, on: Any, x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        return self.scaled(on, x, *(laid_along(on, factor, x, self.axis) for factor in (scale, offset)))


class Quantize(Formula):
    """y = round(x / scales + zero_points), ties to even, clipped to the range of `dtype`. It divides, as in PyTorch.

    `dtype` is "torch.qint8", "torch.quint8", "torch.qint32", "torch.float8_e5m2" or "torch.float8_e4m3fn". `scales`
    and `zero_points` hold one number, or a vector along `axis`, or broadcast to x. NaN gives the integer 0.
    """

    proto = Proto(
        [
            Input("x", d.FLOATS),
            Input("scales", {d.FLOAT, d.BF16}),
            OptionalInput("zero_points", d.dtypes("INT8 UINT8 INT32 FLOAT BF16")),
        ],
        [Output("y", d.FLOAT8S | d.dtypes("INT8 UINT8 INT32"))],
        [Attr("dtype", d.String), Attr("axis", d.Int, 1)],
    )
    choices = {"dtype": tuple(_TORCH_DTYPES)}

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [_TORCH_DTYPES[self.dtype]]

    def limits(self, x: TensorType, scales: TensorType, zero_points: TensorType | None) -> Iterator[str]:
        yield from quantised_output(self, _TORCH_DTYPES[self.dtype], x)
        dtypes = [factor.dtype for factor in (scales, zero_points) if factor is not None]
        if d.BF16 in dtypes and {x.dtype, *dtypes} != {d.BF16}:
            yield "bfloat16 scales or zero_points need every input in bfloat16"
        if zero_points is not None and not may_equal(zero_points.shape, scales.shape):
            yield f"zero_points {zero_points} must have the shape of scales {scales}"

    def _axis(self, x: Tensor) -> int:
        """The default `axis` does not exist in a vector, which can then take only a single scale."""
        return int(self.axis if len(x.shape) > 1 else 0)

    def infer(self, x: TensorType, scales: TensorType, zero_points: TensorType | None) -> TensorType:
        require_float("x", x)
        require_along(x, self._axis(x), scales=scales, zero_points=zero_points)
        return TensorType(_TORCH_DTYPES[self.dtype], x.shape)

    def index_rule(self, x: TensorType, *factors: Any) -> IndexRule:
        return rule_along(self, self._axis(x), x, *factors)

    def decompose(self, parts: Expansion, x: Value, scales: Value, zero_points: Value | None) -> Value | None:
        if (dtype := _TORCH_DTYPES[self.dtype]) not in QUANTISED:
            return None
        t = steps.apply(parts, "RealDiv", steps.cast(parts, x), laid_in_parts(parts, scales, x, self._axis(x.type)))
        return steps.quantised(
            parts, steps.apply(parts, "Add", t, laid_in_parts(parts, zero_points, x, self._axis(x.type))), dtype
        )

    def kernel(self, *operands: Any) -> Any:
        y = super().kernel(*operands)
        return converted(np.rint(y), d.INT32) if self.results[0].dtype is d.INT32 else y

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        y = super().lower(onnx, *operands)
        return emit_converted(onnx, onnx.Round(y), d.INT32) if self.results[0].dtype is d.INT32 else y

    def compute(self, on: Any, x: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
        t = on.real(x) / laid_along(on, scales, x, self._axis(x))
        if zero_points is not None:
            t = t + laid_along(on, zero_points, x, self._axis(x))
        return on.quantised(t, self.results[0].dtype)


class _Dequant(Formula):
    def check_attrs(self) -> None:
        output_dtype("dtype", self.dtype, WIDE_FLOATS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [dtype_attr("dtype", self.dtype)]

    def limits(self, *operands: Any) -> Iterator[str]:
        return unlisted_output(self, DataType(self.dtype))


def _dequantised(op: Op, parts: Expansion, x: Value, scale: Value | float, offset: Value | float | None) -> Value:
    y = steps.apply(parts, "Mul", steps.apply(parts, "Add", steps.cast(parts, x), offset), scale)
    return steps.cast(parts, steps.apply(parts, "Mul", y, scale if op.sqrt_mode else None), op.result_dtypes()[0])


class AscendAntiQuant(_Dequant):
    """y = (x + offset) * scale, as `dtype`. The offset is added. `sqrt_mode` applies the scale twice."""

    proto = Proto(
        [Input("x", d.FLOAT8S | {d.INT8})],
        [Output("y", _HALF_OR_FLOAT)],
        [Attr("scale", d.Float), Attr("offset", d.Float), Attr("dtype", d.Int, 0), Attr("sqrt_mode", d.Bool, False)],
    )
    any_rank = any_dtype = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(DataType(self.dtype), x.shape)

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self)

    def decompose(self, parts: Expansion, x: Value) -> Value:
        return _dequantised(self, parts, x, self.scale, self.offset)

    def compute(self, on: Any, x: Tensor) -> Tensor:
        y = (on.real(x) + self.offset) * self.scale
        return y * self.scale if self.sqrt_mode else y


class AscendAntiQuantV2(Formula):
    """y = (x + offset) * scale, as `dst_type`. The offset is added. `sqrt_mode` applies the scale twice.

    `scale` and `offset` broadcast to x. A vector lies along the last axis, or the one before if it fits only there.
    """

    proto = Proto(
        [
            Input("x", d.FLOAT8S | {d.INT8, INT4}),
            Input("scale", {d.FLOAT, d.BF16}),
            OptionalInput("offset", {d.FLOAT, d.BF16}),
        ],
        [Output("y", d.HALVES)],
        [Attr("dst_type", d.Int, int(d.FLOAT16)), Attr("sqrt_mode", d.Bool, False)],
    )

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, WIDE_FLOATS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [DataType(self.dst_type)]

    def limits(self, x: TensorType, scale: TensorType, offset: TensorType | None) -> Iterator[str]:
        yield from unlisted_output(self, DataType(self.dst_type))
        yield from odd_int4("x", x)
        if offset is not None and not offset.admits(scale):
            yield f"offset {offset} must have the dtype and shape of scale {scale}"

    def _axis(self, x: Tensor, scale: Tensor) -> int:
        lies_across = len(scale.shape) == 1 and len(x.shape) > 1 and scale.shape[0] != 1
        return -2 if lies_across and differ(scale.shape[0], x.shape[-1]) else -1

    def infer(self, x: TensorType, scale: TensorType, offset: TensorType | None) -> TensorType:
        require_along(x, self._axis(x, scale), scale=scale, offset=offset)
        return TensorType(DataType(self.dst_type), x.shape)

    def _is_axis_known(self, x: Tensor, scale: Tensor) -> bool:
        return len(scale.shape) != 1 or len(x.shape) < 2 or scale.shape[0] == 1 or min(scale.shape[0], x.shape[-1]) >= 0

    def index_rule(self, x: TensorType, scale: TensorType, offset: TensorType | None) -> IndexRule | None:
        if not self._is_axis_known(x, scale):
            return None
        rule = rule_along(self, self._axis(x, scale), x, scale, offset)
        if self._axis(x, scale) == -2:  # a square part would take the vector along its last axis
            rule.whole = f"a{x.rank - 2} a{x.rank - 1}"
        return rule

    def decompose(self, parts: Expansion, x: Value, scale: Value, offset: Value | None) -> Value | None:
        if not self._is_axis_known(x.type, scale.type):
            return None
        axis = self._axis(x.type, scale.type)
        return _dequantised(self, parts, x, laid_in_parts(parts, scale, x, axis), laid_in_parts(parts, offset, x, axis))

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        if not self._is_axis_known(*operands[:2]):
            raise NoOnnxForm("the axis of the scale is known only at run time")
        return super().lower(onnx, *operands)

    def compute(self, on: Any, x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        scale, offset = (laid_along(on, factor, x, self._axis(x, scale)) for factor in (scale, offset))
        y = (on.real(x) if offset is None else on.real(x) + offset) * scale
        return y * scale if self.sqrt_mode else y


class AscendDequant(_Dequant):
    """y = x * deq_scale, as `dtype`, then ReLU if `relu_flag`. `sqrt_mode` applies the scale twice.

    A uint64 `deq_scale` is packed as by `TransQuantParamV2`. That it broadcasts against x as in NumPy, so that a vector
    goes along the last axis, is a guess.
    """

    proto = Proto(
        [Input("x", {d.INT32}), Input("deq_scale", {d.FLOAT16, d.UINT64})],
        [Output("y", _HALF_OR_FLOAT)],
        [Attr("sqrt_mode", d.Bool, False), Attr("relu_flag", d.Bool, False), Attr("dtype", d.Int, 0)],
    )

    def infer(self, x: TensorType, deq_scale: TensorType) -> TensorType:
        require_integer("x", x)
        if deq_scale.size != 1 and not broadcasts_to(deq_scale.shape, x.shape or (1,)):
            if deq_scale.dtype in FLOATING:
                raise ShapeError(f"deq_scale {deq_scale} must broadcast to x {x}")
            raise UnsupportedError(f"the packed deq_scale {deq_scale} does not broadcast to x {x}")
        return TensorType(DataType(self.dtype), x.shape)

    def guesses(self, x: TensorType, deq_scale: TensorType) -> Iterator[str]:
        if deq_scale.size != 1 and x.rank > 2:
            yield "deq_scale broadcasts as in NumPy here, and a board may lay it along the channels of x"

    def index_rule(self, x: TensorType, deq_scale: TensorType) -> IndexRule:
        return elementwise(self) if deq_scale.size != 1 else IndexRule({"x": "..."}, {"y": "..."})

    def decompose(self, parts: Expansion, x: Value, deq_scale: Value) -> Value | None:
        if deq_scale.type.dtype in packing.PACKED or deq_scale.type.rank > x.type.rank:
            return None
        y = _dequantised(self, parts, x, deq_scale, None)
        return parts.node("Relu", y).outputs[0] if self.relu_flag else y

    def compute(self, on: Any, x: Tensor, deq_scale: Tensor) -> Tensor:
        scale = on.scale(deq_scale)
        if len(deq_scale.shape) > len(x.shape):
            scale = on.reshape(scale, ())
        y = on.real(x) * scale
        y = y * scale if self.sqrt_mode else y
        return on.relu(y) if self.relu_flag else y

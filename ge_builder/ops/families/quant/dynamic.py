"""Quantise with scales that are computed from the data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant import steps
from ge_builder.ops.families.quant.arithmetic import INT4, NumPyArithmetic, OnnxArithmetic
from ge_builder.ops.families.quant.checks import group_ends, output_dtype
from ge_builder.ops.families.quant.limits import above, quantised_output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import require_float, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

PEAKS = {d.INT8: 127, INT4: 7, DataType.DT_FLOAT8_E4M3FN: 448, DataType.DT_FLOAT8_E5M2: 57344}
"""The greatest value of each quantised dtype."""
_SPANS = {dtype: 2 * peak + (dtype not in d.FLOAT8S) for dtype, peak in PEAKS.items()}
_TARGETS = d.FLOAT8S | {d.INT8, INT4}
_INPUTS = [Input("x", d.HALVES), OptionalInput("smooth_scales", d.HALVES), OptionalInput("group_index", {d.INT32})]
_AXES = {"pertoken": -1, "perchannel": -2, "pertensor": None}
_ON = NumPyArithmetic(d.FLOAT)


def quantised_rows(t: Array, dtype: DataType = d.INT8, axis: int | None = -1) -> tuple[Array, Array]:
    """`t` quantised symmetrically along `axis`, and the scales, which lack that axis."""
    scale = np.abs(t).max(axis=axis, initial=0, keepdims=True) / np.float32(PEAKS[dtype])
    return _ON.quantised(t / np.where(scale == 0, np.float32(1), scale), dtype), scale.squeeze(axis)


def lower_quantised_rows(onnx: Emitter, t: Operand, dtype: DataType) -> list[Operand]:
    on = OnnxArithmetic(onnx, d.FLOAT)
    size = onnx.Abs(t)
    total = onnx.ReduceSum(size, [-1], keepdims=0)  # ReduceMax skips a NaN
    scale = onnx.Where(onnx.IsNaN(total), total, onnx.ReduceMax(size, [-1], keepdims=0)) / PEAKS[dtype]
    divisor = on.column(onnx.Where(onnx.Equal(scale, 0), 1, scale))
    return [on.quantised(t / divisor, dtype), scale]


class _Dynamic(Op):
    notes = ("An A2 quantises only to int8 and int4, and takes 2 axes or more and at most 1024 groups.",)
    along: int | None = -1
    """The axis that shares a scale, or None for all axes."""

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, _TARGETS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [DataType(self.dst_type), *[d.FLOAT] * (len(self.proto.outputs) - 1)]

    def limits(self, x: TensorType, smooth: TensorType | None, group_index: TensorType | None) -> Iterator[str]:
        yield from quantised_output(self, DataType(self.dst_type), x)
        if x.rank < 2:
            yield f"x {x} has fewer than 2 axes"
        if smooth is not None and smooth.dtype is not x.dtype:
            yield f"smooth_scales {smooth} must have the dtype of x {x}"
        if group_index is not None:
            yield from above("the number of groups", group_index.size, 1024)

    def infer(self, x: TensorType, smooth: TensorType | None, group_index: TensorType | None) -> list[TensorType]:
        require_float("x", x)
        axis = self.along or -1
        if x.rank < -axis:
            raise ShapeError(f"x {x} must have an axis {axis} to quantise along")
        if group_index is not None:
            if smooth is None or axis != -1:
                raise OperatorError("group_index selects rows of smooth_scales, so it needs them, along the last axis")
            require_rank("group_index", group_index, 1)
            require_shape("smooth_scales", smooth, (*group_index.shape, x.shape[-1]), "a row for each group")
            group_ends("group_index", group_index, TensorType(x.dtype, x.shape[:-1]).size, counts=False, cover=True)
        elif smooth is not None:
            require_shape("smooth_scales", smooth, (*(1,) * (smooth.rank == 2), x.shape[axis]), f"axis {axis} of x")
        shape = (1,) if self.along is None else x.shape[:axis] + x.shape[x.rank + axis + 1 :]
        y, *factors = self.result_dtypes()
        return [TensorType(y, x.shape), *(TensorType(dtype, shape) for dtype in factors)]

    def index_rule(self, x: TensorType, smooth: TensorType | None, group_index: TensorType | None) -> IndexRule | None:
        if self.along is None or group_index is not None:
            return None
        spelt, scales = ("... h", "...") if self.along == -1 else ("... h n", "... n")
        outputs = {"y": spelt, "scale": scales, "offset": scales}
        return IndexRule(
            {"x": spelt, "smooth_scales": "1 h" if smooth and smooth.rank == 2 else "h"}, outputs, whole="h"
        )

    def decompose_symmetric(self, parts: Expansion, x: Value, smooth: Value | None, ends: Value | None) -> Any:
        if ends is not None or not x.type.shape[-1]:
            return None
        t = steps.apply(parts, "Mul", steps.cast(parts, x), smooth and steps.shaped(parts, smooth, -1))
        scale = steps.apply(parts, "RealDiv", parts.call("ReduceMax", parts.call("Abs", t), [-1]), PEAKS[self.dst_type])
        divisor = parts.call(
            "Unsqueeze", parts.call("SelectV2", parts.call("Equal", scale, 0.0), 1.0, scale), axes=[-1]
        )
        return [steps.quantised(parts, parts.call("RealDiv", t, divisor), DataType(self.dst_type)), scale]

    def smoothed(self, x: Array, smooth: Array | None, group_index: Array | None) -> Array:
        t = _ON.real(x)
        if smooth is None:
            return t
        if group_index is None:
            return np.asarray(t * _ON.real(smooth).reshape(-1, *(1,) * (self.along == -2)))
        rows = np.arange(np.prod(x.shape[:-1], dtype=int)).reshape(x.shape[:-1])
        return np.asarray(t * _ON.real(smooth)[np.searchsorted(group_index, rows, "right")])

    def lower_symmetric(self, onnx: Emitter, x: Operand, smooth: Operand | None, ends: Operand | None) -> list[Operand]:
        on = OnnxArithmetic(onnx, d.FLOAT)
        t = on.real(x)
        if smooth is not None and ends is not None:
            t = t * onnx.Gather(on.real(smooth), _groups_of_rows(onnx, x, onnx.cast(ends, d.INT64)))
        elif smooth is not None:
            t = t * onnx.Reshape(on.real(smooth), [-1])
        return lower_quantised_rows(onnx, t, self.results[0].dtype)


def _groups_of_rows(onnx: Emitter, x: Operand, ends: Operand) -> Operand:
    shape = onnx.Shape(x, end=-1)
    count = onnx.ReduceProd(shape, keepdims=0)
    onnx.require(onnx.Equal(onnx.Gather(ends, [-1]), count))
    onnx.require(onnx.LessOrEqual(onnx.Concat([0], onnx.Slice(ends, [0], [-1]), axis=0), ends))
    passed = onnx.LessOrEqual(ends, onnx.Unsqueeze(onnx.Range(0, count, 1), [-1]))
    return onnx.Reshape(onnx.ReduceSum(onnx.cast(passed, d.INT64), [-1], keepdims=0), shape, allowzero=1)


class DynamicQuant(_Dynamic):
    """t = x * smooth_scales; scale = max|t| / 127 over the last axis; y = round(t / scale), ties to even.

    In place of 127 stands 7 for int4, 448 for float8_e4m3fn and 57344 for float8_e5m2. `scale` has the shape of x
    without its last axis. `group_index` holds the cumulative row ends of groups, each of which uses its own row of a
    2-D `smooth_scales`. An all-zero row gives scale = 0, and y = 0 (a guess).
    """

    proto = Proto(_INPUTS, [Output("y", _TARGETS), Output("scale", {d.FLOAT})], [Attr("dst_type", d.Int, int(d.INT8))])

    def decompose(self, parts: Expansion, *operands: Any) -> Any:
        return self.decompose_symmetric(parts, *operands)

    def kernel(self, *operands: Any) -> tuple[Array, Array]:
        return quantised_rows(self.smoothed(*operands), self.results[0].dtype)

    def lower(self, onnx: Emitter, *operands: Any) -> list[Operand]:
        return self.lower_symmetric(onnx, *operands)


class DynamicQuantV2(_Dynamic):
    """scale = (max t - min t) / 255; offset = 127 - max t / scale; y = round(t / scale + offset), for int8.

    There t = x * smooth_scales, as in `DynamicQuant`, which `is_symmetrical` computes instead. The extremes are taken
    over the last axis (`quant_mode` "pertoken"), the one before ("perchannel") or all of x ("pertensor").
    """

    proto = Proto(
        _INPUTS,
        [Output("y", _TARGETS), Output("scale", {d.FLOAT}), Output("offset", {d.FLOAT})],
        [
            Attr("dst_type", d.Int, int(d.INT8)),
            Attr("is_symmetrical", d.Bool, False),
            Attr("quant_mode", d.String, "pertoken"),
            Attr("dst_type_max", d.Float, 0.0),
        ],
    )
    choices = {"quant_mode": tuple(_AXES)}

    @property
    def along(self) -> int | None:  # type: ignore[override]
        return _AXES[self.quant_mode]

    def unspecified(self, *operands: Any) -> Mapping[int, str]:
        return {2: "the offsets of a symmetrical quantisation"} if self.is_symmetrical else {}

    def decompose(self, parts: Expansion, *operands: Any) -> Any:
        made = self.decompose_symmetric(parts, *operands) if self.is_symmetrical and self.along == -1 else None
        return made and [*made, parts.call("ZerosLike", made[1])]

    def kernel(self, *operands: Any) -> list[Array]:
        t, dtype, shape = self.smoothed(*operands), self.results[0].dtype, self.results[1].shape
        if self.is_symmetrical:
            y, scale = quantised_rows(t, dtype, self.along)
            return [y, scale.reshape(shape), np.zeros(shape, np.float32)]
        high = t.max(self.along, initial=-np.inf, keepdims=True)
        scale = (high - t.min(self.along, initial=np.inf, keepdims=True)) / np.float32(_SPANS[dtype])
        offset = PEAKS[dtype] - high / scale
        return [_ON.quantised(t / scale + offset, dtype), scale.reshape(shape), offset.reshape(shape)]

    def lower(self, onnx: Emitter, *operands: Any) -> list[Operand]:
        if not self.is_symmetrical or self.along != -1:
            raise NoOnnxForm("only the symmetrical form for each token is written in ONNX")
        y, scale = self.lower_symmetric(onnx, *operands)
        return [y, scale, onnx.Expand(onnx.constant(0, d.FLOAT), onnx.Shape(scale))]

"""Quantise and dequantise each element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.dtypes import COMPUTABLE, FLOATING
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.arithmetic import (
    INT4,
    PACKED_NOTE,
    QUANTISED,
    WIDE_FLOATS,
    Formula,
    NumPyArithmetic,
    OnnxArithmetic,
    Tensor,
)
from ge_builder.ops.families.quant.checks import group_ends, output_dtype, unlisted_output
from ge_builder.ops.inference.rules import (
    axis_of,
    broadcasts_to,
    dtype_attr,
    require_float,
    require_integer,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand

_TARGETS = d.FLOAT8S | {d.INT8, INT4}
_HALF_OR_FLOAT = d.dtypes("FLOAT16 FLOAT")
_PEAKS = {d.INT8: 127, INT4: 7}
_MODES = {"round": "round", "floor": "floor", "ceil": "ceil", "ceiling": "ceil", "trunc": "trunc", "truncate": "trunc"}


class DynamicQuant(Op):
    """t = x * smooth_scales; scale = max|t| / 127 (7 for int4) over the last axis; y = round(t / scale), ties to even.

    `scale` has the shape of x without its last axis. `group_index` holds the cumulative row ends of groups, each of
    which uses its own row of a 2-D `smooth_scales`. As suggested for a CPU, an all-zero row gives y = 0 and scale = 0.
    """

    proto = Proto(
        [Input("x", d.HALVES), OptionalInput("smooth_scales", d.HALVES), OptionalInput("group_index", {d.INT32})],
        [Output("y", _TARGETS), Output("scale", {d.FLOAT})],
        [Attr("dst_type", d.Int, int(d.INT8))],
    )
    notes = ("An 8-bit floating-point `dst_type` is refused on the CPU: its scale is not documented.",)

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, _TARGETS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return DataType(self.dst_type), d.FLOAT

    def infer(self, x: TensorType, smooth: TensorType | None, group_index: TensorType | None) -> list[TensorType]:
        require_float("x", x)
        if not x.rank:
            raise ShapeError(f"x {x} must have an axis to quantise along")
        scale = TensorType(d.FLOAT, x.shape[:-1])
        if group_index is not None:
            if smooth is None:
                raise OperatorError("group_index selects rows of smooth_scales, so pass smooth_scales too")
            require_rank("group_index", group_index, 1)
            require_shape("smooth_scales", smooth, (*group_index.shape, x.shape[-1]), "a row for each group")
            group_ends("group_index", group_index, scale.size, counts=False, cover=True)
        elif smooth is not None:
            require_shape("smooth_scales", smooth, (*(1,) * (smooth.rank == 2), x.shape[-1]), "the last axis of x")
        return [TensorType(DataType(self.dst_type), x.shape), scale]

    def kernel(self, x: Array, smooth: Array | None, group_index: Array | None) -> tuple[Array, Array]:
        if self.dst_type not in _PEAKS:
            raise UnsupportedError("the scale of an 8-bit floating-point dst_type is not documented")
        on = NumPyArithmetic(d.FLOAT)
        t = on.real(x)
        if smooth is not None and group_index is not None:
            rows = np.arange(self.results[1].size).reshape(x.shape[:-1])
            t = t * on.real(smooth)[np.searchsorted(group_index, rows, "right")]
        elif smooth is not None:
            t = t * on.real(smooth).ravel()
        scale = np.abs(t).max(axis=-1, initial=0) / np.float32(_PEAKS[self.dst_type])
        return on.quantised(t / scale[..., None], self.results[0].dtype), scale

    def lower(self, onnx: Emitter, x: Operand, smooth: Operand | None, ends: Operand | None) -> tuple[Operand, Operand]:
        on = OnnxArithmetic(onnx, d.FLOAT)
        t = on.real(x)
        if smooth is not None and ends is not None:
            t = t * onnx.Gather(on.real(smooth), _groups_of_rows(onnx, x, onnx.cast(ends, d.INT64)))
        elif smooth is not None:
            t = t * onnx.Reshape(on.real(smooth), [-1])
        size = onnx.Abs(t)
        total = onnx.ReduceSum(size, [-1], keepdims=0)  # ReduceMax skips a NaN
        scale = onnx.Where(onnx.IsNaN(total), total, onnx.ReduceMax(size, [-1], keepdims=0)) / _PEAKS[self.dst_type]
        return on.quantised(t / on.column(scale), self.results[0].dtype), scale


def _groups_of_rows(onnx: Emitter, x: Operand, ends: Operand) -> Operand:
    shape = onnx.Shape(x, end=-1)
    count = onnx.ReduceProd(shape, keepdims=0)
    onnx.require(onnx.Equal(onnx.Gather(ends, [-1]), count))
    onnx.require(onnx.LessOrEqual(onnx.Concat([0], onnx.Slice(ends, [0], [-1]), axis=0), ends))
    passed = onnx.LessOrEqual(ends, onnx.Unsqueeze(onnx.Range(0, count, 1), [-1]))
    return onnx.Reshape(onnx.ReduceSum(onnx.cast(passed, d.INT64), [-1], keepdims=0), shape, allowzero=1)


class _Quant(Formula):
    spelling: ClassVar[Any]
    notes = (
        "The hybrid `round_mode`, and any mode but rounding for an 8-bit float, are not documented and are refused.",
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
        yield from unlisted_output(self, DataType(self.dst_type))
        if self.round_mode != self.spelling(self.round_mode):
            yield f"round_mode={self.round_mode!r} is spelt {self.spelling(self.round_mode)!r} in this operator"

    def typed(self, x: TensorType) -> TensorType:
        require_float("x", x)
        mode, dtype = _MODES.get(self.round_mode.lower()), DataType(self.dst_type)
        if dtype in COMPUTABLE and (mode is None or (dtype in FLOATING and mode != "round")):
            raise UnsupportedError(f"round_mode={self.round_mode!r} is not documented for {dtype.name}")
        return TensorType(dtype, x.shape)

    def scaled(self, on: Any, x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        t = on.real(x) * scale
        t = t * scale if self.sqrt_mode else t
        return on.quantised(t if offset is None else t + offset, self.results[0].dtype, _MODES[self.round_mode.lower()])


class AscendQuant(_Quant):
    """y = round(x * scale + offset), ties to even, clipped to the range of `dst_type`. Unlike ONNX, it multiplies.

    `sqrt_mode` applies the scale twice. `round_mode` is "Round", "Floor", "Ceil" or "Trunc". An 8-bit float is the
    nearest one, and NaN gives the integer 0; both are our choices.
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
        for name, factor in (("scale", scale), ("offset", offset)):
            if factor is not None and not broadcasts_to(self._aligned(factor.shape, x.rank), x.shape):
                raise ShapeError(
                    f"{name} {factor} must hold one number, or one for each along axis {self.axis} of x {x}"
                )
        return self.typed(x)

    def _aligned(self, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
        if len(shape) != 1:
            return shape
        if not rank:
            return () if shape[0] in (1, -1) else shape
        return (*shape, *(1,) * (rank - 1 - axis_of(self.axis, rank)))

    def compute(self, on: Any, x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        def aligned(factor: Tensor) -> Tensor:
            real = on.real(factor)
            return on.reshape(real, self._aligned(factor.shape, len(x.shape))) if len(factor.shape) == 1 else real

        return self.scaled(on, x, aligned(scale), None if offset is None else aligned(offset))


class _Dequant(Formula):
    def check_attrs(self) -> None:
        output_dtype("dtype", self.dtype, WIDE_FLOATS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [dtype_attr("dtype", self.dtype)]

    def limits(self, *operands: Any) -> Iterator[str]:
        return unlisted_output(self, DataType(self.dtype))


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

    def compute(self, on: Any, x: Tensor) -> Tensor:
        y = (on.real(x) + self.offset) * self.scale
        return y * self.scale if self.sqrt_mode else y


class AscendDequant(_Dequant):
    """y = x * deq_scale, as `dtype`, then ReLU if `relu_flag`. `sqrt_mode` applies the scale twice.

    We take `deq_scale` to broadcast against x as in NumPy, so a vector goes along the last axis.
    """

    proto = Proto(
        [Input("x", {d.INT32}), Input("deq_scale", {d.FLOAT16, d.UINT64})],
        [Output("y", _HALF_OR_FLOAT)],
        [Attr("sqrt_mode", d.Bool, False), Attr("relu_flag", d.Bool, False), Attr("dtype", d.Int, 0)],
    )
    notes = (PACKED_NOTE,)

    def infer(self, x: TensorType, deq_scale: TensorType) -> TensorType:
        require_integer("x", x)
        # A packed scale is laid out for the boards, so its shape says nothing here.
        if deq_scale.dtype in FLOATING and deq_scale.size != 1 and not broadcasts_to(deq_scale.shape, x.shape or (1,)):
            raise ShapeError(f"deq_scale {deq_scale} must broadcast to x {x}")
        return TensorType(DataType(self.dtype), x.shape)

    def compute(self, on: Any, x: Tensor, deq_scale: Tensor) -> Tensor:
        scale = on.scale(deq_scale)
        if len(deq_scale.shape) > len(x.shape):
            scale = on.reshape(scale, ())
        y = on.real(x) * scale
        y = y * scale if self.sqrt_mode else y
        return on.relu(y) if self.relu_flag else y

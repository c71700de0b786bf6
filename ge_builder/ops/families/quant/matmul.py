"""Matrix products of quantised operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL, from_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.arithmetic import (
    INT4,
    PACKED_NOTE,
    WIDE_FLOATS,
    Formula,
    Tensor,
    dequantised,
    require_factor,
)
from ge_builder.ops.families.quant.checks import (
    matrix_shape,
    output_dtype,
    require_inner,
    require_one_or,
    unlisted_output,
)
from ge_builder.ops.inference.rules import broadcast_shapes, broadcasts_to, require_float, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_FACTORS = d.FLOAT8S | d.dtypes("INT8 INT4 FLOAT4_E2M1")
_BLOCK_SCALE = DataType.DT_FLOAT8_E8M0
_SCALED_INT32 = "whether an int32 result is scaled is unconfirmed"


class QuantBatchMatmulV3(Formula):
    """y = (x1 @ x2 + bias) * scale * pertoken_scale + offset, as `dtype`; a floating-point bias is added last instead.

    Batch axes broadcast. `scale` and `offset` hold one number or one per column, `pertoken_scale` one per row.
    Integer products are exact. An int8 result is rounded, ties to even, and clipped.
    """

    proto = Proto(
        [
            Input("x1", _FACTORS),
            Input("x2", _FACTORS),
            Input("scale", d.dtypes("UINT64 FLOAT INT64 BF16 FLOAT8_E8M0")),
            OptionalInput("offset", {d.FLOAT}),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("pertoken_scale", {d.FLOAT, _BLOCK_SCALE}),
        ],
        [Output("y", d.FLOATS | {d.INT8, d.INT32})],
        [
            Attr("dtype", d.Int),
            Attr("transpose_x1", d.Bool, False),
            Attr("transpose_x2", d.Bool, False),
            Attr("group_size", d.Int, 0),
        ],
    )
    moves = ("x1", "x2")
    refuses = {"group_size": "how it packs the sizes of quantisation blocks is not documented"}
    notes = (PACKED_NOTE, f"An int32 `dtype` runs only as x1 @ x2 + bias, with scales of 1: {_SCALED_INT32}.")

    def check_attrs(self) -> None:
        output_dtype("dtype", self.dtype, WIDE_FLOATS | {d.INT8, d.INT32})

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [DataType(self.dtype)]

    def limits(self, *operands: Any) -> Iterator[str]:
        return unlisted_output(self, DataType(self.dtype))

    def infer(
        self,
        x1: TensorType,
        x2: TensorType,
        scale: TensorType,
        offset: TensorType | None,
        bias: TensorType | None,
        pertoken_scale: TensorType | None,
    ) -> TensorType:
        require_factor("x1", x1)
        require_factor("x2", x2)
        a, b = matrix_shape("x1", x1, self.transpose_x1), matrix_shape("x2", x2, self.transpose_x2)
        require_inner(f"x1 {x1}", f"x2 {x2}", a[-1], b[-2])
        batch = broadcast_shapes(a[:-2], b[:-2])
        if batch is None:
            raise ShapeError(f"the batch axes of x1 {x1} and x2 {x2} don't broadcast together")
        y = TensorType(DataType(self.dtype), (*batch, a[-2], b[-1]))
        if not self.group_size and scale.dtype is not _BLOCK_SCALE:
            require_one_or("scale", scale, b[-1], "columns")
            require_one_or("offset", offset, b[-1], "columns")
            require_one_or("pertoken_scale", pertoken_scale, a[-2], "rows")
        if bias is not None and not broadcasts_to(bias.shape, y.shape):
            raise ShapeError(f"bias {bias} must broadcast to the result {y}")
        return y

    def kernel(self, *operands: Any) -> Any:
        if self.dtype == d.INT32 and not _is_unscaled(*operands):
            raise UnsupportedError(f"{_SCALED_INT32}; use integer operands and bias, scales of 1 and no offset")
        return super().kernel(*operands)

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        if self.dtype == d.INT32 and not _is_unscaled(*operands):
            raise NoOnnxForm(f"{_SCALED_INT32}, and its scales are not constants of 1")
        return super().lower(onnx, *operands)

    def compute(
        self, on: Any, x1: Tensor, x2: Tensor, scale: Tensor, offset: Tensor, bias: Tensor, pertoken_scale: Tensor
    ) -> Tensor:
        y = on.product(on.transposed(x1, self.transpose_x1), on.transposed(x2, self.transpose_x2))
        if bias is not None and _is_integer(bias):
            y, bias = on.biased(y, bias), None
        factor = on.reshape(on.scale(scale), [-1])
        if self.dtype == d.INT32:
            return y
        y = on.real(y) * factor
        if pertoken_scale is not None:
            y = y * on.reshape(on.real(pertoken_scale), [-1, 1])
        if offset is not None:
            y = y + on.reshape(on.real(offset), [-1])
        return on.quantised(y if bias is None else y + on.real(bias), self.results[0].dtype)


def _is_integer(x: Tensor) -> bool:
    return (x.ge_dtype if isinstance(x, Operand) else from_numpy(x.dtype)) in INTEGRAL


def _is_unscaled(x1: Tensor, x2: Tensor, scale: Tensor, offset: Tensor, bias: Tensor, pertoken_scale: Tensor) -> bool:
    scales = [x.value if isinstance(x, Operand) else x for x in (scale, pertoken_scale) if x is not None]
    integers = all(_is_integer(x) for x in (x1, x2, bias) if x is not None)
    return integers and offset is None and all(x is not None and (x == 1).all() for x in scales)


class WeightQuantBatchMatmulV2(Formula):
    """y = x @ ((weight + antiquant_offset) * antiquant_scale) + bias, in the dtype of x unless `dtype` names another.

    `antiquant_scale` and `antiquant_offset` hold one number or one per column. The rest is our reading: with
    `antiquant_group_size` g they are [ceil(k / g), n], transposed along with the weight, with a row for each g rows of
    it; with `quant_scale` the result is the int8 round(y * quant_scale + quant_offset). `inner_precise` is ignored.
    """

    proto = Proto(
        [
            Input("x", d.HALVES),
            Input("weight", d.dtypes("INT8 INT4 INT32 FLOAT8_E4M3FN HIFLOAT8 FLOAT4_E2M1")),
            Input("antiquant_scale", d.HALVES | {d.UINT64, d.INT64, _BLOCK_SCALE}),
            OptionalInput("antiquant_offset", d.HALVES | {d.INT32}),
            OptionalInput("quant_scale", {d.FLOAT, d.UINT64}),
            OptionalInput("quant_offset", {d.FLOAT}),
            OptionalInput("bias", d.FLOATS),
        ],
        [Output("y", d.HALVES | {d.INT8})],
        [
            Attr("transpose_x", d.Bool, False),
            Attr("transpose_weight", d.Bool, False),
            Attr("antiquant_group_size", d.Int, 0),
            Attr("dtype", d.Int, -1),
            Attr("inner_precise", d.Int, 0),
        ],
    )
    moves = ("weight",)
    notes = (PACKED_NOTE, "An int32 `weight` packs 4-bit numbers in an undocumented order, and is refused on the CPU.")

    def check_attrs(self) -> None:
        if self.dtype != -1:
            output_dtype("dtype", self.dtype, WIDE_FLOATS | {d.INT8})
        if self.antiquant_group_size < 0:
            raise OperatorError(f"antiquant_group_size={self.antiquant_group_size} must not be negative")

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        x, quant_scale = operands[0], operands[4]
        return [DataType(self.dtype) if self.dtype != -1 else x.dtype if quant_scale is None else d.INT8]

    def infer(self, *operands: Any) -> TensorType:
        x, weight, antiquant_scale, antiquant_offset, quant_scale, quant_offset, bias = operands
        require_float("x", x)
        require_rank("weight", weight, 2)
        if weight.dtype is d.INT32:
            raise UnsupportedError(f"an int32 weight packs 4-bit numbers in an undocumented order; pass {INT4.name}")
        a, (k, n) = matrix_shape("x", x, self.transpose_x), matrix_shape("weight", weight, self.transpose_weight)
        require_inner(f"x {x}", f"weight {weight}", a[-1], k)
        for name, factor in (("antiquant_scale", antiquant_scale), ("antiquant_offset", antiquant_offset)):
            if factor is not None and (size := self.antiquant_group_size):
                shape = (-1 if k < 0 else -(-k // size), n)
                require_shape(name, factor, shape[::-1] if self.transpose_weight else shape, f"groups of {size}")
            else:
                require_one_or(name, factor, n, "columns")
        for name, factor in (("quant_scale", quant_scale), ("quant_offset", quant_offset), ("bias", bias)):
            require_one_or(name, factor, n, "columns")
        (dtype,) = self.result_dtypes(*operands)
        if (dtype is d.INT8) != (quant_scale is not None) or (quant_offset is not None and quant_scale is None):
            raise OperatorError("quant_scale, any quant_offset and an int8 result go together; give all or none")
        return TensorType(dtype, (*a[:-1], n))

    def compute(self, on: Any, *operands: Tensor) -> Tensor:
        x, weight, antiquant_scale, antiquant_offset, quant_scale, quant_offset, bias = operands
        weight = on.transposed(weight, self.transpose_weight)

        def spread(factor: Tensor) -> Tensor:
            if not self.antiquant_group_size:
                return on.reshape(factor, [-1])
            return on.repeat(on.transposed(factor, self.transpose_weight), self.antiquant_group_size, weight)

        weight = dequantised(on, weight, antiquant_scale, antiquant_offset, spread)
        y = on.product(on.transposed(x, self.transpose_x), weight)
        if bias is not None:
            y = y + on.reshape(on.real(bias), [-1])
        if quant_scale is not None:
            y = y * on.reshape(on.scale(quant_scale), [-1])
        if quant_offset is not None:
            y = y + on.reshape(on.real(quant_offset), [-1])
        return on.quantised(y, self.results[0].dtype)

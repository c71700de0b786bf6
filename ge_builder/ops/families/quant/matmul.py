"""The matrix product of two quantised operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, Shape, TensorType, Value
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant import packing, steps
from ge_builder.ops.families.quant.arithmetic import (
    BLOCK_SCALE,
    INT4,
    WIDE_FLOATS,
    Formula,
    Tensor,
    dtype_of,
    flat,
    requantised,
    require_factor,
    vector_axes,
)
from ge_builder.ops.families.quant.checks import (
    matrix_shape,
    output_dtype,
    require_inner,
    require_one_or,
)
from ge_builder.ops.families.quant.limits import above, long_rows, unlisted_dtypes
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work
from ge_builder.ops.inference.rules import (
    broadcast_shapes,
    broadcasts_to,
    differ,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm

_FACTORS = d.FLOAT8S | d.dtypes("INT8 INT4 FLOAT4_E2M1")
_QUANT_FORMS = (
    # x1, x2, scale, offset, bias, pertoken_scale, y
    "int8 int8 uint64|int64 - -|int32 - float16",
    "int8 int8 uint64|int64 -|float32 -|int32 - int8",
    "int8 int8 float32|bfloat16 - -|int32|bfloat16|float32 -|float32 bfloat16",
    "int8 int8 float32 - -|int32|float16|float32 float32 float16",
    "int8 int8 float32|bfloat16 - -|int32 - int32",
    "int4 int4 uint64|int64 - -|int32 - float16",
    "int4 int4 float32|bfloat16 - -|int32|bfloat16|float32 float32 bfloat16",
    "int4 int4 float32 - -|int32|float16|float32 float32 float16",
)


class QuantBatchMatmulV3(Formula):
    """y = (x1 @ x2 + bias) * scale * pertoken_scale, as `dtype`; a floating-point bias is added last instead.

    Batch axes broadcast. `scale` and `offset` hold one number or one per column, `pertoken_scale` one per row.
    Integer products are exact. An int32 result ignores the scales. An int8 result is round(y) + round(offset),
    clipped. A 64-bit `scale` is packed as by `TransQuantParamV2`, and the offset in it stands in place of `offset`.

    8-bit floats may have scales for blocks, in the rank and layout of x1 and x2. `group_size` packs the blocks' sizes
    along k, n and m in 16 bits each, from the lowest; 0 divides the axis evenly. Without `pertoken_scale`, their bias
    is added before the scale.
    """

    proto = Proto(
        [
            Input("x1", _FACTORS),
            Input("x2", _FACTORS),
            Input("scale", d.dtypes("UINT64 FLOAT INT64 BF16 FLOAT8_E8M0")),
            OptionalInput("offset", {d.FLOAT}),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("pertoken_scale", {d.FLOAT, BLOCK_SCALE}),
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
    notes = (
        "An A2 takes only the dtypes of its table: a float16 or int8 result needs a packed scale, unless there is a "
        "`pertoken_scale`. It takes no empty matrix, and no last axis above 65535.",
        "A `group_size` without scales for blocks is refused on the CPU.",
    )

    def check_attrs(self) -> None:
        output_dtype("dtype", self.dtype, WIDE_FLOATS | {d.INT8, d.INT32})

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [DataType(self.dtype)]

    def limits(self, x1: TensorType, x2: TensorType, *factors: Any) -> Iterator[str]:
        scale, offset, bias, _ = factors
        named = dict(zip(("scale", "offset", "bias", "pertoken_scale"), factors, strict=True))
        yield from unlisted_dtypes(_QUANT_FORMS, x1=x1, x2=x2, **named, y=DataType(self.dtype))
        yield from long_rows(x1=x1, x2=x2)
        yield from above("the number of axes", max(x1.rank, x2.rank), 2 if x1.dtype is INT4 else 6)
        if 0 in x1.shape + x2.shape:
            yield "an A2 takes no empty matrix"
        if x1.dtype is INT4 and self.transpose_x1:
            yield "an int4 x1 can't be transposed"
        if bias is not None and bias.rank not in (1, 3 if max(x1.rank, x2.rank) == 3 else 1):
            yield f"bias {bias} must be a vector, or [batch, 1, n] for a result of 3 axes"
        if offset is not None and scale.dtype in packing.PACKED and _offsets_differ(scale, offset):
            yield "offset is not read beside a packed scale; pack it too, with TransQuantParamV2"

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
        if pertoken_scale is not None and self._has_blocks(x1, x2, scale, pertoken_scale):
            rows, columns, inner = self._block
            _require_blocks("pertoken_scale", pertoken_scale, a, self.transpose_x1, rows, inner)
            _require_blocks("scale", scale, b, self.transpose_x2, inner, columns)
        elif not self.group_size and scale.dtype is not BLOCK_SCALE:
            require_one_or("scale", scale, b[-1], "columns")
            require_one_or("offset", offset, b[-1], "columns")
            require_one_or("pertoken_scale", pertoken_scale, a[-2], "rows")
        if bias is not None and not broadcasts_to(bias.shape, y.shape):
            raise ShapeError(f"bias {bias} must broadcast to the result {y}")
        return y

    @property
    def _block(self) -> tuple[int, ...]:
        """A block's sizes along m, n and k."""
        return tuple(self.group_size >> shift & 0xFFFF for shift in (32, 16, 0))

    def _has_blocks(self, x1: Tensor, x2: Tensor, scale: Tensor, pertoken_scale: Tensor | None) -> bool:
        if pertoken_scale is None or dtype_of(x1) in INTEGRAL or dtype_of(scale) is BLOCK_SCALE:
            return False
        return (len(pertoken_scale.shape), len(scale.shape)) == (len(x1.shape), len(x2.shape))

    def work(self, load: Load, x1: TensorType, *_: object) -> Work:
        is_packed = x1.dtype is d.INT32
        inner = x1.shape[-2 if self.transpose_x1 else -1] * (packing.NIBBLES if is_packed else 1)
        return Work(self.results[0].size * inner, DataType.DT_INT4 if is_packed else x1.dtype)

    def index_rule(self, x1: TensorType, x2: TensorType, *factors: Any) -> IndexRule | None:
        scale, offset, bias, pertoken_scale = factors
        if self.group_size or scale.dtype is BLOCK_SCALE or self._has_blocks(x1, x2, scale, pertoken_scale):
            return None
        inputs = {
            "x1": "... k m" if self.transpose_x1 else "... m k",
            "x2": "... n k" if self.transpose_x2 else "... k n",
        }
        inputs |= vector_axes("n", scale=scale, offset=offset) | vector_axes("m", pertoken_scale=pertoken_scale)
        if bias is not None:
            inputs["bias"] = ("", "n", "... m n")[min(bias.rank, 2)]
        if self.dtype == d.INT8:
            return IndexRule(inputs, {"y": "... m n"})
        return IndexRule(inputs, {"y": "... m n"}, reduced={"k": "sum"}, added=["bias", "offset"])

    def decompose(self, parts: Expansion, x1: Value, x2: Value, *factors: Any) -> Value | None:
        scale, offset, bias, pertoken_scale = factors
        is_plain = x1.type.dtype in INTEGRAL and scale.type.dtype in WIDE_FLOATS and not self.group_size
        transposes = {"adj_x1": self.transpose_x1, "adj_x2": self.transpose_x2}
        is_exact = x1.type.dtype is x2.type.dtype is d.INT8 and (bias is None or bias.type.dtype is d.INT32)
        if self.dtype == d.INT32 and is_exact and not self.group_size:
            exact: Value = parts.call("BatchMatMulV2", x1, x2, **transposes)
            return exact if bias is None else parts.call("Add", exact, bias)
        if not is_plain or self.dtype not in WIDE_FLOATS:
            return None
        early, late = (bias, None) if bias and bias.type.dtype in INTEGRAL else (None, bias)
        y = parts.call("BatchMatMulV2", steps.cast(parts, x1), steps.cast(parts, x2), **transposes)
        y = steps.apply(parts, "Mul", steps.apply(parts, "Add", y, early), steps.shaped(parts, scale, -1))
        y = steps.apply(parts, "Mul", y, pertoken_scale and steps.shaped(parts, pertoken_scale, -1, 1))
        y = steps.apply(parts, "Add", steps.apply(parts, "Add", y, late), offset and steps.shaped(parts, offset, -1))
        return steps.cast(parts, y, DataType(self.dtype))

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        if self.group_size:
            raise NoOnnxForm("scales for blocks are not written in ONNX")
        return super().lower(onnx, *operands)

    def compute(
        self, on: Any, x1: Tensor, x2: Tensor, scale: Tensor, offset: Tensor, bias: Tensor, pertoken_scale: Tensor
    ) -> Tensor:
        a, b = on.transposed(x1, self.transpose_x1), on.transposed(x2, self.transpose_x2)
        if self._has_blocks(x1, x2, scale, pertoken_scale):
            rows, columns, inner = self._block
            a = on.real(a) * _spread(on, on.transposed(pertoken_scale, self.transpose_x1), a, rows, inner)
            y = on.product(a, on.real(b) * _spread(on, on.transposed(scale, self.transpose_x2), b, inner, columns))
            return on.quantised(y if bias is None else y + on.real(bias), self.results[0].dtype)
        if self.group_size:
            raise UnsupportedError("group_size needs 8-bit floats, and both scales in the ranks of x1 and x2")
        y = on.product(a, b)
        is_early = self.dtype == d.INT32 or (dtype_of(x1) in d.FLOAT8S and pertoken_scale is None)
        if bias is not None and (is_early or dtype_of(bias) in INTEGRAL):
            y, bias = on.biased(y, bias), None
        if self.dtype == d.INT32:
            return y
        y = on.real(y) * on.reshape(on.scale(scale), [-1])
        if pertoken_scale is not None:
            y = y * on.reshape(on.real(pertoken_scale), [-1, 1])
        if bias is not None:
            y = y + on.real(bias)
        if self.dtype == d.INT8:
            return requantised(on, y, flat(on, on.offset(scale, offset)))
        return y if offset is None else y + on.reshape(on.real(offset), [-1])


def _offsets_differ(scale: TensorType, offset: TensorType) -> bool:
    if scale.value is None or offset.value is None:
        return False
    return bool((packing.offsets_in(scale.value).ravel() != packing.nine_bits(offset.value).ravel()).any())


def _require_blocks(name: str, scale: TensorType, matrix: Shape, transposed: bool, *block: int) -> None:
    counts = matrix_shape(name, scale, transposed)
    for size, count, length in zip(matrix[-2:], counts[-2:], block, strict=True):
        if min(size, count) > 0 and (differ(-(-size // length), count) if length else size % count):
            raise ShapeError(f"{name} {scale} must hold a number for each block of {list(block)} in {list(matrix)}")
    if not broadcasts_to(counts[:-2], matrix[:-2]):
        raise ShapeError(f"the batch axes of {name} {scale} must broadcast to {list(matrix[:-2])}")


def _spread(on: Any, scale: Tensor, matrix: Tensor, rows: int, columns: int) -> Tensor:
    return on.repeat(on.repeat(on.real(scale), rows, matrix), columns, matrix, -1)

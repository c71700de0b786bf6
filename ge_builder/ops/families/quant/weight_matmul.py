"""The matrix product of floats and a quantised weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError
from ge_builder.ir import Attr, DataType, Proto, Shape, TensorType, Value, sizes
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
    dequantised,
    dtype_of,
    flat,
    given,
    requantised,
    vector_axes,
)
from ge_builder.ops.families.quant.checks import (
    matrix_shape,
    output_dtype,
    require_inner,
    require_one_or,
)
from ge_builder.ops.families.quant.limits import LONGEST_AXIS, above, long_rows, unlisted_dtypes
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, matrix_product
from ge_builder.ops.inference.rules import (
    require_float,
    require_rank,
    require_shape,
)

_WEIGHT_FORMS = (
    # x, weight, antiquant_scale, antiquant_offset, quant_scale, bias, y
    "float16 int8|int4|int32 float16 -|float16 - -|float16 float16",
    "bfloat16 int8|int4|int32 bfloat16 -|bfloat16 - -|float32 bfloat16",
    "float16 int8|int4|int32 float16 -|float16 uint64|float32 -|float16 int8",
    "bfloat16 int8|int4|int32 bfloat16 -|bfloat16 uint64|float32 -|float32 int8",
    "float16 int8 uint64|int64 -|int32 - -|float16 float16",
)


class WeightQuantBatchMatmulV2(Formula):
    """y = x @ ((weight + antiquant_offset) * antiquant_scale) + bias, in the dtype of x unless `dtype` names another.

    `antiquant_scale` and `antiquant_offset` hold one number or one per column. With `antiquant_group_size` g they are
    [ceil(k / g), n], transposed along with the weight, with a row for each g rows of it. An int32 weight holds eight
    4-bit numbers in each element of its last axis, lowest bits first. With `quant_scale` the result is the int8
    round(y * quant_scale) + round(quant_offset). A 64-bit scale is packed as by `TransQuantParamV2`. An empty vector
    stands for an absent input. `inner_precise` only trades a board's precision for speed.
    """

    proto = Proto(
        [
            Input("x", d.HALVES),
            Input("weight", d.dtypes("INT8 INT4 INT32 FLOAT8_E4M3FN HIFLOAT8 FLOAT4_E2M1")),
            Input("antiquant_scale", d.HALVES | {d.UINT64, d.INT64, BLOCK_SCALE}),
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
    notes = ("An A2 takes 2 axes, scales in the dtype of x, and groups of a multiple of 32 rows, fewer than k.",)

    def check_attrs(self) -> None:
        if self.dtype != -1:
            output_dtype("dtype", self.dtype, WIDE_FLOATS | {d.INT8})
        if self.antiquant_group_size < 0:
            raise OperatorError(f"antiquant_group_size={self.antiquant_group_size} must not be negative")

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        x, quant_scale = operands[0], given(operands[4])
        return [DataType(self.dtype) if self.dtype != -1 else x.dtype if quant_scale is None else d.INT8]

    def limits(self, x: TensorType, weight: TensorType, scale: TensorType, *optional: Any) -> Iterator[str]:
        offset, quant_scale, _, bias = map(given, optional)
        (y,) = self.result_dtypes(x, weight, scale, *optional)
        factors = {"antiquant_scale": scale, "antiquant_offset": offset, "quant_scale": quant_scale, "bias": bias}
        yield from unlisted_dtypes(_WEIGHT_FORMS, x=x, weight=weight, **factors, y=y)
        yield from long_rows(x=x, weight=weight)
        yield from above("the number of axes of x", x.rank, 2)
        m, k = matrix_shape("x", x, self.transpose_x)[-2:]
        yield from above("the inner axis", k, LONGEST_AXIS)
        if (size := self.antiquant_group_size) and (size % 32 or 0 <= k <= size):
            yield f"antiquant_group_size={size} must be a multiple of 32, and below the inner axis"
        if scale.dtype in packing.PACKED:
            aligned = all(length < 0 or length % 64 == 0 for length in weight.shape)
            if self.transpose_x or not self.transpose_weight or size or m > 96 or not aligned:
                yield "a packed antiquant_scale needs a transposed weight in multiples of 64, no groups and m <= 96"

    def infer(self, *operands: Any) -> TensorType:
        x, weight, antiquant_scale = operands[:3]
        antiquant_offset, quant_scale, quant_offset, bias = map(given, operands[3:])
        require_float("x", x)
        require_rank("weight", weight, 2)
        if weight.dtype is d.INT32:
            weight = TensorType(INT4, (weight.shape[0], sizes.times(weight.shape[1], packing.NIBBLES)))
        a, (k, n) = matrix_shape("x", x, self.transpose_x), matrix_shape("weight", weight, self.transpose_weight)
        require_inner(f"x {x}", f"weight {weight}", a[-1], k)
        for name, factor in (("antiquant_scale", antiquant_scale), ("antiquant_offset", antiquant_offset)):
            if factor is not None and (size := self.antiquant_group_size) and factor.shape != (-1,):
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

    def work(self, load: Load, x: TensorType, *_: object) -> Work:
        return matrix_product(x, self.results[0].shape[-1])

    def index_rule(self, x: TensorType, weight: TensorType, *factors: Any) -> IndexRule | None:
        scale, offset, quant_scale, quant_offset, bias = map(given, factors)
        size, k, flipped = self.antiquant_group_size, x.shape[-2 if self.transpose_x else -1], self.transpose_weight
        if size and any(factor is not None and factor.rank != 2 for factor in (scale, offset)):
            return None
        has_blocks = size > 0 and k > 0 and k % size == 0
        inner, columns, known = "(b k)" if has_blocks else "k", "n", {"k": size} if has_blocks else {}
        stored = [columns, inner] if flipped else [inner, columns]
        if weight.dtype is d.INT32:
            if flipped and size and (not has_blocks or size % packing.NIBBLES):
                return None
            if flipped:
                inner, known = f"({inner.strip('()')} p)", {"k": size // packing.NIBBLES} if has_blocks else {}
            else:
                columns = "(n p)"
            known["p"] = packing.NIBBLES
        inputs = {"x": f"... {inner} m" if self.transpose_x else f"... m {inner}", "weight": " ".join(stored)}
        inputs |= vector_axes(columns, quant_scale=quant_scale, quant_offset=quant_offset, bias=bias)
        if size:
            blocks = "b" if has_blocks else "_"
            spelt = f"{columns} {blocks}" if flipped else f"{blocks} {columns}"
            inputs |= {"antiquant_scale": spelt} | ({"antiquant_offset": spelt} if offset else {})
        else:
            inputs |= vector_axes(columns, antiquant_scale=scale, antiquant_offset=offset)
        outputs = {"y": f"... m {columns}"}
        if quant_scale is not None:
            return IndexRule(inputs, outputs, known, whole="p")
        summed = {"b": "sum"} if size else {"k": "sum"}
        return IndexRule(inputs, outputs, known, whole="p", reduced=summed, linear=["x"], added=["bias"])

    def decompose(self, parts: Expansion, x: Value, weight: Value, *factors: Any) -> Value | None:
        scale, offset, quant_scale, _, bias = (factor if factor and given(factor.type) else None for factor in factors)
        size, shape, flipped = self.antiquant_group_size, weight.type.shape, self.transpose_weight
        if quant_scale or not scale or scale.type.dtype not in WIDE_FLOATS:
            return None
        if weight.type.dtype is d.INT32:
            if min(shape) < 1:
                return None
            shape = (shape[0], shape[1] * packing.NIBBLES)
            weight = parts.call("Reshape", parts.call("Bitcast", weight, type=INT4), list(shape))
        if size and (min(shape) < 1 or shape[flipped] % size):
            return None
        laid: Shape
        if not size:
            w, laid = steps.cast(parts, weight), (-1, 1) if flipped else (-1,)
        elif flipped:
            w, laid = steps.shaped(parts, weight, shape[0], -1, size), (shape[0], -1, 1)
        else:
            w, laid = steps.shaped(parts, weight, -1, size, shape[1]), (-1, 1, shape[1])
        w = steps.apply(parts, "Add", w, offset and steps.shaped(parts, offset, *laid))
        w = steps.apply(parts, "Mul", w, steps.shaped(parts, scale, *laid))
        operands = steps.cast(parts, x), steps.shaped(parts, w, *shape) if size else w
        y = parts.call("BatchMatMulV2", *operands, adj_x1=self.transpose_x, adj_x2=flipped)
        y = steps.apply(parts, "Add", y, bias and steps.shaped(parts, bias, -1))
        return steps.cast(parts, y, x.type.dtype if self.dtype == -1 else DataType(self.dtype))

    def compute(self, on: Any, *operands: Tensor) -> Tensor:
        x, weight, antiquant_scale = operands[:3]
        antiquant_offset, quant_scale, quant_offset, bias = map(given, operands[3:])
        weight = on.transposed(on.nibbles(weight) if dtype_of(weight) is d.INT32 else weight, self.transpose_weight)

        def spread(factor: Tensor) -> Tensor:
            if not self.antiquant_group_size:
                return on.reshape(factor, [-1])
            return on.repeat(on.transposed(factor, self.transpose_weight), self.antiquant_group_size, weight)

        weight = dequantised(on, weight, antiquant_scale, antiquant_offset, spread)
        y = on.product(on.transposed(x, self.transpose_x), weight)
        if bias is not None:
            y = y + on.reshape(on.real(bias), [-1])
        if quant_scale is None:
            return y
        y = y * on.reshape(on.scale(quant_scale), [-1])
        return requantised(on, y, flat(on, on.offset(quant_scale, quant_offset)))

"""Matrix products of quantised operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, Shape, TensorType, Value, sizes
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant import packing, steps
from ge_builder.ops.families.quant.arithmetic import (
    INT4,
    WIDE_FLOATS,
    Formula,
    Tensor,
    dequantised,
    dtype_of,
    given,
    requantised,
    require_factor,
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
    broadcast_shapes,
    broadcasts_to,
    differ,
    require_float,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm

_FACTORS = d.FLOAT8S | d.dtypes("INT8 INT4 FLOAT4_E2M1")
_BLOCK_SCALE = DataType.DT_FLOAT8_E8M0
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
_WEIGHT_FORMS = (
    # x, weight, antiquant_scale, antiquant_offset, quant_scale, bias, y
    "float16 int8|int4|int32 float16 -|float16 - -|float16 float16",
    "bfloat16 int8|int4|int32 bfloat16 -|bfloat16 - -|float32 bfloat16",
    "float16 int8|int4|int32 float16 -|float16 uint64|float32 -|float16 int8",
    "bfloat16 int8|int4|int32 bfloat16 -|bfloat16 uint64|float32 -|float32 int8",
    "float16 int8 uint64|int64 -|int32 - -|float16 float16",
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
        elif not self.group_size and scale.dtype is not _BLOCK_SCALE:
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
        if pertoken_scale is None or dtype_of(x1) in INTEGRAL or dtype_of(scale) is _BLOCK_SCALE:
            return False
        return (len(pertoken_scale.shape), len(scale.shape)) == (len(x1.shape), len(x2.shape))

    def work(self, load: Load, x1: TensorType, *_: object) -> Work:
        is_packed = x1.dtype is d.INT32
        inner = x1.shape[-2 if self.transpose_x1 else -1] * (packing.NIBBLES if is_packed else 1)
        return Work(self.results[0].size * inner, DataType.DT_INT4 if is_packed else x1.dtype)

    def index_rule(self, x1: TensorType, x2: TensorType, *factors: Any) -> IndexRule | None:
        scale, offset, bias, pertoken_scale = factors
        if self.group_size or scale.dtype is _BLOCK_SCALE or self._has_blocks(x1, x2, scale, pertoken_scale):
            return None
        inputs = {
            "x1": "... k m" if self.transpose_x1 else "... m k",
            "x2": "... n k" if self.transpose_x2 else "... k n",
        }
        inputs |= _vectors("n", scale=scale, offset=offset) | _vectors("m", pertoken_scale=pertoken_scale)
        if bias is not None:
            inputs["bias"] = ("", "n", "... m n")[min(bias.rank, 2)]
        if self.dtype == d.INT8:
            return IndexRule(inputs, {"y": "... m n"})
        return IndexRule(inputs, {"y": "... m n"}, reduced={"k": "sum"}, added=["bias", "offset"])

    def decompose(self, parts: Expansion, x1: Value, x2: Value, *factors: Any) -> Value | None:
        scale, offset, bias, pertoken_scale = factors
        is_plain = x1.type.dtype in INTEGRAL and scale.type.dtype in WIDE_FLOATS and not self.group_size
        if not is_plain or self.dtype not in WIDE_FLOATS:
            return None
        transposes = {"adj_x1": self.transpose_x1, "adj_x2": self.transpose_x2}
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
            return requantised(on, y, _flat(on, on.offset(scale, offset)))
        return y if offset is None else y + on.reshape(on.real(offset), [-1])


def _vectors(factor: str, **tensors: TensorType | None) -> dict[str, str]:
    """The axes of tensors that hold one number, or a vector along `factor` between any axes of size 1."""
    return {
        name: " ".join("1" if size == 1 else factor for size in x.shape)
        for name, x in tensors.items()
        if x is not None and x.shape != (0,)
    }


def _flat(on: Any, x: Tensor | None) -> Tensor | None:
    return None if x is None else on.reshape(x, [-1])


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
        inputs |= _vectors(columns, quant_scale=quant_scale, quant_offset=quant_offset, bias=bias)
        if size:
            blocks = "b" if has_blocks else "_"
            spelt = f"{columns} {blocks}" if flipped else f"{blocks} {columns}"
            inputs |= {"antiquant_scale": spelt} | ({"antiquant_offset": spelt} if offset else {})
        else:
            inputs |= _vectors(columns, antiquant_scale=scale, antiquant_offset=offset)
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
        return requantised(on, y, _flat(on, on.offset(quant_scale, quant_offset)))

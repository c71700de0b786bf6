"""A matrix product with an all-reduce, an all-gather or a reduce-scatter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ir.dtypes import INTEGRAL, dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.collective.base import GROUP, Place
from ge_builder.ops.families.fused_collective.base import Fused, arithmetic, nothing, reshaped, size_of
from ge_builder.ops.families.quant import steps
from ge_builder.ops.families.quant.limits import LONGEST_AXIS, above, unlisted_dtypes
from ge_builder.ops.inference.rules import broadcasts_to, differ, dtype_attr, require_float, require_rank, require_shape

_TRANSPOSES = [Attr("is_trans_a", d.Bool, False), Attr("is_trans_b", d.Bool, False)]
_SUM, _TURN, _RANK_SIZE = Attr("reduce_op", d.String, "sum"), Attr("comm_turn", d.Int, 0), Attr("rank_size", d.Int, 0)
_HALF_INPUTS = [Input("x1", d.HALVES), Input("x2", d.HALVES), OptionalInput("bias", d.HALVES)]
_SMALL_FLOATS = d.FLOAT8S | d.FLOAT4S
_SCALE_FORMS = ("uint64|int64|bfloat16 -", "float32|bfloat16 float32")
_INNER_SIZES = range(256, 65535)


class _Fused(Fused):
    any_rank = True

    def limits(self, x1: TensorType, x2: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits()
        if self.comm_turn:
            yield f"comm_turn is {self.comm_turn}, and the boards take only 0"
        if self.is_trans_a:
            yield "the boards take no transposed x1"
        if x1.dtype is not x2.dtype and x2.dtype not in INTEGRAL:
            yield f"x1 is {dtype_name(x1.dtype)} and x2 is {dtype_name(x2.dtype)}, and a board multiplies equal dtypes"

    def product(self, parts: Expansion, x1: Value, x2: Value, bias: Value | None) -> Value:
        require_rank("x2", x2.type, 2)
        return parts.node("BatchMatMulV2", x1, x2, bias, adj_x1=self.is_trans_a, adj_x2=self.is_trans_b).outputs[0]


class _AllReducing(_Fused):
    method = "all_reduce"
    arguments = {"reduction": "reduce_op"}
    choices = {"reduce_op": ("sum",)}
    board_sizes = (1, 2, 4, 8)

    def product_limits(self, x1: TensorType, x2: TensorType, dequant_scale: Any, pertoken_scale: Any) -> Iterator[str]:
        yield from above("the number of axes of x1", x1.rank, 3)
        yield from above("the longest axis of x2", max(x2.shape, default=0), LONGEST_AXIS)
        if x1.dtype is d.INT8:
            yield from unlisted_dtypes(_SCALE_FORMS, dequant_scale=dequant_scale, pertoken_scale=pertoken_scale)
        if (size := self.antiquant_group_size) and (size % 32 or 0 <= x1.shape[-1] <= size):
            yield f"antiquant_group_size={size} must be a multiple of 32, and below the inner axis"

    def term(self, parts: Expansion, x1: Value, x2: Value, bias: Any, scales: Sequence[Any], dtype: DataType) -> Value:
        """This rank's product. `scales` are the two of a quantised x2, and the two of quantised operands."""
        antiquant_scale, antiquant_offset, dequant_scale, pertoken_scale = scales
        self._require_one_form(x1.type, x2.type, *scales)
        term: Value
        if dequant_scale is not None:
            attrs = {"transpose_x1": self.is_trans_a, "transpose_x2": self.is_trans_b, "dtype": int(dtype)}
            attrs["group_size"] = getattr(self, "group_size", 0)
            flat = pertoken_scale and x1.type.rank == 3 and pertoken_scale.type.rank == 1 and not self.is_trans_a
            if flat and not differ(pertoken_scale.type.size, sizes.product(x1.type.shape[:2])):
                batch, rows, inner = (size_of(parts, x1, axis) for axis in range(3))
                matrix = reshaped(parts, x1, arithmetic(parts, "Mul", batch, rows), inner)
                term = parts.call("QuantBatchMatmulV3", matrix, x2, dequant_scale, None, bias, pertoken_scale, **attrs)
                return reshaped(parts, term, batch, rows, size_of(parts, term, 1))
            term = parts.call("QuantBatchMatmulV3", x1, x2, dequant_scale, None, bias, pertoken_scale, **attrs)
        elif antiquant_scale is not None:
            attrs = {"transpose_x": self.is_trans_a, "transpose_weight": self.is_trans_b}
            operands = [x1, x2, antiquant_scale, antiquant_offset, None, None, bias]
            term = parts.call(
                "WeightQuantBatchMatmulV2", *operands, antiquant_group_size=self.antiquant_group_size, **attrs
            )
        else:
            term = self.product(parts, x1, x2, bias)
        return term

    def summed(self, parts: Expansion, term: Value, dtype: DataType) -> Value:
        return self.collective(parts, "HcomAllReduce", steps.cast(parts, term, dtype), reduction="sum", fusion=0)

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        return [self.node.outputs[0].type]

    def _require_one_form(self, x1: TensorType, x2: TensorType, *scales: Value | None) -> None:
        antiquant_scale, antiquant_offset, dequant_scale, pertoken_scale = (x is not None for x in scales)
        if antiquant_scale and dequant_scale:
            raise OperatorError("pass dequant_scale if x1 and x2 are quantised, or antiquant_scale if only x2 is")
        if not antiquant_scale and (antiquant_offset or self.antiquant_group_size):
            raise OperatorError("antiquant_offset and antiquant_group_size need antiquant_scale")
        if pertoken_scale and not dequant_scale:
            raise OperatorError("pertoken_scale needs dequant_scale")
        if x1.dtype in INTEGRAL and not dequant_scale:
            raise DTypeError(f"x1 {x1} is quantised, so it needs dequant_scale")
        if x2.dtype in INTEGRAL and not (antiquant_scale or dequant_scale):
            raise DTypeError(f"x2 {x2} is quantised, so it needs antiquant_scale")


class MatmulAllReduce(_AllReducing):
    """y = the sum over the ranks of `group` of x1 @ x2 + bias + x3. Every rank adds its bias and x3 before the sum.

    With int8 operands a rank's term is (x1 @ x2 + bias) * dequant_scale * pertoken_scale + x3, in `y_dtype`, or else
    in bfloat16 for a bfloat16 scale and float16 for any other; see `QuantBatchMatmulV3`. With only x2 quantised, x2
    stands for (x2 + antiquant_offset) * antiquant_scale, one scale per `antiquant_group_size` rows if that is not 0.
    With the two `comm_quant_scale`s, each term is rounded to int8 multiples of the first, and the sum of the second.
    """

    proto = Proto(
        [
            Input("x1", d.HALVES | _SMALL_FLOATS | {d.INT8}),
            Input("x2", d.HALVES | _SMALL_FLOATS | d.dtypes("INT8 INT4")),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("x3", d.FLOATS),
            OptionalInput("antiquant_scale", d.FLOATS),
            OptionalInput("antiquant_offset", d.FLOATS),
            OptionalInput("dequant_scale", d.FLOATS | d.dtypes("UINT64 INT64 FLOAT8_E8M0")),
            OptionalInput("pertoken_scale", d.FLOATS),
            OptionalInput("comm_quant_scale_1", d.FLOATS),
            OptionalInput("comm_quant_scale_2", d.FLOATS),
        ],
        [Output("y", d.FLOATS)],
        [
            GROUP,
            _SUM,
            *_TRANSPOSES,
            _TURN,
            Attr("antiquant_group_size", d.Int, 0),
            Attr("group_size", d.Int, 0),
            Attr("y_dtype", d.Int, int(d.UNDEFINED)),
            Attr("comm_quant_mode", d.Int, 0),
        ],
    )
    refuses = {"comm_quant_mode": "the published source has no formula for it"}
    notes = (
        "An A2 takes 1, 2, 4 or 8 ranks, 2 or 3 axes in x1, and no axis of x2 above 65535. Without `pertoken_scale`, "
        "`dequant_scale` must be bfloat16 or packed.",
    )

    def limits(self, x1: TensorType, x2: TensorType, bias: Any, x3: Any, *scales: Any) -> Iterator[str]:
        yield from super().limits(x1, x2)
        yield from self.product_limits(x1, x2, *scales[2:4])
        y = self.node.outputs[0].type
        if x3 is not None and not x3.admits(y):
            yield f"x3 {x3} must have the dtype and shape of the result {y}"

    def expand(self, parts: Expansion, x1: Value, x2: Value, bias: Any, x3: Any, *scales: Any) -> Value:
        dtype, (first, second) = self._result_dtype(x1, scales[2]), scales[4:]
        if (first is None) != (second is None):
            raise OperatorError("comm_quant_scale_1 and comm_quant_scale_2 go together; give both or neither")
        if self.group_size and scales[2] is None:
            raise OperatorError("group_size needs dequant_scale")
        term = self.term(parts, x1, x2, bias, scales[:4], dtype)
        if x3 is not None:
            if x3.type.ranked and term.type.ranked and not broadcasts_to(x3.type.shape, term.type.shape):
                raise ShapeError(f"x3 {x3.type} must have the shape of the product {term.type}")
            term = parts.call("Add", term, x3)
        if first is None:
            return self.summed(parts, term, dtype)
        # Sums of int8 values are exact in int32, so one all-reduce gives what the boards' two transfers do.
        first, second = steps.shaped(parts, first, -1), steps.shaped(parts, second, -1)
        term = steps.quantised(parts, parts.call("RealDiv", steps.cast(parts, term), first), d.INT8)
        total = steps.cast(parts, self.summed(parts, term, d.INT32))
        total = steps.quantised(parts, parts.call("Mul", total, parts.call("RealDiv", first, second)), d.INT8)
        return steps.cast(parts, parts.call("Mul", steps.cast(parts, total), second), dtype)

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        y = self.node.outputs[0].type
        return [y if operands[-1] is None else TensorType(d.INT32, y.shape)]

    def _result_dtype(self, x1: Value, dequant_scale: Value | None) -> DataType:
        if self.y_dtype != d.UNDEFINED:
            return dtype_attr("y_dtype", self.y_dtype)
        if dequant_scale is None:
            return x1.type.dtype
        return d.BF16 if dequant_scale.type.dtype is d.BF16 else d.FLOAT16


class MatmulAllReduceAddRmsNorm(_AllReducing):
    """y = MatmulAllReduce(x1, x2, bias) + residual, in the shape and dtype of `residual`; norm_out = RmsNorm(y, gamma).

    Every rank adds its bias before the sum, and `residual` is added once. The scales are as in `MatmulAllReduce`.
    """

    proto = Proto(
        [
            Input("x1", d.HALVES | {d.INT8}),
            Input("x2", d.HALVES | d.dtypes("INT8 INT4")),
            OptionalInput("bias", d.HALVES | {d.INT32}),
            Input("residual", d.HALVES),
            Input("gamma", d.HALVES),
            OptionalInput("antiquant_scale", d.HALVES),
            OptionalInput("antiquant_offset", d.HALVES),
            OptionalInput("dequant_scale", d.HALVES | {d.UINT64}),
        ],
        [Output("y", d.HALVES), Output("norm_out", d.HALVES)],
        [GROUP, _SUM, *_TRANSPOSES, _TURN, Attr("antiquant_group_size", d.Int, 0), Attr("epsilon", d.Float, 1e-6)],
    )
    any_rank = False
    notes = ("An A2 takes 1, 2, 4 or 8 ranks, a `residual` of 3 axes, and an `epsilon` between 0 and 1.",)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [operands[3].dtype] * 2

    def limits(self, x1: TensorType, x2: TensorType, bias: Any, residual: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits(x1, x2)
        yield from self.product_limits(x1, x2, others[-1], None)
        if residual.rank != 3 or not 0 < self.epsilon < 1:
            yield "the boards take a residual of 3 axes, and an epsilon between 0 and 1"

    def expand(
        self, parts: Expansion, x1: Value, x2: Value, bias: Any, residual: Value, gamma: Value, *scales: Any
    ) -> Any:
        skip = residual.type
        term = self.term(parts, x1, x2, bias, [*scales, None], skip.dtype)
        if not skip.rank or differ(skip.size, term.type.size) or differ(skip.shape[-1], term.type.shape[-1]):
            raise ShapeError(f"residual {skip} must have the rows and columns of the product {term.type}")
        require_shape("gamma", gamma.type, skip.shape[-1:], "a number for each column")
        if not sizes.same_shape(term.type.shape, skip.shape):
            term = reshaped(parts, term, *(size_of(parts, residual, axis) for axis in range(skip.rank)))
        norm, _, y = parts.call(
            "AddRmsNorm", self.summed(parts, term, skip.dtype), residual, gamma, epsilon=self.epsilon
        )
        return y, norm


class _OnRows(_Fused):
    board_sizes = (2, 4, 8)
    notes = (
        "An A2 takes 2, 4 or 8 ranks, an inner axis of 256 to 65534, only a bias of zeros, and no transposed x1.",
        "With `rank_size` left at 0 the group decides at run time, and the rows of the result are -1 until then.",
    )

    def require_matrices(self, x1: Value, x2: Value) -> None:
        for name, value in (("x1", x1), ("x2", x2)):
            require_rank(name, value.type, 2)
            require_float(name, value.type)

    def limits(self, x1: TensorType, x2: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits(x1, x2)
        inner, bias = x1.shape[0 if self.is_trans_a else -1], others[0]
        if inner >= 0 and inner not in _INNER_SIZES:
            yield f"the inner axis has {inner} elements, and the boards take {_INNER_SIZES[0]} to {_INNER_SIZES[-1]}"
        if bias is not None and bias.value is not None and bias.value.any():
            yield "the boards take only a bias of zeros"


class AllGatherMatmul(_OnRows):
    """gather_out = the x1 of each rank of `group`, joined on axis 0; y = gather_out @ x2 + bias.

    Without `is_gather_out`, `gather_out` is an empty vector.
    """

    proto = Proto(
        _HALF_INPUTS,
        [Output("y", d.HALVES), Output("gather_out", d.HALVES)],
        [GROUP, *_TRANSPOSES, Attr("gather_index", d.Int, 0), _TURN, _RANK_SIZE, Attr("is_gather_out", d.Bool, True)],
    )
    method = "all_gather"
    choices = {"gather_index": (0,)}
    refuses = {"is_trans_a": "the boards lack it, and which axis it would gather is not documented"}

    def expand(self, parts: Expansion, x1: Value, x2: Value, bias: Value | None) -> tuple[Value, Value]:
        self.require_matrices(x1, x2)
        shown = gathered = self.collective(parts, "HcomAllGather", x1, rank_size=self.rank_size)
        if not self.is_gather_out:
            shown = nothing(parts, x1.type.dtype)
        return self.product(parts, gathered, x2, bias), shown


class MatmulReduceScatter(_OnRows):
    """Sum x1 @ x2 + bias over the ranks of `group`, cut axis 0 into one block per rank, and keep this rank's."""

    proto = Proto(_HALF_INPUTS, [Output("y", d.HALVES)], [GROUP, _SUM, *_TRANSPOSES, _TURN, _RANK_SIZE])
    method = "reduce_scatter"
    arguments = {"reduction": "reduce_op"}
    choices = {"reduce_op": ("sum",)}

    def expand(self, parts: Expansion, x1: Value, x2: Value, bias: Value | None) -> Value:
        self.require_matrices(x1, x2)
        self._require_even(x1.type, self.rank_size)
        term = self.product(parts, x1, x2, bias)
        return self.collective(parts, "HcomReduceScatter", term, reduction="sum", rank_size=self.rank_size)

    def require_fit(self, place: Place, x1: TensorType, *others: Any) -> None:
        super().require_fit(place)
        self._require_even(x1, place.size)

    def _require_even(self, x1: TensorType, ranks: int) -> None:
        rows = x1.shape[-1 if self.is_trans_a else 0] if x1.shape else -1
        if rows > 0 and ranks and rows % ranks:
            raise ShapeError(f"the {rows} rows of x1 {x1} don't divide among {ranks} ranks")

    def payloads(self, x1: TensorType, x2: TensorType, bias: TensorType | None) -> Sequence[TensorType]:
        y = self.node.outputs[0].type
        if not (x1.ranked and y.ranked):
            return [TensorType(y.dtype, UNKNOWN_RANK)]
        return [TensorType(y.dtype, (x1.shape[-1 if self.is_trans_a else 0], *y.shape[1:]))]

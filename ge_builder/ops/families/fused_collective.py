"""A matrix product and a collective as one operator. The compiler takes each apart again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Attr, DataType, Proto, TensorData, TensorType, Value
from ge_builder.ir.dtypes import INTEGRAL, dtype_name, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.collective.base import GROUP, Collective, Place
from ge_builder.ops.inference.rules import broadcasts_to, dtype_attr, require_float, require_rank

_TRANSPOSES = [Attr("is_trans_a", d.Bool, False), Attr("is_trans_b", d.Bool, False)]
_SUM, _TURN, _RANK_SIZE = Attr("reduce_op", d.String, "sum"), Attr("comm_turn", d.Int, 0), Attr("rank_size", d.Int, 0)
_HALF_INPUTS = [Input("x1", d.HALVES), Input("x2", d.HALVES), OptionalInput("bias", d.HALVES)]
_SMALL_FLOATS = d.FLOAT8S | d.FLOAT4S
_INNER_SIZES = range(256, 65535)


class _Fused(Collective):
    """`infer` is `expand` on types alone, so the two can't disagree."""

    communicate = None  # type: ignore[assignment]
    also_on_boards = frozenset()
    any_rank = True
    any_dtype = False

    def infer(self, *operands: TensorType | None) -> list[TensorType]:
        assert self.expand is not None
        parts = Expansion(self.node)
        return [value.type for value in as_list(self.expand(parts, *map(parts.stand_in, operands)))]

    def limits(self, x1: TensorType, x2: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits()
        if self.comm_turn:
            yield f"comm_turn is {self.comm_turn}, and the boards take only 0"
        if x1.dtype is not x2.dtype and x2.dtype not in INTEGRAL:
            yield f"x1 is {dtype_name(x1.dtype)} and x2 is {dtype_name(x2.dtype)}, and a board multiplies equal dtypes"

    def product(self, parts: Expansion, x1: Value, x2: Value, bias: Value | None) -> Value:
        require_rank("x2", x2.type, 2)
        return parts.node("BatchMatMulV2", x1, x2, bias, adj_x1=self.is_trans_a, adj_x2=self.is_trans_b).outputs[0]


class MatmulAllReduce(_Fused):
    """y = the sum over the ranks of `group` of x1 @ x2 + bias + x3. Every rank adds its bias and x3 before the sum.

    With int8 operands a rank's term is (x1 @ x2 + bias) * dequant_scale * pertoken_scale + x3, in `y_dtype`, or else
    in x3's dtype, or else in bfloat16 for a bfloat16 scale and float16 for any other. With only x2 quantised, x2 stands
    for (x2 + antiquant_offset) * antiquant_scale, one scale per `antiquant_group_size` rows if that is not 0.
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
    method = "all_reduce"
    arguments = {"reduction": "reduce_op"}
    choices = {"reduce_op": ("sum",)}
    refuses = {
        **dict.fromkeys(
            ("comm_quant_scale_1", "comm_quant_scale_2", "comm_quant_mode"),
            "how a board quantises the transfer is not documented",
        ),
        "group_size": "the packing of its block sizes is not documented",
    }
    notes = ("An integer `dequant_scale` is refused: it holds packed hardware words.",)

    def expand(
        self, parts: Expansion, x1: Value, x2: Value, bias: Value | None, x3: Value | None, *scales: Any
    ) -> Value:
        antiquant_scale, antiquant_offset, dequant_scale, pertoken_scale = scales[:4]
        self._require_one_form(x1.type, x2.type, *scales[:4])
        dtype = self._result_dtype(x1, x3, dequant_scale)
        if dequant_scale is not None:
            transposes = {"transpose_x1": self.is_trans_a, "transpose_x2": self.is_trans_b}
            operands = [x1, x2, dequant_scale, None, bias, pertoken_scale]
            term = parts.call("QuantBatchMatmulV3", *operands, dtype=int(dtype), **transposes)
        elif antiquant_scale is not None:
            attrs = {"transpose_x": self.is_trans_a, "transpose_weight": self.is_trans_b}
            operands = [x1, x2, antiquant_scale, antiquant_offset, None, None, bias]
            term = parts.call(
                "WeightQuantBatchMatmulV2", *operands, antiquant_group_size=self.antiquant_group_size, **attrs
            )
        else:
            term = self.product(parts, x1, x2, bias)
        if x3 is not None:
            if x3.type.ranked and term.type.ranked and not broadcasts_to(x3.type.shape, term.type.shape):
                raise ShapeError(f"x3 {x3.type} must have the shape of the product {term.type}")
            term = parts.call("Add", term, x3)
        if term.type.dtype is not dtype:
            term = parts.call("Cast", term, dst_type=int(dtype))
        return parts.node("HcomAllReduce", term, reduction="sum", group=self.group, fusion=0).outputs[0]

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        return [self.node.outputs[0].type]

    def _result_dtype(self, x1: Value, x3: Value | None, dequant_scale: Value | None) -> DataType:
        if self.y_dtype != d.UNDEFINED:
            return dtype_attr("y_dtype", self.y_dtype)
        if dequant_scale is None:
            return x1.type.dtype
        if x3 is not None:
            return x3.type.dtype
        return d.BF16 if dequant_scale.type.dtype is d.BF16 else d.FLOAT16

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


class _OnRows(_Fused):
    notes = (
        "Warns for an inner axis outside 256 to 65534, a bias known not to be zero, and a transposed x1.",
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
        if self.is_trans_a:
            yield "the boards take no transposed x1"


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
        shown = gathered = parts.call("HcomAllGather", x1, rank_size=self.rank_size, group=self.group)
        if not self.is_gather_out:
            shown = parts.call("Const", value=TensorData.of(np.empty(0, to_numpy(x1.type.dtype))))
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
        return parts.node(
            "HcomReduceScatter", term, reduction="sum", group=self.group, rank_size=self.rank_size
        ).outputs[0]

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

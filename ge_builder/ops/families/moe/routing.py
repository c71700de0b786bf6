"""Sort rows by their experts, and gather the experts' results again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError
from ge_builder.ir import Array, Attr, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Routed, Work
from ge_builder.ops.inference.rules import (
    merge,
    product,
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand

_INT32 = {d.INT32}


class MoeInitRouting(Op):
    """Sort the flat `row_idx` by `expert_idx`, giving p. For x of n rows, expanded_x[i] = x[p[i] % n].

    expanded_row_idx[p[i]] = i, and `expanded_expert_idx` is the sorted list of experts. The sort is stable. With k
    experts a row, `expanded_x` keeps its first `active_num` * k rows.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("row_idx", _INT32), Input("expert_idx", _INT32)],
        [Output("expanded_x", d.FLOATS), Output("expanded_row_idx", _INT32), Output("expanded_expert_idx", _INT32)],
        [Attr("active_num", d.Int)],
    )

    notes = ("`active_num` 0 warns: it gives no rows, unlike in the later versions.",)

    def limits(self, x: TensorType, *others: Any) -> Iterator[str]:
        if not self.active_num and x.shape[0]:
            yield "active_num=0 leaves no rows in expanded_x; pass the number of rows of x"

    def work(self, load: Load, x: TensorType, row_idx: TensorType, expert_idx: TensorType) -> Work:
        return Work(others=expert_idx.size, routes=Routed(self.results[0].shape[0], 0))

    def index_rule(self, *operands: Any) -> IndexRule:
        return IndexRule({"x": "_ h"}, {"expanded_x": "_ h"})

    def check_attrs(self) -> None:
        if self.active_num < 0:
            raise OperatorError(f"active_num={self.active_num} must not be negative")

    def infer(self, x: TensorType, row_idx: TensorType, expert_idx: TensorType) -> list[TensorType]:
        require_rank("x", x, 2)
        require_integer("row_idx", row_idx)
        require_integer("expert_idx", expert_idx)
        require_shape("row_idx", row_idx, (x.shape[0], -1), "k indices for each row of x")
        pairs = merge(row_idx.shape, (x.shape[0], -1))
        require_shape("expert_idx", expert_idx, pairs, "that of row_idx")
        rows, k = merge(pairs, expert_idx.shape)
        count = product((rows, k))
        require_in_range("row_idx", row_idx, 0, count, f"the {count} expanded rows")
        if row_idx.value is not None and len(np.unique(row_idx.value)) < row_idx.size:
            raise OutOfRangeError("row_idx must name each expanded row once, as MoeGatingTopKSoftmax's does")
        active = product((sizes.least(rows, self.active_num), k))
        indices = (TensorType(index.dtype, (count,)) for index in (row_idx, expert_idx))
        return [TensorType(x.dtype, (active, x.shape[1])), *indices]

    def kernel(self, x: Array, row_idx: Array, expert_idx: Array) -> list[Array]:
        order = np.argsort(expert_idx, axis=None, kind="stable")
        rows = row_idx.ravel()[order].astype(np.int64)
        return [x[rows[: self.results[0].shape[0]] % max(len(x), 1)], np.argsort(rows), expert_idx.ravel()[order]]

    def lower(self, onnx: Emitter, x: Operand, row_idx: Operand, expert_idx: Operand) -> list[Operand]:
        experts, rows = (onnx.Reshape(onnx.cast(index, d.INT64), [-1]) for index in (expert_idx, row_idx))
        count = onnx.Shape(experts)
        experts, order = onnx.multi("TopK", 2, experts, count, largest=0)
        rows = onnx.Gather(rows, order)
        in_order, inverse = onnx.multi("TopK", 2, rows, count, largest=0)
        onnx.require(onnx.Equal(in_order, onnx.Range(0, onnx.Squeeze(count), 1)))
        rows = onnx.Slice(rows, [0], onnx.dim(row_idx, 1) * min(self.active_num, 2**31))
        return [onnx.Gather(x, onnx.Mod(rows, onnx.dim(x, 0))), inverse, experts]


class MoeComputeExpertTokens(Op):
    """total_rows_before_expert[e] = the number of `sorted_experts` that are at most e: where expert e's rows end.

    The index `num_experts`, which marks a finished row, belongs to no expert.
    """

    proto = Proto(
        [Input("sorted_experts", _INT32)], [Output("total_rows_before_expert", _INT32)], [Attr("num_experts", d.Int)]
    )

    def check_attrs(self) -> None:
        if self.num_experts < 1:
            raise OperatorError(f"num_experts={self.num_experts} must be at least 1")

    def limits(self, experts: TensorType) -> Iterator[str]:
        yield from above("num_experts", self.num_experts, 2048)
        yield from above("the length of sorted_experts", experts.size, 2**24 - 1)

    def infer(self, experts: TensorType) -> TensorType:
        require_integer("sorted_experts", experts)
        require_rank("sorted_experts", experts, 1)
        require_in_range(
            "sorted_experts", experts, 0, self.num_experts + 1, "the experts and the mark of a finished row"
        )
        if experts.value is not None and (experts.value[1:] < experts.value[:-1]).any():
            raise OperatorError("sorted_experts must not decrease; pass expanded_expert_idx of MoeInitRouting")
        return TensorType(d.INT32, (self.num_experts,))

    def kernel(self, experts: Array) -> Array:
        return np.searchsorted(experts, np.arange(self.num_experts), "right")

    def lower(self, onnx: Emitter, experts: Operand) -> Operand:
        experts = onnx.cast(experts, d.INT64)
        last = onnx.constant([self.num_experts])
        onnx.require(onnx.LessOrEqual(onnx.Concat([0], experts, axis=0), onnx.Concat(experts, last, axis=0)))
        each = onnx.Unsqueeze(onnx.Range(0, onnx.Squeeze(last), 1), [-1])
        return onnx.ReduceSum(onnx.cast(onnx.LessOrEqual(experts, each), d.INT32), [-1], keepdims=0)


class MoeFinalizeRouting(Op):
    """y[i] = x1[i] + x2[i] + sum over j of scales[i, j] * (expanded_x[r] + bias[e]), for x1 of n rows.

    There r = expanded_row_idx[i + j * n] and e = expanded_expert_idx[i, j].
    """

    proto = Proto(
        [
            Input("expanded_x", d.FLOATS),
            Input("x1", d.FLOATS),
            OptionalInput("x2", d.FLOATS),
            Input("bias", d.FLOATS),
            Input("scales", d.FLOATS),
            Input("expanded_row_idx", _INT32),
            Input("expanded_expert_idx", _INT32),
        ],
        [Output("y", d.FLOATS)],
    )
    reads_part_of = ("expanded_x",)

    def index_rule(self, *operands: Any) -> IndexRule:
        inputs = {"expanded_x": "_ h", "x1": "t h", "x2": "t h", "bias": "_ h", "scales": "t k"}
        inputs |= {"expanded_row_idx": "(k t)", "expanded_expert_idx": "t k"}
        return IndexRule(inputs, {"y": "t h"}, linear=["expanded_x"], added=["x1", "x2", "bias"])

    def infer(self, *operands: Any) -> TensorType:
        expanded_x, x1, x2, bias, scales, row_idx, expert_idx = operands
        require_float("expanded_x", expanded_x)
        require_rank("x1", x1, 2)
        rows, width = x1.shape
        if x2 is not None:
            require_shape("x2", x2, x1.shape, "that of x1")
        require_shape("expanded_x", expanded_x, (-1, width), "rows as wide as those of x1")
        require_shape("bias", bias, (-1, width), "a row for each expert, as wide as those of x1")
        require_shape("scales", scales, (rows, -1), "k weights for each row of x1")
        require_shape("expanded_expert_idx", expert_idx, scales.shape, "that of scales")
        require_shape("expanded_row_idx", row_idx, (scales.size,), "an index for each element of scales")
        for name, index, table, of in (
            ("expanded_row_idx", row_idx, expanded_x, "expanded_x"),
            ("expanded_expert_idx", expert_idx, bias, "bias"),
        ):
            require_integer(name, index)
            require_in_range(name, index, 0, table.shape[0], f"the rows of {of} {table}")
        return TensorType(expanded_x.dtype, x1.shape)

    def kernel(self, *operands: Any) -> Any:
        expanded_x, x1, x2, bias, scales, row_idx, expert_idx = operands
        y = x1 if x2 is None else x1 + x2
        for j, rows in enumerate(row_idx.reshape(scales.shape[::-1])):
            y = y + scales[:, j, None] * (expanded_x[rows] + bias[expert_idx[:, j]])
        return y

    def lower(self, onnx: Emitter, *operands: Any) -> Operand:
        expanded_x, x1, x2, bias, scales = (x and onnx.cast(x, operands[0].dtype) for x in operands[:5])
        row_idx, expert_idx = operands[5:]
        for index in (row_idx, expert_idx):
            onnx.require(onnx.GreaterOrEqual(index, 0))
        weights = onnx.Transpose(scales)
        rows = onnx.Gather(expanded_x, onnx.Reshape(row_idx, onnx.Shape(weights), allowzero=1))
        weighted = onnx.Unsqueeze(weights, [-1]) * (rows + onnx.Gather(bias, onnx.Transpose(expert_idx)))
        return onnx.Add(x1 if x2 is None else x1 + x2, onnx.ReduceSum(weighted, [0], keepdims=0))

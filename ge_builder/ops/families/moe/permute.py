"""Reorder tokens by their experts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OutOfRangeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Routed, Work
from ge_builder.ops.inference.rules import differ, require_integer, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import only_for_export

_INT32, _TOKENS = {d.INT32}, d.FLOATS | {d.INT8}
_MOVED, _SCALES = d.HALVES | d.dtypes("INT8 FLOAT8_E5M2 FLOAT8_E4M3FN"), d.dtypes("FLOAT FLOAT8_E8M0")


def inverse_of(order: Array, size: int, places: Array | None = None) -> Array:
    """For each copy its place among the sorted rows, or -1 if `order` leaves it out."""
    inverse = np.full(size, -1, np.int32)
    inverse[order] = np.arange(len(order)) if places is None else places
    return inverse


def lower_sort(onnx: Emitter, keys: Operand) -> tuple[Operand, Operand]:
    """The stable order of the flat `keys`, and its inverse."""
    only_for_export(onnx, "the kernel sorts faster, and checks the indices")
    flat = onnx.Reshape(onnx.cast(keys, d.INT64), [-1])
    order = onnx.multi("TopK", 2, flat, onnx.Shape(flat), largest=0)[1]
    return order, onnx.multi("TopK", 2, order, onnx.Shape(flat), largest=0)[1]


class MoeTokenPermute(Op):
    """Sort the copies of `tokens` by `indices`, [n] or [n, k], stably; sorted_indices[i * k + j] is where one went.

    `permute_tokens` is cut as by [:num_out_tokens], unless that is 0.
    """

    proto = Proto(
        [Input("tokens", _TOKENS), Input("indices", d.INDEX)],
        [Output("permute_tokens", _TOKENS), Output("sorted_indices", _INT32)],
        [Attr("num_out_tokens", d.Int, 0), Attr("padded_mode", d.Bool, False)],
    )
    moves = ("tokens",)
    refuses = {"padded_mode": "no board takes it"}
    notes = ("An A2 takes k up to 512, and fewer than 16,777,215 indices.",)

    def limits(self, tokens: TensorType, indices: TensorType) -> Iterator[str]:
        yield from above("k", sizes.product(indices.shape[1:]), 512)
        yield from above("the number of indices", indices.size, 2**24 - 2)

    def infer(self, tokens: TensorType, indices: TensorType) -> list[TensorType]:
        require_integer("indices", indices)
        require_rank("indices", indices, 1, 2)
        if not tokens.rank or differ(tokens.shape[0], indices.shape[0]):
            raise ShapeError(f"indices {indices} must have a row for each of tokens {tokens}")
        copies, wanted = sizes.product(indices.shape), self.num_out_tokens
        kept = sizes.least(copies, wanted) if wanted > 0 else copies
        if wanted < 0:
            kept = max(copies + wanted, 0) if copies >= 0 else -1
        return [TensorType(tokens.dtype, (kept, *tokens.shape[1:])), TensorType(d.INT32, (copies,))]

    def work(self, load: Load, tokens: TensorType, indices: TensorType) -> Work:
        return Work(others=indices.size, routes=Routed(self.results[0].shape[0], 0))

    def index_rule(self, *operands: Any) -> IndexRule:
        return IndexRule({"tokens": "_ ..."}, {"permute_tokens": "_ ..."})

    def kernel(self, tokens: Array, indices: Array) -> list[Array]:
        order, k = np.argsort(indices, axis=None, kind="stable"), max(sizes.product(indices.shape[1:]), 1)
        return [tokens[order[: self.results[0].shape[0]] // k], inverse_of(order, indices.size)]

    def lower(self, onnx: Emitter, tokens: Operand, indices: Operand) -> list[Operand]:
        order, inverse = lower_sort(onnx, indices)
        kept = onnx.Slice(order, [0], [self.num_out_tokens]) if self.num_out_tokens else order
        return [onnx.Gather(tokens, kept / onnx.dim(indices, 1) if indices.rank == 2 else kept), inverse]


class MoeReRouting(Op):
    """Regroup tokens that are sorted by rank and then by expert, so that they are sorted by expert and then by rank.

    expert_token_num_per_rank[r, e] counts the tokens of rank r for expert e. permute_tokens[i] is
    tokens[permute_token_idx[i]], or the other way round if `idx_type` is 1. `expert_token_num` holds each expert's
    number of tokens, or the cumulative ends if `expert_token_num_type` is 0.
    """

    proto = Proto(
        [
            Input("tokens", _MOVED),
            Input("expert_token_num_per_rank", d.INDEX),
            OptionalInput("per_token_scales", _SCALES),
        ],
        [
            Output("permute_tokens", _MOVED),
            Output("permute_per_token_scales", _SCALES),
            Output("permute_token_idx", _INT32),
            Output("expert_token_num", d.INDEX),
        ],
        [Attr("expert_token_num_type", d.Int, 1), Attr("idx_type", d.Int, 0)],
    )
    choices = {"expert_token_num_type": (0, 1), "idx_type": (0, 1)}
    moves = ("tokens", "per_token_scales")
    notes = ("An A2 takes only `expert_token_num_type` 1 and `idx_type` 0, and tokens of fewer than 16384 elements.",)

    def result_dtypes(self, tokens: TensorType, counts: TensorType, scales: Any) -> Sequence[DataType]:
        return tokens.dtype, d.FLOAT if scales is None else scales.dtype, d.INT32, counts.dtype

    def limits(self, tokens: TensorType, *others: Any) -> Iterator[str]:
        yield from above("the length of a token", tokens.shape[1], 16383)
        if self.idx_type or not self.expert_token_num_type:
            yield "an A2 takes only expert_token_num_type=1 and idx_type=0"

    def unspecified(self, tokens: TensorType, counts: TensorType, scales: Any) -> Mapping[int, str]:
        return {1: "the scales without per_token_scales"} if scales is None else {}

    def infer(self, tokens: TensorType, counts: TensorType, scales: TensorType | None) -> list[TensorType]:
        name, rows = "expert_token_num_per_rank", tokens.shape[:1]
        require_rank("tokens", tokens, 2)
        require_integer(name, counts)
        require_rank(name, counts, 2)
        if counts.value is not None and (counts.value.min(initial=0) < 0 or differ(int(counts.value.sum()), rows[0])):
            raise OutOfRangeError(f"{name} must not be negative, and must add up to the rows of tokens {tokens}")
        if scales is not None:
            require_shape("per_token_scales", scales, (*rows, *scales.shape[1:]), "a scale for each token")
        shapes = tokens.shape, rows if scales is None else scales.shape, rows, counts.shape[1:]
        return [TensorType(*pair) for pair in zip(self.result_dtypes(tokens, counts, scales), shapes, strict=True)]

    def index_rule(self, *operands: Any) -> IndexRule:
        return IndexRule({"tokens": "_ h"}, {"permute_tokens": "_ h"})

    def kernel(self, tokens: Array, counts: Array, scales: Array | None) -> list[Array]:
        experts = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel())
        order, totals = np.argsort(experts, kind="stable"), counts.sum(0)
        return [
            tokens[order],
            np.zeros(len(order), np.float32) if scales is None else scales[order],
            inverse_of(order, len(order)) if self.idx_type else order,
            totals if self.expert_token_num_type else totals.cumsum(),
        ]

    def lower(self, onnx: Emitter, tokens: Operand, counts: Operand, scales: Operand | None) -> list[Operand]:
        counts = onnx.cast(counts, d.INT64)
        rows = onnx.Unsqueeze(onnx.Range(0, onnx.Squeeze(onnx.dim(tokens, 0)), 1), [-1])
        passed = onnx.cast(onnx.LessOrEqual(onnx.CumSum(onnx.Reshape(counts, [-1]), 0), rows), d.INT64)
        order, inverse = lower_sort(onnx, onnx.Mod(onnx.ReduceSum(passed, [-1]), onnx.dim(counts, 1)))
        totals = onnx.ReduceSum(counts, [0], keepdims=0)
        return [
            onnx.Gather(tokens, order),
            onnx.Expand(onnx.constant(0, d.FLOAT), onnx.Shape(order)) if scales is None else onnx.Gather(scales, order),
            inverse if self.idx_type else order,
            totals if self.expert_token_num_type else onnx.CumSum(totals, 0),
        ]

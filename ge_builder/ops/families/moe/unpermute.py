"""Gather the experts' results for each token, and add them up with their weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Array, Attr, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.arithmetic import given
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import require_float, require_in_range, require_integer, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import only_for_export

_INT32 = {d.INT32}


def _rows_at(table: Array, index: Array) -> Array:
    """The rows of `table`, with zeros for an index outside it."""
    inside = (index >= 0) & (index < len(table))
    if inside.all():
        return np.asarray(table[index])
    rows = np.zeros((len(index), table.shape[1]), table.dtype)
    rows[inside] = table[index[inside]]
    return rows


def _lower_rows_at(onnx: Emitter, table: Operand, index: Operand) -> Operand:
    """`_rows_at` in ONNX, for indices from -1 on."""
    only_for_export(onnx, "the kernel needs less memory, and checks the indices")
    return onnx.Gather(onnx.Pad(table, [0, 0, 1, 0]), onnx.Min(onnx.cast(index, d.INT64), onnx.dim(table, 0)))


class MoeFinalizeRoutingV2(Op):
    """y[i] = x1[i] + x2[i] + sum over j of scales[i, j] * (expanded_x[r] + bias[expert_idx[i, j]]), for n tokens.

    There r = expanded_row_idx[j * n + i] with `drop_pad_mode` 0 or 1, and expanded_row_idx[i * k + j] with 2 or 3, as
    `MoeInitRoutingV2` and `V3` number them. With 1 or 3, `expanded_x` is [experts, capacity, h], and an r of -1 gives
    zeros in place of its row. Without `scales`, k is 1.
    """

    proto = Proto(
        [
            Input("expanded_x", d.FLOATS),
            Input("expanded_row_idx", _INT32),
            OptionalInput("x1", d.FLOATS),
            OptionalInput("x2", d.FLOATS),
            OptionalInput("bias", d.FLOATS),
            OptionalInput("scales", d.FLOATS),
            OptionalInput("expert_idx", _INT32),
        ],
        [Output("y", d.FLOATS)],
        [Attr("drop_pad_mode", d.Int, 0)],
    )
    choices = {"drop_pad_mode": range(4)}
    reads_part_of = ("expanded_x",)
    _warned = False
    notes = (
        "With `drop_pad_mode` 0 or 2, an A2 needs a row of `expanded_x` for each index, and an index of -1 warns.",
    )

    def limits(self, expanded_x: TensorType, row_idx: TensorType, *others: Any) -> Iterator[str]:
        if expanded_x.rank == 2 and min(expanded_x.shape[0], row_idx.size) >= 0 and expanded_x.shape[0] != row_idx.size:
            yield f"expanded_x {expanded_x} must have a row for each of expanded_row_idx {row_idx}"

    def infer(self, expanded_x: TensorType, row_idx: TensorType, *optional: Any) -> TensorType:
        x1, x2, bias, scales, expert_idx = map(given, optional)
        require_float("expanded_x", expanded_x)
        require_rank("expanded_x", expanded_x, 2 + self.drop_pad_mode % 2)
        require_integer("expanded_row_idx", row_idx)
        require_rank("expanded_row_idx", row_idx, 1)
        rows = sizes.product(expanded_x.shape[:-1])
        require_in_range("expanded_row_idx", row_idx, -1, rows, f"the rows of expanded_x {expanded_x}")
        pairs, width = (row_idx.shape[0], 1), expanded_x.shape[-1]
        if scales is not None:
            require_rank("scales", scales, 2)
            require_shape("expanded_row_idx", row_idx, (scales.size,), "an index for each element of scales")
            pairs = scales.shape
        for name, skip in (("x1", x1), ("x2", x2)):
            if skip is not None:
                require_shape(name, skip, (pairs[0], width), "that of the result")
        if expert_idx is not None:
            require_integer("expert_idx", expert_idx)
            require_shape("expert_idx", expert_idx, pairs, "k experts for each token; without scales, k is 1")
        if bias is not None:
            if expert_idx is None:
                raise OperatorError("bias has a row for each expert, so it needs expert_idx")
            require_shape("bias", bias, (-1, width), "a row for each expert, as wide as those of expanded_x")
            require_in_range("expert_idx", expert_idx, 0, bias.shape[0], f"the rows of bias {bias}")
        return TensorType(expanded_x.dtype, (pairs[0], width))

    def index_rule(self, expanded_x: TensorType, row_idx: TensorType, *optional: Any) -> IndexRule:
        ports = {"x1": "t h", "x2": "t h", "bias": "_ h", "scales": "t k", "expert_idx": "t k"}
        inputs = {name: text for (name, text), x in zip(ports.items(), optional, strict=True) if given(x)}
        inputs["expanded_x"] = "_ " * (expanded_x.rank - 1) + "h"
        inputs["expanded_row_idx"] = "t" if "scales" not in inputs else "(t k)" if self.drop_pad_mode > 1 else "(k t)"
        linear = ["expanded_x", *["scales"] * ("bias" not in inputs)]
        return IndexRule(inputs, {"y": "t h"}, linear=linear, added=["x1", "x2", "bias"])

    def kernel(self, expanded_x: Array, row_idx: Array, *optional: Any) -> Array:
        x1, x2, bias, scales = map(given, optional[:4])
        (n, width), k = self.results[0].shape, 1 if scales is None else scales.shape[1]
        if expanded_x.ndim == 2 and not self._warned and row_idx.min(initial=0) < 0:
            self._warned = True
            self.warn_of_guess("an index of -1 gives zeros here; an A2 promises that only with drop_pad_mode 1 or 3")
        table = expanded_x.reshape(sizes.product(expanded_x.shape[:-1]), width)
        y = sum((skip for skip in (x1, x2) if skip is not None), np.zeros((n, width), table.dtype))
        for j, index in enumerate(row_idx.reshape(n, k).T if self.drop_pad_mode > 1 else row_idx.reshape(k, n)):
            rows = _rows_at(table, index) if bias is None else _rows_at(table, index) + bias[optional[4][:, j]]
            y = y + (rows if scales is None else scales[:, j, None] * rows)
        return np.asarray(y)

    def lower(self, onnx: Emitter, expanded_x: Operand, row_idx: Operand, *optional: Any) -> Operand:
        x1, x2, bias, scales = (given(x) and onnx.cast(x, expanded_x.dtype) for x in optional[:4])
        if scales is None:
            index = onnx.Unsqueeze(row_idx, [-1])
        elif self.drop_pad_mode > 1:
            index = onnx.Reshape(row_idx, onnx.Shape(scales), allowzero=1)
        else:
            index = onnx.Transpose(onnx.Reshape(row_idx, onnx.Shape(onnx.Transpose(scales)), allowzero=1))
        rows = _lower_rows_at(onnx, onnx.Flatten(expanded_x, axis=-1), index)
        rows = rows + onnx.Gather(bias, optional[4]) if bias else rows
        y = onnx.ReduceSum(rows * onnx.Unsqueeze(scales, [-1]) if scales else rows, [1], keepdims=0)
        return sum(filter(None, (x1, x2)), y)


class MoeTokenUnpermute(Op):
    """y[i] = sum over j of probs[i, j] * permuted_tokens[sorted_indices[i * k + j]]. Without `probs`, k is 1.

    A copy adds nothing if its weight is 0, or if its index lies past the tokens because `MoeTokenPermute` dropped it.
    """

    proto = Proto(
        [Input("permuted_tokens", d.FLOATS), Input("sorted_indices", _INT32), OptionalInput("probs", d.FLOATS)],
        [Output("unpermuted_tokens", d.FLOATS)],
        [Attr("padded_mode", d.Bool, False), Attr("restore_shape", d.ListInt, [])],
    )
    reads_part_of = ("permuted_tokens",)
    refuses = dict.fromkeys(("padded_mode", "restore_shape"), "no board takes it")
    notes = ("An A2 takes k up to 512.",)

    def limits(self, tokens: TensorType, indices: TensorType, probs: TensorType | None) -> Iterator[str]:
        return above("k", 1 if probs is None else probs.shape[1], 512)

    def infer(self, tokens: TensorType, indices: TensorType, probs: TensorType | None) -> TensorType:
        require_float("permuted_tokens", tokens)
        require_rank("permuted_tokens", tokens, 2)
        require_integer("sorted_indices", indices)
        require_rank("sorted_indices", indices, 1)
        require_in_range("sorted_indices", indices, 0, 2**31, "the copies")
        if probs is not None:
            require_rank("probs", probs, 2)
            require_shape("sorted_indices", indices, (probs.size,), "an index for each element of probs")
        return TensorType(tokens.dtype, ((probs or indices).shape[0], tokens.shape[1]))

    def index_rule(self, tokens: TensorType, indices: TensorType, probs: TensorType | None) -> IndexRule:
        inputs = {"permuted_tokens": "_ h", "sorted_indices": "(t k)" if probs else "t", "probs": "t k"}
        return IndexRule(inputs, {"unpermuted_tokens": "t h"}, linear=["permuted_tokens", "probs"])

    def kernel(self, tokens: Array, indices: Array, probs: Array | None) -> Array:
        if probs is None:
            return _rows_at(tokens, indices)
        y = np.zeros(self.results[0].shape, tokens.dtype)
        for weights, index in zip(probs.T, indices.reshape(probs.shape).T, strict=True):
            y += weights[:, None] * _rows_at(tokens, np.where(weights == 0, -1, index))
        return y

    def lower(self, onnx: Emitter, tokens: Operand, indices: Operand, probs: Operand | None) -> Operand:
        if probs is None:
            return _lower_rows_at(onnx, tokens, indices)
        weights = onnx.cast(probs, tokens.dtype)
        index = onnx.Where(onnx.Equal(weights, 0), -1, onnx.Reshape(indices, onnx.Shape(probs), allowzero=1))
        return onnx.ReduceSum(_lower_rows_at(onnx, tokens, index) * onnx.Unsqueeze(weights, [-1]), [1], keepdims=0)

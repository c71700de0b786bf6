"""The forward pass of the attention operator for training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.attention import kernel, rules
from ge_builder.ops.families.attention.base import Attention, check_band
from ge_builder.ops.families.attention.call import AttentionArgs, shape_in, sizes_of
from ge_builder.ops.families.attention.indexing import attention_rule, query_axes
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import require_float, require_rank

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

_DATA = d.FLOATS | d.dtypes("FLOAT8_E5M2 FLOAT8_E4M3FN")
_COPIES = 8
"""How often the softmax's statistics repeat along their last axis: a board writes 32 bytes at a time."""


class FlashAttentionScore(Attention):
    """PromptFlashAttention's formula as training uses it; the number of key heads follows from the key's shape.

    `real_shift` is [B or 1, N, Sq or 1, Skv]. With `pse_type` 1 it is added before the scaling, and with 0 after it.
    `atten_mask` may differ by head. `actual_seq_qlen` and `actual_seq_kvlen` are read only in layout TND. `sparse_mode`
    5 (with a full mask) and 6 (with the compressed one of [3072, 2048]) are mode 3 in which every row also sees the
    first `prefix[b]` keys. `query_rope`, `key_rope` and `sink` are as in FusedInferAttentionScore.

    `softmax_max` and `softmax_sum` are each row's largest score and its sum of exp(score - max), repeated 8 times, as
    [B, N, Sq, 8]. In layout TND their shape is [T, N, 8], but each sequence's part lies head by head unless
    `softmax_out_layout` is "same_as_input". A row that sees no key has -inf and 0 (a guess). `softmax_out` is empty.
    """

    proto = Proto(
        [
            *(Input(name, _DATA) for name in ("query", "key", "value")),
            OptionalInput("real_shift", d.FLOATS),
            OptionalInput("drop_mask", {d.UINT8}),
            OptionalInput("padding_mask", d.FLOATS),
            OptionalInput("atten_mask", {d.BOOL, d.UINT8}),
            *(
                OptionalInput(name, {d.INT64})
                for name in ("prefix", "actual_seq_qlen", "actual_seq_kvlen", "q_start_idx", "kv_start_idx")
            ),
            *(OptionalInput(f"d_scale_{x}", {d.FLOAT}) for x in "qkv"),
            OptionalInput("query_rope", _DATA),
            OptionalInput("key_rope", _DATA),
            OptionalInput("sink", {d.FLOAT}),
            OptionalInput("p_scale", {d.FLOAT}),
        ],
        [
            Output("softmax_max", {d.FLOAT}),
            Output("softmax_sum", {d.FLOAT}),
            Output("softmax_out", d.FLOATS),
            Output("attention_out", d.FLOATS),
        ],
        [
            Attr("scale_value", d.Float, 1.0),
            Attr("keep_prob", d.Float, 1.0),
            Attr("pre_tockens", d.Int, 2147483647),
            Attr("next_tockens", d.Int, 2147483647),
            Attr("head_num", d.Int),
            Attr("input_layout", d.String),
            Attr("inner_precise", d.Int, 0),
            Attr("sparse_mode", d.Int, 0),
            Attr("pse_type", d.Int, 1),
            Attr("seed", d.Int, 0),
            Attr("offset", d.Int, 0),
            Attr("out_dtype", d.Int, 0),
            Attr("softmax_out_layout", d.String, ""),
        ],
    )
    choices = {
        "input_layout": ("BSH", "SBH", "BSND", "BNSD", "TND"),
        "sparse_mode": range(9),
        "pse_type": range(4),
        "softmax_out_layout": ("", "same_as_input"),
    }
    refuses = (
        dict.fromkeys(("keep_prob", "drop_mask"), "dropout is random")
        | dict.fromkeys(("d_scale_q", "d_scale_k", "d_scale_v", "p_scale"), "an A2 has no float8 attention")
        | {"padding_mask": "a board's kernels don't read it"}
    )
    notes = (
        "Warns of more than 256 heads, heads larger than 512, a value's larger than the key's, and of a constant mask "
        "as PromptFlashAttention does.",
        "Refuses `sparse_mode` 7 and 8, the generated biases of `pse_type` 2 and 3, and `real_shift` in layout TND.",
    )
    moves = ("key", "value", "key_rope", "atten_mask", "real_shift")

    def check_attrs(self) -> None:
        if self.head_num <= 0:
            raise OperatorError(f"head_num={self.head_num} must be above 0")
        check_band(("pre_tockens", self.pre_tockens), ("next_tockens", self.next_tockens))

    def _kv_heads(self, query: Any, key: Any) -> int:
        """The number of key heads, or -1."""
        query, key = (x.type if isinstance(x, Value) else x for x in (query, key))
        if "N" in self.input_layout:
            return int(key.shape[self.input_layout.index("N")])
        return int(key.shape[2] * self.head_num // query.shape[2]) if min(query.shape[2], key.shape[2]) > 0 else -1

    def args(self, operands: Sequence[Any]) -> AttentionArgs[Any]:
        given, is_packed = self.by_name(operands), self.input_layout == "TND"
        return AttentionArgs(
            query=given["query"],
            keys=[given["key"]],
            values=[given["value"]],
            heads=self.head_num,
            kv_heads=self._kv_heads(given["query"], given["key"]),
            scale=self.scale_value,
            layout=self.input_layout,
            output_layout=self.input_layout,
            sparse_mode=self.sparse_mode,
            pre_tokens=self.pre_tockens,
            next_tokens=self.next_tockens,
            inner_precise=self.inner_precise,
            query_lengths_name="actual_seq_qlen",
            kv_lengths_name="actual_seq_kvlen",
            pse_before_scale=self.pse_type == 1,
            trains=True,
            pse_shift=given["real_shift"],
            mask=given["atten_mask"],
            query_lengths=given["actual_seq_qlen"] if is_packed else None,
            kv_lengths=given["actual_seq_kvlen"] if is_packed else None,
            query_rope=given["query_rope"],
            key_rope=given["key_rope"],
            always_visible=given["prefix"] if self.sparse_mode in (5, 6) else None,
            sink=given["sink"],
        )

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        dtype = operands[0].dtype
        if dtype in d.FLOAT8S:
            dtype = d.BF16 if self.out_dtype else d.FLOAT16
        return [d.FLOAT, d.FLOAT, dtype, dtype]

    def infer(self, *operands: Any) -> list[TensorType]:
        (query, key, value), layout = operands[:3], self.input_layout
        for name, x in (("query", query), ("key", key), ("value", value)):
            require_float(name, x)
            require_rank(name, x, len(layout))
        sizes = rules.check_heads("query", query, layout, "head_num", self.head_num)._replace(heads=self.head_num)
        if self.sparse_mode > 6 or self.pse_type > 1:
            name = "sparse_mode" if self.sparse_mode > 6 else "pse_type"
            raise UnsupportedError(f"{name}={getattr(self, name)} can't run on the CPU")
        call = self.args(operands)
        if call.kv_heads < 0 and min(key.shape[layout.index("N" if "N" in layout else "H")], sizes.depth) < 0:
            depth = -1 if "H" in layout else sizes_of(value.shape, layout, 1).depth
            shape = shape_in(layout, sizes._replace(depth=depth))
        elif call.kv_heads < 1 or self.head_num % call.kv_heads:
            raise ShapeError(f"key {key} must have a number of heads of size {sizes.depth} that divides head_num")
        else:
            shape = self.checked_shape(call)
        rows = shape_in("TND" if call.is_packed else "BNSD", sizes._replace(depth=_COPIES))
        return list(map(TensorType, self.result_dtypes(*operands), (rows, rows, (0, 0, 0, 0), shape)))

    def index_rule(self, *operands: Any) -> IndexRule | None:
        call = self.args(operands)
        if call.is_packed and not self.softmax_out_layout:  # the statistics' axes are not what their shape says
            return None
        rows = query_axes("TND" if call.is_packed else "BNSD", "_")
        return attention_rule(call, {"softmax_max": rows, "softmax_sum": rows}, {"head_num": "(g r)"})

    def decompose(self, parts: Expansion, *operands: Any) -> list[Value] | None:
        if (found := self.spelt_out(parts, operands)) is None or found.zeroes_rows:
            return None
        scores = parts.cast(found.scores, d.FLOAT)
        peak = parts.call("ReduceMax", scores, [-1], keep_dims=True)
        total = parts.call("ReduceSum", parts.call("Exp", parts.call("Sub", scores, peak)), [-1], keep_dims=True)
        empty = parts.const(np.zeros((0, 0, 0, 0)), self.results[2].dtype)
        return [*(parts.call("Tile", x, [1, 1, 1, _COPIES]) for x in (peak, total)), empty, found.out]

    def kernel(self, *operands: Any) -> list[Array]:
        call = self.args(operands)
        out, *statistics = kernel.attend(call, self.results[3].shape)
        if call.is_packed and self.softmax_out_layout:
            statistics = [x[0].swapaxes(0, 1) for x in statistics]
        elif call.is_packed:
            assert call.query_lengths is not None
            parts = (np.split(x[0], call.query_lengths.tolist(), 1) for x in statistics)
            statistics = [np.concatenate([x.reshape(-1, call.heads, 1) for x in sequences]) for sequences in parts]
        return [*(x.repeat(_COPIES, -1) for x in statistics), np.zeros((0, 0, 0, 0)), out]

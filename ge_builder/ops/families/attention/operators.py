"""The prototypes and manuals of the attention operators for inference."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Attr, DataType, Port, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import DynamicInput, Input, OptionalInput, Output
from ge_builder.ops.families.attention.base import InferenceAttention
from ge_builder.ops.families.attention.call import UNLIMITED
from ge_builder.ops.inference.rules import differ

_DATA = d.HALVES | {d.INT8}
_CACHES = _DATA | d.FLOAT8S | d.FLOAT4S | d.dtypes("INT4")
_MASKS = d.dtypes("BOOL INT8 UINT8")
_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND", "NTD_TND")
_PREFILL_CHOICES = {"input_layout": _LAYOUTS, "sparse_mode": range(5), "inner_precise": range(4)}
_TORCH_DTYPES = {
    5: d.FLOAT16,
    15: d.BF16,
    23: DataType.DT_FLOAT8_E5M2,
    24: DataType.DT_FLOAT8_E4M3FN,
    290: DataType.DT_HIFLOAT8,
}
_INT8_QUERY = "with a quantised query a board rounds the softmax's weights tile by tile, so its tiling sets the result"
_SIZE_NOTE = (
    "Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, a batch above 65536 "
    "(128 if a head is no multiple of 32 bytes), heads of key and value that differ unless they are 192 and 128, and "
    "of query, key and value, or quant_scale2 and quant_offset2, that don't match."
)
_PREFILL_NOTES = (
    "Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1, "
    "sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one, leaves "
    "keys visible outside the band or hides a whole row; of quant_offset2 when some rows fall wholly outside the "
    "band; and of packed sequences with a full mask, sparse_mode 2 or heads other than 128 or 192.",
    "Refuses packed sequences with pse_shift or padding.",
)
_CACHE_NOTE = "Warns of a block_size above 512 or of no multiple of 32 bytes, and of padding that is ignored."


def _optional(allowed: Iterable[DataType], *names: str) -> list[Port]:
    return [OptionalInput(name, allowed) for name in names]


def _scales(dequant: str) -> list[Port]:
    return [
        OptionalInput(f"{dequant}_scale1", {d.UINT64, d.FLOAT}),
        OptionalInput("quant_scale1", {d.FLOAT}),
        OptionalInput(f"{dequant}_scale2", {d.UINT64, d.FLOAT}),
        *_optional({d.FLOAT, d.BF16}, "quant_scale2", "quant_offset2"),
    ]


class PromptFlashAttention(InferenceAttention):
    """out = softmax(mask(query @ key.T * scale_value + pse_shift)) @ value, for each batch and head.

    `scale_value` is the only scaling: pass 1 / sqrt(D). Query head n reads key head
    n // (num_heads / num_key_value_heads). Keys past `actual_seq_lengths_kv` are ignored, and rows past
    `actual_seq_lengths` give 0; in the packed layouts TND and NTD both hold cumulative ends. A layout such as
    BNSD_BSND names the inputs' and then the output's. The value's heads, and so the output's, may differ in size from
    the key's, as DeepSeek's 128 and 192 do.

    In `atten_mask`, True or 1 hides a score; a float mask adds mask * -10000. Rows and columns past Sq and Skv are
    padding. With d = Skv - Sq by the actual lengths, row i sees key j by `sparse_mode`:

    - 0 without a mask: always.
    - 0 with a mask: where the mask allows and i - pre_tokens <= j <= i + next_tokens. A board only skips whole
      tiles outside that band, so the mask must hide those keys too; here they are always hidden.
    - 1: where the mask allows.
    - 2: j <= i. 3: j <= i + d, the mode for a KV cache. 4: i + d - pre_tokens <= j <= i + d + next_tokens. These three
      take the compressed mask, np.triu(np.ones((2048, 2048), bool), 1), whatever the lengths are.

    A row that sees no key gives 0. If only the mask hides its keys, a board promises that just for `inner_precise` 2
    and 3 (0 is a guess for the others). Softmax is always in float32. With `quant_scale2` the output is int8:
    clip(round(out * quant_scale2 + quant_offset2), -128, 127), ties to even. A cache may hold anything past the
    lengths, but a NaN or infinity that only the mask or the band hides may reach the output, as in PyTorch.
    """

    proto = Proto(
        [
            *(Input(name, _DATA) for name in ("query", "key", "value")),
            OptionalInput("pse_shift", d.HALVES),
            OptionalInput("atten_mask", _MASKS | {d.FLOAT16}),
            *_optional({d.INT64}, "actual_seq_lengths", "actual_seq_lengths_kv"),
            *_scales("deq"),
        ],
        [Output("attention_out", _DATA)],
        [
            Attr("num_heads", d.Int),
            Attr("scale_value", d.Float, 1.0),
            Attr("pre_tokens", d.Int, UNLIMITED),
            Attr("next_tokens", d.Int, 0),
            Attr("input_layout", d.String, "BSH"),
            Attr("num_key_value_heads", d.Int, 0),
            Attr("sparse_mode", d.Int, 0),
            Attr("inner_precise", d.Int, 1),
        ],
    )
    choices = _PREFILL_CHOICES
    int8_scales = ("deq_scale1", "quant_scale1", "deq_scale2")
    refuses = dict.fromkeys(int8_scales, _INT8_QUERY)
    notes = (_SIZE_NOTE, *_PREFILL_NOTES)
    may_decode = False


class IncreFlashAttention(InferenceAttention):
    """The decode step: PromptFlashAttention's formula for one query in each batch, with no sparse mode.

    key and value are lists: one tensor for the whole batch, or one for each batch. `actual_seq_lengths` holds the
    number of valid keys. `num_key_value_heads` defaults to 1, so pass it (or 0) for multi-head attention.

    With `block_table`, token t of batch b is row t % block_size of block block_table[b][t // block_size], in a cache
    of shape [blocks, block_size, Nkv*D], or in layout BNSD also [blocks, Nkv, block_size, D]. An int8 cache is read as
    (cache + antiquant_offset) * antiquant_scale, whose first axis has the key's and then the value's. With
    `kv_padding_size` = p the valid keys are those from Skv - p - length up to Skv - p; a negative p counts as 0.
    """

    proto = Proto(
        [
            Input("query", _DATA),
            DynamicInput("key", _DATA),
            DynamicInput("value", _DATA),
            OptionalInput("pse_shift", d.HALVES),
            OptionalInput("atten_mask", _MASKS),
            OptionalInput("actual_seq_lengths", {d.INT64}),
            *_scales("dequant"),
            *_optional(d.HALVES, "antiquant_scale", "antiquant_offset"),
            OptionalInput("block_table", {d.INT32}),
            OptionalInput("kv_padding_size", {d.INT64}),
        ],
        [Output("attention_out", _DATA)],
        [
            Attr("num_heads", d.Int),
            Attr("scale_value", d.Float, 1.0),
            Attr("input_layout", d.String, "BSH"),
            Attr("num_key_value_heads", d.Int, 1),
            Attr("block_size", d.Int, 0),
            Attr("inner_precise", d.Int, 1),
        ],
    )
    choices = {"input_layout": ("BSH", "BSND", "BNSD"), "inner_precise": range(4)}
    refuses = dict.fromkeys(InferenceAttention.int8_scales, _INT8_QUERY)
    notes = (_SIZE_NOTE, _CACHE_NOTE)
    query_lengths_port, kv_lengths_port = "", "actual_seq_lengths"

    def infer(self, *operands: Any) -> list[TensorType]:
        query = operands[0]
        if query.rank == len(self.input_layout) and differ(query.shape[self.input_layout.index("S")], 1):
            raise ShapeError(
                f"query {query} must have S = 1 in layout {self.input_layout}; use PromptFlashAttention for more"
            )
        return super().infer(*operands)


class FusedInferAttentionScore(InferenceAttention):
    """PromptFlashAttention and IncreFlashAttention in one: a single query in each batch makes it the decode step.

    The scale is named `scale`, both token attributes default to no limit, and the number of valid keys is always
    `actual_seq_lengths_kv`; with a paged cache it is never cumulative. A decode step ignores `actual_seq_lengths`, and
    unless it has `query_rope` also the sparse mode and the token attributes. The exception is a paged cache of three
    axes in layout BSH, of which it sees the last `pre_tokens` keys. A paged cache may also be NZ, which is
    [blocks, Nkv, D/16, block_size, 16], with 32 for int8.

    With `softmax_lse_flag`, `softmax_lse` is the float32 log(sum(exp(scores))) of each row, as [B, N, Sq, 1] or packed
    as [T, N, 1]. A row that sees no key has inf, or -3.4e38 in a decode step. Without the flag it is empty.

    - `query_rope` and `key_rope` are more elements of each head of the query and the key, as in DeepSeek's MLA.
    - `learnable_sink` has one more score for each head, which takes part in the softmax and has no value.
    - The first `actual_shared_prefix_len` tokens of `key_shared_prefix` and `value_shared_prefix` stand before each
      batch's own, also in the mask and in `pse_shift`.
    - `query_padding_size` places the valid rows as `kv_padding_size` does the keys. With either, `sparse_mode` 0
      ignores the token attributes.
    - `key_antiquant_scale`, `value_antiquant_scale` and their offsets replace `antiquant_scale` and its offset. By
      mode they are 0: one number or [Nkv, D]; 1: [B, Skv]; 2: [Nkv]; 3: [B, Nkv, Skv]; 4: [blocks, block_size];
      5: [blocks, Nkv, block_size]. With `antiquant_mode` 1, `antiquant_scale` is [2, B, Skv].
    - `key_rope_antiquant_scale` has no effect, as on a board.
    """

    proto = Proto(
        [
            Input("query", _DATA | d.FLOAT8S),
            DynamicInput("key", _CACHES),
            DynamicInput("value", _CACHES),
            OptionalInput("pse_shift", d.HALVES),
            OptionalInput("atten_mask", _MASKS | {d.FLOAT16}),
            *_optional({d.INT64}, "actual_seq_lengths", "actual_seq_lengths_kv"),
            *_scales("dequant"),
            *_optional(d.FLOATS, "antiquant_scale", "antiquant_offset"),
            OptionalInput("block_table", {d.INT32}),
            *_optional({d.INT64}, "query_padding_size", "kv_padding_size"),
            *_optional(d.FLOATS, "key_antiquant_scale", "key_antiquant_offset"),
            *_optional(d.FLOATS, "value_antiquant_scale", "value_antiquant_offset"),
            *_optional(_DATA, "key_shared_prefix", "value_shared_prefix"),
            OptionalInput("actual_shared_prefix_len", {d.INT64}),
            *_optional(_DATA, "query_rope", "key_rope"),
            OptionalInput("key_rope_antiquant_scale", d.HALVES),
            OptionalInput("dequant_scale_query", {d.FLOAT}),
            OptionalInput("learnable_sink", {d.BF16}),
            *_optional({d.INT64}, "q_start_idx", "kv_start_idx"),
        ],
        [Output("attention_out", _DATA), Output("softmax_lse", {d.FLOAT})],
        [
            Attr("num_heads", d.Int),
            Attr("scale", d.Float, 1.0),
            Attr("pre_tokens", d.Int, 2147483647),
            Attr("next_tokens", d.Int, 2147483647),
            Attr("input_layout", d.String, "BSH"),
            Attr("num_key_value_heads", d.Int, 0),
            Attr("sparse_mode", d.Int, 0),
            Attr("inner_precise", d.Int, 1),
            Attr("block_size", d.Int, 0),
            Attr("antiquant_mode", d.Int, 0),
            Attr("softmax_lse_flag", d.Bool, False),
            Attr("key_antiquant_mode", d.Int, 0),
            Attr("value_antiquant_mode", d.Int, 0),
            Attr("query_quant_mode", d.Int, 0),
            Attr("pse_type", d.Int, 0),
            Attr("out_dtype", d.Int, 0),
        ],
    )
    choices = _PREFILL_CHOICES | {
        "input_layout": (*_LAYOUTS, "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
        "antiquant_mode": range(2),
        "key_antiquant_mode": range(7),
        "value_antiquant_mode": range(7),
    }
    refuses = dict.fromkeys((*InferenceAttention.int8_scales, "dequant_scale_query"), _INT8_QUERY) | dict.fromkeys(
        ("q_start_idx", "kv_start_idx", "pse_type", "out_dtype"), "an A2 lacks it"
    )
    notes = (
        _SIZE_NOTE,
        *_PREFILL_NOTES,
        _CACHE_NOTE,
        "Warns of query_rope, learnable_sink, the key's and value's own scales and the output layouts NBSD and NTD "
        "outside the sizes that an A2 has kernels for, and of a decode step with a window of pre_tokens.",
        "Refuses the antiquant mode 6; key_rope with a list of keys or a quantised cache; and a shared prefix with "
        "packed sequences, pages, padding or scales by token.",
    )

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        dtype, lse = super().result_dtypes(*operands)
        return _TORCH_DTYPES.get(self.out_dtype, dtype) if dtype is d.INT8 else dtype, lse

    def infer(self, *operands: Any) -> list[TensorType]:
        given = self.by_name(operands)
        if (given["key_antiquant_scale"] is None) != (given["value_antiquant_scale"] is None):
            raise OperatorError("key_antiquant_scale and value_antiquant_scale go together; give both or neither")
        return super().infer(*operands)

"""The prototypes of the attention operators, and how each fills in a `AttentionArgs`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Port, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import DynamicInput, Input, OptionalInput, Output
from ge_builder.ops.families.attention import kernel, lowering, rules
from ge_builder.ops.families.attention.call import UNLIMITED, AttentionArgs
from ge_builder.ops.inference.attrs import refusal_of
from ge_builder.ops.inference.rules import differ, require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

_DATA = d.HALVES | {d.INT8}
_CACHES = _DATA | d.FLOAT8S | d.FLOAT4S | d.dtypes("INT4")
_MASKS = d.dtypes("BOOL INT8 UINT8")
_PREFILL_CHOICES = {
    "input_layout": ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND"),
    "sparse_mode": range(5),
    "inner_precise": range(4),
}
_INT8_QUERY = "how a board quantises the steps of attention on an int8 query is not documented"
_SIZE_NOTE = (
    "Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, and query, key and "
    "value, or quant_scale2 and quant_offset2, that don't match."
)
_PREFILL_NOTES = (
    "Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1, "
    "sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one or leaves "
    "keys visible outside the band; and of quant_offset2 when some rows fall wholly outside the band.",
    "Refuses layout TND with a full mask, pse_shift, a paged cache or padding.",
)
_PADDING_NOTE = "Refuses kv_padding_size with a paged cache or a list of keys."


def _optional(allowed: Iterable[DataType], *names: str) -> list[Port]:
    return [OptionalInput(name, allowed) for name in names]


def _scales(dequant: str) -> list[Port]:
    return [
        OptionalInput(f"{dequant}_scale1", {d.UINT64, d.FLOAT}),
        OptionalInput("quant_scale1", {d.FLOAT}),
        OptionalInput(f"{dequant}_scale2", {d.UINT64, d.FLOAT}),
        *_optional({d.FLOAT, d.BF16}, "quant_scale2", "quant_offset2"),
    ]


class _Attention(Op):
    moves = ("key", "value", "atten_mask", "pse_shift")
    int8_scales: ClassVar[Sequence[str]] = ("dequant_scale1", "quant_scale1", "dequant_scale2")
    query_lengths_port, kv_lengths_port = "actual_seq_lengths", "actual_seq_lengths_kv"
    may_decode = True

    # For the operators that lack these attributes.
    sparse_mode = block_size = 0
    pre_tokens = next_tokens = UNLIMITED
    softmax_lse_flag = False

    def _by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {port.name: x for port, x in zip(self.proto.inputs, operands, strict=True)}

    def _call(self, operands: Sequence[Any]) -> AttentionArgs[Any]:
        given = self._by_name(operands)
        keys, values = (x if isinstance(x, tuple | list) else (x,) for x in (given["key"], given["value"]))
        layouts = self.input_layout.split("_")
        return AttentionArgs(
            query=given["query"],
            keys=keys,
            values=values,
            pse_shift=given["pse_shift"],
            mask=given["atten_mask"],
            query_lengths=given.get(self.query_lengths_port),
            kv_lengths=given[self.kv_lengths_port],
            quant_scale=given["quant_scale2"],
            quant_offset=given["quant_offset2"],
            antiquant_scale=given.get("antiquant_scale"),
            antiquant_offset=given.get("antiquant_offset"),
            block_table=given.get("block_table"),
            kv_padding=given.get("kv_padding_size"),
            heads=self.num_heads,
            kv_heads=self.num_key_value_heads or self.num_heads,
            scale=self.scale if "scale" in self.proto.attr else self.scale_value,
            layout=layouts[0],
            output_layout=layouts[-1],
            sparse_mode=self.sparse_mode,
            pre_tokens=self.pre_tokens,
            next_tokens=self.next_tokens,
            inner_precise=self.inner_precise,
            block_size=self.block_size,
            gives_lse=self.softmax_lse_flag,
            may_decode=self.may_decode,
            kv_lengths_name=self.kv_lengths_port,
        )

    def check_attrs(self) -> None:
        heads, kv_heads = self.num_heads, self.num_key_value_heads
        if heads <= 0:
            raise OperatorError(f"num_heads={heads} must be above 0")
        if kv_heads < 0 or heads % (kv_heads or heads):
            raise OperatorError(f"num_key_value_heads={kv_heads} must divide num_heads={heads}, or be 0 for as many")
        if self.pre_tokens + self.next_tokens < 0:
            raise OperatorError(
                f"pre_tokens={self.pre_tokens} and next_tokens={self.next_tokens} leave no key visible; "
                "their sum must not be negative"
            )

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        given = self._by_name(operands)
        dtype = d.FLOAT16 if given["query"].dtype is d.INT8 else given["query"].dtype
        return [dtype if given["quant_scale2"] is None else d.INT8, d.FLOAT][: len(self.proto.outputs)]

    def _check_query(self, operands: Sequence[Any]) -> None:
        given = self._by_name(operands)
        query, scales = given["query"], [name for name in self.int8_scales if given[name] is not None]
        if query.dtype is not d.INT8:
            require_float("query", query)
            if scales:
                raise DTypeError(f"{scales[0]} is only for an int8 query, not for query {query}")
        elif len(scales) < len(self.int8_scales) and given.get("dequant_scale_query") is None:
            raise DTypeError(f"query {query} needs all of {', '.join(self.int8_scales)}")

    def infer(self, *operands: Any) -> list[TensorType]:
        call = self._call(operands)
        self._check_query(operands)
        batch, _, rows, depth = rules.check_heads("query", call.query, call.layout, "num_heads", call.heads)
        if not refusal_of(self):  # a refused input may change what the others must be
            rules.check(call)
        shape = call.query.shape if call.output_layout == call.layout else (batch, rows, call.heads, depth)
        lse = (rows, call.heads, 1) if call.layout == "TND" else (batch, call.heads, rows, 1)
        return list(map(TensorType, self.result_dtypes(*operands), (shape, lse if call.gives_lse else (1,))))

    def limits(self, *operands: Any) -> Iterable[str]:
        return rules.board_limits(self._call(operands))

    def kernel(self, *operands: Any) -> list[Array]:
        out, lse = kernel.attend(self._call(operands), self.results[0].shape)
        return [out, lse if self.softmax_lse_flag else np.zeros(1)][: len(self.results)]

    def lower(self, onnx: Emitter, *operands: Any) -> Sequence[Operand]:
        return lowering.lower(onnx, self._call(operands))[: len(self.results)]


class PromptFlashAttention(_Attention):
    """out = softmax(mask(query @ key.T * scale_value + pse_shift)) @ value, for each batch and head.

    `scale_value` is the only scaling: pass 1 / sqrt(D). Query head n reads key head
    n // (num_heads / num_key_value_heads). Keys past `actual_seq_lengths_kv` are ignored, and rows past
    `actual_seq_lengths` give 0; in layout TND both hold cumulative ends.

    In `atten_mask`, True or 1 hides a score; a float mask adds mask * -10000. With d = Skv - Sq by the actual lengths,
    row i sees key j by `sparse_mode`:

    - 0 without a mask: always.
    - 0 with a mask: where the mask allows and i - pre_tokens <= j <= i + next_tokens. Applying both is a suggested
      reading: a board skips whole tiles outside that band, so the mask should hide them too.
    - 1: where the mask allows.
    - 2: j <= i. 3: j <= i + d, the mode for a KV cache. 4: i + d - pre_tokens <= j <= i + d + next_tokens. These three
      take the compressed mask, np.triu(np.ones((2048, 2048), bool), 1), whatever the lengths are.

    A row that sees no key gives 0 (suggested, for every `inner_precise`), and softmax is always in float32. With
    `quant_scale2` the output is int8: clip(round(out * quant_scale2 + quant_offset2), -128, 127), ties to even.
    A cache may hold anything past the lengths, but a NaN or infinity that only the mask or the band hides may reach
    the output, as in PyTorch.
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


class IncreFlashAttention(_Attention):
    """The decode step: PromptFlashAttention's formula for one query in each batch, with no sparse mode.

    key and value are lists: one tensor for the whole batch, or one for each batch. `actual_seq_lengths` holds the
    number of valid keys. `num_key_value_heads` defaults to 1, so pass it (or 0) for multi-head attention.

    With `block_table`, token t of batch b is row t % block_size of block block_table[b][t // block_size], in a cache
    of shape [blocks, block_size, Nkv*D], or in layout BNSD also [blocks, Nkv, block_size, D]. An int8 cache is read as
    (cache + antiquant_offset) * antiquant_scale, whose first axis has the key's and then the value's. With
    `kv_padding_size` = p the valid keys are those from Skv - p - length up to Skv - p (the exact bounds are a guess).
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
    refuses = dict.fromkeys(_Attention.int8_scales, _INT8_QUERY)
    notes = (_SIZE_NOTE, _PADDING_NOTE)
    query_lengths_port, kv_lengths_port = "", "actual_seq_lengths"

    def infer(self, *operands: Any) -> list[TensorType]:
        query = operands[0]
        if query.rank == len(self.input_layout) and differ(query.shape[self.input_layout.index("S")], 1):
            raise ShapeError(
                f"query {query} must have S = 1 in layout {self.input_layout}; use PromptFlashAttention for more"
            )
        return super().infer(*operands)


class FusedInferAttentionScore(_Attention):
    """PromptFlashAttention and IncreFlashAttention in one: a single query in each batch makes it the decode step.

    The scale is named `scale`, both token attributes default to no limit, and the number of valid keys is always
    `actual_seq_lengths_kv`. With `softmax_lse_flag`, `softmax_lse` is the float32 log(sum(exp(scores))) of each row, as
    [B, N, Sq, 1] or in layout TND [T, N, 1], and -inf for a row that sees no key (a guess); without it, it is [0].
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
    choices = _PREFILL_CHOICES
    refuses = dict.fromkeys(_Attention.int8_scales, _INT8_QUERY) | dict.fromkeys(
        (
            "query_padding_size",
            "key_antiquant_scale",
            "key_antiquant_offset",
            "value_antiquant_scale",
            "value_antiquant_offset",
            "key_shared_prefix",
            "value_shared_prefix",
            "actual_shared_prefix_len",
            "query_rope",
            "key_rope",
            "key_rope_antiquant_scale",
            "dequant_scale_query",
            "learnable_sink",
            "q_start_idx",
            "kv_start_idx",
            "antiquant_mode",
            "key_antiquant_mode",
            "value_antiquant_mode",
            "query_quant_mode",
            "pse_type",
            "out_dtype",
        ),
        "the meaning is not documented",
    )
    notes = (_SIZE_NOTE, *_PREFILL_NOTES, _PADDING_NOTE)

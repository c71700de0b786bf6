# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `attention`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


@_several_outputs
class FusedInferAttentionScoreOutput(_NamedTuple):
    """The outputs of `FusedInferAttentionScore`."""

    attention_out: TensorHolder
    softmax_lse: TensorHolder


def FusedInferAttentionScore(
    query: TensorLike,
    key: _Sequence[TensorLike],
    value: _Sequence[TensorLike],
    pse_shift: TensorLike | None = None,
    atten_mask: TensorLike | None = None,
    actual_seq_lengths: TensorLike | None = None,
    actual_seq_lengths_kv: TensorLike | None = None,
    dequant_scale1: TensorLike | None = None,
    quant_scale1: TensorLike | None = None,
    dequant_scale2: TensorLike | None = None,
    quant_scale2: TensorLike | None = None,
    quant_offset2: TensorLike | None = None,
    antiquant_scale: TensorLike | None = None,
    antiquant_offset: TensorLike | None = None,
    block_table: TensorLike | None = None,
    query_padding_size: TensorLike | None = None,
    kv_padding_size: TensorLike | None = None,
    key_antiquant_scale: TensorLike | None = None,
    key_antiquant_offset: TensorLike | None = None,
    value_antiquant_scale: TensorLike | None = None,
    value_antiquant_offset: TensorLike | None = None,
    key_shared_prefix: TensorLike | None = None,
    value_shared_prefix: TensorLike | None = None,
    actual_shared_prefix_len: TensorLike | None = None,
    query_rope: TensorLike | None = None,
    key_rope: TensorLike | None = None,
    key_rope_antiquant_scale: TensorLike | None = None,
    dequant_scale_query: TensorLike | None = None,
    learnable_sink: TensorLike | None = None,
    q_start_idx: TensorLike | None = None,
    kv_start_idx: TensorLike | None = None,
    *,
    num_heads: int,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 1,
    block_size: int = 0,
    antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    query_quant_mode: int = 0,
    pse_type: int = 0,
    out_dtype: int = 0,
) -> FusedInferAttentionScoreOutput:
    """PromptFlashAttention and IncreFlashAttention in one: a single query in each batch makes it the decode step.

    The scale is named `scale`, both token attributes default to no limit, and the number of valid keys is always
    `actual_seq_lengths_kv`. With `softmax_lse_flag`, `softmax_lse` is the float32 log(sum(exp(scores))) of each row, as
    [B, N, Sq, 1] or in layout TND [T, N, 1], and -inf for a row that sees no key (a guess); without it, it is [0].

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, and query, key
      and value, or quant_scale2 and quant_offset2, that don't match.
    - Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1,
      sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one or leaves
      keys visible outside the band; and of quant_offset2 when some rows fall wholly outside the band.
    - Refuses layout TND with a full mask, pse_shift, a paged cache or padding.
    - Refuses kv_padding_size with a paged cache or a list of keys.
    - `dequant_scale1`, `quant_scale1`, `dequant_scale2` are refused on the CPU: how a board quantises the steps of
      attention on an int8 query is not documented.
    - `query_padding_size`, `key_antiquant_scale`, `key_antiquant_offset`, `value_antiquant_scale`,
      `value_antiquant_offset`, `key_shared_prefix`, `value_shared_prefix`, `actual_shared_prefix_len`,
      `query_rope`, `key_rope`, `key_rope_antiquant_scale`, `dequant_scale_query`, `learnable_sink`, `q_start_idx`,
      `kv_start_idx`, `antiquant_mode`, `key_antiquant_mode`, `value_antiquant_mode`, `query_quant_mode`,
      `pse_type`, `out_dtype` are refused on the CPU: the meaning is not documented.
    """
    return FusedInferAttentionScoreOutput(*_call(_prototype("FusedInferAttentionScore"), (query, key, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2, antiquant_scale, antiquant_offset, block_table, query_padding_size, kv_padding_size, key_antiquant_scale, key_antiquant_offset, value_antiquant_scale, value_antiquant_offset, key_shared_prefix, value_shared_prefix, actual_shared_prefix_len, query_rope, key_rope, key_rope_antiquant_scale, dequant_scale_query, learnable_sink, q_start_idx, kv_start_idx), {"num_heads": num_heads, "scale": scale, "pre_tokens": pre_tokens, "next_tokens": next_tokens, "input_layout": input_layout, "num_key_value_heads": num_key_value_heads, "sparse_mode": sparse_mode, "inner_precise": inner_precise, "block_size": block_size, "antiquant_mode": antiquant_mode, "softmax_lse_flag": softmax_lse_flag, "key_antiquant_mode": key_antiquant_mode, "value_antiquant_mode": value_antiquant_mode, "query_quant_mode": query_quant_mode, "pse_type": pse_type, "out_dtype": out_dtype}))


def IncreFlashAttention(
    query: TensorLike,
    key: _Sequence[TensorLike],
    value: _Sequence[TensorLike],
    pse_shift: TensorLike | None = None,
    atten_mask: TensorLike | None = None,
    actual_seq_lengths: TensorLike | None = None,
    dequant_scale1: TensorLike | None = None,
    quant_scale1: TensorLike | None = None,
    dequant_scale2: TensorLike | None = None,
    quant_scale2: TensorLike | None = None,
    quant_offset2: TensorLike | None = None,
    antiquant_scale: TensorLike | None = None,
    antiquant_offset: TensorLike | None = None,
    block_table: TensorLike | None = None,
    kv_padding_size: TensorLike | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 1,
    block_size: int = 0,
    inner_precise: int = 1,
) -> TensorHolder:
    """The decode step: PromptFlashAttention's formula for one query in each batch, with no sparse mode.

    key and value are lists: one tensor for the whole batch, or one for each batch. `actual_seq_lengths` holds the
    number of valid keys. `num_key_value_heads` defaults to 1, so pass it (or 0) for multi-head attention.

    With `block_table`, token t of batch b is row t % block_size of block block_table[b][t // block_size], in a cache
    of shape [blocks, block_size, Nkv*D], or in layout BNSD also [blocks, Nkv, block_size, D]. An int8 cache is read as
    (cache + antiquant_offset) * antiquant_scale, whose first axis has the key's and then the value's. With
    `kv_padding_size` = p the valid keys are those from Skv - p - length up to Skv - p (the exact bounds are a guess).

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, and query, key
      and value, or quant_scale2 and quant_offset2, that don't match.
    - Refuses kv_padding_size with a paged cache or a list of keys.
    - `dequant_scale1`, `quant_scale1`, `dequant_scale2` are refused on the CPU: how a board quantises the steps of
      attention on an int8 query is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("IncreFlashAttention"), (query, key, value, pse_shift, atten_mask, actual_seq_lengths, dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2, antiquant_scale, antiquant_offset, block_table, kv_padding_size), {"num_heads": num_heads, "scale_value": scale_value, "input_layout": input_layout, "num_key_value_heads": num_key_value_heads, "block_size": block_size, "inner_precise": inner_precise}))


def PromptFlashAttention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    pse_shift: TensorLike | None = None,
    atten_mask: TensorLike | None = None,
    actual_seq_lengths: TensorLike | None = None,
    actual_seq_lengths_kv: TensorLike | None = None,
    deq_scale1: TensorLike | None = None,
    quant_scale1: TensorLike | None = None,
    deq_scale2: TensorLike | None = None,
    quant_scale2: TensorLike | None = None,
    quant_offset2: TensorLike | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    pre_tokens: int = 214748647,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 1,
) -> TensorHolder:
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

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, and query, key
      and value, or quant_scale2 and quant_offset2, that don't match.
    - Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1,
      sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one or leaves
      keys visible outside the band; and of quant_offset2 when some rows fall wholly outside the band.
    - Refuses layout TND with a full mask, pse_shift, a paged cache or padding.
    - `deq_scale1`, `quant_scale1`, `deq_scale2` are refused on the CPU: how a board quantises the steps of
      attention on an int8 query is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("PromptFlashAttention"), (query, key, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2), {"num_heads": num_heads, "scale_value": scale_value, "pre_tokens": pre_tokens, "next_tokens": next_tokens, "input_layout": input_layout, "num_key_value_heads": num_key_value_heads, "sparse_mode": sparse_mode, "inner_precise": inner_precise}))

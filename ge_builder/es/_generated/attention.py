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
class AttentionUpdateOutput(_NamedTuple):
    """The outputs of `AttentionUpdate`."""

    output: TensorHolder
    lse_m: TensorHolder


def AttentionUpdate(
    lse: _Sequence[TensorLike],
    go: _Sequence[TensorLike],
    *,
    update_type: int,
    sp: int | None = None,
) -> AttentionUpdateOutput:
    """Merge `sp` attentions over parts of the keys: output = sum(go[i] * exp(lse[i] - lse_m)).

    There lse_m = log(sum(exp(lse[i]))), which a board returns only if `update_type` is 1. Each lse is [T] and each go
    [T, D]. An lse of inf marks a part with no key, as FusedInferAttentionScore writes it, and counts as -inf. A row
    that no part has a key for gives NaN, as the formula does.

    - Warns of more than 16 parts, of a D that is no multiple of 8 up to 512, and of a go without two axes.
    """
    return AttentionUpdateOutput(*_call(_prototype("AttentionUpdate"), (lse, go), {"update_type": update_type, "sp": sp}))


@_several_outputs
class FlashAttentionScoreOutput(_NamedTuple):
    """The outputs of `FlashAttentionScore`."""

    softmax_max: TensorHolder
    softmax_sum: TensorHolder
    softmax_out: TensorHolder
    attention_out: TensorHolder


def FlashAttentionScore(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    real_shift: TensorLike | None = None,
    drop_mask: TensorLike | None = None,
    padding_mask: TensorLike | None = None,
    atten_mask: TensorLike | None = None,
    prefix: TensorLike | None = None,
    actual_seq_qlen: TensorLike | None = None,
    actual_seq_kvlen: TensorLike | None = None,
    q_start_idx: TensorLike | None = None,
    kv_start_idx: TensorLike | None = None,
    d_scale_q: TensorLike | None = None,
    d_scale_k: TensorLike | None = None,
    d_scale_v: TensorLike | None = None,
    query_rope: TensorLike | None = None,
    key_rope: TensorLike | None = None,
    sink: TensorLike | None = None,
    p_scale: TensorLike | None = None,
    *,
    head_num: int,
    input_layout: str,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    sparse_mode: int = 0,
    pse_type: int = 1,
    seed: int = 0,
    offset: int = 0,
    out_dtype: int = 0,
    softmax_out_layout: str = "",
) -> FlashAttentionScoreOutput:
    """PromptFlashAttention's formula as training uses it; the number of key heads follows from the key's shape.

    `real_shift` is [B or 1, N, Sq or 1, Skv]. With `pse_type` 1 it is added before the scaling, and with 0 after it.
    `atten_mask` may differ by head. `actual_seq_qlen` and `actual_seq_kvlen` are read only in layout TND. `sparse_mode`
    5 (with a full mask) and 6 (with the compressed one of [3072, 2048]) are mode 3 in which every row also sees the
    first `prefix[b]` keys. `query_rope`, `key_rope` and `sink` are as in FusedInferAttentionScore.

    `softmax_max` and `softmax_sum` are each row's largest score and its sum of exp(score - max), repeated 8 times, as
    [B, N, Sq, 8]. In layout TND their shape is [T, N, 8], but each sequence's part lies head by head unless
    `softmax_out_layout` is "same_as_input". A row that sees no key has -inf and 0 (a guess). `softmax_out` is empty.

    - Warns of more than 256 heads, heads larger than 512, a value's larger than the key's, and of a constant mask
      as PromptFlashAttention does.
    - Refuses `sparse_mode` 7 and 8, the generated biases of `pse_type` 2 and 3, and `real_shift` in layout TND.
    - `keep_prob`, `drop_mask` are refused on the CPU: dropout is random.
    - `d_scale_q`, `d_scale_k`, `d_scale_v`, `p_scale` are refused on the CPU: an A2 has no float8 attention.
    - `padding_mask` is refused on the CPU: a board's kernels don't read it.
    """
    return FlashAttentionScoreOutput(*_call(_prototype("FlashAttentionScore"), (query, key, value, real_shift, drop_mask, padding_mask, atten_mask, prefix, actual_seq_qlen, actual_seq_kvlen, q_start_idx, kv_start_idx, d_scale_q, d_scale_k, d_scale_v, query_rope, key_rope, sink, p_scale), {"head_num": head_num, "input_layout": input_layout, "scale_value": scale_value, "keep_prob": keep_prob, "pre_tockens": pre_tockens, "next_tockens": next_tockens, "inner_precise": inner_precise, "sparse_mode": sparse_mode, "pse_type": pse_type, "seed": seed, "offset": offset, "out_dtype": out_dtype, "softmax_out_layout": softmax_out_layout}))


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

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, a batch above
      65536 (128 if a head is no multiple of 32 bytes), heads of key and value that differ unless they are 192 and
      128, and of query, key and value, or quant_scale2 and quant_offset2, that don't match.
    - Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1,
      sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one, leaves
      keys visible outside the band or hides a whole row; of quant_offset2 when some rows fall wholly outside the
      band; and of packed sequences with a full mask, sparse_mode 2 or heads other than 128 or 192.
    - Refuses packed sequences with pse_shift or padding.
    - Warns of a block_size above 512 or of no multiple of 32 bytes, and of padding that is ignored.
    - Warns of query_rope, learnable_sink, the key's and value's own scales and the output layouts NBSD and NTD
      outside the sizes that an A2 has kernels for, and of a decode step with a window of pre_tokens.
    - Refuses the antiquant mode 6; key_rope with a list of keys or a quantised cache; and a shared prefix with
      packed sequences, pages, padding or scales by token.
    - `dequant_scale1`, `quant_scale1`, `dequant_scale2`, `dequant_scale_query` are refused on the CPU: with a
      quantised query a board rounds the softmax's weights tile by tile, so its tiling sets the result.
    - `q_start_idx`, `kv_start_idx`, `pse_type`, `out_dtype` are refused on the CPU: an A2 lacks it.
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
    `kv_padding_size` = p the valid keys are those from Skv - p - length up to Skv - p; a negative p counts as 0.

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, a batch above
      65536 (128 if a head is no multiple of 32 bytes), heads of key and value that differ unless they are 192 and
      128, and of query, key and value, or quant_scale2 and quant_offset2, that don't match.
    - Warns of a block_size above 512 or of no multiple of 32 bytes, and of padding that is ignored.
    - `dequant_scale1`, `quant_scale1`, `dequant_scale2` are refused on the CPU: with a quantised query a board
      rounds the softmax's weights tile by tile, so its tiling sets the result.
    """
    return _cast(TensorHolder, _call(_prototype("IncreFlashAttention"), (query, key, value, pse_shift, atten_mask, actual_seq_lengths, dequant_scale1, quant_scale1, dequant_scale2, quant_scale2, quant_offset2, antiquant_scale, antiquant_offset, block_table, kv_padding_size), {"num_heads": num_heads, "scale_value": scale_value, "input_layout": input_layout, "num_key_value_heads": num_key_value_heads, "block_size": block_size, "inner_precise": inner_precise}))


@_several_outputs
class MlaPrologOutput(_NamedTuple):
    """The outputs of `MlaProlog`."""

    query: TensorHolder
    query_rope: TensorHolder
    ref_kv_cache: TensorHolder
    ref_kr_cache: TensorHolder


def MlaProlog(
    token_x: TensorLike,
    weight_dq: TensorLike,
    weight_uq_qr: TensorLike,
    weight_uk: TensorLike,
    weight_dkv_kr: TensorLike,
    rmsnorm_gamma_cq: TensorLike,
    rmsnorm_gamma_ckv: TensorLike,
    rope_sin: TensorLike,
    rope_cos: TensorLike,
    cache_index: TensorLike,
    kv_cache: TensorLike,
    kr_cache: TensorLike,
    dequant_scale_x: TensorLike | None = None,
    dequant_scale_w_dq: TensorLike | None = None,
    dequant_scale_w_uq_qr: TensorLike | None = None,
    dequant_scale_w_dkv_kr: TensorLike | None = None,
    quant_scale_ckv: TensorLike | None = None,
    quant_scale_ckr: TensorLike | None = None,
    smooth_scales_cq: TensorLike | None = None,
    *,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
) -> MlaPrologOutput:
    """The query of DeepSeek's latent attention, and the write of its two paged caches in place.

    token_x is [T, He] or [B, S, He]. With c = RmsNorm(token_x @ weight_dq), each of the N heads of c @ weight_uq_qr has
    D and then Dr elements. `query` is the first D times that head's [D, Hckv] of weight_uk, and `query_rope` is
    InterleaveRope of the others. token_x @ weight_dkv_kr has Hckv and then Dr elements: the RmsNorm of the first goes
    into `kv_cache`, and InterleaveRope of the others into `kr_cache`, at the slots `cache_index`. A negative slot is
    skipped. The caches are [blocks, block_size, 1, Hckv or Dr]; with `cache_mode` "PA_NZ" each block's memory is
    [Hckv/w, block_size, w], where w elements are 32 bytes.

    An int8 token_x has a scale for each token, and an int8 weight one for each column. Before an int8 weight_uq_qr, c
    goes through DynamicQuant with `smooth_scales_cq`. An int8 cache stores round(x * scale). The steps stay in float32
    here, and a board rounds to bfloat16 between them.

    - Warns of sizes other than DeepSeek's: He of 7168, 7680 or 6144, Hcq 1536, Hckv 512, D 128, Dr 64, N a power of
      two up to 128, S up to 16, and blocks of 16 or 128.
    """
    return MlaPrologOutput(*_call(_prototype("MlaProlog"), (token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos, cache_index, kv_cache, kr_cache, dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq), {"rmsnorm_epsilon_cq": rmsnorm_epsilon_cq, "rmsnorm_epsilon_ckv": rmsnorm_epsilon_ckv, "cache_mode": cache_mode}))


@_several_outputs
class MlaPrologV2Output(_NamedTuple):
    """The outputs of `MlaPrologV2`."""

    query: TensorHolder
    query_rope: TensorHolder
    ref_kv_cache: TensorHolder
    ref_kr_cache: TensorHolder
    dequant_scale_q_nope: TensorHolder


def MlaPrologV2(
    token_x: TensorLike,
    weight_dq: TensorLike,
    weight_uq_qr: TensorLike,
    weight_uk: TensorLike,
    weight_dkv_kr: TensorLike,
    rmsnorm_gamma_cq: TensorLike,
    rmsnorm_gamma_ckv: TensorLike,
    rope_sin: TensorLike,
    rope_cos: TensorLike,
    cache_index: TensorLike,
    kv_cache: TensorLike,
    kr_cache: TensorLike,
    dequant_scale_x: TensorLike | None = None,
    dequant_scale_w_dq: TensorLike | None = None,
    dequant_scale_w_uq_qr: TensorLike | None = None,
    dequant_scale_w_dkv_kr: TensorLike | None = None,
    quant_scale_ckv: TensorLike | None = None,
    quant_scale_ckr: TensorLike | None = None,
    smooth_scales_cq: TensorLike | None = None,
    *,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
) -> MlaPrologV2Output:
    """MlaProlog that also quantises the query, if token_x and `kv_cache` are int8.

    The cache then has one scale, the first of `quant_scale_ckv`. `query` and `dequant_scale_q_nope`, which is
    [T, N, 1], are DynamicQuant of each head, and `query_rope` is multiplied by quant_scale_ckv / dequant_scale_q_nope.
    Otherwise `dequant_scale_q_nope` holds one 0.

    - Warns of sizes other than DeepSeek's: He of 7168, 7680 or 6144, Hcq 1536, Hckv 512, D 128, Dr 64, N a power of
      two up to 128, S up to 16, and blocks of 16 or 128.
    """
    return MlaPrologV2Output(*_call(_prototype("MlaPrologV2"), (token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos, cache_index, kv_cache, kr_cache, dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq), {"rmsnorm_epsilon_cq": rmsnorm_epsilon_cq, "rmsnorm_epsilon_ckv": rmsnorm_epsilon_ckv, "cache_mode": cache_mode}))


@_several_outputs
class MlaPrologV3Output(_NamedTuple):
    """The outputs of `MlaPrologV3`."""

    query: TensorHolder
    query_rope: TensorHolder
    ref_kv_cache: TensorHolder
    ref_kr_cache: TensorHolder
    dequant_scale_q_nope: TensorHolder
    query_norm: TensorHolder
    dequant_scale_q_norm: TensorHolder


def MlaPrologV3(
    token_x: TensorLike,
    weight_dq: TensorLike,
    weight_uq_qr: TensorLike,
    weight_uk: TensorLike,
    weight_dkv_kr: TensorLike,
    rmsnorm_gamma_cq: TensorLike,
    rmsnorm_gamma_ckv: TensorLike,
    rope_sin: TensorLike,
    rope_cos: TensorLike,
    kv_cache: TensorLike,
    kr_cache: TensorLike,
    cache_index: TensorLike | None = None,
    dequant_scale_x: TensorLike | None = None,
    dequant_scale_w_dq: TensorLike | None = None,
    dequant_scale_w_uq_qr: TensorLike | None = None,
    dequant_scale_w_dkv_kr: TensorLike | None = None,
    quant_scale_ckv: TensorLike | None = None,
    quant_scale_ckr: TensorLike | None = None,
    smooth_scales_cq: TensorLike | None = None,
    actual_seq_len: TensorLike | None = None,
    k_nope_clip_alpha: TensorLike | None = None,
    *,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
) -> MlaPrologV3Output:
    """MlaPrologV2 in which c is multiplied by `qc_qr_scale`, and what goes into `kv_cache` by `kc_scale`.

    The operands' dtypes decide what is quantised; the three `_quant_mode` attributes only restate that. With
    `query_norm_flag`, `query_norm` is c, and `dequant_scale_q_norm` its scales of [T, 1] if it is quantised; otherwise
    they hold one 0. With `cache_mode` "BSND" or "TND" the caches have a row for each token, and need no `cache_index`.

    - Warns of sizes other than DeepSeek's: He of 7168, 7680 or 6144, Hcq 1536, Hckv 512, D 128, Dr 64, N a power of
      two up to 128, S up to 16, and blocks of 16 or 128.
    - Refuses `kv_cache_quant_mode` 3, which quantises by tile, and the PA_BLK cache modes.
    - `k_nope_clip_alpha`, `ckvkr_repo_mode`, `quant_scale_repo_mode` are refused on the CPU: quantising by tile is
      not implemented.
    """
    return MlaPrologV3Output(*_call(_prototype("MlaPrologV3"), (token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos, kv_cache, kr_cache, cache_index, dequant_scale_x, dequant_scale_w_dq, dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr, quant_scale_ckv, quant_scale_ckr, smooth_scales_cq, actual_seq_len, k_nope_clip_alpha), {"rmsnorm_epsilon_cq": rmsnorm_epsilon_cq, "rmsnorm_epsilon_ckv": rmsnorm_epsilon_ckv, "cache_mode": cache_mode, "query_norm_flag": query_norm_flag, "weight_quant_mode": weight_quant_mode, "kv_cache_quant_mode": kv_cache_quant_mode, "query_quant_mode": query_quant_mode, "ckvkr_repo_mode": ckvkr_repo_mode, "quant_scale_repo_mode": quant_scale_repo_mode, "tile_size": tile_size, "qc_qr_scale": qc_qr_scale, "kc_scale": kc_scale}))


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

    - Warns of more than 256 heads, heads larger than 512, more than 64 query heads to a key head, a batch above
      65536 (128 if a head is no multiple of 32 bytes), heads of key and value that differ unless they are 192 and
      128, and of query, key and value, or quant_scale2 and quant_offset2, that don't match.
    - Warns of a float16 mask with bfloat16 inputs, pse_shift, an int8 output, inner_precise other than 1,
      sparse_mode 2 to 4 or a decode step; of a constant mask that is additive, is a wrong compressed one, leaves
      keys visible outside the band or hides a whole row; of quant_offset2 when some rows fall wholly outside the
      band; and of packed sequences with a full mask, sparse_mode 2 or heads other than 128 or 192.
    - Refuses packed sequences with pse_shift or padding.
    - `deq_scale1`, `quant_scale1`, `deq_scale2` are refused on the CPU: with a quantised query a board rounds the
      softmax's weights tile by tile, so its tiling sets the result.
    """
    return _cast(TensorHolder, _call(_prototype("PromptFlashAttention"), (query, key, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2), {"num_heads": num_heads, "scale_value": scale_value, "pre_tokens": pre_tokens, "next_tokens": next_tokens, "input_layout": input_layout, "num_key_value_heads": num_key_value_heads, "sparse_mode": sparse_mode, "inner_precise": inner_precise}))


@_several_outputs
class RecurrentGatedDeltaRuleOutput(_NamedTuple):
    """The outputs of `RecurrentGatedDeltaRule`."""

    out: TensorHolder
    ref_state: TensorHolder


def RecurrentGatedDeltaRule(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    beta: TensorLike,
    state: TensorLike,
    actual_seq_lengths: TensorLike,
    ssm_state_indices: TensorLike,
    g: TensorLike | None = None,
    gk: TensorLike | None = None,
    num_accepted_tokens: TensorLike | None = None,
    *,
    scale_value: float = 1.0,
) -> RecurrentGatedDeltaRuleOutput:
    """For each token and value head: S = S * exp(g) * exp(gk); S += beta * outer(v - S @ k, k); out = S @ q * scale.

    query and key are [T, Nk, Dk], value [T, Nv, Dv], beta and g [T, Nv] and gk [T, Nv, Dk]. Value head n reads key head
    n // (Nv / Nk). The sequences lie end to end, with the lengths `actual_seq_lengths`. `state` is [slots, Nv, Dv, Dk]
    and is written in place: S after token t goes to the slot ssm_state_indices[t]. A sequence starts from the slot of
    its first token, or of the last of its `num_accepted_tokens`. Tokens past the last sequence give 0 (a guess).

    - Warns of more than 256 heads, of heads larger than 256 and of a sequence of more than 8 tokens.
    """
    return RecurrentGatedDeltaRuleOutput(*_call(_prototype("RecurrentGatedDeltaRule"), (query, key, value, beta, state, actual_seq_lengths, ssm_state_indices, g, gk, num_accepted_tokens), {"scale_value": scale_value}))

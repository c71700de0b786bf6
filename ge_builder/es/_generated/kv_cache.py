# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `kv_cache`."""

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
class DequantRopeQuantKvcacheOutput(_NamedTuple):
    """The outputs of `DequantRopeQuantKvcache`."""

    q: TensorHolder
    k: TensorHolder
    v: TensorHolder
    ref_k_cache: TensorHolder
    ref_v_cache: TensorHolder


def DequantRopeQuantKvcache(
    x: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    k_cache: TensorLike,
    v_cache: TensorLike,
    indices: TensorLike,
    scale_k: TensorLike,
    scale_v: TensorLike,
    offset_k: TensorLike | None = None,
    offset_v: TensorLike | None = None,
    weight_scale: TensorLike | None = None,
    activation_scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    size_splits: _Ints,
    quant_mode: str = "static",
    layout: str = "BSND",
    kv_output: bool = False,
    cache_mode: str = "contiguous",
) -> DequantRopeQuantKvcacheOutput:
    """Split a fused QKV by `size_splits`, rotate the query and the key, and write the key and value into int8 caches.

    x is [B, S, H] or [B, H]. If it is int32, it becomes x * weight_scale * activation_scale first; an int32 bias is
    added before that and any other after it. The rotation is RotaryMul's, with one row of cos and sin for each token.
    The caches are [C, positions, Nkv, D], and store round(x / scale + offset). With `cache_mode` "contiguous", batch b
    goes into row b from position indices[b] on; with "page", each token has a slot. q is [B, S, Nq, D] or [B, Nq, D],
    in the dtype of cos. k and v are alike with `kv_output`, and otherwise empty.

    - Warns of an H above 4096 or that is no multiple of 64.
    """
    return DequantRopeQuantKvcacheOutput(*_call(_prototype("DequantRopeQuantKvcache"), (x, cos, sin, k_cache, v_cache, indices, scale_k, scale_v, offset_k, offset_v, weight_scale, activation_scale, bias), {"size_splits": size_splits, "quant_mode": quant_mode, "layout": layout, "kv_output": kv_output, "cache_mode": cache_mode}))


@_several_outputs
class KvRmsNormRopeCacheOutput(_NamedTuple):
    """The outputs of `KvRmsNormRopeCache`."""

    ref_k_cache: TensorHolder
    ref_ckv_cache: TensorHolder
    k_rope: TensorHolder
    c_kv: TensorHolder


def KvRmsNormRopeCache(
    kv: TensorLike,
    gamma: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    index: TensorLike,
    k_cache: TensorLike,
    ckv_cache: TensorLike,
    k_rope_scale: TensorLike | None = None,
    c_kv_scale: TensorLike | None = None,
    k_rope_offset: TensorLike | None = None,
    c_kv_offset: TensorLike | None = None,
    v: TensorLike | None = None,
    *,
    epsilon: float = 1e-05,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> KvRmsNormRopeCacheOutput:
    """Normalise and rotate DeepSeek's compressed key, and write it into two caches in place.

    kv is [B, N, S, Dv + Dk]. `c_kv` is the RmsNorm of its first Dv elements, which gamma has, and goes into
    `ckv_cache`. `k_rope` is InterleaveRope of the others, and goes into `k_cache`. With `v`, all of kv is normalised,
    `k_rope` is that with as many first elements rotated as cos has, and `c_kv` is v. A cache with a scale stores
    round(x * scale + offset). A board fills `k_rope` and `c_kv` only with `is_output_kv`, and in mode "Norm" only
    with v and a scale.

    With `cache_mode` "Norm" the caches are [B, N, positions, D], and index is [B, S]. In the other modes they are
    [blocks, block_size, N, D]. "PA" and "PA_BNSD" have a slot for each token. "PA_BLK_BNSD" has one for each block_size
    tokens of a batch, which fill that slot's block. "PA_NZ" and "PA_BLK_NZ" are alike, but each block's memory is
    [N*D/w, block_size, w], where w elements are 32 bytes. A negative index is skipped.

    - Warns of what an A2 refuses: float32, sizes other than N = 1, Dv = 512 and Dk = 64 (with v: 192, 128 and 64),
      blocks that are no multiple of 32 bytes, and without v scales in mode "Norm". There it ignores the offsets.
    """
    return KvRmsNormRopeCacheOutput(*_call(_prototype("KvRmsNormRopeCache"), (kv, gamma, cos, sin, index, k_cache, ckv_cache, k_rope_scale, c_kv_scale, k_rope_offset, c_kv_offset, v), {"epsilon": epsilon, "cache_mode": cache_mode, "is_output_kv": is_output_kv}))


@_several_outputs
class QkvRmsNormRopeCacheOutput(_NamedTuple):
    """The outputs of `QkvRmsNormRopeCache`."""

    ref_q_out: TensorHolder
    ref_k_cache: TensorHolder
    ref_v_cache: TensorHolder
    q_out_before_quant: TensorHolder
    k_out_before_quant: TensorHolder
    v_out_before_quant: TensorHolder


def QkvRmsNormRopeCache(
    qkv: TensorLike,
    q_gamma: TensorLike,
    k_gamma: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    index: TensorLike,
    q_out: TensorLike,
    k_cache: TensorLike,
    v_cache: TensorLike,
    k_scale: TensorLike | None = None,
    v_scale: TensorLike | None = None,
    k_offset: TensorLike | None = None,
    v_offset: TensorLike | None = None,
    *,
    qkv_size: _Ints,
    head_nums: _Ints,
    epsilon: float = 1e-06,
    cache_mode: str = "PA_NZ",
    is_output_qkv: bool = False,
) -> QkvRmsNormRopeCacheOutput:
    """Split a fused QKV, normalise and rotate each head of the query and the key, and write all three in place.

    qkv is [B*S, (Nq + Nk + Nv) * D], as `qkv_size` = [B, S, Nq + Nk + Nv, D] and `head_nums` = [Nq, Nk, Nv] state. The
    norm is RmsNorm and the rotation RotaryMul, with cos and sin of [B*S, D]. The query goes into `q_out`. The key and
    the value go to the slots `index` of caches of [blocks, N*D/w, block_size, w], where w elements are 32 bytes; a
    negative slot is skipped. A cache with a scale stores round(x / scale + offset). With `is_output_qkv` the last three
    outputs are the query, the key and the value before that, and otherwise they are empty.

    - Warns of a block that is no multiple of 32 bytes.
    """
    return QkvRmsNormRopeCacheOutput(*_call(_prototype("QkvRmsNormRopeCache"), (qkv, q_gamma, k_gamma, cos, sin, index, q_out, k_cache, v_cache, k_scale, v_scale, k_offset, v_offset), {"qkv_size": qkv_size, "head_nums": head_nums, "epsilon": epsilon, "cache_mode": cache_mode, "is_output_qkv": is_output_qkv}))


def QuantUpdateScatter(
    var: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    quant_scales: TensorLike,
    quant_zero_points: TensorLike | None = None,
    *,
    reduce: str,
    axis: int = -2,
    quant_axis: int = -1,
    reciprocal_scale: bool = False,
    round_mode: str = "rint",
) -> TensorHolder:
    """Scatter of round(updates / quant_scales + quant_zero_points) into a quantised cache.

    There is a scale and a zero point for each element of the last axis. With `reciprocal_scale` the scales multiply.
    Integers are rounded half to even and clipped.

    - Warns of a float8 cache, and of a last axis that is no multiple of 32 bytes, which an A2 refuses.
    - Warns of more than 8 axes.
    - `round_mode` is refused on the CPU: the other modes are for hifloat8.
    """
    return _cast(TensorHolder, _call(_prototype("QuantUpdateScatter"), (var, indices, updates, quant_scales, quant_zero_points), {"reduce": reduce, "axis": axis, "quant_axis": quant_axis, "reciprocal_scale": reciprocal_scale, "round_mode": round_mode}))


def Scatter(var: TensorLike, indices: TensorLike, updates: TensorLike, *, reduce: str, axis: int = -1) -> TensorHolder:
    """Write a KV cache in place: updates[b] goes into var[b] along `axis`, from position indices[b] on.

    With indices of shape [n, 2], each row is (batch, position). `axis` is -2 for a BNSD cache and 1 for BSH or BSND.
    `reduce` is "update" or "none"; both overwrite. For PyTorch's scatter, see ScatterElements.

    - Warns of an `axis` below -2, and of positions on a last axis that is no multiple of 32 bytes.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Scatter"), (var, indices, updates), {"reduce": reduce, "axis": axis}))


def ScatterList(
    var: _Sequence[TensorLike],
    indice: TensorLike,
    updates: TensorLike,
    mask: TensorLike | None,
    var_num: int | None = None,
    *,
    reduce: str = "update",
    axis: int = -2,
) -> list[TensorHolder]:
    """Scatter into a list of caches, one for each batch: updates[b] goes into var[b] from position indice[b] on.

    `axis` is an axis of updates. With indice of shape [n, 2], each row is (position, length), and only the first so
    many of that batch's updates are written. A batch whose `mask` is 0 is skipped.

    - Warns of more than 8 axes.
    """
    return _cast(_Holders, _call(_prototype("ScatterList"), (var, indice, updates, mask), {"reduce": reduce, "axis": axis}, counts=(var_num,)))


@_several_outputs
class ScatterPaKvCacheOutput(_NamedTuple):
    """The outputs of `ScatterPaKvCache`."""

    ref_key_cache: TensorHolder
    ref_value_cache: TensorHolder


def ScatterPaKvCache(
    key: TensorLike,
    key_cache: TensorLike,
    slot_mapping: TensorLike,
    value: TensorLike,
    value_cache: TensorLike,
    compress_lens: TensorLike | None = None,
    compress_seq_offset: TensorLike | None = None,
    seq_lens: TensorLike | None = None,
    *,
    cache_mode: str = "Norm",
    scatter_mode: str = "None",
    strides: _Ints = [1, 1],
    offsets: _Ints = [0, 0],
) -> ScatterPaKvCacheOutput:
    """Write a paged KV cache in place: token t of key and of value goes to the slot slot_mapping[t] of its cache.

    key and value are [tokens, N, D]. A slot is block * block_size + row; the slots must be distinct, and a token whose
    slot is negative is skipped. The caches are [blocks, block_size, N, D], or with `scatter_mode` "NHSD"
    [blocks, N, block_size, D]. With `cache_mode` "PA_NZ" they are [blocks, N*D/w, block_size, w] or
    [blocks, N, D/w, block_size, w], where w elements are 32 bytes. If value_cache has fewer than two axes, only the key
    is written.

    The other scatter modes compress. The sequences have the lengths `seq_lens`, and the caches are
    [blocks, block_size, 1, D]. Each head of each sequence has an entry in slot_mapping, from which on its tokens are
    written, and one in `compress_lens`. "Alibi" keeps so many last tokens. "Omni" drops so many from
    `compress_seq_offset` on, unless that is -1, and "Rope" puts their mean in their place.

    - Warns of dtypes other than float16, bfloat16 and int8, which an A2 refuses.
    - Refuses `scatter_mode` "Nct", which reads memory outside its operands, and compressing a key of four axes.
    """
    return ScatterPaKvCacheOutput(*_call(_prototype("ScatterPaKvCache"), (key, key_cache, slot_mapping, value, value_cache, compress_lens, compress_seq_offset, seq_lens), {"cache_mode": cache_mode, "scatter_mode": scatter_mode, "strides": strides, "offsets": offsets}))

"""Attention over one rank's heads, with norms of the queries and keys, rotary embedding and a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ge_builder.compiler.shares import length, scaled, shard_heads
from ge_builder.error import InvalidValueError, ShardingError
from ge_builder.es import TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.parallel._caches import KvCache
from ge_builder.parallel._group import Group, shape_of
from ge_builder.parallel._weights import zeros


class Heads(NamedTuple):
    """One rank's part of the query heads or of the KV heads."""

    own: slice
    total: int
    size: int
    is_copy: bool
    """Whether a lower rank has the same heads."""

    @property
    def held(self) -> int:
        return length(self.own)

    @property
    def rows(self) -> slice:
        return scaled(self.own, self.size)


def split_heads(group: Group, path: str, heads: int, kv_heads: int, size: int) -> tuple[Heads, Heads]:
    queries, keys = shard_heads(path, heads, kv_heads, group.rank, group.size)
    is_copy = group.rank > 0 and shard_heads(path, heads, kv_heads, group.rank - 1, group.size)[1] == keys
    return Heads(queries, heads, size, False), Heads(keys, kv_heads, size, is_copy)


def attend(
    group: Group,
    path: str,
    qkv: TensorHolder,
    heads: tuple[Heads, Heads],
    *,
    like: Weight,
    scale: float,
    causal: bool,
    norms: tuple[Any, Any],
    epsilon: float,
    rotary: Sequence[TensorHolder] | None,
    cache: KvCache | None,
) -> TensorHolder:
    """`qkv` is [tokens, width] or [batch, tokens, width]. The cache has data if `like` has."""
    q_heads, kv_heads, size = heads[0].held, heads[1].held, heads[0].size
    *leading, _ = shape_of(path, qkv)
    if len(leading) not in (1, 2) or leading == [-1, -1]:
        raise ShardingError(f"{path}: x must be [tokens, hidden] or [batch, tokens, hidden], with at most one -1")
    batch, tokens = [1, *leading][-2:]
    if tokens == 1:
        qkv = ge.Reshape(qkv, [batch, q_heads + 2 * kv_heads, 1, size])
    else:
        qkv = ge.Transpose(ge.Reshape(qkv, [batch, tokens, q_heads + 2 * kv_heads, size]), [0, 2, 1, 3])
    if rotary is not None and all(norm is None for norm in norms):
        qk, v = ge.SplitV(qkv, [q_heads + kv_heads, kv_heads], 1, 2)
        q, k = ge.SplitV(_rotated(path, qk, rotary), [q_heads, kv_heads], 1, 2)
    else:
        q, k, v = ge.SplitV(qkv, [q_heads, kv_heads, kv_heads], 1, 3)
        q = _rotated(path, _normed(group, f"{path}.query_norm", q, norms[0], heads[0], epsilon), rotary)
        k = _rotated(path, _normed(group, f"{path}.key_norm", k, norms[1], heads[1], epsilon), rotary)

    end, options = None, dict[str, Any](num_heads=q_heads, num_key_value_heads=kv_heads)
    if cache is not None:

        def allocate(name: str, shape: list[int]) -> TensorHolder:
            return group.variable(f"{path}.{name}", zeros(shape, like, qkv.dtype))

        k, v = cache._write(path, k, v, allocate)
        end, options = cache._end(q), options | cache._paging()
    if tokens == 1:
        y = ge.IncreFlashAttention(
            q, [k], [v], actual_seq_lengths=end, input_layout="BNSD", scale_value=scale, **options
        )
    else:
        options |= {"actual_seq_lengths_kv": end, "input_layout": "BNSD_BSND"}
        if causal:
            options |= {"atten_mask": group.causal_mask(), "sparse_mode": 3}
        if "block_table" in options:
            y = ge.FusedInferAttentionScore(q, [k], [v], scale=scale, **options)[0]
        else:
            y = ge.PromptFlashAttention(q, k, v, scale_value=scale, **options)
    return ge.Reshape(y, [*leading, q_heads * size])


def _normed(group: Group, path: str, x: TensorHolder, norm: Any, heads: Heads, epsilon: float) -> TensorHolder:
    """x is [batch, heads, tokens, size]. `norm` is None, a function, or an RMS norm's scale for a head or for all."""
    if norm is None or callable(norm):
        normed: TensorHolder = x if norm is None else norm(x)
        return normed
    gamma, width = Weight.of(norm), heads.total * heads.size
    if gamma.shape == (heads.size,):
        return ge.RmsNorm(x, group.variable(f"{path}.weight", gamma), epsilon=epsilon).y
    if gamma.shape != (width,):
        raise InvalidValueError(
            f"{path} must be [{heads.size}] to norm each head, or [{width}] for all at once, not {list(gamma.shape)}"
        )
    own = group.variable(f"{path}.weight", gamma[heads.rows].reshape(-1, 1, heads.size))
    wide, dtype = ge.Cast(x, dst_type=DataType.DT_FLOAT), own.dtype if x.dtype is None else x.dtype
    assert dtype is not None
    squares = ge.ReduceSum(wide * wide, [1, 3], keep_dims=True)
    total = group.all_reduce(ge.ZerosLike(squares) if heads.is_copy else squares)
    scaled_down = wide * ge.Rsqrt(total / float(width) + epsilon)
    return ge.Cast(scaled_down * ge.Cast(own, dst_type=DataType.DT_FLOAT), dst_type=dtype)


def _rotated(path: str, x: TensorHolder, rotary: Sequence[TensorHolder] | None) -> TensorHolder:
    """Tables that are narrower than a head rotate its first elements."""
    if rotary is None:
        return x
    size, width = shape_of(path, x)[-1], (getattr(rotary[0], "shape", None) or [-1])[-1]
    if not 1 < width < size:
        return ge.RotaryMul(x, *rotary)
    rotated, kept = ge.SplitV(x, [width, size - width], -1, 2)
    return ge.ConcatV2([ge.RotaryMul(rotated, *rotary), kept], -1)

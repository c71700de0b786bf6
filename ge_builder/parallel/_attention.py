"""Attention over one rank's heads, with rotary embedding and a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ge_builder.error import ShardingError
from ge_builder.es import TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.parallel._group import Group, shape_of
from ge_builder.parallel._weights import zeros


class KvCache:
    """Has attention layers keep their keys and values in variables of `capacity` tokens.

    `start`, int64 [batch], is how many tokens each sequence already has there. One KvCache serves all the layers
    of one graph; graphs whose layers have the same names share the variables.
    """

    def __init__(self, capacity: int, start: TensorHolder) -> None:
        self.capacity, self.start = capacity, start
        self._ends: dict[int, TensorHolder] = {}

    def _end(self, x: TensorHolder, tokens: int) -> TensorHolder:
        """How many tokens the cache holds once those of `x`, [batch, heads, tokens, size], are in it."""
        if tokens not in self._ends:
            self._ends[tokens] = self.start + (tokens if tokens >= 0 else ge.Shape(x, dtype=DataType.DT_INT64)[2])
        return self._ends[tokens]


def attend(
    group: Group,
    path: str,
    qkv: TensorHolder,
    heads: tuple[int, int, int],
    *,
    like: Weight,
    scale: float,
    causal: bool,
    rotary: Sequence[TensorHolder] | None,
    cache: KvCache | None,
) -> TensorHolder:
    """`qkv` is [tokens, width] or [batch, tokens, width]; `heads` is this rank's (query heads, KV heads, size)."""
    q_heads, kv_heads, size = heads
    *leading, _ = shape_of(path, qkv)
    if len(leading) not in (1, 2) or leading == [-1, -1]:
        raise ShardingError(f"{path}: x must be [tokens, hidden] or [batch, tokens, hidden], with at most one -1")
    batch, tokens = [1, *leading][-2:]
    if tokens == 1:
        qkv = ge.Reshape(qkv, [batch, q_heads + 2 * kv_heads, 1, size])
    else:
        qkv = ge.Transpose(ge.Reshape(qkv, [batch, tokens, q_heads + 2 * kv_heads, size]), [0, 2, 1, 3])
    if rotary is None:
        q, k, v = ge.SplitV(qkv, [q_heads, kv_heads, kv_heads], 1, 3)
    else:
        qk, v = ge.SplitV(qkv, [q_heads + kv_heads, kv_heads], 1, 2)
        q, k = ge.SplitV(ge.RotaryMul(qk, *rotary), [q_heads, kv_heads], 1, 2)

    end = None
    if cache is not None:
        if batch < 0:
            raise ShardingError(f"{path}: a KV cache needs a fixed batch size")
        empty = zeros([batch, kv_heads, cache.capacity, size], like)
        k = ge.Scatter(group.variable(f"{path}.key_cache", empty), cache.start, k, reduce="update", axis=-2)
        v = ge.Scatter(group.variable(f"{path}.value_cache", empty), cache.start, v, reduce="update", axis=-2)
        end = cache._end(q, tokens)

    options: dict[str, Any] = {"num_heads": q_heads, "num_key_value_heads": kv_heads, "scale_value": scale}
    if tokens == 1:
        y = ge.IncreFlashAttention(q, [k], [v], actual_seq_lengths=end, input_layout="BNSD", **options)
    else:
        if causal:
            options |= {"atten_mask": group.causal_mask(), "sparse_mode": 3}
        y = ge.PromptFlashAttention(q, k, v, actual_seq_lengths_kv=end, input_layout="BNSD_BSND", **options)
    return ge.Reshape(y, [*leading, q_heads * size])

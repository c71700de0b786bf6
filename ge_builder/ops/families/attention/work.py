"""What an attention call costs: its scores over the keys that are in use, and those that its band hides."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ge_builder.ir import TensorType, sizes
from ge_builder.ops.families.attention.call import Band
from ge_builder.ops.families.attention.rules import Types
from ge_builder.ops.indexing.work import CacheUse, Load, Work

_CACHES = ("key", "value", "key_rope")
_SOFTMAX_STEPS = 5
"""For each score: the maximum, the difference, its exponential, the sum and the scaling."""


def _slots(call: Types) -> int:
    """The number of tokens that the keys have room for, in all sequences together."""
    return sizes.total(sizes.product((x.batch, x.length)) for x in map(call.cache_sizes, call.keys))


def _sequences(call: Types) -> int:
    if not call.is_packed:
        return call.sizes.batch
    return 1 if call.query_lengths is None else sizes.product(call.query_lengths.shape)


def cache_use(call: Types) -> CacheUse | None:
    if not (batch := _sequences(call)):
        return None
    tokens = sizes.floor_quotient(call.sizes.length, batch) if call.is_packed else call.sizes.length
    return CacheUse(_CACHES, batch, sizes.floor_quotient(_slots(call), batch), tokens)


def _lengths(x: TensorType | None, batch: int, cumulative: bool, otherwise: int) -> list[int]:
    if x is None or x.value is None or not x.size:
        return [otherwise] * batch
    listed = x.value.ravel()
    lengths: list[int] = np.resize(np.diff(listed, prepend=0) if cumulative else listed, batch).tolist()
    return lengths


def _visible(band: Band, rows: int, columns: int) -> tuple[int, int]:
    """The number of scores inside the band, and of the keys that some row sees."""
    if not (band.bounded and rows):
        return rows * columns, columns
    diagonal = np.arange(rows) + (columns - rows) * band.from_end
    first = np.clip(diagonal - (rows + columns if band.before is None else band.before), 0, columns)
    end = np.clip(diagonal + (rows + columns if band.after is None else band.after) + 1, first, columns)
    return int((end - first).sum()), int(end[-1] - first[0])


def attention_work(call: Types, load: Load) -> Work:
    if (use := cache_use(call)) is None:
        return Work()
    is_paged = call.block_table is not None
    keys = use.capacity if call.block_table is None else call.block_table.shape[-1] * call.block_size
    if call.kv_lengths is not None and (is_paged or not call.is_packed):
        keys = min(keys, load.context or use.capacity)
    queries = _lengths(call.read_query_lengths, use.batch, call.is_packed, use.tokens)
    lengths = _lengths(call.kv_lengths, use.batch, call.is_packed and not is_paged, keys)
    prefix = 0 if call.key_prefix is None else call.cache_sizes(call.key_prefix).length
    (prefix,) = _lengths(call.prefix_length, 1, False, prefix)
    scores = visible = read = 0
    for (rows, columns), count in Counter(zip(queries, lengths, strict=True)).items():
        inside, seen = _visible(call.band, rows, columns + prefix)
        scores, visible = scores + count * rows * (columns + prefix), visible + count * inside
        read += count * min(seen, columns)
    depth = call.sizes.depth + call.cache_sizes(call.values[0]).depth
    if call.key_rope is not None:
        depth += call.cache_sizes(call.key_rope).depth
    shares = dict.fromkeys(_CACHES, read / max(_slots(call), 1)) | {"atten_mask": float(call.full_mask is not None)}
    per_score = call.heads * depth
    others = _SOFTMAX_STEPS * call.heads * visible
    return Work(scores * per_score, call.query.dtype, (scores - visible) * per_score, others, shares)

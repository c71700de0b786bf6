"""Attention in NumPy, one sequence at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ge_builder.ir import Array
from ge_builder.ir.dtypes import FLOATING, from_numpy
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.families.attention.call import FLOAT_MASK_WEIGHT, AttentionArgs, sizes_of

Arrays = AttentionArgs[Array]
_ROWS_AT_ONCE = 256  # bounds the memory that the scores take


class _Sequence(NamedTuple):
    batch: int
    rows: range
    key: Array
    """[Nkv, valid keys, D], as is `value`."""
    value: Array
    first_column: int = 0
    """Where the valid keys begin in the mask and in pse_shift."""


def attend(call: Arrays, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The output, of `shape`, and the log-sum-exp of each row of scores."""
    query = _as_bnsd(call.query, call.layout, call.heads)
    result = np.zeros(shape, query.dtype)
    out = _as_bnsd(result, call.output_layout, call.heads)
    lse = np.full((*query.shape[:3], 1), -np.inf, np.float32)
    for sequence in _sequences(call):
        key, value = (_dequantised(call, x, k, query) for k, x in enumerate((sequence.key, sequence.value)))
        sequence = sequence._replace(key=key, value=value)
        for start in sequence.rows[::_ROWS_AT_ONCE]:
            rows = slice(start, min(start + _ROWS_AT_ONCE, sequence.rows.stop))
            where = (sequence.batch, slice(None), rows)
            out[where], lse[where] = _attend_rows(call, sequence, rows, query[where])
    if call.quant_scale is not None:
        out *= _per_channel(call.quant_scale, call.heads)
        if call.quant_offset is not None:
            out += _per_channel(call.quant_offset, call.heads)
        result = np.nan_to_num(np.rint(result)).clip(-128, 127)
    return result, lse[0].swapaxes(0, 1) if call.layout == "TND" else lse


def _as_bnsd(x: Array, layout: str, heads: int) -> Array:
    """A view."""
    if layout == "BNSD":
        return x
    batch, _, length, depth = sizes_of(x.shape, layout, heads)
    return x.reshape(batch, length, heads, depth).swapaxes(1, 2)


def _per_channel(x: Array, heads: int) -> Array:
    return x.reshape(()) if x.size == 1 else x.reshape(heads, 1, x.size // heads)


def _dequantised(call: Arrays, cache: Array, which: int, query: Array) -> Array:
    cache = cache.astype(query.dtype, copy=False)
    if call.antiquant_offset is not None:
        cache = cache + _per_channel(call.antiquant_offset[which], call.kv_heads)
    if call.antiquant_scale is not None:
        cache = cache * _per_channel(call.antiquant_scale[which], call.kv_heads)
    return cache


def _length(lengths: Array | None, batch: int, default: int) -> int:
    return default if lengths is None else int(lengths.flat[batch if lengths.size > 1 else 0])


def _sequences(call: Arrays) -> Iterator[_Sequence]:
    caches = [
        [_as_bnsd(x, call.cache_layout, call.kv_heads) for x in pair]
        for pair in zip(call.keys, call.values, strict=True)
    ]
    if call.layout == "TND":
        assert call.query_lengths is not None and call.kv_lengths is not None
        rows, columns = [0, *call.query_lengths.tolist()], [0, *call.kv_lengths.tolist()]
        for k in range(len(rows) - 1):
            key, value = (x[0, :, columns[k] : columns[k + 1]] for x in caches[0])
            yield _Sequence(0, range(rows[k], rows[k + 1]), key, value)
        return
    batches, _, queries, depth = call.sizes
    for batch in range(batches):
        if call.block_table is not None:
            blocks = call.block_table[batch, : -(-_length(call.kv_lengths, batch, 0) // call.block_size)]
            shape = (call.kv_heads, len(blocks) * call.block_size, depth)
            key, value = (x[blocks].swapaxes(0, 1).reshape(shape) for x in caches[0])
        else:
            key, value = (x[batch] for x in caches[0]) if len(caches) == 1 else (x[0] for x in caches[batch])
        length = _length(call.kv_lengths, batch, key.shape[1])
        first = 0 if call.kv_padding is None else key.shape[1] - call.kv_padding.item() - length
        valid = (slice(None), slice(first, first + length))
        yield _Sequence(batch, range(_length(call.query_lengths, batch, queries)), key[valid], value[valid], first)


def _attend_rows(call: Arrays, sequence: _Sequence, rows: slice, query: Array) -> tuple[Array, Array]:
    heads, count, depth = query.shape
    length = sequence.key.shape[1]
    grouped = (call.kv_heads, heads // call.kv_heads * count)
    scores = (query.reshape(*grouped, depth) @ sequence.key.swapaxes(1, 2)).reshape(heads, count, length)
    scores *= call.scale

    def part(x: Array) -> Array:
        columns = slice(sequence.first_column, sequence.first_column + length)
        return widened(x[sequence.batch if len(x) > 1 else 0, :, rows, columns])

    if call.pse_shift is not None:
        scores += part(call.pse_shift)
    hidden = _outside_band(call, sequence, rows)
    blind = hidden
    if (mask := call.full_mask) is not None:
        mask = part(mask.reshape(-1, mask.shape[1] if mask.ndim == 4 else 1, call.sizes.length, mask.shape[-1]))
        if from_numpy(mask.dtype) in FLOATING:
            scores += mask * FLOAT_MASK_WEIGHT
            blind = hidden | (mask >= 1)
        else:
            blind = hidden = hidden | (mask != 0)
    np.copyto(scores, -np.inf, where=hidden)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    out = (weights.reshape(*grouped, length) @ sequence.value).reshape(query.shape) / total
    dead = blind.all(-1, keepdims=True)
    return np.where(dead, 0, out), np.where(dead, -np.inf, peak + np.log(total))


def _outside_band(call: Arrays, sequence: _Sequence, rows: slice) -> Array:
    before, after, from_end = call.band
    length = sequence.key.shape[1]
    diagonal = np.arange(rows.start, rows.stop) + (length - sequence.rows.stop if from_end else -sequence.rows.start)
    ahead = np.arange(length) - diagonal[:, None]
    first, last = -np.inf if before is None else -before, np.inf if after is None else after
    outside: Array = (ahead < first) | (ahead > last)
    return outside

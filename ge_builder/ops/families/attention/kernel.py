"""Attention in NumPy, one sequence at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ge_builder.ir import Array
from ge_builder.ir.dtypes import FLOATING, from_numpy
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.families.attention.call import (
    FLOAT_MASK_WEIGHT,
    NZ,
    AttentionArgs,
    Dequantisation,
    Granularity,
    sizes_of,
)

Arrays = AttentionArgs[Array]
_ROWS_AT_ONCE = 256  # bounds the memory that the scores take


class Attended(NamedTuple):
    out: Array
    peak: Array
    """The largest score of each row, as [B, N, Sq, 1]; -inf for a row that sees no key."""
    total: Array
    """The sum of exp(score - peak) of each row; 0 for a row that sees no key."""


class _Sequence(NamedTuple):
    number: int
    batch: int
    """Its index on the query's batch axis, which is 0 for packed sequences."""
    rows: range
    columns: range
    """Where its keys lie in the cache's row, or for a paged cache among its own blocks."""


def attend(call: Arrays, shape: tuple[int, ...]) -> Attended:
    """The output, of `shape`, and the softmax's statistics."""
    query = _as_bnsd(call.query, call.layout, call.heads)
    result = np.zeros(shape, query.dtype)
    out = _as_bnsd(result, call.output_layout, call.heads)
    peak, total = (np.full((*query.shape[:3], 1), fill, np.float32) for fill in (-np.inf, 0))
    if call.query_rope is not None:
        query = np.concatenate([query, _as_bnsd(call.query_rope, call.layout, call.heads)], -1, dtype=query.dtype)
    for sequence in _sequences(call):
        key, value = _keys_and_values(call, sequence, query.dtype)
        for start in sequence.rows[::_ROWS_AT_ONCE]:
            rows = range(start, min(start + _ROWS_AT_ONCE, sequence.rows.stop))
            where = (sequence.batch, slice(None), slice(rows.start, rows.stop))
            out[where], peak[where], total[where] = _attend_rows(call, sequence, rows, query[where], key, value)
    if call.quant_scale is not None:
        out *= _per_channel(call.quant_scale, call.heads)
        if call.quant_offset is not None:
            out += _per_channel(call.quant_offset, call.heads)
        result = np.nan_to_num(np.rint(result)).clip(-128, 127)
    return Attended(result, peak, total)


def _as_bnsd(x: Array, layout: str, heads: int) -> Array:
    """`x` as [B, N, S, D]: a view, unless the layout is NZ or `x` is not contiguous."""
    if layout == "BNSD":
        return x
    sizes = sizes_of(x.shape, layout, heads)
    if layout == NZ:
        return x.swapaxes(2, 3).reshape(sizes)
    if "H" in layout:
        x, layout = x.reshape(*x.shape[:2], heads, sizes.depth), layout.replace("H", "ND")
    if "T" in layout:
        x, layout = x[None], "B" + layout.replace("T", "S")
    return x.transpose([layout.index(axis) for axis in "BNSD"])


def _per_channel(x: Array, heads: int) -> Array:
    return x.reshape(()) if x.size == 1 else x.reshape(heads, 1, x.size // heads)


def _span(lengths: Array | None, padding: Array | None, batch: int, capacity: int) -> range:
    """Where one batch's valid tokens lie: at the start, or with `padding` so many before the end."""
    length = capacity if lengths is None else int(lengths.flat[batch if lengths.size > 1 else 0])
    first = 0 if padding is None else capacity - max(int(padding.item()), 0) - length
    return range(first, first + length)


def _between_ends(ends: Array | None, number: int) -> range:
    assert ends is not None
    return range(int(ends[number - 1]) if number else 0, int(ends[number]))


def _sequences(call: Arrays) -> Iterator[_Sequence]:
    batches, _, queries, _ = call.sizes
    if call.is_packed:
        assert call.query_lengths is not None
        for k in range(len(call.query_lengths)):
            is_paged = call.block_table is not None
            columns = _span(call.kv_lengths, None, k, 0) if is_paged else _between_ends(call.kv_lengths, k)
            yield _Sequence(k, 0, _between_ends(call.query_lengths, k), columns)
        return
    for k in range(batches):
        capacity = call.cache_sizes(call.keys[k if len(call.keys) > 1 else 0]).length
        rows = _span(call.read_query_lengths, call.read_query_padding, k, queries)
        yield _Sequence(k, k, rows, _span(call.kv_lengths, call.read_kv_padding, k, capacity))


def _tokens(call: Arrays, sequence: _Sequence, tensors: Sequence[Array], heads: int) -> Array:
    """One sequence's part of a cache, as [heads, valid keys, D]."""
    x, batch = (tensors[sequence.batch], 0) if len(tensors) > 1 else (tensors[0], sequence.batch)
    layout = call.cache_layout(x)
    if call.block_table is None:
        row = _as_bnsd(x, layout, heads)[batch]
    else:
        numbers = call.block_table[sequence.number, : -(-len(sequence.columns) // call.block_size)]
        blocks = _as_bnsd(x[numbers], layout, heads)
        row = blocks.swapaxes(0, 1).reshape(heads, len(blocks) * call.block_size, blocks.shape[3])
    part: Array = row[:, sequence.columns.start : sequence.columns.stop]
    return part


def _factors(call: Arrays, sequence: _Sequence, how: Dequantisation[Array], x: Array) -> Array:
    """A scale or an offset, in a shape that broadcasts to the sequence's [Nkv, valid keys, D]."""
    x, kind = x if how.row is None else x[how.row], how.granularity
    if kind in (Granularity.CHANNEL, Granularity.HEAD):
        return _per_channel(x, call.kv_heads)
    if kind in (Granularity.TOKEN, Granularity.SLOT):
        x = x.reshape(x.shape[-2], 1, x.shape[-1])
    if kind in (Granularity.SLOT, Granularity.SLOT_AND_HEAD):
        return _tokens(call, sequence, [x[..., None]], x.shape[1])
    return x[sequence.number, :, sequence.columns.start : sequence.columns.stop, None]


def _keys_and_values(call: Arrays, sequence: _Sequence, dtype: np.dtype[np.generic]) -> list[Array]:
    """What one sequence attends to: the shared prefix and its own part of the cache, dequantised."""
    pair = []
    for which, (tensors, prefix) in enumerate(((call.keys, call.key_prefix), (call.values, call.value_prefix))):
        x = _tokens(call, sequence, tensors, call.kv_heads).astype(dtype, copy=False)
        if prefix is not None:
            length = None if call.prefix_length is None else call.prefix_length.item()
            x = np.concatenate([_as_bnsd(prefix, call.layout, call.kv_heads)[0, :, :length].astype(dtype), x], 1)
        if call.dequantisations:
            how = call.dequantisations[which]
            if how.offset is not None:
                x = x + _factors(call, sequence, how, how.offset)
            x = x * _factors(call, sequence, how, how.scale)
        pair.append(x)
    if call.key_rope is not None:
        pair[0] = np.concatenate([pair[0], _tokens(call, sequence, [call.key_rope], call.kv_heads).astype(dtype)], -1)
    return pair


def _attend_rows(call: Arrays, sequence: _Sequence, rows: range, query: Array, key: Array, value: Array) -> Attended:
    heads, count, depth = query.shape
    length = key.shape[1]
    grouped = (call.kv_heads, heads // call.kv_heads * count)
    scores = (query.reshape(*grouped, depth) @ key.swapaxes(1, 2)).reshape(heads, count, length)
    scores *= call.scale
    # A mask of packed sequences counts from each one's start, and any other from the start of the padded axis.
    top, left = (rows.start - sequence.rows.start, 0) if call.is_packed else (rows.start, sequence.columns.start)

    def part(x: Array) -> Array:
        x = x[sequence.number if len(x) > 1 else 0, :, :, left : left + length]
        return widened(x if x.shape[1] == 1 else x[:, top : top + count])

    if call.pse_shift is not None:
        scores += part(call.pse_shift) * (call.scale if call.pse_before_scale else 1)
    blind = hidden = _outside_band(call, sequence, rows, length)
    if (mask := call.full_mask) is not None:
        mask = part(mask.reshape(call.mask_shape))
        if from_numpy(mask.dtype) in FLOATING:
            scores += mask * FLOAT_MASK_WEIGHT
            blind = hidden | (mask >= 1)
        else:
            blind = hidden = hidden | (mask != 0)
    np.copyto(scores, -np.inf, where=hidden)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    if call.sink is not None:
        peak = np.maximum(peak, call.sink[:, None, None])
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    if call.sink is not None:
        total += np.exp(call.sink[:, None, None] - peak)
    out = (weights.reshape(*grouped, length) @ value).reshape(heads, count, value.shape[2]) / total
    dead = blind.all(-1, keepdims=True)
    return Attended(np.where(dead, 0, out), np.where(dead, -np.inf, peak), np.where(dead, 0, total))


def _outside_band(call: Arrays, sequence: _Sequence, rows: range, length: int) -> Array:
    before, after, from_end = call.band
    diagonal = np.arange(rows.start, rows.stop) + (length - sequence.rows.stop if from_end else -sequence.rows.start)
    ahead = np.arange(length) - diagonal[:, None]
    first, last = -np.inf if before is None else -before, np.inf if after is None else after
    outside: Array = (ahead < first) | (ahead > last)
    if call.always_visible is not None:
        outside[:, : call.always_visible[sequence.number]] = False
    return outside

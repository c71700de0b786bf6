"""Attention in ONNX."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ge_builder.ir.dtypes import FLOATING, to_numpy
from ge_builder.ir.sizes import product, same_shape
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention import cache, masks
from ge_builder.ops.families.attention.cache import Operands, Window
from ge_builder.ops.families.attention.call import COMPRESSED, FLOAT_MASK_WEIGHT, NO_KEY_LSE, UNLIMITED, Granularity
from ge_builder.ops.families.matmul import lower_product
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import vector_of

_LAYOUTS = {"BSH", "BSND", "BNSD", "TND"}
_MOST_SCORES = 2**28
_NEGLIGIBLE = {d.FLOAT: -70, d.DOUBLE: -600}


class _Rows(NamedTuple):
    """The keys that each row of scores may see, as column numbers that broadcast to [B, 1, Sq, 1]."""

    first: Operand | None
    stop: Operand | None
    diagonal: Operand


def lower(onnx: Emitter, call: Operands) -> tuple[Operand, Operand]:
    """The output, and the log-sum-exp of each row of scores."""
    _require_form(onnx, call)
    if _is_plainly_causal(call) and not onnx.exporting:
        return _causal(onnx, call), onnx.constant(np.zeros(0, np.float32))
    depth, value_depth = cache.depths_of(onnx, call)
    count = onnx.dim(call.query, 0 if call.layout == "TND" else call.layout.index("S"))
    window = cache.read(onnx, call)
    columns = onnx.Range(0, onnx.Squeeze(window.columns), 1)
    rows = (_packed_rows if call.layout == "TND" else _batched_rows)(onnx, call, window, count)
    hidden = _outside(onnx, call, rows, columns, count)
    is_plain = hidden is None and call.full_mask is None and call.pse_shift is None and not call.gives_lse
    is_one_row, is_grouped = call.sizes.length == 1 and call.layout != "TND", call.heads != call.kv_heads

    # The query heads that share a key head are rows of one product, so no key or value is repeated.
    query = call.query if is_one_row else cache.as_bnsd(onnx, call.query, call.layout, call.heads, depth)
    if is_one_row or is_grouped:
        query = onnx.Reshape(query, vector_of(onnx, 0, call.kv_heads, -1, depth))
    scores = lower_product(onnx, query, window.key, 4, call.scale)
    grouped_shape, dead = onnx.Shape(scores), None
    if not is_plain:
        if is_grouped:
            by_head = vector_of(onnx, onnx.Shape(query, end=1), call.heads, count, window.columns)
            scores = onnx.Reshape(scores, by_head, allowzero=1)
        scores, hidden, dead = _masked(onnx, call, scores, hidden, window, count)
    weights = _softmax(onnx, scores, hidden)
    if is_grouped and not is_plain:
        weights = onnx.Reshape(weights, grouped_shape, allowzero=1)

    value = window.value
    if _has_gaps(call, window):
        # Unused parts of a cache may hold anything, and a weight of 0 does not cancel a NaN.
        value = onnx.Where(_is_unused(onnx, call, window, columns), 0, value)
    out = onnx.MatMul(weights, value)
    if is_grouped and not (is_one_row and is_plain and call.quant_scale is None):
        out = onnx.Reshape(out, vector_of(onnx, 0, call.heads, count, value_depth))
    if dead is not None and (call.read_query_lengths is not None or _has_float_mask(call)):
        out = onnx.Where(dead, 0, out)  # otherwise the weights of such a row are 0 already
    lse = _log_sum_exp(onnx, call, scores, dead, count) if call.gives_lse else onnx.constant(np.zeros(0, np.float32))
    return _in_layout(onnx, call, _quantised(onnx, call, out, value_depth), value_depth, is_one_row), lse


def _is_plainly_causal(call: Operands) -> bool:
    """Whether query i sees just the keys up to i, which ONNX's Attention computes without passing over a mask."""
    extras = (call.pse_shift, call.query_lengths, call.kv_lengths, call.quant_scale, *call.dequantisations)
    if any(x is not None for x in extras) or call.gives_lse or call.decodes is not False or len(call.keys) > 1:
        return False
    if call.query.dtype is not d.FLOAT or call.scale <= 0 or call.output_layout not in ("BSH", "BNSD"):
        return False
    before, after, from_end = call.band
    is_square = call.sizes.length == call.cache_sizes(call.keys[0]).length >= 0
    if (before, after) != (None, 0) or (from_end and not is_square):
        return False
    mask = call.full_mask
    return mask is None or (
        mask.value is not None
        and is_square
        and not masks.hides_below_diagonal(mask.value)
        and not _has_float_mask(call)
    )


def _causal(onnx: Emitter, call: Operands) -> Operand:
    key, value = (onnx.cast(x, d.FLOAT) for x in (call.keys[0], call.values[0]))
    heads = {"q_num_heads": call.heads, "kv_num_heads": call.kv_heads} if call.layout == "BSH" else {}
    return onnx.Attention(call.query, key, value, is_causal=1, scale=float(call.scale), **heads)


def _softmax(onnx: Emitter, scores: Operand, hidden: Operand | None) -> Operand:
    if hidden is None:
        return onnx.Softmax(scores, axis=-1)
    # An exponential that underflows takes several times as long, so scores are raised to where it is only negligible.
    floor = onnx.ReduceMax(scores, [-1]) + _NEGLIGIBLE[scores.dtype]
    return onnx.Softmax(onnx.Max(scores, floor), axis=-1) * onnx.cast(onnx.Not(hidden), scores.dtype)


def _quantised(onnx: Emitter, call: Operands, out: Operand, depth: Operand) -> Operand:
    if call.quant_scale is None:
        return out
    out = out * cache.per_channel(onnx, onnx.cast(call.quant_scale, out.dtype), call.heads, depth)
    if call.quant_offset is not None:
        out = out + cache.per_channel(onnx, onnx.cast(call.quant_offset, out.dtype), call.heads, depth)
    return onnx.Clip(onnx.Round(onnx.Where(onnx.IsNaN(out), 0, out)), -128, 127)


def _has_float_mask(call: Operands) -> bool:
    return call.full_mask is not None and call.full_mask.ge_dtype in FLOATING


def _require_form(onnx: Emitter, call: Operands) -> None:
    may_be_either = call.decodes is None or (call.decodes and call.full_mask is None)
    if call.sparse_mode >= 2 and may_be_either and call.mask is not None and call.mask.shape[-2:] != COMPRESSED:
        raise NoOnnxForm("whether atten_mask is the compressed one is known only at run time")
    extras = {
        "query_rope": call.query_rope is not None,
        "a shared prefix": call.key_prefix is not None,
        "a sink": call.sink is not None,
        "query_padding_size": call.query_padding is not None,
        "scales that are not by channel": any(x.granularity is not Granularity.CHANNEL for x in call.dequantisations),
        "these layouts": call.keys[0].rank == 5 or not {call.layout, call.output_layout} <= _LAYOUTS,
        "pages or a full mask in layout TND": call.is_packed and (call.block_table or call.full_mask) is not None,
        "a window that only a decode step has": call.decodes is None and call.decode_window is not None,
    }
    if found := [name for name, applies in extras.items() if applies]:
        raise NoOnnxForm(f"attention with {found[0]} is computed only by its kernel")
    if onnx.exporting:
        return
    if call.layout == "TND" or len(call.keys) > 1:
        raise NoOnnxForm("sequences of different lengths are faster one by one")
    if call.kv_lengths is None and product((*call.sizes[:3], call.cache_sizes(call.keys[0]).length)) > _MOST_SCORES:
        raise NoOnnxForm("the scores would take too much memory at once")


def _per_batch(onnx: Emitter, vector: Operand) -> Operand:
    return onnx.Reshape(vector, [-1, 1, 1, 1])


def _batched_rows(onnx: Emitter, call: Operands, window: Window, count: Operand) -> _Rows:
    index = onnx.Unsqueeze(onnx.Range(0, onnx.Squeeze(count), 1), [1])
    first, stop = (x and _per_batch(onnx, x) for x in (window.first, window.stop))
    end = stop or window.columns
    if call.read_query_lengths is not None:
        lengths = _per_batch(onnx, cache.batch_lengths(onnx, call, call.read_query_lengths))
        if call.decodes is None:  # a decode step ignores them
            lengths = onnx.Where(onnx.Equal(count, 1), count, lengths)
        cache.require_within(onnx, lengths, count)
        count, stop = lengths, onnx.Where(onnx.Less(index, lengths), end, 0)
    if call.band.from_end:
        return _Rows(first, stop, index + (end - count))
    return _Rows(first, stop, index if first is None else index + first)


def _packed_rows(onnx: Emitter, call: Operands, window: Window, count: Operand) -> _Rows:
    assert call.query_lengths is not None and call.kv_lengths is not None
    index = onnx.Unsqueeze(onnx.Range(0, onnx.Squeeze(count), 1), [1])
    ends = [onnx.cast(x, d.INT64) for x in (call.query_lengths, call.kv_lengths)]
    sequence = onnx.ReduceSum(onnx.cast(onnx.LessOrEqual(ends[0], index), d.INT64), [1])
    # Rows past the last sequence find a stop of 0, and so see nothing.
    row_first, first = (onnx.Gather(onnx.Concat([0], x, axis=0), sequence) for x in ends)
    row_stop, stop = (onnx.Gather(onnx.Concat(x, [0], axis=0), sequence) for x in ends)
    return _Rows(first, stop, index + (stop - row_stop if call.band.from_end else first - row_first))


def _outside(onnx: Emitter, call: Operands, rows: _Rows, columns: Operand, count: Operand) -> Operand | None:
    """Where the lengths and the band hide a score."""
    before, after, _ = call.band
    tests = [] if rows.first is None else [onnx.Less(columns, rows.first)]
    if rows.stop is not None:
        tests.append(onnx.GreaterOrEqual(columns, rows.stop))
    for test, reach, sign in ((onnx.Less, before, -1), (onnx.Greater, after, 1)):
        if reach is not None:
            edge = rows.diagonal + sign * reach if reach else rows.diagonal
            if call.decodes is None:  # a single query has no band
                edge = edge + onnx.cast(onnx.Equal(count, 1), d.INT64) * (sign * 4 * UNLIMITED)
            tests.append(test(columns, edge))
    return functools.reduce(onnx.Or, tests) if tests else None


def _has_gaps(call: Operands, window: Window) -> bool:
    return window.first is not None or window.stop is not None or call.layout == "TND"


def _is_unused(onnx: Emitter, call: Operands, window: Window, columns: Operand) -> Operand:
    positions = onnx.Unsqueeze(columns, [1])
    if window.first is not None:
        return onnx.Less(positions, _per_batch(onnx, window.first))
    if window.stop is not None:
        return onnx.GreaterOrEqual(positions, _per_batch(onnx, window.stop))
    assert call.kv_lengths is not None
    return onnx.GreaterOrEqual(positions, onnx.Gather(onnx.cast(call.kv_lengths, d.INT64), [-1]))


def _masked(
    onnx: Emitter, call: Operands, scores: Operand, hidden: Operand | None, window: Window, count: Operand
) -> tuple[Operand, Operand | None, Operand | None]:
    """The scores with pse_shift and the masks applied, which of them are hidden, and which rows see nothing."""
    dtype, blind = scores.dtype, hidden

    def part(x: Operand, whole: Operand) -> Operand:
        if call.block_table is not None:
            onnx.require(onnx.LessOrEqual(window.columns, onnx.dim(whole, -1)))
        return onnx.Slice(x, [0, 0], vector_of(onnx, count, window.columns), [2, 3])

    if call.pse_shift is not None:
        scores = scores + onnx.cast(part(call.pse_shift, call.pse_shift), dtype)
    if (whole := call.full_mask) is not None:
        mask = _with_four_axes(onnx, call, whole, count)
        exact = (call.sizes.length, call.cache_sizes(call.keys[0]).length)
        if call.kv_lengths is not None or len(call.keys) > 1 or not same_shape(call.mask_shape[2:], exact):
            mask = part(mask, whole)
        if _has_float_mask(call):
            mask = onnx.cast(mask, dtype)
            scores = scores + mask * FLOAT_MASK_WEIGHT
            blind = _either(onnx, hidden, onnx.GreaterOrEqual(mask, 1))
        else:
            blind = hidden = _either(onnx, hidden, onnx.cast(mask, d.BOOL))
    if hidden is not None:
        lowest = float(np.finfo(to_numpy(dtype)).min)
        if _has_gaps(call, window):
            scores = onnx.Where(hidden, lowest, scores)
        else:
            scores = scores + onnx.cast(hidden, dtype) * lowest  # several times faster than Where
    if blind is None:
        return scores, None, None
    return scores, hidden, onnx.Greater(onnx.ReduceMin(onnx.cast(blind, d.FLOAT), [-1]), 0)


def _with_four_axes(onnx: Emitter, call: Operands, mask: Operand, count: Operand) -> Operand:
    if mask.rank == 4:
        return mask
    if mask.rank == 3 or call.decodes is not None:
        return onnx.Unsqueeze(mask, [1] if mask.rank == 3 else [1, 2] if call.decodes else [0, 1])
    rows = onnx.Where(onnx.Equal(count, 1), count, onnx.dim(mask, 0))  # a decode step's mask has a row for each batch
    return onnx.Reshape(mask, vector_of(onnx, -1, 1, rows, onnx.dim(mask, 1)))


def _either(onnx: Emitter, a: Operand | None, b: Operand) -> Operand:
    return b if a is None else onnx.Or(a, b)


def _log_sum_exp(onnx: Emitter, call: Operands, scores: Operand, dead: Operand | None, count: Operand) -> Operand:
    peak = onnx.ReduceMax(scores, [-1])
    lse = peak + onnx.Log(onnx.ReduceSum(onnx.Exp(scores - peak), [-1]))
    none = onnx.constant(NO_KEY_LSE[bool(call.decodes)], lse.dtype)
    if call.decodes is None:
        none = onnx.Where(onnx.Equal(count, 1), NO_KEY_LSE[True], none)
    no_keys = onnx.Equal(onnx.Size(scores), 0)
    lse = onnx.Where(no_keys if dead is None else onnx.Or(no_keys, dead), none, lse)
    return onnx.Transpose(onnx.Squeeze(lse, [0]), perm=[1, 0, 2]) if call.layout == "TND" else lse


def _in_layout(onnx: Emitter, call: Operands, out: Operand, depth: Operand, is_one_row: bool) -> Operand:
    layout = call.output_layout
    if is_one_row:  # every layout has the same order of elements
        sizes: dict[str, int | Operand] = {"B": 0, "N": call.heads, "S": 1, "D": depth, "H": -1}
        return onnx.Reshape(out, vector_of(onnx, *(sizes[axis] for axis in layout)))
    if layout == "BNSD":
        return out
    out = onnx.Transpose(out, perm=[0, 2, 1, 3])
    return onnx.Reshape(out, [0, 0, -1]) if layout == "BSH" else onnx.Squeeze(out, [0]) if layout == "TND" else out

"""Attention spelt out in BatchMatMul, MaskedFill and SoftmaxV2, for the plain, the masked and the causal forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ge_builder.ir import Array, Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.sizes import same, same_shape
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention import masks
from ge_builder.ops.families.attention.call import COMPRESSED, AttentionArgs, Band, Sizes, shape_in
from ge_builder.ops.families.attention.rules import Types

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

_MOST_CONSTANT = 2**22
"""The most elements of a band that is written as a constant; a larger one is computed from positions."""


class SpeltOut(NamedTuple):
    out: Value
    scores: Value
    """The input of the softmax, as [B, N, Sq, Skv]."""
    zeroes_rows: bool
    """Whether the weights of rows that see no key had to be set to 0."""


def _is_alike_for_one_query(call: Types) -> bool:
    """Whether a decode step, which has no band and reads a mask of two axes by batch, would see the same keys."""
    if call.full_mask is not None:
        return not call.band.bounded and call.full_mask.rank > 2
    return call.mask is None or (call.band == Band(None, 0, True) and call.mask.shape[-2:] == COMPRESSED)


def _is_plain(call: Types) -> bool:
    extras = (call.query_lengths, call.kv_lengths, call.block_table, call.query_rope, call.key_prefix, call.sink)
    if any(x is not None for x in (*extras, call.quant_scale, call.always_visible)) or len(call.keys) > 1:
        return False
    tensors = (call.query, call.keys[0], call.values[0])
    if any(x.dtype is not call.query.dtype or 0 in x.shape for x in tensors) or call.kv_heads < 1:
        return False
    if call.decodes is None and not _is_alike_for_one_query(call):
        return False
    scores = (call.sizes.length, call.cache_sizes(call.keys[0]).length)
    if (pse := call.pse_shift) is not None and not same_shape(pse.shape[2:], scores):
        return False
    if (mask := call.full_mask) is not None and (mask.dtype in FLOATING or not same_shape(call.mask_shape[2:], scores)):
        return False
    return min(call.sizes.depth, call.cache_sizes(call.values[0]).depth) > 0


def _reshaped(parts: Expansion, x: Value, shape: Sequence[int]) -> Value:
    """`x` in `shape`, whose open sizes are those that x has on the same axes."""
    reshaped: Value = parts.call("Reshape", x, [max(int(size), 0) for size in shape])
    return reshaped


def _transposed(parts: Expansion, x: Value, layout: str, wanted: str) -> Value:
    return x if layout == wanted else parts.call("Transpose", x, [layout.index(axis) for axis in wanted])


def _as_bnsd(parts: Expansion, x: Value, layout: str, sizes: Sizes, heads: int) -> Value:
    """`x` as [B, N, S, D], with each of its heads repeated until there are `heads`."""
    if "H" in layout:
        layout = layout.replace("H", "ND")
        x = _reshaped(parts, x, shape_in(layout, sizes))
    x = _transposed(parts, x, layout, "BNSD")
    if (repeats := heads // sizes.heads) == 1:
        return x
    x = parts.call("Tile", parts.call("Unsqueeze", x, axes=[2]), [1, 1, repeats, 1, 1])
    merged: Value = parts.call("Reshape", x, [max(int(sizes.batch), 0), heads, int(sizes.length), sizes.depth])
    return merged


@functools.lru_cache(maxsize=4)
def _constant_band(band: Band, rows: int, columns: int) -> Array:
    ahead = np.arange(columns) - np.arange(rows)[:, None] - (columns - rows) * band.from_end
    hidden = np.zeros((rows, columns), bool)
    if band.before is not None:
        hidden |= ahead < -band.before
    if band.after is not None:
        hidden |= ahead > band.after
    hidden.flags.writeable = False
    return hidden


def _computed_band(parts: Expansion, band: Band, scores: Value) -> Value:
    shape = parts.call("Shape", scores, dtype=d.INT64)
    rows, columns = (parts.call("GatherV2", shape, axis, 0) for axis in (2, 3))
    row, column = (parts.call("Range", np.int64(0), size, np.int64(1)) for size in (rows, columns))
    if band.from_end and not same(*scores.type.shape[2:]):
        row = parts.call("Add", row, parts.call("Sub", columns, rows))
    row, tests = parts.call("Unsqueeze", row, axes=[1]), []
    for test, reach, sign in (("Less", band.before, -1), ("Greater", band.after, 1)):
        if reach is not None:
            tests.append(parts.call(test, column, parts.call("Add", row, sign * reach) if reach else row))
    hidden: Value = tests[0] if len(tests) == 1 else parts.call("LogicalOr", *tests)
    return hidden


def _hidden(parts: Expansion, call: Types, mask: Value | None, scores: Value) -> tuple[Value | None, bool]:
    """Where scores are hidden, and whether a row that sees no key is possible and must give 0.

    A fed mask that hides a whole row has a defined result only with `inner_precise` 2 or 3.
    """
    band, (rows, columns) = call.band, scores.type.shape[2:]
    hidden, zeroes_rows = None, False
    if (full := call.full_mask) is not None and mask is not None:
        hidden = parts.cast(mask, d.BOOL)
        if full.rank == 3 or (full.rank == 2 and call.decodes):
            hidden = parts.call("Unsqueeze", hidden, axes=[1] if full.rank == 3 else [1, 2])
        if full.value is None:
            zeroes_rows = call.inner_precise >= 2 or band.bounded
        else:
            zeroes_rows = masks.hides_a_row(full.value, *full.shape[-2:])
            if band.bounded and not masks.shows_outside(full.value, rows, columns, band.before, band.after):
                return hidden, zeroes_rows
            zeroes_rows |= band.bounded
    if not band.bounded:
        return hidden, zeroes_rows
    if min(rows, columns) > 0 and rows * columns <= _MOST_CONSTANT:
        elements = _constant_band(band, rows, columns)
        outside, zeroes_rows = parts.const(elements), zeroes_rows or masks.hides_a_row(elements, rows, columns)
    else:
        is_within = same(rows, columns) or (0 < rows <= columns) or band == Band(None, 0)
        outside = _computed_band(parts, band, scores)
        zeroes_rows |= not is_within or min(band.before or 0, band.after or 0) < 0
    return outside if hidden is None else parts.call("LogicalOr", hidden, outside), zeroes_rows


def spell_out(parts: Expansion, call: Types, values: AttentionArgs[Any]) -> SpeltOut | None:
    """The call in simpler operators, or None if it has no such form. `values` has its operands as `Value`s."""
    if call.is_packed or not _is_plain(call):
        return None
    sizes = call.sizes._replace(heads=call.heads)
    query = _as_bnsd(parts, values.query, call.layout, sizes, call.heads)
    key, value = (
        _as_bnsd(parts, x, call.layout, call.cache_sizes(x.type)._replace(heads=call.kv_heads), call.heads)
        for x in (values.keys[0], values.values[0])
    )
    scores, bias = parts.call("BatchMatMul", query, key, adj_x2=True), values.pse_shift
    bias = bias and parts.cast(bias, call.query.dtype)
    if bias is not None and call.pse_before_scale:
        scores = parts.call("Add", scores, bias)
    if call.scale != 1:
        scores = parts.call("Muls", scores, value=call.scale)
    if bias is not None and not call.pse_before_scale:
        scores = parts.call("Add", scores, bias)
    hidden, zeroes_rows = _hidden(parts, call, values.mask, scores)
    if hidden is not None:
        scores = parts.call("MaskedFill", scores, hidden, -np.inf)
    weights = parts.call("SoftmaxV2", scores, axes=[-1])
    if zeroes_rows:
        weights = parts.call("MaskedFill", weights, hidden, 0.0)
    layout = call.output_layout
    out = _transposed(parts, parts.call("BatchMatMul", weights, value), "BNSD", layout.replace("H", "ND"))
    if "H" in layout:
        out = _reshaped(parts, out, shape_in(layout, sizes._replace(depth=value.type.shape[3])))
    return SpeltOut(out, scores, zeroes_rows)

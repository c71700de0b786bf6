"""softmax(mask(query @ key.T * scale)) @ value becomes fused attention.

Repeated key heads become grouped heads, a causal or sliding mask becomes a sparse mode, and the filled part of a cache
becomes the cache with a length. Attention with anything else between the products, such as a bias, stays spelt out.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ge_builder.ir import Value
from ge_builder.ir.polynomial import Number
from ge_builder.ops.editing.builder import BOOL, Builder, literal, operand, shape_of, unviewed, unwidened
from ge_builder.ops.editing.patterns import Call, Match, OneOf, Wildcard, maybe, rewrite
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.masks import Band, band_of, hides_scores
from ge_builder.ops.raising.parts import FUSED_DTYPES, number, unscaled

_COMPRESSED = 2048
_BY_MASK, _FROM_START, _FROM_END, _WINDOW = 1, 2, 3, 4
_UNLIMITED = 2**31 - 1


class _Mask(NamedTuple):
    value: Value
    hides: bool
    """Whether true hides a score, and does not show it."""


def raise_attention(b: Builder) -> None:
    scores, value, shown = Wildcard(), Wildcard(), Wildcard()
    softmax = Call("SoftmaxV2", scores, axes=[-1])
    weights = maybe("Cast", OneOf(Call("SelectV2", shown, softmax, 0), softmax))
    # Overlapping windows of one row give the sparse modes' triangle without a matrix being held.
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(2 * _COMPRESSED - 1) >= _COMPRESSED, _COMPRESSED)
    triangle = functools.cache(lambda: b.const(windows[::-1]))

    def build(match: Match) -> Any:
        product, scale, masks = _peeled(b, match[scores])
        if product.node.op_type != "BatchMatMul" or attr_value(product.node, "adj_x1") or product.type.rank != 4:
            return None
        key = operand(product, 1)
        key = key if attr_value(product.node, "adj_x2") else b.swap(key)
        (query, query_scale), (key, key_scale) = (unscaled(unwidened(x)) for x in (operand(product), key))
        if shape_of(match[scores]) != shape_of(product):
            return None
        operands = [unwidened(x) for x in (query, key, match[value])]
        y = _fused(b, operands, scale * query_scale * key_scale, masks, match.get(shown), triangle)
        return y and b.cast(y, match.outputs[0].type.dtype)

    rewrite(b, Call("BatchMatMul", weights, value, adj_x1=False, adj_x2=False), build)


def _peeled(b: Builder, scores: Value) -> tuple[Value, float, list[_Mask]]:
    """What is under the casts, masks and factors of the scores; the factors' product; and the masks."""
    masks = []
    while True:
        kind = scores.node.op_type
        if kind == "Cast" and operand(scores).type.dtype in FUSED_DTYPES:
            scores = operand(scores)
        elif kind == "SelectV2" and (slots := [k for k in (1, 2) if hides_scores(operand(scores, k))]):
            masks.append(_Mask(operand(scores), slots[0] == 1))
            scores = operand(scores, 3 - slots[0])
        elif kind == "Add" and (found := [(k, x) for k in (1, 0) if (x := _additive(b, operand(scores, k)))]):
            masks.append(found[0][1])
            scores = operand(scores, 1 - found[0][0])
        else:
            product, scale = unscaled(scores)
            return unwidened(product), scale, masks


def _additive(b: Builder, bias: Value) -> _Mask | None:
    """The mask behind a bias that is 0 for scores that show, and as low as can be for the others."""
    bias = unwidened(bias)
    if (array := literal(bias)) is not None and len(levels := np.unique(array)) == 2 and levels[1] == 0:
        return _Mask(b.const(array == 0), False) if hides_scores(b.const(levels[0])) else None
    if bias.node.op_type == "SelectV2" and shape_of(operand(bias)) == shape_of(bias):
        for slot in (1, 2):
            if hides_scores(operand(bias, slot)) and number(operand(bias, 3 - slot)) == 0:
                return _Mask(operand(bias), slot == 1)
    return None


def _ungrouped(b: Builder, x: Value) -> Value:
    """Keys or values before each head was repeated for its group of query heads."""
    batch, heads, length, depth = shape_of(x)
    spread = unviewed(x)
    if spread.node.op_type == "BroadcastTo":
        once, wide = shape_of(operand(spread)), shape_of(spread)
        if len(wide) == 5 and once == [batch, wide[1], 1, length, depth] and wide[:1] + wide[3:] == once[:1] + once[3:]:
            return unwidened(b.reshape(operand(spread), [batch, wide[1], length, depth]))
        if once == [batch, 1, length, depth] and wide == [batch, heads, length, depth]:
            return unwidened(operand(spread))
    return x


def _whole_cache(x: Value) -> Value | None:
    """The tensor whose first positions x is, where their number varies."""
    if x.node.op_type != "Slice" or (offsets := literal(operand(x, 1))) is None or offsets.any():
        return None
    whole, part = shape_of(operand(x)), shape_of(x)
    return operand(x) if whole[:2] + whole[3:] == part[:2] + part[3:] else None


def _fused(b: Builder, operands: list[Value], scale: float, masks: list[_Mask], zeroed: Any, triangle: Any) -> Any:
    """`zeroed` is the mask outside of which the weights are set to 0, so that a row that sees nothing gives 0."""
    if any(x.type.rank != 4 for x in operands):
        return None
    query, key, value = operands
    if (grouped := [_ungrouped(b, x) for x in (key, value)])[0].type.shape[1] == grouped[1].type.shape[1]:
        key, value = grouped
    if len({x.type.dtype for x in (query, key, value)}) > 1 or query.type.dtype not in FUSED_DTYPES:
        return None
    (batch, heads, rows, depth), (_, kv_heads, columns, _) = shape_of(query), shape_of(key)
    if not all(isinstance(size, int) for size in (heads, kv_heads, depth)) or heads % kv_heads != 0:
        return None
    if shape_of(value)[:3] != [batch, kv_heads, columns] or shape_of(key)[0] != batch:
        return None
    options: dict[str, Any] = {"num_heads": heads, "num_key_value_heads": kv_heads, "scale_value": scale}
    is_safe = zeroed is not None and masks == [_Mask(zeroed, False)]
    sparse = _sparse_mode(b, masks, rows, columns)
    if zeroed is not None and not is_safe and not _is_mask_of(b, zeroed, masks):
        return None
    if sparse is None:
        mask = masks[0].value
        shape = [*[1] * (4 - mask.type.rank), *shape_of(mask)]
        if not is_safe or shape[1] != 1:
            return None
        hidden = b.broadcast(b.reshape(b.call("LogicalNot", mask), shape), [shape[0], 1, rows, columns])
        options |= {"atten_mask": hidden, "sparse_mode": _BY_MASK, "inner_precise": 2}
        return b.call("PromptFlashAttention", query, key, value, input_layout="BNSD", **options)
    length = None
    if (whole_key := _whole_cache(key)) and (whole_value := _whole_cache(value)):
        key, value = whole_key, whole_value
        length = b.reshape(b.call("Add", b.scalar(columns - rows), b.scalar(rows)), [1])
    if rows == 1 and not sparse:
        options["actual_seq_lengths"] = length
        return b.call("IncreFlashAttention", query, [key], [value], input_layout="BNSD", **options)
    options |= {**sparse, "atten_mask": triangle()} if sparse else {"next_tokens": _UNLIMITED}
    return b.call(
        "PromptFlashAttention", query, key, value, actual_seq_lengths_kv=length, input_layout="BNSD", **options
    )


def _is_mask_of(b: Builder, zeroed: Value, masks: list[_Mask]) -> bool:
    """Whether `zeroed` is false only where an additive mask of `masks` is -inf."""
    is_finite = zeroed.node.op_type == "NotEqual" and number(operand(zeroed, 1)) == -math.inf
    return is_finite and _additive(b, operand(zeroed)) in masks


def _sparse_mode(b: Builder, masks: list[_Mask], rows: Number, columns: Number) -> dict[str, int] | None:
    """The attributes that stand for the masks, if those are a band in which each row sees a key."""
    if not masks:
        return {}
    mask, hides = masks[0]
    band = band_of(b, mask, rows, columns, hides=hides) if len(masks) == 1 and mask.type.dtype is BOOL else None
    if band is None or band == Band():
        return None if band is None else {}
    if isinstance(columns - rows, int) and columns < rows and band != Band(high=0):
        return None
    if band.low is None and band.high == columns - rows:
        return {} if rows == 1 else {"sparse_mode": _FROM_END}
    if band == Band(high=0):
        return {"sparse_mode": _FROM_START}
    before, after = (None if edge is None else edge - (columns - rows) for edge in band)
    if isinstance(before, int) and isinstance(after, int) and before <= 0 <= after:
        return {"sparse_mode": _WINDOW, "pre_tokens": -before, "next_tokens": after}
    return None

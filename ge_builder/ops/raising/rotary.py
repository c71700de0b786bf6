"""Rotary position embedding, in its usual spellings, becomes RotaryMul or RotaryPositionEmbedding."""

from __future__ import annotations

from typing import Any

from ge_builder.ir import Value
from ge_builder.ops.editing.builder import Builder, shape_of
from ge_builder.ops.editing.patterns import Call, Match, Wildcard, rewrite
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.parts import FUSED_DTYPES, halved, number

_INTERLEAVED = 1


def raise_rotary(b: Builder) -> None:
    x, first, second, cos, sin, axis = (Wildcard() for _ in range(6))
    pairs = Call("Pack", Call("Neg", second), first)

    def fits(whole: Value | None, match: Match, parts: int) -> bool:
        """Whether the tables are as wide as one of so many parts of the last axis, and broadcast over the rest."""
        y, tables = match.outputs[0], (match[cos], match[sin])
        if whole is None or y.type.dtype not in FUSED_DTYPES or shape_of(whole) != shape_of(y):
            return False
        return all(table.type.rank and table.type.shape[-1] * parts == y.type.shape[-1] for table in tables)

    def on_halves(match: Match) -> Any:
        whole = halved(match[first], match[second])
        if whole is match[x] and number(match[axis]) == whole.type.rank - 1 and fits(whole, match, 1):
            return b.call("RotaryMul", whole, match[cos], match[sin])
        return None

    def on_pairs(match: Match) -> Any:
        whole = halved(match[first], match[second], interleaved=True)
        if whole is match[x] and attr_value(match[pairs].node, "axis") == whole.type.rank and fits(whole, match, 1):
            return b.call("RotaryPositionEmbedding", whole, match[cos], match[sin], mode=_INTERLEAVED)
        return None

    def half_by_half(match: Match) -> Any:
        plain = halved(match[first], match[second])
        whole = plain or halved(match[first], match[second], interleaved=True)
        if not (whole and fits(whole, match, 2) and number(match[axis]) == whole.type.rank - 1):
            return None
        tables = [b.concat([match[table]] * 2, -1) for table in (cos, sin)]
        return b.call("RotaryMul", plain or b.concat([match[first], match[second]], -1), *tables)

    rewrite(b, x * cos + Call("ConcatV2", Call("Neg", second), first, axis) * sin, on_halves)
    rewrite(b, x * cos + Call("Reshape", pairs, ...) * sin, on_pairs)
    rewrite(b, Call("ConcatV2", first * cos - second * sin, second * cos + first * sin, axis), half_by_half)

"""Reading an attention mask from the way it is computed: which band of keys does each query see?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ge_builder.ir import Array, DataType, Value, polynomial
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.polynomial import Number
from ge_builder.ops.editing.builder import BOOL, VIEWS, Builder, literal, operand, shape_of
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.parts import number

_ROW, _COLUMN = -2, -1
_AT_MOST = {"LessEqual": (1, 0), "Less": (1, 1), "GreaterEqual": (-1, 0), "Greater": (-1, 1)}
"""A comparison holds where sign * (x1 - x2) + margin <= 0."""


class Band(NamedTuple):
    """Row i sees the columns from i + `low` to i + `high`. None is no limit."""

    low: Number | None = None
    high: Number | None = None


class _Affine(NamedTuple):
    """An integer tensor whose elements are `offset` plus a multiple of the index along some axes, counted from -1."""

    offset: Number
    steps: dict[int, int]

    def plus(self, other: _Affine, sign: int) -> _Affine:
        steps = {axis: self.steps.get(axis, 0) + sign * other.steps.get(axis, 0) for axis in self.steps | other.steps}
        return _Affine(self.offset + sign * other.offset, {axis: step for axis, step in steps.items() if step})


def _long_axes(x: Value) -> list[tuple[int, Number]]:
    return [(axis - x.type.rank, size) for axis, size in enumerate(shape_of(x)) if size != 1]


def _affine(b: Builder, x: Value) -> _Affine | None:
    node = x.node
    if x.type.dtype in FLOATING or x.type.dtype is BOOL:
        return None
    if (array := literal(x)) is not None and len(axes := _long_axes(x)) == 1 and array.size:
        first, *rest = array.ravel().tolist()
        return _Affine(first, {axes[0][0]: 1}) if rest == list(range(first + 1, first + array.size)) else None
    if not x.type.rank or (x.type.size == 1 and x.type.value is not None):
        return _Affine(b.number_in(x), {})
    if node.op_type == "Range" and number(operand(x, 2)) == 1:
        return _Affine(b.number_in(operand(x)), {-1: 1} if _long_axes(x) else {})
    if node.op_type in ("Add", "Sub"):
        left, right = _affine(b, operand(x)), _affine(b, operand(x, 1))
        return left.plus(right, 1 if node.op_type == "Add" else -1) if left and right else None
    if node.op_type == "BroadcastTo":
        return _affine(b, operand(x))
    if node.op_type in _ALONG_ROWS:
        return _ALONG_ROWS[node.op_type](b, x)
    if node.op_type in VIEWS and (inner := _affine(b, operand(x))):
        old, new = _long_axes(operand(x)), _long_axes(x)
        if [size for _, size in old] == [size for _, size in new]:
            moved = {before: after for (before, _), (after, _) in zip(old, new, strict=True)}
            return _Affine(inner.offset, {moved[axis]: step for axis, step in inner.steps.items()})
    return None


def _along_row(b: Builder, x: Value) -> tuple[Number, int] | None:
    """The first element and the step of an integer tensor that changes only along its last axis."""
    found = _affine(b, x)
    return (found.offset, found.steps.get(-1, 0)) if found and found.steps.keys() <= {-1} else None


def _row(x: Value, first: Number, step: int) -> _Affine:
    return _Affine(first, {-1: step} if step and shape_of(x)[-1] != 1 else {})


def _sliced(b: Builder, x: Value) -> _Affine | None:
    if x.node.op_type == "Slice":
        start = None if (offsets := literal(operand(x, 1))) is None else int(offsets[-1])
    else:
        is_plain = (number(operand(x, 3)), number(operand(x, 4))) == (x.type.rank - 1, 1)
        start = number(operand(x, 1)) if is_plain else None
    row = _along_row(b, operand(x))
    return _row(x, row[0] + start * row[1], row[1]) if row and start is not None and start >= 0 else None


def _joined(b: Builder, x: Value) -> _Affine | None:
    """One element in front of a row that goes on from it."""
    if len(x.node.inputs) != 3 or number(operand(x, 2)) != x.type.rank - 1 or shape_of(operand(x))[-1] != 1:
        return None
    head, tail = (_along_row(b, operand(x, slot)) for slot in (0, 1))
    return _row(x, head[0], tail[1]) if head and tail and head[0] + tail[1] == tail[0] else None


def _indexed(b: Builder, x: Value) -> _Affine | None:
    row, last = _along_row(b, operand(x)), operand(x, -1)
    if not (row and len(x.node.inputs) == operand(x).type.rank + 1 and (index := _affine(b, last))):
        return None
    if row[1] and not (index.offset == 0 and all(step > 0 for step in index.steps.values())):
        return None  # an index that may be negative counts from the end
    return _Affine(row[0], {}).plus(index, row[1])


def _counted(b: Builder, x: Value) -> _Affine | None:
    """A running count of differences between equal tensors is 0."""
    flags = operand(x)
    is_count = flags.node.op_type == "Cast" and operand(flags).node.op_type == "NotEqual"
    return _Affine(0, {}) if is_count and _are_equal(b, operand(flags)) else None


def _are_equal(b: Builder, comparison: Value) -> bool:
    left, right = (_affine(b, operand(comparison, slot)) for slot in (0, 1))
    return left is not None and left == right


_ALONG_ROWS = {
    "Slice": _sliced,
    "StridedSliceV2": _sliced,
    "ConcatV2": _joined,
    "IndexByTensor": _indexed,
    "Cumsum": _counted,
}
"""transformers looks for packed sequences in the positions with these, and finds none in 0, 1, 2, ..."""


def band_of(b: Builder, mask: Value, rows: Number, columns: Number, *, hides: bool = False) -> Band | None:
    """The band where a bool mask over scores of so many rows and columns is true, or with `hides` false."""
    node, kind = mask.node, mask.node.op_type
    if (array := literal(mask)) is not None:
        return Band() if (array != hides).all() else _literal_band(array != hides, rows, columns)
    if kind == "Fill":
        return Band() if number(operand(mask, 1)) == (not hides) else None
    is_same = kind == "Cast" and operand(mask).type.dtype is BOOL
    if is_same or kind == "BroadcastTo" or (kind in VIEWS and _long_axes(mask) == _long_axes(operand(mask))):
        return band_of(b, operand(mask), rows, columns, hides=hides)
    if kind == "LogicalNot":
        return band_of(b, operand(mask), rows, columns, hides=not hides)
    if kind == ("LogicalOr" if hides else "LogicalAnd"):
        first, second = (band_of(b, operand(mask, slot), rows, columns, hides=hides) for slot in (0, 1))
        return None if first is None or second is None else _both(first, second)
    if kind == ("Triu" if hides else "Tril") and shape_of(mask)[-2:] == [rows, columns]:
        inner = operand(mask)
        is_full = band_of(b, inner, rows, columns) == Band()
        return Band(high=attr_value(node, "diagonal") - hides) if is_full else None
    if kind == "Equal" and not hides and _are_equal(b, mask):
        return Band()
    if kind not in _AT_MOST:
        return None
    left, right = _affine(b, operand(mask)), _affine(b, operand(mask, 1))
    if left is None or right is None:
        return None
    sign, margin = _AT_MOST[kind]
    sign, margin = (-sign, 1 - margin) if hides else (sign, margin)
    excess = _Affine(margin, {}).plus(left.plus(right, -1), sign)
    for step in (1, -1):  # an axis of size 1 has only the index 0, so any step fits it
        if excess.steps == {axis: n for axis, n, size in ((_COLUMN, step, columns), (_ROW, -step, rows)) if size != 1}:
            return Band(high=-excess.offset) if step == 1 else Band(low=excess.offset)
    return None


def _literal_band(shows: Array, rows: Number, columns: Number) -> Band | None:
    if not (isinstance(rows, int) and isinstance(columns, int) and np.any(shows)):
        return None
    distance = np.arange(columns) - np.arange(rows)[:, None]
    distance, shown = np.broadcast_arrays(distance, shows)
    low, high = int(distance[shown].min()), int(distance[shown].max())
    is_band = np.array_equal(shown, (low <= distance) & (distance <= high))
    return Band(None if low == 1 - rows else low, high) if is_band else None


def _both(first: Band, second: Band) -> Band:
    lows, highs = ([x for x in pair if x is not None] for pair in zip(first, second, strict=True))
    low = polynomial.greatest(lows[0], lows[-1]) if lows else None
    return Band(low, polynomial.least(highs[0], highs[-1]) if highs else None)


def hides_scores(fill: Value) -> bool:
    """Whether a score of this value has no weight beside any real one: -inf, or its dtype's lowest number."""
    value = number(fill)
    return value is not None and value <= (-65504 if fill.type.dtype is DataType.DT_FLOAT16 else -1e38)

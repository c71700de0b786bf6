"""Operators that read or write at positions that a tensor holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import DataType, Value
from ge_builder.ops.editing.builder import BOOL, INT64, VIEWS, literal, operand, shape_of

_MASKS = (BOOL, DataType.DT_UINT8)
_KEEP_SIGN = VIEWS | {"Cast", "BroadcastTo", "Transpose", "StridedSliceV2", "Slice", "GatherV2", "GatherElements"}
_POSITIONS = {("Sort", 1), ("TopKV2", 1), ("ArgMaxV2", 0), ("ArgMin", 0)}


def _is_natural(b: Conversion, x: Value) -> bool:
    """Whether the way in which an index is made shows that it is never negative."""
    node = x.node
    if (array := literal(x)) is not None:
        return bool((array >= 0).all())
    if node.op_type in _KEEP_SIGN:
        return _is_natural(b, operand(x))
    if node.op_type in ("Add", "Mul", "FloorDiv"):
        return all(_is_natural(b, y) for y in filter(None, node.inputs))
    if node.op_type == "Range":
        return _is_natural(b, operand(x)) and _is_natural(b, operand(x, 2))
    return (node.op_type, max(x.index, 0)) in _POSITIONS


@converts("embedding")
def _embedding(b: Conversion, weight: Value, ids: Value, *_: Any) -> Any:
    return b.call("GatherV2", weight, ids, 0)


@converts("index_select")
def _index_select(b: Conversion, x: Value, dim: int, index: Value) -> Any:
    return b.call("GatherV2", x, b.reshape(index, shape_of(index) or [1]), dim % x.type.rank) if x.type.rank else x


@converts("gather")
def _gather(b: Conversion, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Any:
    return b.call("GatherElements", x, index, dim=dim)


@converts("index _unsafe_index")
def _index(b: Conversion, x: Value, indices: Sequence[Value | None]) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    refuse_unless(all(y.type.dtype not in _MASKS for y in given.values()), "the size of x[mask] depends on the data")
    if len(given) == 1:
        ((axis, index),) = given.items()
        return b.call("GatherV2", x, index, axis, negative_index_support=not _is_natural(b, index))
    mask = [int(axis in given) for axis in range(len(indices))]
    return b.call("IndexByTensor", x, [b.cast(index, INT64) for index in given.values()], indices_mask=mask)


@converts("index_put _unsafe_index_put")
def _index_put(b: Conversion, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    values, shape = b.cast(values, b.dtype), shape_of(x)
    if any(index.type.dtype in _MASKS for index in given.values()):
        refuse_unless(len(given) == 1 and values.type.size == 1, "x[mask] = y is converted only for a single number y")
        ((axis, mask),) = given.items()
        mask = b.reshape(b.cast(mask, BOOL), [*shape_of(mask), *[1] * (len(shape) - axis - mask.type.rank)])
        values = b.reshape(values, [])
        return b.call("SelectV2", mask, b.call("Add", x, values) if accumulate else values, x)
    # The indexed axes become one, in the place where torch puts the indices' axes.
    axes = list(given)
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(len(shape)) if axis not in given]
    order = [*others[:first], *axes, *others[first:]]
    before, after = [shape[axis] for axis in others[:first]], [shape[axis] for axis in others[first:]]
    place: Any = None
    for axis, index in given.items():
        index, size = b.cast(index, INT64), b.scalar(shape[axis])
        index = index if _is_natural(b, index) else b.call("FloorMod", index, size)
        place = index if place is None else b.call("Add", b.call("Mul", place, size), index)
    count: Any = math.prod(shape_of(place))
    flat = b.reshape(b.transpose(x, order), [*before, math.prod(shape[axis] for axis in axes), *after])
    wanted = [*before, *shape_of(place), *after]
    values = b.reshape(values, shape_of(values)[max(values.type.rank - len(wanted), 0) :])
    rows = b.reshape(b.broadcast(values, wanted), [*before, count, *after])
    written = _put(b, flat, first, b.reshape(place, [count]), rows, "add" if accumulate else "none")
    return b.transpose(b.reshape(written, [shape[axis] for axis in order]), [order.index(k) for k in range(len(order))])


def _put(b: Conversion, x: Value, dim: int, index: Value, rows: Value, reduction: str) -> Any:
    """x with the slices of `rows` along one axis at the positions `index`."""
    shape, axis = shape_of(rows), dim % x.type.rank
    places = b.broadcast(b.reshape(index, [shape[axis], *[1] * (len(shape) - axis - 1)]), shape)
    return b.call("ScatterElements", x, places, b.cast(rows, x.type.dtype), axis=axis, reduction=reduction)


@converts("index_copy")
def _index_copy(b: Conversion, x: Value, dim: int, index: Value, rows: Value) -> Any:
    return _put(b, x, dim, index, rows, "none")


@converts("index_add")
def _index_add(b: Conversion, x: Value, dim: int, index: Value, rows: Value, alpha: Any = 1) -> Any:
    return _put(b, x, dim, index, rows if alpha == 1 else b.call("Mul", rows, b.tensor(alpha, b.dtype)), "add")


@converts("scatter")
def _scatter(b: Conversion, x: Value, dim: int, index: Value, source: Any, reduce: str = "none") -> Any:
    if isinstance(source, Value) and source.type.rank:
        for axis, size in enumerate(shape_of(index)):
            source = b.narrow(source, axis, 0, size)
    else:
        source = b.full(shape_of(index), source, b.dtype)
    return b.call("ScatterElements", x, index, source, axis=dim, reduction="mul" if reduce == "multiply" else reduce)


@converts("scatter_add")
def _scatter_add(b: Conversion, x: Value, dim: int, index: Value, source: Value) -> Any:
    return _scatter(b, x, dim, index, source, "add")


@converts("scatter_reduce")
def _scatter_reduce(
    b: Conversion, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Any:
    refuse_unless(reduce in ("sum", "prod"), f'ScatterElements has no reduction "{reduce}"')
    if not include_self:
        x = _scatter(b, x, dim, index, int(reduce == "prod"))
    return _scatter(b, x, dim, index, source, "add" if reduce == "sum" else "mul")


@converts("searchsorted.Tensor")
def _searchsorted(
    b: Conversion, ordered: Value, x: Value, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    if ordered.type.dtype is not x.type.dtype:
        return NotImplemented
    return b.call("SearchSorted", ordered, x, sorter, right=right or side == "right")

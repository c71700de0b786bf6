"""Operators that move elements by their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ge_builder.importers.pytorch.aliasing import replace_part
from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import Value, polynomial
from ge_builder.ir.polynomial import Number, Undecidable
from ge_builder.ops.editing.builder import shape_of

_END = 2**63 - 1


@converts("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze prims::squeeze prims::split_dim")
def _reshape(b: Conversion, x: Value, *_: Any) -> Any:
    return b.reshape(x, b.shape)


@converts("unsqueeze")
def _unsqueeze(b: Conversion, x: Value, dim: int) -> Any:
    shape, axis = shape_of(x), dim % (x.type.rank + 1)
    return b.reshape(x, [*shape[:axis], 1, *shape[axis:]])


@converts("view.dtype")
def _bitcast(b: Conversion, x: Value, _: torch.dtype) -> Any:
    refuse_unless(b.shape == shape_of(x), "the two dtypes differ in width")
    return x if x.type.dtype is b.dtype else b.call("Bitcast", x, type=b.dtype)


@converts("permute prims::transpose")
def _permute(b: Conversion, x: Value, order: Sequence[int]) -> Any:
    return b.transpose(x, order)


@converts("transpose t")
def _transpose(b: Conversion, x: Value, *axes: int) -> Any:
    return b.swap(x, *axes) if x.type.rank > 1 else x


@converts("expand expand_as broadcast_to")
def _expand(b: Conversion, x: Value, *_: Any, implicit: bool = False) -> Any:
    return b.broadcast(x, b.shape)


@converts("prims::broadcast_in_dim")
def _broadcast_in_dim(b: Conversion, x: Value, shape: Sequence[Number], axes: Sequence[int]) -> Any:
    kept = dict(zip(axes, shape_of(x), strict=True))
    return b.broadcast(b.reshape(x, [kept.get(axis, 1) for axis in range(len(shape))]), shape)


@converts("repeat")
def _repeat(b: Conversion, x: Value, times: Sequence[Number]) -> Any:
    x = b.reshape(x, [*[1] * (len(times) - x.type.rank), *shape_of(x)])
    return x if all(n == 1 for n in times) else b.call("Tile", x, b.vector(times))


@converts("repeat_interleave.self_int")
def _repeat_interleave(b: Conversion, x: Value, times: Number, dim: int | None, output_size: Any = None) -> Any:
    shape, end = shape_of(x), x.type.rank if dim is None else dim % x.type.rank + 1
    spread = b.broadcast(b.reshape(x, [*shape[:end], 1, *shape[end:]]), [*shape[:end], times, *shape[end:]])
    return b.reshape(spread, b.shape)


@converts("cat concat concatenate")
def _cat(b: Conversion, parts: Sequence[Value], dim: int) -> Any:
    kept = [x for x in parts if x.type.rank == len(b.shape) and x.type.shape[dim] != 0] or parts[:1]
    return b.concat([b.cast(x, b.dtype) for x in kept], dim)


@converts("stack")
def _stack(b: Conversion, parts: Sequence[Value], dim: int) -> Any:
    return b.call("Pack", [b.cast(x, b.dtype) for x in parts], axis=dim % len(b.shape))


@converts("split split_with_sizes chunk unsafe_split unsafe_chunk unsafe_split_with_sizes")
def _split(b: Conversion, x: Value, _: Any, dim: int) -> Any:
    lengths = [b.symbols.of(part.shape[dim]) for part in b.examples]
    if len(lengths) == 1:
        return [x]
    return b.call("SplitV", x, b.vector(lengths), dim % x.type.rank, num_split=len(lengths))


@converts("unbind")
def _unbind(b: Conversion, x: Value, dim: int) -> Any:
    return b.call("Unpack", x, num=len(b.examples), axis=dim % x.type.rank)


def _from_start(b: Conversion, index: Number, size: Number) -> Number:
    """An index that may count from the end, counted from the start."""
    try:
        return index + size if index < 0 else index
    except Undecidable:
        scalar = b.scalar(index)
        return b.number_in(b.call("SelectV2", b.call("Less", scalar, 0), b.scalar(index + size), scalar))


@converts("slice")
def _slice(b: Conversion, x: Value, dim: int, start: Any, end: Any, step: Any) -> Any:
    start, end, size = start or 0, _END if end is None else end, shape_of(x)[dim]
    if step == 1 and start == 0 and (end in (_END, size) or (isinstance(size, int) and b.shape[dim] == size)):
        return x
    if step == 1 and not (isinstance(start, int) and isinstance(end, int)):
        return b.narrow(x, dim, polynomial.greatest(_from_start(b, start, size), 0), b.shape[dim])
    return b.call("StridedSliceV2", x, *(b.vector([n]) for n in (start, end, dim % x.type.rank, step)))


@converts("narrow.default")
def _narrow(b: Conversion, x: Value, dim: int, start: Number, length: Number) -> Any:
    return b.narrow(x, dim, _from_start(b, start, shape_of(x)[dim]), length)


@converts("select")
def _select(b: Conversion, x: Value, dim: int, index: Number) -> Any:
    shape, axis = shape_of(x), dim % x.type.rank
    if shape[axis] == 1:
        return b.reshape(x, shape[:axis] + shape[axis + 1 :])
    return b.call("GatherV2", x, b.scalar(_from_start(b, index, shape[axis])), axis)


@converts("slice_scatter")
def _slice_scatter(b: Conversion, x: Value, part: Value, dim: int, start: Any, end: Any, step: Any) -> Any:
    if step != 1:
        return NotImplemented
    size = shape_of(x)[dim]
    first = polynomial.least(polynomial.greatest(_from_start(b, start or 0, size), 0), size)
    return replace_part(b, x, dim % x.type.rank, first, b.cast(part, b.dtype))


@converts("select_scatter")
def _select_scatter(b: Conversion, x: Value, part: Value, dim: int, index: Number) -> Any:
    first = _from_start(b, index, shape_of(x)[dim])
    return replace_part(b, x, dim % x.type.rank, first, _unsqueeze(b, b.cast(part, b.dtype), dim))


@converts("flip prims::rev")
def _flip(b: Conversion, x: Value, dims: Sequence[int]) -> Any:
    return b.call("ReverseV2", x, [dim % x.type.rank for dim in dims]) if x.type.rank and dims else x


@converts("pad")
def _pad(b: Conversion, x: Value, amounts: Sequence[Number], mode: str, value: Any) -> Any:
    if all(amount == 0 for amount in amounts):
        return x
    pairs = [amounts[k : k + 2] or [0, 0] for k in range(0, 2 * x.type.rank, 2)]
    paddings = b.vector([amount for pair in reversed(pairs) for amount in pair])
    filling = b.tensor(value or 0, b.dtype) if mode == "constant" else None
    return b.call("PadV3", x, paddings, filling, mode="edge" if mode == "replicate" else mode)


@converts("constant_pad_nd")
def _constant_pad(b: Conversion, x: Value, amounts: Sequence[Number], value: Any) -> Any:
    return _pad(b, x, amounts, "constant", value)


@converts("unfold")
def _unfold(b: Conversion, x: Value, dim: int, size: int, step: int) -> Any:
    axis = dim % x.type.rank
    starts = b.reshape(b.call("Mul", b.arange(b.shape[axis]), step), [b.shape[axis], 1])
    windows = b.call("GatherV2", x, b.call("Add", starts, np.arange(size)), axis)
    return b.transpose(windows, [*(k for k in range(x.type.rank + 1) if k != axis + 1), axis + 1])


@converts("diagonal")
def _diagonal(b: Conversion, x: Value, offset: int, first: int, second: int) -> Any:
    axes, (*others, length) = [first % x.type.rank, second % x.type.rank], b.shape
    rows, columns = (shape_of(x)[axis] for axis in axes)
    matrices = b.transpose(x, [*(axis for axis in range(x.type.rank) if axis not in axes), *axes])
    places = b.call("Mul", b.arange(length), b.scalar(columns + 1))
    places = b.call("Add", places, b.scalar(offset if offset >= 0 else -offset * columns))
    return b.call("GatherV2", b.reshape(matrices, [*others, rows * columns]), places, len(others))

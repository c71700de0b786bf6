"""Lower the reading of keys and values: only the part in use is copied, widened or dequantised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ge_builder.ir import DataType
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention.call import AttentionArgs, sizes_of
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import vector_of

Operands = AttentionArgs[Operand]


class Window(NamedTuple):
    """The keys and values as [B, Nkv, columns, D], cut after the last one that any batch uses."""

    key: Operand
    value: Operand
    columns: Operand
    """A vector of one element."""
    first: Operand | None
    """Where each batch's valid keys begin; None for 0."""
    stop: Operand | None
    """Where each batch's valid keys end; None if all end with the last column."""


def depths_of(onnx: Emitter, call: Operands) -> tuple[Operand, Operand]:
    """The size of a head of the query and the key, and of the value, as vectors of one element."""

    def depth(x: Operand, layout: str, heads: int) -> Operand:
        size = sizes_of(x.shape, layout, heads).depth
        return onnx.constant([size]) if size >= 0 else onnx.dim(x, -1) / (heads if layout == "BSH" else 1)

    value = call.values[0]
    return depth(call.query, call.layout, call.heads), depth(value, call.cache_layout(value), call.kv_heads)


def as_bnsd(onnx: Emitter, x: Operand, layout: str, heads: int, depth: Operand) -> Operand:
    if layout == "BSH" and depth.value is None:  # ONNX Runtime makes a lone open size -1, which fails if x is empty
        x = onnx.Reshape(x, vector_of(onnx, onnx.Shape(x, end=2), heads, depth), allowzero=1)
    elif layout == "BSH":
        x = onnx.Reshape(x, vector_of(onnx, 0, 0, heads, depth))
    elif layout == "TND":
        x = onnx.Unsqueeze(x, [0])
    return x if layout == "BNSD" else onnx.Transpose(x, perm=[0, 2, 1, 3])


def per_channel(onnx: Emitter, x: Operand, heads: int, depth: Operand) -> Operand:
    """One element, or one for each channel, in a shape that broadcasts to BNSD."""
    return onnx.Reshape(onnx.Expand(onnx.Reshape(x, [-1]), depth * heads), [heads, 1, -1])


def batch_lengths(onnx: Emitter, call: Operands, lengths: Operand) -> Operand:
    """An int64 vector with one length for all batches, or one for each."""
    vector = onnx.cast(lengths, d.INT64)
    if not lengths.rank:
        return onnx.Unsqueeze(vector, [0])
    if lengths.shape[0] == 1 or lengths.shape[0] == call.sizes.batch >= 0:
        return vector
    return onnx.Slice(vector, [0], onnx.dim(call.query, 0))


def require_within(onnx: Emitter, x: Operand, most: Operand) -> None:
    onnx.require(onnx.And(onnx.GreaterOrEqual(x, 0), onnx.LessOrEqual(x, most)))


def _require_length(onnx: Emitter, length: Operand, capacity: int) -> None:
    """`require_within` for one length, in one node: TopK refuses any other k, and has no row to sort here."""
    if not onnx.exporting:
        no_rows = np.zeros((0, capacity), np.float32)
        onnx.guards.append(onnx.multi("TopK", [d.FLOAT, d.INT64], no_rows, length)[0])


def read(onnx: Emitter, call: Operands) -> Window:
    layout, depths, dtype = call.cache_layout(call.keys[0]), depths_of(onnx, call), call.query.dtype
    axis = 0 if layout == "TND" else layout.index("S")
    pair = [call.keys[0], call.values[0]]
    columns, first, stop = onnx.dim(pair[0], axis), None, None
    if len(call.keys) > 1:
        stop = onnx.Concat(*(onnx.dim(key, axis) for key in call.keys), axis=0)
        columns = onnx.ReduceMax(stop)
        pair = [_joined(onnx, tensors, axis, columns, dtype) for tensors in (call.keys, call.values)]
    if call.kv_lengths is not None and layout != "TND":
        capacity = columns if call.block_table is None else onnx.dim(call.block_table, 1) * call.block_size
        stop = batch_lengths(onnx, call, call.kv_lengths)
        if (padding := call.read_kv_padding) is not None:
            padding = onnx.Max(onnx.Reshape(onnx.cast(padding, d.INT64), [1]), 0)
            require_within(onnx, padding, capacity)
            capacity = capacity - padding
        alike = call.sizes.batch == 1 or call.kv_lengths.shape in ((), (1,))
        if call.block_table is not None or padding is not None:
            require_within(onnx, stop, capacity)
        if padding is not None:
            columns, first, stop = capacity, capacity - stop, None
        else:
            columns = stop if alike else onnx.ReduceMax(stop)
            if call.block_table is not None:
                pair = _gathered(onnx, call, stop, columns)
            elif alike and capacity.value is not None:
                _require_length(onnx, stop, capacity.value.item())
            else:
                require_within(onnx, stop, capacity)
            stop = None if alike else stop
        pair = [onnx.Slice(x, [0], columns, [axis]) for x in pair]
    pair = [as_bnsd(onnx, onnx.cast(x, dtype), layout, call.kv_heads, depths[k]) for k, x in enumerate(pair)]
    for k, how in enumerate(call.dequantisations):
        for combine, factors in ((onnx.Add, how.offset), (onnx.Mul, how.scale)):
            if factors is not None:
                factors = onnx.cast(factors if how.row is None else onnx.Gather(factors, [how.row]), dtype)
                pair[k] = combine(pair[k], per_channel(onnx, factors, call.kv_heads, depths[k]))
    return Window(pair[0], pair[1], columns, first, stop)


def _joined(onnx: Emitter, tensors: Sequence[Operand], axis: int, length: Operand, dtype: DataType) -> Operand:
    """Batches of different lengths, padded into one tensor."""
    wide = [onnx.cast(x, dtype) for x in tensors]
    padded = (onnx.Pad(x, vector_of(onnx, 0, length - onnx.dim(x, axis)), None, [axis]) for x in wide)
    return onnx.Concat(*padded, axis=0)


def _gathered(onnx: Emitter, call: Operands, lengths: Operand, longest: Operand) -> list[Operand]:
    """Each batch's blocks in a row, in the cache's layout."""
    assert call.block_table is not None
    size = call.block_size
    count = onnx.Max((longest + (size - 1)) / size, 1)
    table = onnx.Slice(onnx.cast(call.block_table, d.INT64), [0], count, [1])
    # Entries past a batch's length are not block numbers, and often hold -1.
    used = onnx.Less(onnx.Range(0, onnx.Squeeze(count), 1) * size, onnx.Unsqueeze(lengths, [1]))
    table = onnx.Where(used, table, 0)
    onnx.require(onnx.GreaterOrEqual(table, 0))
    pair = []
    for cache in (call.keys[0], call.values[0]):
        blocks = onnx.Gather(cache, table)
        if cache.rank == 4:
            blocks = onnx.Transpose(blocks, perm=[0, 2, 1, 3, 4])
        pair.append(onnx.Reshape(blocks, vector_of(onnx, *[0] * (cache.rank - 2), -1, onnx.dim(cache, -1))))
    return pair

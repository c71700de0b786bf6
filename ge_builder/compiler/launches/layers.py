"""The launches of the fused operators between a model's products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ge_builder.compiler.launches.tensors import SHARED_WORK, Tensor, require
from ge_builder.ir import Array, Shape
from ge_builder.ir.dtypes import to_numpy
from ge_builder.kernels import attention as attention_kernel
from ge_builder.kernels import rows
from ge_builder.kernels.code import LANES
from ge_builder.kernels.launch import Fixed, Launch
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.families.attention.base import InferenceAttention
from ge_builder.ops.families.attention.call import UNLIMITED, sizes_of
from ge_builder.ops.families.rotary.rotation import HALF


def rms_norm(op: Op, x: Tensor, gamma: Tensor, y: Tensor, rstd: Tensor, adds_one: bool = False) -> Launch:
    return add_rms_norm(op, x, None, gamma, y, rstd, None, adds_one)


def add_rms_norm(
    op: Op,
    x: Tensor,
    added: Tensor | None,
    gamma: Tensor,
    y: Tensor,
    rstd: Tensor,
    summed: Tensor | None,
    adds_one: bool = False,
) -> Launch:
    return Launch(
        rows.rms_norm,
        scratch=gamma.size,
        x=x.buffer(),
        added=added and added.buffer(),
        gamma=gamma.buffer(),
        adds_one=adds_one,
        y=y.buffer(),
        rstd=rstd.buffer(),
        summed=summed and summed.buffer(),
        epsilon=float(op.epsilon),
        rows=rstd.size,
        width=gamma.size,
    )


def row_starts(shape: Shape, full: Shape, axes: int) -> Array:
    """Where a tensor that broadcasts to `full` has its elements for each row, which spans the last `axes` axes."""
    shape, cut = (1,) * (len(full) - len(shape)) + shape, len(full) - axes
    starts = np.arange(math.prod(shape[:cut]), dtype=np.int64).reshape(shape[:cut]) * math.prod(shape[cut:])
    return (starts + np.zeros(full[:cut], np.int64)).flatten()


def rotary(op: Op, x: Tensor, cos: Tensor, sin: Tensor, *others: Any) -> Launch:
    *matrix, y = others
    require(op.mode == HALF and not any(matrix))
    return Launch(
        rows.rotary,
        x=x.buffer(),
        tables=[cos.buffer(), sin.buffer()],
        starts=[row_starts(table.shape, x.shape, 1) for table in (cos, sin)],
        y=y.buffer(),
        rows=math.prod(x.shape[:-1]),
        half=x.shape[-1] // 2,
    )


def swiglu(op: Op, x: Tensor, y: Tensor) -> Launch:
    count, half = math.prod(y.shape[: op.dim]), math.prod(y.shape[op.dim :])
    return Launch(rows.swiglu, x=x.buffer(), y=y.buffer(), rows=count, half=half)


def dynamic_quant(_: Op, x: Tensor, smooth: Tensor | None, ends: Tensor | None, y: Tensor, scale: Tensor) -> Launch:
    require(smooth is None and ends is None)
    return Launch(
        rows.quantise, x=x.buffer(), y=y.buffer({d.INT8}), scale=scale.buffer(), rows=scale.size, width=x.shape[-1]
    )


def scatter(op: Op, cache: Tensor, positions: Tensor, updates: Tensor, _: Tensor) -> Launch:
    require(len(positions.shape) < 2 and updates.size)
    axis = op.axis % len(cache.shape)
    return Launch(
        rows.write_cache,
        cache=cache.as_bytes(),
        positions=positions.buffer(d.INDEX),
        updates=updates.as_bytes(),
        batches=updates.shape[0],
        heads=math.prod(cache.shape[1:axis]),
        capacity=cache.shape[axis],
        tokens=updates.shape[axis],
        size=math.prod(cache.shape[axis + 1 :]) * to_numpy(cache.dtype).itemsize,
    )


def attention(op: InferenceAttention, *tensors: Any) -> Launch:
    """Dense attention whose only mask is a band. The kernel leaves a row that sees no key to the operator's own."""
    ports = len(op.proto.inputs)
    call, (out, *lse) = op.args(tensors[:ports]), tensors[ports:]
    require(len(call.keys) == 1 and not (call.is_packed or call.gives_lse or call.dequantisations))
    others = (call.pse_shift, call.full_mask, call.read_query_lengths, call.query_padding, call.kv_padding)
    extras = (call.block_table, call.query_rope, call.key_rope, call.key_prefix, call.sink, call.quant_scale)
    require(all(x is None for x in (*others, *extras)))
    (key,), (value,), (before, after, from_end) = call.keys, call.values, call.band
    (batches, heads, queries, depth), lengths = call.sizes, call.kv_lengths
    cached, _, capacity, value_depth = call.cache_sizes(value)
    require(depth % LANES == value_depth % LANES == 0 and cached >= batches and max(capacity, queries) < UNLIMITED)
    laid_out = [(call.query, call.layout, heads), (key, call.layout, call.kv_heads)]
    laid_out += [(value, call.layout, call.kv_heads), (out, call.output_layout, heads)]
    return Launch(
        attention_kernel.attention,
        scratch=attention_kernel.scratch_for(queries, capacity, depth, value_depth),
        is_shared=call.query.size * capacity >= SHARED_WORK,
        query=call.query.buffer(),
        key=key.buffer(),
        value=value.buffer(),
        out=out.buffer(),
        unused=lse[0].buffer() if lse else None,
        strides=[_strides(x.shape, layout, count) for x, layout, count in laid_out],
        lengths=lengths and lengths.buffer(d.INDEX, is_uniform=lengths.size == 1),
        batches=batches,
        heads=heads,
        kv_heads=call.kv_heads,
        queries=queries,
        capacity=capacity,
        depth=Fixed(depth),
        value_depth=Fixed(value_depth),
        scale=float(call.scale),
        before=UNLIMITED if before is None else before,
        after=UNLIMITED if after is None else after,
        from_end=bool(from_end),
    )


def _strides(shape: Shape, layout: str, heads: int) -> list[int]:
    """From one batch to the next, one head to the next and one token to the next."""
    sizes, axes = dict(zip("BNSD", sizes_of(shape, layout, heads), strict=True)), layout.replace("H", "ND")
    return [math.prod(sizes[later] for later in axes.partition(axis)[2]) for axis in "BNS"]

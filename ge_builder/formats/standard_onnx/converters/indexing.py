"""Gathers and scatters. ONNX's indices may count from the end, and most of GE's may not."""

from __future__ import annotations

import numpy as np

from ge_builder.formats.standard_onnx.builder import INT64, Builder, rank
from ge_builder.formats.standard_onnx.call import Call, Results, converts
from ge_builder.formats.standard_onnx.converters.shapes import positions
from ge_builder.formats.standard_onnx.problems import Unknown
from ge_builder.ir import Value

_REDUCTIONS = {name: name for name in ("none", "add", "mul")}


@converts("Gather")
def _gather(g: Builder, c: Call) -> Results:
    x, indices, axis = c[0], c[1], c.attr("axis")
    # With `negative_index_support` a table could not be split by rows.
    return g.value("GatherV2", x, g.from_start(indices, g.size(x, axis)), axis)


@converts("GatherElements")
def _gather_elements(g: Builder, c: Call) -> Results:
    axis = c.attr("axis")
    return g.value("GatherElements", c[0], g.from_start(c[1], g.size(c[0], axis)), dim=axis)


def _coordinates(indices: Value) -> int:
    if not rank(indices) or indices.type.shape[-1] < 0:
        raise Unknown("the number of coordinates in an index is known only at run time")
    return indices.type.shape[-1]


def _flat_indices(g: Builder, indices: Value, lengths: list[Value]) -> Value:
    """Coordinates along axes of these lengths, as places along all of them made into one."""
    indices = g.from_start(indices, g.vector(lengths))
    is_inside = g.value("LogicalAnd", g.value("GreaterEqual", indices, 0), g.value("Less", indices, g.vector(lengths)))
    steps = g.vector([g.product(lengths[k + 1 :]) for k in range(len(lengths))])
    # A coordinate out of range must stay an error, so it counts as past the end.
    return g.value(
        "ReduceSum", g.value("SelectV2", is_inside, g.value("Mul", indices, steps), g.product(lengths)), [-1]
    )


@converts("GatherND")
def _gather_nd(g: Builder, c: Call) -> Results:
    (x, indices), batch = c.inputs, c.attr("batch_dims", 0)
    if not batch:
        return g.value("GatherNd", x, indices, negative_index_support=True)
    found, end = g.sizes(x), batch + _coordinates(indices)
    rows = g.reshape(x, [*found[:batch], g.product(found[batch:end]), *found[end:]])
    return g.value("GatherV2", rows, _flat_indices(g, indices, found[batch:end]), batch, batch_dims=batch)


@converts("ScatterElements", "Scatter")
def _scatter_elements(g: Builder, c: Call) -> Results:
    reduction = c.choice("reduction", _REDUCTIONS, "none")
    return g.value("ScatterElements", *c.inputs, axis=c.attr("axis"), reduction=reduction)


@converts("ScatterND")
def _scatter_nd(g: Builder, c: Call) -> Results:
    (x, indices, updates), reduction = c.inputs, c.choice("reduction", _REDUCTIONS, "none")
    found, end = g.sizes(x), _coordinates(indices)
    places = g.reshape(_flat_indices(g, indices, found[:end]), [g.product(g.sizes(indices)[:-1]), 1])
    width = g.product(found[end:])
    rows, updates = g.reshape(x, [g.product(found[:end]), width]), g.reshape(updates, [g.size(places, 0), width])
    places = g.value("BroadcastTo", places, g.shape(updates))
    return g.reshape(g.value("ScatterElements", rows, places, updates, reduction=reduction), found)


@converts("TensorScatter")
def _tensor_scatter(g: Builder, c: Call) -> Results:
    cache, update, axis = c[0], c[1], c.attr("axis")
    places = positions(g, update, axis)
    if starts := c.optional(2):
        places = g.value("Add", places, g.along(starts, 0, rank(update)))
    if c.choice("mode", {"linear": False, "circular": True}):
        places = g.value("FloorMod", places, g.size(cache, axis))
    return g.value("ScatterElements", cache, g.value("BroadcastTo", places, g.shape(update)), update, axis=axis)


@converts("OneHot")
def _one_hot(g: Builder, c: Call) -> Results:
    indices, depth = g.cast(c[0], INT64), g.cast(g.scalar(c[1]), INT64)
    if c.version >= 11:
        indices = g.from_start(indices, depth)
    axis = c.attr("axis")
    axis = axis + rank(indices) + 1 if axis < -1 else axis
    return g.value("OneHot", indices, depth, g.item(c[2], 1), g.item(c[2], 0), axis=axis)


@converts("ReverseSequence")
def _reverse_sequence(g: Builder, c: Call) -> Results:
    x, time = c[0], c.attr("time_axis")
    steps, lengths = positions(g, x, time), g.along(c[1], c.attr("batch_axis"), rank(x))
    mirrored = g.value("Sub", g.value("Sub", lengths, np.int64(1)), steps)
    places = g.value("SelectV2", g.value("Less", steps, lengths), mirrored, steps)
    return g.value("GatherElements", x, g.value("BroadcastTo", places, g.shape(x)), dim=time)

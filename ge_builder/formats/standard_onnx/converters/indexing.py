"""Gathers and scatters. ONNX's indices may count from the end, and most of GE's may not."""

from __future__ import annotations

import numpy as np

from ge_builder.formats.standard_onnx.converters.shapes import positions
from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Unknown
from ge_builder.ir import DataType, Value

_REDUCTIONS = {name: name for name in ("none", "add", "mul")}


@converts("Gather")
def _gather(g: OnnxEditor, n: OnnxNode) -> Results:
    x, indices, axis = n[0], n[1], n.attr("axis")
    # With `negative_index_support` a table could not be split by rows.
    return g.value("GatherV2", x, g.from_start(indices, g.size(x, axis)), axis)


@converts("GatherElements")
def _gather_elements(g: OnnxEditor, n: OnnxNode) -> Results:
    axis = n.attr("axis")
    return g.value("GatherElements", n[0], g.from_start(n[1], g.size(n[0], axis)), dim=axis)


def _coordinates(indices: Value) -> int:
    if not rank(indices) or indices.type.shape[-1] < 0:
        raise Unknown("the number of coordinates in an index is known only at run time")
    return indices.type.shape[-1]


def _flat_indices(g: OnnxEditor, indices: Value, lengths: list[Value]) -> Value:
    """Coordinates along axes of these lengths, as places along all of them made into one."""
    indices = g.from_start(indices, g.vector(lengths))
    is_inside = g.value("LogicalAnd", g.value("GreaterEqual", indices, 0), g.value("Less", indices, g.vector(lengths)))
    steps = g.vector([g.product(lengths[k + 1 :]) for k in range(len(lengths))])
    # A coordinate out of range must stay an error, so it counts as past the end.
    return g.value(
        "ReduceSum", g.value("SelectV2", is_inside, g.value("Mul", indices, steps), g.product(lengths)), [-1]
    )


@converts("GatherND")
def _gather_nd(g: OnnxEditor, n: OnnxNode) -> Results:
    (x, indices), batch = n.inputs, n.attr("batch_dims", 0)
    if not batch:
        return g.value("GatherNd", x, indices, negative_index_support=True)
    found, end = g.sizes(x), batch + _coordinates(indices)
    rows = g.reshape(x, [*found[:batch], g.product(found[batch:end]), *found[end:]])
    return g.value("GatherV2", rows, _flat_indices(g, indices, found[batch:end]), batch, batch_dims=batch)


@converts("ScatterElements", "Scatter")
def _scatter_elements(g: OnnxEditor, n: OnnxNode) -> Results:
    reduction = n.choice("reduction", _REDUCTIONS, "none")
    return g.value("ScatterElements", *n.inputs, axis=n.attr("axis"), reduction=reduction)


@converts("ScatterND")
def _scatter_nd(g: OnnxEditor, n: OnnxNode) -> Results:
    (x, indices, updates), reduction = n.inputs, n.choice("reduction", _REDUCTIONS, "none")
    found, end = g.sizes(x), _coordinates(indices)
    places = g.reshape(_flat_indices(g, indices, found[:end]), [g.product(g.sizes(indices)[:-1]), 1])
    width = g.product(found[end:])
    rows, updates = g.reshape(x, [g.product(found[:end]), width]), g.reshape(updates, [g.size(places, 0), width])
    places = g.value("BroadcastTo", places, g.shape(updates))
    return g.reshape(g.value("ScatterElements", rows, places, updates, reduction=reduction), found)


@converts("TensorScatter")
def _tensor_scatter(g: OnnxEditor, n: OnnxNode) -> Results:
    cache, update, axis = n[0], n[1], n.attr("axis")
    places = positions(g, update, axis)
    if starts := n.optional(2):
        places = g.value("Add", places, g.along(starts, 0, rank(update)))
    if n.choice("mode", {"linear": False, "circular": True}):
        places = g.value("FloorMod", places, g.size(cache, axis))
    return g.value("ScatterElements", cache, g.value("BroadcastTo", places, g.shape(update)), update, axis=axis)


def _places_of(g: OnnxEditor, mask: Value) -> Value:
    """The indices at which a bool vector is true."""
    flags = g.cast(mask, DataType.DT_INT32)
    order = g.call("Sort", flags, descending=True, stable=True)[1]
    return g.cast(
        g.value("Slice", order, np.zeros(1, np.int32), g.value("ReduceSum", flags, [0], keep_dims=True)), INT64
    )


def _flat(g: OnnxEditor, x: Value) -> Value:
    return g.reshape(x, [g.product(g.sizes(x))])


@converts("NonZero")
def _non_zero(g: OnnxEditor, n: OnnxNode) -> Results:
    if not (found := g.sizes(n[0])):
        return None
    places = _places_of(g, _flat(g, g.cast(n[0], DataType.DT_BOOL)))
    steps = g.vector([g.product(found[k + 1 :]) for k in range(len(found))])
    return g.value("FloorMod", g.value("FloorDiv", places, g.along(steps, 0, 2)), g.along(g.vector(found), 0, 2))


@converts("Compress")
def _compress(g: OnnxEditor, n: OnnxNode) -> Results:
    axis = n.attr("axis")
    return g.value("GatherV2", _flat(g, n[0]) if axis is None else n[0], _places_of(g, n[1]), axis or 0)


@converts("OneHot")
def _one_hot(g: OnnxEditor, n: OnnxNode) -> Results:
    indices, depth = g.cast(n[0], INT64), g.cast(g.scalar(n[1]), INT64)
    if n.version >= 11:
        indices = g.from_start(indices, depth)
    axis = n.attr("axis")
    axis = axis + rank(indices) + 1 if axis < -1 else axis
    return g.value("OneHot", indices, depth, g.item(n[2], 1), g.item(n[2], 0), axis=axis)


@converts("ReverseSequence")
def _reverse_sequence(g: OnnxEditor, n: OnnxNode) -> Results:
    x, time = n[0], n.attr("time_axis")
    steps, lengths = positions(g, x, time), g.along(n[1], n.attr("batch_axis"), rank(x))
    mirrored = g.value("Sub", g.value("Sub", lengths, np.int64(1)), steps)
    places = g.value("SelectV2", g.value("Less", steps, lengths), mirrored, steps)
    return g.value("GatherElements", x, g.value("BroadcastTo", places, g.shape(x)), dim=time)

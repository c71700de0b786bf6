"""Constants, shapes, and operators that only rearrange elements."""

from __future__ import annotations

import numpy as np

from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor, axis_from_start, count, ints, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal
from ge_builder.formats.standard_onnx.tensors import dtype_of
from ge_builder.ir import DataType, Value, sizes
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.inference.rules import axis_of

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "wrap": "circular"}


@converts("Constant")
def _constant(g: OnnxEditor, n: OnnxNode) -> Results:
    if (data := n.attr("value")) is not None:
        return g.const(data if data.array is None or data.array.size > 64 else data.array)
    for name, dtype in _LITERALS.items():
        if (value := n.attr(name)) is not None:
            return g.const(np.array(value, dtype))
    raise Refusal("it holds strings, a sparse tensor or nothing")


@converts("ConstantOfShape")
def _constant_of_shape(g: OnnxEditor, n: OnnxNode) -> Results:
    data = n.attr("value")
    return g.value("Fill", n[0], np.float32(0) if data is None else data.read().reshape(()))


@converts("Range")
def _range(g: OnnxEditor, n: OnnxNode) -> Results:
    dtype = n[0].type.dtype
    wide = dtype_of(n.attr("stash_type", 1)) if dtype in NARROW_FLOATS else dtype
    return g.cast(g.value("Range", *(g.cast(g.scalar(x), wide) for x in n.inputs)), dtype)


@converts("EyeLike")
def _eye_like(g: OnnxEditor, n: OnnxNode) -> Results:
    rows, columns = (g.value("Range", 0, size, 1) for size in g.sizes(n[0]))
    y = g.value("Equal", g.along(g.value("Add", rows, n.attr("k")), 0, 2), columns)
    return g.cast(y, dtype_of(n.attr("dtype")) if n.attr("dtype") else n[0].type.dtype)


@converts("Shape")
def _shape(g: OnnxEditor, n: OnnxNode) -> Results:
    start, end = n.attr("start", 0), n.attr("end")
    if not start and end is None:
        return g.shape(n[0])
    return g.value("StridedSliceV2", g.shape(n[0]), [start], [2**31 - 1 if end is None else end])


@converts("Size")
def _size(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.product(g.sizes(n[0])) if n[0].type.ranked else g.value("ReduceProd", g.shape(n[0]), [0])


@converts("Reshape")
def _reshape(g: OnnxEditor, n: OnnxNode) -> Results:
    x, shape = n.inputs
    items, allows_zero = shape.type.elements, n.attr("allowzero")
    if items and 0 in items and not allows_zero:  # GE would not copy the size of an empty x
        shape = g.vector([g.size(x, k) if item == 0 else g.item(shape, k) for k, item in enumerate(items)])
    node = g.node("Reshape", x, shape) if allows_zero and (items is None or None in items) else None
    if node is not None:
        node.attrs["allowzero"] = 1
        return node.outputs[0]
    y = g.value("Reshape", x, shape)
    return x if x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Flatten")
def _flatten(g: OnnxEditor, n: OnnxNode) -> Results:
    found, axis = g.sizes(n[0]), n.attr("axis")
    if abs(axis) > len(found):
        raise Refusal(f"axis={axis} is out of range")
    return g.reshape(n[0], [g.product(found[:axis]), g.product(found[axis:])])


@converts("Squeeze")
def _squeeze(g: OnnxEditor, n: OnnxNode) -> Results:
    x, axes = n[0], n.listed(g, 1, "axes")
    if axes is None or ints(axes) is not None:
        return g.value("Squeeze", x, axis=ints(axes) or [])
    named = g.along(g.from_start(axes, g.const(rank(x), INT64)), 0, 2)
    is_named = g.value("ReduceAny", g.value("Equal", named, list(range(rank(x)))), [0])
    order = g.call("Sort", g.cast(is_named, DataType.DT_INT32), stable=True)[1]
    kept = g.value("Slice", order, [0], [rank(x) - count(axes)])
    return g.value("Reshape", x, g.value("GatherV2", g.shape(x), kept, 0))


@converts("Unsqueeze")
def _unsqueeze(g: OnnxEditor, n: OnnxNode) -> Results:
    x, axes = n[0], n.listed(g, 1, "axes") or n[1]
    if (known := ints(axes)) is not None:
        return g.value("Unsqueeze", x, axes=known)
    added = count(axes)
    ascending = g.value("Sort", g.from_start(g.reshape(axes, [added]), g.const(rank(x) + added, INT64)))
    for index in range(added):
        x = g.value("ExpandDims", x, g.item(ascending, index))
    return x


@converts("Transpose")
def _transpose(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.transpose(n[0], n.attr("perm") or range(rank(n[0]))[::-1])


@converts("Concat")
def _concat(g: OnnxEditor, n: OnnxNode) -> Results:
    axis = axis_from_start(n[0], n.attr("axis"))
    return g.value("ConcatV2", n.inputs, axis) if len(n.inputs) > 1 else n[0]


@converts("Split")
def _split(g: OnnxEditor, n: OnnxNode) -> Results:
    x, axis, lengths, parts = n[0], axis_from_start(n[0], n.attr("axis")), n.listed(g, 1, "split"), len(n.outputs)
    if n.attr("num_outputs", parts) != parts:
        raise Refusal("num_outputs is not the number of its outputs")
    if lengths is None:
        size = g.size(x, axis)
        is_even = ints(g.value("FloorMod", size, parts)) == [0]
        if (n.version < 18 and not is_even) or (is_even and ints(size) is None):
            return list(g.call("Split", axis, x, num_split=parts))
        length = g.value("FloorDiv", g.value("Add", size, parts - 1), parts)
        lengths = g.vector([*[length] * (parts - 1), length if is_even else -1])
    return list(g.call("SplitV", x, lengths, axis, num_split=parts))


@converts("Slice")
def _slice(g: OnnxEditor, n: OnnxNode) -> Results:
    x, starts, ends = n[0], n.listed(g, 1, "starts") or n[1], n.listed(g, 2, "ends") or n[2]
    axes, steps = n.listed(g, 3, "axes"), n.optional(4)
    if steps and min(ints(steps) or [-1]) < 0 and set(ints(starts) or ()) != {-1}:
        # Going backward, ONNX moves a start before the axis onto its first element, where Python gives nothing.
        lengths = g.size(x, axes or g.const(np.arange(count(starts))))
        starts = g.value("Maximum", starts, g.cast(g.value("Neg", lengths), starts.type.dtype))
    if axes and ints(axes):
        axes, steps = g.axes_from_start(x, axes), steps or g.const([1] * count(axes), INT64)
    y = g.value("StridedSliceV2", x, starts, ends, axes, steps)
    is_forward = steps is None or min(ints(steps) or [-1]) > 0
    return x if is_forward and x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Expand")
def _expand(g: OnnxEditor, n: OnnxNode) -> Results:
    x, shape = n.inputs
    if x.type.ranked and 0 <= shape.type.size < x.type.rank:
        shape = g.value("ConcatV2", [np.ones(x.type.rank - shape.type.size, np.int64), shape], 0)
    y = g.value("Expand", x, shape)
    return x if x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Tile")
def _tile(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value("Tile", *n.inputs)


@converts("Pad")
def _pad(g: OnnxEditor, n: OnnxNode) -> Results:
    x, mode, pads = n[0], n.choice("mode", _PAD_MODES), n.listed(g, 1, "pads") or n[1]
    filler = g.like(x, n.attr("value")) if n.version < 11 else n.optional(2)
    if axes := n.optional(3):
        axes = g.from_start(g.cast(axes, INT64), g.const(rank(x), INT64))
        places = g.value("ConcatV2", [axes, g.value("Add", axes, rank(x))], 0)
        pads = g.value("ScatterElements", np.zeros(2 * rank(x), np.int64), places, pads)
    if mode != "constant" and min(ints(pads) or [-1]) < 0:  # ONNX crops first, and GE last
        x = g.value("PadV3", x, g.value("Minimum", pads, 0), paddings_contiguous=False)
        pads = g.value("Maximum", pads, 0)
    filler = g.scalar(filler) if filler and mode == "constant" and filler.type.size else None
    return g.value("PadV3", x, pads, filler, mode=mode, paddings_contiguous=False)


@converts("Trilu")
def _trilu(g: OnnxEditor, n: OnnxNode) -> Results:
    x, is_upper, diagonal = n[0], n.attr("upper"), n.optional(1) or g.const(0, INT64)
    if known := ints(diagonal):
        return g.value("Triu" if is_upper else "Tril", x, diagonal=known[0])
    rows, columns = (g.value("Range", 0, g.size(x, axis), 1) for axis in (-2, -1))
    offsets = g.value("Sub", columns, g.along(rows, 0, 2))
    is_kept = g.value("GreaterEqual" if is_upper else "LessEqual", offsets, g.scalar(diagonal))
    return g.value("SelectV2", is_kept, x, g.like(x, 0))


@converts("DepthToSpace")
def _depth_to_space(g: OnnxEditor, n: OnnxNode) -> Results:
    (batch, channels, height, width), block = g.sizes(n[0]), n.attr("blocksize")
    depth = g.value("FloorDiv", channels, block * block)
    if n.choice("mode", {"DCR": True, "CRD": False}, "DCR"):
        y = g.transpose(g.reshape(n[0], [batch, block, block, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        y = g.transpose(g.reshape(n[0], [batch, depth, block, block, height, width]), [0, 1, 4, 2, 5, 3])
    return g.reshape(y, [batch, depth, g.value("Mul", height, block), g.value("Mul", width, block)])


@converts("SpaceToDepth")
def _space_to_depth(g: OnnxEditor, n: OnnxNode) -> Results:
    (batch, channels, *sides), block = g.sizes(n[0]), n.attr("blocksize")
    height, width = (g.value("FloorDiv", side, block) for side in sides)
    order = n.choice("mode", {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}, "DCR")
    y = g.transpose(g.reshape(n[0], [batch, channels, height, block, width, block]), order)
    return g.reshape(y, [batch, g.value("Mul", channels, block * block), height, width])


def positions(g: OnnxEditor, x: Value, axis: int) -> Value:
    """Each element's index along an axis of x, in a shape that broadcasts with x."""
    return g.along(g.value("Range", 0, g.size(x, axis), 1), axis_of(axis, rank(x)), rank(x))

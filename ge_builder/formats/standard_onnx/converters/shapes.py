"""Constants, shapes, and operators that only rearrange elements."""

from __future__ import annotations

import numpy as np

from ge_builder.formats.standard_onnx.builder import INT64, Builder, count, ints, rank
from ge_builder.formats.standard_onnx.call import Call, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal
from ge_builder.formats.standard_onnx.tensors import dtype_of
from ge_builder.ir import DataType, Value, sizes
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.inference.rules import axis_of

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "wrap": "circular"}


@converts("Constant")
def _constant(g: Builder, c: Call) -> Results:
    if (data := c.attr("value")) is not None:
        return g.const(data if data.array is None or data.array.size > 64 else data.array)
    for name, dtype in _LITERALS.items():
        if (value := c.attr(name)) is not None:
            return g.const(np.array(value, dtype))
    raise Refusal("it holds strings, a sparse tensor or nothing")


@converts("ConstantOfShape")
def _constant_of_shape(g: Builder, c: Call) -> Results:
    data = c.attr("value")
    return g.value("Fill", c[0], np.float32(0) if data is None else data.read().reshape(()))


@converts("Range")
def _range(g: Builder, c: Call) -> Results:
    dtype = c[0].type.dtype
    wide = dtype_of(c.attr("stash_type", 1)) if dtype in NARROW_FLOATS else dtype
    return g.cast(g.value("Range", *(g.cast(g.scalar(x), wide) for x in c.inputs)), dtype)


@converts("EyeLike")
def _eye_like(g: Builder, c: Call) -> Results:
    rows, columns = (g.value("Range", 0, size, 1) for size in g.sizes(c[0]))
    y = g.value("Equal", g.along(g.value("Add", rows, c.attr("k")), 0, 2), columns)
    return g.cast(y, dtype_of(c.attr("dtype")) if c.attr("dtype") else c[0].type.dtype)


@converts("Shape")
def _shape(g: Builder, c: Call) -> Results:
    start, end = c.attr("start", 0), c.attr("end")
    if not start and end is None:
        return g.shape(c[0])
    return g.value("StridedSliceV2", g.shape(c[0]), [start], [2**31 - 1 if end is None else end])


@converts("Size")
def _size(g: Builder, c: Call) -> Results:
    return g.product(g.sizes(c[0])) if c[0].type.ranked else g.value("ReduceProd", g.shape(c[0]), [0])


@converts("Reshape")
def _reshape(g: Builder, c: Call) -> Results:
    x, shape = c.inputs
    items, allows_zero = shape.type.elements, c.attr("allowzero")
    if items and 0 in items and not allows_zero:  # GE would not copy the size of an empty x
        shape = g.vector([g.size(x, k) if item == 0 else g.item(shape, k) for k, item in enumerate(items)])
    node = g.node("Reshape", x, shape) if allows_zero and (items is None or None in items) else None
    if node is not None:
        node.attrs["allowzero"] = 1
        return node.outputs[0]
    y = g.value("Reshape", x, shape)
    return x if x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Flatten")
def _flatten(g: Builder, c: Call) -> Results:
    found, axis = g.sizes(c[0]), c.attr("axis")
    if abs(axis) > len(found):
        raise Refusal(f"axis={axis} is out of range")
    return g.reshape(c[0], [g.product(found[:axis]), g.product(found[axis:])])


@converts("Squeeze")
def _squeeze(g: Builder, c: Call) -> Results:
    x, axes = c[0], c.listed(g, 1, "axes")
    if axes is None or ints(axes) is not None:
        return g.value("Squeeze", x, axis=ints(axes) or [])
    named = g.along(g.from_start(axes, g.const(rank(x), INT64)), 0, 2)
    is_named = g.value("ReduceAny", g.value("Equal", named, list(range(rank(x)))), [0])
    order = g.call("Sort", g.cast(is_named, DataType.DT_INT32), stable=True)[1]
    kept = g.value("Slice", order, [0], [rank(x) - count(axes)])
    return g.value("Reshape", x, g.value("GatherV2", g.shape(x), kept, 0))


@converts("Unsqueeze")
def _unsqueeze(g: Builder, c: Call) -> Results:
    x, axes = c[0], c.listed(g, 1, "axes") or c[1]
    if (known := ints(axes)) is not None:
        return g.value("Unsqueeze", x, axes=known)
    if (added := count(axes)) > 32:
        raise Refusal("it adds more than 32 axes")
    ascending = g.value("Sort", g.from_start(g.reshape(axes, [added]), g.const(rank(x) + added, INT64)))
    for index in range(added):
        x = g.value("ExpandDims", x, g.item(ascending, index))
    return x


@converts("Transpose")
def _transpose(g: Builder, c: Call) -> Results:
    return g.transpose(c[0], c.attr("perm") or range(rank(c[0]))[::-1])


@converts("Concat")
def _concat(g: Builder, c: Call) -> Results:
    axis = c.attr("axis")
    return g.value("ConcatV2", c.inputs, axis) if len(c.inputs) > 1 else c[0]


@converts("Split")
def _split(g: Builder, c: Call) -> Results:
    x, axis, lengths, parts = c[0], c.attr("axis"), c.listed(g, 1, "split"), len(c.outputs)
    if c.attr("num_outputs", parts) != parts:
        raise Refusal("num_outputs is not the number of its outputs")
    if lengths is None:
        size = g.size(x, axis)
        if c.version < 18 or ints(g.value("FloorMod", size, parts)) == [0]:
            return list(g.call("Split", axis, x, num_split=parts))
        length = g.value("FloorDiv", g.value("Add", size, parts - 1), parts)
        lengths = g.vector([*[length] * (parts - 1), -1])
    return list(g.call("SplitV", x, lengths, axis, num_split=parts))


@converts("Slice")
def _slice(g: Builder, c: Call) -> Results:
    x, starts, ends = c[0], c.listed(g, 1, "starts") or c[1], c.listed(g, 2, "ends") or c[2]
    axes, steps = c.listed(g, 3, "axes"), c.optional(4)
    if steps and min(ints(steps) or [-1]) < 0 and set(ints(starts) or ()) != {-1}:
        # Going backward, ONNX moves a start before the axis onto its first element, where Python gives nothing.
        lengths = g.size(x, axes or g.const(np.arange(count(starts))))
        starts = g.value("Maximum", starts, g.cast(g.value("Neg", lengths), starts.type.dtype))
    y = g.value("StridedSliceV2", x, starts, ends, axes, steps)
    is_forward = steps is None or min(ints(steps) or [-1]) > 0
    return x if is_forward and x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Expand")
def _expand(g: Builder, c: Call) -> Results:
    x, shape = c.inputs
    if x.type.ranked and 0 <= shape.type.size < x.type.rank:
        shape = g.value("ConcatV2", [np.ones(x.type.rank - shape.type.size, np.int64), shape], 0)
    y = g.value("Expand", x, shape)
    return x if x.type.ranked and sizes.same_shape(x.type.shape, y.type.shape) else y


@converts("Tile")
def _tile(g: Builder, c: Call) -> Results:
    return g.value("Tile", *c.inputs)


@converts("Pad")
def _pad(g: Builder, c: Call) -> Results:
    x, mode, pads = c[0], c.choice("mode", _PAD_MODES), c.listed(g, 1, "pads") or c[1]
    filler = g.like(x, c.attr("value")) if c.version < 11 else c.optional(2)
    if axes := c.optional(3):
        axes = g.from_start(g.cast(axes, INT64), g.const(rank(x), INT64))
        places = g.value("ConcatV2", [axes, g.value("Add", axes, rank(x))], 0)
        pads = g.value("ScatterElements", np.zeros(2 * rank(x), np.int64), places, pads)
    if mode != "constant" and min(ints(pads) or [-1]) < 0:  # ONNX crops first, and GE last
        x = g.value("PadV3", x, g.value("Minimum", pads, 0), paddings_contiguous=False)
        pads = g.value("Maximum", pads, 0)
    filler = g.scalar(filler) if filler and mode == "constant" and filler.type.size else None
    return g.value("PadV3", x, pads, filler, mode=mode, paddings_contiguous=False)


@converts("Trilu")
def _trilu(g: Builder, c: Call) -> Results:
    x, is_upper, diagonal = c[0], c.attr("upper"), c.optional(1) or g.const(0, INT64)
    if known := ints(diagonal):
        return g.value("Triu" if is_upper else "Tril", x, diagonal=known[0])
    rows, columns = (g.value("Range", 0, g.size(x, axis), 1) for axis in (-2, -1))
    offsets = g.value("Sub", columns, g.along(rows, 0, 2))
    is_kept = g.value("GreaterEqual" if is_upper else "LessEqual", offsets, g.scalar(diagonal))
    return g.value("SelectV2", is_kept, x, g.like(x, 0))


@converts("DepthToSpace")
def _depth_to_space(g: Builder, c: Call) -> Results:
    (batch, channels, height, width), block = g.sizes(c[0]), c.attr("blocksize")
    depth = g.value("FloorDiv", channels, block * block)
    if c.choice("mode", {"DCR": True, "CRD": False}, "DCR"):
        y = g.transpose(g.reshape(c[0], [batch, block, block, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        y = g.transpose(g.reshape(c[0], [batch, depth, block, block, height, width]), [0, 1, 4, 2, 5, 3])
    return g.reshape(y, [batch, depth, g.value("Mul", height, block), g.value("Mul", width, block)])


@converts("SpaceToDepth")
def _space_to_depth(g: Builder, c: Call) -> Results:
    (batch, channels, *sides), block = g.sizes(c[0]), c.attr("blocksize")
    height, width = (g.value("FloorDiv", side, block) for side in sides)
    order = c.choice("mode", {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}, "DCR")
    y = g.transpose(g.reshape(c[0], [batch, channels, height, block, width, block]), order)
    return g.reshape(y, [batch, g.value("Mul", channels, block * block), height, width])


def positions(g: Builder, x: Value, axis: int) -> Value:
    """Each element's index along an axis of x, in a shape that broadcasts with x."""
    return g.along(g.value("Range", 0, g.size(x, axis), 1), axis_of(axis, rank(x)), rank(x))

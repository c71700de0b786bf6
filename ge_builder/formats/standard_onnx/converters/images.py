"""Convolutions and pools. GE's take images, so a sequence becomes an image of one row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ge_builder.formats.standard_onnx.editor import OnnxEditor, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal, Unknown
from ge_builder.ir import Desc, Format, Value

_AUTO_PADS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def as_images(y: Value, *slots: int) -> Value:
    """Tag the first operand of y's node, and those in `slots`, as having their channels first."""
    if not y.node.is_start:
        tag = Format.FORMAT_NCDHW if y.type.rank == 5 else Format.FORMAT_NCHW
        y.node.input_descs = {slot: Desc(format=tag, origin_format=tag) for slot in (0, *slots)}
    return y


@dataclass
class _Window:
    """A window's attributes, with an entry for each axis that it slides along: at least two."""

    sides: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]
    is_flat: bool

    @property
    def flat_pads(self) -> list[int]:
        return [amount for pair in self.pads for amount in pair]

    def image(self, g: OnnxEditor, x: Value) -> Value:
        return g.value("Unsqueeze", x, axes=[2]) if self.is_flat else x

    def result(self, g: OnnxEditor, y: Value) -> Value:
        return g.value("Squeeze", y, axis=[2]) if self.is_flat else y


def _halves(total: int, mode: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if mode == "SAME_UPPER" else (total - total // 2, total // 2)


def _window(n: OnnxNode, sides: Sequence[int], most_axes: int) -> _Window:
    axes, mode = len(sides), n.choice("auto_pad", _AUTO_PADS)
    if not 1 <= axes <= most_axes:
        raise Refusal(f"a window of {axes} axes is not converted")
    strides, dilations = n.attr("strides") or [1] * axes, n.attr("dilations") or [1] * axes
    amounts = n.attr("pads") or [0] * 2 * axes
    pads: list[tuple[int, int]] = list(zip(amounts[:axes], amounts[axes:], strict=True))
    if mode != "NOTSET":
        pads = [(0, 0)] * axes
    if mode.startswith("SAME") and n.op_type != "ConvTranspose":
        pads = []
        for size, side, stride, dilation in zip(_lengths(n[0]), sides, strides, dilations, strict=True):
            if size < 0 and stride > 1:
                raise Unknown(f"auto_pad={mode} with a stride needs fixed sizes")
            pads.append(_halves(max((side - 1) * dilation - (max(size, 1) - 1) % stride, 0), mode))
    one = [1] * (axes == 1)
    return _Window([*one, *sides], one + strides, one + dilations, [(0, 0)] * len(one) + pads, axes == 1)


def _lengths(x: Value) -> Sequence[int]:
    return x.type.shape[2 : rank(x)]


def _filter_sides(n: OnnxNode) -> Sequence[int]:
    sides = n.attr("kernel_shape") or _lengths(n[1])
    if -1 in sides and (n.attr("auto_pad").startswith("SAME") or n.attr("output_shape")):
        raise Unknown("the filter's size is known only at run time")
    return sides


def _sliding(n: OnnxNode, window: _Window) -> dict[str, object]:
    return {
        "strides": [1, 1, *window.strides],
        "pads": window.flat_pads,
        "dilations": [1, 1, *window.dilations],
        "groups": n.attr("group"),
        "data_format": "NCHW" if len(window.sides) == 2 else "NCDHW",
    }


@converts("Conv")
def _conv(g: OnnxEditor, n: OnnxNode) -> Results:
    window = _window(n, _filter_sides(n), 3)
    operands = window.image(g, n[0]), window.image(g, n[1]), n.optional(2)
    y = g.value(f"Conv{len(window.sides)}D", *operands, **_sliding(n, window))
    return window.result(g, as_images(y, 1))


@converts("ConvTranspose")
def _conv_transpose(g: OnnxEditor, n: OnnxNode) -> Results:
    window, mode = _window(n, _filter_sides(n), 2), n.attr("auto_pad")
    x, weights = window.image(g, n[0]), window.image(g, n[1])
    extras = [0, 0, *n.attr("output_padding", ())][-2:]
    stated = [1, *n.attr("output_shape")[-2 + window.is_flat :]][-2:] if n.attr("output_shape") else None
    lengths = []
    for k, (side, stride, dilation) in enumerate(zip(window.sides, window.strides, window.dilations, strict=True)):
        beyond = (int(side) - 1) * dilation + 1 + extras[k] - stride  # the length past size * stride, before padding
        if stated:
            if x.type.shape[2 + k] < 0:
                raise Unknown("output_shape needs fixed sizes")
            total = x.type.shape[2 + k] * stride + beyond - stated[k]
            window.pads[k], beyond = _halves(max(total, 0), mode), beyond - min(total, 0)
        elif mode.startswith("SAME"):
            window.pads[k] = _halves(max(beyond, 0), mode)
        steps = g.value("Mul", g.size(x, 2 + k), stride), g.value("Mul", g.size(weights, 2 + k), dilation)
        lengths.append(g.value("Add", g.value("Add", *steps), beyond - int(side) * dilation - sum(window.pads[k])))
    shape = g.vector([g.size(x, 0), g.value("Mul", g.size(weights, 1), n.attr("group")), *lengths])
    attrs = _sliding(n, window) | {"output_padding": [0, 0, *extras]}
    node = g.node("Conv2DTranspose", shape, x, weights, n.optional(2), **attrs)
    node.input_descs = {slot: Desc(format=Format.FORMAT_NCHW, origin_format=Format.FORMAT_NCHW) for slot in (1, 2)}
    return window.result(g, node.outputs[0])


@converts("MaxPool", "AveragePool")
def _pool(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("storage_order")  # it orders the indices, which are not converted
    window = _window(n, n.attr("kernel_shape"), 3)
    if len(window.sides) == 2:
        return window.result(g, _pooled(g, n, window.image(g, n[0]), window))
    # A box's maximum or mean is that of its planes'.
    batch, channels, depth, *sides = g.sizes(n[0])
    x = g.reshape(n[0], [batch, g.product([channels, depth]), *sides])
    y = _pooled(g, n, x, _Window(window.sides[1:], window.strides[1:], window.dilations[1:], window.pads[1:], False))
    sides = g.sizes(y)[2:]
    along = [[items[0], 1] for items in (window.sides, window.strides, window.dilations)]
    across = _Window(along[0], along[1], along[2], [window.pads[0], (0, 0)], False)
    y = _pooled(g, n, g.reshape(y, [batch, channels, depth, g.product(sides)]), across)
    return g.reshape(y, [*g.sizes(y)[:3], *sides])


def _pooled(g: OnnxEditor, n: OnnxNode, x: Value, window: _Window) -> Value:
    ceil_mode = bool(n.attr("ceil_mode")) and n.attr("auto_pad") == "NOTSET"
    if max(window.dilations) > 1:
        if n.op_type != "MaxPool" or any(before != after for before, after in window.pads):
            raise Refusal("dilations are converted only for MaxPool with even padding")
        lists = {"ksize": window.sides, "strides": window.strides, "dilation": window.dilations}
        framed = {name: [1, *items, 1] for name, items in (lists | {"pads": window.flat_pads[::2]}).items()}
        return as_images(g.value("MaxPoolWithArgmaxV1", x, ceil_mode=ceil_mode, **framed))
    attrs = {"ksize": [1, 1, *window.sides], "strides": [1, 1, *window.strides], "pads": window.flat_pads}
    if n.op_type == "MaxPool":
        y = g.value("MaxPoolV3", x, ceil_mode=ceil_mode, **attrs)
    else:
        y = g.value("AvgPoolV2", x, ceil_mode=ceil_mode, exclusive=not n.attr("count_include_pad"), **attrs)
    return as_images(y)

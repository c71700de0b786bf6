"""Resize, as GE's nearest-neighbour operator where that is exact, and otherwise as gathers along each axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ge_builder.formats.standard_onnx.converters.images import as_images
from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor, count, ints, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal
from ge_builder.ir import DataType, Value, sizes
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops.inference.rules import axis_of

_FLOAT = DataType.DT_FLOAT
_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_ROUNDINGS = {
    "floor": ("Floor", 0.0),
    "ceil": ("Ceil", 0.0),
    "round_prefer_floor": ("Ceil", -0.5),
    "round_prefer_ceil": ("Floor", 0.5),
}


@converts("Resize", "Upsample")
def _resize(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("extrapolation_value")  # only for tf_crop_and_resize
    mode = n.choice("mode", {name: name for name in ("nearest", "linear", "cubic")})
    transform = n.choice("coordinate_transformation_mode", {name: name for name in _TRANSFORMS}, "asymmetric")
    rounding, steepness = n.choice("nearest_mode", _ROUNDINGS, "floor"), n.attr("cubic_coeff_a")
    n.choice("antialias", {0: 0}, 0)
    x = n[0]
    if mode != "nearest" and x.type.dtype in INTEGRAL:
        raise Refusal("ONNX does not say how interpolated integers are rounded")
    old, new, scales = g.sizes(x), g.sizes(x), {}
    axes = [axis_of(axis, rank(x)) for axis in n.attr("axes") or range(rank(x))]
    lengths = n.optional(3)
    for k, axis in enumerate(axes):
        if lengths and count(lengths):
            new[axis] = g.item(lengths, k)
            scale = g.value("RealDiv", g.cast(new[axis], _FLOAT), g.cast(old[axis], _FLOAT))
            is_kept = _is_same(old[axis], new[axis])
        else:
            given = g.const(np.float32(n.attr("scales"))) if n.version < 9 else n[1 if n.version < 11 else 2]
            scale = g.item(given, k)
            new[axis], is_kept = _scaled(g, old[axis], scale), scale.type.value == 1
        if not is_kept:
            scales[axis] = scale
    is_whole = all(scale.type.value is not None and scale.type.value in (2, 4, 8) for scale in scales.values())
    is_image = rank(x) == 4 and min(scales, default=0) >= 2
    if (mode, transform, rounding) == ("nearest", "asymmetric", _ROUNDINGS["floor"]) and is_whole and is_image:
        return as_images(g.value("ResizeNearestNeighborV2", x, g.cast(g.vector(new[2:]), DataType.DT_INT32)))
    y = x if mode == "nearest" or x.type.dtype is DataType.DT_DOUBLE else g.cast(x, _FLOAT)
    for axis, scale in scales.items():
        places = _source_places(g, transform, old[axis], new[axis], scale)

        def taken(at: Value, y: Value = y, axis: int = axis) -> Value:
            return g.value(
                "GatherV2", y, g.value("ClipByValueV2", g.cast(at, INT64), 0, g.value("Sub", old[axis], 1)), axis
            )

        if mode == "nearest":
            y = taken(g.value(rounding[0], g.value("Add", places, rounding[1])))
        else:
            y = _interpolated(g, n, taken, places, axis, steepness if mode == "cubic" else None)
    return g.cast(y, x.type.dtype)


def _is_same(a: Value, b: Value) -> bool:
    (first,), (second,) = a.type.elements or (None,), b.type.elements or (None,)
    return first is not None and second is not None and sizes.same(first, second)


def _scaled(g: OnnxEditor, size: Value, scale: Value) -> Value:
    if (known := ints(scale)) and float(known[0]).is_integer():
        return g.value("Mul", size, int(known[0]))
    return g.cast(g.value("Mul", g.cast(size, _FLOAT), scale), INT64)


def _source_places(g: OnnxEditor, transform: str, old: Value, new: Value, scale: Value) -> Value:
    """Where each element of the result lies along the operand's axis."""
    places, old, new = (g.cast(x, _FLOAT) for x in (g.value("Range", 0, new, 1), old, new))
    if transform == "asymmetric":
        return g.value("RealDiv", places, scale)
    if transform == "align_corners":
        spread = g.value("Mul", places, g.value("Sub", old, 1))
        return g.value("RealDiv", spread, g.value("Maximum", g.value("Sub", new, 1), 1))
    places = g.value("Sub", g.value("RealDiv", g.value("Add", places, 0.5), scale), 0.5)
    if transform == "half_pixel_symmetric":
        return g.value("Add", places, g.value("Mul", g.value("Sub", old, g.value("RealDiv", new, scale)), 0.5))
    if transform == "pytorch_half_pixel":
        return g.value("SelectV2", g.value("Greater", new, 1), places, g.like(places, 0))
    return places


def _interpolated(
    g: OnnxEditor, n: OnnxNode, taken: Callable[[Value], Value], places: Value, axis: int, steepness: float | None
) -> Value:
    """The weighted sum of the two neighbours of each place, or with Keys' cubic of `steepness` of the four."""
    below, terms = g.value("Floor", places), []
    for offset in (0, 1) if steepness is None else (-1, 0, 1, 2):
        at = g.value("Add", below, offset)
        distance = g.value("Abs", g.value("Sub", places, at))
        if steepness is None:
            coefficients = [-1.0, 1.0]
        elif offset in (0, 1):
            coefficients = [steepness + 2, -steepness - 3, 0, 1]
        else:
            coefficients = [steepness, -5 * steepness, 8 * steepness, -4 * steepness]
        weight = g.like(distance, coefficients[0])
        for coefficient in coefficients[1:]:
            weight = g.value("Add", g.value("Mul", weight, distance), coefficient)
        part = taken(at)
        terms.append(g.value("Mul", part, g.cast(g.along(weight, axis, rank(n[0])), part.type.dtype)))
    total = terms[0]
    for term in terms[1:]:
        total = g.value("Add", total, term)
    return total

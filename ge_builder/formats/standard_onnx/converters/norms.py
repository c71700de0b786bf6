"""Normalisations. Forms that GE's fused operators don't take are left to ONNX's definitions."""

from __future__ import annotations

from ge_builder.formats.standard_onnx.builder import Builder, rank
from ge_builder.formats.standard_onnx.call import Call, Results, converts
from ge_builder.formats.standard_onnx.converters.images import as_images
from ge_builder.formats.standard_onnx.converters.reductions import lp_norm
from ge_builder.formats.standard_onnx.problems import Refusal, Unknown
from ge_builder.ir import DataType, Shape
from ge_builder.ops.inference.rules import axis_of


def _normalised_shape(c: Call) -> Shape | None:
    """The sizes of the axes from `axis` on, if they are fixed and the scale and the bias have them too."""
    x = c[0].type
    shape = x.shape[axis_of(c.attr("axis"), rank(c[0])) :]
    given = [value.type for value in (c[1], c.optional(2)) if value]
    fits = all(parameter.shape == shape and parameter.dtype is x.dtype for parameter in given)
    return shape if fits and -1 not in shape and c.attr("stash_type") == 1 else None


@converts("LayerNormalization")
def _layer_norm(g: Builder, c: Call) -> Results:
    if (shape := _normalised_shape(c)) is None:
        return None
    return list(g.call("LayerNormV4", c[0], list(shape), c[1], c.optional(2), epsilon=c.attr("epsilon")))


@converts("RMSNormalization")
def _rms_norm(g: Builder, c: Call) -> Results:
    return None if _normalised_shape(c) is None else g.value("RmsNorm", c[0], c[1], epsilon=c.attr("epsilon"))


@converts("BatchNormalization")
def _batch_norm(g: Builder, c: Call) -> Results:
    c.ignore("momentum")
    if c.attr("training_mode") or any(c.outputs[1:]):
        raise Refusal("it is in training mode")
    x, *parameters = c.inputs
    parameters = [
        g.cast(value, DataType.DT_FLOAT) if x.type.dtype is not DataType.DT_DOUBLE else value for value in parameters
    ]
    y = g.value("BNInfer", x, *parameters, epsilon=c.attr("epsilon"))
    return as_images(y) if rank(x) in (4, 5) else y


@converts("InstanceNormalization")
def _instance_norm(g: Builder, c: Call) -> Results:
    if (channels := c[1].type.size) < 0:
        raise Unknown("the number of channels is known only at run time")
    return g.value("GroupNorm", *c.inputs, num_groups=channels, eps=c.attr("epsilon"))


@converts("GroupNormalization")
def _group_norm(g: Builder, c: Call) -> Results:
    if c.version < 21 or c.attr("stash_type") != 1:  # it had one scale for each group
        return None
    return g.value("GroupNorm", *c.inputs, num_groups=c.attr("num_groups"), eps=c.attr("epsilon"))


@converts("LpNormalization")
def _lp_normalization(g: Builder, c: Call) -> Results:
    norm = lp_norm(g, c[0], c.choice("p", {1: 1, 2: 2}), [c.attr("axis")])
    return g.value("RealDiv", c[0], g.value("SelectV2", g.value("Equal", norm, 0), g.like(norm, 1), norm))


@converts("LRN")
def _local_response_norm(g: Builder, c: Call) -> Results:
    x, size = g.widened(c[0]), c.attr("size")
    if not 0 < size <= 255:
        raise Refusal(f"size={size} is not converted")
    pads = [0, 0, (size - 1) // 2, size // 2, *[0, 0] * (rank(x) - 2)]
    squares = g.value("PadV3", g.value("Square", x), pads)
    windows = g.value("Add", g.along(g.value("Range", 0, g.size(x, 1), 1), 0, 2), list(range(size)))
    mean = g.value("ReduceMean", g.value("GatherV2", squares, windows, 1), [2])
    base = g.value("Add", g.value("Mul", mean, c.attr("alpha")), c.attr("bias"))
    return g.cast(g.value("RealDiv", x, g.value("Pow", base, c.attr("beta"))), c[0].type.dtype)

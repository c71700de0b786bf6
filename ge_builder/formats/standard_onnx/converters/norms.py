"""Normalisations. Forms that GE's fused operators don't take are spelt out."""

from __future__ import annotations

from ge_builder.formats.standard_onnx.converters.images import as_images
from ge_builder.formats.standard_onnx.converters.reductions import lp_norm
from ge_builder.formats.standard_onnx.editor import OnnxEditor, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal, Unknown
from ge_builder.formats.standard_onnx.tensors import dtype_of
from ge_builder.ir import DataType, Shape
from ge_builder.ops.inference.rules import axis_of


def _normalised_shape(n: OnnxNode) -> Shape | None:
    """The sizes of the axes from `axis` on, if they are fixed and the scale and the bias have them too."""
    x = n[0].type
    shape = x.shape[axis_of(n.attr("axis"), rank(n[0])) :]
    given = [value.type for value in (n[1], n.optional(2)) if value]
    fits = all(parameter.shape == shape and parameter.dtype is x.dtype for parameter in given)
    return shape if fits and -1 not in shape and n.attr("stash_type") == 1 else None


@converts("LayerNormalization")
def _layer_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    if (shape := _normalised_shape(n)) is not None:
        return list(g.call("LayerNormV4", n[0], list(shape), n[1], n.optional(2), epsilon=n.attr("epsilon")))
    # ONNX's definition takes the variance as a difference of squares, which loses it beside a large mean.
    x, stashed = g.widened(n[0]), dtype_of(n.attr("stash_type"))
    axes = list(range(axis_of(n.attr("axis"), rank(x)), rank(x)))
    mean = g.value("ReduceMean", x, axes, keep_dims=True)
    centred = g.value("Sub", x, mean)
    variance = g.value("ReduceMean", g.value("Square", centred), axes, keep_dims=True)
    rstd = g.value("Rsqrt", g.value("Add", variance, n.attr("epsilon")))
    y = g.value("Mul", g.value("Mul", centred, rstd), g.widened(n[1]))
    if bias := n.optional(2):
        y = g.value("Add", y, g.widened(bias))
    return g.cast(y, n[0].type.dtype), g.cast(mean, stashed), g.cast(rstd, stashed)


@converts("RMSNormalization")
def _rms_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    return None if _normalised_shape(n) is None else g.value("RmsNorm", n[0], n[1], epsilon=n.attr("epsilon"))


@converts("BatchNormalization")
def _batch_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("momentum")
    if n.attr("training_mode") or any(n.outputs[1:]):
        raise Refusal("it is in training mode")
    x, *parameters = n.inputs
    parameters = [
        g.cast(value, DataType.DT_FLOAT) if x.type.dtype is not DataType.DT_DOUBLE else value for value in parameters
    ]
    y = g.value("BNInfer", x, *parameters, epsilon=n.attr("epsilon"))
    return as_images(y) if rank(x) in (4, 5) else y


@converts("InstanceNormalization")
def _instance_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    if (channels := n[1].type.size) < 0:
        raise Unknown("the number of channels is known only at run time")
    return g.value("GroupNorm", *n.inputs, num_groups=channels, eps=n.attr("epsilon"))


@converts("GroupNormalization")
def _group_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    if n.version < 21 or n.attr("stash_type") != 1:  # it had one scale for each group
        return None
    return g.value("GroupNorm", *n.inputs, num_groups=n.attr("num_groups"), eps=n.attr("epsilon"))


@converts("LpNormalization")
def _lp_normalization(g: OnnxEditor, n: OnnxNode) -> Results:
    norm = lp_norm(g, n[0], n.choice("p", {1: 1, 2: 2}), [n.attr("axis")])
    return g.value("RealDiv", n[0], g.value("SelectV2", g.value("Equal", norm, 0), g.like(norm, 1), norm))


@converts("LRN")
def _local_response_norm(g: OnnxEditor, n: OnnxNode) -> Results:
    x, size = g.widened(n[0]), n.attr("size")
    if not 0 < size <= 255:
        raise Refusal(f"size={size} is not converted")
    pads = [0, 0, (size - 1) // 2, size // 2, *[0, 0] * (rank(x) - 2)]
    squares = g.value("PadV3", g.value("Square", x), pads)
    windows = g.value("Add", g.along(g.value("Range", 0, g.size(x, 1), 1), 0, 2), list(range(size)))
    mean = g.value("ReduceMean", g.value("GatherV2", squares, windows, 1), [2])
    base = g.value("Add", g.value("Mul", mean, n.attr("alpha")), n.attr("bias"))
    return g.cast(g.value("RealDiv", x, g.value("Pow", base, n.attr("beta"))), n[0].type.dtype)

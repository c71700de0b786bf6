"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import functools
import math

import numpy as np

from ge_builder.formats.standard_onnx.editor import OnnxEditor, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal
from ge_builder.formats.standard_onnx.tensors import dtype_of
from ge_builder.ir import DataType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, NARROW_FLOATS, to_numpy

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Equal Erf Exp Expm1 Floor "
    "Greater HardSwish Less Log Log1p Mish Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh"
)
_DIRECT = {name: name for name in _SAME_NAME.split()} | {
    "And": "LogicalAnd",
    "BitwiseNot": "Invert",
    "Div": "RealDiv",
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Where": "SelectV2",
    "Xor": "NotEqual",
}
_WITH_ATTRIBUTES = {
    "Elu": ("Elu", {"alpha": "alpha"}),
    "Gelu": ("GeluV2", {"approximate": "approximate"}),
    "HardSigmoid": ("HardSigmoid", {"alpha": "alpha", "beta": "beta"}),
    "LeakyRelu": ("LeakyRelu", {"negative_slope": "alpha"}),
    "Selu": ("Elu", {"alpha": "alpha", "scale": "gamma"}),
    "Swish": ("Swish", {"scale": "alpha"}),
}
_FOLDED = {"Max": "Maximum", "Min": "Minimum", "Sum": "Add", "Mean": "Add"}


@converts(*_DIRECT)
def _direct(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value(_DIRECT[n.op_type], *n.inputs)


@converts(*_WITH_ATTRIBUTES)
def _with_attributes(g: OnnxEditor, n: OnnxNode) -> Results:
    op_type, names = _WITH_ATTRIBUTES[n.op_type]
    return g.value(op_type, n[0], **{ours: n.attr(theirs) for ours, theirs in names.items()})


@converts(*_FOLDED)
def _variadic(g: OnnxEditor, n: OnnxNode) -> Results:
    y = functools.reduce(functools.partial(g.value, _FOLDED[n.op_type]), n.inputs)
    return g.value("RealDiv", y, len(n.inputs)) if n.op_type == "Mean" else y


@converts("Identity")
def _identity(g: OnnxEditor, n: OnnxNode) -> Results:
    return n[0]


@converts("Dropout")
def _dropout(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("seed", "ratio")
    switches = [None if x is None else x.type.value for x in (n.optional(1), n.optional(2))]
    if n.optional(2) and not any(x is not None and not x.any() for x in switches):
        raise Refusal("it may be in training mode, which is random")
    kept = g.const(True) if n.version >= 10 else g.like(n[0], 1)
    return n[0], g.value("Fill", g.shape(n[0]), kept) if n.wants(1) else None


@converts("Cast", "CastLike")
def _cast(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("saturate", "round_mode")  # only for 8-bit floats
    return g.cast(n[0], dtype_of(n.attr("to")) if n.op_type == "Cast" else n[1].type.dtype)


@converts("BitCast")
def _bit_cast(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value("Bitcast", n[0], type=dtype_of(n.attr("to")))


@converts("Pow")
def _pow(g: OnnxEditor, n: OnnxNode) -> Results:
    x, power = n.inputs
    if power.type.shape == () and power.type.value == 2:
        return g.value("Square", x)
    dtype = x.type.dtype
    if power.type.dtype is not dtype and (
        dtype in NARROW_FLOATS or (dtype in INTEGRAL and power.type.dtype in FLOATING)
    ):
        dtype = DataType.DT_FLOAT if dtype in NARROW_FLOATS else DataType.DT_DOUBLE
    return g.cast(g.value("Pow", g.cast(x, dtype), g.cast(power, dtype)), x.type.dtype)


@converts("Mod")
def _mod(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value(n.choice("fmod", {0: "FloorMod", 1: "Mod"}), *n.inputs)


@converts("BitShift")
def _bit_shift(g: OnnxEditor, n: OnnxNode) -> Results:
    is_left, (x, by) = n.choice("direction", {"LEFT": True, "RIGHT": False}), n.inputs
    dtype = to_numpy(x.type.dtype)
    last, zero = g.like(x, dtype.itemsize * 8 - 1), g.like(x, 0)
    is_inside = g.value("LogicalAnd", g.value("GreaterEqual", by, zero), g.value("LessEqual", by, last))
    if not is_left:
        outside = g.value("RightShift", x, last) if dtype.kind == "i" else zero
        return g.value("SelectV2", is_inside, g.value("RightShift", x, by), outside)
    powers = g.const(np.ones((), dtype) << np.arange(dtype.itemsize * 8, dtype=dtype))
    factor = g.value("GatherV2", powers, g.cast(g.value("SelectV2", is_inside, by, zero), DataType.DT_INT32), 0)
    return g.value("SelectV2", is_inside, g.value("Mul", x, factor), zero)


@converts("Clip")
def _clip(g: OnnxEditor, n: OnnxNode) -> Results:
    x, low, high = n[0], n.optional(1), n.optional(2)
    if n.version < 11:
        low, high = g.like(x, n.attr("min")), g.like(x, n.attr("max"))
    if low and high:
        return g.value("ClipByValueV2", x, low, high)
    return g.value("Maximum", x, low) if low else g.value("Minimum", x, high) if high else x


@converts("IsNaN")
def _is_nan(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value("NotEqual", n[0], n[0])


@converts("IsInf")
def _is_inf(g: OnnxEditor, n: OnnxNode) -> Results:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if n.attr(name)]
    if len(signs) == 2:
        return g.value("IsInf", n[0])
    return g.value("Equal", n[0], g.like(n[0], signs[0] * math.inf if signs else math.nan))


@converts("Softplus")
def _softplus(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value("Neg", g.value("LogSigmoid", g.value("Neg", n[0])))


@converts("PRelu")
def _prelu(g: OnnxEditor, n: OnnxNode) -> Results:
    x, slope = n.inputs
    if rank(slope) == 1 and rank(x) > 2 and slope.type.size != 1:  # GE lays a vector along the channels
        slope = g.value("Unsqueeze", slope, axes=range(rank(x) - 1))
    return g.value("PRelu", x, slope) if x.type.dtype in FLOATING else None


def _per_axis(g: OnnxEditor, n: OnnxNode, parameter: Value) -> Value:
    """A scale or a zero point, laid along the axis that it is given for."""
    axis, block = n.attr("axis", 1), n.attr("block_size", 0)
    if block:
        places = g.value("FloorDiv", g.value("Range", 0, g.size(n[0], axis), 1), block)
        return g.value("GatherV2", parameter, places, axis)
    return g.scalar(parameter) if parameter.type.size == 1 else g.along(parameter, axis, rank(n[0]))


@converts("QuantizeLinear")
def _quantize(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("saturate")
    zero, stated = n.optional(2), n.attr("output_dtype")
    dtype = dtype_of(stated) if stated else zero.type.dtype if zero else DataType.DT_UINT8
    limits = np.iinfo(to_numpy(dtype))
    scale = _per_axis(g, n, n[1])
    y = g.cast(g.value("Round", g.value("RealDiv", g.cast(n[0], scale.type.dtype), scale)), DataType.DT_FLOAT)
    if zero:
        y = g.value("Add", y, g.cast(_per_axis(g, n, zero), DataType.DT_FLOAT))
    return g.cast(g.value("ClipByValueV2", y, g.like(y, limits.min), g.like(y, limits.max)), dtype)


@converts("DequantizeLinear")
def _dequantize(g: OnnxEditor, n: OnnxNode) -> Results:
    y, stated = g.cast(n[0], DataType.DT_FLOAT), n.attr("output_dtype")
    if zero := n.optional(2):
        y = g.value("Sub", y, g.cast(_per_axis(g, n, zero), DataType.DT_FLOAT))
    y = g.value("Mul", y, g.cast(_per_axis(g, n, n[1]), DataType.DT_FLOAT))
    return g.cast(y, dtype_of(stated) if stated else n[1].type.dtype)

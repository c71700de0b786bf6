"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import functools
import math

import numpy as np

from ge_builder.formats.standard_onnx.builder import Builder, rank
from ge_builder.formats.standard_onnx.call import Call, Results, converts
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
def _direct(g: Builder, c: Call) -> Results:
    return g.value(_DIRECT[c.op_type], *c.inputs)


@converts(*_WITH_ATTRIBUTES)
def _with_attributes(g: Builder, c: Call) -> Results:
    op_type, names = _WITH_ATTRIBUTES[c.op_type]
    return g.value(op_type, c[0], **{ours: c.attr(theirs) for ours, theirs in names.items()})


@converts(*_FOLDED)
def _variadic(g: Builder, c: Call) -> Results:
    y = functools.reduce(functools.partial(g.value, _FOLDED[c.op_type]), c.inputs)
    return g.value("RealDiv", y, len(c.inputs)) if c.op_type == "Mean" else y


@converts("Identity")
def _identity(g: Builder, c: Call) -> Results:
    return c[0]


@converts("Dropout")
def _dropout(g: Builder, c: Call) -> Results:
    c.ignore("seed", "ratio")
    switches = [None if x is None else x.type.value for x in (c.optional(1), c.optional(2))]
    if c.optional(2) and not any(x is not None and not x.any() for x in switches):
        raise Refusal("it may be in training mode, which is random")
    kept = g.const(True) if c.version >= 10 else g.like(c[0], 1)
    return c[0], g.value("Fill", g.shape(c[0]), kept) if c.wants(1) else None


@converts("Cast", "CastLike")
def _cast(g: Builder, c: Call) -> Results:
    c.ignore("saturate", "round_mode")  # only for 8-bit floats
    return g.cast(c[0], dtype_of(c.attr("to")) if c.op_type == "Cast" else c[1].type.dtype)


@converts("BitCast")
def _bit_cast(g: Builder, c: Call) -> Results:
    return g.value("Bitcast", c[0], type=dtype_of(c.attr("to")))


@converts("Pow")
def _pow(g: Builder, c: Call) -> Results:
    x, power = c.inputs
    if power.type.shape == () and power.type.value == 2:
        return g.value("Square", x)
    dtype = x.type.dtype
    if power.type.dtype is not dtype and (
        dtype in NARROW_FLOATS or (dtype in INTEGRAL and power.type.dtype in FLOATING)
    ):
        dtype = DataType.DT_FLOAT if dtype in NARROW_FLOATS else DataType.DT_DOUBLE
    return g.cast(g.value("Pow", g.cast(x, dtype), g.cast(power, dtype)), x.type.dtype)


@converts("Mod")
def _mod(g: Builder, c: Call) -> Results:
    return g.value(c.choice("fmod", {0: "FloorMod", 1: "Mod"}), *c.inputs)


@converts("BitShift")
def _bit_shift(g: Builder, c: Call) -> Results:
    is_left, (x, by) = c.choice("direction", {"LEFT": True, "RIGHT": False}), c.inputs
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
def _clip(g: Builder, c: Call) -> Results:
    x, low, high = c[0], c.optional(1), c.optional(2)
    if c.version < 11:
        low, high = g.like(x, c.attr("min")), g.like(x, c.attr("max"))
    if low and high:
        return g.value("ClipByValueV2", x, low, high)
    return g.value("Maximum", x, low) if low else g.value("Minimum", x, high) if high else x


@converts("IsNaN")
def _is_nan(g: Builder, c: Call) -> Results:
    return g.value("NotEqual", c[0], c[0])


@converts("IsInf")
def _is_inf(g: Builder, c: Call) -> Results:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if c.attr(name)]
    if len(signs) == 2:
        return g.value("IsInf", c[0])
    return g.value("Equal", c[0], g.like(c[0], signs[0] * math.inf if signs else math.nan))


@converts("Softplus")
def _softplus(g: Builder, c: Call) -> Results:
    return g.value("Neg", g.value("LogSigmoid", g.value("Neg", c[0])))


@converts("PRelu")
def _prelu(g: Builder, c: Call) -> Results:
    x, slope = c.inputs
    if rank(slope) == 1 and rank(x) > 2 and slope.type.size != 1:  # GE lays a vector along the channels
        slope = g.value("Unsqueeze", slope, axes=range(rank(x) - 1))
    return g.value("PRelu", x, slope) if x.type.dtype in FLOATING else None


def _per_axis(g: Builder, c: Call, parameter: Value) -> Value:
    """A scale or a zero point, laid along the axis that it is given for."""
    axis, block = c.attr("axis", 1), c.attr("block_size", 0)
    if block:
        places = g.value("FloorDiv", g.value("Range", 0, g.size(c[0], axis), 1), block)
        return g.value("GatherV2", parameter, places, axis)
    return g.scalar(parameter) if parameter.type.size == 1 else g.along(parameter, axis, rank(c[0]))


@converts("QuantizeLinear")
def _quantize(g: Builder, c: Call) -> Results:
    c.ignore("saturate")
    zero, stated = c.optional(2), c.attr("output_dtype")
    dtype = dtype_of(stated) if stated else zero.type.dtype if zero else DataType.DT_UINT8
    limits = np.iinfo(to_numpy(dtype))
    scale = _per_axis(g, c, c[1])
    y = g.cast(g.value("Round", g.value("RealDiv", g.cast(c[0], scale.type.dtype), scale)), DataType.DT_FLOAT)
    if zero:
        y = g.value("Add", y, g.cast(_per_axis(g, c, zero), DataType.DT_FLOAT))
    return g.cast(g.value("ClipByValueV2", y, g.like(y, limits.min), g.like(y, limits.max)), dtype)


@converts("DequantizeLinear")
def _dequantize(g: Builder, c: Call) -> Results:
    y, stated = g.cast(c[0], DataType.DT_FLOAT), c.attr("output_dtype")
    if zero := c.optional(2):
        y = g.value("Sub", y, g.cast(_per_axis(g, c, zero), DataType.DT_FLOAT))
    y = g.value("Mul", y, g.cast(_per_axis(g, c, c[1]), DataType.DT_FLOAT))
    return g.cast(y, dtype_of(stated) if stated else c[1].type.dtype)

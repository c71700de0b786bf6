"""Element-wise operators. Operands are cast to one dtype first, as a board wants them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ge_builder.importers.pytorch.table import Conversion, converts, dtype_of, refuse_unless
from ge_builder.ir import DataType, Value
from ge_builder.ir.dtypes import FLOATING, NARROW_FLOATS, dtype_name
from ge_builder.ir.polynomial import Polynomial
from ge_builder.ops.editing.builder import BOOL, FLOAT, literal

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Erfinv Exp Expm1 Log Log1p Mish Neg Reciprocal Relu Rsqrt "
    "Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh HardSwish HardSigmoid Maximum Minimum Lerp"
)
_PLAIN = {name.lower(): name for name in _SAME_NAME.split()} | {
    "silu": "Swish",
    "log_sigmoid": "LogSigmoid",
    "max.other": "Maximum",
    "min.other": "Minimum",
    "clamp_min": "Maximum",
    "clamp_max": "Minimum",
    "remainder": "FloorMod",
    "fmod": "Mod",
    "floor_divide": "FloorDiv",
    "logical_and": "LogicalAnd",
    "logical_or": "LogicalOr",
    "logical_xor": "NotEqual",
    "logical_not": "LogicalNot",
}
_COMPARISONS = {"eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual", "gt": "Greater", "ge": "GreaterEqual"}
_BITWISE = {
    "bitwise_and __and__": ("BitwiseAnd", "LogicalAnd"),
    "bitwise_or __or__": ("BitwiseOr", "LogicalOr"),
    "bitwise_xor __xor__": ("BitwiseXor", "NotEqual"),
    "bitwise_not": ("Invert", "LogicalNot"),
    "bitwise_right_shift __rshift__": ("RightShift", ""),
}


def _plain(op_type: str, b: Conversion, *operands: Any) -> Any:
    return b.call(op_type, *(b.tensor(x, b.dtype) for x in operands))


def _like(x: Any) -> Any:
    if isinstance(x, Value):
        return torch.empty([1] * min(x.type.rank, 1), dtype=getattr(torch, dtype_name(x.type.dtype)))
    return 0 if isinstance(x, Polynomial) else x


def _compare(op_type: str, b: Conversion, x: Any, y: Any) -> Any:
    dtype = dtype_of(torch.result_type(_like(x), _like(y)))
    return b.call(op_type, b.tensor(x, dtype), b.tensor(y, dtype))


def _bitwise(op_types: tuple[str, str], b: Conversion, *operands: Any) -> Any:
    return _plain(op_types[b.dtype is BOOL], b, *operands)


def _rounding(op_type: str, b: Conversion, x: Value, **decimals: int) -> Any:
    return b.call(op_type, x, **decimals) if b.dtype in FLOATING else x


for _name, _op_type in _PLAIN.items():
    converts(_name)(functools.partial(_plain, _op_type))
for _name, _op_type in _COMPARISONS.items():
    converts(_name)(functools.partial(_compare, _op_type))
for _name, _op_types in _BITWISE.items():
    converts(_name)(functools.partial(_bitwise, _op_types))
for _op_type in ("Floor", "Ceil", "Trunc", "Round"):
    converts(_op_type.lower())(functools.partial(_rounding, _op_type))


def _number(x: Any) -> Any:
    """A scalar literal as a Python number, and anything else as it is."""
    return array.item() if isinstance(x, Value) and (array := literal(x)) is not None and not array.ndim else x


def _takes_attribute(dtype: DataType, x: Any) -> bool:
    """Whether `Muls` and `Adds` serve. Like torch, they keep the number in float32 beside half-precision tensors."""
    return isinstance(x, int | float) and (dtype is FLOAT or dtype in NARROW_FLOATS) and abs(x) < 3e38


def scaled(b: Conversion, x: Value, factor: Any) -> Any:
    if not isinstance(factor := _number(factor), Value) and factor == 1:
        return x
    if _takes_attribute(x.type.dtype, factor):
        return b.call("Muls", x, value=float(factor))
    return b.call("LogicalAnd" if x.type.dtype is BOOL else "Mul", x, b.tensor(factor, x.type.dtype))


@converts("mul")
def _mul(b: Conversion, x: Any, y: Any) -> Any:
    x, y = (x, y) if isinstance(_number(x), Value) else (y, x)
    return scaled(b, b.tensor(x, b.dtype), y)


@converts("add")
def _add(b: Conversion, x: Any, y: Any, alpha: Any = 1) -> Any:
    x, y = b.tensor(x, b.dtype), _number(y) if alpha == 1 else scaled(b, b.tensor(y, b.dtype), alpha)
    if isinstance(y, int | float) and y == 0:
        return x
    if _takes_attribute(b.dtype, y):
        return b.call("Adds", x, value=float(y))
    return b.call("LogicalOr" if b.dtype is BOOL else "Add", x, b.tensor(y, b.dtype))


@converts("sub")
def _sub(b: Conversion, x: Any, y: Any, alpha: Any = 1) -> Any:
    if alpha == 1 and _takes_attribute(b.dtype, y):
        return _add(b, x, -y)
    return b.call("Sub", b.tensor(x, b.dtype), scaled(b, b.tensor(y, b.dtype), alpha))


@converts("rsub")
def _rsub(b: Conversion, x: Any, y: Any, alpha: Any = 1) -> Any:
    return _sub(b, y, x, alpha)


@converts("prims::div")
def _truncated_div(b: Conversion, x: Any, y: Any) -> Any:
    return _plain("RealDiv", b, x, y)


@converts("div true_divide")
def _div(b: Conversion, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None and b.dtype in NARROW_FLOATS and isinstance(y, int | float) and y:
        return scaled(b, b.tensor(x, b.dtype), 1 / y)
    quotient = _plain("FloorDiv" if rounding_mode == "floor" else "RealDiv", b, x, y)
    return _rounding("Trunc", b, quotient) if rounding_mode == "trunc" else quotient


@converts("pow")
def _pow(b: Conversion, x: Any, y: Any) -> Any:
    if isinstance(y, int | float) and y in (2, 0.5, -0.5):
        return _plain({2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt"}[y], b, x)
    return _plain("Pow", b, x, y)


@converts("log2")
def _log2(b: Conversion, x: Value) -> Any:
    return b.call("Log", b.cast(x, b.dtype), base=2.0)


@converts("log10")
def _log10(b: Conversion, x: Value) -> Any:
    return b.call("Log", b.cast(x, b.dtype), base=10.0)


@converts("exp2")
def _exp2(b: Conversion, x: Value) -> Any:
    return _plain("Pow", b, 2, x)


@converts("erfc")
def _erfc(b: Conversion, x: Value) -> Any:
    return _sub(b, 1, _plain("Erf", b, x))


@converts("clamp clip hardtanh")
def _clamp(b: Conversion, x: Value, low: Any, high: Any) -> Any:
    if low is None or high is None:
        return _plain("Minimum", b, x, high) if low is None else _plain("Maximum", b, x, low)
    return _plain("ClipByValueV2", b, x, low, high)


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(b: Conversion, condition: Value, x: Any, y: Any) -> Any:
    return b.call("SelectV2", b.cast(condition, BOOL), b.tensor(x, b.dtype), b.tensor(y, b.dtype))


@converts("masked_fill")
def _masked_fill(b: Conversion, x: Value, mask: Value, value: Any) -> Any:
    return _where(b, mask, value, x)


@converts("isnan")
def _isnan(b: Conversion, x: Value) -> Any:
    return b.call("NotEqual", x, x)


@converts("isinf")
def _isinf(b: Conversion, x: Value) -> Any:
    return b.call("IsInf", x) if x.type.dtype in FLOATING else b.full(b.shape, False, BOOL)


@converts("isfinite")
def _isfinite(b: Conversion, x: Value) -> Any:
    if x.type.dtype not in FLOATING:
        return b.full(b.shape, True, BOOL)
    return b.call("Less", b.call("Abs", x), math.inf)


@converts("gelu")
def _gelu(b: Conversion, x: Value, approximate: str = "none") -> Any:
    return b.call("Gelu" if approximate == "tanh" else "GeluV2", x)


@converts("leaky_relu")
def _leaky_relu(b: Conversion, x: Value, slope: float) -> Any:
    return b.call("LeakyRelu", x, negative_slope=slope)


@converts("elu")
def _elu(b: Conversion, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    return b.call("Elu", x, alpha=alpha, scale=scale, input_scale=input_scale)


@converts("glu")
def _glu(b: Conversion, x: Value, dim: int) -> Any:
    return b.call("GLU", x, dim=dim)


@converts("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Conversion, x: Value, p: float, train: bool) -> Any:
    refuse_unless(not (train and p), "dropout is random in training; call .eval() on the module")
    return x

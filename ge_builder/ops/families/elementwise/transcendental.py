"""Trigonometric and hyperbolic functions, their inverses, and the forms of exp and log that are exact near 0."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from ge_builder.ir import Array, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL, dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import define
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.elementwise.unary import _Analytic, _proto
from ge_builder.ops.inference.rules import require_real
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import only_for_export

_INEXACT = d.UNARY - d.dtypes("COMPLEX32")


class _Trigonometric(_Analytic):
    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.DOUBLE:
            only_for_export(onnx, f"ONNX Runtime has no {self.proto.name} for double")
        return onnx.multi(self.proto.name, 1, x)[0]


class _AlsoOfIntegers(_Trigonometric):
    notes = ("Warns of an integer x.",)

    def limits(self, x: TensorType) -> Iterator[str]:
        if x.dtype in INTEGRAL:
            yield f"x is {dtype_name(x.dtype)}, which gives float32 here and whole numbers on a board"


for _name, _dtypes, _numpy in (
    ("Acos", _INEXACT | d.INDEX, np.arccos),
    ("Acosh", d.UNARY, np.arccosh),
    ("Asin", _INEXACT | d.INDEX, np.arcsin),
    ("Asinh", d.UNARY, np.arcsinh),
    ("Atan", d.UNARY, np.arctan),
    ("Atanh", d.UNARY, np.arctanh),
    ("Cosh", d.UNARY, np.cosh),
    ("Sinh", d.UNARY, np.sinh),
    ("Tan", _INEXACT | {d.INT32}, np.tan),
):
    _base = _AlsoOfIntegers if d.INT32 in _dtypes else _Trigonometric
    define(_name, _base, f"y = {_name.lower()}(x)", _proto(_dtypes), numpy=_numpy)


def _in_double(onnx: Emitter, x: Operand) -> tuple[Operand, Operand]:
    """float32 `x` as float64, and where it is too small to be added to 1 even there."""
    if x.dtype is d.DOUBLE:
        raise NoOnnxForm("ONNX has no form of it that is exact near 0 in float64")
    wide = onnx.cast(x, d.DOUBLE)
    return wide, onnx.Less(onnx.Abs(wide), 2e-8)


def lower_expm1(onnx: Emitter, x: Operand) -> Operand:
    """exp(x) - 1, with the digits of small results."""
    wide, tiny = _in_double(onnx, x)
    return onnx.Where(tiny, x, onnx.cast(onnx.Exp(wide) - 1, x.dtype))


def _lower_log1p(onnx: Emitter, x: Operand) -> Operand:
    wide, tiny = _in_double(onnx, x)
    return onnx.Where(tiny, x, onnx.cast(onnx.Log(wide + 1), x.dtype))


define("Expm1", _Analytic, "y = exp(x) - 1, exact near 0", _proto(d.UNARY), numpy=np.expm1, emit=lower_expm1)
define("Log1p", _Analytic, "y = log(1 + x), exact near 0", _proto(d.UNARY), numpy=np.log1p, emit=_lower_log1p)

_normal_quantile = NormalDist().inv_cdf


def _erfinv(x: float) -> float:
    size = abs(x)
    if size < 1e-3:  # 1 - size would lose its digits, and the series is short here
        square = math.pi * x * x
        return math.sqrt(math.pi) / 2 * x * (1 + square / 12 + 7 * square * square / 480)
    if size < 1:
        return math.copysign(_normal_quantile((1 - size) / 2) / math.sqrt(2), x)
    return x * math.inf if size == 1 else math.nan


# M. Giles, "Approximating the erfinv function": good to the last digits of float32. The highest power comes first.
_CENTRAL = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _polynomial(coefficients: Sequence[float], x: Operand) -> Operand:
    y = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        y = (y + coefficient) * x
    return y + coefficients[-1]


class Erfinv(_Analytic):
    """output_y = the number whose erf is input_x: infinite at 1 and -1, and NaN beyond."""

    proto = Proto([Input("input_x", d.FLOATS)], [Output("output_y", d.FLOATS)])

    def infer(self, x: TensorType) -> TensorType:
        require_real("input_x", x)
        return super().infer(x)

    def _of_array(self, x: Array) -> Array:
        return np.fromiter(map(_erfinv, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)

    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.DOUBLE:
            raise NoOnnxForm("ONNX has no inverse of Erf, and the polynomials for it serve float32")
        w = -onnx.Log((1 - x) * (1 + x))
        central, tail = _polynomial(_CENTRAL, w - 2.5), _polynomial(_TAIL, onnx.Sqrt(w) - 3)
        return x * onnx.Where(onnx.Less(w, 5), central, onnx.Where(onnx.IsInf(w), w, tail))

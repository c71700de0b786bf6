"""Functions of one tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value, polynomial
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.inference.rules import beyond_an_a2, dtype_attr, require_real
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import is_float, only_for_export

_Tensor = TypeVar("_Tensor", Array, Operand)
_REALS = d.FLOATS | {d.DOUBLE}
_INEXACT = d.UNARY - d.dtypes("COMPLEX32")
_REAL_PARTS = {DataType.DT_COMPLEX32: d.FLOAT16, DataType.DT_COMPLEX64: d.FLOAT, DataType.DT_COMPLEX128: d.DOUBLE}
_WHOLE = INTEGRAL | {d.BOOL}


def _proto(allowed: frozenset[DataType], attrs: Sequence[Attr] = ()) -> Proto:
    return Proto([Input("x", allowed)], [Output("y", allowed)], attrs)


class _Unary(Op):
    any_rank = any_dtype = True
    most_axes = 8

    def infer(self, x: TensorType) -> TensorType:
        return x

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self)


class _Analytic(_Unary):
    """A function whose results are not whole numbers: integers and bools give float32, as in PyTorch."""

    numpy: ClassVar[Callable[[Array], Array]]
    emit: ClassVar[Callable[[Emitter, Operand], Operand]]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(d.FLOAT, x.shape) if x.dtype in _WHOLE else x

    def kernel(self, x: Array) -> Array:
        return self._of_array(x if x.dtype.kind in "fc" else x.astype(np.float32))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return self._of_operand(onnx, x if is_float(x) else onnx.cast(x, d.FLOAT))

    def _of_array(self, x: Array) -> Array:
        return type(self).numpy(x)

    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        return type(self).emit(onnx, x)


for _name, _formula, _dtypes, _numpy, _emit in (
    ("Sqrt", "sqrt(x)", _INEXACT, np.sqrt, lambda onnx, x: onnx.Sqrt(x)),
    ("Rsqrt", "1 / sqrt(x)", d.UNARY, lambda x: 1 / np.sqrt(x), lambda onnx, x: 1 / onnx.Sqrt(x)),
    ("Reciprocal", "1 / x", _INEXACT, lambda x: 1 / x, lambda onnx, x: 1 / x),
    ("Sin", "sin(x)", d.UNARY, np.sin, lambda onnx, x: onnx.Sin(x)),
    ("Cos", "cos(x)", d.UNARY, np.cos, lambda onnx, x: onnx.Cos(x)),
):
    define(_name, _Analytic, f"y = {_formula}", _proto(_dtypes), numpy=_numpy, emit=_emit)


class Erf(_Analytic):
    """y = erf(x) = 2 / sqrt(pi) * the integral of exp(-t * t) from 0 to x"""

    proto = _proto(_REALS)

    def infer(self, x: TensorType) -> TensorType:
        require_real("x", x)
        return super().infer(x)

    def _of_array(self, x: Array) -> Array:
        return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)

    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.DOUBLE:
            only_for_export(onnx, "ONNX Runtime has no Erf for double")
        return onnx.Erf(x)


class _WithBase(_Analytic):
    ATTRS = (Attr("base", d.Float, -1.0), Attr("scale", d.Float, 1.0), Attr("shift", d.Float, 0.0))

    def check_attrs(self) -> None:
        if not (self.base > 0 or self.base == -1):
            raise OperatorError(f"base={self.base} must be positive, or -1 for e")

    @property
    def _log_of_base(self) -> float:
        return 1.0 if self.base == -1 else math.log(self.base)


def _affine(x: _Tensor, scale: float, shift: float = 0.0) -> _Tensor:
    scaled = x if scale == 1 else x * scale
    return scaled + shift if shift else scaled


class Exp(_WithBase):
    """y = base ** (scale * x + shift); a base of -1 stands for e."""

    proto = _proto(d.UNARY, _WithBase.ATTRS)
    notes = ("Warns of attributes on a double or complex x, where a board ignores them.",)

    def limits(self, x: TensorType) -> Iterator[str]:
        if x.dtype in d.COMPLEXES | {d.DOUBLE} and (self.base, self.scale, self.shift) != (-1, 1, 0):
            yield f"base, scale and shift have no effect there on x {x}"

    def _of_array(self, x: Array) -> Array:
        return np.asarray(np.exp(_affine(_affine(x, self.scale, self.shift), self._log_of_base)))

    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Exp(_affine(_affine(x, self.scale, self.shift), self._log_of_base))


class Log(_WithBase):
    """y = log(scale * x + shift) / log(base); a base of -1 stands for e. Integers and bools give float32."""

    proto = Proto([Input("x", _INEXACT | d.SIGNED | {d.UINT8, d.BOOL})], [Output("y", d.UNARY)], _WithBase.ATTRS)

    def check_attrs(self) -> None:
        super().check_attrs()
        if self.base == 1:
            raise OperatorError("there is no logarithm to base=1; pass -1 for e")

    def _of_array(self, x: Array) -> Array:
        return _affine(np.log(_affine(x, self.scale, self.shift)), 1 / self._log_of_base)

    def _of_operand(self, onnx: Emitter, x: Operand) -> Operand:
        return _affine(onnx.Log(_affine(x, self.scale, self.shift)), 1 / self._log_of_base)


class Neg(_Unary):
    """y = -x"""

    proto = _proto(_INEXACT | d.INDEX | {d.INT8})
    on_sizes = operator.neg

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self, linear=["x"])

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is d.BOOL:
            raise DTypeError(f"x {x} has no negative; use LogicalNot")
        return x

    def kernel(self, x: Array) -> Array:
        return -x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return -x


class Abs(_Unary):
    """y = |x|. A complex x gives a real y."""

    proto = _proto(_REALS | d.SIGNED | d.dtypes("UINT8 BOOL COMPLEX32 COMPLEX64"))
    on_sizes = staticmethod(lambda x: polynomial.greatest(x, -x))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_REAL_PARTS.get(x.dtype, x.dtype), x.shape)

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.abs(x))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return x if x.dtype is d.BOOL else onnx.Abs(x)


class Square(_Unary):
    """y = x * x"""

    proto = _proto(_INEXACT | d.INDEX)
    on_sizes = staticmethod(lambda x: x * x)

    def decompose(self, expansion: Expansion, x: Value) -> Value:
        return expansion.node("Mul", x, x).outputs[0]

    def kernel(self, x: Array) -> Array:
        return np.asarray(x * x)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return x if x.dtype is d.BOOL else x * x


class _Rounding(_Unary):
    def infer(self, x: TensorType) -> TensorType:
        require_real("x", x)
        return x


class Floor(_Rounding):
    """y = the greatest whole number that is not above x"""

    proto = _proto(_REALS)

    def kernel(self, x: Array) -> Array:
        return np.floor(x) if x.dtype.kind == "f" else x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Floor(x) if is_float(x) else x


class Round(_Rounding):
    """y = round(x * 10 ** decimals) / 10 ** decimals, with ties to even. `decimals` may be negative."""

    proto = _proto(_REALS | d.INDEX, [Attr("decimals", d.Int, 0)])

    def kernel(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            return self._scaled(x, np.rint, x.dtype.type(self._power()))
        if self.decimals >= 0:
            return x
        # Python's integers round exactly, where NumPy's go through floating point.
        rounded = (round(item, max(self.decimals, -20)) % 2**64 for item in x.ravel().tolist())
        return np.fromiter(rounded, np.uint64, x.size).reshape(x.shape)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if is_float(x):
            with np.errstate(over="ignore"):
                return self._scaled(x, onnx.Round, self._power())
        if self.decimals < 0:
            raise NoOnnxForm("ONNX does not round integers")
        return x

    def _power(self) -> float:
        return 10.0 ** abs(int(self.decimals)) if abs(self.decimals) < 309 else math.inf

    def _scaled(self, x: _Tensor, rounded: Callable[[_Tensor], _Tensor], power: float) -> _Tensor:
        if self.decimals == 0:
            return rounded(x)
        return rounded(x * power) / power if self.decimals > 0 else rounded(x / power) * power


class Muls(_Unary):
    """y = x * value, in x's dtype.

    An integer is multiplied in float32, so it keeps 24 bits. The product is truncated, or for int64 rounded half away
    from zero; there GE's kernel and its reference function disagree, so a fraction warns.
    """

    proto = _proto(d.FLOATS | d.INDEX | d.dtypes("INT16 COMPLEX32 COMPLEX64"), [Attr("value", d.Float)])

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self, linear=["x"] * (x.dtype not in _WHOLE))

    def guesses(self, x: TensorType) -> Iterator[str]:
        if x.dtype is d.INT64 and not float(self.value).is_integer():
            yield f"int64 times {self.value:g} is rounded to nearest here, and a board may truncate"

    def kernel(self, x: Array) -> Array:
        if x.dtype.kind in "fc":
            return np.asarray(x * self.value)
        y = np.asarray(x.astype(np.float32) * np.float32(self.value), np.float64)
        if x.dtype == np.int64:
            y = np.asarray(y + np.sign(y) / 2)
        return converted(y, self._through)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if is_float(x):
            return x * float(self.value)
        y = onnx.cast(onnx.cast(x, d.FLOAT) * float(self.value), d.DOUBLE)
        return emit_converted(onnx, y + onnx.Sign(y) / 2 if x.ge_dtype is d.INT64 else y, self._through)

    @property
    def _through(self) -> DataType:
        """The dtype that an integer product saturates in. An int16 one wraps around instead."""
        return d.INT32 if self.results[0].dtype is d.INT16 else self.results[0].dtype


class Cast(Op):
    """y = x converted to `dst_type`, a `DataType`.

    A float truncates toward zero to an integer, and rounds to nearest even to a narrower float. An integer wraps to
    a narrower one. Bool is `x != 0`, and a complex number loses its imaginary part.

    NaN gives the integer 0. Floats out of an integer's range saturate in int16, int32 and int64, and reach int8 and
    uint8 through int32. They saturate in uint64, and reach uint32 through int64 and uint16 through int32 (a guess).
    """

    _TYPES = d.BASIC | d.FLOAT8S | d.FLOAT4S | {d.BOOL}
    proto = Proto(
        [Input("x", _TYPES | d.dtypes("UINT1"))], [Output("y", _TYPES | d.dtypes("INT4"))], [Attr("dst_type", d.Int)]
    )
    moves = ("x",)
    any_rank = any_dtype = True
    notes = ("Warns of 8-bit and 4-bit floats, which an A2 does not convert.",)

    def limits(self, x: TensorType) -> Iterator[str]:
        yield from beyond_an_a2(x.dtype, DataType(self.dst_type))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(dtype_attr("dst_type", self.dst_type), x.shape)

    def index_rule(self, x: TensorType) -> IndexRule:
        y = self.results[0]
        keeps_values = x.dtype is y.dtype or (y.dtype in FLOATING and x.dtype in FLOATING | INTEGRAL)
        return elementwise(self, linear=["x"] * (keeps_values and x.dtype is not d.BOOL), copies=keeps_values)

    def kernel(self, x: Array) -> Array:
        return converted(x, self.results[0].dtype)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return emit_converted(onnx, x, self.results[0].dtype)

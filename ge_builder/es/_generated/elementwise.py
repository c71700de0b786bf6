# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `elementwise`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


def Abs(x: TensorHolder) -> TensorHolder:
    """y = |x|. A complex x gives a real y.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Abs"), (x,), {}))


def Acos(x: TensorHolder) -> TensorHolder:
    """y = acos(x)

    - Warns of an integer x.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Acos"), (x,), {}))


def Acosh(x: TensorHolder) -> TensorHolder:
    """y = acosh(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Acosh"), (x,), {}))


def Add(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 + x2, with broadcasting, in the operands' common dtype. Integers wrap around."""
    return _cast(TensorHolder, _call(_prototype("Add"), (x1, x2), {}))


def Addcdiv(input_data: TensorLike, x1: TensorLike, x2: TensorLike, value: TensorLike) -> TensorHolder:
    """y = input_data + value * x1 / x2, with broadcasting. `value` holds one number, and does not change the dtype.

    Integers are divided exactly, and the sum is truncated toward zero.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Addcdiv"), (input_data, x1, x2, value), {}))


def Addcmul(input_data: TensorLike, x1: TensorLike, x2: TensorLike, value: TensorLike) -> TensorHolder:
    """y = input_data + value * x1 * x2, with broadcasting. `value` holds one number, and does not change the dtype.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Addcmul"), (input_data, x1, x2, value), {}))


def Adds(x: TensorHolder, *, value: float) -> TensorHolder:
    """y = x + value, in x's dtype. An integer plus a fraction is truncated toward zero.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Adds"), (x,), {"value": value}))


def Asin(x: TensorHolder) -> TensorHolder:
    """y = asin(x)

    - Warns of an integer x.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Asin"), (x,), {}))


def Asinh(x: TensorHolder) -> TensorHolder:
    """y = asinh(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Asinh"), (x,), {}))


def Atan(x: TensorHolder) -> TensorHolder:
    """y = atan(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Atan"), (x,), {}))


def Atanh(x: TensorHolder) -> TensorHolder:
    """y = atanh(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Atanh"), (x,), {}))


def Axpy(x1: TensorLike, x2: TensorLike, *, alpha: float) -> TensorHolder:
    """y = x1 + alpha * x2, with broadcasting. With integers, a fractional result is truncated toward zero.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Axpy"), (x1, x2), {"alpha": alpha}))


def AxpyV2(x1: TensorLike, x2: TensorLike, alpha: TensorLike) -> TensorHolder:
    """y = x1 + alpha * x2, with broadcasting, in the common dtype of all three. Integers wrap around."""
    return _cast(TensorHolder, _call(_prototype("AxpyV2"), (x1, x2, alpha), {}))


def BiasAdd(x: TensorLike, bias: TensorLike, *, data_format: str = "NHWC") -> TensorHolder:
    """y = x + bias, with the vector `bias` along x's channels: the last axis, or axis 1 for NCHW and NCDHW.

    A format tag on x comes before `data_format`.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("BiasAdd"), (x, bias), {"data_format": data_format}))


def BitwiseAnd(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 & x2, bit by bit, with broadcasting."""
    return _cast(TensorHolder, _call(_prototype("BitwiseAnd"), (x1, x2), {}))


def BitwiseOr(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 | x2, bit by bit, with broadcasting."""
    return _cast(TensorHolder, _call(_prototype("BitwiseOr"), (x1, x2), {}))


def BitwiseXor(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 ^ x2, bit by bit, with broadcasting."""
    return _cast(TensorHolder, _call(_prototype("BitwiseXor"), (x1, x2), {}))


def Cast(x: TensorHolder, *, dst_type: int) -> TensorHolder:
    """y = x converted to `dst_type`, a `DataType`.

    A float truncates toward zero to an integer, and rounds to nearest even to a narrower float. An integer wraps to
    a narrower one. Bool is `x != 0`, and a complex number loses its imaginary part.

    NaN gives the integer 0. Floats out of an integer's range saturate in int16, int32 and int64, and reach int8 and
    uint8 through int32. They saturate in uint64, and reach uint32 through int64 and uint16 through int32 (a guess).

    - Warns of 8-bit and 4-bit floats, which an A2 does not convert.
    """
    return _cast(TensorHolder, _call(_prototype("Cast"), (x,), {"dst_type": dst_type}))


def Ceil(x: TensorHolder) -> TensorHolder:
    """y = the least whole number that is not below x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Ceil"), (x,), {}))


def ClipByValue(x: TensorLike, clip_value_min: TensorLike, clip_value_max: TensorLike) -> TensorHolder:
    """y = max(min(x, clip_value_max), clip_value_min), with broadcasting: where the bounds cross, the lower wins.

    Complex numbers are ordered by their real parts first, as in NumPy.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("ClipByValue"), (x, clip_value_min, clip_value_max), {}))


def ClipByValueV2(x: TensorLike, clip_value_min: TensorLike, clip_value_max: TensorLike) -> TensorHolder:
    """y = min(max(x, clip_value_min), clip_value_max): `torch.clamp`. NaN stays NaN.

    Where the bounds cross, the upper wins, unlike in ClipByValue.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("ClipByValueV2"), (x, clip_value_min, clip_value_max), {}))


def Cos(x: TensorHolder) -> TensorHolder:
    """y = cos(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Cos"), (x,), {}))


def Cosh(x: TensorHolder) -> TensorHolder:
    """y = cosh(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Cosh"), (x,), {}))


def Div(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 / x2, with broadcasting. Integers floor (-7 / 2 = -4), and their divisor must not be zero.

    The `/` of tensors builds this operator.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Div"), (x1, x2), {}))


def Erf(x: TensorHolder) -> TensorHolder:
    """y = erf(x) = 2 / sqrt(pi) * the integral of exp(-t * t) from 0 to x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Erf"), (x,), {}))


def Erfinv(input_x: TensorHolder) -> TensorHolder:
    """output_y = the number whose erf is input_x: infinite at 1 and -1, and NaN beyond.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Erfinv"), (input_x,), {}))


def Exp(x: TensorHolder, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> TensorHolder:
    """y = base ** (scale * x + shift); a base of -1 stands for e.

    - Warns of attributes on a double or complex x, where a board ignores them.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Exp"), (x,), {"base": base, "scale": scale, "shift": shift}))


def Expm1(x: TensorHolder) -> TensorHolder:
    """y = exp(x) - 1, exact near 0

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Expm1"), (x,), {}))


def Floor(x: TensorHolder) -> TensorHolder:
    """y = the greatest whole number that is not above x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Floor"), (x,), {}))


def FloorDiv(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = floor(x1 / x2), with broadcasting. An integer divisor must not be zero.

    A float quotient is rounded before the floor is taken, so 1 over 0.1 gives 10 where Python's `//` gives 9.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("FloorDiv"), (x1, x2), {}))


def FloorMod(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 % x2, as in Python: the result has the sign of x2. An integer divisor must not be zero.

    The operands broadcast.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("FloorMod"), (x1, x2), {}))


def Invert(x: TensorHolder) -> TensorHolder:
    """y = ~x: each bit flipped

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Invert"), (x,), {}))


def IsInf(x: TensorHolder) -> TensorHolder:
    """y = whether x is infinite, with either sign

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("IsInf"), (x,), {}))


def Lerp(start: TensorLike, end: TensorLike, weight: TensorLike) -> TensorHolder:
    """y = start + weight * (end - start), with broadcasting. A weight of 1 gives exactly `end`, as in PyTorch.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Lerp"), (start, end, weight), {}))


def Log(x: TensorHolder, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> TensorHolder:
    """y = log(scale * x + shift) / log(base); a base of -1 stands for e. Integers and bools give float32.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Log"), (x,), {"base": base, "scale": scale, "shift": shift}))


def Log1p(x: TensorHolder) -> TensorHolder:
    """y = log(1 + x), exact near 0

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Log1p"), (x,), {}))


def Maximum(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = max(x1, x2), with broadcasting; NaN if either is.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Maximum"), (x1, x2), {}))


def Minimum(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = min(x1, x2), with broadcasting; NaN if either is.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Minimum"), (x1, x2), {}))


def Mod(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 - trunc(x1 / x2) * x2, as C's `fmod`: the result has the sign of x1. An integer divisor must not be zero.

    The operands broadcast.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Mod"), (x1, x2), {}))


def Mul(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 * x2, with broadcasting, in the operands' common dtype. Integers wrap around."""
    return _cast(TensorHolder, _call(_prototype("Mul"), (x1, x2), {}))


def Muls(x: TensorHolder, *, value: float) -> TensorHolder:
    """y = x * value, in x's dtype.

    An integer is multiplied in float32, so it keeps 24 bits. The product is truncated, or for int64 rounded half away
    from zero; there GE's kernel and its reference function disagree, so a fraction warns.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Muls"), (x,), {"value": value}))


def NanToNum(x: TensorHolder, *, nan: float, posinf: float, neginf: float) -> TensorHolder:
    """y = x, with `nan` in place of NaN, `posinf` in place of infinity and `neginf` in place of minus infinity.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("NanToNum"), (x,), {"nan": nan, "posinf": posinf, "neginf": neginf}))


def Neg(x: TensorHolder) -> TensorHolder:
    """y = -x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Neg"), (x,), {}))


def Pow(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 ** x2, with broadcasting, in the operands' common dtype.

    An integer to a negative power is truncated toward zero, as in PyTorch.
    """
    return _cast(TensorHolder, _call(_prototype("Pow"), (x1, x2), {}))


def RealDiv(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 / x2, with broadcasting. Integers truncate (-7 / 2 = -3), and their divisor must not be zero.

    Bools give float32.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("RealDiv"), (x1, x2), {}))


def Reciprocal(x: TensorHolder) -> TensorHolder:
    """y = 1 / x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Reciprocal"), (x,), {}))


def RightShift(x: TensorLike, y: TensorLike) -> TensorHolder:
    """z = x >> y, with broadcasting; a signed x keeps its sign.

    As in TensorFlow, y is first clipped to between 0 and one less than the number of bits.
    """
    return _cast(TensorHolder, _call(_prototype("RightShift"), (x, y), {}))


def Round(x: TensorHolder, *, decimals: int = 0) -> TensorHolder:
    """y = round(x * 10 ** decimals) / 10 ** decimals, with ties to even. `decimals` may be negative.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Round"), (x,), {"decimals": decimals}))


def Rsqrt(x: TensorHolder) -> TensorHolder:
    """y = 1 / sqrt(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Rsqrt"), (x,), {}))


def Sign(x: TensorHolder) -> TensorHolder:
    """y = -1, 0 or 1, by the sign of x. As in PyTorch, NaN gives 0, and a complex number gives x / |x|.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Sign"), (x,), {}))


def Sin(x: TensorHolder) -> TensorHolder:
    """y = sin(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Sin"), (x,), {}))


def Sinh(x: TensorHolder) -> TensorHolder:
    """y = sinh(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Sinh"), (x,), {}))


def Sqrt(x: TensorHolder) -> TensorHolder:
    """y = sqrt(x)

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Sqrt"), (x,), {}))


def Square(x: TensorHolder) -> TensorHolder:
    """y = x * x

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Square"), (x,), {}))


def Sub(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 - x2, with broadcasting, in the operands' common dtype. Integers wrap around.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Sub"), (x1, x2), {}))


def Tan(x: TensorHolder) -> TensorHolder:
    """y = tan(x)

    - Warns of an integer x.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Tan"), (x,), {}))


def Trunc(input_x: TensorHolder) -> TensorHolder:
    """output_y = input_x without its fraction, so rounded toward zero

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Trunc"), (input_x,), {}))

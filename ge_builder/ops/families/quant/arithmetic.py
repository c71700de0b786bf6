"""Arithmetic for quantised operators, implemented twice: on NumPy arrays and on ONNX operands.

An operator states its formula once, in `compute`, and gets both its kernel and its lowering from that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ge_builder.ir import Array, DataType, TensorType
from ge_builder.ir.dtypes import INTEGRAL, from_numpy, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.families.quant import packing
from ge_builder.ops.inference.rules import require_dtype
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

Tensor: TypeAlias = Any
"""An array or an `Operand`, to match the `Arithmetic` at hand."""

INT4 = DataType.DT_INT4
BLOCK_SCALE = DataType.DT_FLOAT8_E8M0
RANGES = {
    INT4: (-8, 7),
    DataType.DT_FLOAT8_E4M3FN: (-448, 448),
    DataType.DT_FLOAT8_E5M2: (-57344, 57344),
    d.INT8: (-128, 127),
    d.UINT8: (0, 255),
    d.INT16: (-32768, 32767),
}
QUANTISED = frozenset(RANGES)
WIDE_FLOATS = d.FLOATS | {d.DOUBLE}
_EXACT_TERMS = 1024  # float32 holds every sum of so many int8 products exactly, so BLAS can do the work


def require_factor(name: str, x: TensorType) -> None:
    """Check an operand of a quantised matrix product."""
    if x.dtype in INTEGRAL:
        require_dtype(name, x, {d.INT8, d.UINT8, INT4}, "an 8-bit or 4-bit integer or a floating-point")


def dtype_of(x: Tensor) -> DataType:
    """The GE dtype of a `TensorType`, an array or an `Operand`."""
    found: DataType = x.ge_dtype if isinstance(x, Operand) else x.dtype
    return found if isinstance(found, DataType) else from_numpy(found)


def given(x: Tensor | None) -> Tensor | None:
    """None for an absent input, and for the empty vector that torchair passes in place of one."""
    return None if x is None or tuple(x.shape) == (0,) else x


class NumPyArithmetic:
    def __init__(self, real: DataType) -> None:
        self._real = to_numpy(real)

    def real(self, x: Array) -> Array:
        return x.astype(self._real, copy=False)

    def scale(self, x: Array) -> Array:
        """The numbers that `x` stands for, whether it is packed or not."""
        return self.real(packing.scales_in(x) if dtype_of(x) in packing.PACKED else x)

    def offset(self, scale: Array, offset: Array | None) -> Array | None:
        """The offset that goes with `scale`: a packed scale carries its own."""
        if dtype_of(scale) in packing.PACKED:
            return self.real(packing.offsets_in(scale))
        return None if offset is None else self.real(offset)

    def nibbles(self, x: Array) -> Array:
        return packing.nibbles_in(x)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x.reshape(shape)

    def column(self, x: Array) -> Array:
        return x[..., None]

    def transposed(self, x: Array, wanted: bool) -> Array:
        return x.swapaxes(-1, -2) if wanted else x

    def repeat(self, x: Array, times: int, like: Array, axis: int = -2) -> Array:
        """Repeat each entry of `axis` up to the size of that axis in `like`: `times` times, or evenly if that is 0."""
        steps = np.arange(size := like.shape[axis])
        return x.take(steps // times if times else steps * x.shape[axis] // max(size, 1), axis)

    def row_sums(self, x: Array) -> Array:
        return np.asarray(x.sum(-1, keepdims=True))

    def nine_bits(self, x: Array) -> Array:
        return packing.nine_bits(x)

    def relu(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def product(self, a: Array, b: Array) -> Array:
        """a @ b: exact, as integers, if both are integers."""
        if not {from_numpy(a.dtype), from_numpy(b.dtype)} <= INTEGRAL:
            return np.asarray(np.matmul(self.real(a), self.real(b)))
        step = _EXACT_TERMS // 4 if np.uint8 in (a.dtype, b.dtype) else _EXACT_TERMS
        total: Any = 0
        for start in range(0, max(a.shape[-1], 1), step):
            left, right = a[..., start : start + step], b[..., start : start + step, :]
            total += np.matmul(left.astype(np.float32), right.astype(np.float32)).astype(np.int64)
        return np.asarray(total)

    def biased(self, total: Array, bias: Array) -> Array:
        exact = total.dtype.kind == bias.dtype.kind == "i"
        return np.add(total, bias) if exact else np.add(self.real(total), self.real(bias))

    def quantised(self, x: Array, dtype: DataType, mode: str = "round") -> Array:
        """`x` rounded and clipped for a quantised `dtype`, with 0 for NaN in integers; else `x` as it is."""
        if dtype not in RANGES:
            return x
        if dtype in INTEGRAL:
            x = np.where(np.isnan(x), 0, getattr(np, mode)(x))
        return np.clip(x, *RANGES[dtype])


class OnnxArithmetic:
    def __init__(self, onnx: Emitter, real: DataType) -> None:
        self.onnx, self._real = onnx, real

    def real(self, x: Operand) -> Operand:
        return self.onnx.cast(x, self._real)

    def scale(self, x: Operand) -> Operand:
        if x.dtype in (d.INT64, d.UINT64):
            raise NoOnnxForm("ONNX can't unpack a 64-bit scale")
        return self.real(x)

    def offset(self, scale: Operand, offset: Operand | None) -> Operand | None:
        self.scale(scale)
        return None if offset is None else self.real(offset)

    def nibbles(self, x: Operand) -> Operand:
        raise NoOnnxForm("ONNX can't unpack 4-bit numbers from int32")

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        return self.onnx.Reshape(x, shape, allowzero=1)

    def column(self, x: Operand) -> Operand:
        return self.onnx.Unsqueeze(x, [-1])

    def transposed(self, x: Operand, wanted: bool) -> Operand:
        if not wanted:
            return x
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        shape = tuple(x.shape[axis] for axis in order)
        return dataclasses.replace(self.onnx.Transpose(x, perm=order), shape=shape, ge_dtype=x.ge_dtype)

    def repeat(self, x: Operand, times: int, like: Operand, axis: int = -2) -> Operand:
        onnx = self.onnx
        steps = onnx.Range(0, onnx.Squeeze(size := onnx.dim(like, axis)), 1)
        return onnx.Gather(x, steps / times if times else steps * onnx.dim(x, axis) / onnx.Max(size, 1), axis=axis)

    def row_sums(self, x: Operand) -> Operand:
        return self.onnx.ReduceSum(x, [-1])

    def nine_bits(self, x: Operand) -> Operand:
        return self.onnx.Clip(self.onnx.Round(x), *packing.NINE_BITS)

    def relu(self, x: Operand) -> Operand:
        return self.onnx.Where(self.onnx.Less(x, 0), 0, x)

    def product(self, a: Operand, b: Operand) -> Operand:
        onnx = self.onnx
        if a.ge_dtype not in INTEGRAL or b.ge_dtype not in INTEGRAL:
            return onnx.MatMul(self.real(a), self.real(b))
        terms = max(a.shape[-1], b.shape[-2])
        if d.UINT8 in (a.ge_dtype, b.ge_dtype) or terms >= 2**17:
            raise NoOnnxForm("ONNX Runtime's integer product could overflow here")
        if onnx.exporting:
            return onnx.MatMulInteger(onnx.cast(a, d.INT8), onnx.cast(b, d.INT8))
        if terms < 0:
            raise NoOnnxForm("the inner size is known only at run time")
        # ONNX Runtime's MatMulInteger is several times slower than float32 on signed operands.
        parts = []
        for start in range(0, terms, _EXACT_TERMS):
            left = onnx.Slice(a, [start], [start + _EXACT_TERMS], [-1]) if terms > _EXACT_TERMS else a
            right = onnx.Slice(b, [start], [start + _EXACT_TERMS], [-2]) if terms > _EXACT_TERMS else b
            parts.append(onnx.cast(onnx.MatMul(onnx.cast(left, d.FLOAT), onnx.cast(right, d.FLOAT)), d.INT32))
        return sum(parts[1:], parts[0])

    def biased(self, total: Operand, bias: Operand) -> Operand:
        if total.dtype in INTEGRAL and bias.dtype in INTEGRAL:
            return self.onnx.cast(total, d.INT64) + self.onnx.cast(bias, d.INT64)
        return self.real(total) + self.real(bias)

    def quantised(self, x: Operand, dtype: DataType, mode: str = "round") -> Operand:
        onnx = self.onnx
        if dtype not in RANGES:
            return x
        if dtype not in INTEGRAL:
            return onnx.Clip(x, *RANGES[dtype])
        if mode == "trunc":
            x = onnx.Where(onnx.Less(x, 0), onnx.Ceil(x), onnx.Floor(x))
        else:
            x = onnx.multi(mode.title(), 1, x)[0]
        return onnx.Clip(onnx.Where(onnx.IsNaN(x), 0, x), *RANGES[dtype])


Arithmetic: TypeAlias = NumPyArithmetic | OnnxArithmetic


class Formula(Op):
    """An operator whose kernel and lowering both come from `compute`, which takes an `Arithmetic` and the operands.

    It works in float32, or in double for a double result.
    """

    compute: ClassVar[Callable[..., Any]]

    @property
    def real_dtype(self) -> DataType:
        return d.DOUBLE if any(result.dtype is d.DOUBLE for result in self.results) else d.FLOAT

    def kernel(self, *operands: Any) -> Any:
        return self.compute(NumPyArithmetic(self.real_dtype), *operands)

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        return self.compute(OnnxArithmetic(onnx, self.real_dtype), *operands)


def dequantised(on: Any, weight: Tensor, scale: Tensor, offset: Tensor | None, spread: Callable[..., Any]) -> Tensor:
    """(weight + offset) * scale; `spread` makes a scale or an offset broadcast against the weight."""
    weight = on.real(weight)
    return (weight if offset is None else weight + spread(on.real(offset))) * spread(on.scale(scale))


def requantised(on: Any, scaled: Tensor, offset: Tensor | None) -> Tensor:
    """The int8 output stage of a board's matrix unit, which rounds both terms to 9-bit integers before adding them."""
    total = on.nine_bits(scaled)
    return on.quantised(total if offset is None else total + on.nine_bits(offset), d.INT8)


def vector_axes(factor: str, **tensors: TensorType | None) -> dict[str, str]:
    """The axes of tensors that hold one number, or a vector along `factor` between any axes of size 1."""
    return {
        name: " ".join("1" if size == 1 else factor for size in x.shape)
        for name, x in tensors.items()
        if x is not None and x.shape != (0,)
    }


def flat(on: Any, x: Tensor | None) -> Tensor | None:
    return None if x is None else on.reshape(x, [-1])

"""Conversion between dtypes as Cast defines it, for arrays and in ONNX."""

from __future__ import annotations

import numpy as np

from ge_builder.ir import Array, DataType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, NARROW_FLOATS, from_numpy, to_numpy
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import BOOL, DOUBLE, FLOAT, FLOAT16, INT16, INT32, INT64, UINT64
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import only_for_export

_SATURATES_AS = {INT16: INT16, INT64: INT64, UINT64: UINT64, DataType.DT_UINT32: INT64}
"""A float saturates in this dtype, or else in int32, and then wraps to the wanted one."""


def converted(x: Array, dtype: DataType) -> Array:
    target = to_numpy(dtype)
    if x.dtype == target:
        return x
    x = widened(x)
    if x.dtype.kind == "c" and target.kind not in "cb":
        x = x.real
    if x.dtype.kind == "f" and dtype in INTEGRAL:
        x = _saturated(x, _SATURATES_AS.get(dtype, INT32))
    return x.astype(target)


def _saturated(x: Array, dtype: DataType) -> Array:
    limits = np.iinfo(to_numpy(dtype))
    too_large = x >= float(limits.max + 1)
    inside = np.where(too_large | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(limits.dtype)
    return np.where(too_large, limits.dtype.type(limits.max), inside)


def emit_converted(onnx: Emitter, x: Operand, dtype: DataType) -> Operand:
    if x.dtype is dtype:
        return x
    if x.dtype in NARROW_FLOATS:
        x = onnx.widen(x)
    if x.dtype is DOUBLE and dtype is FLOAT16:
        only_for_export(onnx, "ONNX Runtime rounds twice from double to float16")
    if x.dtype in FLOATING and dtype in INTEGRAL:
        x = _emit_saturated(onnx, x, _SATURATES_AS.get(dtype, INT32))
    elif x.dtype is BOOL and dtype in NARROW_FLOATS:
        x = onnx.cast(x, FLOAT)
    return onnx.cast(x, dtype)


def _emit_saturated(onnx: Emitter, x: Operand, dtype: DataType) -> Operand:
    if dtype is UINT64:
        raise NoOnnxForm("ONNX Runtime can't saturate to uint64")
    limits = np.iinfo(to_numpy(dtype))
    too_large = onnx.GreaterOrEqual(x, float(limits.max + 1))
    inside = onnx.Where(onnx.Or(too_large, onnx.IsNaN(x)), 0, onnx.Max(x, float(limits.min)))
    return onnx.Where(too_large, limits.max, onnx.cast(inside, INT64 if dtype is INT64 else INT32))


def converted_like(x: Array, other: Array) -> Array:
    return converted(x, from_numpy(other.dtype))

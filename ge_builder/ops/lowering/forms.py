"""Pieces that lowerings share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.ir import DataType
from ge_builder.ops.declare import BOOL, DOUBLE, FLOAT, INT32, INT64
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

END = 2**63 - 1
"""The bound that makes ONNX's Slice run to the end of an axis."""


def is_float(x: Operand) -> bool:
    """Whether a widened operand is floating-point."""
    return x.dtype in (FLOAT, DOUBLE)


def only_for_export(onnx: Emitter, reason: str) -> None:
    """Leave the call to its kernel, where standard ONNX is exact and ONNX Runtime is not."""
    if not onnx.exporting:
        raise NoOnnxForm(reason)


def as_bool(onnx: Emitter, x: Operand) -> Operand:
    return onnx.cast(x, BOOL)


def as_number(onnx: Emitter, x: Operand) -> Operand:
    """`x`, with bool as int32: few of ONNX's operators take bool."""
    return onnx.cast(x, INT32) if x.dtype is BOOL else x


def as_scalar(onnx: Emitter, x: Operand) -> Operand:
    """An operator's input of one element, with no axes."""
    return onnx.Squeeze(x) if x.rank else x


def int64_vector(onnx: Emitter, x: Operand) -> Operand:
    """An operator's integer input, flat and as int64."""
    if x.value is not None:
        return onnx.constant(x.value.astype(np.int64).ravel())
    return onnx.cast(x, INT64) if x.rank == 1 else onnx.Reshape(onnx.cast(x, INT64), [-1])


def vector_of(onnx: Emitter, *items: int | Operand) -> Operand:
    """An int64 vector from numbers and vectors of one element."""
    known = [item if isinstance(item, int) else None if item.value is None else item.value.item() for item in items]
    if None not in known:
        return onnx.constant(known)
    return onnx.Concat(*([item] if isinstance(item, int) else item for item in items), axis=0)


def known_int(x: Operand) -> int:
    return int(np.asarray(x.known()).item())


def known_ints(x: Operand) -> list[int]:
    return list(map(int, np.ravel(x.known())))


def shape_of(onnx: Emitter, x: Operand) -> Operand:
    """The shape of an operator's input, as a constant where it is static."""
    return onnx.constant(x.shape) if min(x.shape, default=0) >= 0 else onnx.Shape(x)


def where(onnx: Emitter, condition: Operand, x: Operand, y: Operand) -> Operand:
    """Where, for bool too."""
    return onnx.cast(onnx.Where(condition, as_number(onnx, x), as_number(onnx, y)), x.dtype)


def widened_if(onnx: Emitter, x: Operand, lacking: Sequence[DataType]) -> Operand:
    """`x`, widened only if ONNX Runtime's kernel is `lacking` its dtype."""
    return onnx.widen(x) if x.dtype in lacking else x


def require_no_negatives(onnx: Emitter, x: Operand) -> None:
    if x.value is None:  # the shape rule has seen the others
        onnx.require(onnx.GreaterOrEqual(x, 0))

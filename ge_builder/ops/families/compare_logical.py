"""Comparisons, logic, and choosing between tensors by a condition."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.inference.rules import broadcast, differ, require_real
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_bool, as_number, where

_BOOL = frozenset({d.BOOL})


def _proto(allowed: frozenset[DataType]) -> Proto:
    return Proto([Input("x1", allowed), Input("x2", allowed)], [Output("y", _BOOL)])


class _Predicate(Op):
    any_rank = any_dtype = True
    numpy: ClassVar[Callable[[Array, Array], Array]]
    onnx_type: ClassVar[str]

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return TensorType(d.BOOL, broadcast(x1=x1, x2=x2))

    def kernel(self, x1: Array, x2: Array) -> Array:
        return type(self).numpy(x1, x2)


class _Comparison(_Predicate):
    promotes = ("x1", "x2")

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        if self.onnx_type != "Equal":
            require_real("x1", x1)
        return super().infer(x1, x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        y = onnx.multi(self.onnx_type, 1, as_number(onnx, x1), as_number(onnx, x2))[0]
        return onnx.Not(y) if self.proto.name == "NotEqual" else y


_EQUATABLE = d.NUMBER - d.dtypes("UINT16 UINT32 UINT64 COMPLEX32") | d.dtypes("STRING BOOL")
for _name, _sign, _dtypes, _numpy, _onnx_type in (
    ("Equal", "==", _EQUATABLE, np.equal, "Equal"),
    ("NotEqual", "!=", d.REAL_NUMBER, np.not_equal, "Equal"),
    ("Greater", ">", d.REAL_NUMBER, np.greater, "Greater"),
    ("GreaterEqual", ">=", d.REAL_NUMBER, np.greater_equal, "GreaterOrEqual"),
    ("Less", "<", d.REAL_NUMBER, np.less, "Less"),
    ("LessEqual", "<=", d.REAL_NUMBER, np.less_equal, "LessOrEqual"),
):
    define(
        _name,
        _Comparison,
        f"y = x1 {_sign} x2, with broadcasting. Dtypes promote as in Add (suggested).",
        _proto(_dtypes),
        numpy=_numpy,
        onnx_type=_onnx_type,
    )


class _Connective(_Predicate):
    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        return onnx.multi(self.onnx_type, 1, as_bool(onnx, x1), as_bool(onnx, x2))[0]


for _word, _dtypes, _connective in (
    ("And", _BOOL, np.logical_and),
    ("Or", d.FLOATS | d.SIGNED | {d.BOOL, d.UINT8}, np.logical_or),
):
    define(
        f"Logical{_word}",
        _Connective,
        f"y = x1 {_word.lower()} x2, with broadcasting. A number is true unless it is zero.",
        _proto(_dtypes),
        numpy=_connective,
        onnx_type=_word,
    )


class LogicalNot(Op):
    """y = not x"""

    proto = Proto([Input("x", _BOOL)], [Output("y", _BOOL)])
    any_rank = any_dtype = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(d.BOOL, x.shape)

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.logical_not(x))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Not(as_bool(onnx, x))


class SelectV2(Op):
    """result = then where condition holds, and else elsewhere; all three broadcast.

    Dtypes promote as in Add (suggested).
    """

    _TYPES = d.REAL_NUMBER | d.dtypes("COMPLEX64 COMPLEX128 BOOL")
    proto = Proto([Input("condition", _BOOL), Input("then", _TYPES), Input("else", _TYPES)], [Output("result", _TYPES)])
    promotes = ("then", "else")
    any_rank = any_dtype = True

    def infer(self, condition: TensorType, then: TensorType, otherwise: TensorType) -> TensorType:
        return TensorType(then.dtype, broadcast(condition=condition, then=then, **{"else": otherwise}))

    def kernel(self, condition: Array, then: Array, otherwise: Array) -> Array:
        return np.where(condition, then, otherwise)

    def lower(self, onnx: Emitter, condition: Operand, then: Operand, otherwise: Operand) -> Operand:
        return where(onnx, as_bool(onnx, condition), then, otherwise)


class Select(Op):
    """y = x1 where condition holds, and x2 elsewhere.

    As in TensorFlow (a guess), a vector `condition` chooses along the first axis of operands that have more axes.
    Otherwise all three broadcast, as in SelectV2. Dtypes promote as in Add (suggested).
    """

    _TYPES = d.BASIC | d.dtypes("BOOL STRING")
    proto = Proto([Input("condition", _BOOL), Input("x1", _TYPES), Input("x2", _TYPES)], [Output("y", _TYPES)])
    promotes = ("x1", "x2")
    any_rank = any_dtype = True

    def _added_axes(self, condition_rank: int, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank)) if condition_rank == 1 else ()

    def infer(self, condition: TensorType, x1: TensorType, x2: TensorType) -> TensorType:
        shape = broadcast(x1=x1, x2=x2)
        if condition.ranked and (added := self._added_axes(condition.rank, len(shape))):
            if 1 not in (condition.shape[0], shape[0]) and differ(condition.shape[0], shape[0]):
                raise ShapeError(
                    f"the vector condition {condition} must have one element per row of x1 {x1}; "
                    "use SelectV2 to broadcast along the last axis"
                )
            condition = TensorType(condition.dtype, condition.shape + (1,) * len(added))
        return TensorType(x1.dtype, broadcast(condition=condition, x1=x1, x2=x2))

    def kernel(self, condition: Array, x1: Array, x2: Array) -> Array:
        return np.where(np.expand_dims(condition, self._added_axes(condition.ndim, max(x1.ndim, x2.ndim))), x1, x2)

    def lower(self, onnx: Emitter, condition: Operand, x1: Operand, x2: Operand) -> Operand:
        added = self._added_axes(condition.rank, max(x1.rank, x2.rank))
        return where(onnx, as_bool(onnx, onnx.Unsqueeze(condition, added) if added else condition), x1, x2)


class MaskedFill(Op):
    """y = value where mask holds, and x elsewhere; all three broadcast. `value` is converted to x's dtype."""

    _TYPES = d.FLOATS | d.INDEX | {d.INT8, d.BOOL}
    proto = Proto([Input("x", _TYPES), Input("mask", _BOOL), Input("value", _TYPES)], [Output("y", _TYPES)])
    any_rank = any_dtype = True

    def infer(self, x: TensorType, mask: TensorType, value: TensorType) -> TensorType:
        return TensorType(x.dtype, broadcast(x=x, mask=mask, value=value))

    def kernel(self, x: Array, mask: Array, value: Array) -> Array:
        return np.where(mask, converted(value, self.results[0].dtype).astype(x.dtype), x)

    def lower(self, onnx: Emitter, x: Operand, mask: Operand, value: Operand) -> Operand:
        if value.ge_dtype is not x.ge_dtype:
            value = onnx.widen(emit_converted(onnx, value, x.ge_dtype))
        return where(onnx, as_bool(onnx, mask), value, x)

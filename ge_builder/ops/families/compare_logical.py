"""Comparisons, logic, and choosing between tensors by a condition."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, DataType, Proto, Shape, TensorType, Value, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.polynomial import Number
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, axes, elementwise
from ge_builder.ops.inference.rules import broadcast, broadcast_shapes, broadcasts_to, differ, may_equal, require_real
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_bool, as_number, only_for_export, where

_BOOL = frozenset({d.BOOL})


def _proto(allowed: frozenset[DataType]) -> Proto:
    return Proto([Input("x1", allowed), Input("x2", allowed)], [Output("y", _BOOL)])


class _OnEachElement(Op):
    any_rank = any_dtype = True
    linear: ClassVar[Sequence[str]] = ()

    def index_rule(self, *_: TensorType) -> IndexRule:
        return elementwise(self, linear=() if self.results[0].dtype is d.BOOL else self.linear)


class _Predicate(_OnEachElement):
    numpy: ClassVar[Callable[[Array, Array], Array]]
    onnx_type: ClassVar[str]

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return TensorType(d.BOOL, broadcast(x1=x1, x2=x2))

    def kernel(self, x1: Array, x2: Array) -> Array:
        return type(self).numpy(x1, x2)


class _Comparison(_Predicate):
    promotes = ("x1", "x2")
    one_dtype = True

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        if self.onnx_type != "Equal":
            require_real("x1", x1)
        return super().infer(x1, x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        y = onnx.multi(self.onnx_type, 1, as_number(onnx, x1), as_number(onnx, x2))[0]
        return onnx.Not(y) if self.proto.name == "NotEqual" else y


def _equal(a: Number, b: Number) -> bool:
    """Unlike `==` on polynomials, this raises where the answer depends on the sizes."""
    return a <= b and b <= a


_EQUATABLE = d.NUMBER - d.dtypes("UINT16 UINT32 UINT64 COMPLEX32") | d.dtypes("STRING BOOL")
for _name, _sign, _dtypes, _numpy, _onnx_type, _on_sizes in (
    ("Equal", "==", _EQUATABLE, np.equal, "Equal", _equal),
    ("NotEqual", "!=", d.REAL_NUMBER, np.not_equal, "Equal", lambda a, b: not _equal(a, b)),
    ("Greater", ">", d.REAL_NUMBER, np.greater, "Greater", operator.gt),
    ("GreaterEqual", ">=", d.REAL_NUMBER, np.greater_equal, "GreaterOrEqual", operator.ge),
    ("Less", "<", d.REAL_NUMBER, np.less, "Less", operator.lt),
    ("LessEqual", "<=", d.REAL_NUMBER, np.less_equal, "LessOrEqual", operator.le),
):
    define(
        _name,
        _Comparison,
        f"y = x1 {_sign} x2, with broadcasting.",
        _proto(_dtypes),
        numpy=_numpy,
        onnx_type=_onnx_type,
        on_sizes=_on_sizes,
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


class LogicalNot(_OnEachElement):
    """y = not x"""

    proto = Proto([Input("x", _BOOL)], [Output("y", _BOOL)])

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(d.BOOL, x.shape)

    def kernel(self, x: Array) -> Array:
        return np.asarray(np.logical_not(x))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Not(as_bool(onnx, x))


class SelectV2(_OnEachElement):
    """result = then where condition holds, and else elsewhere; all three broadcast."""

    _TYPES = d.REAL_NUMBER | d.dtypes("COMPLEX64 COMPLEX128 BOOL")
    proto = Proto([Input("condition", _BOOL), Input("then", _TYPES), Input("else", _TYPES)], [Output("result", _TYPES)])
    promotes = ("then", "else")
    one_dtype = True
    linear = ("then else",)
    on_sizes = staticmethod(lambda condition, then, otherwise: then if condition else otherwise)
    reads_part_of = ("then", "else")

    def infer(self, condition: TensorType, then: TensorType, otherwise: TensorType) -> TensorType:
        return TensorType(then.dtype, broadcast(condition=condition, then=then, **{"else": otherwise}))

    def kernel(self, condition: Array, then: Array, otherwise: Array) -> Array:
        return np.where(condition, then, otherwise)

    def lower(self, onnx: Emitter, condition: Operand, then: Operand, otherwise: Operand) -> Operand:
        return where(onnx, as_bool(onnx, condition), then, otherwise)


class Select(Op):
    """y = x1 where condition holds, and x2 elsewhere.

    `condition` lines up with the leading axes, so a vector chooses whole rows. SelectV2 lines up the last axes.
    """

    _TYPES = d.BASIC | d.dtypes("BOOL STRING")
    proto = Proto([Input("condition", _BOOL), Input("x1", _TYPES), Input("x2", _TYPES)], [Output("y", _TYPES)])
    promotes = ("x1", "x2")
    one_dtype = any_rank = any_dtype = True
    notes = (
        "Warns when x1 and x2 differ in shape or `condition` is larger; they broadcast here.",
        "Warns when a `condition` of several axes fits only the last ones; it is lined up with those here.",
    )
    reads_part_of = ("x1", "x2")

    @staticmethod
    def _added_axes(condition: Shape, shape: Shape) -> tuple[int, ...]:
        """The axes of size 1 to append to `condition`, so that it broadcasts along the leading axes of `shape`."""
        if UNKNOWN_RANK in (condition, shape) or not condition:
            return ()
        if len(condition) > 1 and broadcast_shapes(condition, shape[: len(condition)]) is None:
            return ()
        return tuple(range(len(condition), len(shape)))

    @staticmethod
    def _is_open(condition: Shape, shape: Shape) -> bool:
        """Whether it shows only at run time that `condition` fits the leading axes of `shape`."""
        pairs = zip(condition, shape, strict=False)
        return 1 < len(condition) < len(shape) and any(min(a, b) < 0 and not sizes.same(a, b) for a, b in pairs)

    def infer(self, condition: TensorType, x1: TensorType, x2: TensorType) -> TensorType:
        shape = broadcast(x1=x1, x2=x2)
        if self._is_open(condition.shape, shape):
            return TensorType(x1.dtype, tuple(-1 if size == 1 else size for size in shape))
        if added := self._added_axes(condition.shape, shape):
            if 1 not in (condition.shape[0], shape[0]) and differ(condition.shape[0], shape[0]):
                raise ShapeError(
                    f"the vector condition {condition} must have one element per row of x1 {x1}; "
                    "use SelectV2 to broadcast along the last axis"
                )
            condition = TensorType(condition.dtype, condition.shape + (1,) * len(added))
        return TensorType(x1.dtype, broadcast(condition=condition, x1=x1, x2=x2))

    def index_rule(self, condition: TensorType, x1: TensorType, x2: TensorType) -> IndexRule | None:
        shape, names = broadcast(x1=x1, x2=x2), axes(self.results[0].rank).split()
        if self._is_open(condition.shape, shape):
            return None
        end = len(names) - len(self._added_axes(condition.shape, shape))
        inputs = {name: " ".join(names[len(names) - x.rank :]) for name, x in (("x1", x1), ("x2", x2))}
        inputs["condition"] = " ".join(names[end - condition.rank : end])
        return IndexRule(inputs, {"y": " ".join(names)}, linear=["x1 x2"] * (x1.dtype is not d.BOOL))

    def decompose(self, expansion: Expansion, condition: Value, x1: Value, x2: Value) -> Value | None:
        shape = broadcast(x1=x1.type, x2=x2.type)
        if self._is_open(condition.type.shape, shape):
            return None
        if added := self._added_axes(condition.type.shape, shape):
            condition = expansion.call("Unsqueeze", condition, axes=added)
        return expansion.node("SelectV2", condition, x1, x2).outputs[0]

    def size_elements(self, condition: TensorType, x1: TensorType, x2: TensorType) -> list[int | None] | None:
        if not condition.shape == x1.shape == x2.shape:
            return None
        items = zip(*(x.elements or () for x in (condition, x1, x2)), strict=True)
        return [None if holds is None else a if holds else b for holds, a, b in items]

    def limits(self, condition: TensorType, x1: TensorType, x2: TensorType) -> Iterator[str]:
        if not may_equal(x1.shape, x2.shape):
            yield f"x1 {x1} and x2 {x2} must have one shape; SelectV2 broadcasts"
        elif not broadcasts_to(condition.shape, x1.shape[: condition.rank]):
            yield f"condition {condition} must fit the leading axes of x1 {x1}; SelectV2 lines up the last axes"

    def kernel(self, condition: Array, x1: Array, x2: Array) -> Array:
        added = self._added_axes(condition.shape, np.broadcast_shapes(x1.shape, x2.shape))
        return np.where(np.expand_dims(condition, added), x1, x2)

    def lower(self, onnx: Emitter, condition: Operand, x1: Operand, x2: Operand) -> Operand:
        shape = broadcast_shapes(x1.shape, x2.shape) or ()
        if self._is_open(condition.shape, shape):
            only_for_export(onnx, "the axes that the condition fits are known only at run time")
        added = self._added_axes(condition.shape, shape)
        return where(onnx, as_bool(onnx, onnx.Unsqueeze(condition, added) if added else condition), x1, x2)


class MaskedFill(Op):
    """y = value where mask holds, and x elsewhere; all three broadcast. `value` is converted to x's dtype."""

    _TYPES = d.FLOATS | d.INDEX | {d.INT8, d.BOOL}
    proto = Proto([Input("x", _TYPES), Input("mask", _BOOL), Input("value", _TYPES)], [Output("y", _TYPES)])
    any_rank = any_dtype = True
    reads_part_of = ("x",)

    def infer(self, x: TensorType, mask: TensorType, value: TensorType) -> TensorType:
        return TensorType(x.dtype, broadcast(x=x, mask=mask, value=value))

    def index_rule(self, x: TensorType, mask: TensorType, value: TensorType) -> IndexRule:
        if x.dtype not in FLOATING:
            return elementwise(self)
        fills_zeros = value.value is not None and not value.value.any()
        return elementwise(self, linear=["x"] if fills_zeros else ["x value"] * (value.dtype in FLOATING))

    def decompose(self, expansion: Expansion, x: Value, mask: Value, value: Value) -> Value:
        return expansion.node("SelectV2", mask, expansion.cast(value, x.type.dtype), x).outputs[0]

    def kernel(self, x: Array, mask: Array, value: Array) -> Array:
        return np.where(mask, converted(value, self.results[0].dtype).astype(x.dtype), x)

    def lower(self, onnx: Emitter, x: Operand, mask: Operand, value: Operand) -> Operand:
        if value.ge_dtype is not x.ge_dtype:
            value = onnx.widen(emit_converted(onnx, value, x.ge_dtype))
        return where(onnx, as_bool(onnx, mask), value, x)

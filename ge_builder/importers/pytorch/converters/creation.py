"""Operators that make a tensor from sizes and numbers, copy one, or change its dtype."""

from __future__ import annotations

from typing import Any

from ge_builder.importers.pytorch.table import Conversion, converts
from ge_builder.ir import DataType, Value
from ge_builder.ir.polynomial import Polynomial
from ge_builder.ops.editing.builder import FLOAT, INT64, shape_of


@converts("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(b: Conversion, *_: Any) -> Any:
    return b.full(b.shape, 0, b.dtype)


@converts("ones ones_like new_ones")
def _ones(b: Conversion, *_: Any) -> Any:
    return b.full(b.shape, 1, b.dtype)


@converts("full full_like new_full fill scalar_tensor")
def _full(b: Conversion, *args: Any) -> Any:
    return b.full(b.shape, args[-1], b.dtype)


@converts("arange")
def _arange(b: Conversion, *bounds: Any) -> Any:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = b.arange(b.shape[0] if len(bounds) > 1 or isinstance(end, float | Value) else end)
    is_whole = all(isinstance(x, int | Polynomial) for x in (start, step))
    dtype = INT64 if is_whole else FLOAT if b.dtype is not DataType.DT_DOUBLE else b.dtype
    y = b.cast(count, dtype)
    y = y if step == 1 else b.call("Mul", y, b.tensor(step, dtype))
    return y if start == 0 else b.call("Add", y, b.tensor(start, dtype))


@converts("prims::iota")
def _iota(b: Conversion, length: Any, start: int, step: int) -> Any:
    return _arange(b, start, start + length * step, step)


@converts(
    "to _to_copy type_as clone contiguous alias detach lift_fresh lift_fresh_copy resolve_conj resolve_neg positive "
    "prims::convert_element_type prims::view_of prims::clone item _local_scalar_dense"
)
def _same(b: Conversion, x: Value, *_: Any, **__: Any) -> Any:
    return x


@converts("copy")
def _copy(b: Conversion, target: Value, source: Any, *_: Any) -> Any:
    return b.broadcast(b.tensor(source, b.dtype), shape_of(target))


@converts("one_hot")
def _one_hot(b: Conversion, x: Value, classes: Any) -> Any:
    if classes == -1:
        return NotImplemented
    return b.call("Equal", b.reshape(x, [*shape_of(x), 1]), b.arange(classes))


@converts("tril")
def _tril(b: Conversion, x: Value, diagonal: Any) -> Any:
    return _triangle(b, "Tril", "LessEqual", x, diagonal)


@converts("triu")
def _triu(b: Conversion, x: Value, diagonal: Any) -> Any:
    return _triangle(b, "Triu", "GreaterEqual", x, diagonal)


def _triangle(b: Conversion, op_type: str, comparison: str, x: Value, diagonal: Any) -> Any:
    if isinstance(diagonal, int):
        return b.call(op_type, x, diagonal=diagonal)
    rows, columns = shape_of(x)[-2:]
    edge = b.call("Add", b.reshape(b.arange(rows), [rows, 1]), b.scalar(diagonal))
    return b.call("SelectV2", b.call(comparison, b.arange(columns), edge), x, b.tensor(0, b.dtype))

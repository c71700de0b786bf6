"""Let shape rules see through constants: compute small results as soon as their operands are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder.ir import Array, DataType, Shape, TensorType
from ge_builder.ir.dtypes import COMPUTABLE, to_numpy
from ge_builder.ir.polynomial import Undecidable
from ge_builder.ir.sizes import Size, is_unwieldy, number_of, size_of
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import run_kernel, slots_of
from ge_builder.ops.inference.attrs import refusal_of

MOST_ELEMENTS = 64
_FIRST_CODE = -(2**31)
_INDEX = (DataType.DT_INT32, DataType.DT_INT64)


def fold(op: Op, types: Sequence[TensorType | None], results: list[TensorType]) -> list[TensorType]:
    """`results`, with `.value` or `.partial` where the kernel can give them now."""
    known = True
    for x in types:
        if x is not None and x.value is None:
            if x.dtype not in _INDEX or not (op.moves or ((op.on_sizes or op.size_elements) and x.partial is not None)):
                return results
            known = False
    if op.knows_values or not types or refusal_of(op):
        return results
    if not all(x is None or (0 <= x.size <= MOST_ELEMENTS and x.dtype in COMPUTABLE) for x in (*types, *results)):
        return results
    if not all(x.static for x in results):
        return results
    if known:
        return [
            TensorType(x.dtype, x.shape, _sealed(y))
            for x, y in zip(results, run_kernel(op, types, results), strict=True)
        ]
    if op.size_elements is not None:
        items = op.size_elements(*op.operands(types))
        return results if items is None else [with_elements(results[0], items)]
    if (function := type(op).on_sizes) is None:
        return _fold_moves(op, types, results)
    if any(x is not None and x.dtype not in (*_INDEX, DataType.DT_BOOL) for x in types):
        return results
    return [_fold_sizes(function, types, results[0])]


def _fold_moves(op: Op, types: Sequence[TensorType | None], results: list[TensorType]) -> list[TensorType]:
    """An operator that only moves elements moves the unknown ones along with the rest, each under a code."""
    moved = slots_of(op, op.moves)
    coded = list(types)
    unknown: dict[int, int | None] = {}
    for slot, x in enumerate(types):
        if x is not None and x.value is None:
            if slot not in moved or not x.static:
                return results
            items = list(x.elements or ())
            for k, item in enumerate(items):
                if item is None or type(item) is Size:
                    items[k] = _FIRST_CODE + len(unknown)
                    unknown[_FIRST_CODE + len(unknown)] = item
            coded[slot] = TensorType(x.dtype, x.shape, np.array(items, to_numpy(x.dtype)).reshape(x.shape))
    if not all(x.dtype in _INDEX for x in results):
        return results
    return [
        with_elements(x, [unknown.get(item, item) for item in y.ravel().tolist()])
        for x, y in zip(results, run_kernel(op, coded, results), strict=True)
    ]


def _fold_sizes(function: Callable[..., Any], types: Sequence[TensorType | None], y: TensorType) -> TensorType:
    """Element-wise arithmetic on polynomials."""

    def element(*items: Any) -> Any:
        try:
            number = None if None in items else function(*map(number_of, items))
        except (Undecidable, ZeroDivisionError):
            return None
        return None if number is None or is_unwieldy(number) else size_of(number)

    operands = [_objects(x.elements or (), x.shape) for x in types if x is not None]
    items = zip(*(np.broadcast_to(x, y.shape).ravel().tolist() for x in operands), strict=True)
    return with_elements(y, [element(*together) for together in items])


def with_elements(x: TensorType, items: Sequence[int | None]) -> TensorType:
    """`x` with these flat elements: each a number, a `Size`, or None if it is unknown."""
    if not any(item is None or type(item) is Size for item in items):
        return TensorType(
            x.dtype, x.shape, _sealed(np.array(items, np.int64).astype(to_numpy(x.dtype)).reshape(x.shape))
        )
    if x.dtype not in _INDEX or all(item is None for item in items):
        return x.bare()
    return TensorType(x.dtype, x.shape, partial=_objects(items, x.shape))


def _objects(items: Sequence[int | None], shape: Shape) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _sealed(array: Array) -> Array:
    array = array.copy()
    array.flags.writeable = False
    return array

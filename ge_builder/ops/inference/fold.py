"""Let shape rules see through constants: compute small results as soon as their operands are known."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.ir import Array, DataType, TensorType
from ge_builder.ir.dtypes import COMPUTABLE, to_numpy
from ge_builder.ir.types import HOLE
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import run_kernel, slots_of
from ge_builder.ops.inference.attrs import refusal_of

_MOST_ELEMENTS = 64
_INDEX = (DataType.DT_INT32, DataType.DT_INT64)


def fold(op: Op, types: Sequence[TensorType | None], results: list[TensorType]) -> list[TensorType]:
    """`results`, with `.value` or `.partial` where the kernel can give them now."""
    known = True
    for x in types:
        if x is not None and x.value is None:
            if not op.moves or x.dtype not in _INDEX:
                return results
            known = False
    if op.knows_values or not types or refusal_of(op):
        return results
    if not all(x is None or (0 <= x.size <= _MOST_ELEMENTS and x.dtype in COMPUTABLE) for x in (*types, *results)):
        return results
    if not all(x.static for x in results):
        return results
    if known:
        return [
            TensorType(x.dtype, x.shape, _sealed(y))
            for x, y in zip(results, run_kernel(op, types, results), strict=True)
        ]
    return _fold_partly(op, types, results)


def _fold_partly(op: Op, types: Sequence[TensorType | None], results: list[TensorType]) -> list[TensorType]:
    """An operator that only moves elements moves the holes of a partly known shape along with the rest."""
    moved = slots_of(op, op.moves)
    holed = list(types)
    for slot, x in enumerate(types):
        if x is not None and x.value is None:
            if slot not in moved or not x.static:
                return results
            holes = np.full(x.shape, HOLE, to_numpy(x.dtype)) if x.partial is None else x.partial
            holed[slot] = TensorType(x.dtype, x.shape, holes)
    if not all(x.dtype in _INDEX for x in results):
        return results
    return [with_holes(x, y) for x, y in zip(results, run_kernel(op, holed, results), strict=True)]


def with_holes(x: TensorType, elements: Array) -> TensorType:
    """`x` with what `elements`, which has `HOLE` for each unknown one, says about it."""
    if (elements == HOLE).any():
        return TensorType(x.dtype, x.shape, partial=elements)
    return TensorType(x.dtype, x.shape, _sealed(elements))


def _sealed(array: Array) -> Array:
    array = array.copy()
    array.flags.writeable = False
    return array

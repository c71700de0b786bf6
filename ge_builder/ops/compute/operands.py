"""Prepare a call's operands for its hooks: promotion to a common dtype, and widening of narrow floats."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ge_builder.ir import Array, DataType, TensorType
from ge_builder.ir.dtypes import NARROW_FLOATS, from_numpy, to_numpy
from ge_builder.ops.base import Op
from ge_builder.ops.inference.rules import promote


def as_list(results: Any) -> list[Any]:
    """A hook's results, one per output slot."""
    return list(results) if isinstance(results, (list, tuple)) else [] if results is None else [results]


def slots_of(op: Op, names: Collection[str]) -> list[int]:
    """The connected input slots of the named ports."""
    node = op.node
    connected = zip(node.input_ports(), node.inputs, strict=False)
    return [slot for slot, ((port, _), value) in enumerate(connected) if value is not None and port.name in names]


def common_dtype(op: Op, types: Sequence[Any]) -> tuple[list[int], DataType]:
    """The slots that `op.promotes` names, and the dtype that they take."""
    slots = slots_of(op, op.promotes)
    return slots, functools.reduce(promote, [types[slot].dtype for slot in slots] or [DataType.DT_UNDEFINED])


def promoted_types(op: Op, types: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
    if len({x.dtype for x in types if x is not None}) < 2:
        return types
    slots, dtype = common_dtype(op, types)
    promoted: list[Any] = list(types)
    for slot in slots:
        x = promoted[slot]
        promoted[slot] = TensorType(dtype, x.shape, x.value, x.partial)
    return promoted


def widened(array: Array) -> Array:
    """`array` in a dtype that NumPy computes well in: float32 for narrow floats, int8 for int4."""
    dtype = from_numpy(array.dtype)
    if dtype in NARROW_FLOATS:
        return array.astype(np.float32)
    return array.astype(np.int8) if dtype is DataType.DT_INT4 else array


def run_kernel(op: Op, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> list[Array]:
    """Compute `results` from the `.value` of each operand."""
    assert op.kernel is not None
    arrays: list[Any] = [None if x is None else x.value for x in types]
    moved = slots_of(op, op.moves) if op.moves else ()
    op.results = results
    with np.errstate(all="ignore"):
        if op.promotes:
            slots, dtype = common_dtype(op, types)
            for slot in slots:
                arrays[slot] = arrays[slot].astype(to_numpy(dtype), copy=False)
        arrays = [x if x is None or slot in moved else widened(x) for slot, x in enumerate(arrays)]
        computed = as_list(op.kernel(*op.operands(arrays)))
        return [np.asarray(y).astype(to_numpy(x.dtype), copy=False) for y, x in zip(computed, results, strict=True)]

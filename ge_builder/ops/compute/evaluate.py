"""Compute one call on real arrays, with NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.error import OperatorError, UnsupportedError
from ge_builder.ir import Array, TensorType
from ge_builder.ops.base import Op
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.compute.operands import run_kernel
from ge_builder.ops.inference.infer import apply_rule, explained


def checked_types(op: Op, arrays: Sequence[Array | None]) -> tuple[list[TensorType | None], list[TensorType]]:
    """The types of the operands and of the results; the shape rule raises here for values that don't fit."""
    types = [None if array is None else TensorType.of(array) for array in arrays]
    try:
        return types, apply_rule(op, types)
    except (OperatorError, UnsupportedError) as error:
        raise explained(error, op.node, types) from None


def evaluate(op: Op, arrays: Sequence[Array | None]) -> list[Array]:
    """One array per output slot. An aliased output is its input, written in place; every other one is new."""
    types, results = checked_types(op, arrays)
    if op.unspecified is not None:
        op.warn_of_unspecified(types)
    try:
        outputs = op.run(arrays) if isinstance(op, Foreign) else run_kernel(op, types, results)
    except (OperatorError, UnsupportedError) as error:
        raise explained(error, op.node, types) from error.__cause__
    except MemoryError as error:
        too_large = OperatorError(f"there is not enough memory to compute {', '.join(map(str, results))}")
        raise explained(too_large, op.node, types) from error
    for slot, output in enumerate(outputs):
        if slot not in op.aliases and _needs_copy(output, (*arrays, *outputs[:slot])):
            outputs[slot] = output.copy()
    return outputs


def _needs_copy(output: Array, others: Sequence[Array | None]) -> bool:
    if not (output.flags.c_contiguous and output.flags.writeable):
        return True
    return any(other is not None and (other is output or np.may_share_memory(output, other)) for other in others)

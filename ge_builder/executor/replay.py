"""Compute a segment with its nodes' NumPy kernels, where ONNX Runtime fails or can't be trusted."""

from __future__ import annotations

from typing import Any

from ge_builder.compiler.plan import Segment
from ge_builder.error import GeError
from ge_builder.ir import Array, Value
from ge_builder.ops.compute.evaluate import evaluate


def replay(segment: Segment, slots: list[Any]) -> bool:
    """Compute the segment, and say whether any tensor was empty. If a node is at fault, its kernel raises."""
    arrays: dict[Value, Array] = {value: slots[segment.slots[value]] for value in segment.inputs.values()}
    for op in segment.ops:
        operands = [None if value is None else arrays.get(value, value.type.value) for value in op.node.inputs]
        arrays.update(zip(op.node.outputs, evaluate(op, operands), strict=True))
    for value in segment.outputs.values():
        slots[segment.slots[value]] = arrays[value]
    return any(op.touches_empty(lambda x: arrays[x].shape if x in arrays else ()) for op in segment.ops)


def unexplained(segment: Segment) -> GeError:
    """The error for a segment that failed although its kernels succeed."""
    return GeError(f"the nodes from {segment.nodes[0].label} to {segment.nodes[-1].label} could not be computed")

"""Inputs declared float32 with the shape `[]`, which in GE is also how "not declared" is written.

Such an input is a scalar here until a call shows that it can't be one.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection

from ge_builder._source import warn
from ge_builder.error import OperatorError, PortabilityWarning
from ge_builder.es._draft import Draft
from ge_builder.ir import DataType, Node, TensorType, Value
from ge_builder.ops.inference.infer import infer_node, input_types
from ge_builder.ops.registry import op_for

_RANKS, _MOST_TRIALS = range(6), 216


def infer_without_placeholders(draft: Draft, node: Node, error: OperatorError) -> list[TensorType]:
    """Infer a failed call again, with the scalar inputs that it depends on taken as undeclared; or raise `error`."""
    behind = {value: found for value in node.inputs if value and (found := _placeholders_behind(value))}
    if not behind or not _works_with_other_ranks(node, behind):
        raise error
    inputs = list(dict.fromkeys(itertools.chain(*behind.values())))
    fault = str(error).splitlines()[0].partition("; ")[0]
    with draft.forgetting_shapes(inputs):
        results = infer_node(op_for(node), input_types(node), at_call=True)
        warn(
            f"{fault}. As in GE, the shape [] of {', '.join(value.node.label for value in inputs)} is read as "
            "not declared, and the graph runs as fed; declare the real shape, or leave it out",
            PortabilityWarning,
        )
    return results


def _placeholders_behind(operand: Value) -> list[Value]:
    found: list[Value] = []
    pending: list[Value | None] = [operand]
    seen = set()
    while pending:
        value = pending.pop()
        if value is None or value in seen or value.type.shape != ():
            continue
        seen.add(value)
        if not value.node.is_input:
            pending += value.node.inputs
        elif value.type.dtype in (DataType.DT_FLOAT, DataType.DT_UNDEFINED):
            found.append(value)
    return found


def _works_with_other_ranks(node: Node, scalars: Collection[Value]) -> bool:
    """Whether the call works if the scalars have other ranks. An unknown rank would hide other operands' faults."""
    usual = ((first, *[rest] * (len(scalars) - 1)) for first in _RANKS for rest in _RANKS)
    mixed = itertools.islice(itertools.product(_RANKS, repeat=len(scalars)), _MOST_TRIALS)
    for ranks in itertools.chain(usual, mixed):
        tried = {x: TensorType(x.type.dtype, (-1,) * rank) for x, rank in zip(scalars, ranks, strict=True)}
        types = [None if value is None else tried.get(value, value.type) for value in node.inputs]
        with contextlib.suppress(OperatorError):
            infer_node(op_for(node), types, at_call=True)
            return True
    return False

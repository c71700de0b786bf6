"""Warn where a graph's results depend on elements that a board leaves unwritten, and that are filled in here."""

from __future__ import annotations

from ge_builder.ir import Graph, Value
from ge_builder.ops.base import DEPENDED_ON
from ge_builder.ops.compute.operands import slots_of
from ge_builder.ops.inference.attrs import refusal_of
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for, operators


def watch_unspecified(graph: Graph) -> None:
    """Mark the outputs that matter on each node with an `unspecified` hook, and warn now if the types already tell.

    A value matters if it reaches a result, a write or a send without passing an input in `reads_part_of`. Whether
    such an input picks only specified elements is not checked.
    """
    kinds = {name for name, kind in operators().items() if kind.unspecified is not None}
    if not any(node.op_type in kinds for node in graph.nodes):
        return
    needed: set[Value | None] = set(graph.results())
    for node in reversed(graph.ordered()):
        op = op_for(node)
        slots = [slot for slot, value in enumerate(node.outputs) if value in needed]
        if slots or op.aliases or not node.outputs:
            partly = slots_of(op, op.reads_part_of) if op.reads_part_of else ()
            needed.update(value for slot, value in enumerate(node.inputs) if slot not in partly)
        if slots and op.unspecified is not None and not refusal_of(op):
            node.attrs[DEPENDED_ON] = slots
            if all(x is None or (x.typed and x.ranked) for x in input_types(node)):
                op.warn_of_unspecified(input_types(node))

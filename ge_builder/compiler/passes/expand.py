"""Replace each operator that has an `expand` hook by the operators that it is made of."""

from __future__ import annotations

from ge_builder.ir import Graph, Node
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.inference.vet import require_runnable
from ge_builder.ops.registry import op_for, operators


def expand(graph: Graph) -> None:
    expanding = {name for name, kind in operators().items() if kind.expand is not None}
    if not any(node.op_type in expanding for node in graph.nodes):
        return
    nodes: list[Node] = []
    last_part: dict[Node, Node] = {}
    for node in graph.ordered():
        node.control_inputs = [last_part.get(before, before) for before in node.control_inputs]
        op = op_for(node)
        if op.expand is None:
            nodes.append(node)
            continue
        require_runnable(op, input_types(node))
        parts = Expansion(node)
        results = as_list(op.expand(parts, *op.operands(node.inputs)))
        for output, result in zip(node.outputs, results, strict=True):
            parts.hand_over(output, result)
        # What the executor knows of a node by its name, such as that a tensor is empty, holds for its computation.
        next(part for part in parts.nodes if op_for(part).kernel is not None).name = node.name
        nodes += parts.nodes
        last_part[node] = parts.nodes[-1]
    graph.nodes = nodes
    graph.edited()

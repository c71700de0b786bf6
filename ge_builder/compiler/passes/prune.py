"""Drop the nodes that neither an output, a write nor a communication depends on. Inputs stay."""

from __future__ import annotations

from ge_builder.analysis.state import State
from ge_builder.ir import Graph
from ge_builder.ir.graph import INPUT_TYPES, NET_OUTPUT, with_ancestors


def prune(graph: Graph, state: State) -> None:
    kept = INPUT_TYPES | {NET_OUTPUT}
    live = with_ancestors(node for node in graph.nodes if node.op_type in kept or node in state.effects)
    graph.nodes = [node for node in graph.nodes if node in live]
    graph.edited()

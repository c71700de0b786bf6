"""Drop the nodes that neither an output, a write nor a communication depends on. Inputs stay."""

from __future__ import annotations

from ge_builder.analysis.state import State
from ge_builder.ir import Graph
from ge_builder.ir.graph import with_ancestors


def prune(graph: Graph, state: State) -> None:
    live = with_ancestors(node for node in graph.nodes if node.is_input or node.is_net_output or node in state.effects)
    graph.nodes = [node for node in graph.nodes if node in live]
    graph.edited()

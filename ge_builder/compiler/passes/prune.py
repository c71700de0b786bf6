"""Drop the nodes that neither an output, a write nor a communication depends on. Inputs stay."""

from __future__ import annotations

from collections.abc import Iterable

from ge_builder.compiler.state import State
from ge_builder.ir import Graph, Node
from ge_builder.ir.graph import INPUT_TYPES, NET_OUTPUT


def with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found = set(nodes)
    pending = list(found)
    while pending:
        for before in pending.pop().predecessors():
            if before not in found:
                found.add(before)
                pending.append(before)
    return found


def prune(graph: Graph, state: State) -> None:
    kept = INPUT_TYPES | {NET_OUTPUT}
    live = with_ancestors(node for node in graph.nodes if node.op_type in kept or node in state.effects)
    graph.nodes = [node for node in graph.nodes if node in live]
    graph.edited()

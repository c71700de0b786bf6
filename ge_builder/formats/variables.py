"""GE's `create_variable` states no type, so in its files only the graph that assigns a variable may show one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ge_builder.ir import UNKNOWN, Graph, TensorType
from ge_builder.ops.inference.infer import infer_graph


def share_variable_types(graphs: Sequence[Graph]) -> None:
    """Fill in what variables leave undeclared from what these loaded graphs, of one session, declare or assign."""
    changed = graphs
    while changed:  # what one variable is assigned may depend on another's type
        types = _agreed_types(graphs)
        changed = [graph for graph in graphs if _declare(graph, types)]
        for graph in changed:
            infer_graph(graph, strict=False)


def _agreed_types(graphs: Sequence[Graph]) -> dict[str, TensorType]:
    """Each variable's type, where the graphs agree on it. Those that disagree belong to different sessions."""
    claims: dict[str, set[TensorType]] = defaultdict(set)
    for node in (node for graph in graphs for node in graph.all_nodes() if node.outputs):
        if node.is_variable:
            claims[node.name].add(node.outputs[0].type.bare())
        elif node.is_assignment and len(node.inputs) == 2:
            ref, value = node.inputs
            if ref and value and ref.node.is_variable:
                claims[ref.node.name].add(value.type.bare())
    agreed = {}
    for name, types in claims.items():
        if all(x.admits(y) for x in types for y in types):
            shapes = [x.shape for x in types if x.ranked]
            dtype = next((x.dtype for x in types if x.typed), UNKNOWN.dtype)
            agreed[name] = TensorType(dtype, tuple(map(max, zip(*shapes, strict=True))) if shapes else UNKNOWN.shape)
    return agreed


def _declare(graph: Graph, types: dict[str, TensorType]) -> bool:
    changed = False
    for node in graph.all_nodes():
        for value in node.outputs if node.is_variable and node.name in types else ():
            if (known := types[node.name]) != value.declared:
                value.declare().dtype, value.declare().shape, changed = known.dtype, known.shape, True
    return changed

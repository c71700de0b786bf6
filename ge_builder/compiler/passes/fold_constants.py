"""Replace each single-output node whose result inference already knows by a Const of the same name."""

from __future__ import annotations

from ge_builder.ir import Graph, TensorData
from ge_builder.ops.registry import prototype


def fold_constants(graph: Graph) -> None:
    graph.nodes = graph.ordered()  # an edge that folding drops may be what delays a node
    for node in graph.nodes:
        if len(node.outputs) == 1 and node.inputs and (value := node.outputs[0].type.value) is not None:
            node.proto, node.attrs = prototype("Const"), {"value": TensorData.of(value)}
            node.inputs, node.input_counts, node.output_counts = [], (), ()
            node.input_descs = node.stored = None
    graph.edited()

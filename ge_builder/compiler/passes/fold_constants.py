"""Turn each single-output node whose result inference already knows into a Const."""

from __future__ import annotations

from ge_builder.ir import Graph, TensorData
from ge_builder.ops.editing.editor import Editor


def fold_constants(graph: Graph) -> None:
    known = [x for x in graph.nodes if len(x.outputs) == 1 and x.inputs and x.outputs[0].type.value is not None]
    if not known:
        return
    editor = Editor(graph)
    editor.sort()  # an edge that folding drops may be what delays a node
    for node in known:
        (output,) = node.outputs
        assert output.type.value is not None
        editor.make_constant(node, TensorData.of(output.type.value))

"""Replace each single-output node whose result inference already knows by a Const of the same name."""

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
        with editor.before(node) as added:
            constant = editor.const(TensorData.of(output.type.value))
        editor.replace([node], [(output, constant)], added)
        editor.rename(constant.node, node.name)

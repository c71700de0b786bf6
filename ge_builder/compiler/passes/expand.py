"""Replace each operator that has an `expand` hook by the operators that it is made of."""

from __future__ import annotations

import itertools

from ge_builder.ir import Graph
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.inference.vet import require_runnable
from ge_builder.ops.registry import op_for, operators


def expand(graph: Graph) -> None:
    expanding = {name for name, kind in operators().items() if kind.expand is not None}
    if not any(node.op_type in expanding for node in graph.nodes):
        return
    editor = Editor(graph)
    editor.sort()
    for node in [node for node in graph.nodes if node.op_type in expanding]:
        op = op_for(node)
        if op.expand is None:
            continue
        require_runnable(op, input_types(node))
        parts = Expansion(node)
        results = as_list(op.expand(parts, *op.operands(node.inputs)))
        with editor.before(node):
            for part in parts.nodes:
                editor.insert(part)
        editor.replace([node], zip(node.outputs, results, strict=True), parts.nodes)
        # What the executor knows of a node by its name, such as that a tensor is empty, holds for its computation.
        computing = (part for part in parts.nodes if op_for(part).kernel is not None)
        for part in itertools.islice(computing, 1):
            editor.rename(part, node.name)

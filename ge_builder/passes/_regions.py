"""A region of a graph that a pass replaces: whether that is safe, and doing it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ge_builder import ir
from ge_builder._text import first_few
from ge_builder.analysis.state import aliased_slots
from ge_builder.error import GeError
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.registry import op_for
from ge_builder.passes._context import running

PASS_NAMES, ORIGINAL_NAMES = "pass_name", "_datadump_original_op_names"
_INHERITED = (
    "_user_stream_label",
    "_super_kernel_scope",
    "_super_kernel_options",
    "_op_aicore_num",
    "_op_vectorcore_num",
    "_deterministic",
    "_deterministic_level",
)
"""Attributes that GE hands on to a fused node, so the nodes that it fuses must agree on them."""


@dataclass
class Region:
    """Nodes of one graph, the values that enter them and the values that they give."""

    graph: ir.Graph
    root: ir.Graph
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]

    @classmethod
    def of_node(cls, graph: ir.Graph, root: ir.Graph, node: ir.Node, input_count: int) -> Region:
        """As in GE, a value that the node reads twice is one input, unless `input_count` counts it twice."""
        inputs = [value for value in node.inputs if value is not None]
        return cls(
            graph, root, [node], inputs if len(inputs) == input_count else [*dict.fromkeys(inputs)], node.outputs
        )

    def __str__(self) -> str:
        labels = [node.label for node in self.nodes if not node.is_constant]
        return first_few(labels, 6, counted=True)

    def require_fit(self, replacement: ir.Graph, *, outputs: bool = True) -> None:
        counts = [("inputs", len(replacement.inputs), len(self.inputs))]
        counts += [("outputs", len(replacement.outputs), len(self.outputs))] * outputs
        for side, given, needed in counts:
            if given != needed:
                raise GeError(f'the replacement "{replacement.name}" has {given} {side}, but {self} has {needed}')

    def replace_by(self, replacement: ir.Graph, pass_name: str) -> None:
        """Put a copy of `replacement` in the region's place. If that raises, the graph is as it was."""
        self.require_fit(replacement)
        editor = Editor.of(self.graph)
        last = max(self.nodes, key=editor.position)
        with editor.before(last) as added:
            try:
                results = editor.inline(replacement, self.inputs)
            except GeError as error:
                for node in reversed(added):
                    editor.remove(node)
                error.args = (f'the replacement "{replacement.name}" does not fit {self}: {error}',)
                raise
            originals = (node for node in replacement.ordered() if not (node.is_input or node.is_net_output))
            for twin, original in zip(added, originals, strict=True):
                twin.vetted = original.vetted  # so that no warning comes twice
            # A buffer itself would show later writes, which the value that it replaces did not.
            results = [
                editor.call("Identity", new) if new in self.inputs and any(_writers(editor, new)) else new
                for new in results
            ]
        for node in added:
            node.scope = ".".join(filter(None, (last.scope, node.scope.removeprefix(last.scope).lstrip("."))))
            node.attrs |= {name: old.attrs[name] for old in self.nodes for name in _INHERITED if name in old.attrs}
            if not node.is_variable:
                editor.rename(node, f"{node.op_type}_{last.name}")
            for subgraph in (inner for graph in node.subgraphs for inner in (graph, *graph.subgraphs())):
                subgraph.name += f"_{self.graph.name}_{node.name}"
        record_fusion(self.nodes, added, pass_name)
        self._note_retyped(results)
        editor.replace(self.nodes, zip(self.outputs, results, strict=True), added)
        self.root.inferred &= self.graph.inferred

    def _note_retyped(self, results: Sequence[ir.Value]) -> None:
        if (context := running.get()) is not None:
            context._retyped += [
                f"{old.node.label} gave {old.type}, and its replacement gives {new.type}"
                for old, new in zip(self.outputs, results, strict=True)
                if not old.type.admits(new.type) and self.graph.consumers(old)
            ]


def record_fusion(before: Sequence[ir.Node], after: Sequence[ir.Node], pass_name: str) -> None:
    """Mark new nodes as GE does: with the passes that made them, and the names of the nodes that they stand for."""
    passes = [name for node in before for name in _texts(node, PASS_NAMES)] + [pass_name] * bool(pass_name)
    originals = [name for node in before for name in _texts(node, ORIGINAL_NAMES) or [node.name]]
    for node in after:
        node.attrs[ORIGINAL_NAMES] = list(dict.fromkeys(originals))
        if passes:
            node.attrs[PASS_NAMES] = list(dict.fromkeys(passes))


def _texts(node: ir.Node, name: str) -> list[str]:
    value = node.attrs.get(name)
    return [str(item) for item in value] if isinstance(value, list) else []


def obstacle(graph: ir.Graph, nodes: Collection[ir.Node]) -> str:
    """Why these nodes can't become one, or an empty string."""
    for name in _INHERITED:
        if len(values := sorted({str(node.attrs[name]) for node in nodes if name in node.attrs})) > 1:
            return f"the nodes disagree on {name}: {', '.join(values)}"
    editor, computing = Editor.of(graph), {node for node in nodes if not node.is_constant}
    if len(computing) < 2:
        return ""
    if editor.depends_on([x for node in computing for x in node.predecessors() if x not in computing], computing):
        return "it will create cycle after fuse"
    last = max(map(editor.position, computing))
    for node in computing:
        for writer in (writer for value in node.inputs if value for writer in _writers(editor, value)):
            if writer not in computing and editor.position(node) < editor.position(writer) < last:
                return f"{writer.label} writes to what {node.label} reads, between the nodes"
    return ""


def _writers(editor: Editor, value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that may write to the variable or the RefData input that `value` is."""
    while (slot := aliased_slots(op_for(value.node)).get(value.index)) is not None and value.node.inputs[slot]:
        value = value.node.inputs[slot] or value
    pending = [value] if value.node.is_variable or value.node.is_written_input else []
    while pending:
        for reader, slot in editor.uses(pending.pop()):
            written = [reader.outputs[k] for k, aliased in aliased_slots(op_for(reader)).items() if aliased == slot]
            pending += written
            if written or reader.subgraphs:
                yield reader

"""Add the copies and control edges that make a graph compute the same after GE's passes as it does on the CPU."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from ge_builder.analysis.ge_passes import KEEP, copied_operands, lost_snapshots, rebound_loop_values
from ge_builder.analysis.hazards import used_values
from ge_builder.analysis.state import Buffer, State
from ge_builder.ir import Graph, Node, Value
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.editing.editor import Editor


def guard(graph: Graph, state: State, is_subgraph: bool) -> None:
    """Edit one graph, but not its subgraphs."""
    shared = [
        (node, slot, value)
        for node, slot, value in copied_operands(graph, state)
        if value.node.holds_constant or len(graph.consumers(value)) > 1
    ]
    _keep_snapshots(graph, state, is_subgraph)
    for node, slot, _ in (*shared, *rebound_loop_values(graph, state)):
        _copy_operand(graph, node, slot)
    if not state.effects.isdisjoint(graph.nodes):
        _keep_effects(graph, state)
        _keep_order(graph, state)


def kept_copy(graph: Graph, value: Value, before: Node | None = None, after: Sequence[Node] = ()) -> Value:
    """Add an Identity that GE keeps, at the graph's end or just `before` a node, with control edges from `after`."""
    editor = Editor.of(graph)
    with contextlib.nullcontext() if before is None else editor.before(before):
        copy = editor.node("Identity", value)
    copy.attrs |= KEEP
    copy.source = value.node.source
    editor.rename(copy, f"ge_builder_copy_{len(graph.nodes) - 1}_{value.node.name}")
    for node in after:
        editor.run_after(copy, node)
    return copy.outputs[0]


def _copy_operand(graph: Graph, node: Node, slot: int) -> None:
    operand = node.inputs[slot]
    assert operand is not None
    Editor.of(graph).set_input(node, slot, kept_copy(graph, operand, node, after=node.control_inputs))


def _keep_effects(graph: Graph, state: State) -> None:
    """GE prunes what does not lead to the NetOutput node, also in a graph with no outputs."""
    editor = Editor.of(graph)
    if graph.net_output is None:
        editor.set_outputs([])
    net_output = graph.net_output
    assert net_output is not None
    needed = with_ancestors([net_output])
    for node in [node for node in graph.nodes if node in state.effects and node not in needed]:
        editor.run_after(net_output, node)


def _keep_snapshots(graph: Graph, state: State, is_subgraph: bool) -> None:
    """Where GE would delete the node that holds a buffer's earlier value, make a copy that it keeps."""
    for node, slot, _, _ in list(lost_snapshots(graph, state, is_subgraph)):
        if node.op_type == "Identity":
            node.attrs = node.attrs | KEEP
        else:
            _copy_operand(graph, node, slot)


def _keep_order(graph: Graph, state: State) -> None:
    """A board keeps only the order that edges give, so chain each buffer's reads and writes as the CPU runs them."""
    live = with_ancestors(filter(None, [graph.net_output]))
    last_write: dict[Buffer, Node] = {}
    reads: dict[Buffer, list[Node]] = defaultdict(list)
    for node in filter(live.__contains__, graph.ordered()):
        written = state.writes.get(node, set())
        used = {state.buffer[value] for value in used_values(node) if value in state.buffer}
        for buffer in sorted(used | written):
            earlier = [last_write.get(buffer), *(reads.pop(buffer, ()) if buffer in written else ())]
            for other in earlier:
                if other is not None and other not in node.predecessors():
                    Editor.of(graph).run_after(node, other)
            if buffer in written:
                last_write[buffer] = node
            else:
                reads[buffer].append(node)

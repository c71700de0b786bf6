"""Warn of what runs as written here, while GE refuses, prunes or reorders it."""

from __future__ import annotations

from collections import defaultdict

from ge_builder._source import warn
from ge_builder.analysis.ge_passes import KEEP, copied_operands, lost_snapshots, rebound_loop_values
from ge_builder.analysis.state import Buffer, State
from ge_builder.error import PortabilityWarning
from ge_builder.ir import Graph, Node, Value
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.registry import op_for

_KEPT_IDENTITY = f"Identity, and set its attributes {' and '.join(KEEP)} with set_node_attr_bool"


def warn_of_hazards(graph: Graph, state: State) -> None:
    for member in (graph, *graph.subgraphs()):
        _warn_of_copied_operands(member, state, member is not graph)
    for loop, buffers in state.detached.items():
        for buffer in sorted(buffers):
            warn(
                f"{loop.label} writes to a loop value that starts as {buffer}, but its body returns another tensor in "
                "that place. So the loop works on a copy here, while GE writes through: return the write's "
                "output, or pass the loop an Identity",
                PortabilityWarning,
                loop.source,
            )
    for member in (graph, *graph.subgraphs()) if state.buffer else ():
        for loop, _, value in rebound_loop_values(member, state):
            if state.buffer[value] not in state.detached.get(loop, ()):
                warn(
                    f"{loop.label} starts a loop value as {state.buffer[value]}, and its body returns another tensor "
                    "in that place. Both back ends carry that tensor on, but given this graph as it is, GE reads the "
                    "unchanged start in every pass and after the loop: pass the loop an Identity",
                    PortabilityWarning,
                    loop.source,
                )
    if state.effects:
        for member in (graph, *graph.subgraphs()):
            warned = _warn_of_loose_effects(member, state)
            if state.writes:
                _warn_of_races(member, state, warned)
                _warn_of_snapshots(member, state, member is not graph, warned)


def _warn_of_copied_operands(graph: Graph, state: State, is_subgraph: bool) -> None:
    for node, _, value in copied_operands(graph, state):
        readers = (reader for reader, _ in graph.consumers(value) if reader is not node)
        if value.node.holds_constant and not is_subgraph:
            warn(
                f"{node.label} writes in place to the constant {value.node.name}. It works on a copy here, but GE "
                "refuses to compile it: write to a variable, a RefData input or an Identity of the constant",
                PortabilityWarning,
                node.source,
            )
        elif later := next((reader for reader in readers if node in with_ancestors([reader])), None):
            warn(
                f"{node.label} writes in place to {value.name}, which {later.name} reads afterwards. It works on a "
                "copy here, but GE shows that reader the write: read the write's output, or write to an Identity",
                PortabilityWarning,
                node.source,
            )


def _warn_of_snapshots(graph: Graph, state: State, is_subgraph: bool, warned: set[Node]) -> None:
    for node, _, buffer, writer in lost_snapshots(graph, state, is_subgraph):
        if node not in warned:
            warn(
                f"{node.label} holds {buffer} as it was before the write by {writer.label}. Both back ends keep "
                "that value, but given this graph as it is, GE deletes the node and its readers see the write. "
                f"Keep the value with {_KEPT_IDENTITY}",
                PortabilityWarning,
                node.source,
            )


def _warn_of_loose_effects(graph: Graph, state: State) -> set[Node]:
    net_output = graph.net_output
    needed = with_ancestors([] if net_output is None else [net_output])
    loose = [node for node in graph.nodes if node in state.effects and node not in needed]
    for node in loose:
        if node in state.writes or node.subgraphs or isinstance(op_for(node), Collective):
            warn(
                f'{node.label} reaches no output of graph "{graph.name}". It runs here, but a board may prune it: '
                "use its result, or tie it to an output with add_control_dependency",
                PortabilityWarning,
                node.source,
            )
    return set(loose)


def used_values(node: Node) -> list[Value | None]:
    """A node's inputs, and the variables that its subgraphs name for themselves."""
    inner = (member for graph in node.subgraphs for member in graph.all_nodes())
    return [*node.inputs, *(member.outputs[0] for member in inner if member.is_variable)]


def _warn_of_races(graph: Graph, state: State, warned: set[Node]) -> None:
    order = graph.ordered()
    writers = [node for node in order if node in state.writes]
    bit = {node: 1 << position for position, node in enumerate(writers)}
    writers_of: dict[Buffer, int] = defaultdict(int)
    for node in writers:
        for written in state.writes[node] if node not in warned else ():
            writers_of[written] |= bit[node]
    before, after = {}, {node: bit.get(node, 0) for node in order}  # each node's writers upstream and downstream
    for node in order:
        before[node] = bit.get(node, 0)
        for other in node.predecessors():
            before[node] |= before[other]
    for node in reversed(order):
        for other in node.predecessors():
            after[other] |= after[node]

    latest: dict[Buffer, Node] = {}
    for node in order:
        for value in used_values(node) if node not in warned else ():
            if value is None or (buffer := state.buffer.get(value)) is None:
                continue
            unordered = writers_of.pop(buffer, 0) if writers_of[buffer] & ~(before[node] | after[node]) else 0
            if unordered:
                warned.add(node)
                writer = writers[(unordered & ~(before[node] | after[node])).bit_length() - 1]
                warn(
                    f"{node.label} uses {buffer}, and no edge orders it against the write by {writer.label}. They run "
                    "in creation order here, and in any order on a board: use the write's output, or a control edge",
                    PortabilityWarning,
                    node.source,
                )
            elif value.node in bit and writers_of[buffer] and latest.get(buffer, value.node) is not value.node:
                warn(
                    f"{node.label} reads the output of {value.node.label}, which is {buffer} itself and by then holds "
                    f"what {latest[buffer].label} wrote; keep the earlier value with {_KEPT_IDENTITY}",
                    PortabilityWarning,
                    node.source or value.node.source,
                )
        latest.update(dict.fromkeys(state.writes.get(node, ()), node))

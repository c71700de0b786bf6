"""Where GE's own compiler would refuse a graph, or change what it computes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ge_builder.analysis.state import Buffer, State
from ge_builder.ir import Graph, Node, Value
from ge_builder.ir.graph import INPUT_TYPES, NET_OUTPUT, with_ancestors

KEEP = {"no_need_constant_folding": True, "_cannot_be_deleted": True}
"""The attributes that keep an Identity: through GE's IdentityPass, and through its search for memory conflicts."""

# GE's passes go by these names. Each such node is replaced by its operand, or made to share the operand's memory.
_COPIES = frozenset({"Identity", "IdentityN", "ReadVariableOp", "Snapshot", "StopGradient", "PreventGradient"})
_VIEWS = frozenset({"Reshape", "ExpandDims", "Squeeze", "SqueezeV3", "Unsqueeze", "UnsqueezeV3", "FlattenV2"})


class Snapshot(NamedTuple):
    """A node whose result may be read after a write to the buffer in its input `slot`, and which GE deletes."""

    node: Node
    slot: int
    buffer: Buffer
    writer: Node


def copied_operands(graph: Graph, state: State) -> Iterator[tuple[Node, int, Value]]:
    """Each in-place operand that is no buffer, with its node and slot. Here the operator works on a copy of it.

    GE refuses a Const there, outside subgraphs. Of any other tensor it shows the write to the readers that follow it.
    """
    for node in graph.nodes:
        outputs = {port.name for port in node.proto.outputs}
        if any(port.name in outputs for port in node.proto.inputs):
            for slot, ((port, _), value) in enumerate(zip(node.input_ports(), node.inputs, strict=False)):
                if port.name in outputs and value is not None and value not in state.buffer:
                    yield node, slot, value


def rebound_loop_values(graph: Graph, state: State) -> Iterator[tuple[Node, int, Value]]:
    """Each While operand that is a buffer which the body does not hand on, with its node and slot.

    GE puts the buffer itself in the place of that loop value and of the While's output, whatever the body returns.
    """
    for node in graph.nodes:
        for slot, (value, result) in enumerate(zip(node.inputs, node.outputs, strict=False)):
            if node.is_loop and value in state.buffer and result not in state.buffer:
                assert value is not None
                if value.node.is_variable or value.node.is_input:
                    yield node, slot, value


def lost_snapshots(graph: Graph, state: State, is_subgraph: bool) -> Iterator[Snapshot]:
    """The nodes that hold a buffer's earlier value here. Once GE has deleted one, its readers see the write."""
    order = graph.ordered()
    position = {node: index for index, node in enumerate(order)}
    writers: dict[Buffer, list[Node]] = {}
    for node in order:
        for written in state.writes.get(node, ()):
            writers.setdefault(written, []).append(node)
    for node in order:
        for slot, value in enumerate(node.inputs):
            if value is None or (buffer := state.buffer.get(value)) not in writers:
                continue
            result = _forwarded(graph, node, slot, is_subgraph)
            writer = next((writer for writer in writers[buffer] if position[writer] > position[node]), None)
            readers = () if result is None else _final_readers(graph, result, is_subgraph)
            if result and writer and not with_ancestors([writer]).issuperset(readers):
                yield Snapshot(node, slot, buffer, writer)


def _final_readers(graph: Graph, value: Value, is_subgraph: bool) -> Iterator[Node]:
    pending = [value]
    while pending:
        for reader, slot in graph.consumers(pending.pop()):
            if (result := _forwarded(graph, reader, slot, is_subgraph)) is None:
                yield reader
            else:
                pending.append(result)


def _forwarded(graph: Graph, node: Node, slot: int, is_subgraph: bool) -> Value | None:
    """The output that GE replaces with the operand in `slot`, if any."""
    operand = node.inputs[slot]
    if operand is None or slot >= len(node.outputs):
        return None
    result = node.outputs[slot]
    if node.op_type in _COPIES:
        return None if node.attrs.keys() >= KEEP.keys() or _borders_subgraph(graph, node, is_subgraph) else result
    idle = (
        (node.op_type == "Cast" and operand.type.typed and operand.type.dtype is result.type.dtype)
        or (node.op_type == "AddN" and len(node.inputs) == 1)
        or (node.op_type == "Transpose" and _moves_nothing(node))
    )
    return result if idle or node.op_type in _VIEWS else None


def _moves_nothing(transpose: Node) -> bool:
    x, perm = transpose.inputs
    if x is None or perm is None or not x.type.ranked or perm.type.value is None:
        return False
    moved = [axis % len(x.type.shape) for axis in perm.type.value.tolist() if x.type.shape[axis] != 1]
    return moved == sorted(moved)


def _borders_subgraph(graph: Graph, node: Node, is_subgraph: bool) -> bool:
    """GE keeps an Identity at the entrance or the exit of a subgraph, on either side."""
    producers = [value.node for value in node.inputs[:1] if value is not None]
    readers = [reader for reader, _ in graph.consumers(node.outputs[0])[:1]]
    ends = (*INPUT_TYPES, NET_OUTPUT) if is_subgraph else ()
    return node.op_type.startswith("Identity") and any(n.subgraphs or n.op_type in ends for n in (*producers, *readers))

"""Which values are buffers (a Variable or a RefData input, under any alias), and which nodes write to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ge_builder.error import InvalidValueError
from ge_builder.ir import Graph, Node, Value
from ge_builder.ir.graph import input_index
from ge_builder.ops.base import Op
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.registry import op_for


class Buffer(NamedTuple):
    name: str
    is_variable: bool

    def __str__(self) -> str:
        return f'{"variable" if self.is_variable else "input"} "{self.name}"'


def passed_operands(node: Node) -> Sequence[Value]:
    """What a control-flow node hands to its subgraphs: its last, dynamic, input."""
    operands: Sequence[Value] = node.by_input_port(node.inputs)[-1]
    return operands


def aliased_slots(op: Op) -> dict[int, int]:
    """For each in-place output's slot, the slot of the input that it writes to."""
    if not op.aliases:
        return {}
    slots = op.operands(range(len(op.node.inputs)))
    found = {output: slots[port] for output, port in op.aliases.items() if slots[port] is not None}
    return {output: slot if isinstance(slot, int) else slot[output] for output, slot in found.items()}


def _checked_index(graph: Graph, node: Node, count: int) -> int:
    if not 0 <= (index := input_index(node)) < count:
        raise InvalidValueError(
            f'input {node.label} of graph "{graph.name}" has the index {index}, but the graph is given {count} inputs; '
            "number them from 0, without gaps"
        )
    return index


class State:
    """The analysis of a graph and all its subgraphs."""

    def __init__(self, graph: Graph) -> None:
        self.buffer: dict[Value, Buffer] = {}
        self.writes: dict[Node, set[Buffer]] = {}
        """A control-flow node counts as writing what its subgraphs write."""
        self.effects: set[Node] = set()
        """The nodes that must run even if nothing uses their outputs."""
        self.detached: dict[Node, set[Buffer]] = {}
        """For a While, the buffers that it would write to if its body handed them on."""
        self._analyse(graph, [Buffer(node.name, False) if node.is_written_input else None for node in graph.inputs])

    def _analyse(self, graph: Graph, passed: Sequence[Buffer | None]) -> None:
        for node in graph.ordered():
            written: set[Buffer] = set()
            has_effect = False
            if node.is_input:
                self._set(node.outputs[0], passed[_checked_index(graph, node, len(passed))])
            elif node.is_variable:
                self._set(node.outputs[0], Buffer(node.name, True))
            elif node.subgraphs and node.input_counts and not isinstance(op_for(node), Foreign):
                self._analyse_subgraphs(node)
                written = self._written_inside(node)
                has_effect = any(not self.effects.isdisjoint(subgraph.nodes) for subgraph in node.subgraphs)
            else:
                op = op_for(node)
                has_effect = op.has_effect
                for output, slot in aliased_slots(op).items():
                    operand = node.inputs[slot]
                    if buffer := self._set(node.outputs[output], self.buffer.get(operand) if operand else None):
                        written.add(buffer)
            self.writes.pop(node, None)
            self.effects.discard(node)
            if written:
                self.writes[node] = written
            if written or has_effect:
                self.effects.add(node)

    def _analyse_subgraphs(self, node: Node) -> None:
        passed = [self.buffer.get(value) for value in passed_operands(node)]
        for subgraph in node.subgraphs:
            self._analyse(subgraph, passed)
        if node.is_loop:
            self._analyse_loop(node, passed)
            return
        # An output is a buffer only if every branch returns that same buffer.
        for value, *returned in zip(node.outputs, *(graph.outputs for graph in node.subgraphs), strict=False):
            buffers = {self.buffer.get(result) for result in returned}
            self._set(value, buffers.pop() if len(buffers) == 1 else None)

    def _analyse_loop(self, node: Node, passed: Sequence[Buffer | None]) -> None:
        written_at_first = self._written_inside(node)
        while True:
            # A loop value stays a buffer only if the body hands that same buffer on.
            returned = [self.buffer.get(value) for value in node.subgraphs[1].outputs]
            kept = [buffer if buffer == after else None for buffer, after in zip(passed, returned, strict=True)]
            if kept == passed:
                break
            passed = kept
            for subgraph in node.subgraphs:
                self._analyse(subgraph, passed)
        self.detached[node] = written_at_first - self._written_inside(node)
        for value, buffer in zip(node.outputs, passed, strict=True):
            self._set(value, buffer)

    def _written_inside(self, node: Node) -> set[Buffer]:
        inner = (member for subgraph in node.subgraphs for member in subgraph.nodes)
        return {buffer for member in inner for buffer in self.writes.get(member, ())}

    def _set(self, value: Value, buffer: Buffer | None) -> Buffer | None:
        if buffer is None:
            self.buffer.pop(value, None)
        else:
            self.buffer[value] = buffer
        return buffer

"""`SubgraphRewriter`, and the boundary that tells it what to replace."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from ge_builder import ir
from ge_builder.error import GeError
from ge_builder.graph import Graph, Node
from ge_builder.graph._arguments import expect, expect_int
from ge_builder.ops.editing.editor import Editor
from ge_builder.passes._context import PassContext, running
from ge_builder.passes._regions import Region, obstacle

T = TypeVar("T")


class SubgraphInput:
    """One input of a boundary: the input ports, as (node, index), at which one value enters."""

    def __init__(self, node_inputs: Iterable[tuple[Node, int]] = ()) -> None:
        self._ports: list[tuple[Node, int]] = []
        for port in node_inputs:
            if not (isinstance(port, tuple | list) and len(port) == 2):
                raise GeError(f"a SubgraphInput takes pairs of a node and an input's index, not {port!r:.60}")
            self.add_input(*port)

    def add_input(self, node: Node, out_index: int) -> int:
        """Add the node's input of this index (GE calls it `out_index`). Returns 0, and raises on a failure."""
        self._ports.append((node, expect("node", node, Node)._slot(out_index)))
        try:
            self._value()
        except GeError:
            self._ports.pop()
            raise
        return 0

    def _value(self) -> ir.Value:
        values = {node._node.inputs[slot] for node, slot in self._ports}
        if len(values) != 1 or (value := values.pop()) is None:
            ports = ", ".join(f"input {slot} of {node.name}" for node, slot in self._ports) or "none"
            raise GeError(f"a SubgraphInput needs ports that all read one value, but it has {ports}")
        return value


class SubgraphOutput:
    """One output of a boundary: an output of a node."""

    def __init__(self, node: Node | None = None, out_index: int = 0) -> None:
        self._port: tuple[Node, ir.Value] | None = None
        if node is not None:
            self.set_output(node, out_index)

    def set_output(self, node: Node, out_index: int) -> int:
        if self._port is not None:
            raise GeError(f"this SubgraphOutput is already set, to {self._port[1].name}")
        self._port = node, expect("node", node, Node)._output(out_index)
        return 0


class SubgraphBoundary:
    """The inputs and outputs of a part of a graph, numbered as those of its replacement."""

    def __init__(self) -> None:
        self._inputs: dict[int, SubgraphInput] = {}
        self._outputs: dict[int, SubgraphOutput] = {}

    def add_input(self, index: int, input: SubgraphInput) -> int:
        return _add(self._inputs, "input", index, expect("input", input, SubgraphInput))

    def add_output(self, index: int, output: SubgraphOutput) -> int:
        return _add(self._outputs, "output", index, expect("output", output, SubgraphOutput))

    def _region(self) -> Region:
        """The nodes that lie between the inputs and the outputs."""
        inputs = _in_order(self._inputs, "input")
        outputs = [output._port for output in _in_order(self._outputs, "output") if output._port]
        if not outputs or len(outputs) < len(self._outputs):
            raise GeError("a SubgraphBoundary needs at least one output, and each must be set")
        view, ports = outputs[0][0], [port for item in inputs for port in item._ports]
        editor = Editor.of(view._graph)
        for node, _ in (*outputs, *ports):
            if node._node not in editor:
                raise GeError(f'the boundary names {node._node.label}, which is not in graph "{view._graph.name}"')
        entries = {(node._node, slot) for node, slot in ports}
        inside = dict.fromkeys(value.node for _, value in outputs)
        pending = list(inside)
        while pending:
            reader = pending.pop()
            for slot, value in enumerate(reader.inputs):
                if value is not None and (reader, slot) not in entries and value.node not in inside:
                    if value.node.is_input or value.node.is_variable:
                        raise GeError(f"the boundary is open: no input of it covers input {slot} of {reader.label}")
                    inside[value.node] = None
                    pending.append(value.node)
        nodes = sorted(inside, key=editor.position)
        return Region(view._graph, view._root, nodes, [x._value() for x in inputs], [value for _, value in outputs])


def _add(items: dict[int, T], side: str, index: int, item: T) -> int:
    if items.setdefault(expect_int("index", index), item) is not item:
        raise GeError(f"the boundary already has an {side} {index}")
    return 0


def _in_order(items: dict[int, T], side: str) -> list[T]:
    if sorted(items) != list(range(len(items))):
        raise GeError(f"the boundary's {side}s have the indexes {sorted(items)}; number them from 0")
    return [items[index] for index in range(len(items))]


class SubgraphRewriter:
    @staticmethod
    def replace(boundary: SubgraphBoundary, replacement: Graph, *, context: PassContext | None = None) -> int | None:
        """Put a copy of `replacement` in place of what lies inside the boundary. A failure raises and changes nothing.

        As in GE, the result is 0, or None with a `context`. A node inside that something outside reads stays.
        """
        region = expect("boundary", boundary, SubgraphBoundary)._region()
        graph = expect("replacement", replacement, Graph)._graph
        if reason := obstacle(region.graph, region.nodes):
            raise GeError(f"can't replace {region}: {reason}")
        named = running.get() if context is None else expect("context", context, PassContext)
        region.replace_by(graph, named.get_pass_name() if named else "")
        return 0 if context is None else None

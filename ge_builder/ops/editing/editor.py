"""The editor of a graph: add nodes, move uses, copy and replace regions, and remove what is dead."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ge_builder.ir import Desc, Format, Graph, Node, TensorData, TensorType, Value
from ge_builder.ir.graph import input_index
from ge_builder.ops.editing.nodes import NodeMaker, describe_constant, make_node
from ge_builder.ops.inference.infer import infer_node, input_types
from ge_builder.ops.registry import op_for, prototype

Position = tuple[float, ...]
"""Orders the nodes. Each ends in infinity, so there is always room for another right before it or right after it."""


class Editor(NodeMaker):
    """Edits one graph in place. Each edit takes time for what it touches, and leaves the graph whole.

    New nodes go last, before NetOutput, or where `before` or `after` says. That order is the order of writes and
    communications. Their types are inferred from their operands' present ones; nothing downstream is inferred again,
    but an edit that changes a type clears `graph.inferred`. Whoever changes the graph by other means calls
    `graph.edited()` and gets a new editor.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, graph.editor = graph, self
        self.added: list[Node] = []
        """The nodes that were added inside the innermost `before` or `after`, or outside any."""
        self._uses = graph.uses()
        self._names = {node.name for node in graph.nodes}
        self._numbers = itertools.count(len(graph.nodes))
        self._serial = itertools.count()
        self._place: Position = (math.inf,)
        self._is_sorted = False
        self._number_positions()

    @classmethod
    def of(cls, graph: Graph) -> Editor:
        """The graph's latest editor, for edits that come one at a time."""
        editor: Editor = graph.editor or cls(graph)
        return editor

    def _number_positions(self) -> None:
        nodes = self.graph.nodes
        self._positions: dict[Node, Position] = {node: (k, math.inf) for k, node in enumerate(nodes)}
        if nodes and nodes[-1].is_net_output:
            self._positions[nodes[-1]] = (math.inf, math.inf)

    def sort(self) -> None:
        """Put the nodes in the order that they run, or raise for a cycle. Not for use inside `before` or `after`."""
        self.graph.nodes, self._is_sorted = self.graph.ordered(), True
        self._number_positions()

    def __contains__(self, node: Node) -> bool:
        return node in self._positions

    def position(self, node: Node) -> Position:
        return self._positions[node]

    def uses(self, of: Value | Node) -> list[tuple[Node, int]]:
        """The nodes and slots that read a value, or with slot -1 the nodes that a node has a control edge to."""
        return list(self._uses.get(of, ()))

    # Adding

    def before(self, node: Node) -> contextlib.AbstractContextManager[list[Node]]:
        """Add nodes right before `node`, with its line and scope. The block is given the list of them."""
        return self._placed(self._positions[node][:-1], node)

    def after(self, node: Node) -> contextlib.AbstractContextManager[list[Node]]:
        return self._placed(self._positions[node], node)

    @contextlib.contextmanager
    def _placed(self, place: Position, like: Node) -> Iterator[list[Node]]:
        outer = self._place, self.source, self.scope, self.added
        self._place, self.source, self.scope, self.added = place, like.source, like.scope, []
        try:
            yield self.added
        finally:
            self._place, self.source, self.scope, self.added = outer

    def _name_for(self, op_type: str) -> str:
        while (name := f"{op_type}_{next(self._numbers)}") in self._names:
            pass
        return name

    def _keep(self, node: Node) -> None:
        for value, result in zip(node.outputs, infer_node(op_for(node), input_types(node), at_call=True), strict=True):
            value.type = result
        self.insert(node)

    def insert(self, node: Node) -> None:
        """Add a node that was made elsewhere, with the types that it has. A name that is taken gets a number."""
        self.rename(node, node.name, is_new=True)
        nodes, positions = self.graph.nodes, self._positions
        position = positions[node] = (*self._place, next(self._serial), math.inf)
        if nodes and positions[nodes[-1]] > position:
            nodes.insert(self._index(position), node)
        else:
            nodes.append(node)
        self.added.append(node)
        self._link_all(node)

    def _link_all(self, reader: Node) -> None:
        for slot, value in enumerate(reader.inputs):
            if value is not None:
                self._link(value, reader, slot)
        for before in reader.control_inputs:
            self._link(before, reader, -1)

    def _link(self, source: Value | Node, reader: Node, slot: int) -> None:
        self._uses.setdefault(source, []).append((reader, slot))
        if self._is_sorted:
            writer = source if isinstance(source, Node) else source.node
            self._is_sorted = self._positions[writer] < self._positions[reader]

    def _index(self, position: Position) -> int:
        return bisect.bisect_left(self.graph.nodes, position, key=self._positions.__getitem__)

    def rename(self, node: Node, name: str, *, is_new: bool = False) -> None:
        """Give the node this name, followed by a number if another has it."""
        if not is_new:
            self._names.discard(node.name)
        node.name = self._name_for(name) if name in self._names else name
        self._names.add(node.name)

    def input(
        self, index: int, x: TensorType, name: str = "", op_type: str = "Data", format: Format = Format.FORMAT_ND
    ) -> Value:
        return self._start(op_type, name or f"input_{index}", {"index": index}, x, format)

    def variable(
        self, name: str, held: TensorType | TensorData, index: int = 0, format: Format = Format.FORMAT_ND
    ) -> Value:
        """A Variable of a type, or with an initial value."""
        if isinstance(held, TensorData):
            return self._start("Variable", name, {"index": index, "value": held}, held.type, format)
        return self._start("Variable", name, {"index": index}, held, format)

    def _start(self, op_type: str, name: str, attrs: dict[str, Any], x: TensorType, format: Format) -> Value:
        node = make_node(name, prototype(op_type), [None], attrs, (), self.source, self.scope)
        value = node.outputs[0]
        value.type, value.desc = x.bare(), Desc(x.dtype, x.shape, format, x.shape if x.ranked else None, format)
        self._insert_copy(node)
        return value

    def _insert_copy(self, node: Node) -> None:
        """Variables are known by their names, so a node that has one's name gives way."""
        holder = None
        if node.is_variable and node.name in self._names:
            holder = next(other for other in self.graph.nodes if other.name == node.name)
            self._names.discard(node.name)
        self.insert(node)
        if holder is not None and not holder.is_variable:
            self.rename(holder, holder.name, is_new=True)

    def set_outputs(self, values: Sequence[Value]) -> None:
        old = self.graph.net_output
        new = self.graph.net_output_of(values)
        if old is not None:
            self.remove(old)
        self._names.add(new.name)
        self._positions[new] = (math.inf, math.inf)
        self.graph.nodes.append(new)
        self._link_all(new)

    # Copying

    def copy_node(self, node: Node, inputs: Sequence[Value | None], **attrs: Any) -> Node:
        """Add a twin of a node of any graph, on other operands (one per slot), and infer its types.

        `attrs` override its attributes. Its control edges are left out.
        """
        twin = node.copy()
        twin.inputs, twin.control_inputs, twin.stored, twin.vetted = list(inputs), (), None, False
        twin.attrs.update(attrs)
        if twin.is_constant and isinstance(data := attrs.get("value"), TensorData):
            describe_constant(twin, data)
        if twin.is_start:
            self._insert_copy(twin)
            return twin
        self._keep(twin)
        return twin

    def copy(self, nodes: Iterable[Node], mapping: dict[Value, Value]) -> list[Node]:
        """Add twins of `nodes`, given in the order they run, with the control edges among them.

        An operand that `mapping` has is replaced by its item. `mapping` gains the twins' outputs.
        """
        twins: dict[Node, Node] = {}
        for node in nodes:
            twin = twins[node] = self.copy_node(node, [x and mapping.get(x, x) for x in node.inputs])
            mapping.update(zip(node.outputs, twin.outputs, strict=True))
            for before in node.control_inputs:
                if before in twins:
                    self.run_after(twin, twins[before])
        return list(twins.values())

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Add twins of a graph's operators, on `inputs` in place of its own, and give its results."""
        mapping = {node.outputs[0]: inputs[input_index(node)] for node in graph.inputs}
        self.copy([node for node in graph.ordered() if not (node.is_input or node.is_net_output)], mapping)
        return [mapping[value] for value in graph.results()]

    # Rewiring

    def set_input(self, node: Node, slot: int, value: Value | None) -> None:
        old = node.inputs[slot]
        if old is not None:
            self._uses[old].remove((node, slot))
        if value is not None:
            self._link(value, node, slot)
        node.inputs[slot] = value
        if old is None or value is None or old.type != value.type:
            self.graph.inferred = False

    def run_after(self, node: Node, before: Node) -> None:
        """Add a control edge, unless it exists."""
        if before not in node.control_inputs:
            node.run_after(before)
            self._link(before, node, -1)

    def drop_control_edge(self, node: Node, before: Node) -> None:
        node.control_inputs = [other for other in node.control_inputs if other is not before]
        self._uses[before] = [use for use in self._uses[before] if use[0] is not node]

    def replace_uses(self, old: Value, new: Value, but: Collection[Node] = ()) -> None:
        """Make every reader of `old` read `new`, except the node that makes `new` and those in `but`."""
        if old is new:
            return
        kept = []
        for node, slot in self._uses.pop(old, ()):
            if node is new.node or node in but:
                kept.append((node, slot))
            else:
                node.inputs[slot] = new
                self._link(new, node, slot)
        if kept:
            self._uses[old] = kept
        if old.type != new.type:
            self.graph.inferred = False

    def replace(self, old: Collection[Node], pairs: Iterable[tuple[Value, Value]], new: Sequence[Node]) -> None:
        """Let the added nodes `new` take over from the region `old`; each pair is an old output and its new value.

        The control edges into and out of the region pass to the new nodes. An old node stays if something outside
        still reads it, and otherwise goes, even if it writes or communicates.
        """
        inside, added = set(old), set(new)
        for output, result in pairs:
            self.replace_uses(output, result, added)
        entering = [before for node in old for before in node.control_inputs if before not in inside]
        for node, before in itertools.product(new, entering):
            self.run_after(node, before)
        for node in sorted(inside, key=self._positions.__getitem__, reverse=True):
            if any(self._uses.get(value) for value in node.outputs):
                continue
            for follower, _ in self.uses(node):
                for before in () if follower in added else new or node.predecessors():
                    self.run_after(follower, before)
            self.remove(node)

    def make_constant(self, node: Node, data: TensorData) -> None:
        """Turn a node of one output into a Const. It keeps its name, its readers and its control edges."""
        for slot, value in enumerate(node.inputs):
            if value is not None:
                self._uses[value].remove((node, slot))
        node.proto, node.attrs = prototype("Const"), {"value": data}
        node.inputs, node.input_counts, node.output_counts = [], (), ()
        node.input_descs = node.stored = None
        describe_constant(node, data)

    # Removing

    def remove(self, node: Node) -> None:
        """Remove the node with its edges; inputs that read it are left unconnected."""
        for value in node.outputs:
            for reader, slot in self._uses.pop(value, ()):
                reader.inputs[slot], self.graph.inferred = None, False
        for follower, _ in self._uses.pop(node, ()):
            follower.control_inputs = [before for before in follower.control_inputs if before is not node]
        for source, slot in _edges(node):
            self._uses[source].remove((node, slot))
        del self.graph.nodes[self._index(self._positions[node])]
        del self._positions[node]
        self._names.discard(node.name)

    def remove_dead(self, nodes: Iterable[Node] | None = None) -> None:
        """Remove those of `nodes` (by default of all) that nothing uses, then their predecessors likewise.

        Inputs, variables and whatever may write or communicate stay.
        """
        pending, uses_of = list(self.graph.nodes if nodes is None else nodes), self._uses.get
        while pending:
            node = pending.pop()
            is_used = any(map(uses_of, node.outputs)) or uses_of(node)
            if node in self._positions and not is_used and _is_pure(node):
                self.remove(node)
                pending += node.predecessors()

    def depends_on(self, nodes: Iterable[Node], region: Collection[Node]) -> bool:
        """Whether one of `nodes` is in the region or comes after it along edges. This may `sort` the graph."""
        if not self._is_sorted:
            self.sort()
        first = min(map(self._positions.__getitem__, region))
        pending, seen = list(nodes), set()
        while pending:
            if (node := pending.pop()) in region:
                return True
            if node not in seen and self._positions[node] > first:
                seen.add(node)
                pending += node.predecessors()
        return False


def _edges(node: Node) -> Iterator[tuple[Value | Node, int]]:
    yield from ((value, slot) for slot, value in enumerate(node.inputs) if value is not None)
    yield from ((before, -1) for before in node.control_inputs)


def _is_pure(node: Node) -> bool:
    if node.is_input or node.is_variable or node.is_net_output:
        return False
    ops = map(op_for, (node, *(inner for graph in node.subgraphs for inner in graph.all_nodes())))
    return not any(op.has_effect or op.aliases for op in ops)

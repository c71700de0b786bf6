"""A graph: its nodes, the order they run in, and who reads what."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ge_builder.error import GeError
from ge_builder.ir.node import CONST_TYPES, INPUT_TYPES, NET_OUTPUT, NET_OUTPUT_PROTO, Node, Value, input_index

__all__ = [
    "CONST_TYPES",
    "INPUT_TYPES",
    "NET_OUTPUT",
    "NET_OUTPUT_PROTO",
    "Graph",
    "UserPasses",
    "input_index",
    "with_ancestors",
]


class Graph:
    """Nodes in creation order. Whoever changes one without an `Editor` calls `edited`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[Node] = []
        self.attrs: dict[str, Any] = {}
        self.id = 0
        """The id from `Session.add_graph`, which appears in the names of dumps."""
        self.loose_subgraphs: list[Graph] = []
        """Subgraphs that no node calls."""
        self.inferred = False
        self.cannot_run = ""
        """Why this graph can only be viewed and checked, if its file left out what running needs."""
        self.folder = ""
        """The folder of the file that this graph was read from; weights' paths are relative to it."""
        self.stored: Any = None
        """What a file held that the other fields don't; only `formats` looks inside."""
        self.user_passes: UserPasses | None = None
        """The user's passes that were registered when the graph was added to a session, if any."""
        self.editor: Any = None
        """The graph's latest `Editor`, while no edit has bypassed it."""
        self._consumers: dict[Value | Node, list[tuple[Node, int]]] | None = None

    def edited(self) -> None:
        self.inferred = False
        self._consumers = self.editor = None

    def append(self, nodes: Iterable[Node]) -> None:
        """Add nodes whose types are inferred."""
        self.nodes += nodes
        self._consumers = self.editor = None

    @property
    def net_output(self) -> Node | None:
        return next((node for node in reversed(self.nodes) if node.is_net_output), None)

    @property
    def inputs(self) -> list[Node]:
        """The Data and RefData nodes, by index."""
        return sorted((node for node in self.nodes if node.is_input), key=input_index)

    @property
    def outputs(self) -> list[Value]:
        """The declared outputs."""
        net_output = self.net_output
        return [] if net_output is None else [value for value in net_output.inputs if value is not None]

    def net_output_of(self, values: Sequence[Value]) -> Node:
        """A new NetOutput node, with the control edges of the present one."""
        node = Node(f"{NET_OUTPUT}_{self.name}", NET_OUTPUT_PROTO, list(values), {}, 0)
        node.input_counts = (len(values),)
        if (old := self.net_output) is not None:
            node.control_inputs = old.control_inputs
        return node

    def set_outputs(self, values: Sequence[Value]) -> None:
        """Make a new NetOutput node the last one, in place of any other."""
        node = self.net_output_of(values)
        if (old := self.net_output) is not None:
            self.nodes.remove(old)
        self.nodes.append(node)
        self._consumers = self.editor = None

    def results(self) -> list[Value]:
        """What a run returns: the declared outputs, or else the operators' outputs that nothing consumes."""
        if outputs := self.outputs:
            return outputs
        loose = [value for node in self.nodes for value in node.outputs if not self.consumers(value)]
        computes = any(not (node.is_start or node.is_net_output) for node in self.nodes)
        return [value for value in loose if not value.node.is_start] if computes else loose

    def declare_results(self) -> None:
        """Make `results` the outputs, here and in each While's condition. Other subgraphs may have none."""
        conditions = [cond for node in self.all_nodes() if node.is_loop for cond in node.subgraphs[:1]]
        for graph in (self, *conditions):
            if not graph.outputs and (results := graph.results()):
                graph.set_outputs(results)

    def consumers(self, of: Value | Node) -> list[tuple[Node, int]]:
        """The nodes and slots that read a value; for a node, those it has a control edge to, with slot -1."""
        return self.uses().get(of, [])

    def uses(self) -> dict[Value | Node, list[tuple[Node, int]]]:
        """The index behind `consumers`, which an editor keeps up to date."""
        if self._consumers is None:
            self._consumers = {}
            for node in self.nodes:
                for slot, value in enumerate(node.inputs):
                    if value is not None:
                        self._consumers.setdefault(value, []).append((node, slot))
                for before in node.control_inputs:
                    self._consumers.setdefault(before, []).append((node, -1))
        return self._consumers

    def subgraphs(self) -> Iterator[Graph]:
        """Every subgraph, nested ones too, depth first."""
        for graph in (*(graph for node in self.nodes for graph in node.subgraphs), *self.loose_subgraphs):
            yield graph
            yield from graph.subgraphs()

    def all_nodes(self) -> Iterator[Node]:
        for graph in (self, *self.subgraphs()):
            yield from graph.nodes

    def ordered(self) -> list[Node]:
        """The nodes in the order they run: creation order, with a node delayed only until its predecessors ran."""
        seen: set[Node] = set()
        for node in self.nodes:
            for value in node.inputs:
                if value is not None and value.node not in seen:
                    return self._sorted()
            if node.control_inputs and not seen.issuperset(node.control_inputs):
                return self._sorted()
            seen.add(node)
        return list(self.nodes)

    def _sorted(self) -> list[Node]:
        waiting = [len(node.predecessors()) for node in self.nodes]
        followers: dict[Node, list[int]] = {}
        for position, node in enumerate(self.nodes):
            for before in node.predecessors():
                followers.setdefault(before, []).append(position)
        ready = [position for position, count in enumerate(waiting) if not count]
        order = []
        while ready:
            order.append(self.nodes[heapq.heappop(ready)])
            for position in followers.get(order[-1], ()):
                waiting[position] -= 1
                if not waiting[position]:
                    heapq.heappush(ready, position)
        if len(order) < len(self.nodes):
            raise GeError(f'graph "{self.name}" has a cycle: {self._cycle(set(order))}; remove one of these edges')
        return order

    def _cycle(self, acyclic: set[Node]) -> str:
        path: dict[Node, int] = {}
        node = next(node for node in self.nodes if node not in acyclic)
        while node not in path:
            path[node] = len(path)
            node = next(before for before in node.predecessors() if before not in acyclic)
        labels = [member.label for member in (node, *reversed(list(path)[path[node] :]))]
        return " -> ".join(labels if len(labels) <= 9 else [*labels[:4], "...", *labels[-4:]])

    def copy(self) -> Graph:
        """A snapshot of the structure that shares the weights."""
        graph = Graph(self.name)
        graph.attrs, graph.id, graph.inferred = dict(self.attrs), self.id, self.inferred
        graph.cannot_run, graph.folder, graph.stored = self.cannot_run, self.folder, self.stored
        graph.user_passes = self.user_passes
        graph.loose_subgraphs = [loose.copy() for loose in self.loose_subgraphs]
        twins = {node: node.copy() for node in self.nodes}
        for twin in twins.values():
            twin.inputs = [value and twins[value.node].outputs[value.index] for value in twin.inputs]
            if twin.control_inputs:
                twin.control_inputs = [twins[before] for before in twin.control_inputs]
        graph.nodes = list(twins.values())
        return graph


UserPasses: TypeAlias = Callable[[Graph], Iterator[str]]
"""Edits a graph stage by stage, and yields the name of each stage's dump."""


def with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found = set(nodes)
    pending = list(found)
    while pending:
        for before in pending.pop().predecessors():
            if before not in found:
                found.add(before)
                pending.append(before)
    return found

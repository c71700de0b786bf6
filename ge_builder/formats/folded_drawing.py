"""A large graph as an ONNX model for Netron to draw: a page for each scope, in which inner scopes are boxes that open.

Weights, and values that all layers share, are rows in the nodes that read them, so they need no lines. The page that
`view` serves shows names in place of types. Netron then labels an edge with the first line of its value's name, and a
long input or output with what follows the last slash.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
from onnx import helper

from ge_builder._text import printable
from ge_builder.formats.conventions import members, storable, subgraph_roles
from ge_builder.formats.drawing import attribute, serialised, shown_attrs, typed
from ge_builder.formats.folding import Item, Repeat, Scope, fold, nodes_of, select, walk
from ge_builder.formats.listing import named_inputs, operand_text, reference, repeat_line
from ge_builder.formats.onnx_writer import ELEMENT_TYPES
from ge_builder.formats.structure import is_operand, setting
from ge_builder.formats.summary import Summary, bytes_of
from ge_builder.ir import Graph, Node, Value
from ge_builder.ops.registry import op_for

BOX, COLLECTIVE, CULPRIT = "▣", "⇄", "✗"
"""A title starts with one of these, and the page colours it by that."""
_LONGEST_TITLE = 21
"""Netron cuts the middle out of a longer one."""
_TALLEST = 8
"""How many nodes, one below the other, fit a screen."""
_MOST_ITEMS = 64
_MOST_LINES = 3
"""A shared value with more readers on a page has no lines there."""


@dataclass(frozen=True)
class Notes:
    """What a proof says about the graph that is drawn."""

    splits: Mapping[str, str] = field(default_factory=dict)
    """How each value is held, by its name."""
    culprit: str | None = None
    """The name of the node that the proof stopped at."""
    verdict: str = ""


def folded_drawing(root: Graph, scope: str | None = None, notes: Notes | None = None) -> bytes:
    graphs = members(root)
    graph, nodes = (root, root.nodes) if scope is None else next(iter(select(graphs, scope).items()))
    drawer = _Drawer(graph, (notes if graph is root else None) or Notes(), itertools.count())
    tree = drawer.tree if scope is None else fold(graph, nodes, drawer.mark)
    while len(tree.items) == 1 and isinstance(tree.items[0], Scope):
        tree = tree.items[0]
    return serialised(drawer.page(tree.name or scope or graph.name, tree.items, is_overview=scope is None))


class _Drawer:
    """Makes the pages of one graph."""

    def __init__(self, graph: Graph, notes: Notes, numbers: Iterator[int]) -> None:
        self.graph, self.notes, self.numbers = graph, notes, numbers
        self.results = dict.fromkeys(graph.results())
        blamed = [node for node in graph.nodes if node.name == notes.culprit]
        readers = [x for node in blamed if is_operand(node) for x, _ in graph.consumers(node.outputs[0])]
        self.culprits = {*blamed, *readers}
        self.tree = fold(graph, None, self.mark)
        self.shared: set[Value] = set()
        """The values that several layers read, such as a rotary table or a mask."""
        for repeat in (item for item in walk(self.tree) if isinstance(item, Repeat)):
            reads = Counter(value for scope in repeat.scopes for value in _reads(scope))
            self.shared |= {value for value, count in reads.items() if count > 1}

    def mark(self, node: Node) -> tuple[object, ...]:
        return node in self.culprits, *(self.notes.splits.get(x.name) for x in (*node.inputs, *node.outputs) if x)

    def page(self, name: str, items: Sequence[Item], is_overview: bool = False) -> onnx.GraphProto:
        page = _Page(self, name, _in_chunks(self._opened(items, is_overview))).drawn()
        for loose in self.graph.loose_subgraphs if is_overview else ():  # GE's ge_onnx does not say who calls them
            host = page.node.add(op_type="subgraph", domain="ge", name=f"{BOX} subgraph")
            host.attribute.append(self.subgraph("open", loose))
        return page

    def subgraph(self, role: str, graph: Graph) -> onnx.AttributeProto:
        drawer = _Drawer(graph, Notes(), self.numbers)
        return helper.make_attribute(role, drawer.page(graph.name, drawer.tree.items, is_overview=True))

    def _opened(self, items: Sequence[Item], is_overview: bool) -> list[Item]:
        """The items, with their nodes in place of scopes that only wrap, hold the culprit, or fit on the page."""
        total = sum(len(nodes_of(item)) for item in items)

        def unwrapped(item: Item) -> list[Item]:
            if not isinstance(item, Scope):
                return [item]
            holds_layers = 2 * len(item.nodes) > total and any(isinstance(x, Repeat) for x in walk(item))
            is_thin = len(item.items) == 1 or (len(item.nodes) <= 3 and _height(item.items) == 1)
            is_wrapper = is_thin or (is_overview and holds_layers)
            return [x for inner in item.items for x in unwrapped(inner)] if is_wrapper else [item]

        shown = [x for item in items for x in unwrapped(item)]
        if is_overview and any(isinstance(item, Repeat) for item in shown) and not self.culprits:
            return shown
        kept: set[Item] = set()
        while len(shown) < _MOST_ITEMS and (closed := [x for x in shown if isinstance(x, Scope) and x not in kept]):
            scope = min(closed, key=lambda x: (self.culprits.isdisjoint(x.nodes), len(x.nodes)))
            at = shown.index(scope)
            wider = [*shown[:at], *(x for inner in scope.items for x in unwrapped(inner)), *shown[at + 1 :]]
            if _height(wider) <= _TALLEST or not self.culprits.isdisjoint(scope.nodes):
                shown = wider
            kept.add(scope)
        return shown


def _reads(item: Item) -> list[Value]:
    """The values that an item takes from outside, other than constants and variables."""
    inside = set(nodes := nodes_of(item))
    values = (x for node in nodes for x in node.inputs if x and x.node not in inside and not is_operand(x.node))
    return list(dict.fromkeys(values))


def _short(name: str, count: int = 1) -> str:
    """The last `count` parts of a dotted name. A number is not a part of its own."""
    return ".".join(re.split(r"\.(?!\d)", name)[-count:])


def _height(items: Sequence[Item]) -> int:
    level: dict[Node, int] = {}
    for item in items:
        level |= dict.fromkeys(nodes_of(item), 1 + max((level.get(x.node, 0) for x in _reads(item)), default=0))
    return max(level.values(), default=0)


def _in_chunks(items: list[Item]) -> list[Item]:
    """Too many items for one layout, as boxes of those that follow each other."""
    if len(items) <= _MOST_ITEMS:
        return items
    size = max(_MOST_ITEMS // 2, -(-len(items) // _MOST_ITEMS))
    starts = range(0, len(items), size)
    return [Scope(f"part {k + 1} of {len(starts)}", items[start : start + size]) for k, start in enumerate(starts)]


class _Page:
    def __init__(self, drawer: _Drawer, name: str, items: Sequence[Item]) -> None:
        self._drawer, self._name, self._items = drawer, name, items
        self._number = next(drawer.numbers)
        self._result = onnx.GraphProto(name=printable(_short(name).replace(".", " ")))  # Netron cuts a name at a dot
        self._owner = {node: item for item in items for node in nodes_of(item)}
        self._readers = Counter(value for item in items for value in _reads(item))
        self._rows = {x for x in drawer.shared if x.node not in self._owner or self._readers[x] > _MOST_LINES}
        if self._rows.issuperset(self._readers.keys() - {x for node in self._owner for x in node.outputs}):
            # With no other input, as in one of many experts, the shared values are what the page starts from.
            self._rows = {x for x in self._rows if x.node in self._owner}
        self._awaited = {x for node in self._owner for x in node.control_inputs if self._is_apart(x, node)}

    def _is_apart(self, a: Node, b: Node) -> bool:
        return a in self._owner and self._owner[a] is not self._owner[b]

    def drawn(self) -> onnx.GraphProto:
        result, drawer = self._result, self._drawer
        starts = [x for item in self._items if self._is_start(item) for x in nodes_of(item)[0].outputs]
        outer = [x for x in self._readers if x.node not in self._owner and x not in self._rows]
        result.input.extend(map(self._typed, [*starts, *outer]))
        for item in self._items:
            if not self._is_start(item):
                result.node.append(self._node(item) if isinstance(item, Node) else self._box(item))
        for value in (x for node in self._owner for x in node.outputs):
            leaves = any(reader not in self._owner for reader, _ in drawer.graph.consumers(value))
            if value in drawer.results or (value not in starts and (leaves or value in self._rows)):
                result.output.append(self._typed(value))
        return result

    def _is_start(self, item: Item) -> bool:
        is_plain = isinstance(item, Node) and item not in self._drawer.culprits and item not in self._awaited
        return isinstance(item, Node) and is_plain and item.is_start and not item.predecessors()

    def _edge(self, value: Value) -> str:
        shape = "×".join(str(size).replace("-1", "?") for size in value.type.shape) if value.type.ranked else ""
        label = " · ".join(filter(None, (shape, self._drawer.notes.splits.get(value.name))))
        title = value.node.name if value.node.is_start else reference(value).rpartition("/")[2]
        return (
            f"{printable(label)}\npage {self._number}: {printable(value.name):16}/{printable(title).replace('/', '.')}"
        )

    def _typed(self, value: Value) -> onnx.ValueInfoProto:
        return typed(self._edge(value), value.type, f"{value.node.op_type} {value.node.label}")

    def _node(self, node: Node) -> onnx.NodeProto:
        op = op_for(node)
        is_collective = op.communicate is not None or "group" in node.proto.attr
        sign = f"{CULPRIT} " if node in self._drawer.culprits else f"{COLLECTIVE} " if is_collective else ""
        says_type = node.name.startswith(node.op_type) and len(sign + node.name) <= _LONGEST_TITLE
        title = sign + (node.name if says_type or node.is_start else node.op_type)
        result = onnx.NodeProto(name=printable(title), op_type=node.op_type, domain="ge")
        ports: list[str] = []
        extras: list[tuple[str, object]] = [("name", node.name)]
        for port, value in named_inputs(node):
            if is_operand(value.node) and setting(value.node) is not None:
                extras.append((port, operand_text(value)))
            elif is_operand(value.node) or value in self._rows:
                ports.append(self._add_row(result, value, port))
            else:
                ports.append(port)
                result.input.append(self._edge(value))
        if node in self._drawer.culprits:
            extras.append(("proof", self._drawer.notes.verdict))
        result.attribute.extend(attribute(name, value) for name, value in (*extras, *shown_attrs(node)))
        result.attribute.extend(map(self._drawer.subgraph, subgraph_roles(node), node.subgraphs))
        return self._connected(result, node, ports, node.outputs)

    def _add_row(self, reader: onnx.NodeProto, value: Value, port: str) -> str:
        """Make the value a row in its reader, and return the row's label."""
        row = self._result.initializer.add(name=printable(f"{reference(value)} ({next(self._drawer.numbers)})"))
        row.data_type = ELEMENT_TYPES.get(value.type.dtype, 0)
        row.dims.extend(storable(value.type.shape) if value.type.ranked else ())
        reader.input.append(row.name)
        name = reference(value).rpartition("/")[2]
        if is_operand(value.node):
            name = port if name.startswith(value.node.op_type) else _short(self._within(name), 2)
        else:
            name = f"{port} = {name}"
        split = self._drawer.notes.splits.get(value.name, "whole")
        return name if split == "whole" else f"{name} ({split})"

    def _box(self, item: Scope | Repeat) -> onnx.NodeProto:
        first = item.scopes[0] if isinstance(item, Repeat) else item
        sign = BOX if self._drawer.culprits.isdisjoint(item.nodes) else CULPRIT
        name = _short(item.name) + (f" ×{len(item.scopes)}" if isinstance(item, Repeat) else "")
        result = onnx.NodeProto(name=printable(f"{sign} {name}"), op_type="scope", domain="ge")
        ports = []
        for value in _reads(item):
            if value not in self._rows:
                ports.append("input")
                result.input.append(self._edge(value))
        summary = Summary(item.nodes)
        held = {"weights": summary.weights, "caches": summary.caches, "variables": summary.variables}
        facts = {
            "scope": repeat_line(item) if isinstance(item, Repeat) else item.name,
            "operators": ", ".join(f"{count} {op_type}" for op_type, count in summary.operators.most_common()),
            **{kind: str(bytes_of(nodes)) for kind, nodes in held.items() if nodes},
        }
        result.attribute.extend(attribute(name, text) for name, text in facts.items())
        size = bytes_of([*summary.weights, *summary.variables]).rounded
        caption = ", ".join(filter(None, (f"{len(item.nodes)} nodes", size)))
        result.attribute.append(helper.make_attribute(caption, self._drawer.page(first.name, first.items)))
        inside, uses = set(item.nodes), self._drawer.graph.consumers
        leaving = [
            value
            for node in item.nodes
            for value in node.outputs
            if value in self._drawer.results or any(reader not in inside for reader, _ in uses(value))
        ]
        leaving.sort(key=self._drawer.shared.__contains__)  # Netron labels one line between two boxes with the first
        return self._connected(result, item, ports, leaving)

    def _connected(
        self, result: onnx.NodeProto, item: Item, ports: list[str], outputs: Sequence[Value]
    ) -> onnx.NodeProto:
        """The drawn item with its outputs, its control edges and the labels of its inputs."""
        nodes = nodes_of(item)
        waits = dict.fromkeys(x for node in nodes for x in node.control_inputs if self._is_apart(x, node))
        result.input.extend(map(self._control_edge, waits))
        result.output.extend([*map(self._edge, outputs), *(self._control_edge(x) for x in nodes if x in self._awaited)])
        self._result.value_info.extend(map(self._typed, outputs))
        if labels := [printable(label).replace(", ", ",") for label in ports + ["after"] * len(waits)]:
            result.metadata_props.add(key="input_names", value="['" + "', '".join(labels) + "']")
        return result

    def _control_edge(self, node: Node) -> str:
        return f"before\npage {self._number}: {printable(node.name)}"

    def _within(self, name: str) -> str:
        return name.removeprefix(f"{self._name}.")

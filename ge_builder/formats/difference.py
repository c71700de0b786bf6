"""How two graphs differ in structure.

Both graphs' nodes are put in an order that follows from their edges, and paired as the lines of two texts would be.
The edges of each pair are then compared, so graphs with no difference are the same graph under other names.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ge_builder.formats.conventions import members
from ge_builder.formats.folding import pattern, scopes_of, span
from ge_builder.formats.listing import node_line, return_line
from ge_builder.formats.structure import flow_order, is_operand, outline, settings
from ge_builder.formats.summary import Summary
from ge_builder.ir import Graph, Node, Value


class _Change(NamedTuple):
    scope: str
    kind: Hashable
    """The same for the same change in another layer."""
    lines: list[str]


def difference(old: Graph, new: Graph) -> list[str]:
    """The lines that say what changed; none if the graphs have one structure."""
    members(old)
    members(new)
    counts: Counter[str] = Counter()
    lines = list(_Comparison(old, new, counts).lines())
    total = ", ".join(f"{count} {what}" for what, count in counts.items())
    return [*lines, f"nodes: {total}"] if total else lines


class _Comparison:
    def __init__(self, old: Graph, new: Graph, counts: Counter[str]) -> None:
        self._graphs, self._counts = (old, new), counts
        self._old, self._new = _in_order(old), _in_order(new)
        self._scopes = scopes_of(old), scopes_of(new)
        self._kinds = {node: (outline(node), settings(node)) for node in (*self._old, *self._new)}
        self._twins: dict[Node, Node] = {}
        """For a node of the old graph, its node in the new one."""
        self._paired: set[Node] = set()
        self._pair()

    def _pair(self) -> None:
        """Pair what is equal and in the same scope, then what is equal, then what has the same operator."""
        kinds, (old_scopes, new_scopes) = self._kinds, self._scopes
        keys: list[Callable[[Node], Hashable]] = [kinds.__getitem__, lambda node: node.op_type]
        labels, others = set(old_scopes.values()), set(new_scopes.values())
        is_same = [kinds[node] for node in self._old] == [kinds[node] for node in self._new]
        if not is_same and 2 * len(labels & others) > len(labels | others):
            scopes = old_scopes | new_scopes
            keys = [lambda node: (scopes[node], kinds[node]), lambda node: (scopes[node], node.op_type), keys[0]]
        pairs = list(_aligned(self._old, self._new, keys))
        self._twins = {a: b for a, b in pairs if a and b}
        self._paired = set(self._twins.values())
        for node in reversed(self._old):  # a branch that changed its place in the order is found from its reader
            for x, y in zip(node.inputs, self._twins[node].inputs if node in self._twins else (), strict=False):
                is_free = x and y and x.node not in self._twins and y.node not in self._paired
                if x and y and is_free and x.node in kinds and kinds[x.node] == kinds.get(y.node):
                    self._twins[x.node] = y.node
                    self._paired.add(y.node)
        self._rows = [(a, self._twins.get(a) if a else b) for a, b in pairs if a or b not in self._paired]

    def lines(self) -> Iterator[str]:
        groups: dict[Hashable, list[_Change]] = {}
        for change in self._changes():
            groups.setdefault((pattern(change.scope), change.kind), []).append(change)
        for heading, run in itertools.groupby(groups.values(), _heading):
            yield heading
            yield from (line for alike in run for line in alike[0].lines)
        old, new = self._graphs
        ends = old.results(), new.results()
        if len(ends[0]) != len(ends[1]) or not all(map(self._is_same_source, *ends)):
            yield from ("outputs", f"- {return_line(old)}", f"+ {return_line(new)}")
        yield from self._moved_collectives()
        called = [(a.subgraphs, b.subgraphs) for a, b in self._rows if a and b]
        for olds, news in (*called, (old.loose_subgraphs, new.loose_subgraphs)):
            for a, b in itertools.zip_longest(olds, news):
                if a is None or b is None:
                    yield f'{"-" if a else "+"} graph "{(a or b).name}"'
                elif inner := list(_Comparison(a, b, self._counts).lines()):
                    yield from (f'in graph "{b.name}"', *inner)

    def _changes(self) -> Iterator[_Change]:
        for a, b in self._rows:
            is_rewired = bool(a and b and not self._has_same_edges(a, b))
            if a and b and self._kinds[a] == self._kinds[b] and not is_rewired:
                continue
            self._counts["changed" if a and b else "removed" if a else "added"] += 1
            lines = [f"{sign} {node_line(node, inline=True)}" for sign, node in (("-", a), ("+", b)) if node]
            if a and b and self._kinds[a] == self._kinds[b]:
                lines[-1] += "  (other edges)"
            scope = self._scopes[1][b] if b else self._scopes[0][a] if a else ""
            yield _Change(scope, (a and self._kinds[a], b and self._kinds[b], is_rewired), lines)

    def _has_same_edges(self, a: Node, b: Node) -> bool:
        awaited = {self._twins.get(node) for node in a.control_inputs if not is_operand(node)}
        if awaited != {node for node in b.control_inputs if not is_operand(node)}:
            return False
        return all([self._is_same_source(x, y) for x, y in itertools.zip_longest(a.inputs, b.inputs)])  # noqa: C419

    def _is_same_source(self, x: Value | None, y: Value | None) -> bool:
        """Whether two readers read the same thing. An edge from a node that is itself reported counts as the same."""
        if x is None or y is None:
            return x is y
        if is_operand(x.node) and is_operand(y.node):
            if x.node.is_variable and y.node.is_variable and x.node not in self._twins and y.node not in self._paired:
                self._twins[x.node] = y.node  # variables pair up where they are first read
                self._paired.add(y.node)
            return not (x.node.is_variable and y.node.is_variable) or self._twins.get(x.node) is y.node
        if self._twins.get(x.node) is y.node:
            return x.index == y.index
        is_gone = x.node in self._kinds and x.node not in self._twins
        return is_gone or (y.node in self._kinds and y.node not in self._paired)

    def _moved_collectives(self) -> Iterator[str]:
        """The order of collectives matters to the other ranks even where no edge fixes it."""
        old, new = ([x.node for x in Summary(graph.ordered()).collectives] for graph in self._graphs)
        expected = dict.fromkeys(self._twins[node] for node in old if node in self._twins)
        for first, found in zip(expected, dict.fromkeys(node for node in new if node in expected), strict=False):
            if first is not found:
                yield f"the collectives' order differs: {found.label} now runs before {first.label}"
                return


def _heading(alike: Sequence[_Change]) -> str:
    where = span(change.scope for change in alike)
    return f"in {where or 'no scope'}" + (f", {len(alike)} times" if alike[1:] else "")


def _in_order(graph: Graph) -> list[Node]:
    """The inputs, and then the nodes that compute or are results."""
    results = {value.node for value in graph.results()}
    nodes = [node for node in graph.ordered() if not node.is_input and (node in results or not is_operand(node))]
    return [*graph.inputs, *(node for node in flow_order(nodes) if not node.is_net_output)]


def _aligned(
    old: Sequence[Node], new: Sequence[Node], keys: Sequence[Callable[[Node], Hashable]]
) -> Iterator[tuple[Node | None, Node | None]]:
    """Both lists side by side: paired by the first key, and between those pairs by the next."""
    if not (keys and old and new):
        yield from ((node, None) for node in old)
        yield from ((None, node) for node in new)
        return
    i = j = 0
    for k, m in _common(list(map(keys[0], old)), list(map(keys[0], new))):
        yield from _aligned(old[i:k], new[j:m], keys[1:])
        yield old[k], new[m]
        i, j = k + 1, m + 1
    yield from _aligned(old[i:], new[j:], keys[1:])


def _common(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The positions of a longest common subsequence, with a row of the usual table as the bits of one integer.

    `difflib` starts from the longest equal block, and among equal layers that pairs each with the wrong one.
    """
    start = next((k for k, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[start:], b[start:]
    places: dict[Hashable, int] = {}
    for j, item in enumerate(b):
        places[item] = places.get(item, 0) | 1 << j
    rows = [full := (1 << len(b)) - 1]  # a clear bit j: b[j] lengthens the subsequence
    for item in a:
        hits = rows[-1] & places.get(item, 0)
        rows.append(((rows[-1] + hits) | (rows[-1] - hits)) & full)
    pairs, i, j = [], len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            pairs.append((start + i, start + j))
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return [*((k, k) for k in range(start)), *reversed(pairs)]

"""A graph as a tree of scopes, in which equal layers that follow each other are one `Repeat`. It only reads the graph.

Scopes come from the nodes' labels, or else from names such as "encoder/layer_3/MatMul". Where nodes repeat with no
scope around them, each period becomes a scope "block.N". Constants and variables are not in the tree: they count as
part of the nodes that read them.
"""

from __future__ import annotations

import difflib
import heapq
import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ge_builder._text import first_few
from ge_builder.error import InvalidValueError
from ge_builder.formats.structure import flow_order, is_operand, outline, settings
from ge_builder.ir import Graph, Node

LARGE = 150
"""A graph of more nodes is folded."""
_CROWDED = 32
"""Among more items than this, bare nodes are folded too, and so are layers that differ only in their settings."""
_FEWEST_HIDDEN = 8
"""Bare nodes are folded only if that hides this many."""
_DEEPEST = 16
_NUMBER = re.compile(r"(\d+)")


@dataclass(eq=False)
class Scope:
    name: str
    items: list[Item]

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for item in self.items for node in nodes_of(item)]


@dataclass(eq=False)
class Repeat:
    """Two or more scopes of one structure."""

    scopes: list[Scope]
    is_exact: bool
    """False if their attributes or small constants differ."""

    @property
    def name(self) -> str:
        return span(scope.name for scope in self.scopes)

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for scope in self.scopes for node in scope.nodes]


Item: TypeAlias = Node | Scope | Repeat


def nodes_of(item: Item) -> list[Node]:
    return [item] if isinstance(item, Node) else item.nodes


def walk(item: Item) -> Iterator[Scope | Repeat]:
    """The item and every scope and repeat in it, outer ones first."""
    if not isinstance(item, Node):
        yield item
        for inner in item.items if isinstance(item, Scope) else item.scopes:
            yield from walk(inner)


def is_large(graph: Graph) -> bool:
    return sum(1 for _ in graph.all_nodes()) > LARGE


def pattern(name: str) -> str:
    """The name without its numbers, which is the same for the scopes of all layers."""
    return _NUMBER.sub("#", name)


def span(names: Iterable[str]) -> str:
    """Several scopes in few words: "layers.0-39,41.mlp" for those that differ in one number."""
    unique = list(dict.fromkeys(names))
    pieces = [re.split(r"(\d{1,9}(?:-\d{1,9})?)", name) for name in unique]
    columns = list(zip(*pieces, strict=False))
    varying = [k for k, column in enumerate(columns) if len(set(column)) > 1]
    if len(varying) != 1 or varying[0] % 2 == 0 or len(set(map(len, pieces))) > 1:
        return " ... ".join(dict.fromkeys(unique[:1] + unique[-1:]))
    runs: list[list[int]] = []
    for ends in sorted([int(end) for end in text.split("-")] for text in columns[varying[0]]):
        if runs and runs[-1][1] + 1 == ends[0]:
            runs[-1][1] = ends[-1]
        else:
            runs.append([ends[0], ends[-1]])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    numbers = ",".join(texts if len(texts) <= 5 else [*texts[:3], "...", texts[-1]])
    return "".join(numbers if k == varying[0] else piece for k, piece in enumerate(pieces[0]))


def scopes_of(graph: Graph) -> dict[Node, str]:
    """Each node's scope: its label, or in a graph with no labels the folders of its name, joined with dots."""
    if any(node.scope for node in graph.nodes):
        return {node: node.scope for node in graph.nodes}
    return {node: node.name.rpartition("/")[0].strip("/").replace("/", ".") for node in graph.nodes}


def fold(graph: Graph, only: Iterable[Node] | None = None, mark: Callable[[Node], Hashable] | None = None) -> Scope:
    """The tree of a graph with inferred types, or of `only` some nodes. Nodes whose `mark` differs are not alike."""
    chosen = set(graph.nodes if only is None else only)
    nodes = [
        node
        for node in graph.ordered()
        if node in chosen and not node.is_net_output and not (is_operand(node) and _is_read(graph, node))
    ]
    scopes = scopes_of(graph)
    tree = _Folder(scopes, mark).scope("", nodes, 0)
    if len(tree.items) > _CROWDED:
        return min(tree, _Folder(scopes, mark).scope("", flow_order(nodes), 0), key=lambda x: len(x.items))
    return tree


def _is_read(graph: Graph, node: Node) -> bool:
    return any(not reader.is_net_output for reader, _ in graph.consumers(node.outputs[0]))


def select(graphs: Sequence[Graph], name: str) -> dict[Graph, list[Node]]:
    """The nodes of a scope, in each graph that has some. Leading parts of the name may be left out."""
    labels = {graph: scopes_of(graph) for graph in graphs}
    wanted = f".{name.strip('./')}.".replace("/", ".")
    for test in (str.startswith, None, str.__contains__):
        if test is None:  # a name that folding gave
            named = {graph: next((x for x in walk(fold(graph)) if name and x.name == name), None) for graph in graphs}
            found = {graph: item.nodes for graph, item in named.items() if item}
        else:
            found = {
                graph: [
                    node for node, label in scopes.items() if label and test(f".{label}.".replace("/", "."), wanted)
                ]
                for graph, scopes in labels.items()
            }
        if found := {graph: nodes for graph, nodes in found.items() if nodes}:
            return found
    trees = [fold(graph) for graph in graphs]
    outer = [item.name for tree in trees for item in tree.items if not isinstance(item, Node)]
    close = difflib.get_close_matches(name, {item.name for tree in trees for item in walk(tree)} - {""}, 1)
    hint = f'; did you mean "{close[0]}"? It has' if close else "; it has"
    known = first_few(outer, 12, counted=True) or "none, and name_scope gives them"
    raise InvalidValueError(f'graph "{graphs[0].name}" has no scope "{name}"{hint} {known}')


def _path(label: str) -> list[str]:
    """The scopes around a label, outer ones first. A number belongs to the name before it."""
    parts = label.split(".") if label else []
    ends = [k for k in range(1, len(parts) + 1) if k == len(parts) or not parts[k].isdigit()]
    return [".".join(parts[:end]) for end in ends[:_DEEPEST]]


def _sources_first(items: Sequence[Item]) -> list[Item]:
    """The items in their order, each delayed until those that it reads are out. In a circle the earliest goes first."""
    owner = {node: k for k, item in enumerate(items) for node in nodes_of(item)}
    edges = {(owner[x], k) for node, k in owner.items() for x in node.predecessors() if owner.get(x, k) != k}
    if all(source < reader for source, reader in edges):
        return list(items)
    readers: dict[int, list[int]] = {}
    for source, reader in edges:
        readers.setdefault(source, []).append(reader)
    waiting = Counter(reader for _, reader in edges)
    heap = sorted((waiting[k] > 0, k) for k in range(len(items)))
    done: dict[int, None] = {}
    while heap:
        if (k := heapq.heappop(heap)[1]) not in done:
            done[k] = None
            for reader in readers.get(k, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(heap, (False, reader))
    return [items[k] for k in done]


class _Folder:
    def __init__(self, scopes: dict[Node, str], mark: Callable[[Node], Hashable] | None) -> None:
        paths = {label: _path(label) for label in set(scopes.values())}
        self._paths = {node: paths[label] for node, label in scopes.items()}
        self._mark = mark
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[Item, bool], int] = {}
        self._blocks: Counter[str] = Counter()

    def scope(self, name: str, nodes: Sequence[Node], depth: int) -> Scope:
        groups: dict[Node | str, list[Node]] = {}
        for node in nodes:
            path = self._paths[node]
            groups.setdefault(path[depth] if depth < len(path) else node, []).append(node)
        items = [key if isinstance(key, Node) else self.scope(key, own, depth + 1) for key, own in groups.items()]
        return Scope(name, self._folded(name, _sources_first(items)))

    def _folded(self, name: str, items: Sequence[Item]) -> list[Item]:
        blocks = self._blocks.copy()
        folded = self._repeats(name, items, is_exact=True)
        if len(folded) <= _CROWDED:
            return folded
        self._blocks = blocks
        return min(folded, self._repeats(name, items, is_exact=False), key=len)

    def _repeats(self, name: str, items: Sequence[Item], is_exact: bool) -> list[Item]:
        """Fold the stretch that saves most, and then what lies before and after it."""
        kinds = [self._kind(item, is_exact) for item in items]
        stretches, pending = [], [(0, len(items))]
        while pending:
            low, high = pending.pop()
            start, period, length = _longest_repeat(kinds[low:high])
            if length >= period + _FEWEST_HIDDEN or (length and any(isinstance(x, Scope) for x in items[low:high])):
                shift = _narrowest_cut(items[low + start : low + start + length], period)
                start += low + shift
                end = start + (length - shift) // period * period
                pending += [(low, start), (end, high)]
                are_scopes = all(isinstance(item, Scope) for item in items[start:end])
                if are_scopes or (len(items) > _CROWDED and end - start - period >= _FEWEST_HIDDEN):
                    stretches.append((start, period, end))
        folded: list[Item] = []
        done = 0
        for start, period, end in sorted(stretches):
            folded += items[done:start]
            units = [self._unit(name, items[k : k + period]) for k in range(start, end, period)]
            for _, run in itertools.groupby(units, lambda unit: self._kind(unit, is_exact)):
                alike = list(run)
                is_same = len({self._kind(unit, True) for unit in alike}) == 1
                folded.append(Repeat(alike, is_same) if len(alike) > 1 else alike[0])
            done = end
        return [*folded, *items[done:]]

    def _unit(self, parent: str, items: Sequence[Item]) -> Scope:
        """One period as a scope."""
        names = [item.name for item in items if isinstance(item, Scope)]
        if len(items) == 1 and isinstance(items[0], Scope):
            return items[0]
        if len(names) == len(items) and len(set(map(pattern, names))) == 1:
            return Scope(span(names), self._folded(parent, items))
        name = f"{parent}.block.{self._blocks[parent]}".lstrip(".")
        self._blocks[parent] += 1
        return Scope(name, self._folded(name, items))

    def _kind(self, item: Item, is_exact: bool) -> int:
        """A number that is the same for items that are alike."""
        if (item, is_exact) not in self._known:
            key: Hashable
            if isinstance(item, Node):
                inner = tuple(self._wiring(graph.ordered(), is_exact) for graph in item.subgraphs)
                key = outline(item), is_exact and settings(item), self._mark and self._mark(item), inner
            else:
                key = pattern(item.name), self._wiring(item.nodes, is_exact)
            self._known[item, is_exact] = self._numbers.setdefault(key, len(self._numbers))
        return self._known[item, is_exact]

    def _wiring(self, nodes: Sequence[Node], is_exact: bool) -> Hashable:
        place = {node: k for k, node in enumerate(nodes)}
        return tuple(
            (
                self._kind(node, is_exact),
                tuple((place[x.node], x.index) if x and x.node in place else None for x in node.inputs),
                tuple(place[x] for x in node.control_inputs if x in place),
            )
            for node in nodes
        )


def _longest_repeat(kinds: Sequence[int]) -> tuple[int, int, int]:
    """The start, period and length of the periodic stretch whose folding hides most; a length of 0 for none."""
    gaps: Counter[int] = Counter()
    seen: dict[int, list[int]] = {}
    for position, kind in enumerate(kinds):
        earlier = seen.setdefault(kind, [])
        gaps.update(position - other for other in earlier[-8:])
        earlier.append(position)
    best, saved, array = (0, 0, 0), 0, np.array(kinds)
    for period in sorted(gap for gap, _ in gaps.most_common(256) if 2 * gap <= len(kinds)):
        breaks = np.flatnonzero(np.concatenate([[True], array[period:] != array[:-period], [True]]))
        lengths = np.diff(breaks) - 1
        longest = int(lengths.argmax())
        if (hidden := int(lengths[longest]) // period * period) > saved:
            best, saved = (int(breaks[longest]), period, int(lengths[longest]) + period), hidden
    return best


def _narrowest_cut(items: Sequence[Item], period: int) -> int:
    """Where in a periodic stretch to start, so that the fewest values pass from one period to the next."""
    if period == 1 or len(items) < 4 * period:
        return 0
    place = {node: k for k, item in enumerate(items[: 3 * period]) for node in nodes_of(item)}
    last_read = {x: k for node, k in place.items() for x in node.inputs if x and x.node in place}
    crossing = np.zeros(3 * period + 1, int)
    for value, last in last_read.items():
        crossing[place[value.node] + 1 : last + 1] += 1
    spare = len(items) % period
    return min(range(period), key=lambda shift: (crossing[period + shift], shift > spare, -shift))

"""Merge collectives into one transfer, as their `fusion` and `fusion_id` ask.

Calls merge when they agree in operator, dtype and every attribute, none needs another's result, and no other
communication stands between them. As in GE, an all-reduce merges only for "sum" and static shapes. What stands
between the members and uses a result moves behind the merged node; so does every write, to keep the order of a
buffer's reads and writes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

from ge_builder.analysis.state import Buffer, State
from ge_builder.ir import Graph, Kind, Node, Port
from ge_builder.ir.dtypes import COMPUTABLE, to_numpy
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.editing.nodes import make_node
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.families.collective.merged import MEMBERS, Merged
from ge_builder.ops.registry import op_for

_MOST_BYTES = {1: 256 << 10, 2: 500 << 20}
"""By `fusion`. With 1 the choice is ours: past this size, packing the tensors costs more than a transfer saves."""


def fuse_collectives(graph: Graph, state: State) -> None:
    if sum(node in state.effects and "fusion" in node.proto.attr for node in graph.nodes) < 2:
        return
    run = _Run(state)
    for node in graph.ordered():
        run.add(node)
    run.close()
    if run.groups:
        graph.nodes = run.done
        graph.edited()
        editor = Editor(graph)
        for members in run.groups:
            _merge(editor, members)


def _merge(editor: Editor, members: Sequence[Node]) -> None:
    """Replace the members by one node with the first one's name and attributes, and the inputs and outputs of all."""
    first, outputs = members[0], [value for node in members for value in node.outputs]
    x, y = ([Port(name, None, Kind.DYNAMIC)] for name in "xy")
    proto = dataclasses.replace(first.proto, inputs=x, outputs=y)
    attrs = {**first.attrs, MEMBERS: [str(value.node.source or value.node.name) for value in outputs]}
    inputs = [value for node in members for value in node.inputs]
    merged = make_node(first.name, proto, [inputs], attrs, [len(outputs)], first.source, first.scope)
    merged.vetted = True
    for old, new in zip(outputs, merged.outputs, strict=True):
        new.type, new.desc = old.type, old.desc
    with editor.before(first):
        editor.insert(merged)
    editor.replace(members, zip(outputs, merged.outputs, strict=True), [merged])
    editor.rename(merged, first.name)


class _Run:
    """Takes nodes in the order that they run, and holds back the calls that more may join."""

    def __init__(self, state: State) -> None:
        self.done: list[Node] = []
        self.groups: list[list[Node]] = []
        self._state = state
        self._key: Hashable = None
        self._room = 0
        self._members: list[Node] = []
        self._behind: list[Node] = []
        self._held: set[Node] = set()
        self._written: set[Buffer] = set()

    def add(self, node: Node) -> None:
        effect = node in self._state.effects
        if effect and _communicates(node):
            self._add_communication(node)
        elif self._members and (effect or node.subgraphs or node.is_net_output or self._must_wait(node)):
            self._behind.append(node)
            self._held.add(node)
            self._written.update(self._state.writes.get(node, ()))
        else:
            self.done.append(node)

    def _add_communication(self, node: Node) -> None:
        op = op_for(node)
        key = _merge_key(op) if isinstance(op, Collective) and not isinstance(op, Merged) else None
        if key is None:
            self.close()
            self.done.append(node)
            return
        size = sum(max(value.type.size, 0) * to_numpy(value.type.dtype).itemsize for value in node.outputs)
        if key != self._key or size > self._room or self._must_wait(node):
            self.close()
            self._key, self._room = key, _MOST_BYTES[op.fusion]
        self._room -= size
        self._members.append(node)
        self._held.add(node)

    def _must_wait(self, node: Node) -> bool:
        if not self._held.isdisjoint(node.predecessors()):
            return True
        return any(value is not None and self._state.buffer.get(value) in self._written for value in node.inputs)

    def close(self) -> None:
        if len(self._members) > 1:
            self.groups.append(self._members)
        self.done += [*self._members, *self._behind]
        self._key, self._members, self._behind, self._held, self._written = None, [], [], set(), set()


def _communicates(node: Node) -> bool:
    nodes = [node, *(inner for graph in node.subgraphs for inner in graph.all_nodes())]
    return any(op_for(member).communicate is not None for member in nodes)


def _merge_key(op: Collective) -> Hashable:
    """What the members of one transfer share; None for a call that travels alone."""
    types = [value.type for value in op.node.outputs]
    dtypes = {x.dtype for x in types}
    if "fusion" not in op.proto.attr or not op.fusion or len(dtypes) != 1 or not dtypes <= COMPUTABLE:
        return None
    if op.method == "all_reduce" and (op.reduction != "sum" or not types[0].static):
        return None
    return (op.node.op_type, *dtypes, *(getattr(op, name) for name in op.proto.attr))

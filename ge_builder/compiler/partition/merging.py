"""One all-reduce in place of several that don't wait for each other, such as those of a query's and a key's norm."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ge_builder.analysis.state import State
from ge_builder.compiler.partition.emit import REASON
from ge_builder.compiler.partition.moves import RankEditor, typed
from ge_builder.compiler.partition.prepare import STAGE
from ge_builder.ir import Graph, Node, sizes


@dataclass(slots=True)
class _Bucket:
    members: list[Node] = field(default_factory=list)
    waiting: set[Node] = field(default_factory=set)
    """The members and all that is made from them, which must wait for the last member's operand."""


def merge_all_reduces(editor: RankEditor, group: str) -> None:
    """The operands lie side by side along their last axis, so they must have as many rows."""
    buckets = [members for members in _buckets(editor.graph, group) if len(members) > 1]
    for members in buckets:
        _merge(editor, members)
    if buckets:
        editor.sort()


def _buckets(graph: Graph, group: str) -> Iterator[list[Node]]:
    """A bucket closes before a write, a read of what is written or a collective would have to wait for it."""
    state, buckets = State(graph), dict[Hashable, _Bucket]()
    written = {buffer for buffers in state.writes.values() for buffer in buffers}
    stages: dict[Node, int] = {}
    for node in graph.nodes:
        before = set(node.predecessors())
        stages[node] = max([node.attrs.get(STAGE, 0), *map(stages.__getitem__, before)])
        for key, bucket in list(buckets.items()):
            if not before.isdisjoint(bucket.waiting):
                bucket.waiting.add(node)
                if (
                    node in state.effects
                    or node.subgraphs
                    or any(x and state.buffer.get(x) in written for x in node.inputs)
                ):
                    yield buckets.pop(key).members
        if node.attrs.get("group") == group and (key := _key(node, stages[node])) is not None:
            bucket = buckets.setdefault(key, _Bucket())
            bucket.members.append(node)
            bucket.waiting.add(node)
    yield from (bucket.members for bucket in buckets.values())


def _key(node: Node, stage: int) -> Hashable | None:
    if node.op_type != "HcomAllReduce" or node.control_inputs or (x := node.inputs[0]) is None:
        return None
    if not x.type.rank or x.type.shape[-1] < 1 or not all(map(sizes.is_expressed, x.type.shape)):
        return None
    rows = tuple(sizes.number_of(size) for size in x.type.shape[:-1] if size != 1)
    return node.attrs["reduction"], stage, x.type.dtype, rows


def _merge(editor: RankEditor, members: Sequence[Node]) -> None:
    last, terms = members[-1], [x for node in members for x in node.inputs if x is not None]
    rows, widths = terms[0].type.shape[:-1], [x.type.shape[-1] for x in terms]
    attrs = {name: last.attrs[name] for name in ("reduction", "group", "fusion", REASON)}
    with editor.before(last) as added:
        joined = editor.call("ConcatV2", [editor.shaped(x, (*rows, x.type.shape[-1])) for x in terms], -1)
        total = editor.call("HcomAllReduce", typed(joined, (*rows, sum(widths))), **attrs)
        parts = editor.node("SplitV", total, widths, -1, num_split=len(widths)).outputs
        results = [editor.shaped(part, x.type.shape) for part, x in zip(parts, terms, strict=True)]
    editor.replace(members, [(node.outputs[0], y) for node, y in zip(members, results, strict=True)], added)

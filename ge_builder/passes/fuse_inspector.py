"""`can_fuse` and `report_fuse`, for passes that move edges themselves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ge_builder.error import GeError
from ge_builder.graph import Node
from ge_builder.graph._arguments import expect
from ge_builder.ops.editing.editor import Editor
from ge_builder.passes._context import PassContext
from ge_builder.passes._regions import obstacle, record_fusion

__all__ = ["FuseCheckResult", "can_fuse", "report_fuse"]


@dataclass(frozen=True)
class FuseCheckResult:
    ok: bool
    reason: str = ""


def can_fuse(nodes: Iterable[Node]) -> FuseCheckResult:
    """Whether one node could stand for these without a cycle, a lost attribute, or a read that moves past a write."""
    views = _views("nodes", nodes)
    reason = _misplaced(views) or obstacle(views[0]._graph, [view._node for view in views])
    return FuseCheckResult(not reason, reason)


def report_fuse(nodes_before: Iterable[Node], nodes_after: Iterable[Node], context: PassContext) -> None:
    """Mark the new nodes with the pass's name and the old nodes' names. Call it before the old ones are removed."""
    before, after = _views("nodes_before", nodes_before), _views("nodes_after", nodes_after)
    name = expect("context", context, PassContext).get_pass_name()
    if reason := _misplaced(before) or _misplaced([*before, *after]):
        raise GeError(f"report_fuse: {reason}")
    record_fusion([view._node for view in before], [view._node for view in after], name)


def _views(name: str, nodes: Iterable[Node]) -> list[Node]:
    return [expect(f"an item of {name}", node, Node) for node in nodes]


def _misplaced(views: list[Node]) -> str:
    if not views:
        return "the list of nodes is empty"
    graph = views[0]._graph
    strangers = (view.name for view in views if view._node not in Editor.of(graph))
    return next((f'{name} is not a node of graph "{graph.name}"' for name in strangers), "")

"""A graph as HTML for a notebook: its summary, and its nodes in scopes that open on a click."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ge_builder import _html
from ge_builder.error import GeError
from ge_builder.formats.folding import Item, Repeat, fold
from ge_builder.formats.listing import collective_rows, held_rows, node_line, repeat_line, return_line
from ge_builder.formats.summary import Summary
from ge_builder.ir import Graph, Node
from ge_builder.ops.inference.infer import ensure_inferred

_MOST_ITEMS = 200
"""Of one scope or table, so that a large graph does not swell the notebook."""


def graph_html(root: Graph) -> str:
    title = _html.heading(f'Graph "{root.name}"', f"of {len(root.nodes)} nodes")
    graphs = [root, *root.subgraphs()]
    for graph in graphs:
        ensure_inferred(graph)
        try:
            graph.ordered()
        except GeError as cycle:  # an edit may leave one for a while
            return _html.page(title, _html.preformatted(str(cycle)))
    summary = Summary(root.all_nodes())
    facts = [
        ("inputs", "\n".join(f"{node.name}: {x.type}" for node in root.inputs[:_MOST_ITEMS] for x in node.outputs)),
        ("outputs", "\n".join(str(value.type) for value in root.results()[:_MOST_ITEMS])),
        *held_rows(summary),
        ("operators", ", ".join(f"{count} {op_type}" for op_type, count in summary.operators.most_common())),
    ]
    rows = collective_rows(summary, is_folded=True)[:_MOST_ITEMS]
    sections = [_html.details(f"collectives: {len(summary.collectives)}", _html.table((), rows))] if rows else []
    sections += [
        _html.details(
            "nodes" if graph is root else f'subgraph "{graph.name}"',
            *_items(fold(graph).items),
            _html.preformatted(return_line(graph)),
        )
        for graph in graphs[:_MOST_ITEMS]
    ]
    return _html.page(title, _html.table((), facts), *sections)


def _items(items: Sequence[Item]) -> Iterator[_html.Markup]:
    for are_nodes, run in itertools.groupby(items[:_MOST_ITEMS], lambda item: isinstance(item, Node)):
        alike = list(run)
        if are_nodes:
            yield _html.preformatted("\n".join(node_line(x, inline=True) for x in alike if isinstance(x, Node)))
        for item in alike:
            if isinstance(item, Repeat):
                yield _html.details(repeat_line(item), *_items(item.scopes[0].items))
            elif not isinstance(item, Node):
                yield _html.details(item.name, *_items(item.items))
    if len(items) > _MOST_ITEMS:
        yield _html.preformatted(f"... and {len(items) - _MOST_ITEMS} more")

"""`check`: compare the ranks' graphs before anything runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ge_builder.analysis.cross_rank.checker import check_graphs
from ge_builder.analysis.cross_rank.report import Report
from ge_builder.error import InvalidValueError
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect_list


def check(graphs: Sequence[Graph], *, groups: Mapping[str, Sequence[int]] | None = None) -> Report:
    """Find where the ranks' collectives would disagree or hang, given `graphs[rank]` for each rank. Computes nothing.

    `groups` maps each sub-group's name to its world ranks; without it, a group holds the ranks that use it. Findings
    are reported, not raised: print the report, assert it, or call its `raise_for_errors`.
    """
    return check_graphs([graph._graph for graph in one_per_rank(graphs)], groups_of(graphs, groups), sums=True)


def groups_of(graphs: object, groups: Mapping[str, Sequence[int]] | None) -> Mapping[str, Sequence[int]] | None:
    """`groups`, or else those that the result of `partition` carries."""
    return getattr(graphs, "groups", None) if groups is None else groups


def one_per_rank(graphs: Any) -> list[Graph]:
    if isinstance(graphs, Sequence) and not isinstance(graphs, str | bytes):
        graphs = list(graphs)
    if not (listed := expect_list("graphs", graphs, Graph)):
        raise InvalidValueError("graphs is empty; pass one graph per rank")
    return list(listed)

"""`create_replacement`."""

from __future__ import annotations

from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect

__all__ = ["create_replacement"]


def create_replacement(graph: Graph) -> Graph:
    """The graph itself, once it is sure to be one."""
    return expect("the replacement graph", graph, Graph)

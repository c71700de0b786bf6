"""A run of every rank without rounding, which keeps all its values."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ge_builder.analysis.cross_rank.checker import state_group_sizes
from ge_builder.analysis.proof.witness import departure
from ge_builder.analysis.unrounded import Unrounded, run_unrounded, wide
from ge_builder.exchange.layout import Members
from ge_builder.formats.constants import constant_array
from ge_builder.formats.variables import share_variable_types
from ge_builder.ir import Array, Graph, Node, TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ir.graph import input_index
from ge_builder.ops.inference.infer import infer_graph

Change: TypeAlias = Callable[[Node, Array], Array]
"""Gives what an input, a constant or a variable is to hold in place of its own array."""


class Run:
    def __init__(
        self, graphs: Sequence[Graph], feeds: Sequence[Sequence[Array]], groups: Members, change: Change | None = None
    ) -> None:
        self.graphs, self.feeds, self.groups = graphs, feeds, groups
        self.walkers = [
            Unrounded(rank, graph, groups, functools.partial(_start, graph, feeds[rank], change))
            for rank, graph in enumerate(graphs)
        ]
        with warnings.catch_warnings(action="ignore"):  # a run in the graphs' own dtypes gives them
            self.outputs = run_unrounded(self.walkers)

    @classmethod
    def of(cls, graphs: Sequence[Graph], feeds: Sequence[Sequence[Array]], groups: Members) -> Run:
        """The graphs must be the caller's own copies: their inputs are declared as they are fed."""
        for graph, own in zip(graphs, feeds, strict=True):
            for node, feed in zip(graph.inputs, own, strict=True):
                node.outputs[0].declare_as(TensorType.of(feed).bare())
            state_group_sizes(graph, groups)
            with warnings.catch_warnings(action="ignore"):
                infer_graph(graph, strict=False)
                share_variable_types([graph])
        return cls(graphs, feeds, groups)

    def again(self, change: Change) -> Run:
        return Run(self.graphs, self.feeds, self.groups, change)

    def starts(self) -> Iterator[tuple[Node, Array]]:
        """Each input, constant and variable, with its first value in its own dtype."""
        for graph, feeds in zip(self.graphs, self.feeds, strict=True):
            inner = (node for node in graph.all_nodes() if node.is_constant or node.is_variable)
            yield from zip(graph.inputs, feeds, strict=True)
            yield from ((node, _first_value(graph, feeds, node)) for node in inner if _has_data(node))

    def is_fed_from(self, whole: Run) -> bool:
        """Whether each input is the one-rank graph's on every rank, or its parts in rank order."""
        if any(len(own) != len(whole.feeds[0]) for own in self.feeds):
            return False
        return all(_are_parts(parts, x) for x, *parts in zip(whole.feeds[0], *self.feeds, strict=True))


def _are_parts(parts: Sequence[Array], whole: Array) -> bool:
    if any(part.ndim != whole.ndim for part in parts):
        return False
    axes = {axis for part in parts for axis, size in enumerate(part.shape) if size != whole.shape[axis]}
    if len(axes) == 1:
        parts = [np.concatenate(parts, axes.pop())]
    return not any(departure(part, whole) for part in parts)


def _has_data(node: Node) -> bool:
    return node.is_file_constant or ((data := node.attrs.get("value")) is not None and data.present)


def _first_value(graph: Graph, feeds: Sequence[Array], node: Node) -> Array:
    if node.is_input:
        return feeds[input_index(node)]
    if not node.is_variable or _has_data(node):
        return constant_array(node, graph.folder)
    if given := next((x for x in graph.all_nodes() if x.is_variable and x.name == node.name and _has_data(x)), None):
        return constant_array(given, graph.folder)
    x = node.outputs[0].type  # it is assigned before it is read
    return np.zeros(x.shape if x.static else (), to_numpy(x.dtype) if x.typed else np.float64)


def _start(graph: Graph, feeds: Sequence[Array], change: Change | None, node: Node) -> Array:
    array = _first_value(graph, feeds, node)
    array = array if change is None else change(node, array)
    widened = wide(array)
    return np.array(array) if widened is array and (node.is_variable or node.is_written_input) else widened

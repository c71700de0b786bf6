"""`quantize`: give a graph's large products integer weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from ge_builder import ir
from ge_builder._source import warn
from ge_builder.compiler.quantization.rewrite import Settings, quantized_graphs
from ge_builder.compiler.quantization.weights import checked_group_size
from ge_builder.error import InvalidValueError
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect_int, expect_list
from ge_builder.session._partition import Partition

Graphs = TypeVar("Graphs", bound=Graph | Sequence[Graph] | Sequence[Partition])


def quantize(
    graph: Graphs,
    mode: str = "int8",
    *,
    group_size: int | None = None,
    min_elements: int = 1024,
    skip: str | Sequence[str] = (),
) -> Graphs:
    """A copy of a graph whose products with large float weights use integer weights, through a board's operators.

    `mode` is "int8" or "int4" for the weights alone, or "w8a8", which also rounds each token's activations to int8.
    `group_size` inputs share a scale: by default 32 for int4, and all of them for int8. A weight stays as it is if it
    has fewer than `min_elements` as a whole, or if one of the shell-style patterns in `skip` matches its name.

    Nothing is read until a run needs it. `graph` may also be a list or a tuple, such as graphs that share variables,
    or what `partition` gives: the result is of the same kind.
    """
    patterns = [skip] if isinstance(skip, str) else list(expect_list("skip", skip, str))
    settings = Settings(mode, checked_group_size(mode, group_size), expect_int("min_elements", min_elements), patterns)
    alone = isinstance(graph, Graph | Partition)
    given: Any = [graph] if alone else graph
    if isinstance(given, list | tuple) and given and all(isinstance(x, Partition) for x in given):
        results: Sequence[Any] = _quantized_partitions(given, settings)
    else:
        graphs = [x._graph for x in expect_list("graph", given, Graph)]
        results = [Graph._view(copy) for copy in _checked(graphs, settings)]
    kind: Any = getattr(given, "_make", tuple if isinstance(given, tuple) else list)
    result: Graphs = results[0] if alone else kind(results)
    return result


def _quantized_partitions(partitions: Sequence[Partition], settings: Settings) -> list[Partition]:
    """A rank's graphs are still built only when they are asked for."""
    _checked([x._job.graphs[x._number] for x in partitions], settings)

    @functools.cache
    def graphs_of(rank: int) -> list[ir.Graph]:
        return quantized_graphs([x[rank]._graph for x in partitions], settings).graphs

    return [x._with(lambda rank, k=k: graphs_of(rank)[k]) for k, x in enumerate(partitions)]  # type: ignore[misc]


def _checked(graphs: Sequence[ir.Graph], settings: Settings) -> list[ir.Graph]:
    if not graphs:
        raise InvalidValueError("there is no graph to quantise; pass one, or a sequence of them")
    copies, products, unmatched = quantized_graphs(graphs, settings)
    if unmatched:
        raise InvalidValueError(
            f"skip has {sorted(unmatched)}, which no product's weight is called; a pattern must match a whole name, "
            'as "*.down_proj.*" does'
        )
    if not products:
        warn(
            f'nothing was quantised: graph "{graphs[0].name}" has no product with a float weight of at least '
            f"{settings.min_elements} elements that is a constant, or a variable with a value that is never written",
            UserWarning,
        )
    return copies

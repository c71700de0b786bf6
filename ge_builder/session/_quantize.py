"""`quantize`: give a graph's large products integer weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from ge_builder._source import warn
from ge_builder.compiler.quantization.rewrite import Settings, quantized_graphs
from ge_builder.compiler.quantization.weights import checked_group_size
from ge_builder.error import InvalidValueError
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect_int, expect_list

Graphs = TypeVar("Graphs", bound=Graph | Sequence[Graph])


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

    Nothing is read until a run needs it. Pass the ranks' graphs, or graphs that share variables, as a sequence: the
    result is one of the same kind.
    """
    patterns = [skip] if isinstance(skip, str) else list(expect_list("skip", skip, str))
    settings = Settings(mode, checked_group_size(mode, group_size), expect_int("min_elements", min_elements), patterns)
    given = [graph] if isinstance(graph, Graph) else expect_list("graph", graph, Graph)
    if not given:
        raise InvalidValueError("there is no graph to quantise; pass one, or a sequence of them")
    copies, count = quantized_graphs([x._graph for x in given], settings)
    if not count:
        warn(
            f'nothing was quantised: graph "{given[0].name}" has no product with a float weight of at least '
            f"{min_elements} elements that is a constant, or a variable with a value that is never written",
            UserWarning,
        )
    results = [Graph._view(copy) for copy in copies]
    like: Any = results[0] if isinstance(graph, Graph) else results
    if isinstance(graph, tuple):
        like = getattr(graph, "_make", tuple)(results)
    result: Graphs = like
    return result

"""`prove`: show that the ranks' graphs compute what the one-rank graph does."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ge_builder.analysis.proof import PROOF_TIMEOUT
from ge_builder.analysis.proof.prover import prove_graphs
from ge_builder.analysis.proof.report import Proof
from ge_builder.error import InvalidValueError
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect, expect_int, wrong_type
from ge_builder.session._check import groups_of, one_per_rank


def prove(
    graph: Graph,
    ranks: Sequence[Graph],
    *,
    groups: Mapping[str, Sequence[int]] | None = None,
    sharded: Mapping[int, int] | None = None,
    inputs: Mapping[int, int] | None = None,
    timeout: float = PROOF_TIMEOUT,
) -> Proof:
    """Prove that `ranks`, one graph per rank, compute what `graph` does, or name the first node that is wrong.

    It needs no weights. `groups` is as for `check`. `sharded` maps the index of an output that the ranks hold in parts
    to its axis. An input is whole on every rank, or split in rank order where its shape shows that; `inputs` maps the
    index of one that is split along a size that varies to that axis. The verdict is returned, not raised. A proof that
    would take over `timeout` seconds is undecided.
    """
    graphs = [rank._graph for rank in one_per_rank(ranks)]
    reference = expect("graph", graph, Graph)._graph
    if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool):
        raise wrong_type("timeout", "a number of seconds", timeout)
    if not timeout > 0:
        raise InvalidValueError(f"timeout is {timeout}; give a number of seconds above 0")
    axes = _axes("sharded", sharded), _axes("inputs", inputs)
    return prove_graphs(reference, graphs, groups_of(ranks, groups), *axes, timeout)


def _axes(name: str, given: Any) -> dict[int, int]:
    if not isinstance(given, Mapping | None):
        raise wrong_type(name, "a dict such as {index: axis}", given)
    return {expect_int(f"a key of {name}", k): expect_int(f"{name}[{k}]", axis) for k, axis in (given or {}).items()}

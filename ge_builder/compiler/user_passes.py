"""A graph as the user's passes leave it. They run before either back end sees it, once for each set of input types."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from ge_builder.formats.stages import Stage, StageDumps
from ge_builder.ir import Graph, TensorType

PASS_PATH = "ASCEND_GE_PY_PASS_PATH"
SWITCHES, SWITCH_FILE = "ge.optimizationSwitch", "ge.fusionSwitchFile"
_MOST_KEPT = 32


class Rewritten:
    """The forms that a graph's `user_passes` give it. With no passes, each is the graph itself."""

    def __init__(self, source: Graph, rank: int | None = None) -> None:
        self._source, self._rank = source, rank
        self._forms: dict[Hashable, Graph] = {}

    def for_types(self, feeds: Sequence[TensorType], variables: Mapping[str, TensorType]) -> Graph:
        if self._source.user_passes is None:
            return self._source
        key = (*feeds, *variables.items())
        if key not in self._forms:
            if len(self._forms) >= _MOST_KEPT:
                del self._forms[next(iter(self._forms))]
            self._forms[key] = self._rewrite(feeds, variables)
        return self._forms[key]

    def _rewrite(self, feeds: Sequence[TensorType], variables: Mapping[str, TensorType]) -> Graph:
        assert self._source.user_passes is not None
        dumps = StageDumps(self._rank)
        dumps.write(Stage.BEGIN, self._source)
        graph = self._source.copy()
        graph.declare_results()
        graph.inferred = False
        for node, fed in zip(graph.inputs, feeds, strict=True):
            node.outputs[0].declare_as(fed)
        for node in graph.all_nodes():
            if node.is_variable and node.name in variables:
                node.outputs[0].declare_as(variables[node.name])
        for stage in self._source.user_passes(graph):
            dumps.write(Stage(stage), graph)
        return graph

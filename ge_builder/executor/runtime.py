"""One session's graphs and variables on one rank of the CPU."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ge_builder._collector import collector_paused
from ge_builder._log import logger
from ge_builder.compiler.pipeline import compile_graph
from ge_builder.compiler.user_passes import Rewritten
from ge_builder.error import OperatorError
from ge_builder.executor.calls import BindRequest
from ge_builder.executor.feeds import (
    checked_inputs,
    compiled_type,
    in_input_order,
    locate,
    require_complete,
    require_named_sizes_agree,
    require_writable,
)
from ge_builder.executor.interpreter import Interpreter, Rank, Running
from ge_builder.executor.numerics import checks_numerics, require_finite
from ge_builder.executor.release import bytes_held, released
from ge_builder.executor.trace import PREPARE, Recorder
from ge_builder.executor.variables import Variables
from ge_builder.ir import Array, Graph, Node, TensorType, Value
from ge_builder.ir.dtypes import from_numpy
from ge_builder.ops.families.collective.base import PlaceIn
from ge_builder.ops.inference.infer import infer_graph
from ge_builder.ops.registry import op_for

T = TypeVar("T")
_MOST_PLANS, _MOST_SHAPES = 32, 4096


class Runtime:
    """The graphs and the variables of one session on one rank. Real ranks and `simulate` both drive it."""

    def __init__(
        self,
        rank: int,
        threads: int,
        place_in: PlaceIn,
        recorder: Recorder | None = None,
        bind_request: BindRequest | None = None,
    ) -> None:
        self.variables = Variables()
        self._rank = Rank(rank, threads, place_in, self.variables, recorder, bind_request)
        self.graphs: dict[int, _AddedGraph] = {}

    def add_graph(self, graph_id: int, graph: Graph) -> None:
        """`graph` is a snapshot that the runtime keeps."""
        inputs = checked_inputs(graph)
        self.graphs[graph_id] = _AddedGraph(self._rank, graph, inputs, self.variables.declare(graph_id, graph))

    def remove_graph(self, graph_id: int) -> None:
        del self.graphs[graph_id]
        self.variables.forget(graph_id)

    def run_graph(
        self, graph_id: int, feeds: Sequence[Array] | Mapping[str, Array], fetch: Sequence[str | Value] = ()
    ) -> Running[list[Array]]:
        """The graph's outputs, then the fetched values."""
        return self.graphs[graph_id].run(feeds, tuple(fetch))


class _AddedGraph:
    """A graph of a session, with its plans for the types that it was fed."""

    def __init__(self, rank: Rank, graph: Graph, inputs: Sequence[Node], variable_names: Sequence[str]) -> None:
        self.graph = graph
        self._plans: dict[Hashable, Interpreter] = {}
        self._rewritten = Rewritten(graph, rank.number)
        self._rank, self._inputs, self._variable_names = rank, inputs, variable_names
        self._written = [index for index, node in enumerate(inputs) if node.is_written_input]
        self._variable_types: dict[str, TensorType] = {}
        self._version = -1
        self._warned = False
        self._by_shapes: dict[Hashable, tuple[Hashable, frozenset[str]]] = {}
        """By the exact types that were fed: the plan's key, and the nodes that must run as NumPy kernels."""

    def __del__(self) -> None:
        size = bytes_held(self.graph, (array for plan in self._plans.values() for array in plan.constants))
        vars(self).clear()
        released(size)

    def run(self, fed: Sequence[Array] | Mapping[str, Array], fetch: tuple[str | Value, ...]) -> Running[list[Array]]:
        require_complete(self.graph)
        feeds = in_input_order(self.graph.name, self._inputs, fed)
        checks = checks_numerics()
        recorder = self._rank.recorder
        start = recorder.start() if recorder else (0, 0)
        interpreter, empty = self._prepare(feeds, fetch, checks)
        if recorder:
            recorder.record(PREPARE, f'prepare "{self.graph.name}"', start)
        if checks:
            for node, feed in zip(self._inputs, feeds, strict=True):
                require_finite(node, [feed], self._rank.number)
        originals = {index: feeds[index] for index in self._written}
        for index, original in originals.items():
            require_writable(self._inputs[index], original)
            feeds[index] = np.asarray(original, order="C")
            # Another input in the same memory keeps the value that it was fed with.
            for other, feed in enumerate(feeds):
                if other not in originals and np.may_share_memory(feed, original):
                    feeds[other] = feed.copy()
        try:
            outputs = yield from interpreter.run(feeds, empty)
        finally:
            if recorder:
                recorder.flush()
        for index, original in originals.items():
            if feeds[index] is not original:
                original[...] = feeds[index]
        return outputs

    def _prepare(
        self, feeds: Sequence[Array], fetch: tuple[str | Value, ...], checks: bool
    ) -> tuple[Interpreter, frozenset[str]]:
        variables = self._rank.variables
        if self._version != variables.version:
            types = {name: variables.type_of(name) for name in self._variable_names}
            if types != self._variable_types:
                self._plans.clear()
                self._by_shapes.clear()
            self._variable_types, self._version = types, variables.version
        exact = (fetch, checks, *[(feed.dtype, feed.shape) for feed in feeds])
        key, empty = self._by_shapes.get(exact, (None, frozenset()))
        if (interpreter := self._plans.get(key)) is None:
            fed = [TensorType(from_numpy(feed.dtype), feed.shape) for feed in feeds]
            require_named_sizes_agree(self._inputs, fed)
            general = tuple(map(compiled_type, self._inputs, fed))
            graph = self._rewritten.for_types(general, self._variable_types)
            places = tuple(locate(graph, wanted) for wanted in fetch)
            empty = self._check_sizes(graph, fed)
            key = (general, places, checks)
            if key not in self._plans:
                _remember(self._plans, key, self._compile(graph, general, places, checks), _MOST_PLANS)
            _remember(self._by_shapes, exact, (key, empty), _MOST_SHAPES)
            interpreter = self._plans[key]
        return interpreter, empty

    def _check_sizes(self, graph: Graph, fed: Sequence[TensorType]) -> frozenset[str]:
        """Raise if these very sizes don't fit; return the names of the nodes that must run as NumPy kernels."""
        try:
            infer_graph(graph, fed, self._variable_types)
            return _nodes_with_empty_tensors(graph)
        except OperatorError:
            if not any(node.subgraphs for node in graph.nodes):
                raise
        # The fault may lie in a branch that these sizes never take. Kernels check each call that does run.
        infer_graph(graph, fed, self._variable_types, strict_branches=False)
        return frozenset(node.name for node in graph.all_nodes())

    @collector_paused()
    def _compile(
        self, graph: Graph, feeds: Sequence[TensorType], fetch: Sequence[tuple[int, int]], checks: bool
    ) -> Interpreter:
        rank, started = self._rank, time.perf_counter()
        unwritten = {name for name in self._variable_names if not rank.variables.has_value(name)}
        plan = compile_graph(
            graph,
            feeds,
            self._variable_types,
            unwritten=unwritten,
            fetch=fetch,
            node_by_node=checks,
            warns=not self._warned,
            rank=rank.number,
        )
        self._warned = True
        interpreter = Interpreter(plan, rank, checks)
        logger.info(
            'compiled graph "%s" for the CPU in %.1f ms: %d steps for inputs (%s)',
            graph.name,
            (time.perf_counter() - started) * 1e3,
            len(plan.steps),
            ", ".join(map(str, feeds)),
        )
        return interpreter


def _nodes_with_empty_tensors(graph: Graph) -> frozenset[str]:
    return frozenset(
        node.name
        for node in graph.all_nodes()
        if any(value is not None and 0 in value.type.shape for value in (*node.inputs, *node.outputs))
        and op_for(node).touches_empty()
    )


def _remember(cache: dict[Hashable, T], key: Hashable, item: T, most: int) -> None:
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = item

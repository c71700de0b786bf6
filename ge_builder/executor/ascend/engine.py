"""The `Job` and the `Engine` of the `ascend` back end."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ge_builder import _log
from ge_builder.compiler.user_passes import Rewritten
from ge_builder.error import UnsupportedError, VariableError
from ge_builder.executor.ascend import graphs
from ge_builder.executor.ascend.board import Board, Loaded
from ge_builder.executor.ascend.cann import Cann, require_movable
from ge_builder.executor.ascend.variables import BoardVariables
from ge_builder.executor.feeds import (
    checked_inputs,
    compiled_type,
    in_input_order,
    locate,
    require_complete,
    require_writable,
)
from ge_builder.executor.numerics import checks_numerics
from ge_builder.executor.options import DEVICE_ID, RANK_ID
from ge_builder.formats import set_identity
from ge_builder.ir import Array, Graph, Node, TensorType, Value


class AscendJob:
    """CANN's GE between `ge_initialize` and `ge_finalize`. Options reach it unchecked: it knows many more."""

    runs = 0

    def __init__(self, options: Mapping[str, str]) -> None:
        self._cann = Cann()
        self._cann.initialize(options)
        self._boards: weakref.WeakSet[Board] = weakref.WeakSet()
        texts = options.get(RANK_ID, ""), options.get(DEVICE_ID, "")
        rank, device_id = (int(text) if text.isdecimal() else None for text in texts)
        _log.configure(rank)
        set_identity(rank, device_id)
        _log.logger.info("initialised CANN's GE; graphs run on the NPU")

    def open_session(self, options: Mapping[str, str]) -> AscendEngine:
        board = Board(self._cann, options)
        self._boards.add(board)
        return AscendEngine(board)

    def skip_run(self, number: int, error: BaseException) -> None:
        """Do nothing: HCCL has no way to tell the other ranks that a run was refused."""

    def close(self) -> None:
        for board in list(self._boards):  # CANN's sessions must end before GE does
            board.close()
        set_identity(None, None)
        self._cann.finalize()


@dataclass
class _Added:
    graph: Graph
    options: Mapping[str, str]
    inputs: list[Node]
    variable_names: list[str]
    rewritten: Rewritten
    warned: bool = False


class AscendEngine:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._variables = BoardVariables(board)
        self._graphs: dict[int, _Added] = {}
        self._lock = threading.RLock()

    def add_graph(self, graph_id: int, graph: Graph, options: Mapping[str, str]) -> None:
        """A graph whose types are all declared goes to CANN now; any other at its first run, which settles them."""
        require_complete(graph)
        with self._lock:
            added = _Added(
                graph, options, checked_inputs(graph), self._variables.declare(graph_id, graph), Rewritten(graph)
            )
            declared = [node.outputs[0].declared for node in added.inputs]
            variables = map(self._variables.type_of, added.variable_names)
            try:
                if all(x.typed and x.ranked for x in declared) and all(map(graphs.is_fixed, variables)):
                    self._load(graph_id, added, declared, ())
            except BaseException:
                self._variables.forget(graph_id)
                raise
            self._graphs[graph_id] = added

    def remove_graph(self, graph_id: int) -> None:
        with self._lock:
            self._board.unload(graph_id)
            self._variables.forget(graph_id)
            del self._graphs[graph_id]

    def _load(self, graph_id: int, added: _Added, feeds: Sequence[TensorType], wanted: Sequence[str | Value]) -> Loaded:
        variables = {name: self._variables.type_of(name) for name in added.variable_names}
        formats = {name: self._variables.format_of(name) for name in added.variable_names}
        graph = added.rewritten.for_types(feeds, variables)
        fetch = [locate(graph, target) for target in wanted]
        request = (*feeds, *fetch, *formats.values())
        loaded = self._board.find(graph_id, (*request, *variables.values()))
        if loaded is None:
            form = graphs.for_board(graph, feeds, variables, formats, fetch, warns=not added.warned)
            added.warned = True
            # Under the types that the variables will have after the run, so that the next run finds it.
            key = (*request, *(variables | form.written).values())
            loaded = self._board.find(graph_id, key) or self._board.load(graph_id, key, form, added.options)
        return loaded

    def run_graph(
        self, graph_id: int, feeds: Sequence[Array] | Mapping[str, Array], fetch: Sequence[str | Value]
    ) -> list[Array]:
        if checks_numerics():
            raise UnsupportedError("GE_BUILDER_CHECK_NUMERICS can't see inside a board; unset it, or use the CPU")
        with self._lock:
            added = self._graphs[graph_id]
            arrays = in_input_order(added.graph.name, added.inputs, feeds)
            types = [_type_for(node, array) for node, array in zip(added.inputs, arrays, strict=True)]
            loaded = self._load(graph_id, added, types, fetch)
            self._require_values(loaded.form)
            self._variables.upload(added.variable_names)
            outputs = self._board.run(loaded, arrays)
            self._variables.note_written(loaded.form.written)
        for index in reversed(loaded.form.written_inputs):
            arrays[index][...] = outputs.pop()
        return outputs

    def communicates(self, graph_id: int) -> bool:
        return True

    def _require_values(self, form: graphs.BoardGraph) -> None:
        for name, reader in form.read_first.items():
            if not self._variables.has_value(name):
                raise VariableError(
                    f'variable "{name}" is read by {reader.label} before any write, and a board would give whatever '
                    "its memory holds. Give it value= in create_variable, assign it, or call Session.set_variable"
                )

    def get_variable(self, name: str) -> Array:
        with self._lock:
            return self._variables.read(name)

    def set_variable(self, name: str, value: Array) -> None:
        with self._lock:
            self._variables.write(name, value)


def _type_for(node: Node, feed: Array) -> TensorType:
    fed = TensorType.of(feed).bare()
    require_movable(f"input {node.label}", fed.dtype)
    if node.is_written_input:
        require_writable(node, feed)
    return compiled_type(node, fed)

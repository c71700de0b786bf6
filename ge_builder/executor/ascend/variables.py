"""A session's variables on a board, where only a graph can write or read one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ge_builder.error import UnsupportedError, VariableError
from ge_builder.executor.ascend import graphs
from ge_builder.executor.ascend.board import Board
from ge_builder.executor.ascend.cann import require_movable
from ge_builder.executor.variables import Variables, no_value
from ge_builder.ir import Array, Format, Graph, Node, TensorData, TensorType
from ge_builder.ir.dtypes import to_numpy

_BATCH_BYTES = 256 << 20
"""Values go up together, because each graph costs a compilation, but not so many that the host holds a whole model."""


class BoardVariables:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._declared = Variables()
        """Holds the graphs' declarations against each other; never a value."""
        self._formats: dict[str, Format] = {}
        """Of every variable that a graph has declared."""
        self._pending: dict[str, TensorData] = {}
        """Values that are still on the host."""
        self._given_by: dict[str, int | None] = {}
        """For each pending initial value, the id of its graph, or None once that is removed."""
        self._on_board: dict[str, TensorType] = {}

    def declare(self, graph_id: int, graph: Graph) -> list[str]:
        """Take in a graph's variables, or raise and take none; return their names."""
        nodes = [node for node in graph.all_nodes() if node.is_variable]
        formats: dict[str, Format] = {}
        for node in nodes:
            held = None if node.name in self._given_by else self._held_type(node.name)
            if held and not node.outputs[0].declared.admits(held):
                raise VariableError(
                    f'variable "{node.name}" is {node.outputs[0].declared} in graph "{graph.name}", but {held} in this '
                    "session; graphs of one session share variables by name, so declare it alike or rename one"
                )
            formats[node.name] = self._agreed_format(graph, node, formats.get(node.name, self.format_of(node.name)))
        names = self._declared.declare(graph_id, graph)
        self._formats |= formats
        for node in nodes:
            initial: TensorData | None = node.attrs.get("value")
            orphaned = self._given_by.get(node.name, graph_id) is None
            if initial is not None and initial.present and (orphaned or not self.has_value(node.name)):
                self._pending[node.name], self._given_by[node.name] = initial, graph_id
        return names

    def _agreed_format(self, graph: Graph, node: Node, known: Format) -> Format:
        """GE keys a variable by its format too, so another one would name other memory. ND is "not declared"."""
        own = node.outputs[0].declare().format
        if own in (known, Format.FORMAT_ND):
            return known
        if known is Format.FORMAT_ND and node.name not in self._on_board:
            return own
        raise VariableError(
            f'variable "{node.name}" has {own.name} in graph "{graph.name}", but {known.name} in this session, and a '
            "board would take them for two variables; give it one format, in a graph that is added before its first use"
        )

    def format_of(self, name: str) -> Format:
        return self._formats.get(name, Format.FORMAT_ND)

    def forget(self, graph_id: int) -> None:
        self._declared.forget(graph_id)
        self._given_by |= {name: None for name, giver in self._given_by.items() if giver == graph_id}

    def has_value(self, name: str) -> bool:
        return name in self._pending or name in self._on_board

    def _held_type(self, name: str) -> TensorType | None:
        return self._pending[name].type.bare() if name in self._pending else self._on_board.get(name)

    def type_of(self, name: str) -> TensorType:
        return self._held_type(name) or self._declared.type_of(name)

    def note_written(self, types: dict[str, TensorType]) -> None:
        self._on_board |= types

    def write(self, name: str, array: Array) -> None:
        """The value waits here for the next run that has the variable, so that many go up in one graph."""
        x = TensorType.of(array).bare()
        require_movable(f'variable "{name}"', x.dtype)
        if name in self._formats and not (declared := self._declared.type_of(name)).admits(x):
            raise VariableError(f'variable "{name}" is {declared}, but set_variable writes {x}')
        if (held := self._on_board.get(name, x)) != x:
            raise UnsupportedError(f'variable "{name}" is {held} on the board, where it can\'t become {x}')
        self._pending[name] = TensorData.of(array.copy())
        self._given_by.pop(name, None)

    def read(self, name: str) -> Array:
        if not self.has_value(name):
            raise no_value(name, {*self._formats, *self._pending})
        self.upload([name])
        variable = self._described(name)
        loaded = self._board.find(None, variable) or self._board.load(None, variable, graphs.reading(*variable), {})
        return self._board.run(loaded, [])[0]

    def upload(self, names: Iterable[str]) -> None:
        """Assign those of these variables whose values are still on the host."""
        for batch in self._batches([name for name in names if name in self._pending]):
            key = tuple(map(self._described, batch))
            values = [array for name in batch if (array := self._pending[name].read()) is not None]
            loaded = self._board.find(None, key) or self._board.load(None, key, graphs.assigning(key), {})
            self._board.run(loaded, values, read=False)
            for name in batch:
                self._on_board[name] = self._pending.pop(name).type.bare()
                self._given_by.pop(name, None)

    def _described(self, name: str) -> tuple[str, TensorType, Format]:
        return name, self.type_of(name), self.format_of(name)

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        total = 0
        for name in names:
            x = self.type_of(name)
            require_movable(f'variable "{name}"', x.dtype)
            size = x.size * to_numpy(x.dtype).itemsize
            if batch and total + size > _BATCH_BYTES:
                yield batch
                batch, total = [], 0
            batch.append(name)
            total += size
        if batch:
            yield batch

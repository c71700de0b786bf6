"""Run graphs with rounding turned off: floats as float64, and quantised activations as the numbers they stand for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ge_builder.analysis.lockstep import QUANTISED, Running, Walker, live_nodes, run_together, scaled_before_rounding
from ge_builder.analysis.low_rank import LowRank, dense, with_low_rank
from ge_builder.analysis.state import Buffer, State
from ge_builder.error import CollectiveMismatch, OperatorError, UnsupportedError
from ge_builder.exchange.layout import Members
from ge_builder.exchange.routes import complete
from ge_builder.exchange.signature import TRANSFERS, Signature, signature_of
from ge_builder.ir import Array, DataType, Graph, Node, TensorType
from ge_builder.ir.dtypes import FLOATING, from_numpy, to_numpy
from ge_builder.ir.graph import input_index
from ge_builder.ops.base import Op
from ge_builder.ops.compute.evaluate import evaluate
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.compute.operands import as_list, common_dtype, widened
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.inference.infer import apply_rule, explained, input_types
from ge_builder.ops.inference.vet import require_runnable

_MOST_PASSES = 100_000


def wide(array: Array) -> Array:
    return array.astype(np.float64, copy=False) if from_numpy(array.dtype) in FLOATING else array


def rounds(op: Op) -> bool:
    """Whether a call must run in its own dtypes: a user's kernel, or one that reads its operand's bits."""
    return isinstance(op, Foreign) or op.node.op_type == "Bitcast"


class Unrounded(Walker[Any]):
    """One rank's run. The graph's types must be inferred, and `starts` gives each input, constant and variable."""

    def __init__(self, rank: int, graph: Graph, groups: Members, starts: Callable[[Node], Any]) -> None:
        super().__init__(rank, graph, groups)
        self._starts = starts
        self._quantises = any(x.type.dtype in QUANTISED for n in graph.all_nodes() for x in n.outputs)
        self._state = State(graph) if any(node.subgraphs for node in graph.nodes) else None
        self._holders: dict[Buffer, Node] = {}
        """For each buffer, the node under which `buffers` has it. A graph shares both with its subgraphs."""

    def start(self, node: Node) -> Any:
        value = self._starts(node)
        return value if isinstance(value, LowRank) else wide(value)

    def run(self, nodes: Sequence[Node] | None = None) -> Running[list[Any]]:
        if self._state is None:
            return (yield from super().run(nodes))
        nodes = live_nodes(self.graph) if nodes is None else nodes
        for node in nodes:
            buffers = [self._state.buffer.get(value) for value in node.outputs]
            if not node.is_start:
                yield from self.step(node, node)
            elif buffers[0] is None:
                self.values[node.outputs[0]] = self.start(node)
            elif buffers[0] not in self._holders:
                self._holders[buffers[0]], self.buffers[node] = node, self.start(node)
            self._aliases |= {x: self._holders[y] for x, y in zip(node.outputs, buffers, strict=True) if y is not None}
        return [self.read(value) for value in self.graph.results()]

    def decomposes(self, op: Op, operands: Sequence[Any]) -> bool:
        """Quantisation is left out where an operator's parts show it."""
        return self._quantises and any(x and x.type.dtype in QUANTISED for x in (*op.node.inputs, *op.node.outputs))

    def compute(self, op: Op, operands: Sequence[Any], at: Node) -> Sequence[Any]:
        node = op.node
        if any(isinstance(x, LowRank) for x in operands):
            result = with_low_rank(op, operands, lambda arrays: self.compute(op, arrays, at))
            if result is not None:
                return [result]
        arrays = [dense(x) for x in operands]
        types = [
            None if x is None else TensorType(x.type.dtype if x.type.typed else from_numpy(y.dtype), y.shape, y)
            for x, y in zip(node.inputs, arrays, strict=True)
        ]
        if rounds(op):
            require_runnable(op, types)
            narrow = [None if x is None else y.astype(to_numpy(x.dtype)) for x, y in zip(types, arrays, strict=True)]
            return [wide(y) for y in evaluate(op, narrow)]
        if op.kernel is None:
            return []
        try:
            results = apply_rule(op, types)
        except (OperatorError, UnsupportedError) as error:
            raise explained(error, node, types) from None
        unrounded = any(
            x and x.dtype not in FLOATING and y.dtype.kind == "f" for x, y in zip(types, arrays, strict=True)
        )
        op.results = [TensorType(DataType.DT_DOUBLE, x.shape) if _stays_float(op, x, unrounded) else x for x in results]
        if op.promotes and (common := common_dtype(op, types))[0]:
            dtype = np.float64 if common[1] in FLOATING or unrounded else to_numpy(common[1])
            arrays = [x.astype(dtype, copy=False) if slot in common[0] else x for slot, x in enumerate(arrays)]
        written = self._written_slots(op)
        arrays = [
            x if x is None else x.copy() if written.get(slot) is False else widened(x) for slot, x in enumerate(arrays)
        ]
        with np.errstate(all="ignore"):
            computed = as_list(op.kernel(*op.operands(arrays)))
            outputs = [
                np.asarray(y).astype(to_numpy(x.dtype), copy=False) for y, x in zip(computed, op.results, strict=True)
            ]
        buffers = [y for x, y in zip(node.inputs, arrays, strict=True) if x in self._aliases and not op.aliases]
        return [y.copy() if any(np.may_share_memory(y, x) for x in buffers) else y for y in outputs]

    def _written_slots(self, op: Op) -> dict[int, bool]:
        """Each slot that the kernel writes to, and whether it may do so in place."""
        slots = op.operands(range(len(op.node.inputs))) if op.aliases else ()
        found = [slots[port] for port in op.aliases.values() if isinstance(slots[port], int)]
        return {slot: op.node.inputs[slot] in self._aliases for slot in found}

    def communicate(self, op: Collective, operands: Sequence[Any], at: Node) -> Running[Sequence[Any]]:
        op.place = self.place(op)
        arrays = [dense(x) for x in operands]
        exchange, answer = op.communicate(*op.operands(arrays)), None
        while True:
            try:
                request = exchange.send(answer)
            except StopIteration as done:
                return [wide(y) for y in as_list(done.value)]
            answer = yield self.arrival(op, (signature_of(request, *op.place), request.data))

    def branch(self, op: Op, operands: Sequence[Any]) -> Running[Sequence[Any]]:
        graphs, kind = op.node.subgraphs, op.node.op_type
        if isinstance(op, Foreign):
            require_runnable(op, input_types(op.node))
        if op.node.is_loop:
            for _ in range(_MOST_PASSES):
                if not _is_true((yield from self._call(graphs[0], operands))[0]):
                    return operands
                operands = yield from self._call(graphs[1], operands)
            raise OperatorError(f"{op.node.label} has not ended after {_MOST_PASSES} passes")
        if kind == "PartitionedCall":
            taken = 0
        elif op.node.is_if:
            taken, operands = int(not _is_true(operands[0])), operands[1:]
        else:
            taken, operands = operands[0].item() if 0 <= operands[0].item() < len(graphs) else -1, operands[1:]
        return (yield from self._call(graphs[taken], operands))[: len(op.node.outputs)]

    def _call(self, graph: Graph, operands: Sequence[Any]) -> Running[list[Any]]:
        def starts(node: Node) -> Any:
            return operands[input_index(node)] if node.is_input else self._starts(node)

        inner = copy.copy(self)
        inner.graph, inner.values, inner._starts = graph, {}, starts
        results = yield from inner.run()
        return [x.copy() if value in self._aliases else x for x, value in zip(results, graph.results(), strict=True)]


class Saturating(Unrounded):
    """Leaves out only the rounding itself, wherever it stands, and keeps every clamp."""

    skips_quantisation = False

    def compute(self, op: Op, operands: Sequence[Any], at: Node) -> Sequence[Any]:
        if op.node.op_type == "Round" or _makes_codes(op.node):
            return [operands[0]]
        return super().compute(op, operands, at)


def quantises_unseen(node: Node) -> bool:
    """Whether the node ends a quantisation that `Unrounded` takes for none, as when a collective stands within it."""
    return _makes_codes(node) and scaled_before_rounding(node) is None


def may_quantise_unseen(nodes: Sequence[Node]) -> bool:
    """Also where codes are rounded and then kept in a wider dtype, beside others that are quantised."""
    has_codes = any(x.type.dtype in QUANTISED for node in nodes for x in node.outputs)
    return any(quantises_unseen(node) or (has_codes and node.op_type == "Round") for node in nodes)


def _makes_codes(node: Node) -> bool:
    x = node.inputs[0] if node.op_type == "Cast" else None
    return x is not None and x.type.dtype in FLOATING and node.outputs[0].type.dtype in (*QUANTISED, DataType.DT_UINT8)


def _stays_float(op: Op, y: TensorType, unrounded: bool) -> bool:
    """An integer result of quantised operands keeps their fractions, unless it is an index or a mask."""
    return y.dtype in FLOATING or (
        unrounded and y.dtype in (*QUANTISED, DataType.DT_INT32) and op.family not in ("reduction", "moe")
    )


def _is_true(x: Array) -> bool:
    return bool(x.size if x.ndim else x)


def _complete(payloads: Sequence[tuple[Signature, Array | None]]) -> Sequence[Any]:
    calls = [call for call, _ in payloads]
    if len({call.count for call in calls}) > 1:
        raise CollectiveMismatch(f"the ranks' {calls[0].operator} at {calls[0].source} differ in size")
    arrays = [data for _, data in payloads if data is not None]
    if calls[0].method in TRANSFERS:
        return [None, arrays[0].reshape(calls[1].shape or ()).copy()]
    return complete(calls, arrays) if arrays else [None] * len(calls)


def run_unrounded(walkers: Sequence[Unrounded], nodes: Sequence[Collection[Node]] | None = None) -> list[list[Array]]:
    """Each rank's outputs. Afterwards each walker's `values` and `buffers` hold the rest."""
    programs = [walker.run(None if nodes is None else list(nodes[rank])) for rank, walker in enumerate(walkers)]
    return [[dense(x) for x in own] for own in run_together(programs, _complete)]

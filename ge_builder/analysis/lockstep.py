"""Walk every rank's graph together, node by node, over values of any kind. Ranks meet at their collectives."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from ge_builder.analysis.state import aliased_slots
from ge_builder.error import Deadlock
from ge_builder.exchange.layout import Members
from ge_builder.ir import DataType, Graph, Node, Proto, Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.families.collective.base import Collective, Place
from ge_builder.ops.families.collective.merged import Merged
from ge_builder.ops.registry import op_for, operators

T = TypeVar("T")
QUANTISED = (DataType.DT_INT8, DataType.DT_INT4)
_LARGEST = dict(zip(QUANTISED, (127, 7), strict=True))
_CLAMPS = {"ClipByValue": (-1, 1), "ClipByValueV2": (-1, 1), "Maximum": (-1,), "Minimum": (1,)}
"""The side that each limit is on."""
_SCALINGS = {"Mul", "Muls", "Div", "RealDiv", "Add", "Sub"}


class Arrival(NamedTuple):
    """One rank at one collective or transfer."""

    key: Hashable
    ranks: Sequence[int]
    """Who takes part, in the group's order; for a transfer, the sender and the receiver."""
    payload: Any


Running: TypeAlias = Generator[Arrival, Any, T]


class Walker(ABC, Generic[T]):
    """One rank's walk. A subclass says what the values are."""

    skips_quantisation = True
    forgets = False
    """Whether a value is dropped after the last node that reads it."""

    def __init__(self, rank: int, graph: Graph, groups: Members) -> None:
        self.rank, self.graph, self.groups = rank, graph, groups
        self.values: dict[Value, T] = {}
        self.buffers: dict[Node, T] = {}
        """What each Variable and RefData input holds now."""
        self._aliases: dict[Value, Node] = {}

    @abstractmethod
    def start(self, node: Node) -> T:
        """The value of an input, a constant or a variable."""

    @abstractmethod
    def compute(self, op: Op, operands: Sequence[T | None], at: Node) -> Sequence[T]:
        """The results of a call. `at` is the user's node, of which the call may be a part."""

    @abstractmethod
    def communicate(self, op: Collective, operands: Sequence[T | None], at: Node) -> Running[Sequence[T]]: ...

    @abstractmethod
    def branch(self, op: Op, operands: Sequence[T | None]) -> Running[Sequence[T]]:
        """The results of a call with subgraphs."""

    @abstractmethod
    def decomposes(self, op: Op, operands: Sequence[T | None]) -> bool: ...

    def unrounded(self, scaled: T, node: Node, at: Node) -> T:
        """The value of a quantised tensor, given the scaled one that was rounded to it."""
        return scaled

    def arrival(self, op: Collective, payload: Any) -> Arrival:
        members = self.groups[op.group]
        if op.method == "send":
            ends = self.rank, members[op.dest_rank]
        elif op.method == "receive":
            ends = members[op.src_rank], self.rank
        else:
            return Arrival(op.group, members, payload)
        return Arrival((op.group, ends, op.sr_tag), ends, payload)

    def place(self, op: Collective) -> Place:
        members = self.groups[op.group]
        return Place(members.index(self.rank), len(members))

    def read(self, value: Value) -> T:
        return self.buffers[self._aliases[value]] if value in self._aliases else self.values[value]

    def run(self, nodes: Sequence[Node] | None = None) -> Running[list[T]]:
        """The graph's outputs. Only `nodes` are computed, by default those that matter."""
        nodes = live_nodes(self.graph) if nodes is None else nodes
        last = _last_reads(nodes) | dict.fromkeys(self.graph.results(), len(nodes)) if self.forgets else {}
        for position, node in enumerate(nodes):
            if not node.is_start:
                yield from self.step(node, node)
                if self.forgets:
                    self.values = {x: held for x, held in self.values.items() if last.get(x, 0) > position}
            elif node.is_variable or node.is_written_input:
                self.buffers[node], self._aliases[node.outputs[0]] = self.start(node), node
            else:
                self.values[node.outputs[0]] = self.start(node)
        return [self.read(value) for value in self.graph.results()]

    def step(self, node: Node, at: Node) -> Running[None]:
        op = op_for(node)
        operands = [value and self.read(value) for value in node.inputs]
        results: Sequence[T] | None = None
        if isinstance(op, Merged):
            results = []
            for member in op.members:
                own = [value and self.read(value) for value in member.node.inputs]
                results += yield from self.communicate(member, own, at)
        elif op.expand is not None:
            results = yield from self._in_parts(op, op.expand, at)
        elif isinstance(op, Collective):
            results = yield from self.communicate(op, operands, at)
        elif node.subgraphs:
            results = yield from self.branch(op, operands)
        elif self.skips_quantisation and (scaled := scaled_before_rounding(node)) is not None:
            kept = self.read(scaled)
            for clamp in _narrow_clamps(node, scaled):
                (kept,) = self.compute(op_for(clamp), [kept, *(x and self.read(x) for x in clamp.inputs[1:])], at)
            results = [self.unrounded(kept, node, at)]
        elif op.decompose is not None and self.decomposes(op, operands):
            results = yield from self._in_parts(op, op.decompose, at)
        if results is None:
            results = self.compute(op, operands, at)
        self.values.update(zip(node.outputs, results, strict=True))
        for output, slot in aliased_slots(op).items():
            if (buffer := self._aliases.get(node.inputs[slot])) is not None:  # type: ignore[arg-type]
                self.buffers[buffer], self._aliases[node.outputs[output]] = results[output], buffer

    def _in_parts(self, op: Op, hook: Callable[..., Any], at: Node) -> Running[list[T] | None]:
        parts = Expansion(op.node)
        op.results = [value.type for value in op.node.outputs]
        if not all(x is None or (x.type.ranked and x.type.typed) for x in op.node.inputs):
            return None
        if (made := hook(parts, *op.operands(op.node.inputs))) is None:
            return None
        for part in parts.nodes:
            if part.is_start:
                self.values[part.outputs[0]] = self.start(part)
            else:
                yield from self.step(part, at)
        return [self.read(value) for value in as_list(made)]


def _last_reads(nodes: Sequence[Node]) -> dict[Value, int]:
    last = {}
    for position, node in enumerate(nodes):
        read = list(node.inputs)
        if (scaled := scaled_before_rounding(node)) is not None:
            read += [scaled, *(x for clamp in _narrow_clamps(node, scaled) for x in clamp.inputs)]
        last.update({x: position for x in read if x is not None})
    return last


def scaled_before_rounding(node: Node) -> Value | None:
    """For the Cast that ends a quantisation, the scaled tensor that was rounded and clamped on the way to it."""
    if node.op_type != "Cast" or node.outputs[0].type.dtype not in QUANTISED:
        return None
    value, rounded = node.inputs[0], False
    while value is not None and value.type.dtype in FLOATING:
        kind = value.node.op_type
        if kind in _SCALINGS:
            return value if rounded else None
        limits = [x for x in value.node.inputs[1:] if x is not None and x.type.value is None]
        if limits or kind not in (*_CLAMPS, "Round", "Cast"):
            return None
        value, rounded = value.node.inputs[0], rounded or kind == "Round"
    return None


def _narrow_clamps(cast: Node, scaled: Value) -> list[Node]:
    """Those on the way from `scaled` that cut off numbers which the dtype could hold. They are no part of rounding."""
    found, value, largest = [], cast.inputs[0], _LARGEST[cast.outputs[0].type.dtype]
    while value is not None and value is not scaled:
        value, *limits = (node := value.node).inputs
        sides = zip(_CLAMPS.get(node.op_type, ()), limits, strict=False)
        if any(x and x.type.value is not None and (side * x.type.value < largest).any() for side, x in sides):
            found.append(node)
    return found[::-1]


def ranks_with_outputs(graphs: Sequence[Graph]) -> list[int]:
    """What a stage of a pipeline leaves unused, such as a norm's statistics, is no output if others declare any."""
    return [rank for rank, graph in enumerate(graphs) if graph.outputs] or list(range(len(graphs)))


@functools.cache
def has_effect(proto: Proto) -> bool:
    kind = operators().get(proto.name)
    return kind is None or bool(kind.aliases or proto.subgraphs) or issubclass(kind, Collective)


def is_transfer(node: Node) -> bool:
    return "sr_tag" in node.proto.attr


def groups_named(node: Node) -> list[str]:
    """The groups that a collective calls, also one that is fused with a computation."""
    return [name for attr, name in node.attrs.items() if attr.startswith("group") and isinstance(name, str)]


def live_nodes(graph: Graph) -> list[Node]:
    """In running order, the nodes that an output, a write or a communication depends on."""
    ends = [value.node for value in graph.results()] + [node for node in graph.nodes if has_effect(node.proto)]
    live = with_ancestors(ends)
    return [node for node in graph.ordered() if node in live and not node.is_net_output]


def written_nodes(graph: Graph) -> list[Node]:
    """The variables and inputs that an operator writes in place."""
    writers = (op_for(node) for node in graph.nodes if has_effect(node.proto) and not node.subgraphs)
    written = (op.node.inputs[slot] for op in writers for slot in aliased_slots(op).values())
    return [x.node for x in written if x is not None and (x.node.is_variable or x.node.is_written_input)]


def run_together(programs: Sequence[Running[T]], complete: Callable[[Sequence[Any]], Sequence[Any]]) -> list[T]:
    """Each program's result. `complete` turns the payloads of those who meet into each one's answer."""
    ready: deque[tuple[int, Any]] = deque((rank, None) for rank in range(len(programs)))
    waiting: dict[Hashable, dict[int, Any]] = {}
    results: dict[int, T] = {}
    while ready:
        rank, answer = ready.popleft()
        try:
            key, ranks, payload = programs[rank].send(answer)
        except StopIteration as done:
            results[rank] = done.value
            continue
        present = waiting.setdefault(key, {})
        present[rank] = payload
        if len(present) == len(ranks):
            del waiting[key]
            ready.extend(zip(ranks, complete([present[member] for member in ranks]), strict=True))
    if waiting:
        raise Deadlock("some ranks wait for a call that others never make; `check` says which")
    return [results[rank] for rank in range(len(programs))]

"""Nodes, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, final

from ge_builder._source import Source
from ge_builder.ir import polynomial, sizes
from ge_builder.ir.dtypes import DataType, Format
from ge_builder.ir.proto import Kind, Port, Proto
from ge_builder.ir.types import UNKNOWN, UNKNOWN_RANK, Shape, TensorType

if TYPE_CHECKING:
    from ge_builder.ir.graph import Graph

T = TypeVar("T")
INPUT_TYPES = frozenset({"Data", "RefData", "AippData", "AnyData"})
CONST_TYPES = frozenset({"Const", "Constant"})
"""The constants that hold their elements in the attribute `value`."""
_CONSTANT_TYPES = CONST_TYPES | {"FileConstant"}
_START_TYPES = INPUT_TYPES | _CONSTANT_TYPES | {"Variable"}
NET_OUTPUT = "NetOutput"
NET_OUTPUT_PROTO = Proto([Port("x", None, Kind.DYNAMIC)], name=NET_OUTPUT)


@dataclass(slots=True)
class Desc:
    """What the user or a file declared about a port. The defaults mean "not declared"."""

    dtype: DataType = DataType.DT_UNDEFINED
    shape: Shape = UNKNOWN_RANK
    format: Format = Format.FORMAT_ND
    origin_shape: Shape | None = None
    origin_format: Format = Format.FORMAT_ND
    attrs: dict[str, Any] = field(default_factory=dict)

    def set_shape(self, shape: Shape, names: Sequence[str] = ()) -> None:
        """Declare the shape. `names` has one for each axis, or "" where its size has none."""
        self.shape = self.origin_shape = shape
        self.attrs.pop(sizes.SIZE_NAMES, None)
        if any(names):
            self.attrs[sizes.SIZE_NAMES] = list(names)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def copy(self) -> Desc:
        return Desc(self.dtype, self.shape, self.format, self.origin_shape, self.origin_format, self.attrs.copy())


@final
class Value:
    """One output of a node."""

    __slots__ = ("desc", "index", "node", "type")

    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        self.index = index
        self.type: TensorType = UNKNOWN
        """The inferred type, which is valid while the graph's `inferred` is set."""
        self.desc: Desc | None = None

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    @property
    def declared(self) -> TensorType:
        desc = self.desc
        if desc is None:
            return UNKNOWN
        if -1 not in desc.shape:
            return desc.type
        if not self.node.is_input:
            return TensorType(desc.dtype, sizes.named(desc.shape, self.name))
        owner, names = f"input_{input_index(self.node)}", desc.attrs.get(sizes.SIZE_NAMES)
        return TensorType(desc.dtype, sizes.named(desc.shape, owner, polynomial.Kind.INPUT, names))

    def declare(self) -> Desc:
        if self.desc is None:
            self.desc = Desc()
        return self.desc

    def declare_as(self, x: TensorType) -> None:
        """Declare this type. The sizes keep their names if the shape is the one that was declared."""
        desc = self.declare()
        desc.dtype = x.dtype
        if desc.shape != x.shape:
            desc.set_shape(sizes.plain(x.shape))


class Node:
    """One operator call. `inputs` has a slot for each port and for each element of a dynamic port."""

    __slots__ = (
        "attrs",
        "control_inputs",
        "input_counts",
        "input_descs",
        "inputs",
        "name",
        "output_counts",
        "outputs",
        "proto",
        "scope",
        "source",
        "stored",
        "subgraphs",
        "vetted",
    )

    def __init__(
        self,
        name: str,
        proto: Proto,
        inputs: list[Value | None],
        attrs: dict[str, Any],
        output_count: int,
        source: Source | None = None,
        scope: str = "",
    ) -> None:
        self.name = name
        self.proto = proto
        self.inputs = inputs
        self.attrs = attrs
        """The stored attributes. An optional one at its default is absent."""
        self.outputs = [Value(self, 0)] if output_count == 1 else [Value(self, k) for k in range(output_count)]
        self.source = source
        self.scope = scope
        self.input_counts: Sequence[int] = ()
        """The length of each dynamic input, in IR order."""
        self.output_counts: Sequence[int] = ()
        self.control_inputs: Sequence[Node] = ()
        self.subgraphs: Sequence[Graph] = ()
        self.input_descs: dict[int, Desc] | None = None
        self.vetted = False
        """Whether the call was already checked against the prototype and the boards' limits."""
        self.stored: Any = None
        """What a file held that the other fields don't; only `formats` looks inside."""

    @property
    def op_type(self) -> str:
        return self.proto.name

    @property
    def is_input(self) -> bool:
        return self.proto.name in INPUT_TYPES

    @property
    def is_written_input(self) -> bool:
        """Whether it is an input that in-place operators write through."""
        return self.proto.name == "RefData"

    @property
    def is_constant(self) -> bool:
        return self.proto.name in _CONSTANT_TYPES

    @property
    def holds_constant(self) -> bool:
        """Whether it is a constant whose elements belong in its attribute `value`."""
        return self.proto.name in CONST_TYPES

    @property
    def is_file_constant(self) -> bool:
        return self.proto.name == "FileConstant"

    @property
    def is_variable(self) -> bool:
        return self.proto.name == "Variable"

    @property
    def is_start(self) -> bool:
        """Whether it computes nothing: an input, a constant or a variable."""
        return self.proto.name in _START_TYPES

    @property
    def is_net_output(self) -> bool:
        return self.proto.name == NET_OUTPUT

    @property
    def is_structural(self) -> bool:
        """Whether there is nothing to run for it: an input, a constant, a variable, NetOutput or NoOp."""
        return self.is_start or self.proto.name in (NET_OUTPUT, "NoOp")

    @property
    def is_assignment(self) -> bool:
        """Whether it overwrites all of its first operand without reading it."""
        return self.proto.name == "Assign"

    @property
    def is_addition(self) -> bool:
        return self.proto.name == "Add"

    @property
    def is_loop(self) -> bool:
        return self.proto.name == "While"

    @property
    def is_if(self) -> bool:
        return self.proto.name == "If"

    @property
    def label(self) -> str:
        """The node as messages name it: `MatMul_4 (layers.7.mlp) at model.py:17`."""
        return self.name + (f" ({self.scope})" if self.scope else "") + (f" at {self.source}" if self.source else "")

    def predecessors(self) -> list[Node]:
        return [*(value.node for value in self.inputs if value is not None), *self.control_inputs]

    def run_after(self, other: Node) -> None:
        """Add a control edge, unless it exists."""
        if other not in self.control_inputs:
            self.control_inputs = [*self.control_inputs, other]

    def by_input_port(self, slots: Sequence[T]) -> Sequence[Any]:
        """Turn one item per input slot into one per port: a tuple for a dynamic port, None for a missing slot."""
        if not self.input_counts and len(slots) == len(self.proto.inputs):
            return slots
        return _by_port(self.proto.inputs, self.input_counts, slots)

    def by_output_port(self, slots: Sequence[T]) -> Sequence[Any]:
        return _by_port(self.proto.outputs, self.output_counts, slots)

    def input_ports(self) -> Sequence[tuple[Port, int | None]]:
        """For each input slot its port and, in a dynamic port, its position."""
        if not self.proto.has_dynamic_input:
            return self.proto.plain_input_slots
        return _slot_ports(self.proto.inputs, self.input_counts)

    def output_ports(self) -> list[tuple[Port, int | None]]:
        return _slot_ports(self.proto.outputs, self.output_counts)

    def declare_input(self, slot: int) -> Desc:
        if self.input_descs is None:
            self.input_descs = {}
        return self.input_descs.setdefault(slot, Desc())

    def copy(self) -> Node:
        """A node with its own attributes, descs and subgraphs, and the same predecessors."""
        node = Node(self.name, self.proto, self.inputs[:], self.attrs.copy(), len(self.outputs))
        node.source, node.scope, node.vetted, node.stored = self.source, self.scope, self.vetted, self.stored
        node.input_counts, node.output_counts = self.input_counts, self.output_counts
        node.control_inputs = self.control_inputs
        if self.subgraphs:
            node.subgraphs = [graph.copy() for graph in self.subgraphs]
        if self.input_descs:
            node.input_descs = {slot: desc.copy() for slot, desc in self.input_descs.items()}
        for old in self.outputs:
            new = node.outputs[old.index]
            new.type, new.desc = old.type, old.desc and old.desc.copy()
        return node


def _by_port(ports: Sequence[Port], counts: Sequence[int], slots: Sequence[T]) -> list[Any]:
    grouped: list[Any] = []
    start, lengths = 0, iter(counts)
    for port in ports:
        if port.kind is Kind.DYNAMIC:
            end = start + next(lengths, 0)
            grouped.append(tuple(slots[start:end]))
            start = end
        else:
            grouped.append(slots[start] if start < len(slots) else None)
            start += 1
    return grouped


def _slot_ports(ports: Sequence[Port], counts: Sequence[int]) -> list[tuple[Port, int | None]]:
    lengths = iter(counts)
    return [(port, k) for port in ports for k in (range(next(lengths, 0)) if port.kind is Kind.DYNAMIC else (None,))]


def input_index(node: Node) -> int:
    index = node.attrs.get("index", 0)
    return index if isinstance(index, int) else -1

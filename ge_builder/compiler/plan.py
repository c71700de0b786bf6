"""A compiled graph: steps that read and write numbered slots. Sub-plans share their parent's slots."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ge_builder.ir import Array, Node, Value
from ge_builder.ops.base import Op


@dataclass(eq=False)
class Step:
    frees: list[int] = field(default_factory=list, kw_only=True)
    """Slots that nothing reads after this step."""


@dataclass(eq=False)
class Segment(Step):
    """A run of pure nodes as one ONNX model. Its inputs and outputs map ONNX names to values."""

    model: bytes
    ops: Sequence[Op]
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    slots: Mapping[Value, int]
    needs_alignment: Sequence[str]
    """The inputs that a reduction reads directly."""

    @property
    def nodes(self) -> list[Node]:
        return [op.node for op in self.ops]


@dataclass(eq=False)
class NodeStep(Step):
    """A step that runs one node."""

    op: Op
    inputs: Sequence[int | None]
    outputs: Sequence[int]

    @property
    def nodes(self) -> list[Node]:
        return [self.op.node]


@dataclass(eq=False)
class Kernel(NodeStep):
    """One node, computed with NumPy."""

    copies: Sequence[int] = ()
    """The operands that are copied first, because the kernel writes to them and they are not buffers."""


@dataclass(eq=False)
class Compiled(NodeStep):
    """One node, computed by a compiled kernel."""

    form: Hashable
    """Equal for steps that have the same launch on operands of the same sizes."""
    is_static: bool


@dataclass(eq=False)
class Store(NodeStep):
    """An Assign that may be the first write to a variable."""

    variable: str


@dataclass(eq=False)
class Communicate(NodeStep):
    """One node that exchanges data with other ranks."""


@dataclass(eq=False)
class RequireWritten(Step):
    variable: str
    slot: int
    reader: Node


@dataclass(eq=False)
class Move(Step):
    """Set all the targets at once; a buffer is copied, because a later write would change it."""

    sources: Sequence[int]
    targets: Sequence[int]
    copied: Sequence[bool]


@dataclass(eq=False)
class Branch(Step):
    """If, Case or PartitionedCall: run one of the blocks."""

    node: Node
    selector: int | None
    blocks: Sequence[Sequence[Step]]


@dataclass(eq=False)
class Loop(Step):
    node: Node
    test: Sequence[Step]
    condition: int
    body: Sequence[Step]


@dataclass(eq=False)
class Plan:
    steps: Sequence[Step]
    initial: list[Array | None]
    """Every slot, with the constants in place."""
    feeds: Sequence[int]
    variables: Mapping[str, int]
    written: frozenset[str]
    """The variables that a step writes to."""
    outputs: Sequence[int]
    copied: Sequence[bool]
    """For each output, whether something else holds the same array."""


def describe_steps(steps: Sequence[Step], prefix: str = "") -> dict[Node, str]:
    """For each node that computes, the number of its step and what runs it."""
    places: dict[Node, str] = {}
    for number, step in enumerate(steps):
        place = f"{prefix}{number}"
        if isinstance(step, Segment):
            places |= {op.node: f"{place}: ONNX Runtime" for op in step.ops}
        elif isinstance(step, NodeStep):
            runner = {Communicate: "communication", Compiled: "compiled kernel"}.get(type(step), "NumPy")
            places[step.op.node] = f"{place}: {runner}"
        elif isinstance(step, Branch | Loop):
            places[step.node] = f"{place}: control flow"
            for index, block in enumerate(step.blocks if isinstance(step, Branch) else (step.test, step.body)):
                places |= describe_steps(block, f"{place}.{index}.")
    return places

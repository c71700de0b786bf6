"""Follow one rank's partial sums from the products that make them to where they end."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ge_builder.analysis.lockstep import ranks_with_outputs
from ge_builder.ir import DataType, Graph, Node, TensorData, Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.origin import Origin, WeightSource
from ge_builder.ops.base import Op
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.indexing.factors import Factoring, Role, factoring
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for

Ranges: TypeAlias = dict[tuple[WeightSource, int], set[tuple[int, int]]]
"""For an axis of a whole weight, the ranges of it that a rank holds."""
_NONLINEAR_FAMILIES = {"norm", "activation", "attention"}
_NONLINEAR = {"Exp", "Log", "Sqrt", "Rsqrt", "Square", "Pow", "Erf", "Sin", "Cos", "Reciprocal", "ArgMaxV2", "TopKV2"}
"""Not those that quantise a tensor, as a partial sum may be before it is sent."""
_MASKINGS = {"MaskedFill", "Select", "SelectV2"}
_KEEP_NUMBERS = {"Cast", "Reshape", "ExpandDims", "Unsqueeze", "StridedSlice", "BroadcastTo"}


class Ground(enum.Enum):
    """Why a value is taken for a partial sum."""

    PART_OF_A_WEIGHT = enum.auto()
    """Its product sums over an axis of a weight, of which other ranks hold the rest."""
    LOOKUP = enum.auto()
    """Likewise for the rows of a table, but the ids of the other ranks are not masked yet."""
    MASKED_LOOKUP = enum.auto()
    PLAIN_ARRAY = enum.auto()
    """Its product takes an array of unknown origin, so only a comparison with other ranks can tell."""


class Partial(NamedTuple):
    product: Node
    weight: int
    """The slot of the product's weight."""
    ground: Ground
    joint: tuple[Node, Value] | None = None
    """The first node that added something else to it, and what it added."""


class End(NamedTuple):
    partial: Partial
    node: Node | None
    """A reduction or a nonlinear operator; None for an output."""


class PartialSums:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._weights = {graph: _weights_of(graph) for graph in dict.fromkeys(graphs)}
        self._ranges = {graph: _ranges_of(weights) for graph, weights in self._weights.items()}
        self._with_outputs = {graphs[rank] for rank in ranks_with_outputs(graphs)}
        self._all: Ranges = defaultdict(set)
        for ranges in self._ranges.values():
            for key, own in ranges.items():
                self._all[key] |= own
        self._rules: dict[Hashable, tuple[Op, Factoring | None]] = {}

    def ends(self, graph: Graph) -> Iterator[End]:
        weights = self._weights[graph]
        partials: dict[Value | None, Partial] = {}
        for node in graph.ordered() if weights else ():
            inputs = node.inputs
            if not partials.keys().isdisjoint(inputs):
                if node.is_net_output:
                    continue
                found = yield from self._through(node, partials)
            else:
                found = None
            if found is None and not weights.keys().isdisjoint(inputs):
                found = self._made_by(node, graph)
            if found is not None:
                partials.update((x, found) for x in node.outputs if x.type.dtype in FLOATING)
        results = graph.results() if partials and graph in self._with_outputs else ()
        outputs = (partials[x] for x in results if x in partials)
        yield from (End(x, None) for x in outputs if x.ground is not Ground.LOOKUP)

    def _rule(self, node: Node) -> tuple[Op, Factoring | None]:
        """Of this call or of one like it."""
        attrs = [x for x in node.attrs.values() if isinstance(x, int | str)]
        types = [x and (x.type.dtype, x.type.rank, _number(x)) for x in node.inputs]
        key = node.op_type, *node.attrs, *attrs, *types
        if key not in self._rules:
            op = op_for(node)
            self._rules[key] = op, factoring(op, input_types(node), [x.type for x in node.outputs])
        return self._rules[key]

    def _made_by(self, node: Node, graph: Graph) -> Partial | None:
        op, found = self._rule(node)
        if found is None or isinstance(op, Collective) or not node.outputs:
            return None
        for slot, value in enumerate(node.inputs):
            if value not in self._weights[graph] or (axes := found.operands[slot]) is None:
                continue
            origin = self._weights[graph][value]
            for axis, pieces in enumerate(axes):
                roles = {found.roles.get(factor) for piece in pieces for factor in piece}
                if origin is None and Role.SUM in roles and found.rule.product and len(axes) == 2:
                    return Partial(node, slot, Ground.PLAIN_ARRAY)
                if origin is not None and roles & {Role.SUM, Role.INDEXED} and self._is_shared(graph, origin, axis):
                    ground = Ground.PART_OF_A_WEIGHT if Role.SUM in roles else Ground.LOOKUP
                    return Partial(node, slot, ground, _joint(node, {}, found.added))
        return None

    def _is_shared(self, graph: Graph, origin: Origin, axis: int) -> bool:
        """Whether this axis of a weight is part of its source's, and another rank holds a part that this one lacks."""
        for piece in origin.pieces[:4]:
            for run in piece.axes[axis][:1]:
                own = self._ranges[graph][piece.source, run.axis]
                theirs = self._all[piece.source, run.axis]
                if any(not any(low <= start < high for low, high in own) for start, _ in theirs):
                    return True
        return False

    def _through(self, node: Node, partials: dict[Value | None, Partial]) -> Generator[End, None, Partial | None]:
        """Yields the partial sums that end at the node, and returns the one that its results are."""
        op, found = self._rule(node)
        own = {slot: partials[x] for slot, x in enumerate(node.inputs) if x in partials}
        slot, first = min(own.items(), key=lambda x: (x[1].ground is Ground.PLAIN_ARRAY, x[1].joint is not None))
        if first.ground is Ground.LOOKUP:
            if node.op_type in _MASKINGS or (node.op_type == "Mul" and _is_mask(node.inputs[1 - slot])):
                return first._replace(ground=Ground.MASKED_LOOKUP)
            return first if found is not None and (found.rule.copies or found.rule.reshapes) else None
        if isinstance(op, Collective):
            yield from (End(x, node) for x in own.values())
            return None
        linear = next((slots for slots in found.linear if slot in slots), None) if found else None
        if found is None or linear is None or len(own.keys() - {*linear, *found.added}) > 0:
            if node.op_type in _MASKINGS or node.op_type == "Cast":
                return first
            if op.family in _NONLINEAR_FAMILIES or node.op_type in _NONLINEAR:
                joint = _joint(node, own, (0, 1) if node.op_type.removeprefix("Inplace").startswith("Add") else ())
                yield End(first._replace(joint=first.joint or joint), node)
            return None
        if first.ground is Ground.PLAIN_ARRAY and found.rule.product and found.rule.reduced:
            return None
        if found.rule.copies or found.rule.reshapes:
            return first
        return first._replace(joint=first.joint or _joint(node, own, [*linear, *found.added]))


def _joint(node: Node, partials: dict[int, Partial], terms: Sequence[int]) -> tuple[Node, Value] | None:
    others = (node.inputs[slot] for slot in terms if slot not in partials or partials[slot].ground is Ground.LOOKUP)
    return next(((node, x) for x in others if x is not None), None)


def _is_mask(value: Value | None) -> bool:
    """Whether it is a tensor of bools as numbers."""
    while value is not None and value.node.op_type in _KEEP_NUMBERS:
        value = value.node.inputs[0]
    return value is not None and value.type.dtype is DataType.DT_BOOL


def _number(value: Value) -> Hashable:
    """A small integer operand may be an axis, on which the rule depends."""
    known = value.type.value
    return known.tobytes() if known is not None and known.size <= 8 and known.dtype.kind == "i" else None


def _weights_of(graph: Graph) -> dict[Value | None, Origin | None]:
    """The constants and variables of two axes or more, with their origins."""
    held = ((node, node.attrs["value"]) for node in graph.nodes if "value" in node.attrs and node.is_start)
    return {node.outputs[0]: data.origin for node, data in held if isinstance(data, TensorData) and len(data.shape) > 1}


def _ranges_of(weights: dict[Value | None, Origin | None]) -> Ranges:
    ranges: Ranges = defaultdict(set)
    for piece in (piece for origin in weights.values() if origin is not None for piece in origin.pieces):
        for axis, part in enumerate(piece.region):
            ranges[piece.source, axis].add((part.start, part.stop))
    return ranges

"""The graphs that are partitioned together, as steps with their rules, and what each value is made from."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ge_builder.analysis.state import aliased_slots
from ge_builder.compiler.partition.experts import BLOCK, Mixture
from ge_builder.compiler.partition.layouts import usual_elements
from ge_builder.compiler.partition.rules import REDUCED, Rule, Rules, factors_of
from ge_builder.ir import DataType, Graph, Node, TensorType, Value, sizes
from ge_builder.ir.dtypes import COMPUTABLE, FLOATING, to_numpy
from ge_builder.ops.base import Op
from ge_builder.ops.registry import op_for


class Nature(enum.IntEnum):
    FIXED = 0
    """Made from constants and weights alone."""
    LIGHT = 1
    """Made from inputs, with no matrix and no state, as a mask is. Any rank can compute it whole."""
    HEAVY = 2


@dataclass(eq=False, slots=True)
class Step:
    """One node that computes. A variable is one value in `operands`, however many graphs declare it."""

    node: Node
    op: Op
    graph: int
    position: int
    operands: list[Value | None]
    rule: Rule | None
    nature: Nature = Nature.FIXED
    written: Mapping[int, int] = field(default_factory=dict)
    """For each result that is written in place, the slot of its operand."""
    matrices: Sequence[tuple[Value, int]] = ()
    """The matrices that it multiplies by or looks up in, each with the slot that it arrives at."""

    @property
    def ports(self) -> list[Value | None]:
        return [*self.operands, *self.node.outputs]


def byte_count(x: TensorType) -> int:
    """The bytes of a tensor, at usual values of the sizes that vary."""
    return usual_elements(x) * item_size(x.dtype)


def item_size(dtype: DataType) -> int:
    return to_numpy(dtype).itemsize if dtype in COMPUTABLE else 1


class Model:
    """Inferred graphs, whose nodes are in the order that they run."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs, self.rules = graphs, Rules()
        self.steps: list[Step] = []
        self.step_of: dict[Node, Step] = {}
        self.variables: dict[str, Value] = {}
        self.uses: dict[Value, list[tuple[Step, int]]] = {}
        """The steps that read a value's elements, each with the slot."""
        self.state: dict[Value, Value] = {}
        """For each value that is written in place, and each alias of it, the variable or the input."""
        self.locked: set[Value] = set()
        """Inputs, and variables that a subgraph or another declaration needs whole."""
        self.weights_in: dict[Value, Sequence[Value]] = {}
        """For a FIXED value, the weights of two or more axes that it is made from."""
        self.matrices: dict[Value, list[tuple[Step, int]]] = {}
        """The weights that are worth splitting, each with the steps that multiply by it or look up in it."""
        self._caches: set[Value] = set()
        self._from_state: set[Value] = set()
        """What is made from a written variable and constants alone."""
        self._sized: set[Value] = set()
        """What is made from sizes and constants alone."""
        for number, graph in enumerate(graphs):
            for node in graph.nodes:
                self._add(number, node)
        inner = (node for graph in graphs for subgraph in graph.subgraphs() for node in subgraph.nodes)
        self.locked.update(self.variables[x.name] for x in inner if x.is_variable and x.name in self.variables)
        self.mixtures = [step for step in self.steps if isinstance(step.op, Mixture)]
        self.expert_weights = {self.value(x) for step in self.mixtures for x in step.node.attrs[BLOCK].stacked}
        for step in self.steps:
            self._classify(step)
        self.vectors = {x for x in self.uses if x.node.is_start and self._is_vector(x)}
        """Weights such as norms' and biases. They count towards a rank's load, and follow the matrices."""

    def value(self, x: Value) -> Value:
        return self.variables[x.node.name] if x.node.is_variable else x

    def _add(self, graph: int, node: Node) -> None:
        if node.is_start:
            value = node.outputs[0]
            if node.is_variable:
                first = self.variables.setdefault(node.name, value)
                if not (value.type.static and value.type == first.type):
                    self.locked.add(first)
            elif node.is_input:
                self.locked.add(value)
            return
        op = Mixture(node) if BLOCK in node.attrs else op_for(node)
        step = Step(node, op, graph, len(self.steps), [x and self.value(x) for x in node.inputs], self.rules.of(op))
        self.steps.append(step)
        self.step_of[node] = step
        for slot, x in enumerate(step.operands):
            if x is not None and not (op.gives_shape and x.type.ranked):
                self.uses.setdefault(x, []).append((step, slot))
        step.written = aliased_slots(op)
        for output, slot in step.written.items():
            if (x := step.operands[slot]) is not None:
                buffer = self.state[node.outputs[output]] = self.state.setdefault(x, x)
                if any(other is not None and other.type.shape not in (x.type.shape, ()) for other in step.operands):
                    self._caches.add(buffer)

    def readers(self, weight: Value) -> list[tuple[Step, int]]:
        """The products of a matrix, or the steps that read any other weight."""
        return self.matrices.get(weight) or self.uses.get(weight, [])

    def takes_positions(self, step: Step) -> bool:
        """Whether a step looks up rows by sizes alone, as the first positions of a table. Few ranks would have any."""
        return step.rule is not None and any(step.operands[k] in self._sized for k in step.rule.found.indexed.values())

    def reads_state(self, step: Step) -> bool:
        return any(x in self.state or x in self._from_state for x in step.operands)

    def nature(self, x: Value) -> Nature:
        if x.node.is_start:
            return Nature.HEAVY if x in self._caches else Nature.LIGHT if x.node.is_input else Nature.FIXED
        return self.step_of[x.node].nature

    def _weights(self, x: Value) -> Sequence[Value]:
        if not x.node.is_start:
            return self.weights_in.get(x, ())
        is_table = x.type.static and sum(size > 1 for size in x.type.shape) > 1 and x.type.dtype is not DataType.DT_BOOL
        return [x] * (is_table and self.nature(x) is Nature.FIXED)

    def _is_vector(self, x: Value) -> bool:
        is_plain = x.type.rank == 1 and x.type.static and x.type.dtype in FLOATING
        return is_plain and self.nature(x) is Nature.FIXED and any(s.nature is Nature.HEAVY for s, _ in self.uses[x])

    def _classify(self, step: Step) -> None:
        node, operands = step.node, [x for x in step.operands if x is not None]
        step.nature = max(map(self.nature, operands), default=Nature.FIXED)
        if step.op.gives_shape and all(map(sizes.is_expressed, operands[0].type.shape)):
            step.nature = Nature.LIGHT
        elif step.written or step.op.has_effect or node.subgraphs or BLOCK in node.attrs or not node.outputs:
            step.nature = Nature.HEAVY
        elif step.nature is Nature.FIXED:
            found = list(dict.fromkeys(weight for x in operands for weight in self._weights(x)))
            self.weights_in.update(dict.fromkeys(step.node.outputs, found))
            self._from_state.update(node.outputs if self.reads_state(step) else ())
        elif matrices := list(self._matrices(step)):
            largest = max(byte_count(weight.type) for weight, _ in matrices)
            # Scales and offsets follow their weight.
            step.matrices = [(weight, slot) for weight, slot in matrices if byte_count(weight.type) * 3 > largest]
            step.nature = Nature.HEAVY
            for weight, slot in step.matrices:
                self.matrices.setdefault(weight, []).append((step, slot))
        if step.op.gives_shape or all(x in self._sized or self.nature(x) is Nature.FIXED for x in operands):
            self._sized.update(node.outputs if step.nature is Nature.LIGHT else ())
        if step.nature is Nature.LIGHT and not step.op.gives_shape and self.reads_state(step):
            step.nature = Nature.HEAVY

    def _matrices(self, step: Step) -> Iterator[tuple[Value, int]]:
        for slot, x in enumerate(step.operands):
            if x is not None and (weights := self._weights(x)) and step.rule is not None:
                roles = {step.rule.found.roles[factor] for factor in factors_of(step.rule.ports[slot])}
                if roles & REDUCED or slot in self._multiplied(step.rule):
                    yield from ((weight, slot) for weight in weights)

    @staticmethod
    def _multiplied(rule: Rule) -> list[int]:
        """The operands that share a factor with another one, which no result has: a product that keeps it whole."""
        kept = {factor for axes in rule.found.results for factor in factors_of(axes)}
        lost = [set(factors_of(axes)) - kept for axes in rule.found.operands]
        return [k for k, own in enumerate(lost) if any(own & other for j, other in enumerate(lost) if j != k)]

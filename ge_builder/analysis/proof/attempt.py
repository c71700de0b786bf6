"""One attempt at the proof: every graph's formulas at one depth, and where the outputs' differ."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ge_builder.analysis.lockstep import QUANTISED, Running, Walker, run_together, scaled_before_rounding
from ge_builder.analysis.proof.algebra import Algebra, Depth
from ge_builder.analysis.proof.atoms import Atom, Leaf
from ge_builder.analysis.proof.calls import Operation, kind_of, shape_of, signature
from ge_builder.analysis.proof.choices import Choices, WeightSite
from ge_builder.analysis.proof.collectives import Collectives, Side
from ge_builder.analysis.proof.frames import differences, same
from ge_builder.analysis.proof.laws import ALWAYS_DECOMPOSED, Laws, number_held
from ge_builder.analysis.proof.lookups import OutOfRange
from ge_builder.analysis.proof.placement import Part, covers, part_of
from ge_builder.analysis.proof.problem import REFERENCE, Problem, require_settled
from ge_builder.analysis.proof.routing import Routes
from ge_builder.analysis.proof.tensors import Block, Tensor, of_blocks, whole
from ge_builder.analysis.proof.terms import Term, Unsupported
from ge_builder.analysis.proof.unknowns import Unknowns
from ge_builder.analysis.proof.values import Held
from ge_builder.analysis.proof.weights import Catalogue, Weights
from ge_builder.error import GeError
from ge_builder.ir import Graph, Node, TensorType
from ge_builder.ir.dtypes import FLOATING, STRUCTURE, to_numpy
from ge_builder.ir.polynomial import Undecidable
from ge_builder.ir.sizes import number_of
from ge_builder.ops.base import Op
from ge_builder.ops.compute.evaluate import evaluate
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.inference.attrs import refusal_of

_WORK_PER_CALL = 24
"""The products that multiplying out may make for each call, on average."""
_MOST_FOLDED = 1 << 22
_LARGEST_TRIANGLE = 1 << 16


class Stuck(NamedTuple):
    """Why the formulas end at a node."""

    rank: int
    node: Node
    error: Exception


class Wrong(NamedTuple):
    """An output or a variable whose formula on a rank is not the one-rank graph's."""

    what: str
    held: Held
    expected: Tensor | None
    """None if the shapes don't fit."""
    reference: Held


class Attempt:
    def __init__(self, problem: Problem, depth: Depth, routed: bool, catalogue: Catalogue, choices: Choices) -> None:
        """With `routed`, rows that are sorted by expert are followed; without, the sort is one more function."""
        self.problem, self.choices = problem, choices
        self.algebra = Algebra(depth, problem.claim.deadline)
        self.laws = Laws(self.algebra)
        self.weights = Weights(self.algebra, catalogue, choices, problem.shared_numbers)
        self.decomposed = problem.used_differently | ALWAYS_DECOMPOSED if depth else ALWAYS_DECOMPOSED
        self.calls = problem.calls
        self.routes = Routes(self.laws, self.calls) if routed else None
        self.unknowns = None if problem.inferred is None else Unknowns(problem.inferred, problem.case)
        self.results: dict[Hashable, Tensor] = {}
        self.reference = _Formulas(self, REFERENCE, problem.reference)
        self.ranks = [_Formulas(self, rank, graph) for rank, graph in enumerate(problem.ranks)]
        self.inputs: dict[Node, Atom] = {}
        self.parts: dict[tuple[int, Node], Part] = {}
        """The part of the one-rank graph's input or variable that each rank's node is."""
        self.at: tuple[int, Node] = REFERENCE, problem.reference.nodes[0]
        self.stuck: Stuck | None = None
        self.wrong: list[Wrong] = []
        try:
            self._run()
        except (Unsupported, Undecidable, OutOfRange, GeError) as error:
            self.stuck = Stuck(*self.at, error)
        self.algebra.deadline = math.inf  # the formulas are read for as long as the proof is kept

    @property
    def proved(self) -> bool:
        return self.stuck is None and not self.wrong

    @property
    def distance(self) -> tuple[int, int]:
        """A rough measure of how much is wrong."""
        cells = (differences(x.held.tensor, x.expected) for x in self.wrong if x.expected is not None)
        terms = sum(len(set(cell.operands[0]) ^ set(cell.operands[1])) for own in cells for cell in own)
        return self.algebra.atoms.foreign_count, terms

    def _run(self) -> None:
        collectives = Collectives(self.laws)
        (expected,) = run_together([self.reference.run(self.problem.live[REFERENCE])], collectives.complete)
        for held in (*expected, *self.reference.buffers.values()):
            held.tensor  # noqa: B018  # its atoms must be the one-rank graph's
        self.algebra.atoms.on_ranks = True
        programs = [walker.run(self.problem.live[walker.label]) for walker in self.ranks]
        outputs = run_together(programs, collectives.complete)
        outputs = [own if self.problem.claim.has_outputs(rank) else [] for rank, own in enumerate(outputs)]
        for index, wanted in enumerate(expected):
            self.wrong += self._wrong_outputs(index, wanted, {k: x[index] for k, x in enumerate(outputs) if x})
        self.wrong += self._wrong_buffers()
        if not self.wrong:
            self._require_covered()

    def _wrong_outputs(self, index: int, wanted: Held, found: dict[int, Held]) -> Iterator[Wrong]:
        shape, shapes = shape_of(wanted.type), {rank: shape_of(held.type) for rank, held in found.items()}
        for rank, held in found.items():
            self.at = rank, held.at
            options = functools.partial(self.problem.output_parts, index, shape, shapes, rank)
            part = self.choices.pick(("output", index, rank), options)
            if part is None:
                require_settled(shape, shapes[rank])
            expected = None if part is None else part_of(wanted.tensor, shape, part)
            if kind_of(held.type.dtype) != kind_of(wanted.type.dtype):
                expected = None
            if expected is None or not same(held.tensor, expected):
                yield Wrong(f"output {index}", held, expected, wanted)

    def _wrong_buffers(self) -> Iterator[Wrong]:
        for walker in self.ranks:
            for node, held in walker.buffers.items():
                twin = self.problem.twins.get((walker.rank, node))
                if twin is not None and (twin in self.problem.written or node in self.problem.written):
                    self.at, part = (walker.rank, held.at), self.parts[walker.rank, node]
                    wanted = self.reference.buffers.get(twin) or self.reference.start(twin)
                    expected = part_of(wanted.tensor, shape_of(wanted.type), part)
                    if not same(held.tensor, expected):
                        yield Wrong(f'"{node.name}" after the run', held, expected, wanted)

    def _require_covered(self) -> None:
        holders: dict[Node, list[Part]] = {}
        for place, part in self.parts.items():
            holders.setdefault(self.problem.twins[place], []).append(part)
        for twin, wanted in self.reference.buffers.items():
            self.at = REFERENCE, twin
            if twin in self.problem.written and not covers(shape_of(wanted.type), holders.get(twin, ())):  # type: ignore[arg-type]
                raise Unsupported("it is written on one rank, and the ranks' variables of that name don't cover it")

    def unknown(self, node: Node) -> Tensor:
        """One of the one-rank graph's inputs or variables."""
        x = node.outputs[0].type
        if not (x.ranked and x.typed):
            raise Unsupported("its shape or dtype is not declared; declare both, with -1 for a size that varies")
        shape = shape_of(x)
        name = f'{"variable" if node.is_variable else "input"} "{node.name}"'
        atom = self.inputs[node] = self.algebra.atoms.named(("input", node), x.rank, Leaf(name, shape, False))
        atom.root = None if x.dtype in FLOATING else atom
        steps = tuple(tuple(int(k == axis) for k in range(x.rank)) for axis in range(x.rank))
        if (key := ("input", node)) not in self.results:
            self.results[key] = whole(shape, (Term(1.0, 0.0, ((atom, 1),), (0,) * x.rank, steps),))
        return self.results[key]


class _Formulas(Walker[Held]):
    def __init__(self, attempt: Attempt, rank: int, graph: Graph) -> None:
        super().__init__(max(rank, 0), graph, attempt.problem.groups_of(rank))
        self.label = rank
        """The rank, or REFERENCE."""
        self._attempt = attempt
        self._divisors = set(filter(None, map(_divisor_of_quantisation, graph.nodes)))

    def start(self, node: Node) -> Held:
        attempt, rank, x = self._attempt, self.label, node.outputs[0].type
        attempt.at, site = (rank, node), WeightSite.of(rank, node)
        if node.is_input or node in attempt.problem.state:
            held = Held(rank, node, x, attempt.unknown(node) if rank == REFERENCE else self._part(node))
            held.site = attempt.problem.site_of(rank, node)
            return held
        if x.value is not None and x.dtype in STRUCTURE:
            return self._constant(node, x, x.value, site)
        held = Held(rank, node, x, functools.partial(attempt.weights.of_node, node, self.graph.folder, site))
        held.site = site
        return held

    def _constant(self, at: Node, x: TensorType, array: object, site: Hashable) -> Held:
        held = Held(self.label, at, x, functools.partial(self._attempt.weights.of_array, array, at.label, site))  # type: ignore[arg-type]
        held.array, held.site = array, site  # type: ignore[assignment]
        return held

    def _part(self, node: Node) -> Tensor:
        attempt, problem = self._attempt, self._attempt.problem
        twin = problem.twins.get((self.rank, node))
        if twin is None:
            kind = "variable" if node.is_variable else "input"
            raise Unsupported(f"the one-rank graph has no such {kind}, so what it holds is not known; name them alike")
        part = attempt.choices.pick(problem.site_of(self.rank, node), lambda: self._parts(node, twin))
        if part is None or kind_of(node.outputs[0].type.dtype) != kind_of(twin.outputs[0].type.dtype):
            raise Unsupported(
                f"{node.outputs[0].type} is no part in rank order of the one-rank graph's {twin.outputs[0].type}"
            )
        attempt.parts[self.rank, node] = part
        shape = shape_of(twin.outputs[0].type)
        if node.is_variable and not problem.start_alike(node, twin, part, self.graph.folder):
            raise Unsupported("its first value is not that part of the one-rank graph's variable")
        if (key := (twin, part)) not in attempt.results:
            attempt.results[key] = part_of(attempt.unknown(twin), shape, part)
        return attempt.results[key]

    def _parts(self, node: Node, twin: Node) -> Iterator[Part]:
        """A variable's first value rules parts out. If it rules out all, the likeliest stays, to be refused."""
        problem = self._attempt.problem
        parts = list(problem.parts(self.rank, node, twin))
        alike = (x for x in parts if not node.is_variable or problem.start_alike(node, twin, x, self.graph.folder))
        return itertools.chain(first, alike) if (first := list(itertools.islice(alike, 1))) else iter(parts[:1])

    def step(self, node: Node, at: Node) -> Running[None]:
        if self._attempt.unknowns is not None:
            self._attempt.at = self.label, at
            self._attempt.unknowns.rename(self.label, node, [x and self.read(x) for x in node.inputs])
        return super().step(node, at)

    def decomposes(self, op: Op, operands: Sequence[Held | None]) -> bool:
        always = (
            op.index_rule is None or op.family == "elementwise" or self._attempt.algebra.depth is Depth.MULTIPLIED_OUT
        )
        return always or op.proto.name in self._attempt.decomposed

    def unrounded(self, scaled: Held, node: Node, at: Node) -> Held:
        value = scaled.tensor if scaled.sorted is None else scaled.sorted
        return Held.routed(self.label, at, node.outputs[0].type, value, [scaled])

    def branch(self, op: Op, operands: Sequence[Held | None]) -> Running[Sequence[Held]]:
        self._attempt.at = self.label, op.node
        raise Unsupported("the proof does not follow control flow")

    def communicate(self, op: Collective, operands: Sequence[Held | None], at: Node) -> Running[Sequence[Held]]:
        self._attempt.at = self.label, at
        if not all(x.type.ranked for x in op.node.outputs):
            raise Unsupported("the shape of its result is not known")
        return (yield self.arrival(op, Side(self.label, op, operands, at)))  # type: ignore[no-any-return]

    def compute(self, op: Op, operands: Sequence[Held | None], at: Node) -> Sequence[Held]:
        attempt, node = self._attempt, op.node
        attempt.at = self.label, at
        attempt.algebra.allow(_WORK_PER_CALL)
        if isinstance(op, Foreign):
            raise Unsupported(f"{node.op_type} is not built in, so nothing is known of what it computes")
        quantises = node in self._divisors or (node is not at and at.outputs[0].type.dtype in QUANTISED)
        if quantises and _replaces_zero(node):
            return [operands[2]]  # type: ignore[list-item]  # a row whose scale is 0 is all zeros, whatever divides it
        if attempt.routes is not None and (routed := attempt.routes.results(op, operands, self.graph)) is not None:
            return [Held.routed(self.label, at, x.type, y, operands) for x, y in zip(node.outputs, routed, strict=True)]
        if (known := self._known(op, operands, at)) is not None:
            return known
        if (mask := self._triangle(op, operands, at)) is not None:
            return [mask]
        key = signature(node)
        if (call := attempt.calls.get(key)) is None:
            if refusal := refusal_of(op):
                raise Unsupported(refusal)
            if not all(x is None or (x.type.ranked and x.type.typed) for x in (*node.inputs, *node.outputs)):
                raise Unsupported("the shape of an operand or a result is not known")
            call = attempt.calls[key] = Operation(op, key)
        results = []
        tensors, indices = attempt.laws.read(call, operands)
        for slot, value in enumerate(node.outputs):
            formula = functools.partial(self._formula, call, tensors, indices, slot)
            held = Held(
                self.label, at, value.type, formula() if len(node.outputs) == 1 else formula, operands, call, slot
            )
            results.append(held)
        return results

    def _formula(self, call: Operation, tensors: Sequence[Tensor | None], indices: object, slot: int) -> Tensor:
        """Ranks that do the same to the same formulas share the work."""
        key = call, slot, *tensors, None if indices is None else indices.tobytes()  # type: ignore[attr-defined]
        if (found := self._attempt.results.get(key)) is None:
            found = self._attempt.results[key] = self._attempt.laws.apply(call, tensors, slot, indices)  # type: ignore[arg-type]
        return found

    def _known(self, op: Op, operands: Sequence[Held | None], at: Node) -> list[Held] | None:
        """The results of a call on indices and masks alone, or on sizes."""
        types = [value.type for value in op.node.outputs]
        if not all(x.dtype in STRUCTURE for x in types) or op.aliases:
            return None
        if all(x.value is not None for x in types):
            arrays = [x.value for x in types]
        elif all(x.partial is not None and None not in (x.elements or ()) for x in types):
            return [Held(self.label, at, x, functools.partial(self._sizes, x)) for x in types]
        elif op.kernel and all(x.static and x.size <= _MOST_FOLDED for x in types) and all(map(_is_known, operands)):
            arrays = list(evaluate(op, [x and (x.type.value if x.array is None else x.array) for x in operands]))
        else:
            return None
        sites = [(self.label, value.name) for value in op.node.outputs]
        return [self._constant(at, *together) for together in zip(types, arrays, sites, strict=True)]

    def _triangle(self, op: Op, operands: Sequence[Held | None], at: Node) -> Held | None:
        """A triangle of one float is a mask, and a rank's rows of it are found as those of a constant are."""
        if op.proto.name not in ("Tril", "Triu") or (y := op.node.outputs[0]).type.dtype not in FLOATING:
            return None
        is_small = y.type.static and y.type.size <= _LARGEST_TRIANGLE
        if not is_small or (number := number_held(operands[0] and operands[0].tensor)) is None:
            return None
        (array,) = evaluate(op, [np.full(y.type.shape, number, to_numpy(y.type.dtype))])
        held = self._constant(at, y.type, array, (self.label, y.name))
        held.array = None
        return held

    def _sizes(self, x: TensorType) -> Tensor:
        counting = self._attempt.algebra.counting
        blocks = [Block((k,), (1,), counting((number_of(n),), [(0,)])) for k, n in enumerate(x.elements or ())]  # type: ignore[arg-type]
        return of_blocks([x.size], blocks)


def _divisor_of_quantisation(node: Node) -> Node | None:
    """For the Cast that ends a quantisation by division, the node that makes the divisor."""
    scaled = scaled_before_rounding(node)
    divisor = scaled.node.inputs[1] if scaled and scaled.node.op_type in ("Div", "RealDiv") else None
    while divisor and divisor.node.op_type in ("Unsqueeze", "Reshape"):
        divisor = divisor.node.inputs[0]
    return divisor and divisor.node


def _replaces_zero(node: Node) -> bool:
    """Whether the node is `where(x == 0, something, x)`."""
    if node.op_type != "SelectV2" or (test := node.inputs[0]) is None or test.node.op_type != "Equal":
        return False
    x, zero = test.node.inputs
    return x is node.inputs[2] and zero is not None and zero.type.value is not None and not zero.type.value.any()


def _is_known(x: Held | None) -> bool:
    """Whether an operand is an index, a mask or one number. Other constants stay unknown, as weights."""
    return x is None or x.array is not None or (x.type.value is not None and x.type.size == 1 and not x.operands)

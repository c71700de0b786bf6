"""What is to be proved: the graphs, typed for one case of their sizes, and how their inputs and variables pair up."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ge_builder.analysis.lockstep import live_nodes, ranks_with_outputs, written_nodes
from ge_builder.analysis.proof.calls import Operation, shape_of
from ge_builder.analysis.proof.cases import Case
from ge_builder.analysis.proof.placement import Part, Range, anywhere, by_origin, in_rank_order, part_of_array
from ge_builder.analysis.proof.terms import Vector, generic
from ge_builder.analysis.proof.unknowns import has_unknowns
from ge_builder.analysis.proof.weights import elements_of
from ge_builder.error import GeError
from ge_builder.exchange.layout import Members
from ge_builder.ir import Graph, Node, TensorData, TensorType, Value, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.graph import input_index
from ge_builder.ir.polynomial import Number, Undecidable
from ge_builder.ops.inference.infer import infer_graph
from ge_builder.ops.registry import operators

REFERENCE = -1
"""Stands for the one-rank graph where a rank's number goes."""


class NeverRuns(Exception):
    """For every size of a case, the one-rank graph fails or an input can't be split in equal parts."""


@dataclass(frozen=True)
class Claim:
    """That `ranks` compute what `reference` does."""

    reference: Graph
    ranks: Sequence[Graph]
    groups: Members
    sharded: Mapping[int, int]
    """The axis of each output that the ranks hold in parts."""
    split_inputs: Mapping[int, int]
    """The axis of each input that the ranks hold in parts although their shapes don't show it."""
    deadline: float = math.inf
    """When the proof gives up, by `time.monotonic`."""
    seams: Mapping[int, int] = field(default_factory=dict)
    """For an output that the next layer would take, the input that the ranks must hold as they hold that output."""
    stands_for: int = 0
    """With seams, the number of nodes in the claim that this one is short for."""

    @property
    def has_sub_groups(self) -> bool:
        return any(len(members) < len(self.ranks) for members in self.groups.values())

    def has_outputs(self, rank: int) -> bool:
        return rank in self._with_outputs

    @cached_property
    def _with_outputs(self) -> list[int]:
        return ranks_with_outputs(self.ranks)


class Problem:
    reference: Graph

    def __init__(self, claim: Claim, case: Case) -> None:
        self.claim, self.case = claim, case
        self.calls: dict[Hashable, Operation] = {}
        whole = [case.applied(node.outputs[0].declared) for node in claim.reference.inputs]
        try:
            self.reference = _typed(claim.reference, whole, self.groups_of(REFERENCE))
        except GeError:
            if case.values:
                raise NeverRuns from None
            raise
        self.ranks = [self._typed_rank(graph) for graph in claim.ranks]
        self.inferred: dict[Value, TensorType] | None = None
        """If some size depends on the data: the types as inference gave them, which attempts then rename."""
        if any(has_unknowns(x.type) for _, graph in self.graphs() for node in graph.nodes for x in node.outputs):
            self.inferred, self.reference, self.ranks = {}, self.reference.copy(), [x.copy() for x in self.ranks]
        self.live = {rank: live_nodes(graph) for rank, graph in self.graphs()}
        self.written = {node for _, graph in self.graphs() for node in written_nodes(graph)}
        self.state: set[Node] = set()
        """The variables that count as inputs: those that are written, and those without a value."""
        self.twins: dict[tuple[int, Node], Node] = {}
        """For each rank's input and such variable, the one-rank graph's."""
        self.guessed: set[Node] = set()
        """The ranks' variables that only their order pairs with a twin. What they hold refutes nothing."""
        self._holders: dict[Node, dict[int, Vector]] = {}
        self._inputs = {rank: graph.inputs for rank, graph in self.graphs()}
        self._pair_up()

    def graphs(self) -> Iterator[tuple[int, Graph]]:
        return itertools.chain([(REFERENCE, self.reference)], enumerate(self.ranks))

    def groups_of(self, rank: int) -> Members:
        if rank != REFERENCE:
            return self.claim.groups
        return defaultdict(lambda: (0,))

    def _is_seam(self, node: Node) -> bool:
        return node.is_input and input_index(node) >= min(self.claim.seams.values(), default=math.inf)

    def _paired_inputs(self, graph: Graph) -> list[tuple[Node, Node | None]]:
        """By name if the rank's inputs are some of the one-rank graph's names, and else by index."""
        own, whole = graph.inputs, self.reference.inputs
        by_name, by_index = {x.name: x for x in whole}, {input_index(x): x for x in reversed(whole)}
        if all(x.name in by_name for x in own) and len(own) < len(whole):
            return [(node, by_name[node.name]) for node in own]
        return [(node, by_index.get(input_index(node))) for node in own]

    def _typed_rank(self, graph: Graph) -> Graph:
        """A rank's sizes that vary are those of the one-rank graph, whatever their names."""
        feeds = []
        for node, twin in self._paired_inputs(graph):
            x = node.outputs[0].declared
            if self._is_seam(node):
                feeds.append(self.case.applied(x))
                continue
            whole = x if twin is None else twin.outputs[0].type
            x = x.filled_from(whole)
            shape = [full if own < 0 else own for own, full in zip(x.shape, whole.shape, strict=False)]
            axis = None if twin is None else self.claim.split_inputs.get(input_index(twin))
            if axis is not None and x.rank == whole.rank and x.shape[axis] < 0:
                if self.case.values and shape[axis] >= 0 and shape[axis] % len(self.claim.ranks):
                    raise NeverRuns
                shape[axis] = sizes.quotient(shape[axis], len(self.claim.ranks))
            feeds.append(TensorType(x.dtype, tuple(shape)) if x.rank == whole.rank else x)
        return _typed(graph, feeds, self.claim.groups)

    def _pair_up(self) -> None:
        def variables(rank: int) -> dict[str, Node]:
            return {node.name: node for node in self.live[rank] if node.is_variable}

        def is_state(node: Node) -> bool:
            data: TensorData | None = node.attrs.get("value")
            return node in self.written or data is None or not (data.present or data.origin)

        whole, own = variables(REFERENCE), [variables(rank) for rank in range(len(self.ranks))]
        names = {name for found in (whole, *own) for name, node in found.items() if is_state(node)}
        self.state = {node for found in (whole, *own) for name, node in found.items() if name in names}
        for rank, graph in enumerate(self.ranks):
            pairs = self._paired_inputs(graph)
            pairs += [(node, whole.get(name)) for name, node in own[rank].items() if name in names]
            strays = [node for node, twin in pairs if twin is None and node.is_variable]
            spare = [node for name, node in whole.items() if name in names and name not in own[rank]]
            pairs += self._renamed(strays, spare) if len(strays) == len(spare) else ()
            for node, twin in pairs:
                if twin is not None and node.outputs[0].type.ranked:
                    self.twins[rank, node] = twin
                    self._holders.setdefault(twin, {})[rank] = shape_of(node.outputs[0].type)

    def _renamed(self, own: Sequence[Node], whole: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
        """Variables that a rank names otherwise: by the longest name that each one's contains, or else in order."""
        by_length = sorted(whole, key=lambda twin: -len(twin.name))
        named = [twin for node in own if (twin := next((x for x in by_length if x.name in node.name), None))]
        if len(set(named)) == len(own):
            return zip(own, named, strict=True)
        self.guessed.update(own if len(own) > 1 else ())
        return zip(own, whole, strict=True)

    def site_of(self, rank: int, node: Node) -> Hashable:
        """Variables of one shape, such as all layers' caches, are cut alike, so one choice serves them all."""
        twin, data = self.twins.get((rank, node)), node.attrs.get("value")
        if twin is None or node.is_input:
            return "input", rank, node.name
        part = next(by_origin(data and data.origin, shape_of(twin.outputs[0].type)), None)
        return "variable", rank, twin.outputs[0].type.shape, node.outputs[0].type.shape, part

    def parts(self, rank: int, node: Node, twin: Node) -> Iterator[Part]:
        """The parts of `twin` that a rank's input or variable may be, the likeliest first."""
        whole, data = shape_of(twin.outputs[0].type), node.attrs.get("value")
        if self._is_seam(node):  # every layer must take it in the same way
            if (part := next(in_rank_order(whole, self._holders[twin], rank), None)) is None:
                require_settled(shape_of(node.outputs[0].type), whole)
            return iter([part] if part else [])
        found = [*by_origin(data and data.origin, whole), *in_rank_order(whole, self._holders[twin], rank)]
        if found[:1] == [*by_origin(data and data.origin, whole)] != []:
            return iter(found[:1])
        if node in self.written and node.is_variable:  # what is written to it tells which part it is
            found += anywhere(twin.outputs[0].type.shape, node.outputs[0].type.shape)
        return iter(dict.fromkeys(found))

    def output_parts(self, index: int, whole: Vector, shapes: Mapping[int, Vector], rank: int) -> Iterator[Part]:
        axis, own = self.claim.sharded.get(index), shapes[rank]
        if (seam := self.claim.seams.get(index)) is not None:
            return self._seam_parts(index, seam, rank)
        if axis is None:
            return iter([tuple((Range(0, size),) for size in whole)] * (own == whole))
        fits = len(own) == len(whole) > 0 and all(
            own[k] == size for k, size in enumerate(whole) if k != axis % len(whole)
        )
        joins = len(shapes) == 1 or any(shape != whole for shape in shapes.values())
        return in_rank_order(whole, shapes, rank) if fits and joins else iter(())

    def _seam_parts(self, output: int, index: int, rank: int) -> Iterator[Part]:
        node, twin = self._inputs[rank][index], self._inputs[REFERENCE][index]
        sides = (self.ranks[rank], node), (self.reference, twin)
        types = [(graph.outputs[output].type, x.outputs[0].type) for graph, x in sides]
        fits = all(y.dtype is x.dtype and sizes.same_shape(y.shape, x.shape) for y, x in types)
        return self.parts(rank, node, twin) if fits else iter(())

    def start_alike(self, node: Node, twin: Node, part: Part, folder: str) -> bool:
        """Whether a rank's variable starts as its part of the one-rank graph's."""
        own, whole = (_first_value(x) for x in (node, twin))
        if own is None or whole is None:
            return own is whole
        if own.origin and whole.origin and all(x.zeros for x in (*own.origin.sources, *whole.origin.sources)):
            return True
        if own.origin and whole.origin and own.origin.sources == whole.origin.sources and not own.present:
            return part in by_origin(own.origin, whole.shape) or own.origin == whole.origin
        a, b = elements_of(node, folder), elements_of(twin, self.reference.folder)
        return a is not None and b is not None and np.array_equal(a, part_of_array(b, part).astype(a.dtype))

    @cached_property
    def shared_numbers(self) -> set[float]:
        """The floats that every graph reads equally often. Their rounding is the same on both sides."""
        whole, *own = map(_numbers_read, self.live.values())
        return {number for number, uses in whole.items() if all(x[number] == uses for x in own)}

    @cached_property
    def used_differently(self) -> set[str]:
        """The fused operators that a rank calls more or less often than the one-rank graph, or along other axes.

        A softmax over padding counts too: only its steps show that a mask hides that.
        """
        fused = {name for name, kind in operators().items() if kind.decompose is not None}
        whole, *own = (Counter(_use(x) for x in nodes if x.op_type in fused) for nodes in self.live.values())
        lengths, *others = map(_softmax_lengths, self.live.values())
        padded = {name for found in others for name, n in found - lengths if any(n > x for _, x in lengths)}
        return padded | {name for counts in own for name, _ in (counts - whole) + (whole - counts)}


def require_settled(a: Sequence[Number], b: Sequence[Number]) -> None:
    """Raise if two shapes differ in a size that varies, so that the proof is made for its cases."""
    for x, y in zip(a, b, strict=True) if len(a) == len(b) else ():
        if x != y and not (isinstance(x, int) and isinstance(y, int)):
            raise Undecidable(x, y)


def _use(node: Node) -> tuple[str, str]:
    return node.op_type, str([node.attrs.get(name) for name in ("axes", "dim", "begin_norm_axis")])


def _softmax_lengths(nodes: Sequence[Node]) -> set[tuple[str, int]]:
    calls = (x for x in nodes if x.op_type in ("SoftmaxV2", "LogSoftmaxV2") and x.outputs[0].type.shape)
    shapes = ((x, generic(shape_of(x.outputs[0].type))) for x in calls if x.outputs[0].type.ranked)
    return {(x.op_type, math.prod(shape[k] for k in x.attrs.get("axes", [-1]))) for x, shape in shapes}


def _numbers_read(nodes: Sequence[Node]) -> Counter[float]:
    floats = (x for node in nodes if node.is_start and (x := node.outputs[0]).type.dtype in FLOATING)
    numbers = {x: float(value.item()) for x in floats if (value := x.type.value) is not None and value.size == 1}
    return Counter(numbers[x] for node in nodes for x in node.inputs if x in numbers)


def _first_value(node: Node) -> TensorData | None:
    data: TensorData | None = node.attrs.get("value")
    return data if data is not None and (data.present or data.origin) else None


def _typed(graph: Graph, feeds: Sequence[TensorType], groups: Members) -> Graph:
    """`graph` with the types that follow from these inputs' and from its groups' sizes: itself, if it has them."""
    declared = [node.outputs[0].declared for node in graph.inputs]
    as_declared = all(
        x.dtype is y.dtype and sizes.same_shape(x.shape, y.shape) for x, y in zip(feeds, declared, strict=True)
    )
    open_sizes = any("rank_size" in node.proto.attr and not node.attrs.get("rank_size") for node in graph.nodes)
    if graph.inferred and as_declared and not open_sizes:
        return graph
    graph = graph.copy()
    for node in graph.all_nodes() if open_sizes else ():
        if "rank_size" in node.proto.attr and not node.attrs.get("rank_size") and "group" in node.attrs:
            node.attrs["rank_size"] = len(groups[node.attrs["group"]])
    infer_graph(graph, feeds, strict=not graph.cannot_run)
    return graph

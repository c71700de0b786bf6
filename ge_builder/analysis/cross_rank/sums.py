"""Warn of the reductions that the ranks' graphs alone show to be surplus or missing."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeGuard

from ge_builder.analysis.cross_rank.partial_sums import End, Ground, Partial, PartialSums
from ge_builder.analysis.cross_rank.replicas import Replicas, Sameness, same_data
from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.analysis.cross_rank.sites import Sites
from ge_builder.exchange.layout import Members
from ge_builder.ir import Graph, Node, TensorData, Value
from ge_builder.ir.sizes import same_shape
from ge_builder.ops.families.collective.base import Reducing
from ge_builder.ops.registry import op_for

_PRODUCTS, _QUOTIENTS = ("Mul", "Muls"), ("Div", "RealDiv", "FloorDiv")
_LARGEST_BLOCK = 200
_MOVES = ("Cast", "Identity", "Reshape")
_ADD_BEFORE_THE_SUM = ("MatmulAllReduce", "MatmulAllReduceAddRmsNorm", "MatmulReduceScatter")


def check_sums(graphs: Sequence[Graph], sites: Sequence[Sites], groups: Members, findings: Findings) -> None:
    search = _Search(graphs, sites, groups)
    first: dict[Hashable, str] = {}
    for rank, nodes, text, group in (*search.surplus(), *search.fused_terms(), *search.missing()):
        lines = tuple(node.source or node.name for node in nodes)  # all layers make the same mistake; one is shown
        findings.add_on(rank, "sum", first.setdefault(lines, text), group)


_Found = tuple[int, Sequence[Node], str, str | None]


class _Search:
    def __init__(self, graphs: Sequence[Graph], sites: Sequence[Sites], groups: Members) -> None:
        self._graphs, self._groups = graphs, groups
        self._replicas = Replicas(graphs, sites)
        self._sum_products: set[int] = set()
        """The ranks that sum some product over a group, as tensor parallelism does."""
        self._readers = functools.cache(_readers_of)
        self._by_name = functools.cache(lambda graph: {node.name: node for node in graph.nodes})

    def surplus(self) -> Iterator[_Found]:
        calls = self._replicas.calls
        for rank, own in enumerate(calls):
            for call, op in own.items():
                first, *others = self._groups.get(call[0], ())[:2] or (None,)
                if rank != first or not others or not _sums(op) or (x := op.node.inputs[0]) is None:
                    continue
                members = self._groups[call[0]]
                theirs = ((k, calls[k][call].node.inputs[0] if call in calls[k] else None) for k in members[1:])
                if not all(y and self._replicas.sameness((rank, k), x, y) is Sameness.CERTAIN for k, y in theirs):
                    continue
                if not (_divides(x.node, len(members)) or self._is_mean(rank, op.node, len(members))):
                    text = (
                        f'{op.node.label} sums a value that is the same on all ranks of group "{op.group}", which '
                        f"multiplies it by {len(members)}; remove the reduction, or divide by {len(members)} for a mean"
                    )
                    yield from ((member, [op.node], text, None) for member in members)

    def fused_terms(self) -> Iterator[_Found]:
        """A fused product adds its bias on every rank, before it reduces."""
        for rank, own in enumerate(self._replicas.calls):
            for op in (op for op in own.values() if op.proto.name in _ADD_BEFORE_THE_SUM):
                node, members = op.node, self._groups.get(op.group, ())
                others = [k for k in members if k != rank]
                for slot, ((port, _), x) in enumerate(zip(node.input_ports(), node.inputs, strict=False)):
                    if port.name not in ("bias", "x3") or x is None or not others or not _cannot_be_a_share(x):
                        continue
                    is_shared = all(self._sameness(rank, k, node, slot) is Sameness.CERTAIN for k in others)
                    if is_shared and not self._is_mean(rank, node, len(members)):
                        text = (
                            f"{node.label} adds its {port.name}, which every rank holds, before the sum, and so counts "
                            f"it {len(members)} times; give it to one rank, or add it afterwards"
                        )
                        yield rank, [node], text, None

    def missing(self) -> Iterator[_Found]:
        sums = PartialSums(self._graphs)
        for rank, graph in enumerate(self._graphs):
            ends = list(sums.ends(graph))
            sent = {end.partial.product for end in ends if end.node and "group" in end.node.attrs}
            if any(end.node and _sums(op_for(end.node)) for end in ends):
                self._sum_products.add(rank)
            told: set[Node] = set()
            for end in ends:
                partial = end.partial
                if end.node and "group" in end.node.attrs:
                    text = self._counted_on_every_rank(rank, partial, end.node)
                else:
                    text = None if partial.product in sent or partial.product in told else self._unreduced(rank, end)
                if text:
                    told.add(partial.product)
                    yield rank, [partial.product, *(partial.joint or ())[:1]], text, None

    def _unreduced(self, rank: int, end: End) -> str | None:
        partial = end.partial
        if not self._is_partial(rank, partial):
            return None
        made = f"the partial sum from {partial.product.label}"
        if partial.joint and partial.joint[0] is not end.node:
            reached = end.node.label if end.node else "an output"
            return f"{partial.joint[0].label} adds to {made}, and it reaches {reached} with no reduction; all-reduce it"
        if end.node:
            return f"{end.node.label} is not linear, and takes {made}; all-reduce the sum first"
        return f"{made} reaches an output with no reduction; all-reduce it"

    def _counted_on_every_rank(self, rank: int, partial: Partial, reduction: Node) -> str | None:
        if partial.joint is None or not _sums(op := op_for(reduction)):
            return None
        (joint, added), members = partial.joint, self._groups.get(op.group, ())
        others = [k for k in members if k != rank]
        slot = joint.inputs.index(added)
        if not others or not _cannot_be_a_share(added) or self._is_mean(rank, reduction, len(members)):
            return None
        if not all(self._sameness(rank, k, joint, slot) for k in others) or not self._is_partial(rank, partial):
            return None
        return (
            f"{joint.label} adds a value that every rank holds to a partial sum, so {reduction.label} counts it "
            f"{len(members)} times; add it after the reduction"
        )

    def _is_partial(self, rank: int, partial: Partial) -> bool:
        product, peers = partial.product, self._peers(rank)
        if partial.ground is Ground.MASKED_LOOKUP:
            return True
        # The terms of one sum come from different parts of the other operand too.
        if any(self._sameness(rank, k, product, int(not partial.weight)) for k in peers):
            return False
        if partial.ground is Ground.PART_OF_A_WEIGHT:
            return True
        # With plain arrays it takes a residual block with other weights on another rank, in a tensor-parallel graph.
        if partial.joint is None:
            return False
        joint, added = partial.joint
        return any(
            self._has_other_weight(k, partial)
            and _is_second_product(product, added)
            and (rank in self._sum_products or self._sameness(rank, k, joint, joint.inputs.index(added)))
            for k in peers
        )

    def _has_other_weight(self, rank: int, partial: Partial) -> bool:
        twin = self._twin(rank, partial.product)
        weights = [x.inputs[partial.weight] for x in (partial.product, twin) if x is not None]
        data = [x.node.attrs.get("value") for x in weights if x is not None]
        arrays = [x for x in data if isinstance(x, TensorData) and x.array is not None]
        return len(arrays) == 2 and not same_data(*arrays)

    def _peers(self, rank: int) -> list[int]:
        """Another member of each group that the rank uses."""
        groups = dict.fromkeys(group for group, _ in self._replicas.calls[rank])
        members = [self._groups.get(group, ()) for group in groups] or [tuple(range(len(self._graphs)))]
        return [own[own[0] == rank] for own in members if len(own) > 1]

    def _twin(self, rank: int, node: Node) -> Node | None:
        twin: Node | None = self._by_name(self._graphs[rank]).get(node.name)
        is_alike = twin and (twin.op_type, twin.source, len(twin.inputs)) == (
            node.op_type,
            node.source,
            len(node.inputs),
        )
        return twin if is_alike else None

    def _sameness(self, rank: int, other: int, node: Node, slot: int) -> Sameness:
        """Of a node's operand, and that of its counterpart on another rank."""
        twin = self._twin(other, node)
        if twin is None or (x := node.inputs[slot]) is None or (y := twin.inputs[slot]) is None:
            return Sameness.UNKNOWN
        return self._replicas.sameness((rank, other), x, y)

    def _is_mean(self, rank: int, node: Node, size: int) -> bool:
        readers = self._readers(self._graphs[rank]).get(node, ())
        return bool(readers) and all(
            _divides(x, size) or (x.op_type in _MOVES and self._is_mean(rank, x, size)) for x in readers
        )


def _sums(op: object) -> TypeGuard[Reducing]:
    return isinstance(op, Reducing) and op.reduction == "sum"


def _readers_of(graph: Graph) -> dict[Node, list[Node]]:
    readers = defaultdict(list)
    for node in graph.nodes:
        for value in filter(None, node.inputs):
            readers[value.node].append(node)
    return readers


def _is_second_product(product: Node, residual: Value) -> bool:
    """Whether the product is made from the residual, by way of another weight."""
    found, seen = [product], {product}
    for node in found:
        fresh = {x.node for x in node.inputs if x is not None} - seen if node is not residual.node else set()
        seen |= fresh
        found += fresh if len(found) < _LARGEST_BLOCK else ()
    weights = [x for x in found if x.is_start and not x.is_input and x.outputs[0].type.rank > 1]
    return (
        residual.node in seen
        and len(weights) > 1
        and same_shape(residual.type.shape[-1:], product.outputs[0].type.shape[-1:])
    )


def _divides(node: Node, size: int) -> bool:
    """Whether the node may divide by `size`, alone or in one number with another count."""
    if node.op_type in _QUOTIENTS:
        return True
    numbers = [x.type.value for x in node.inputs if x is not None and x.type.value is not None and x.type.size == 1]
    factors = [float(x.item()) for x in numbers] + [node.attrs.get("value", math.inf)] * (node.op_type == "Muls")
    return node.op_type in _PRODUCTS and any(abs(factor) * size <= 1.01 for factor in factors)


def _cannot_be_a_share(value: Value) -> bool:
    """Whether a value can't have been divided among the ranks. An array with no origin may have been."""
    node = value.node
    while node.op_type in _MOVES and node.inputs[0] is not None:
        node = node.inputs[0].node
    if not node.is_start:
        return node.op_type not in (*_PRODUCTS, *_QUOTIENTS, "Axpy")
    origin = getattr(node.attrs.get("value"), "origin", None)
    return origin is not None and all(source.name and not source.zeros for source in origin.sources)

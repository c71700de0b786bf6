"""Find the first wrong node by the numbers alone.

A rank's value is right if its elements all stand in one of the one-rank run's values, or if it adds up to such a value
over a group. The search goes back from the wrong output through values that are neither, and ends at the first.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ge_builder.analysis.comparison.runs import Run
from ge_builder.analysis.lockstep import ranks_with_outputs
from ge_builder.analysis.proof.mistakes import Mistake
from ge_builder.analysis.proof.witness import departure
from ge_builder.analysis.unrounded import Unrounded
from ge_builder.ir import Array, Node, Value
from ge_builder.ops.families.collective.base import Collective, Reducing
from ge_builder.ops.indexing.factors import factoring
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for

_SAMPLE = 64
_FINEST = 1e-9
_OF_SUMS = (Mistake.MISSING_REDUCTION, Mistake.COUNTED_ON_EVERY_RANK, Mistake.NONLINEAR_ON_PARTIAL)


class Blame(NamedTuple):
    node: Node
    mistake: Mistake
    text: str
    """What the node does wrong, as a sentence that goes on from its name."""

    @property
    def is_certain(self) -> bool:
        """Whether it mistreats a partial sum. Other values that the one-rank run lacks may be steps of a right way."""
        return self.mistake in _OF_SUMS


def first_wrong_node(whole: Run, parts: Run, output: int, rank: int | None, tolerance: float) -> Blame | None:
    """`rank` is one whose `output` is wrong, or None if the ranks hold parts of it. None if it is right after all."""
    expected = whole.outputs[0][output]
    if rank is not None and departure(parts.outputs[rank][output], expected) <= tolerance:
        return None
    ranks = ranks_with_outputs(parts.graphs) if rank is None else [rank]
    # Where constants were rounded differently, a close look ends at them, and only a loose one gets past.
    for nearness in dict.fromkeys([_FINEST, min(max(tolerance, _FINEST), 1e-2)]):
        search = _Search(whole, parts, nearness)
        found = [x for own in ranks if (x := search.back_from(own, parts.graphs[own].results()[output]))]
        if found and not (search.met_a_stray_constant and nearness < tolerance):
            break
    if found:
        return min(found, key=lambda x: x[0])[1]
    node = parts.graphs[ranks[0]].results()[output].node
    if rank is not None and search.is_partial(rank, node.outputs[0]):
        text = "gives a partial sum, which reaches an output with no reduction. All-reduce it."
        return Blame(node, Mistake.MISSING_REDUCTION, text)
    text = "gives other elements of the one-rank run than this rank should hold, or gives them in another order."
    return Blame(node, Mistake.WRONG_ORDER, text)


def _values(walker: Unrounded) -> dict[Value, Array]:
    own = set(walker.graph.nodes)
    found = {node.outputs[0]: x for node, x in walker.buffers.items()} | walker.values
    return {value: x for value, x in found.items() if value.node in own}


def _numbers(array: Array) -> Array:
    """Padding and masks leave zeros and infinities anywhere, so those tell nothing."""
    flat = np.real(array).astype(np.float64).ravel()
    return np.asarray(flat[np.isfinite(flat) & (flat != 0)])


class _Search:
    def __init__(self, whole: Run, parts: Run, nearness: float) -> None:
        self._parts, self._nearness = parts, nearness
        known = _values(whole.walkers[0])
        self._whole = [x for value, x in known.items() if x.dtype.kind in "fc" and not value.node.is_constant]
        self._sorted = [x for array in known.values() if (x := np.sort(_numbers(array))).size]
        self._values = [_values(walker) for walker in parts.walkers]
        self._names = [_names(graph.ordered()) for graph in parts.graphs]
        self._nodes = [{name: node for node, name in names.items()} for names in self._names]
        self.met_a_stray_constant = False
        self.is_whole = functools.cache(self._is_whole)
        self.is_partial = functools.cache(self._is_partial)

    def back_from(self, rank: int, output: Value) -> tuple[float, Blame] | None:
        """How far into its graph the first wrong node is, and the blame."""
        if not self._is_wrong(rank, output):
            return None
        found, firsts = [(rank, output)], []
        seen = set(found)
        for own, value in found:
            wrong = [x for x in self._operands(own, value.node) if self._is_wrong(*x)]
            firsts += [] if wrong else [(own, value)]
            found += [x for x in wrong if x not in seen]
            seen.update(wrong)
        places = [{node: k / len(names) for k, node in enumerate(names)} for names in self._names]
        own, value = min(firsts, key=lambda x: places[x[0]][x[1].node])
        self.met_a_stray_constant |= any(
            x.node.is_start and not self.is_whole(own, x) for x in self._float_operands(own, value.node)
        )
        return places[own][value.node], self._disordered(own, value.node) or Blame(
            value.node, *self._account(own, value)
        )

    def _operands(self, rank: int, node: Node) -> list[tuple[int, Value]]:
        op, twins = op_for(node), [(rank, node)]
        if isinstance(op, Collective) and op.method == "receive":
            sender = self._parts.groups[op.group][op.src_rank]
            sends = (x for x in self._names[sender] if x.op_type == "HcomSend" and x.attrs["sr_tag"] == op.sr_tag)
            twins = [(sender, x) for x in sends if self._parts.groups[x.attrs["group"]][x.attrs["dest_rank"]] == rank]
        elif isinstance(op, Collective):
            twins = self._twins(rank, node, self._parts.groups[op.group]) or twins
        return [(own, x) for own, twin in twins for x in twin.inputs if x in self._values[own]]

    def _float_operands(self, rank: int, node: Node) -> list[Value]:
        own = self._values[rank]
        return [x for x in node.inputs if x in own and own[x].dtype.kind in "fc"]

    def _disordered(self, rank: int, node: Node) -> Blame | None:
        """An operand that has the shape and the elements of one of the one-rank run's values, but not their order."""
        for value in self._float_operands(rank, node):
            array = self._values[rank][value]
            blocks = [x for whole in self._whole for x in _blocks(whole, array)]
            if value.node.is_start or any(departure(array, x) <= self._nearness for x in blocks):
                continue
            if any(departure(np.sort(array, None), np.sort(x, None)) <= _FINEST for x in blocks):
                text = (
                    f"puts the elements in another order than the one-rank graph has, and {node.label} takes them so."
                )
                return Blame(value.node, Mistake.WRONG_ORDER, text)
        return None

    def _twins(self, rank: int, node: Node, ranks: Sequence[int]) -> list[tuple[int, Node]]:
        """The node that the same line made on each of `ranks`, if all have one."""
        name = self._names[rank][node]
        twins = [(own, self._nodes[own][name]) for own in ranks if name in self._nodes[own]]
        return twins if len(twins) == len(ranks) else []

    def _is_wrong(self, rank: int, value: Value) -> bool:
        if value.node.is_constant or value.node.is_variable:
            return False
        if self._values[rank][value].dtype.kind not in "fc":  # an index or a mask is judged by what is made of it
            return value in self._parts.graphs[rank].results() or any(
                self._values[own][x].dtype.kind in "fc" and self._is_wrong(own, x)
                for own, x in self._operands(rank, value.node)
            )
        return not (self.is_whole(rank, value) or self.is_partial(rank, value))

    def _is_whole(self, rank: int, value: Value) -> bool:
        return self._is_known(self._values[rank][value])

    def _is_partial(self, rank: int, value: Value) -> bool:
        return not self.is_whole(rank, value) and any(
            self._is_known(np.sum(parts, axis=0)) for parts in self._across_groups(rank, value)
        )

    def _across_groups(self, rank: int, value: Value) -> Iterator[list[Array]]:
        for ranks in dict.fromkeys(tuple(x) for x in self._parts.groups.values() if rank in x and len(x) > 1):
            twins = self._twins(rank, value.node, ranks)
            parts = [x for own, twin in twins if (x := self._values[own].get(twin.outputs[value.index])) is not None]
            if len(parts) == len(ranks) and len({part.shape for part in parts}) == 1:
                yield parts

    def _is_known(self, array: Array) -> bool:
        own = _numbers(array)
        if not own.size:
            return not np.isnan(array).any()
        if self._nearness > _FINEST:  # any number is near some element of a large tensor, so places must agree too
            return any(departure(array, x) <= self._nearness for whole in self._whole for x in _blocks(whole, array))
        reach = self._nearness * np.abs(own).max()
        sample = own[:: max(1, len(own) // _SAMPLE)]
        pools = [x for x in self._sorted if _near(x, sample, reach).any()]
        return bool(pools) and bool(np.any([_near(x, own, reach) for x in pools], axis=0).all())

    def _account(self, rank: int, value: Value) -> tuple[Mistake, str]:
        node, array = value.node, self._values[rank][value]
        op, operands = op_for(node), self._float_operands(rank, node)
        partial = [x for x in operands if self.is_partial(rank, x)]
        if node.is_input:
            return Mistake.OTHER, f"is fed on rank {rank} what is no part of the one-rank graph's input."
        if isinstance(op, Reducing):
            return self._of_reduction(op, rank, bool(partial))
        sums = [np.sum(parts, axis=0) for parts in self._across_groups(rank, value)]
        if factor := next(filter(None, map(self._factor, [array, *sums])), None):
            text = f"gives {factor:.4g} times what the one-rank graph has."
            return Mistake.WRONG_SCALE, f"{text} Check the factor, and the count that a mean divides by."
        if partial and not any(node.inputs.index(partial[0]) in slots for slots in _linear_slots(node)):
            return Mistake.NONLINEAR_ON_PARTIAL, "is not linear, and takes a partial sum. All-reduce the sum first."
        if partial and any(len(slots) > 1 for slots in _linear_slots(node)):
            text = "adds a value that every rank holds to a partial sum"
            if (reduction := self._next_reduction(rank, node)) is None:
                return Mistake.MISSING_REDUCTION, f"{text}, and no all-reduce completes that sum. All-reduce it first."
            text = f"{text}, so {reduction.label} counts it once for each rank. Add it after the all-reduce."
            return Mistake.COUNTED_ON_EVERY_RANK, text
        if node.subgraphs:
            return Mistake.OTHER, "is given right values, and the mistake is in its subgraphs."
        if len(operands) > 1:
            return Mistake.WRONG_OFFSET, "takes values that are each right, but that don't belong together."
        return Mistake.OTHER, "takes a right value, and computes something that the one-rank graph does not."

    def _of_reduction(self, op: Reducing, rank: int, of_partial_sums: bool) -> tuple[Mistake, str]:
        by_rank = {own: self._values[own][x] for own, x in reversed(self._operands(rank, op.node))}
        first, *others = by_rank.values()
        if of_partial_sums and op.reduction != "sum":
            return Mistake.WRONG_REDUCTION, f'takes the {op.reduction} of partial sums. Use reduction="sum".'
        if of_partial_sums:
            text = f'sums over group "{op.group}", which is not the group of the ranks that share this sum.'
            return Mistake.WRONG_GROUP, text
        if all(departure(x, first) <= _FINEST for x in others):
            return Mistake.SURPLUS_REDUCTION, f'reduces a value that the ranks of "{op.group}" all hold. Remove it.'
        return Mistake.WRONG_REDUCTION, f"takes the {op.reduction} of values that are not the terms of one."

    def _factor(self, array: Array) -> float | None:
        """The number, other than 1, that one of the one-rank run's values gives `array` when multiplied by it."""
        for block in (x for whole in self._whole for x in _blocks(whole, array)):
            if array.size > 1 and np.isfinite(block).all() and block.any() and block.dtype.kind == "f":
                factor = float(np.vdot(block, array).real / np.vdot(block, block))
                if abs(factor - 1) > self._nearness and departure(array, factor * block) <= self._nearness:
                    return factor
        return None

    def _next_reduction(self, rank: int, node: Node) -> Node | None:
        """The reduction that a node's result reaches through sums, scalings and moves alone."""
        reached = {node}
        for later in self._names[rank]:
            slots = [slot for slot, x in enumerate(later.inputs) if x is not None and x.node in reached]
            if slots and isinstance(op_for(later), Reducing):
                return later
            if slots and any(slots[0] in own for own in _linear_slots(later, products=False)):
                reached.add(later)
        return None


def _names(nodes: Sequence[Node]) -> dict[Node, Hashable]:
    """A name for each node, in running order, that its counterparts on the other ranks have too."""
    counts: Counter[Hashable] = Counter()
    names: dict[Node, Hashable] = {}
    for node in nodes:
        counts[kind := (node.op_type, node.scope, node.source)] += 1
        names[node] = kind, counts[kind]
    return names


def _near(pool: Array, numbers: Array, reach: float) -> Array:
    return np.asarray(np.searchsorted(pool, numbers - reach) < np.searchsorted(pool, numbers + reach, "right"))


def _blocks(whole: Array, part: Array) -> Iterator[Array]:
    """The blocks of `whole`, cut along one axis as `shard` cuts, that have the shape of `part`."""
    if whole.ndim != part.ndim:
        return
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != part.shape[axis]]
    if not axes:
        yield whole
    elif len(axes) == 1 and 0 < (own := part.shape[axes[0]]) < (size := whole.shape[axes[0]]):
        for start in {*range(0, size - own + 1, own), *range(size - own, -1, -own)}:
            yield whole.take(range(start, start + own), axes[0])


def _linear_slots(node: Node, *, products: bool = True) -> list[list[int]]:
    found = factoring(op_for(node), input_types(node), [x.type for x in node.outputs])
    if found is None or (found.rule.product and found.rule.reduced and not products):
        return []
    return [slots + found.added for slots in found.linear]

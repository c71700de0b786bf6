"""Layers that repeat are proved once.

All graphs are cut between the same weights, at *seams* that few values cross. A stretch between two seams is proved
for any values at its first seam that the ranks hold as they hold the real ones, and must leave the ranks holding those
at its second seam so too. That is an induction, and one proof serves all stretches that differ only in their weights.
So a shorter claim, with one stretch of each kind and its seams as further inputs and outputs, implies the whole one.
The converse does not hold.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ge_builder._collector import collector_paused
from ge_builder.analysis.lockstep import groups_named, is_transfer, written_nodes
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.outlines import Irregular, Numbers, Outline
from ge_builder.analysis.proof.problem import Claim
from ge_builder.ir import Desc, Graph, Node, TensorType, Value, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.graph import input_index
from ge_builder.ops.editing.nodes import make_node
from ge_builder.ops.registry import op_for, prototype

_MOST_ACROSS = 3
_LEAST_STRETCHES = 4


class Shortened(NamedTuple):
    claim: Claim
    weights: set[Hashable]
    """The keys of the sources that stand for others too, so that the proof must not depend on their elements."""


class _Seam(NamedTuple):
    position: int
    values: Sequence[Value]
    types: Sequence[TensorType]
    """A rank's types may be out of date. That is harmless, since the proof compares them with what it infers."""
    form: object


class _Cut(NamedTuple):
    """One graph's main nodes, its seams, and for each stretch the first that is like it."""

    nodes: Sequence[Node]
    seams: Sequence[_Seam]
    likes: Sequence[int]


@collector_paused()
def shortened(claim: Claim) -> Shortened | None:
    """None unless it saves half the nodes."""
    try:
        return _Folding(claim).shortened()
    except Irregular:
        return None


class _Folding:
    def __init__(self, claim: Claim) -> None:
        self._claim, self._graphs = claim, [claim.reference, *claim.ranks]
        self._inputs = len(claim.reference.inputs)
        self._numbers = Numbers(_shared_weights(claim.reference))
        self._whole = Outline(claim.reference, self._numbers)
        self._order = {name: k for k, name in enumerate(dict.fromkeys(name for _, name in self._whole.uses))}
        self._numbers.order = self._order

    def shortened(self) -> Shortened | None:
        wanted = self._narrow_seams()
        for graph in (self._graphs[1], self._graphs[-1]):
            wanted = {first: wanted[first] for first in self._seams(self._outline(graph), wanted)}
        cuts = [self._cut(self._claim.reference, wanted)]
        if not _is_worth_it(cuts):
            return None
        cuts += [self._cut(graph, wanted) for graph in self._claim.ranks]
        if not _is_worth_it(cuts):
            return None
        kept = _kept(cuts)
        _require_own_collectives(cuts[1:], kept)
        fed = sorted({k for stretch in kept for k in (stretch, stretch + 1)})
        slots = [(k, j) for k in fed for j in range(len(cuts[0].seams[k].values))]
        indices = {slot: index for index, slot in enumerate(slots, self._inputs)}
        exits = [slot for slot in slots if slot[0] - 1 in kept]
        reference, *ranks = (_short(*pair, kept, indices, exits) for pair in zip(self._graphs, cuts, strict=True))
        seams = {output: indices[slot] for output, slot in enumerate(exits, len(self._claim.reference.outputs))}
        firsts = [0, *wanted, len(self._order)]
        kinds = Counter(own := _kinds(cuts))
        names = [name for k in kept if kinds[own[k]] > 1 for name in list(self._order)[firsts[k] : firsts[k + 1]]]
        nodes = sum(len(graph.nodes) for graph in self._graphs)
        claim = replace(self._claim, reference=reference, ranks=ranks, seams=seams, stands_for=nodes)
        return Shortened(claim, {name for name in names if isinstance(name, str)})

    def _outline(self, graph: Graph) -> Outline:
        outline = self._whole if graph is self._claim.reference else Outline(graph, self._numbers)
        own = {name for _, name in outline.uses}
        writes_own = all(("variable", x.name) in own and x.is_variable for x in written_nodes(graph))
        has_inputs = list(map(input_index, graph.inputs)) == list(range(self._inputs))
        has_outputs = len(graph.outputs) == len(self._claim.reference.outputs) > 0 and graph.nodes[-1].is_net_output
        if not (writes_own and has_inputs and has_outputs):
            raise Irregular
        return outline

    def _narrow_seams(self) -> dict[int, _Seam]:
        """The one-rank graph's narrowest seams that leave no long stretch, by the number of the next weight."""
        whole, crossing = self._whole, self._whole.crossing()
        least = {firsts[0]: int(crossing[gap.start : gap.stop].min()) for gap, firsts in whole.gaps(self._order)}
        for most in range(1, _MOST_ACROSS + 1):
            seams = self._seams_of_widths(whole, {first: n for first, n in least.items() if 0 < n <= most})
            ends = [0, *(seam.position for seam in seams.values()), len(whole.nodes)]
            if np.diff(ends).max() * _LEAST_STRETCHES <= len(whole.nodes):
                return seams
        raise Irregular

    def _seams_of_widths(self, outline: Outline, widths: Mapping[int, int]) -> dict[int, _Seam]:
        """For each of these weights, the last seam of that width before it."""
        crossing, found = outline.crossing(), {}
        for gap, firsts in outline.gaps(self._order):
            if (first := next((first for first in firsts if first in widths), None)) is not None:
                fitting = np.flatnonzero(crossing[gap.start : gap.stop] == widths[first])
                if fitting.size and (seam := _seam(outline, gap[fitting[-1]])):
                    found[first] = seam
        return found

    def _seams(self, outline: Outline, wanted: Mapping[int, _Seam]) -> dict[int, _Seam]:
        found = self._seams_of_widths(outline, {first: len(seam.values) for first, seam in wanted.items()})
        return {first: x for first, x in found.items() if all(map(_may_be_part, x.types, wanted[first].types))}

    def _cut(self, graph: Graph, wanted: Mapping[int, _Seam]) -> _Cut:
        outline = self._outline(graph)
        if len(found := self._seams(outline, wanted)) < len(wanted):
            raise Irregular
        seams = [_Seam(0, (), (), None), *found.values(), _Seam(len(outline.nodes), (), (), None)]
        distinct: dict[int, object] = {}
        likes = []
        for k, (first, (a, b)) in enumerate(zip([0, *wanted], itertools.pairwise(seams), strict=True)):
            form = a.form, b.form, outline.form(a.position, b.position, self._order, first)
            likes.append(next((j for j, other in distinct.items() if other == form), k))
            distinct.setdefault(likes[-1], form)
        return _Cut(outline.nodes, seams, likes)


def _shared_weights(graph: Graph) -> set[Hashable]:
    """Those that are read far apart, as a tied embedding is."""
    outline = Outline(graph, Numbers())
    first_use = {name: position for position, name in reversed(outline.uses)}
    return {name for position, name in outline.uses if position - first_use[name] > len(outline.nodes) // 2}


def _seam(outline: Outline, position: int) -> _Seam | None:
    """None if a value there may be a partial sum, or is no plain tensor of real numbers."""
    if not outline.settled[position]:
        return None
    numbers, count = outline.across(position), outline.made_before(position)
    values = [outline.values[k] for k in numbers]
    types = [x.type.bare() for x in values]
    if any(op_for(x.node).aliases for x in values) or not all(x.dtype in FLOATING for x in types):
        return None
    if not all(sizes.is_expressed(size) for x in types for size in x.shape):
        return None
    form = [(count - k, x.desc, x.type.dtype, shape_of(x.type)) for k, x in zip(numbers, values, strict=True)]
    return _Seam(position, values, types, form)


def _may_be_part(own: TensorType, whole: TensorType) -> bool:
    return own.rank == whole.rank and all(b < 0 or 0 < a <= b for a, b in zip(own.shape, whole.shape, strict=True))


def _kinds(cuts: Sequence[_Cut]) -> list[Hashable]:
    """Equal for stretches that are alike in every graph."""
    return list(zip(*(cut.likes for cut in cuts), strict=True))


def _kept(cuts: Sequence[_Cut]) -> list[int]:
    """The first stretch of each kind."""
    return sorted({kind: k for k, kind in reversed(list(enumerate(_kinds(cuts))))}.values())


def _stretch(cut: _Cut, number: int) -> Sequence[Node]:
    return cut.nodes[cut.seams[number].position : cut.seams[number + 1].position]


def _is_worth_it(cuts: Sequence[_Cut]) -> bool:
    return 2 * sum(len(_stretch(cuts[0], k)) for k in _kept(cuts)) <= len(cuts[0].nodes)


def _require_own_collectives(cuts: Sequence[_Cut], kept: Sequence[int]) -> None:
    """Calls pair in order, so those of a stretch meet each other if the ranks of a group make equally many."""

    def calls(nodes: Sequence[Node]) -> Counter[str]:
        if any(map(is_transfer, nodes)):
            raise Irregular
        return Counter(name for node in nodes for name in groups_named(node) * (len(node.outputs) or 1))

    counts: dict[str, list[int]] = {}
    for cut in cuts:
        own = [calls(_stretch(cut, k)) for k in kept]
        for group in set().union(*own):
            if counts.setdefault(group, mine := [x[group] for x in own]) != mine:
                raise Irregular


def _short(
    graph: Graph,
    cut: _Cut,
    kept: Sequence[int],
    indices: Mapping[tuple[int, int], int],
    exits: Sequence[tuple[int, int]],
) -> Graph:
    """The stretches `kept`. `indices` gives the seams' values their inputs, and `exits` become outputs."""
    short = Graph(graph.name)
    short.attrs, short.cannot_run, short.folder = graph.attrs, graph.cannot_run, graph.folder
    inputs = {(k, j): _input(index, cut.seams[k].values[j], cut.seams[k].types[j]) for (k, j), index in indices.items()}
    main, stretch_of = set(cut.nodes), {node: k for k in kept for node in _stretch(cut, k)}
    needed, pending = {*stretch_of, *graph.inputs}, list(stretch_of)
    for node in pending:
        fresh = [x for x in node.predecessors() if x not in main and x not in needed]
        needed.update(fresh)
        pending += fresh
    twins = {node: node.copy() for node in graph.nodes if node in needed}

    def read(x: Value, stretch: int | None) -> Value:
        if stretch is not None and x in (entering := cut.seams[stretch].values):
            return inputs[stretch, entering.index(x)]
        return twins[x.node].outputs[x.index]

    for node, twin in twins.items():
        twin.inputs = [x and read(x, stretch_of.get(node)) for x in node.inputs]
    short.nodes = [*(x.node for x in inputs.values()), *twins.values()]
    short.set_outputs([*short.outputs, *(read(cut.seams[k].values[j], k - 1) for k, j in exits)])
    return short


def _input(index: int, like: Value, x: TensorType) -> Value:
    value = make_node(like.name, prototype("Data"), [None], {"index": index}).outputs[0]
    value.type, value.desc = x, replace(like.desc or Desc(), dtype=x.dtype, shape=x.shape, attrs={})
    return value

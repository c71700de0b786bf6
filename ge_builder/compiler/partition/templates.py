"""Ranks with equal shares get copies of one graph, which differ only in their parts of weights and in their offsets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable

from ge_builder.compiler.partition.emit import Plan
from ge_builder.compiler.partition.layouts import Place, places
from ge_builder.compiler.partition.moves import ByPlace, RankEditor
from ge_builder.ir import Graph, TensorData


class Templates:
    """The graphs of one plan's ranks. `emit(number, place)` builds one from the plan, which is much slower."""

    def __init__(self, plan: Plan, size: int, emit: Callable[[int, Place], RankEditor]) -> None:
        self._emit = emit
        self._kinds = [_kind(plan, place) for place in places(size)]
        self._counts = Counter(self._kinds)
        self._templates: dict[Hashable, tuple[Graph, list[tuple[int, ByPlace]]]] = {}
        self._made: dict[tuple[ByPlace, Place], TensorData] = {}
        """Graphs that share a variable also share a rank's part of it."""

    def graph(self, number: int, place: Place) -> Graph:
        kind = self._kinds[place.rank]
        if (number, kind) not in self._templates:
            editor = self._emit(number, place)
            editor.graph.edited()
            if self._counts[kind] == 1:
                return editor.graph
            own = [(k, editor.by_place[node]) for k, node in enumerate(editor.graph.nodes) if node in editor.by_place]
            self._templates[number, kind] = editor.graph, own
        template, own = self._templates[number, kind]
        graph = template.copy()
        for position, make in own:
            if (make, place) not in self._made:
                self._made[make, place] = make(place)
            graph.nodes[position].attrs["value"] = self._made[make, place]
        return graph


def _kind(plan: Plan, place: Place) -> Hashable:
    """What decides a rank's nodes and shapes. A rank that routes its own share of the tokens is like no other."""
    kind: list[Hashable] = [place.rank if plan.model.mixtures else place.rank == 0]
    for levels in plan.levels:
        kind += [place.share(levels), place.is_copy(levels)]
        if isinstance(levels[-1], int):  # a share at an end needs no clamp there, and may touch what all ranks hold
            kind += [place.units(levels).start == 0, place.units(levels).stop == levels[-1]]
    return tuple(kind)

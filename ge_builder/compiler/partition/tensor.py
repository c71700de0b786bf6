"""Tensor parallelism: the regions that give each rank about its share of the weights, with the least communication."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import statistics
from collections.abc import Iterator, Mapping, Sequence

from ge_builder.compiler.partition.experts import BLOCK
from ge_builder.compiler.partition.layouts import Stripe, fixed
from ge_builder.compiler.partition.model import Model, Nature, Step, byte_count
from ge_builder.compiler.partition.regions import (
    Admits,
    Region,
    Seed,
    Ways,
    assessed,
    refined_flood,
    regrouped,
    ways_of,
)
from ge_builder.compiler.partition.rules import Coarser, Found, factors_of
from ge_builder.error import ShardingError
from ge_builder.ir import Value
from ge_builder.ops.indexing.factors import Role

_BEAM = 32
_NEGLIGIBLE = 16
"""A collective is never spent on less than this part of a usual matrix."""
_MARGIN = 0.98
"""A load is the ranks' average, so this leaves room for uneven shares."""


def choose_ways(model: Model, ranks: int, pins: Mapping[Value, int | None]) -> Ways:
    """The steps to split. `pins` gives some weights their axis, or None to keep them whole."""
    regions = list(_Regions(model, ranks, pins))
    for weight, axis in pins.items():
        if axis is not None and not any(weight in region.layouts for region in regions):
            raise ShardingError(_refusal(model, weight, axis, ranks))
    chosen = _Choice(model, regions, ranks, {x for x, axis in pins.items() if axis is not None}).best()
    for weight, axis in pins.items():
        if axis is not None and not any(weight in region.layouts for region in chosen):
            raise ShardingError(
                f'"{weight.node.name}" can\'t be split on axis {axis} together with the other pins; drop one of them'
            )
    return {step: way for region in chosen for step, way in region.ways.items()}


def _refusal(model: Model, weight: Value, axis: int, ranks: int) -> str:
    regions = (_Regions(model, ranks, {weight: other}) for other in range(weight.type.rank) if other != axis)
    possible = [found.pins[weight] for found in regions if any(weight in region.layouts for region in found)]
    readers = ", ".join(dict.fromkeys(step.node.label for step, _ in model.uses.get(weight, ())[:3]))
    return (
        f'"{weight.node.name}" {weight.type} can\'t be split on axis {axis}, since {readers or "the graph"} needs that '
        f"axis whole; pin it to {' or '.join(map(str, [*possible, None]))}"
    )


class _Regions:
    """The candidates. Each axis of each matrix is carried as far as it goes, and also no further than its product."""

    def __init__(self, model: Model, ranks: int, pins: Mapping[Value, int | None]) -> None:
        self.model, self.ranks, self.pins = model, ranks, pins
        self._tried: set[tuple[Step, str]] = set()

    def __iter__(self) -> Iterator[Region]:
        for readers in self.model.matrices.values():
            own = {step for step, _ in readers}
            for step, slot in readers[:1]:
                for factor, seeds, units in _seeds(step, slot):
                    if (step, factor) not in self._tried:
                        yield from self._grown(seeds, units, self._admits, is_widest=True)
                    yield from self._grown(seeds, units, functools.partial(self._admits_near, own))
        for weight, axis in self.pins.items():
            if axis is not None:
                seeds = [Seed(weight, axis, Stripe(0, 1))]
                near = {step for step, _ in self.model.readers(weight)}
                for admits in (self._admits, functools.partial(self._admits_near, near)):
                    yield from self._grown(seeds, weight.type.shape[axis], admits)

    def _admits(self, step: Step, found: Found) -> bool:
        if step.nature is Nature.LIGHT or step.rule is None or BLOCK in step.node.attrs:
            return False
        if step.nature is Nature.FIXED and not self._has_weight(step):
            return False
        is_positions = found.factor in step.rule.found.indexed and self.model.takes_positions(step)
        if is_positions and self.pins.keys().isdisjoint(step.operands):
            return False
        for x, axes in zip(step.operands, step.rule.ports, strict=False) if self.pins else ():
            barred = [axis for k, axis in enumerate(axes) if x is not None and self.pins.get(x, k) != k]
            if found.factor in factors_of(barred):
                return False
        return True

    def _has_weight(self, step: Step) -> bool:
        """Whether a step on constants prepares a weight. A table that it builds, such as a mask, is sliced instead."""
        if self.model.weights_in[step.node.outputs[0]]:
            return True
        return all(len(self.model.uses.get(y, ())) <= 1 for y in step.node.outputs)

    def _admits_near(self, readers: set[Step], step: Step, found: Found) -> bool:
        return (step in readers or step.nature is Nature.FIXED) and self._admits(step, found)

    def _grown(self, seeds: Sequence[Seed], units: int, admits: Admits, is_widest: bool = False) -> Iterator[Region]:
        reached, units = refined_flood(self.model, seeds, units, admits)
        if is_widest:
            self._tried.update((step, factor) for step, factors in reached.items() for factor in factors)
        ways = ways_of(reached, (units,))
        for kept in (ways, *self._without_tail(ways)):
            if (region := assessed(self.model, kept, self.ranks)) and region.layouts:
                yield self._deepened(region, (units,))

    def _without_tail(self, ways: Ways) -> Iterator[Ways]:
        """The steps that lead to a weight or a write, if there are others."""
        kept: Ways = {}
        for step in sorted(ways, key=operator.attrgetter("position"), reverse=True):
            readers = (reader for y in step.node.outputs for reader, _ in self.model.uses.get(y, ()))
            if step.matrices or step.written or any(reader in kept for reader in readers):
                kept[step] = ways[step]
        if len(kept) < len(ways):
            yield kept

    def _deepened(self, region: Region, levels: tuple[int, ...]) -> Region:
        """Where several ranks hold the same unit, let them share out what lies inside it, if that costs nothing."""
        if math.prod(levels) >= self.ranks:
            return region
        for step in sorted(region.ways, key=lambda step: (not region.ways[step].reduction, step.position)):
            for _, slot in step.matrices[:1]:
                x, layout = step.operands[slot], region.ways[step].operands[slot]
                if x is None or len(layout) < len(levels) or (inner := layout[-1][1].stripes[0].width) == 1:
                    continue
                axis, cut = layout[-1]
                finest = Seed(x, axis, Stripe(cut.stripes[0].start, 1))
                seeds = regrouped(finest, levels[-1] * fixed(inner), Coarser(levels[-1], fixed(inner)))
                reached, units = refined_flood(self.model, seeds, fixed(inner), lambda step, _: step in region.ways)
                deeper = assessed(self.model, ways_of(reached, (*levels, units), region.ways), self.ranks)
                if deeper and deeper.collectives <= region.collectives and deeper.saved > region.saved:
                    return self._deepened(deeper, (*levels, units))
                return region
        return region


def _seeds(step: Step, slot: int) -> Iterator[tuple[str, list[Seed], int]]:
    """For each factor of an operand that could be split, its stripes there and its size."""
    assert step.rule is not None
    x = step.operands[slot]
    for factor in factors_of(step.rule.ports[slot]):
        if x is not None and not step.rule.is_whole(factor) and (size := step.rule.found.sizes[factor]) > 1:
            seen = step.rule.spread(Found(factor, Stripe(0, 1)), size) or ()
            yield factor, [Seed(x, axis, stripe) for port, axis, stripe in seen if port == slot], size


class _Choice:
    """Picks regions that share no step.

    Those that pay for themselves are always worth their collectives: matrices that share one, an embedding, a head.
    Any other, such as a router's, is taken only as far as the ranks would otherwise hold too much.
    """

    def __init__(self, model: Model, regions: Sequence[Region], ranks: int, pinned: set[Value]) -> None:
        self.model, self.pinned = model, pinned
        order = {weight: k for k, weight in enumerate(model.matrices)}
        self.regions = sorted(regions, key=lambda region: min(order.get(x, len(order)) for x in region.layouts))
        sharers: dict[Step, int] = {}
        for k, region in enumerate(self.regions):
            for step in region.ways:
                sharers[step] = sharers.get(step, 0) | 1 << k
        self.rivals = [
            functools.reduce(operator.or_, {sharers[step] for step in region.ways}) >> k + 1
            for k, region in enumerate(self.regions)
        ]
        weights = [byte_count(weight.type) for weight in model.matrices] or [0]
        self.total = sum(weights) + sum(byte_count(x.type) for x in model.vectors)
        experts = sum(byte_count(x.type) for x in model.expert_weights)
        self.least_price = max(1, statistics.median_low(weights) // _NEGLIGIBLE)
        self.allowed = self.total / ranks + (self.total + experts) / max(12, 3 * ranks)
        ends = self._ends()
        self.pays = [self._pays(region, ends) for region in self.regions]

    def _ends(self) -> set[Value]:
        """The tables whose rows the model's products read, and the matrices that no other follows."""
        leads_on: set[Step] = set()
        for step in reversed(self.model.steps):
            readers = (reader for y in step.node.outputs for reader, _ in self.model.uses.get(y, ()))
            if any(reader.matrices or reader in leads_on for reader in readers):
                leads_on.add(step)
        rules = {step.rule for step in self.model.steps if step.matrices and step.rule}
        widths = {rule.found.sizes[f] for rule in rules for f, role in rule.roles.items() if role is Role.SUM}

        def is_end(step: Step) -> bool:
            is_lookup = step.rule is not None and bool(step.rule.found.indexed) and not self.model.takes_positions(step)
            return step not in leads_on or (is_lookup and not widths.isdisjoint(step.node.outputs[0].type.shape[-1:]))

        return {weight for weight, readers in self.model.matrices.items() if all(is_end(step) for step, _ in readers)}

    def _pays(self, region: Region, ends: set[Value]) -> bool:
        matrices = {weight for weight in region.layouts if weight in self.model.matrices}
        graphs = {step.graph for step in region.ways}
        by_graph = ({weight for step in region.ways if step.graph == k for weight, _ in step.matrices} for k in graphs)
        is_shared = max(region.large.values(), default=0) <= 1 and any(len(own & matrices) > 1 for own in by_graph)
        return is_shared or matrices <= ends

    def best(self) -> list[Region]:
        chosen = self._at(self.total + 1)
        if self._load(chosen) <= self.allowed:
            return chosen
        least = self._load(self._at(self.least_price))
        allowed = max(least, self.allowed * _MARGIN) if least <= self.allowed else least * 1.1
        ratios = {(x.saved - 1) // x.collectives for x, pays in zip(self.regions, self.pays, strict=True)
                  if x.collectives and not pays}  # fmt: skip
        prices = [self.total + 1, *sorted((x for x in ratios if x > self.least_price), reverse=True), self.least_price]
        k = bisect.bisect_left(prices, True, key=lambda x: self._load(self._at(x)) <= allowed)
        # Equal layers offer the same bargain, and it is taken in no more of them than it must be.
        mixed = functools.partial(self._at, prices[max(k - 1, 0)], prices[k])
        return mixed(bisect.bisect_left(range(len(self.regions)), True, key=lambda n: self._load(mixed(n)) <= allowed))

    def _load(self, chosen: Sequence[Region]) -> int:
        return self.total - sum(region.saved for region in chosen)

    def _at(self, price: int, lower: int = 0, first: int = 0) -> list[Region]:
        """The best regions if a collective that does not pay for itself costs `price` bytes of weights, or `lower` in
        the `first` regions.

        This is dynamic programming over the regions in order. A state is the set of later ones that are ruled out.
        """
        states: dict[int, tuple[tuple[int, int, int], int]] = {0: ((0, 0, 0), 0)}
        for k, region in enumerate(self.regions):
            gain = region.saved - region.collectives * (
                self.least_price if self.pays[k] else lower if k < first else price
            )
            pins = len(self.pinned.intersection(region.layouts))
            options = [(barred >> 1, score, taken) for barred, (score, taken) in states.items()]
            if gain > 0 or pins:
                options += [
                    (barred >> 1 | self.rivals[k], (a + pins, b + gain, c - region.traffic), taken | 1 << k)
                    for barred, ((a, b, c), taken) in states.items()
                    if not barred & 1
                ]
            states = {}
            for barred, score, taken in sorted(options, key=operator.itemgetter(1), reverse=True):
                if len(states) < _BEAM:
                    states.setdefault(barred, (score, taken))
        return [region for k, region in enumerate(self.regions) if states[0][1] >> k & 1]

"""Regions: the steps that a cut reaches along the index rules, and what splitting them costs and saves."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ge_builder.compiler.partition.layouts import Cut, Layout, Stripe, fixed, places
from ge_builder.compiler.partition.model import Model, Nature, Step, byte_count
from ge_builder.compiler.partition.rules import MOST_STRIPES, Coarser, Found, Way, in_order
from ge_builder.ir import Shape, Value
from ge_builder.ir.polynomial import Number
from ge_builder.ops.indexing.factors import Role

Ways: TypeAlias = dict[Step, Way]
"""The steps that run on parts. All others run whole on every rank."""
Reached: TypeAlias = dict[Step, dict[str, set[Stripe]]]
Admits: TypeAlias = Callable[[Step, Found], bool]


class Seed(NamedTuple):
    value: Value
    axis: int
    stripe: Stripe


def flood(model: Model, seeds: Iterable[Seed], units: Number, admits: Admits, refines: bool) -> Reached | Coarser:
    """Carry stripes to the producers and the consumers of values, as far as the rules go.

    With `refines`, it stops at the first call that could take only coarser units.
    """
    reached: Reached = {}
    pending = list(seeds)
    seen, is_seed = set(pending), {seed.value for seed in pending}

    def enter(step: Step, port: int, seed: Seed) -> bool | Coarser:
        if step.rule is None or (found := step.rule.locate(port, seed.axis, seed.stripe, units)) is None:
            return False
        if isinstance(found, Coarser):
            return found if refines else False
        if not admits(step, found):
            return False
        if found.stripe not in (stripes := reached.setdefault(step, {}).setdefault(found.factor, set())):
            stripes.add(found.stripe)
            ports = step.ports
            for other, axis, stripe in step.rule.spread(found, units) or ():
                if (value := ports[other]) is not None and (new := Seed(value, axis, stripe)) not in seen:
                    seen.add(new)
                    pending.append(new)
        return True

    for seed in pending:
        value, node = seed.value, seed.value.node
        if node.is_start:
            is_split: bool | Coarser = node.is_variable or value in model.matrices
        else:
            is_split = enter(step := model.step_of[node], len(step.operands) + value.index, seed)
        if isinstance(is_split, Coarser):
            return is_split
        for step, slot in model.uses.get(value, ()) if is_split or value in is_seed else ():
            if isinstance(coarser := enter(step, slot, seed), Coarser):
                return coarser
    return reached


def refined_flood(model: Model, seeds: Sequence[Seed], units: int, admits: Admits) -> tuple[Reached, int]:
    """`flood`, with units as coarse as it takes: from a projection's columns to heads, and on to KV heads."""
    refines = True
    while isinstance(found := flood(model, seeds, units, admits, refines), Coarser):
        if refines := len(seeds) * found.outer <= MOST_STRIPES:
            seeds, units = [new for seed in seeds for new in regrouped(seed, units, found)], found.units
    return found, units


def regrouped(seed: Seed, units: int, coarser: Coarser) -> list[Seed]:
    period = units * fixed(seed.stripe.width) // coarser.outer
    starts = (seed.stripe.start + k * period for k in range(coarser.outer))
    return [seed._replace(stripe=Stripe(start, period // coarser.units)) for start in starts]


def ways_of(reached: Reached, levels: tuple[Number, ...], outer: Mapping[Step, Way] | None = None) -> Ways:
    """The way of each step that can take its stripes, on top of those of the `outer` levels."""
    ways = dict(outer or {})
    for step, factors in reached.items():
        cuts = tuple((factor, Cut(levels, in_order(stripes))) for factor, stripes in sorted(factors.items()))
        if step.rule is not None and (way := step.rule.way((ways[step].cuts if step in ways else ()) + cuts)):
            ways[step] = way
    return ways


def needed(ways: Mapping[Step, Way], step: Step, slot: int) -> Layout:
    return ways[step].operands[slot] if step in ways else ()


def stored(model: Model, ways: Mapping[Step, Way], weight: Value) -> Layout:
    """The layout of a constant or a variable: what all its readers need, or else whole."""
    if weight in model.locked:
        return ()
    uses = [use for use in model.uses.get(weight, ()) if not (use[0].node.is_net_output and weight in model.state)]
    layouts = {needed(ways, *use) for use in uses}
    return layouts.pop() if len(layouts) == 1 else ()


def held(model: Model, ways: Mapping[Step, Way], value: Value) -> Layout:
    if value.node.is_start:
        return stored(model, ways, value)
    return ways[step].results[value.index] if (step := model.step_of[value.node]) in ways else ()


def misplaced_write(model: Model, ways: Mapping[Step, Way]) -> Step | None:
    """A step that would write to a copy of its buffer, because it needs another layout than the buffer has."""
    for step, way in ways.items():
        for slot in step.written.values():
            if (x := step.operands[slot]) is not None and (way.reduction or held(model, ways, x) != way.operands[slot]):
                return step
        for y in step.node.outputs:
            for reader, slot in model.uses.get(y, ()) if y in model.state else ():
                if slot in reader.written.values() and needed(ways, reader, slot) != way.results[y.index]:
                    return reader
    return None


def can_gather(value: Value, layout: Layout) -> bool:
    axes, levels = {axis for axis, _ in layout}, [len(cut.levels) for _, cut in layout]
    is_plain = len(layout) == 1 or value.type.shape[layout[0][0]] >= 0
    return len(axes) == 1 and levels == list(range(1, len(layout) + 1)) and is_plain


@dataclass(eq=False, slots=True)
class Region:
    ways: Ways
    collectives: int = 0
    traffic: int = 0
    """The bytes of the collectives. An all-reduce counts twice, as it moves them twice."""
    large: Counter[int] = field(default_factory=Counter)
    """By graph, the collectives other than a norm's."""
    layouts: dict[Value, Layout] = field(default_factory=dict)
    """The constants and variables that it splits."""
    saved: int = 0
    """The bytes of weights that a rank does not hold, on average."""

    def add(self, step: Step, traffic: int, *, is_large: bool) -> None:
        self.collectives, self.traffic = self.collectives + 1, self.traffic + traffic
        self.large[step.graph] += is_large


def assessed(model: Model, ways: Ways, ranks: int) -> Region | None:
    """The region of these ways, or None if it would send a weight or a cache."""
    region, carried = Region(ways), set[Step]()
    for step, way in ways.items():
        assert step.rule is not None
        if way.reduction:
            if step.nature is Nature.FIXED:
                return None
            # A lookup's sum joins those of other tables, and can be scattered, so it wins over a gather of its size.
            size = byte_count(step.node.outputs[0].type)
            if way.reduction is Role.INDEXED:
                region.add(step, size - 1, is_large=bool(step.matrices))
            elif not (way.reduction is Role.SUM and _joins(model, step, carried)):
                region.add(step, 2 * size, is_large=bool(step.matrices))
        elif any(factor in step.rule.normalised for factor, _ in way.cuts):
            region.add(step, 0, is_large=False)
        for y, layout in zip(step.node.outputs, way.results, strict=True):
            if layout and (others := [use for use in model.uses.get(y, ()) if needed(ways, *use) != layout]):
                is_cache = y in model.state and not all(reader.node.is_net_output for reader, _ in others)
                if step.nature is Nature.FIXED or is_cache or not can_gather(y, layout):
                    return None
                region.add(step, byte_count(y.type), is_large=True)
        for x, layout in zip(step.operands, way.operands, strict=True):
            if layout and x is not None and x.node.is_start and x not in region.layouts and stored(model, ways, x):
                region.layouts[x] = layout
    if misplaced_write(model, ways):
        return None
    region.saved = sum(
        byte_count(x.type) * (ranks * x.type.size - _held_by_all(x.type.shape, layout, ranks)) // (ranks * x.type.size)
        for x, layout in region.layouts.items()
        if x in model.matrices or x in model.vectors
    )
    return region


def _joins(model: Model, step: Step, carried: set[Step]) -> bool:
    """Whether a term meets an earlier one in a linear step, so that they share a collective. Its path is noted."""
    while len(step.node.outputs) == 1 and len(uses := model.uses.get(step.node.outputs[0], [])) == 1:
        step, slot = uses[0]
        linear = [slots for slots in step.rule.found.linear if slot in slots] if step.rule else []
        if step.matrices or not linear:
            return False
        if step in carried:
            return len(linear[0]) > 1
        carried.add(step)
    return False


@functools.lru_cache(maxsize=1024)
def _held_by_all(shape: Shape, layout: Layout, ranks: int) -> int:
    return sum(math.prod(place.shape(shape, layout)) for place in places(ranks))

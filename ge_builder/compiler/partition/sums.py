"""Where partial sums are reduced.

A term is carried through linear operators where that lets it share a collective with another, as attention's and the
MLP's do when they run side by side, or makes the collective smaller. What is added to it on the way, such as a bias, is
added after the collective.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ge_builder.compiler.partition.layouts import usual_elements
from ge_builder.compiler.partition.model import Model, Step
from ge_builder.compiler.partition.rules import Way
from ge_builder.ir import Kind, Value, sizes
from ge_builder.ops.indexing.factors import Role

_Cost: TypeAlias = tuple[int, int]
"""Collectives, and their elements."""


@dataclass(slots=True)
class Sums:
    terms: set[Value] = field(default_factory=set)
    """The values that their only reader takes as this rank's term of a sum."""
    totals: dict[Value, list[Value]] = field(default_factory=dict)
    """The values that are summed over the ranks, each with what is added afterwards."""
    late: set[tuple[Step, int]] = field(default_factory=set)
    """The operands that are left out, because `totals` has them."""
    once: set[tuple[Step, int]] = field(default_factory=set)
    """The operands that only the first rank adds to its term."""


def place_sums(model: Model, ways: Mapping[Step, Way], *, past_reshapes: bool) -> Sums:
    """With `past_reshapes`, a sum is reduced in the shape in which it is used."""
    costs: dict[Value, _Cost] = {}
    linear: dict[Step, Sequence[int]] = {}
    gains: set[Step] = set()
    for step in model.steps:
        if step in ways:
            if ways[step].reduction in (Role.SUM, Role.INDEXED):
                costs.update((y, (1, usual_elements(y.type))) for y in step.node.outputs)
        elif slots := _linear_slots(model, step, costs):
            assert step.rule is not None
            y, linear[step] = step.node.outputs[0], slots
            own, earlier = (1, usual_elements(y.type)), _total(model, step, slots, costs)
            costs[y] = min(own, earlier)
            if own < earlier or (past_reshapes and step.rule.found.rule.reshapes):
                gains.add(step)

    sums = Sums()
    goals: dict[Value, tuple[Value | None, Value | None]] = {}
    """For a term, the total that a tensor of its shape can be added to instead, and the same for a vector."""
    for step in reversed(model.steps):
        for y in step.node.outputs:
            if y in costs and y not in sums.terms and (step in ways or step in gains):
                sums.totals[y], goals[y] = [], (y, y)
        if not (step.node.outputs and (y := step.node.outputs[0]) in goals and step.rule):
            continue
        found, is_addition = step.rule.found, _is_addition(step)
        for slot in linear.get(step, found.added):
            if (x := step.operands[slot]) is None:
                continue
            if step in linear and _is_term(model, x, costs):
                sums.terms.add(x)
                keeps_rows = (
                    found.rule.reshapes and x.type.rank and sizes.same_shape(x.type.shape[-1:], y.type.shape[-1:])
                )
                goals[x] = goals[y] if is_addition else (None, goals[y][1] if keeps_rows else None)
            elif (goal := goals[y][x.type.rank <= 1]) and _can_wait(model, step, slot, costs, is_addition):
                sums.totals[goal].insert(0, x)
                sums.late.add((step, slot))
            else:
                sums.once.add((step, slot))
    return sums


def _is_term(model: Model, x: Value | None, costs: Mapping[Value, _Cost]) -> bool:
    return x is not None and x in costs and len(model.uses[x]) == 1


def _total(model: Model, step: Step, slots: Sequence[int], costs: Mapping[Value, _Cost]) -> _Cost:
    terms = [costs[x] for slot in slots if (x := step.operands[slot]) and _is_term(model, x, costs)]
    return sum(count for count, _ in terms), sum(size for _, size in terms)


def _linear_slots(model: Model, step: Step, costs: Mapping[Value, _Cost]) -> Sequence[int]:
    """The slots that a whole step is best taken as linear in, if a term arrives at one."""
    if step.rule is None or step.written or step.matrices or len(step.node.outputs) != 1:
        return ()
    found = step.rule.found
    options = [[*slots, *found.added] for slots in found.linear if _total(model, step, slots, costs)[0]]
    return max(options, key=lambda slots: _total(model, step, slots, costs), default=())


def _is_addition(step: Step) -> bool:
    return step.node.is_addition and all(x and x.type.dtype is step.node.outputs[0].type.dtype for x in step.operands)


def _can_wait(model: Model, step: Step, slot: int, costs: Mapping[Value, _Cost], is_addition: bool) -> bool:
    """Whether the step's result is that of the step without this operand, plus the operand."""
    assert step.rule is not None
    x, y, found = step.operands[slot], step.node.outputs[0], step.rule.found
    if x is None or x in model.state or x.type.dtype is not y.type.dtype:
        return False
    if is_addition:
        other = step.operands[1 - slot]
        return other is not None and sizes.same_shape(other.type.shape, y.type.shape)
    axes = step.rule.ports[slot]
    is_aligned = all(own in (other, ((),)) for own, other in zip(axes[::-1], found.results[0][::-1], strict=False))
    is_optional = step.node.input_ports()[slot][0].kind is Kind.OPTIONAL
    return found.rule.product and slot in found.added and is_optional and is_aligned and x.type.rank <= y.type.rank

"""Account for a sum that has the right products in the wrong amounts: too few, too many, or wrongly scaled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ge_builder.analysis.proof.frames import same
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import Amount, Landmark, Landmarks, amounts, by_factors, nearly
from ge_builder.analysis.proof.layouts import padding_kept
from ge_builder.analysis.proof.mistakes import (
    ADDS_TO_PARTIAL,
    READS_PADDING,
    TAKES_PARTIAL,
    Finding,
    Mistake,
    group_words,
    product_words,
)
from ge_builder.analysis.proof.peers import Peers
from ge_builder.analysis.proof.problem import Claim
from ge_builder.analysis.proof.terms import Factors, Terms
from ge_builder.analysis.proof.trails import (
    atoms_of,
    atoms_within,
    back_from,
    call_like,
    has_kind,
    has_padding,
    holds_gathered,
    is_linear,
    kinds_of,
    lacks_terms_in_places,
    last_step,
    moves_before,
    of_both_signs,
    onward,
    scalings_in,
    selects,
)
from ge_builder.analysis.proof.values import Held

_FURTHEST = 400
"""How many values back a wrong factor is looked for."""


class Gap(NamedTuple):
    """One kind of product of which a sum has another amount than it should."""

    factors: Factors
    got: Amount | None
    wanted: Amount | None
    others_are_right: bool


class Totals:
    def __init__(self, claim: Claim, landmarks: Landmarks, holdings: Holdings, peers: Peers) -> None:
        self._claim, self._landmarks, self._holdings, self._peers = claim, landmarks, holdings, peers
        self._ranks = len(claim.ranks)
        self._read_whole = {x for held in landmarks.values if not is_linear(held) for x in held.sources}
        """The one-rank graph's values that a nonlinear operator or a product takes."""

    def in_operands(self, consumer: Held) -> Finding | None:
        for operand in consumer.sources:
            for block in operand.tensor.blocks[:16]:
                gap = gap_between(block.terms, wanted := self._counterpart(block.terms, consumer))
                if gap and _passes_through(operand, block.terms, wanted, consumer):
                    continue
                if gap and (found := self.explain(operand, gap, consumer)):
                    return found
        return None

    def _counterpart(self, terms: Terms, consumer: Held) -> Terms:
        """The sum in the one-rank graph that is most like an operand."""
        own = amounts(terms)
        marks = [mark for factors in own if factors for mark in self._landmarks.having(factors)]
        like = call_like(consumer, self._landmarks)

        def likeness(mark: Landmark) -> tuple[object, ...]:
            theirs = amounts(mark.block.terms)
            overlap = len(own.keys() & theirs.keys()) / len(own.keys() | theirs.keys())
            equal = sum(_equal(own[k], theirs[k]) for k in own.keys() & theirs.keys())
            covers = all(theirs[k].products >= own[k].products for k in own.keys() & theirs.keys())
            is_read = mark.held.tensor.sealed is not None or mark.held in self._read_whole
            return (
                like is not None and mark.held in like.sources and mark.tensor is mark.held.tensor,
                is_read,
                overlap,
                covers,
                equal,
            )

        return max(marks, key=likeness).block.terms if marks else terms

    def explain(self, held: Held, gap: Gap, consumer: Held | None) -> Finding | None:
        chain = sorted(back_from(held, lambda x: has_kind(x, gap.factors)), key=lambda x: -x.order)
        if gap.got is None or gap.wanted is None:
            if gap.got is None and consumer is not None and lacks_terms_in_places(held):
                return consumer, Mistake.PADDING, READS_PADDING
            if gap.got is None and not has_padding(held):
                if not has_kind(held, gap.factors) and any(has_kind(x, gap.factors) for x in self._peers.of(held)):
                    return self._shared_out(held)
                text = f"lacks {product_words(gap.factors)}, which the one-rank graph adds. Add it, once."
                made = [held, *(x.sources[0] for x in moves_before(held))][-1]
                return last_step(made if made.sources else held), Mistake.MISSING_TERM, text
            if gap.got is None:
                return padding_kept(last_step(held))
            joined = next((x for x in chain if not any(kinds_of(y) >= kinds_of(x) for y in x.sources)), held)
            text = f"adds {product_words(gap.factors)}, which the one-rank graph does not add there."
            return joined, Mistake.OTHER, text
        sums = [x for x in chain if x.sums_ranks]
        if gap.got.products < gap.wanted.products:
            if self._is_complete_in_places(held, gap):  # the sums that completed those are right
                chain = [x for x in chain if not x.sums_ranks or self._holdings.partial_sum(x)]
            found = self._partial(held, chain, [x for x in chain if x.sums_ranks], consumer)
            return None if found[0] is consumer and not self._holdings.partial_sum(held) else found
        if gap.got.products > gap.wanted.products:
            if sums and any(holds_gathered(x) for x in chain):
                text = "lets through indices that are another rank's, so their rows are counted more than once."
                return last_step(sums[0].sources[0]), Mistake.WRONG_OFFSET, f"{text} Mask all but this rank's."
            if sums and not any(self._holdings.partial_sum(x) for x in sums[0].sources):
                return self.sum_of_different_parts(sums[0])
            text = "adds up terms that overlap, or more of them than the one-rank graph. Check each rank's range."
            return (sums or chain)[0], Mistake.WRONG_OFFSET, text
        return self._scale(held, gap, consumer)

    @staticmethod
    def _is_complete_in_places(held: Held, gap: Gap) -> bool:
        found = (amounts(block.terms).get(gap.factors) for block in held.tensor.blocks)
        return any(x and gap.wanted and x.products == gap.wanted.products for x in found)

    def _shared_out(self, held: Held) -> Finding:
        """For a sum of which other ranks have whole terms, such as their experts' or a bias, that this one lacks."""
        varies = list(back_from(held, lambda x: x.rank == held.rank and not self._peers.agree(x) and is_linear(x)))
        steps = [x for x in varies if any(kinds_of(y) - {()} and self._peers.agree(y) for y in x.sources)]
        text = "has only this rank's terms of a sum, and no all-reduce brings the others. All-reduce them first."
        return min(steps, key=lambda x: x.order, default=last_step(held)), Mistake.MISSING_REDUCTION, text

    def _partial(self, held: Held, chain: Sequence[Held], sums: Sequence[Held], consumer: Held | None) -> Finding:
        if sums and sums[0].group and sums[0].group[2] < self._ranks:
            text = f"sums over {group_words(sums[0])}, which holds only some of the terms."
            return sums[0], Mistake.WRONG_GROUP, f"{text} Use the group of all the ranks that share this sum."
        if sums:
            culprit = last_step(sums[0].sources[0]) if holds_gathered(held) else chain[-1]
            where = sums[0].at.source or sums[0].at.name
            text = f"leaves out terms that no other rank has, so the sum at {where} lacks them."
            return culprit, Mistake.WRONG_OFFSET, f"{text} Check which part each rank takes."
        for operand in chain[-1].sources:  # multiplied out, a product of a partial sum is one too
            if kinds_of(operand) != kinds_of(chain[-1]) and (earlier := self._holdings.partial_sum(operand)):
                own = sorted(back_from(operand, lambda x: has_kind(x, earlier[0])), key=lambda x: -x.order)
                return self._partial(operand, own, [x for x in own if x.sums_ranks], chain[-1])
        for step in reversed(chain):
            is_sent = step.group and step.at.op_type != "HcomReceive"
            cuts = (x for x in moves_before(step) if selects(x) and self._holdings.partial_sum(x))
            if cut := next((x for x in cuts if is_sent or self._peers.is_cut(x)), None):
                text = "takes the rank's part of a partial sum, and leaves out the other ranks' terms of it."
                return cut, Mistake.MISSING_REDUCTION, f"{text} Use a reduce-scatter."
            if is_sent and consumer and consumer.call and consumer.call.name in ("ReduceMax", "ReduceMin"):
                return consumer, Mistake.WRONG_REDUCTION, "takes an extreme of the ranks' partial sums. Add them up."
            if is_sent:
                return step, Mistake.WRONG_REDUCTION, "moves partial sums, and nothing adds them up. Use a reduction."
            partial = [bool(self._holdings.partial_sum(x)) for x in step.sources if any(kinds_of(x))]
            is_bias = any(not x.sources and not x.at.is_input for x in step.sources)
            if is_bias and any(x.group and step in x.sources for x in chain):
                continue  # a bias may join a partial sum, if the collective after it sums
            if is_linear(step) and any(partial) and not all(partial) and not step.group:
                return step, Mistake.MISSING_REDUCTION, ADDS_TO_PARTIAL
        if consumer is None:
            text = "gives a partial sum, which reaches an output with no reduction. All-reduce it."
            return chain[-1], Mistake.MISSING_REDUCTION, text
        found = consumer.call and consumer.call.found
        if is_linear(consumer) or (found and any(consumer.operands[k] is held for own in found.linear for k in own)):
            text = "takes a partial sum that no all-reduce completes. All-reduce it first."
            return consumer, Mistake.MISSING_REDUCTION, text
        return consumer, Mistake.NONLINEAR_ON_PARTIAL, TAKES_PARTIAL

    def _scale(self, held: Held, gap: Gap, consumer: Held | None) -> Finding | None:
        assert gap.got is not None and gap.wanted is not None
        if not gap.wanted.coefficient:
            return None
        ratio = gap.got.coefficient / gap.wanted.coefficient
        atoms = atoms_within([tuple(x for x in held.tensor.terms if x.factors == gap.factors)], through_sums=True)
        near = list(back_from(held, lambda x: bool(atoms & atoms_of(x)) or not atoms, _FURTHEST))
        steps = [
            (x, factor, factors) for x in sorted(near, key=lambda x: -x.order) for factor, factors in scalings_in(x)
        ]
        steps = [x for x in steps if not x[0].sums_ranks or _counts_twice(x[0], x[2])]
        exact = [x for x in steps if any(nearly(x[1] ** power, ratio) for power in (1, 2))]
        exact.sort(key=lambda x: (self._is_also_in_reference(*x[1:]), x[2] != gap.factors))
        steps = [x for x in steps if x[2] == gap.factors] or steps
        scaled = [x for x in steps if not x[0].sums_ranks]
        scaled = [x for x in scaled if not self._is_also_in_reference(*x[1:])] or scaled
        joins = self._first_join(held, gap.factors)
        unscaled = (joins if gap.others_are_right else None) or consumer or held
        step, factor, factors = (exact or scaled or steps or [(unscaled, 1.0, gap.factors)])[0]
        if joins and not step.sources and self._is_folded_in(factor, step.rank):
            text = f"adds a term that lacks the factor {factor:.4g}, which is folded into {step.at.label}."
            return joins, Mistake.WRONG_SCALE, f"{text} Scale all the terms."
        if step.at.op_type == "ReduceMean" and (total := _sum_of_means(step, near, ratio)):
            text = f"adds up the ranks' own means from {step.at.label}, which gives {ratio:.4g} times the whole one."
            return total, Mistake.WRONG_SCALE, f"{text} Divide the sum by the number of ranks."
        if not step.sources and self._shares_its_line(step):
            step = min((x for x in (*near, consumer) if x and step in x.sources), key=lambda x: x.order, default=step)
        if not (step.sums_ranks and step.group and exact):
            text = f"leaves {product_words(gap.factors)} {ratio:.4g} times what it is in the one-rank graph."
            return step, Mistake.WRONG_SCALE, f"{text} Check the factor, and the count that a mean divides by."
        where, times = step.at.source or step.at.name, f"{factor:.3g} times"
        # The kinds of product that the ranks hold different parts of.
        held_by = [by_factors(tuple(x.tensor.terms)) for x in step.sources]
        parts = {
            k for own in held_by for k in own if any(set(other.get(k, own[k])) != set(own[k]) for other in held_by)
        }
        parts |= {k for own in held_by for k in own if k != factors and not all(k in other for other in held_by)}
        if not parts and (user := _taken_in_by(step, [*near, *filter(None, [consumer])])):
            text = f"takes a value that other ranks add too, so the all-reduce at {where} counts it {times}."
            return user, Mistake.COUNTED_ON_EVERY_RANK, f"{text} Add it on one rank, or after the all-reduce."
        if not parts and not self._holdings.partial_sum(step.sources[0]):
            if step.at.op_type == "HcomReduceScatter" and (total := _just_summed(step)):
                text = f"completes a sum that {step.at.label} reduces again, which counts it {times}. Remove it."
                return total, Mistake.SURPLUS_REDUCTION, text
            text = f"sums a value that the ranks of {group_words(step)} all hold, which counts it {times}. Remove it."
            return step, Mistake.SURPLUS_REDUCTION, text
        own = next(x for x in step.sources if has_kind(x, factors))
        chain = sorted(back_from(own, lambda x: has_kind(x, factors)), key=lambda x: x.order)
        joined = next((x for x in chain if kinds_of(x) & parts), step)
        if joined is step and own.at.outputs[0] not in step.at.inputs:  # the laws took the rank's sum apart
            joined = next((x for x in self._peers.values_of(own.rank) if own in x.sources and is_linear(x)), step)
        if joined is step or factors in parts:
            text = f"sums terms that several ranks of {group_words(step)} hold, which counts them {times}."
            return step, Mistake.WRONG_GROUP, f"{text} Sum over ranks with different parts."
        text = (
            f"adds to a partial sum a value that other ranks add too, so the all-reduce at {where} counts it {times}."
        )
        return joined, Mistake.COUNTED_ON_EVERY_RANK, f"{text} Add it after the all-reduce."

    @staticmethod
    def _first_join(held: Held, factors: Factors) -> Held | None:
        """The first sum, on the way to a value, of this kind of product and another."""
        chain = back_from(held, lambda x: has_kind(x, factors))
        sums = (x for x in chain if x.sources and any(len(by_factors(y.terms)) > 1 for y in x.tensor.blocks))
        return min(sums, key=lambda x: x.order, default=None)

    def _is_folded_in(self, factor: float, rank: int) -> bool:
        """Whether the one-rank graph has a step that multiplies by this number, and the rank has none."""

        def has_step(values: Iterable[Held]) -> bool:
            scalings = (x for x in values if x.is_plain and x.at.op_type in ("Mul", "Muls", "Div", "RealDiv"))
            return any(nearly(own, factor) for x in scalings for own, _ in scalings_in(x))

        return has_step(self._landmarks.values) and not has_step(self._peers.values_of(rank))

    def _shares_its_line(self, constant: Held) -> bool:
        """Whether one function made it and others, so that the line that uses it says more."""
        nodes = self._claim.ranks[constant.rank].nodes
        return sum(node.is_start and node.source == constant.at.source for node in nodes) > 1

    def _is_also_in_reference(self, factor: float, factors: Factors) -> bool:
        values = {mark.held for mark in self._landmarks.having(factors)}
        return any(nearly(own, factor) and kind == factors for x in values for own, kind in scalings_in(x))

    def sum_of_different_parts(self, held: Held) -> Finding:
        pads = (x for x in moves_before(held.sources[-1]) if x.call and x.call.name.startswith("Pad"))
        if (pad := next(pads, None)) is not None:
            return pad, Mistake.WRONG_OFFSET, "puts the rank's part where another rank's belongs. Check the paddings."
        if any(map(self._holdings.partial_sum, held.sources)) and not self._claim.has_sub_groups:
            text = "sums terms of different elements: the ranks split both the summed axis and another one."
            return held, Mistake.WRONG_AXIS, f"{text} Gather that one before the product, or keep the weights whole."
        if any(map(self._holdings.partial_sum, held.sources)):
            text = f"sums over {group_words(held)}, whose ranks hold terms of different elements."
            return held, Mistake.WRONG_GROUP, f"{text} Use the group of the ranks that share one sum."
        text = "adds up different parts of a value, which are no partial sums. Join them with an all-gather."
        return held, Mistake.WRONG_REDUCTION, text


def _passes_through(operand: Held, got: Terms, wanted: Terms, consumer: Held) -> bool:
    """Whether an operand of a product is off by one factor, which then is only a factor of the result."""
    found = consumer.call and consumer.call.found
    slots = [*found.added, *(k for own in found.linear for k in own)] if found and found.rule.product else []
    own, theirs = amounts(got), amounts(wanted)
    if not any(consumer.operands[k] is operand for k in slots) or own.keys() != theirs.keys():
        return False
    ratios = [x.coefficient / (theirs[k].coefficient or math.inf) for k, x in own.items()]
    return all(x.products == theirs[k].products for k, x in own.items()) and all(nearly(x, ratios[0]) for x in ratios)


def _taken_in_by(total: Held, later: Sequence[Held]) -> Held | None:
    """For a sum over ranks that the laws moved before a call: that call, if the ranks give it different terms."""
    users = (x for x in later if total in x.sources and total.type is not total.at.outputs[0].type)
    return next((x for x in users if any(y.sums_ranks and _addends_differ(y) for y in x.sources)), None)


def _just_summed(scatter: Held) -> Held | None:
    """The all-reduce whose result a reduce-scatter takes. Only the scatter gives the shape that is needed."""
    own = next((x for x in scatter.sources if x.rank == scatter.rank), scatter.sources[0])
    made = [own, *(x.sources[0] for x in moves_before(own) if not x.group)][-1]
    return made if made.sums_ranks and made.type.size == made.sources[0].type.size else None


def _sum_of_means(mean: Held, near: Sequence[Held], ratio: float) -> Held | None:
    """The mean of a rank's part is right so far, if a sum over equal parts takes it."""
    later = onward(mean, near, is_linear)
    return next((x for x in later if x.sums_ranks and x.group and nearly(x.group[2], ratio)), None)


def _addends_differ(total: Held) -> bool:
    return not all(same(x.tensor, total.sources[0].tensor) for x in total.sources)


def _counts_twice(total: Held, factors: Factors) -> bool:
    """Whether several addends of a sum over ranks hold some of the same products."""

    def products(held: Held) -> int:
        return max((amounts(x.terms).get(factors, Amount(0, 0)).products for x in held.tensor.blocks), default=0)

    return products(total) < sum(map(products, total.sources))


def _equal(a: Amount, b: Amount) -> bool:
    return a.products == b.products and a.is_as_large(b)


def gap_between(got: Terms, wanted: Terms) -> Gap | None:
    if centred := of_both_signs(wanted):  # the amounts of a value and of its mean would cancel
        added, taken = (
            [tuple(x for x in terms if (x.factors in centred and x.coefficient < 0) is side) for terms in (got, wanted)]
            for side in (False, True)
        )
        return gap_between(*added) or gap_between(*taken)
    own, theirs = amounts(got), amounts(wanted)
    for factors, terms in by_factors(wanted).items():  # parts that are weighted unevenly may be right on average
        if factors in own and _equal(own[factors], theirs[factors]) and len(terms) == 1:
            extreme = max((x.coefficient for x in got if x.factors == factors), key=abs)
            own[factors] = own[factors]._replace(coefficient=extreme)
    right = {k for k in own.keys() & theirs.keys() if _equal(own[k], theirs[k])}
    gaps = [Gap(k, own.get(k), theirs.get(k), bool(right)) for k in own | theirs if k not in right]
    return min(
        gaps,
        key=lambda x: 2 if x.got is None or x.wanted is None else x.got.products == x.wanted.products,
        default=None,
    )

"""Find the first wrong node of a failed attempt, and the kind of mistake.

The search goes back from a wrong output while the operands are wrong too: while they hold atoms, or pairs of
coordinates, that the one-rank graph never has. It ends at a node whose operands are made of the right products. Then
either an operand has them in the wrong amounts, and the sum is followed back to where that came about, or the
operands don't belong together.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ge_builder.analysis.proof.algebra import MAX, MIN
from ge_builder.analysis.proof.atoms import Atom
from ge_builder.analysis.proof.attempt import Attempt, Wrong
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.frames import differences
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import Amount, Landmarks, amounts, ancestors, nearly
from ge_builder.analysis.proof.tensors import Tensor
from ge_builder.analysis.proof.terms import Factors, Terms
from ge_builder.analysis.proof.trails import (
    atoms_of,
    atoms_within,
    back_from,
    has_kind,
    has_padding,
    holds_gathered,
    is_linear,
    is_scrambled,
    kinds_of,
    last_step,
    moves_before,
    scalings_in,
)
from ge_builder.analysis.proof.values import Held
from ge_builder.ops.indexing.factors import Role

_KEEPS_PADDING = "keeps padding in place of data. Check which rows are cut off."
_FURTHEST = 400
"""How many values back a wrong factor is looked for."""


class Mistake(enum.StrEnum):
    MISSING_REDUCTION = "missing reduction"
    SURPLUS_REDUCTION = "surplus reduction"
    WRONG_REDUCTION = "wrong reduction"
    WRONG_GROUP = "wrong group"
    WRONG_SCALE = "wrong scale"
    WRONG_OFFSET = "wrong offset"
    WRONG_AXIS = "wrong axis"
    WRONG_ORDER = "wrong order"
    PADDING = "unmasked padding"
    COUNTED_ON_EVERY_RANK = "counted on every rank"
    NONLINEAR_ON_PARTIAL = "nonlinear operator on a partial sum"
    MISSING_TERM = "missing term"
    MISMATCHED_CALLS = "mismatched collectives"
    OTHER = "different computation"


class Blame(NamedTuple):
    held: Held
    """The first wrong node's result."""
    mistake: Mistake
    text: str
    """What the node does wrong, as a sentence that goes on from its name, and the fix."""
    reached: int
    """How many values the ranks had made by the time that something was wrong: later is nearer to the truth."""


class Gap(NamedTuple):
    """One kind of product of which a sum has another amount than it should."""

    factors: Factors
    got: Amount | None
    wanted: Amount | None


class Examiner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        reference = attempt.reference
        values = [x for x in (*reference.values.values(), *reference.buffers.values()) if isinstance(x.formula, Tensor)]
        self.landmarks = Landmarks(ancestors(values))
        self.holdings = Holdings(self.landmarks)
        self._first = self.landmarks.values[-1].order
        self._fits: dict[Tensor, bool] = {}
        self._relevant: set[Atom] = set()
        self._read_whole = {x for held in self.landmarks.values if not is_linear(held) for x in held.sources}
        """The one-rank graph's values that a nonlinear operator or a product takes."""

    def blame(self) -> Blame:
        distinct = {(x.held.tensor, x.expected): x for x in reversed(self._attempt.wrong)}
        found = [self._blame(wrong) for wrong in list(distinct.values())[::-1][:16]]
        return min(found, key=lambda blame: (blame.reached, blame.mistake is Mistake.OTHER))

    def _blame(self, wrong: Wrong) -> Blame:
        cells = [] if wrong.expected is None else list(differences(wrong.held.tensor, wrong.expected))
        self._relevant = atoms_within([cell.operands[0] for cell in cells] or [tuple(wrong.held.tensor.terms)])
        if self._is_bad(wrong.held):
            bad = list(back_from(wrong.held, self._is_bad))
            first = min((x for x in bad if not any(map(self._is_bad, x.sources))), key=lambda x: x.order)
            held, mistake, text = self._at_node(first)
            if mistake in (Mistake.OTHER, Mistake.WRONG_OFFSET, Mistake.WRONG_AXIS):
                held, mistake, text = self._after_local_extreme(first, bad) or (held, mistake, text)
            cuts = [
                x
                for x in bad
                if x.order > held.order and x.call and x.call.found and Role.DROPPED in x.call.found.roles.values()
            ]
            if mistake is Mistake.PADDING and cuts:
                held, text = min(cuts, key=lambda x: x.order), _KEEPS_PADDING
            return self._made(first, held, mistake, text)
        if wrong.expected is None:
            return self._made(wrong.held, *self._misshapen(wrong))
        for cell in cells:
            if (gap := _gap(*cell.operands)) and (found := self._amount(wrong.held, gap, None)):
                return self._made(wrong.held, *found)
        found = self._misplaced(wrong.held, [wrong.held], f"{wrong.what} has them")
        return self._made(wrong.held, *found)

    def _made(self, noticed: Held, held: Held, mistake: Mistake, text: str) -> Blame:
        position = {node: k for k, node in enumerate(self._attempt.problem.live[noticed.rank])}
        share = position.get(noticed.at, len(position)) / (len(position) + 1)
        return Blame(held, mistake, text, int(share * 1e6) * len(self._attempt.ranks) + noticed.rank)

    def _is_bad(self, held: Held) -> bool:
        tensor = held.tensor
        if any(atom.foreign and atom in self._relevant for term in tensor.terms for atom, _ in term.factors):
            return True
        if tensor not in self._fits:
            known = (x for x in tensor.blocks if not any(atom.foreign for term in x.terms for atom, _ in term.factors))
            self._fits[tensor] = all(map(self.landmarks.fits, known))
        return not self._fits[tensor]

    def _at_node(self, held: Held) -> tuple[Held, Mistake, str]:
        """The node's operands are made of the right products, and its result is not."""
        if not held.sources:
            return held, Mistake.OTHER, "is no part of any of the one-rank graph's constants."
        if held.group and held.group[0] not in ("", "sum") and self.holdings.partial_sum(held.sources[0]):
            return held, Mistake.WRONG_REDUCTION, f'takes the {held.group[0]} of partial sums. Use reduction="sum".'
        if held.group and held.group[0] not in ("", "sum"):
            text = f"takes the {held.group[0]} over the ranks of {_group(held)}, which the one-rank graph does not."
            return held, Mistake.WRONG_REDUCTION, f"{text} Check the reduction and the group."
        if held.sums_ranks:
            return self._sum_of_different_parts(held)
        for operand in () if is_linear(held) else held.sources:
            for block in operand.tensor.blocks[:16]:
                gap = _gap(block.terms, self._counterpart(block.terms, held))
                if gap and (found := self._amount(operand, gap, held)):
                    return found
        if found := self._too_little_of_an_axis(held):
            return found
        if (
            holds_gathered(held)
            and held.tensor.terms
            and not held.tensor.foreign
            and not any(map(holds_gathered, held.sources))
        ):
            text = "gives rows for indices that are not this rank's, or the wrong rows for its own."
            return held, Mistake.WRONG_OFFSET, f"{text} Subtract the rank's first row, and mask the others' indices."
        if any(not block.terms for x in held.sources for block in x.tensor.blocks) and has_padding(held):
            return held, Mistake.PADDING, "reads padding as if it were data. Cut the padding off first, or mask it."
        like = self._like(held)
        if like is None and held.tensor.foreign and len(held.sources) == 1 and not is_scrambled(held.sources[0]):
            return held, Mistake.OTHER, "computes something that the one-rank graph does not."
        if like is None and len(held.sources) > 1 and not held.tensor.foreign and not self._same_products(held):
            return held, Mistake.OTHER, "combines values that the one-rank graph does not combine. Check its operands."
        return self._misplaced(held, held.sources, f"{held.at.label} takes them")

    def _sum_of_different_parts(self, held: Held) -> tuple[Held, Mistake, str]:
        pads = (x for x in moves_before(held.sources[-1]) if x.call and x.call.name.startswith("Pad"))
        if (pad := next(pads, None)) is not None:
            return pad, Mistake.WRONG_OFFSET, "puts the rank's part where another rank's belongs. Check the paddings."
        if any(map(self.holdings.partial_sum, held.sources)):
            text = f"sums over {_group(held)}, whose ranks hold terms of different elements."
            return held, Mistake.WRONG_GROUP, f"{text} Use the group of the ranks that share one sum."
        text = "adds up different parts of a value, which are no partial sums. Join them with an all-gather."
        return held, Mistake.WRONG_REDUCTION, text

    @staticmethod
    def _after_local_extreme(first: Held, bad: Sequence[Held]) -> tuple[Held, Mistake, str] | None:
        """The maximum of a rank's part is right so far; what is done with it is wrong."""
        kinds = {atom.key for atom in atoms_of(first) if atom.foreign}
        if first.group or len(first.sources) != 1 or not kinds or not kinds <= {MAX, MIN}:
            return None
        users = (x for x in bad if x.order > first.order and x.rank == first.rank and not any(moves_before(x)))
        user, (kind,) = min(users, key=lambda x: x.order, default=first), kinds.pop()
        if user.group and user.group[0] != kind:
            return user, Mistake.WRONG_REDUCTION, f'takes the {user.group[0]} of the ranks\' own {kind}. Use "{kind}".'
        if user.group:
            return user, Mistake.WRONG_GROUP, f"takes the {kind} over {_group(user)}, which holds only some elements."
        text = f'uses the {kind} of only this rank\'s part. All-reduce it with reduction="{kind}" first.'
        return user, Mistake.MISSING_REDUCTION, text

    def _same_products(self, held: Held) -> bool:
        return all(self.landmarks.having(term.factors) for term in held.tensor.terms if term.factors)

    def _like(self, held: Held) -> Held | None:
        """The one-rank graph's call of the same operator on the same kinds of product."""
        own = [kinds_of(x) for x in held.sources]
        calls = (x for x in self.landmarks.values if x.call and held.call and x.call.name == held.call.name)
        return next((x for x in calls if [kinds_of(y) for y in x.sources] == own), None)

    def _counterpart(self, terms: Terms, consumer: Held) -> Terms:
        """The sum in the one-rank graph that is most like an operand."""
        own = amounts(terms)
        marks = [mark for factors in own if factors for mark in self.landmarks.having(factors)]
        like = self._like(consumer)

        def likeness(mark: tuple[Held, Tensor, object]) -> tuple[object, ...]:
            theirs = amounts(mark[2].terms)  # type: ignore[attr-defined]
            overlap = len(own.keys() & theirs.keys()) / len(own.keys() | theirs.keys())
            equal = sum(_equal(own[k], theirs[k]) for k in own.keys() & theirs.keys())
            covers = all(theirs[k].products >= own[k].products for k in own.keys() & theirs.keys())
            is_read = mark[0].tensor.sealed is not None or mark[0] in self._read_whole
            return (
                like is not None and mark[0] in like.sources and mark[1] is mark[0].tensor,
                is_read,
                overlap,
                covers,
                equal,
            )

        return max(marks, key=likeness).block.terms if marks else terms

    def _amount(self, held: Held, gap: Gap, consumer: Held | None) -> tuple[Held, Mistake, str] | None:
        chain = sorted(back_from(held, lambda x: has_kind(x, gap.factors)), key=lambda x: -x.order)
        if gap.got is None or gap.wanted is None:
            if not has_padding(held) and gap.got is None:
                text = f"lacks {_name(gap.factors)}, which the one-rank graph adds. Add it, once."
                return last_step(held), Mistake.MISSING_TERM, text
            if gap.got is None:
                return last_step(held), Mistake.PADDING, _KEEPS_PADDING
            joined = next((x for x in chain if not any(kinds_of(y) >= kinds_of(x) for y in x.sources)), held)
            return joined, Mistake.OTHER, f"adds {_name(gap.factors)}, which the one-rank graph does not add there."
        sums = [x for x in chain if x.sums_ranks]
        if gap.got.products < gap.wanted.products:
            return self._partial(held, chain, sums, consumer)
        if gap.got.products > gap.wanted.products:
            if sums and any(holds_gathered(x) for x in chain):
                text = "lets through indices that are another rank's, so their rows are counted more than once."
                return last_step(sums[0].sources[0]), Mistake.WRONG_OFFSET, f"{text} Mask all but this rank's."
            if sums and not any(self.holdings.partial_sum(x) for x in sums[0].sources):
                return self._sum_of_different_parts(sums[0])
            text = "adds up terms that overlap, or more of them than the one-rank graph. Check each rank's range."
            return (sums or chain)[0], Mistake.WRONG_OFFSET, text
        return self._scale(held, gap, consumer)

    def _partial(
        self, held: Held, chain: Sequence[Held], sums: Sequence[Held], consumer: Held | None
    ) -> tuple[Held, Mistake, str]:
        ranks = len(self._attempt.ranks)
        if sums and sums[0].group and sums[0].group[2] < ranks:
            text = f"sums over {_group(sums[0])}, which holds only some of the terms."
            return sums[0], Mistake.WRONG_GROUP, f"{text} Use the group of all the ranks that share this sum."
        if sums:
            culprit = last_step(sums[0].sources[0]) if holds_gathered(held) else chain[-1]
            where = sums[0].at.source or sums[0].at.name
            text = f"leaves out terms that no other rank has, so the sum at {where} lacks them."
            return culprit, Mistake.WRONG_OFFSET, f"{text} Check which part each rank takes."
        for operand in chain[-1].sources:  # multiplied out, a product of a partial sum is one too
            if kinds_of(operand) != kinds_of(chain[-1]) and (earlier := self.holdings.partial_sum(operand)):
                own = sorted(back_from(operand, lambda x: has_kind(x, earlier[0])), key=lambda x: -x.order)
                return self._partial(operand, own, [x for x in own if x.sums_ranks], chain[-1])
        for step in reversed(chain):
            partial = [bool(self.holdings.partial_sum(x)) for x in step.sources if any(kinds_of(x))]
            if is_linear(step) and any(partial) and not all(partial) and not step.group:
                text = "adds a value that is complete to a partial sum, and no all-reduce completes that sum."
                return step, Mistake.MISSING_REDUCTION, f"{text} All-reduce the partial sum first."
        if consumer is None:
            gather = next((x for x in chain if x.group), None)
            if gather is not None:
                return gather, Mistake.WRONG_REDUCTION, "moves partial sums, and nothing adds them up. Use a reduction."
            text = "gives a partial sum, which reaches an output with no reduction. All-reduce it."
            return chain[-1], Mistake.MISSING_REDUCTION, text
        found = consumer.call and consumer.call.found
        if is_linear(consumer) or (found and any(consumer.operands[k] is held for own in found.linear for k in own)):
            text = "takes a partial sum that no all-reduce completes. All-reduce it first."
            return consumer, Mistake.MISSING_REDUCTION, text
        text = "is not linear, and takes a partial sum. All-reduce the sum first."
        return consumer, Mistake.NONLINEAR_ON_PARTIAL, text

    def _scale(self, held: Held, gap: Gap, consumer: Held | None) -> tuple[Held, Mistake, str] | None:
        assert gap.got is not None and gap.wanted is not None
        if not gap.wanted.coefficient:
            return None
        ratio = gap.got.coefficient / gap.wanted.coefficient
        atoms = atoms_within([tuple(x for x in held.tensor.terms if x.factors == gap.factors)], through_sums=True)
        near = list(back_from(held, lambda x: bool(atoms & atoms_of(x)) or not atoms, _FURTHEST))
        steps = [
            (x, factor, factors) for x in sorted(near, key=lambda x: -x.order) for factor, factors in scalings_in(x)
        ]
        steps = [x for x in steps if x[2] == gap.factors] or steps
        exact = [x for x in steps if any(nearly(x[1] ** power, ratio) for power in (1, 2))]
        scaled = [x for x in steps if not x[0].sums_ranks]
        scaled = [x for x in scaled if not self._is_also_in_reference(*x[1:])] or scaled
        step, factor, factors = (exact or scaled or steps or [(consumer or held, 1.0, gap.factors)])[0]
        if not (step.sums_ranks and step.group and exact):
            text = f"leaves {_name(gap.factors)} {ratio:.4g} times what it is in the one-rank graph."
            return step, Mistake.WRONG_SCALE, f"{text} Check the factor, and the count that a mean divides by."
        where, times = step.at.source or step.at.name, f"{factor:.3g} times"
        # The kinds of product that the ranks hold different parts of.
        first, *others = (set(x.tensor.terms) for x in step.sources)
        parts = {term.factors for other in others for term in first ^ other}
        if not parts and not self.holdings.partial_sum(step.sources[0]):
            text = f"sums a value that the ranks of {_group(step)} all hold, which counts it {times}. Remove it."
            return step, Mistake.SURPLUS_REDUCTION, text
        own = next(x for x in step.sources if has_kind(x, factors))
        chain = sorted(back_from(own, lambda x: has_kind(x, factors)), key=lambda x: x.order)
        joined = next((x for x in chain if kinds_of(x) & parts), step)
        if joined is step or factors in parts:
            text = f"sums terms that several ranks of {_group(step)} hold, which counts them {times}."
            return step, Mistake.WRONG_GROUP, f"{text} Sum over ranks with different parts."
        text = f"adds a value that every rank holds to a partial sum, so the all-reduce at {where} counts it {times}."
        return joined, Mistake.COUNTED_ON_EVERY_RANK, f"{text} Add it after the all-reduce."

    def _is_also_in_reference(self, factor: float, factors: Factors) -> bool:
        values = {mark.held for mark in self.landmarks.having(factors)}
        return any(nearly(own, factor) and kind == factors for x in values for own, kind in scalings_in(x))

    def _too_little_of_an_axis(self, held: Held) -> tuple[Held, Mistake, str] | None:
        like = self._like(held)
        if like is None or like.call is None or held.call is None or like.call.found is None or held.call.found is None:
            return None
        own, theirs = held.call.found, like.call.found
        for factor, size in own.sizes.items():
            if own.roles[factor] is Role.WHOLE and 0 < size < theirs.sizes.get(factor, 0):
                text = f"needs a whole axis of {theirs.sizes[factor]}, and is given this rank's {size} of it."
                return held, Mistake.WRONG_AXIS, f"{text} Split another axis, gather first, or reduce its statistics."
        if like.call.settings[0] != held.call.settings[0]:
            return held, Mistake.OTHER, f"has other settings than {like.at.label} in the one-rank graph."
        return None

    def _misplaced(self, held: Held, operands: Sequence[Held], then: str) -> tuple[Held, Mistake, str]:
        """The right values stand at the wrong places."""
        for operand in operands:
            moves = list(moves_before(operand))
            if moves and has_padding(operand):
                return last_step(operand), Mistake.PADDING, _KEEPS_PADDING
            if moves and is_scrambled(operand) and not any(map(is_scrambled, self._like_values(operand))):
                run = list(itertools.takewhile(lambda x: not x.group and is_scrambled(x), moves))
                culprit = (run or moves)[len(run) - 1 if run else 0]
                text = f"puts the elements in another order than the one-rank graph has, and {then} so."
                return (
                    culprit,
                    Mistake.WRONG_ORDER,
                    f"{text} Collectives join and cut axis 0: check the reshape and the transpose.",
                )
        if operands == [held]:
            text = "gives another part or order of the elements than this rank should hold. Check its offset and axis."
            return last_step(held), Mistake.WRONG_OFFSET, text
        text = "pairs parts that don't belong together. Give the rank the same range of each, along the same axis."
        return held, Mistake.WRONG_OFFSET, text

    def _like_values(self, held: Held) -> list[Held]:
        marks = [mark for factors in list(kinds_of(held))[:1] for mark in self.landmarks.having(factors)]
        return [mark.held for mark in marks if shape_of(mark.held.type) == shape_of(held.type)][-1:]

    @staticmethod
    def _misshapen(wrong: Wrong) -> tuple[Held, Mistake, str]:
        text = f"makes {wrong.what} {wrong.held.type}, and on one rank it is {wrong.reference.type}."
        fix = "Gather it along the right axis, or say with sharded= that the ranks hold parts of it."
        return last_step(wrong.held), Mistake.WRONG_AXIS, f"{text} {fix}"


def _equal(a: Amount, b: Amount) -> bool:
    return a.products == b.products and abs(a.coefficient - b.coefficient) <= 0.004 * abs(b.coefficient)


def _gap(got: Terms, wanted: Terms) -> Gap | None:
    own, theirs = amounts(got), amounts(wanted)
    gaps = [
        Gap(k, own.get(k), theirs.get(k))
        for k in own | theirs
        if not (k in own and k in theirs and _equal(own[k], theirs[k]))
    ]
    return min(
        gaps,
        key=lambda x: 2 if x.got is None or x.wanted is None else x.got.products == x.wanted.products,
        default=None,
    )


def _name(factors: Factors) -> str:
    leaves = [atom.leaf.name for atom, _ in factors if atom.leaf]
    if len(factors) == len(leaves) == 1:
        return leaves[0]
    return f"the product with {leaves[-1]}" if leaves else "a value" if factors else "a constant"


def _group(held: Held) -> str:
    assert held.group is not None
    return f'group "{held.group[1]}" ({held.group[2]} ranks)'

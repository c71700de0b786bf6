"""Find the first wrong node of a failed attempt, and the kind of mistake.

The search goes back from a wrong output while the operands are wrong too: while they hold atoms, or pairs of
coordinates, that the one-rank graph never has. It ends at a node whose operands are made of the right products. Then
either an operand has them in the wrong amounts (`totals`), or the operands don't belong together (`layouts`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ge_builder.analysis.proof.algebra import MAX, MIN
from ge_builder.analysis.proof.atoms import UNSPECIFIED, Atom
from ge_builder.analysis.proof.attempt import Attempt, Wrong
from ge_builder.analysis.proof.calls import Operation
from ge_builder.analysis.proof.frames import differences
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import Landmarks, ancestors
from ge_builder.analysis.proof.layouts import Layouts, padding_let_in
from ge_builder.analysis.proof.lookups import is_lookup
from ge_builder.analysis.proof.masks import Masks
from ge_builder.analysis.proof.mistakes import (
    ADDS_TO_PARTIAL,
    READS_PADDING,
    TAKES_PARTIAL,
    Finding,
    Mistake,
    group_words,
)
from ge_builder.analysis.proof.peers import Peers
from ge_builder.analysis.proof.tensors import Block, Tensor
from ge_builder.analysis.proof.totals import Totals, gap_between
from ge_builder.analysis.proof.trails import (
    atoms_of,
    atoms_within,
    back_from,
    call_like,
    has_padding,
    holds_gathered,
    is_linear,
    is_made_of_padding,
    last_step,
    moves_before,
    multiplies,
    onward,
    reveal_routed_rows,
)
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import Node
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.indexing.factors import Role
from ge_builder.ops.registry import op_for

_VAGUE = (Mistake.OTHER, Mistake.WRONG_OFFSET, Mistake.WRONG_AXIS)


class Blame(NamedTuple):
    held: Held
    """The first wrong node's result."""
    mistake: Mistake
    text: str
    """What the node does wrong, as a sentence that goes on from its name, and the fix."""
    reached: int
    """How many values the ranks had made by the time that something was wrong: later is nearer to the truth."""
    noticed: Held
    """The value in which it showed."""

    @property
    def may_cancel(self) -> bool:
        """Whether it showed in a rank's own maximum, which a more thorough attempt may see drop out again."""
        return self.noticed.is_plain and _is_own_extreme(self.noticed)


class Examiner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        reference = attempt.reference
        if attempt.routes is not None:
            reveal_routed_rows([*reference.values.values(), *(x.held for x in attempt.wrong)])
        values = [x for x in (*reference.values.values(), *reference.buffers.values()) if isinstance(x.formula, Tensor)]
        self.landmarks = Landmarks(ancestors(values))
        self.holdings = Holdings(self.landmarks)
        self._peers = Peers(attempt, self.landmarks, self.holdings)
        self._totals = Totals(attempt.problem.claim, self.landmarks, self.holdings, self._peers)
        self._layouts = Layouts(len(attempt.ranks), self.landmarks, self.holdings, self._peers)
        self._masks = Masks(self.landmarks, attempt.laws.lookups, self._peers)
        self._positions: dict[int, dict[Node, int]] = {}
        self._fits: dict[Tensor, bool] = {}
        self._relevant: set[Atom] = set()

    def blame(self) -> Blame:
        distinct = {(x.held.tensor, x.expected): x for x in reversed(self._attempt.wrong)}
        found = [self._blame(wrong) for wrong in list(distinct.values())[::-1][:16]]
        return min(found, key=lambda blame: (blame.reached, blame.mistake is Mistake.OTHER))

    def _blame(self, wrong: Wrong) -> Blame:
        cells = [] if wrong.expected is None else list(differences(wrong.held.tensor, wrong.expected))
        self._relevant = atoms_within([cell.operands[0] for cell in cells] or [tuple(wrong.held.tensor.terms)])
        if self._is_bad(wrong.held):
            bad = list(back_from(wrong.held, self._is_bad))
            first = min((x for x in bad if not any(map(self._is_bad, x.sources))), key=self._when)
            if is_lookup(first.tensor) and (masked := self._masks.after_indices(first, bad)):
                return self._made(first, *masked)
            return self._made(first, *self._in_the_light_of(bad, first, self._at_node(first)))
        if wrong.expected is None:
            return self._made(wrong.held, *self._misshapen(wrong))
        if wrong.held.at.is_variable and not wrong.held.sources and wrong.reference.sources:
            text = f"is never written on this rank, and the one-rank graph writes it at {wrong.reference.at.label}."
            return self._made(wrong.held, wrong.held, Mistake.OTHER, f"{text} Write the rank's part.")
        for cell in cells:
            if (gap := gap_between(*cell.operands)) and (found := self._totals.explain(wrong.held, gap, None)):
                return self._made(wrong.held, *self._in_the_light_of([], wrong.held, found))
        return self._made(wrong.held, *self._layouts.in_result(wrong.held, wrong.what))

    def _in_the_light_of(self, bad: Sequence[Held], first: Held, found: Finding) -> Finding:
        """Some nodes are wrong only by what comes, or fails to come, after them."""
        held, mistake, _ = found
        if mistake in _VAGUE and (scaled_back := _after_own_quantisation(first, bad)):
            return scaled_back
        if mistake in (*_VAGUE, Mistake.WRONG_ORDER, Mistake.PADDING) and (
            pad := self._layouts.padded_elsewhere(first)
        ):
            return pad
        if mistake is Mistake.PADDING:
            kept = self._peers.cut_out_of_order(held) or self._layouts.kept_padding(held)
            return kept or padding_let_in(held, bad, self._is_junk) or found
        if mistake in (Mistake.NONLINEAR_ON_PARTIAL, Mistake.MISSING_REDUCTION) and first.tensor.foreign:
            later = onward(first, bad, lambda x: x.at is first.at or not multiplies(x))
            sums = [x for x in later if x.sums_ranks]
            other = next((x for x in onward(first, bad, lambda x: bool(x.group) or is_linear(x)) if x.group), None)
            if other and other.group and other.group[0] not in ("", "sum") and mistake is Mistake.MISSING_REDUCTION:
                return _not_a_sum(other)
            if any(y and y.type.size == held.type.size for x in sums for y in x.at.inputs[:1]):
                return first, Mistake.NONLINEAR_ON_PARTIAL, TAKES_PARTIAL
            if not sums and mistake is Mistake.MISSING_REDUCTION and (join := self._after_deferring(held, bad)):
                return join, mistake, ADDS_TO_PARTIAL
            if not sums and mistake is Mistake.NONLINEAR_ON_PARTIAL and op_for(held.at).family != "activation":
                text = "is not linear, and takes a partial sum that no all-reduce completes. All-reduce it first."
                return held, Mistake.MISSING_REDUCTION, text
        if mistake is Mistake.WRONG_OFFSET and (in_indices := self._masks.explain(held, bad)):
            return in_indices
        if mistake in _VAGUE:
            return self._masks.other_experts(first) or self._after_local_extreme(first, bad) or found
        return found

    def _after_deferring(self, scaled: Held, bad: Sequence[Held]) -> Held | None:
        """A scaled partial sum that joins another is meant to be reduced later, before a whole value joins."""
        later = onward(scaled, bad, lambda x: bool(x.call and x.call.name == "Add"))
        joins = [(x, y) for x in later[1:] for y in x.sources if y not in later and atoms_of(y)]
        if not (scaled.call and scaled.call.name == "Mul" and joins) or self._peers.agree(joins[0][1]):
            return None
        return next((x for x, y in joins if self._peers.agree(y)), None)

    def _is_junk(self, block: Block) -> bool:
        atoms = [atom for term in block.terms for atom, _ in term.factors]
        return not atoms or any(atom.foreign for atom in atoms) or not self.landmarks.fits(block)

    def _made(self, noticed: Held, held: Held, mistake: Mistake, text: str) -> Blame:
        return Blame(held, mistake, text, self._when(noticed)[0], noticed)

    def _when(self, held: Held) -> tuple[int, int]:
        """How far its rank had got. The ranks take turns, so the order in which values were made does not tell."""
        if held.rank not in self._positions:
            self._positions[held.rank] = {node: k for k, node in enumerate(self._attempt.problem.live[held.rank])}
        position = self._positions[held.rank]
        share = position.get(held.at, len(position)) / (len(position) + 1)
        return int(share * 1e6) * len(self._attempt.ranks) + held.rank, held.order

    def _is_bad(self, held: Held) -> bool:
        tensor = held.tensor
        if any(atom.foreign and atom in self._relevant for term in tensor.terms for atom, _ in term.factors):
            return True
        if tensor not in self._fits:
            known = (x for x in tensor.blocks if not any(atom.foreign for term in x.terms for atom, _ in term.factors))
            self._fits[tensor] = all(map(self.landmarks.fits, known))
        return not self._fits[tensor]

    def _at_node(self, held: Held) -> Finding:
        """The node's operands are made of the right products, and its result is not."""
        if not held.sources:
            return held, Mistake.OTHER, "is no part of any of the one-rank graph's constants."
        if held.group and held.group[0] not in ("", "sum") and self.holdings.partial_sum(held.sources[0]):
            return _not_a_sum(held)
        if held.group and held.group[0] not in ("", "sum"):
            if padded := next(filter(_reads_padding, held.sources), None):
                return padded, Mistake.PADDING, READS_PADDING
            text = f"takes the {held.group[0]} over {group_words(held)}, which the one-rank graph does not."
            return held, Mistake.WRONG_REDUCTION, f"{text} Check the reduction and the group."
        if any(atom.key[0] == UNSPECIFIED for atom in atoms_of(held)):
            text = "gives its result to the root alone, and this rank goes on to use it. Let all ranks have it."
            return held, Mistake.WRONG_REDUCTION, text
        if held.sums_ranks:
            return self._layouts.before_a_sum(held) or self._totals.sum_of_different_parts(held)
        if is_made_of_padding(held):
            return held, Mistake.PADDING, READS_PADDING
        if not is_linear(held) and (found := self._totals.in_operands(held)):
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
        with_zeros = [x for x in held.sources if not all(block.terms for block in x.tensor.blocks)]
        if any(x.sources or atoms_of(x) for x in with_zeros) and has_padding(held, multiplied=True):
            return held, Mistake.PADDING, READS_PADDING
        like = call_like(held, self.landmarks)
        is_new = like is None and held.tensor.foreign
        if is_new and len(held.sources) == 1 and not self._layouts.is_disordered(held.sources[0]):
            return held, Mistake.OTHER, "computes something that the one-rank graph does not."
        if like is None and len(held.sources) > 1 and not held.tensor.foreign and not self._same_products(held):
            text = "combines values that the one-rank graph does not combine. Check its operands."
            return self._layouts.cause(held) or (held, Mistake.OTHER, text)
        if held.call and held.call.reduced() and len(held.sources) == 1 and not held.tensor.foreign:
            text = "combines elements that the one-rank graph keeps apart. Check its axis, and any reshape before it."
            return held, Mistake.WRONG_AXIS, text
        return self._layouts.in_operands(held)

    @staticmethod
    def _after_local_extreme(first: Held, bad: Sequence[Held]) -> Finding | None:
        """The maximum of a rank's part is right so far; what is done with it is wrong."""
        if not _is_own_extreme(first):
            return None
        kinds = {atom.key for atom in atoms_of(first) if atom.foreign}
        users = (x for x in bad if x.order > first.order and x.rank == first.rank and not any(moves_before(x)))
        user, (kind,) = min(users, key=lambda x: x.order, default=first), kinds.pop()
        if user.at is first.at and not first.at.op_type.startswith("Reduce"):
            text = "takes its statistics over other elements than the one-rank graph does."
            return first, Mistake.WRONG_AXIS, f"{text} Check its axis, and that the rank has all of it."
        if user.group and user.group[0] != kind:
            return user, Mistake.WRONG_REDUCTION, f'takes the {user.group[0]} of the ranks\' own {kind}. Use "{kind}".'
        if user.group:
            return (
                user,
                Mistake.WRONG_GROUP,
                f"takes the {kind} over {group_words(user)}, which holds only some elements.",
            )
        text = f'uses the {kind} of only this rank\'s part. All-reduce it with reduction="{kind}" first.'
        return user, Mistake.MISSING_REDUCTION, text

    def _same_products(self, held: Held) -> bool:
        return all(self.landmarks.having(term.factors) for term in held.tensor.terms if term.factors)

    def _too_little_of_an_axis(self, held: Held) -> Finding | None:
        like = call_like(held, self.landmarks)
        if like is None or like.call is None or held.call is None or like.call.found is None or held.call.found is None:
            return None
        own, theirs = held.call.found, like.call.found
        for factor, size in own.sizes.items():
            if own.roles[factor] is Role.WHOLE and 0 < size < theirs.sizes.get(factor, 0):
                text = f"needs a whole axis of {theirs.sizes[factor]}, and is given this rank's {size} of it."
                return held, Mistake.WRONG_AXIS, f"{text} Split another axis, gather first, or reduce its statistics."
        axes, wanted = _whole_axes(held.call), _whole_axes(like.call)
        if axes != wanted and len(axes) == len(wanted) and held.sources[0].type.rank == like.sources[0].type.rank:
            text = f"works along axis {axes[0]}, and {like.at.label} in the one-rank graph along {wanted[0]}."
            return held, Mistake.WRONG_AXIS, f"{text} Check its axis."
        if like.call.settings[0] != held.call.settings[0] and not own.rule.product:
            return held, Mistake.OTHER, f"has other settings than {like.at.label} in the one-rank graph."
        return None

    @staticmethod
    def _misshapen(wrong: Wrong) -> Finding:
        text = f"makes {wrong.what} {wrong.held.type}, and on one rank it is {wrong.reference.type}."
        fix = "Gather it along the right axis, or say with sharded= that the ranks hold parts of it."
        return last_step(wrong.held), Mistake.WRONG_AXIS, f"{text} {fix}"


def _not_a_sum(held: Held) -> Finding:
    assert held.group is not None
    return held, Mistake.WRONG_REDUCTION, f'takes the {held.group[0]} of partial sums. Use reduction="sum".'


def _is_own_extreme(held: Held) -> bool:
    kinds = {atom.key for atom in atoms_of(held) if atom.foreign}
    return not held.group and len(held.sources) == 1 and bool(kinds) and kinds <= {MAX, MIN}


def _after_own_quantisation(first: Held, bad: Sequence[Held]) -> Finding | None:
    """A rank may quantise its part with a scale of its own. What fails to scale that back is wrong."""
    if not (first.at.op_type.startswith("DynamicQuant") and first.tensor.foreign):
        return None
    later = [x for x in onward(first, bad, lambda _: True) if x.at is not first.at]
    if (product := next(filter(multiplies, later), None)) is None:
        return None
    is_fused = any(atom.key[0] == first.at.op_type for atom in atoms_of(first))
    if is_fused:  # only its steps show whether the scale drops out
        return first, Mistake.OTHER, "quantises other values than the one-rank graph does."
    is_scaled = product.at.outputs[0].type.dtype in FLOATING
    shared = next((x for x in later if x.group and (x.order < product.order or not is_scaled)), None)
    if shared is not None:
        text = f"combines what the ranks made at {first.at.label} with scales of their own. Scale it back first."
        return shared, Mistake.WRONG_REDUCTION, text
    text = f"takes what {first.at.label} quantised, and the result is not scaled back by that node's scale."
    return product, Mistake.WRONG_SCALE, f"{text} Check the per-token scale."


def _reads_padding(held: Held) -> bool:
    return any(not all(y.terms for y in x.tensor.blocks) and has_padding(x, multiplied=True) for x in held.sources)


def _whole_axes(call: Operation) -> list[int]:
    """The axes of the first operand that a call reads whole."""
    axes = enumerate(call.operands[0] or ())
    return [k for k, axis in axes if any(call.role(name) is Role.WHOLE for piece in axis for name, _ in piece)]

"""Compare the ranks with each other: what one line makes on each, and whether their parts make up a whole.

Where two operands don't belong together, the one-rank graph can't say which is wrong. The ranks can: the parts that a
right line cuts leave nothing out, and follow each other in rank order.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ge_builder.analysis.proof.attempt import Attempt
from ge_builder.analysis.proof.frames import same
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import Landmarks, by_factors, corners, lies_within, position
from ge_builder.analysis.proof.mistakes import PAIRS_WRONGLY, Finding, Mistake
from ge_builder.analysis.proof.tensors import coalesced
from ge_builder.analysis.proof.terms import Factors, Term, Vector, generic, moved
from ge_builder.analysis.proof.trails import (
    back_from,
    calls_like,
    has_kind,
    is_linear,
    kinds_of,
    moves_before,
    multiplies,
    selects,
)
from ge_builder.analysis.proof.values import Held

_FURTHEST = 120
"""How many values before an operand its cuts are looked for."""
_MOST_PIECES = 64


class _Oddity(NamedTuple):
    """What speaks against the parts that one line cuts on the ranks, the weightiest first."""

    leaves_gaps: bool = False
    out_of_order: bool = False
    all_the_same: bool = False
    strided: bool = False
    """Where most of the rank's parts are not."""


_WORDS = (
    "the ranks' parts leave some of it out",
    "the ranks' parts are not in rank order",
    "every rank takes the same one",
    "it is strided, and the rank's other parts are ranges",
)


class Peers:
    def __init__(self, attempt: Attempt, landmarks: Landmarks, holdings: Holdings) -> None:
        self._attempt, self._landmarks, self._holdings = attempt, landmarks, holdings
        self._oddity = functools.cache(self._oddity_of)

    @functools.cached_property
    def _lines(self) -> dict[Held, list[Held]]:
        lines: dict[object, list[Held]] = {}
        for walker in self._attempt.ranks:
            seen: Counter[object] = Counter()
            for node in self._attempt.problem.live[walker.label]:
                seen[line := (node.source, node.scope, node.op_type)] += 1
                used = (x for x in map(walker.values.get, node.outputs) if x is not None and x.is_plain)
                for number, held in enumerate(used):  # of a Split, each rank may use another output
                    lines.setdefault((line, seen[line], number), []).append(held)
        return {held: own for own in lines.values() for held in own}

    def of(self, held: Held) -> Sequence[Held]:
        """What the same line makes on each rank, this one too."""
        return self._lines.get(held, [held])

    def values_of(self, rank: int) -> list[Held]:
        return [held for held in self._lines if held.rank == rank]

    def agree(self, held: Held) -> bool:
        return all(x.type == held.type and same(x.tensor, held.tensor) for x in self.of(held))

    def odd_one_out(self, held: Held) -> Finding | None:
        """For a node whose operands don't belong together: where the wrong one was cut, if the cuts tell."""
        trails = [
            list(back_from(x, lambda y: y.rank == held.rank and not y.group, _FURTHEST)) for x in set(held.sources)
        ]
        counts = Counter(x for trail in trails for x in trail)
        cuts = [[x for x in trail if counts[x] == 1 and self.is_cut(x)] for trail in trails]
        cuts = [[x for x in own if not (self.agree(x) and _is_cut_again(x, own))] for own in cuts]
        worst = [max(own, key=lambda x: (self._oddity(x), -x.order)) for own in cuts if own]
        if not worst:
            return None
        worst.sort(key=lambda x: (self._oddity(x), -x.order))
        cut, oddity = worst[-1], self._oddity(worst[-1])
        if any(oddity) and (len(worst) == 1 or self._oddity(worst[0]) < oddity):
            why = _WORDS[oddity.index(True)]
        elif len(plain := [x for x in worst if self._runs(x) == 1]) == 1 < len(worst) and not any(oddity):
            cut, why = plain[0], "it is one range, and that one has a piece of each of several"
        else:
            return None
        user = _named_for(cut, [*counts, held])
        if user.at is held.at:
            return held, Mistake.WRONG_OFFSET, PAIRS_WRONGLY
        text = f"{_takes(cut)} that does not go with the one that {held.at.label} pairs it with: {why}."
        return user, Mistake.WRONG_OFFSET, f"{text} Give the rank the same range of each."

    def odd_cut(self, held: Held) -> Finding | None:
        """The first cut before a value whose parts, over all ranks, don't make up their whole in rank order."""
        trail = sorted(back_from(held, lambda x: x.rank == held.rank, _FURTHEST), key=lambda x: x.order)
        for cut in filter(self.is_cut, trail):
            if any(oddity := self._oddity(cut)[:2]):
                text = f"{_takes(cut)}, and {_WORDS[oddity.index(True)]}. Give each rank its own, in rank order."
                return _named_for(cut, trail), Mistake.WRONG_OFFSET, text
        return None

    def is_odd(self, held: Held) -> bool:
        """Whether a rank's share is chosen here, and something speaks against the ranks' shares."""
        return self.is_cut(held) and any(self._oddity(held))

    def cut_out_of_order(self, held: Held) -> Finding | None:
        """As `odd_cut`, if the parts are not in rank order. That moves the padding in among the data."""
        found = self.odd_cut(held)
        if found is None or not (self.is_cut(found[0]) and self._oddity(found[0]).out_of_order):
            return None
        return found[0], Mistake.WRONG_ORDER, found[2]

    def wrong_piece(self, held: Held) -> Finding | None:
        """For a node that is given another piece of a fused product than such nodes are: the step that took it."""
        likes = list(calls_like(held, self._landmarks))
        for k, operand in enumerate(held.sources):
            cut = next(filter(selects, moves_before(operand)), None)
            weights = [y for x in (_product_before(cut) if cut else ()) for y in x.sources if not y.sources]
            if cut is None or not any(sum(bool(y.terms) for y in coalesced(x.tensor).blocks) > 1 for x in weights):
                continue
            given = [x.sources[k] for x in likes]
            own = [(x, block.extent) for block in operand.tensor.blocks[:1] for x in block.terms if x.sums]
            if given and own and not any(lies_within(*own[0], *box) for box in _boxes(given, own[0][0].factors)):
                text = f"takes another piece of a fused product than the one-rank graph gives to {held.at.label}."
                return cut, Mistake.WRONG_ORDER, f"{text} Take the pieces apart as their weights were joined."
        return None

    def fused_cut(self, held: Held) -> Finding | None:
        """For a node that pairs pieces of one product: its weight, if that was cut as one range."""
        trails = [set(back_from(x, lambda y: not y.group and not multiplies(y))) for x in set(held.sources)]
        products = [{y for x in trail if selects(x) for y in _product_before(x)} for trail in trails]
        shared = set.intersection(*products) if len(products) > 1 else set()
        for product in sorted(set().union(*products), key=lambda x: x.order):
            pieces = self._pieces_of(product)
            if not (self._lacks_one_of(pieces, product) if pieces else product in shared):
                continue
            for cut in (x for x in product.sources if not x.sources and self.is_cut(x) and self._runs(x) == 1):
                text = f"reads one range of a fused weight in {cut.at.label}, so {held.at.label} pairs the wrong parts."
                return product, Mistake.WRONG_OFFSET, f"{text} Give the rank its part of each of the fused weights."
        return None

    def mixed_pieces(self, held: Held) -> Finding | None:
        """For a node that takes what should be one piece of a fused product: the step that took some of several."""
        for operand in held.sources:
            moves = list(moves_before(operand))
            for k, cut in enumerate(moves):
                pieces = self._pieces_of(cut) if selects(cut) else []
                boxes = _boxes([cut], pieces[0][0].factors) if pieces else []
                if boxes and not any(all(lies_within(*box, *piece) for box in boxes) for piece in pieces):
                    reshapes = (x for x in moves[k:] if x.call and x.call.found and x.call.found.rule.reshapes)
                    text = f"takes a fused product apart in another order than it has, so {held.at.label} gets a mix."
                    return next(reshapes, cut), Mistake.WRONG_ORDER, f"{text} Check the order of its parts and heads."
        return None

    def _pieces_of(self, held: Held) -> list[tuple[Term, Vector]]:
        """The pieces that the one-rank graph cuts this kind of product in, if they are several."""
        factors = next((x for x in by_factors(tuple(held.tensor.terms)) if x), ())
        cuts = [x.held for x in self._landmarks.having(factors) if selects(x.held)]
        pieces = _boxes([x for x in cuts if not any(y in cuts for y in list(moves_before(x))[1:])], factors)
        return pieces if len(pieces) > 1 and not self._holdings.partial_sum(held) else []

    def _lacks_one_of(self, pieces: Sequence[tuple[Term, Vector]], product: Held) -> bool:
        """Whether the first rank has not the start of each piece."""
        own = _boxes(self.of(product)[:1], pieces[0][0].factors)
        return any(all(position(x.offset, [term], extent) is None for term, extent in own) for x, _ in pieces)

    def is_cut(self, held: Held) -> bool:
        """Whether a rank's share is chosen here: in a constant, or by a step that the one-rank graph lacks."""
        is_given = held.at.is_input or held.at in self._attempt.problem.state
        if is_given or held.group or not held.is_plain or held.tensor.foreign or not kinds_of(held) - {()}:
            return False
        if held.sources and not selects(held):
            return held.at.op_type == "OneHot" and self._holdings.is_part(held)
        if not held.sources:
            return self._holdings.is_part(held) or self._landmarks.located(held) is None
        if not self.agree(held) and all(map(self.agree, held.sources)) and len(self.of(held.sources[0])) > 1:
            return True
        own, theirs = (
            sum(selects(x) and x.is_plain and kinds_of(x) == kinds_of(held) for x in values)
            for values in (self._attempt.ranks[held.rank].values.values(), self._landmarks.values)
        )
        return own < theirs or (self._holdings.is_part(held) and not any(map(self._holdings.is_part, held.sources)))

    @staticmethod
    def _runs(cut: Held) -> int:
        return len(coalesced(cut.tensor).blocks)

    def _oddity_of(self, cut: Held) -> _Oddity:
        worst = max(self._oddity_in(cut, factors) for factors in list(by_factors(tuple(cut.tensor.terms)))[:4])
        if not self._is_strided(cut):
            return worst
        others = [x for x in self._lines if x.rank == cut.rank and not x.sources][:_FURTHEST]
        return worst._replace(strided=2 * sum(map(self._is_strided, others)) < sum(map(self.is_cut, others)))

    def _is_strided(self, cut: Held) -> bool:
        return self._runs(cut) == 1 and self._holdings.is_scattered(cut)

    def _cuts_alike(self, held: Held, cut: Held) -> bool:
        if held.at.op_type == cut.at.op_type or not (held.sources or cut.sources):
            return True
        return bool(cut.sources) and selects(held) and self.is_cut(held) and not self.agree(held)

    def _oddity_in(self, cut: Held, factors: Factors) -> _Oddity:
        if not factors:
            return _Oddity()
        peers = [x for x in self.of(cut) if has_kind(x, factors)]
        firsts = list(dict.fromkeys(min(tuple(generic(x.offset)) for x, _ in _boxes([y], factors)) for y in peers))
        parts = _boxes([cut, *(x for x in self._lines if has_kind(x, factors) and self._cuts_alike(x, cut))], factors)
        values = [x.held for x in self._landmarks.having(factors)]
        is_a_table = bool(values) and values[0].at.is_start and not values[0].at.is_input  # it may be used in part
        whole = _boxes(list(filter(selects, values)) * is_a_table, factors) or _boxes(values[:1], factors)[:1]
        gaps = len(parts) <= _MOST_PIECES and _leaves_gaps(parts, whole)
        is_mesh = self._attempt.problem.claim.has_sub_groups
        return _Oddity(gaps, firsts != sorted(firsts) and not is_mesh, len(peers) > 1 and len(firsts) == 1)


def _is_cut_again(cut: Held, cuts: Sequence[Held]) -> bool:
    """Whether a rank's share is chosen later, from what this cut gives."""
    return any(cut in move.sources for other in cuts for move in moves_before(other))


def _product_before(held: Held) -> list[Held]:
    return [y for x in back_from(held, is_linear) for y in x.sources if multiplies(y)]


def _named_for(cut: Held, later: Sequence[Held]) -> Held:
    """For a constant, the node that reads it; for a cut by indices, the one that shifts them."""
    if not cut.sources:
        return min((x for x in later if cut in x.sources), key=lambda x: x.order, default=cut)
    shifts = (x for x in cut.sources if x.at.op_type in ("Add", "Sub") and not selects(cut))
    return next(shifts, cut)


def _takes(cut: Held) -> str:
    return "chooses a part" if cut.sources else f"reads a part in {cut.at.label}"


def _boxes(values: Sequence[Held], factors: Factors) -> list[tuple[Term, Vector]]:
    blocks = (block for x in values for block in x.tensor.blocks)
    return list(dict.fromkeys((term, x.extent) for x in blocks for term in x.terms if term.factors == factors))


def _leaves_gaps(parts: Sequence[tuple[Term, Vector]], wholes: Sequence[tuple[Term, Vector]]) -> bool:
    """Whether no part has one of the whole's corners, or an element that comes right after a part."""

    def has(boxes: Sequence[tuple[Term, Vector]], point: Vector) -> bool:
        return any(position(point, [term], extent) is not None for term, extent in boxes)

    points = [point for term, extent in wholes for point in corners([term], extent)]
    points += [moved(x.offset, step, n) for x, extent in parts for step, n in zip(x.steps, extent, strict=True)]
    return any(has(wholes, point) and not has(parts, point) for point in points)

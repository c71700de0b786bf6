"""Account for right values at wrong places: another order, another rank's part, or padding in place of data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.frames import same
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import Landmarks, by_factors
from ge_builder.analysis.proof.mistakes import PAIRS_WRONGLY, READS_PADDING, Finding, Mistake, group_words
from ge_builder.analysis.proof.peers import Peers
from ge_builder.analysis.proof.tensors import Block, coalesced, count, regrouped
from ge_builder.analysis.proof.terms import Factors, Unsupported, Vector, generic, stretched
from ge_builder.analysis.proof.trails import (
    back_from,
    call_like,
    drops_elements,
    has_padding,
    is_linear,
    kinds_of,
    last_step,
    moves_before,
)
from ge_builder.analysis.proof.values import Held
from ge_builder.ir.polynomial import Number, Undecidable

_FURTHEST = 400
"""How many values back the start of a wrong order or part is looked for."""
_NEAR = 32


class Layouts:
    def __init__(self, ranks: int, landmarks: Landmarks, holdings: Holdings, peers: Peers) -> None:
        self._ranks, self._landmarks, self._holdings, self._peers = ranks, landmarks, holdings, peers
        self._layout = functools.cache(_layout)
        self._disordered: dict[Held, bool] = {}

    def in_operands(self, held: Held) -> Finding:
        """For a node whose operands are right, each by itself, and don't belong together."""
        if found := self._peers.mixed_pieces(held):
            return self._peers.fused_cut(held) or found
        for operand in held.sources:
            if found := self._moved_wrongly(operand, f"{held.at.label} takes them"):
                return found
        return self.cause(held) or (held, Mistake.WRONG_OFFSET, PAIRS_WRONGLY)

    def padded_elsewhere(self, held: Held) -> Finding | None:
        """For a node whose operands were padded at opposite ends: the later padding."""
        pads = [x for x in back_from(held, lambda x: x.rank == held.rank, _FURTHEST) if _pads(x)]
        pads = sorted((x for x in pads if all(y.call is x.call for y in self._peers.of(x))), key=lambda x: x.order)
        odd = next((x for x in pads if _begins_with_zeros(x) != _begins_with_zeros(pads[0])), None)
        if odd is None or odd not in back_from(held, is_linear, _NEAR) or any(map(_pads, self._landmarks.values)):
            return None
        text = f"pads the other end than {pads[0].at.label} does, so {held.at.label} pairs the wrong rows."
        return odd, Mistake.PADDING, f"{text} Pad the same end everywhere."

    def cause(self, held: Held) -> Finding | None:
        """For a node that is given the wrong elements: the earlier cut or reshape that chose them, if there is one."""
        return self._peers.odd_one_out(held) or next(filter(None, self._earlier_causes(held)), None)

    def _earlier_causes(self, held: Held) -> Iterator[Finding | None]:
        then = f"{held.at.label} takes them"
        yield from (self._regrouped_wrongly(x, then) for x in held.sources)
        yield self._peers.odd_cut(held)
        yield self._peers.fused_cut(held)
        yield self._peers.mixed_pieces(held)
        yield self._peers.wrong_piece(held)
        like = call_like(held, self._landmarks)
        if like and like.call and held.call and like.call.settings[0] == held.call.settings[0]:
            for own, theirs in zip(held.sources, like.sources, strict=True):
                if any(moves_before(own)) and _has_axes_swapped(own, theirs):
                    yield _out_of_order(own, then)
        # Steps that treat all rows alike carry a wrong order along, and a second collective may hide it.
        for user in back_from(held, lambda x: x.rank == held.rank, _NEAR):
            for x in user.sources if not (user.group or any(moves_before(user))) else ():
                if any(y.group for y in moves_before(x)) and self.is_disordered(x):
                    yield self._moved_wrongly(x, then)

    def kept_padding(self, reader: Held) -> Finding | None:
        """For a node that reads padding although a cut before it should have taken that off."""
        for operand in filter(_holds_padding, [reader] if drops_elements(reader) else reader.sources):
            for cut in (x for x in moves_before(operand) if drops_elements(x) and self._peers.agree(x)):
                return self._regrouped_wrongly(cut, f"{reader.at.label} takes them") or padding_kept(cut)
        return None

    def _regrouped_wrongly(self, held: Held, then: str) -> Finding | None:
        """The reshape since which a value has an axis that none of the one-rank graph's has."""
        moves = itertools.takewhile(self._has_strange_axis, moves_before(held))
        reshapes = [x for x in moves if x.call and x.call.found and x.call.found.rule.reshapes]
        return _out_of_order(reshapes[-1], then) if reshapes else None

    def _has_strange_axis(self, held: Held) -> bool:
        for factors, step, size in _strides(held):
            values = {x.held for x in self._landmarks.having(factors)}
            theirs = (own for x in values for own in _strides(x))
            if values and not any(own[:2] == (factors, step) and own[2] >= size for own in theirs):
                return True
        return False

    def before_a_sum(self, held: Held) -> Finding | None:
        """For a sum over ranks whose addends don't belong together: a wrong order in one of them."""
        addend = next((x for x in held.sources if self.is_disordered(x)), None)
        return addend and self._moved_wrongly(addend, f"{held.at.label} takes them")

    def in_result(self, held: Held, what: str) -> Finding:
        """For an output or a variable."""
        if found := self._moved_wrongly(held, f"{what} has them"):
            return found
        text = "gives another part or order of the elements than this rank should hold. Check its offset and axis."
        return self._first_cut(held) or last_step(held), Mistake.WRONG_OFFSET, text

    def _moved_wrongly(self, held: Held, then: str) -> Finding | None:
        moves = list(moves_before(held))
        if moves and _holds_padding(held):
            return padding_kept(last_step(held))
        if not self.is_disordered(held):
            if any(x.group for x in moves) and (reshape := next(filter(self._mixes_axes, moves[:2]), None)):
                return _out_of_order(reshape, then)
            return next(filter(None, map(self._gathered_twice, moves)), None)
        trail = sorted(back_from(held, self.is_disordered, _FURTHEST), key=lambda x: (x.rank != held.rank, x.order))
        if found := next(filter(None, map(self._gathered_twice, [*moves, *trail])), None):
            return found
        if found := self._peers.odd_cut(held):
            return found
        if backwards := [x for x in moves if x.group and _runs_backwards(x) > any(map(_runs_backwards, x.sources))]:
            return _out_of_order(backwards[-1], then)
        first = next((x for x in trail if x.sources and not any(map(self.is_disordered, x.sources))), None)
        if first is None or not any(moves_before(first)):
            return None
        # A collective's own order is fixed, so what comes next should have put it right.
        after = (x for x in trail if first in x.sources and x.call and any(moves_before(x)))
        is_mendable = first.group and not _runs_backwards(first) and not self._holdings.is_scattered(first)
        return _out_of_order(next(after, first) if is_mendable else first, then)

    def _mixes_axes(self, held: Held) -> bool:
        """Whether a reshape gives a box of a value other sizes than the box has, though as many."""
        if not (held.call and held.call.found and held.call.found.rule.reshapes and held.tensor.blocks):
            return False
        found, sizes = self._landmarks.located(held), generic(shape_of(held.type))
        box = [stop - start for start, stop in found[1]] if found else []
        return len(box) == len(sizes) and math.prod(box) == math.prod(sizes) and sorted(box) != sorted(sizes)

    def _gathered_twice(self, held: Held) -> Finding | None:
        if not held.group or held.group[0] or count(shape_of(held.type)) == count(shape_of(held.sources[0].type)):
            return None
        pairs = itertools.combinations(held.sources, 2)
        twin = next((b for a, b in pairs if a.type == b.type and same(a.tensor, b.tensor)), None)
        if twin is None:
            return None
        if held.group[2] < self._ranks and not self._peers.agree(twin):
            text = f"gathers over {group_words(held)}, whose ranks hold the same part."
            return held, Mistake.WRONG_GROUP, f"{text} Use the group of the ranks that hold the others."
        text = f"takes the same part on several ranks, so {held.at.label} gathers it more than once."
        sent = twin.sources[0] if twin.at.op_type == "HcomReceive" else twin
        return self._first_cut(sent) or held, Mistake.WRONG_OFFSET, f"{text} Give each rank its own."

    def _first_cut(self, held: Held) -> Held | None:
        """The node at which a value's operands first are a part of the one-rank graph's. A weight's is its user."""

        def is_part(x: Held) -> bool:
            return x.rank == held.rank and not x.at.is_input and self._holdings.is_part(x)

        parts = list(back_from(held, is_part, _FURTHEST)) if is_part(held) else []
        cuts = [x for x in parts if x.sources and not any(y.sources and is_part(y) for y in x.sources)]
        cuts = [x for x in cuts if any(map(is_part, x.sources)) or not any(map(self._holdings.is_part, x.sources))]
        return min(cuts, key=lambda x: x.order, default=None)

    def is_disordered(self, held: Held) -> bool:
        """Whether its axes run through the elements as those of no value of the one-rank graph do."""
        if held not in self._disordered:
            self._disordered[held] = self._is_disordered(held)
        return self._disordered[held]

    def _is_disordered(self, held: Held) -> bool:
        pieces, axes = _layout(held)
        if pieces < 2 and not axes:
            return False
        kinds = kinds_of(held) - {()}
        values = dict.fromkeys(x.held for factors in kinds for x in self._landmarks.having(factors))
        known = [self._layout(x) for x in values]
        theirs = {axis for _, own in known for axis in own}
        return bool(known) and (
            pieces > max(count for count, _ in known)
            or _runs_backwards(held) > any(map(_runs_backwards, values))
            or not all(any(_is_within(axis, other) for other in theirs) for axis in axes)
        )


def padding_kept(cut: Held) -> Finding:
    """The cut is wrong, unless the parts were joined in the wrong order before it."""
    if moves := [x for x in moves_before(cut) if _runs_backwards(x)]:
        return _out_of_order(moves[-1], f"{cut.at.label} takes them")
    return cut, Mistake.PADDING, "keeps padding in place of data. Check which rows are cut off."


def padding_let_in(reader: Held, later: Sequence[Held], is_junk: Callable[[Block], bool]) -> Finding | None:
    """Computing on padding does no harm. Of the `later` values, the one that keeps it for data or mixes it in."""

    def share(held: Held) -> Fraction:
        sizes = [(generic((count(x.extent),))[0], is_junk(x)) for x in held.tensor.blocks]
        return Fraction(sum(size for size, junk in sizes if junk), sum(size for size, _ in sizes) or 1)

    for held in sorted((x for x in later if x.order >= reader.order and x.sources), key=lambda x: x.order):
        if drops_elements(held):
            before = share(held.sources[0])
            if 0 < before < 1 and share(held) != before and not _is_a_ranks_block(held, later):
                return padding_kept(held)
        elif not held.group and share(held) == 1 and any(0 < share(x) < 1 for x in held.sources):
            return held, Mistake.PADDING, READS_PADDING
    return None


def _is_a_ranks_block(cut: Held, later: Sequence[Held]) -> bool:
    """Whether other ranks take other elements at the same line."""
    peers = (x for x in later if x.rank != cut.rank and (x.at.source, x.at.name) == (cut.at.source, cut.at.name))
    return any(x.type == cut.type and x.call is not cut.call and not same(x.tensor, cut.tensor) for x in peers)


def _out_of_order(held: Held, then: str) -> Finding:
    text = f"puts the elements in another order than the one-rank graph has, and {then} so."
    if _runs_backwards(held):
        return (
            held,
            Mistake.WRONG_ORDER,
            f"{text} Check which rank has which part, and how they are joined.",
        )
    return held, Mistake.WRONG_ORDER, f"{text} Collectives join and cut axis 0: check the reshape and the transpose."


def _pads(held: Held) -> bool:
    """Whether a call puts zeros beside its operand's elements."""
    adds = held.call is not None and held.call.name.startswith(("Pad", "Concat"))
    return adds and len({not block.terms for block in held.tensor.blocks}) > 1


def _begins_with_zeros(held: Held) -> bool:
    return not min(held.tensor.blocks, key=lambda block: generic(block.start)).terms


def _holds_padding(held: Held) -> bool:
    kinds = {frozenset(by_factors(block.terms)) for block in held.tensor.blocks}
    return (len(kinds) > 1 or kinds == {frozenset()} or held.tensor.foreign) and has_padding(held)


def _runs_backwards(held: Held) -> bool:
    """Whether its pieces of one kind, which lie in one line, stand in another order than their coordinates do."""
    blocks = sorted((x for x in coalesced(held.tensor).blocks if x.terms), key=lambda x: generic(x.start))
    if sum(len(set(starts)) > 1 for starts in zip(*(x.start for x in blocks), strict=True)) != 1:
        return False
    lines: dict[Factors, list[list[int]]] = {}
    for block in blocks:
        lines.setdefault(block.terms[0].factors, []).append(generic(block.terms[0].offset))
    return any(len(offsets) > 1 and offsets[0] != min(offsets) for offsets in lines.values())


def _has_axes_swapped(held: Held, like: Held) -> bool:
    own, theirs = (list(dict.fromkeys(x[:2] for x in _strides(y))) for y in (held, like))
    return [x for x in own if x in theirs] != [x for x in theirs if x in own]


def _strides(held: Held) -> list[tuple[Factors, Vector, int]]:
    """The step and the length of each run of elements along an axis, in the order of the axes."""
    try:
        tensor, axes = regrouped(held.tensor, shape_of(held.type))
        tensor = coalesced(tensor)
    except (Undecidable, Unsupported):
        return []
    found = []
    for block in tensor.blocks[:16]:
        for term, axis in itertools.product(block.terms, axes):
            runs: list[tuple[Vector, Number]] = []
            for step, size in ((term.steps[k], block.extent[k]) for k in axis if any(term.steps[k])):
                goes_on = runs and runs[-1][0] == stretched(step, size)  # a gather's digit for the ranks is no new run
                runs.append((step, size * runs.pop()[1] if goes_on else size))
            found += [(term.factors, step, generic((size,))[0]) for step, size in runs]
    return found


def _layout(held: Held) -> tuple[int, set[tuple[Factors, tuple[Vector, ...]]]]:
    """The most pieces that one kind of sum falls into, and the steps of each axis that does not run evenly."""
    try:
        tensor, axes = regrouped(held.tensor, shape_of(held.type))
        tensor = coalesced(tensor)
    except (Undecidable, Unsupported):
        return 1, set()
    found = set()
    for block, axis in itertools.product(tensor.blocks, axes):
        digits = [k for k in axis if block.extent[k] != 1]
        for term in (term for term in block.terms if term.factors and len(digits) > 1):
            uneven = (
                a for a, b in itertools.pairwise(digits) if term.steps[a] != stretched(term.steps[b], block.extent[b])
            )
            if steps := [term.steps[k] for k in uneven]:
                found.add((term.factors, (*steps, term.steps[digits[-1]])))
    kinds = [frozenset(by_factors(block.terms)) for block in tensor.blocks]
    return max(map(kinds.count, set(kinds) - {frozenset(), frozenset([()])}), default=1), found


def _is_within(axis: tuple[Factors, tuple[Vector, ...]], other: tuple[Factors, tuple[Vector, ...]]) -> bool:
    """Whether an axis has some of another's steps, in their order."""
    steps = iter(other[1])
    return axis[0] == other[0] and all(step in steps for step in axis[1])

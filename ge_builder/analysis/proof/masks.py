"""Account for wrong rows from a split table: a wrong shift of the indices, a wrong bound, or a wrong mask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ge_builder.analysis.proof.atoms import PICKS
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.landmarks import Landmarks
from ge_builder.analysis.proof.lookups import Lookups, is_lookup
from ge_builder.analysis.proof.mistakes import Finding, Mistake
from ge_builder.analysis.proof.peers import Peers
from ge_builder.analysis.proof.terms import generic
from ge_builder.analysis.proof.trails import atoms_of, back_from, holds_gathered, onward
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import DataType

_COMPARISONS = {"Less", "LessEqual", "Greater", "GreaterEqual"}
_NEAR = 64
"""How many values before a wrong one the indices are looked for."""


class Masks:
    def __init__(self, landmarks: Landmarks, lookups: Lookups, peers: Peers) -> None:
        self._landmarks, self._lookups, self._peers = landmarks, lookups, peers

    def explain(self, held: Held, later: Sequence[Held]) -> Finding | None:
        """For a value that holds the wrong rows, and the wrong values that it may go into."""
        if not holds_gathered(held):
            return None
        last = onward(held, later, lambda x: not x.group and holds_gathered(x))
        masks = [x for x in last[1:] if any(is_lookup(y.tensor) and atoms_of(y) for y in x.sources)]
        near = sorted(back_from([held, *masks][-1], lambda x: x.rank == held.rank, _NEAR), key=lambda x: x.order)
        if found := self._wrong_step(near):
            return found
        if masks and any(self._fitting_rows(held)):  # the others' rows do no harm until the mask fails to hide them
            text = "lets through rows for indices that are not this rank's. Check the mask."
            return masks[0], Mistake.WRONG_OFFSET, text
        return self.other_experts(held)

    def after_indices(self, indices: Held, later: Sequence[Held]) -> Finding | None:
        """A rank's own arithmetic on indices is no mistake by itself. The rows that it picks or masks tell."""
        rows = [x for x in onward(indices, later, lambda _: True) if holds_gathered(x)]
        if not rows or indices.type.dtype is not DataType.DT_BOOL:
            return None
        text = "does not give zeros for the indices that are other ranks'. Check the mask, and what it fills in."
        return self.explain(rows[0], later) or (rows[0], Mistake.WRONG_OFFSET, text)

    def _wrong_step(self, near: Sequence[Held]) -> Finding | None:
        """The first shift or comparison of the indices that does not fit the rows that the rank holds."""
        gathers = [x for x in near if holds_gathered(x) and not any(map(holds_gathered, x.sources)) and x.call]
        span = self._rows_of(gathers[0]) if len(gathers) == 1 else self._experts_of(near)
        if span is None:
            return None
        if len(gathers) == 1 and (table_cut := self._peers.odd_cut(gathers[0])) is not None:
            return table_cut
        rows = f"this rank's rows are {span[0]}-{span[1] - 1}"
        for held in (x for x in near if x.call and len(x.tensor.blocks) == 1 and not self._is_in_reference(x)):
            if (table := self._lookups.table(held.tensor.blocks[0].terms)) is None or not table[0].range:
                continue
            ids, values = np.arange(*table[0].range), table[1]
            if held.at.op_type in ("Add", "Sub") and len(shifts := set(ids - values)) == 1 and shifts != {span[0]}:
                text = f"takes {shifts.pop():g} off the indices, and {rows}. Subtract {span[0]}."
                return held, Mistake.WRONG_OFFSET, text
            if held.at.op_type in _COMPARISONS and (edges := set(ids[1:][np.diff(values) != 0]) - set(span)):
                text = f"parts the indices below {min(edges)} from the others, and {rows}. Check the mask's bound."
                return held, Mistake.WRONG_OFFSET, text
            if held.at.op_type in ("LogicalAnd", "LogicalOr") and len(set(values)) == 1:
                return held, Mistake.WRONG_OFFSET, f"is the same for all indices, and {rows}. Check the mask's logic."
        return None

    def _is_in_reference(self, held: Held) -> bool:
        own = held.tensor.blocks[0].terms
        marks = (x for term in own for x in self._landmarks.having(term.factors))
        return any([term[:3] for term in x.block.terms] == [term[:3] for term in own] for x in marks)

    def _rows_of(self, gather: Held) -> tuple[int, int] | None:
        """The range of the one-rank graph's table that a gather reads from."""
        table = gather.sources[0]
        if not table.is_plain or len(table.tensor.blocks) != 1 or (found := self._landmarks.located(table)) is None:
            return None
        cut = [span for span, size in zip(found[1], generic(shape_of(found[0].type)), strict=True) if span != (0, size)]
        indexed = gather.call and gather.call.found and gather.call.found.indexed
        lengths = [size for name, size in gather.call.shape(0) if name in indexed] if gather.call and indexed else []
        return cut[0] if len(cut) == 1 and lengths == [cut[0][1] - cut[0][0]] else None

    def _experts_of(self, near: Sequence[Held]) -> tuple[int, int] | None:
        """The range of experts whose weights the routed rows meet, if each rank has its own."""
        stacks = [y for x in near if x.sorted is not None for y in x.sources[1:] if y.at.is_start and y.type.rank == 3]
        found = [self._landmarks.located(x) for x in stacks if not self._peers.agree(x)]
        spans = {x and x[1][0] for x in found}
        return spans.pop() if len(spans) == 1 and len(found) == len(stacks) else None

    def _fitting_rows(self, held: Held) -> Iterator[bool]:
        """For each gathered term of a value, whether the one-rank graph has it."""
        blocks = held.tensor.blocks[:1]
        picked = ((block, x) for block in blocks for x in block.terms if any(a.key[0] == PICKS for a, _ in x.factors))
        return (self._landmarks.fits(block._replace(terms=(term,))) for block, term in picked)

    def other_experts(self, held: Held) -> Finding | None:
        """For a node that puts routed rows back, and not all of them right: the first product of their experts."""
        routed = list(back_from(held, lambda x: x.sorted is not None))[1:]
        products = [x for x in routed if any(y.at.is_start and y.type.rank > 1 for y in x.sources[1:])]
        products = [x for x in products if x.sources[0].sorted is not None]
        if held.sorted is not None or not products or held.tensor.foreign or all(self._fitting_rows(held)):
            return None
        weights = (y for x in products for y in x.sources[1:] if y.at.is_start and y.type.rank > 1)
        if any(self._fitting_rows(held)) and not any(map(self._peers.is_odd, weights)):
            return None
        text = "has the weights of other experts than those whose rows it is given. Check which experts the rank holds."
        return min(products, key=lambda x: x.order), Mistake.WRONG_OFFSET, text

"""Gathers. table[ids] is the sum over v of (ids == v) * table[v], so a split vocabulary is one more split sum.

What a rank does to its ids (shift, clamp, compare) is computed for every id that the one-rank graph takes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.analysis.proof.algebra import INDICES, Algebra, Depth, common_lookup
from ge_builder.analysis.proof.atoms import PICKS, Atom
from ge_builder.analysis.proof.frames import mapped
from ge_builder.analysis.proof.landmarks import lies_within
from ge_builder.analysis.proof.tensors import (
    MOST_BLOCKS,
    Block,
    Tensor,
    arranged,
    count,
    joined,
    narrowed,
    of_blocks,
    put,
    regrouped,
)
from ge_builder.analysis.proof.terms import Term, Terms, Unsupported, Vector, moved, product, simplified, summed_over
from ge_builder.ir import Array
from ge_builder.ir.polynomial import Number, surely_at_most

_MOST_IDS = 1 << 22
_MOST_TABLES = 32


class OutOfRange(Exception):
    """A rank's gather fails for an index that the one-rank graph takes."""


class Lookups:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._gathers: set[tuple[Atom, int, Number]] = set()
        self.edges: dict[Atom, set[int]] = {}
        """For an integer tensor, the numbers on both sides of where a rank's index or mask changes its course."""
        self._bounded: dict[Atom, list[tuple[Term, Vector]]] = {}
        """For an integer tensor, the boxes of its elements that the one-rank graph gathers by."""
        self._unbounded: set[Atom] = set()
        """The inputs of which a rank marks elements that may lie outside their range."""
        self._all_in_range: set[Atom] = set()
        """The inputs by whose every element the one-rank graph gathers."""
        self._tables: dict[Atom, tuple[Atom, Array] | None] = {}

    def picks(self, indices: Tensor, size: Number, *, spare: bool = False) -> tuple[Tensor, Number, Array | None]:
        """A tensor [indices, v] that is 1 where v is picked, the number of v, and the row that each v stands for.

        With `spare`, the index `size` is valid too.
        """
        digits = len(indices.digits)
        sources = [self._source(block.terms, digits) for block in indices.blocks]
        found = {(term.factors[0][0], shift) for term, shift in sources}
        if not self._algebra.atoms.on_ranks:
            for block, (term, _) in zip(indices.blocks, sources, strict=True):
                self._bounded.setdefault(term.factors[0][0], []).append((term, block.extent))
            for atom, shift in found:
                self._gathers.add((atom, shift, size))
                if isinstance(size, int):
                    low, high = atom.range or (-shift, size - shift)
                    atom.range = min(low, -shift), max(high, size - shift)
                    self._all_in_range.update([atom] * _is_all_of(indices, atom))
        tables = (
            [] if all((*x, size) in self._gathers for x in found) else [self.table(x.terms) for x in indices.blocks]
        )
        rows = None
        if tables and None not in tables:
            base, rows = tables[0]  # type: ignore[misc]
            if any(x[0] is not base or not np.array_equal(x[1], rows) for x in tables):  # type: ignore[index]
                raise Unsupported("its indices are computed differently in different places")
            rows, low = np.rint(rows).astype(np.int64), base.range[0]  # type: ignore[index]
            self._note_edges(base, np.diff(rows, prepend=rows[0] - 1))
            if (bad := np.flatnonzero((rows < 0) | (rows >= size + spare))).size:
                raise OutOfRange(f"index {bad[0] + low} becomes {rows[bad[0]]} here, and the table has {size} rows")
            sources = [(self._as_base(block.terms, base), -low) for block in indices.blocks]
            size = len(rows)
        return self._hot(indices, sources, size), size, rows

    def require_in_range(self, indices: Tensor, size: Number) -> None:
        """A rank's gather is known to run only if one of the one-rank graph's bounds its indices."""
        if not self._algebra.atoms.on_ranks:
            return
        for block in indices.blocks:
            term, shift = self._source(block.terms, len(indices.digits))
            sizes = (n for atom, by, n in self._gathers if (atom, by) == (term.factors[0][0], shift))
            is_known = term.factors[0][0].foreign or any(surely_at_most(n, size) for n in sizes)
            if not (is_known or self.table(block.terms)) or self._beyond_bounds(indices):
                raise OutOfRange(f"nothing in the one-rank graph keeps its indices within the table's {size} rows")

    def _beyond_bounds(self, indices: Tensor) -> set[Atom]:
        """The inputs that have a range, and of which these indices read other elements than those that it holds for."""
        found = set()
        for block in indices.blocks:
            if (like := common_lookup([block.terms])) is None or (base := like.factors[0][0].root) is None:
                continue
            if base.leaf and base in self._bounded and base not in self._all_in_range:
                own = self._as_base(block.terms, base)
                if not any(lies_within(own, block.extent, *box) for box in self._bounded[base]):
                    found.add(base)
        return found

    def completed(self, tensor: Tensor) -> Tensor:
        """Exactly one row is picked, so a sum over all the rows of what is the same in each is that value."""
        if self._algebra.depth is Depth.FUSED or not any(map(self._without_pick, tensor.terms)):
            return tensor
        return mapped(tensor, lambda terms: simplified([self._without_pick(term) or term for term in terms]))

    def _without_pick(self, term: Term) -> Term | None:
        """The term's value, if it sums over all the rows and only its pick depends on the row."""
        hots = (atom for atom, _ in term.factors if atom.key[0] == PICKS)
        return next(filter(None, (self._without(term, hot) for hot in hots)), None)

    def _without(self, term: Term, hot: Atom) -> Term | None:
        if not (place := _hot_place(term, hot)) or (rows := _Rows.of(term, hot)) is None:
            return None
        base, end = hot.key[1], rows.first + rows.length
        if base not in self._all_in_range or not isinstance(rows.first, int) or not isinstance(end, int):
            return None
        if sum(x != 0 for x in rows.term.steps[-1]) != 1 or not rows.first <= base.range[0] < base.range[1] <= end:
            return None
        return _summed_over_rows(rows.term.with_factors([k for k in range(len(term.factors)) if k != place - 1]), 1)

    def one_hot(self, indices: Tensor, size: Number) -> Tensor:
        """A tensor [indices, v] that is 1 where the index is v. An index may lie outside."""
        self._unbounded.update(self._beyond_bounds(indices) if self._algebra.atoms.on_ranks else ())
        return self._hot(indices, [self._source(block.terms, len(indices.digits)) for block in indices.blocks], size)

    def _hot(self, indices: Tensor, sources: Sequence[tuple[Term, int]], size: Number) -> Tensor:
        blocks = []
        for block, (term, shift) in zip(indices.blocks, sources, strict=True):
            atom = term.factors[0][0]
            hot = self._algebra.atoms.named((PICKS, atom), atom.arity + 1, foreign=atom.foreign)
            steps = (*((*step, 0) for step in term.steps), (*[0] * atom.arity, 1))
            picked = Term(1.0, 0.0, ((hot, 1),), (*term.offset, -shift), steps)
            blocks.append(Block((*block.start, 0), (*block.extent, size), (picked,)))
        return of_blocks((*indices.digits, size), blocks)

    def bound(self, indices: Tensor) -> int | None:
        """For indices that are one integer tensor as it is, which the one-rank graph has gathered by: their bound."""
        ranges = {
            term.factors[0][0].range if term[:1] == (1,) and len(term.factors) == 1 else None for term in indices.terms
        }
        span = ranges.pop() if len(ranges) == 1 and self._algebra.atoms.on_ranks else None
        return span[1] if span and not span[0] and all(len(block.terms) == 1 for block in indices.blocks) else None

    def _note_edges(self, base: Atom, values: Array) -> None:
        assert base.range is not None
        changes = np.flatnonzero(np.diff(values))[:16]
        edges = np.concatenate([changes, changes + 1, [0, len(values) - 1]]) + base.range[0]
        self.edges.setdefault(base, set()).update(edges.tolist())

    def _source(self, terms: Terms, digits: int) -> tuple[Term, int]:
        """Indices as one atom plus a number."""
        varying = [term for term in terms if term.factors]
        if len(varying) == 1 and varying[0].coefficient == 1 and not varying[0].sums:
            (atom, power), *others = varying[0].factors
            if power == 1 and not others and atom.root is not None:
                return varying[0], int(sum(term.coefficient for term in terms if not term.factors))
        (term,) = self._algebra.function(INDICES, [terms], digits, integer=True)
        return term, 0

    @staticmethod
    def _as_base(terms: Terms, base: Atom) -> Term:
        like = common_lookup([terms])
        assert like is not None
        return like.with_factors([0])._replace(factors=((base, 1),))

    def table(self, terms: Terms) -> tuple[Atom, Array] | None:
        """For a function of one integer tensor whose range is known: that tensor, and the value for each number."""
        if common_lookup([terms]) is None:
            return None
        found = self._tabulated([terms])
        return found and (found[0], found[1][0])

    def _tabulated(self, arguments: Sequence[Sequence[Term]]) -> tuple[Atom, list[Array]] | None:
        tables = {atom: self._table_of(atom) for terms in arguments for term in terms for atom, _ in term.factors}
        bases = {table and table[0] for table in tables.values()}
        if len(bases) != 1 or (base := bases.pop()) is None or base.range is None:
            return None
        totals = []
        for terms in arguments:
            totals.append(np.zeros(base.range[1] - base.range[0]))
            for term in terms:
                powers = [tables[atom][1] ** power for atom, power in term.factors]  # type: ignore[index]
                totals[-1] += term.coefficient * np.prod(powers, axis=0)
        return base, totals

    def _table_of(self, atom: Atom) -> tuple[Atom, Array] | None:
        if atom.range is not None:
            return (atom, np.arange(*atom.range, dtype=np.float64)) if len(range(*atom.range)) <= _MOST_IDS else None
        if atom not in self._tables:
            found = None
            if atom.function is not None:
                found = self._tabulated([[term for x in argument for term in x.terms] for argument in atom.arguments])
            if len(self._tables) >= _MOST_TABLES:  # each rank has its own, as long as the vocabulary
                del self._tables[next(iter(self._tables))]
            self._tables[atom] = found and (found[0], atom.function(found[1]).astype(np.float64))  # type: ignore[misc]
        return self._tables[atom]

    def masked(self, picked: Terms, mask: Terms) -> Terms | None:
        """Gathered values times a function of their own indices, as sums over fewer rows. None for anything else."""
        if not (picked and all(map(_hot_place, picked))):
            return None
        if mask and all(map(_hot_place, mask)):
            return _gathered_together(picked, mask)
        if not self._algebra.atoms.on_ranks:
            return None
        if (table := self.table(mask)) is None:
            return self._masked_by_some_factors(picked, mask)
        base, values = table
        if base in self._unbounded:
            return None
        self._note_edges(base, values)
        like = self._as_base(mask, base)
        parts = []
        hot = self._algebra.atoms.find((PICKS, base))
        for rows in (_Rows.of(term, hot) for term in picked):
            if rows is None or rows.indices != (hot, like.reference(slice(None))):
                return None
            first = rows.first - (base.range or (0,))[0]
            for start, length, value in _constant_runs(values[first : first + rows.length]):
                parts.append(_summed_over_rows(rows.starting_at(rows.first + start), length).scaled(value))
        return simplified([term for term in parts if term.coefficient])

    def _masked_by_some_factors(self, picked: Terms, mask: Terms) -> Terms | None:
        """As `masked`, for a weight that is a mask times something else."""
        if len(mask) != 1 or mask[0].sums:
            return None
        (term,) = mask
        of_ids = [k for k, (atom, _) in enumerate(term.factors) if atom.root is not None]
        if not 0 < len(of_ids) < len(term.factors):
            return None
        masked = self.masked(picked, (term.with_factors(of_ids)._replace(coefficient=1.0, error=0.0),))
        others = term.with_factors([k for k in range(len(term.factors)) if k not in of_ids])
        return None if masked is None else self._algebra.times(masked, (others,))


def _is_all_of(indices: Tensor, atom: Atom) -> bool:
    """Whether each element of an input is among the indices."""
    if atom.leaf is None or len(indices.blocks) != 1 or count(indices.digits) != count(atom.leaf.shape):
        return False
    return all(any(step) for term in indices.terms if term.factors for step in term.steps)


def _hot_place(term: Term, hot: Atom | None = None) -> int:
    """One more than the position of the term's factor that says which row is picked; 0 if it has none.

    Of several, such as a token's and its target's, it is `hot` or else the first.
    """
    places = (k for k, (atom, power) in enumerate(term.factors, 1) if atom.key[0] == PICKS and power == 1)
    return next((k for k in places if hot in (None, term.factors[k - 1][0])), 0)


class _Rows(NamedTuple):
    """A gathered term with its sum over the rows as one more digit."""

    term: Term
    indices: object
    """Which element of which tensor picks the row."""
    first: Any
    length: Any

    @classmethod
    def of(cls, term: Term, hot: Atom | None = None) -> _Rows | None:
        if (k := _hot_place(term, hot) - 1) < 0:
            return None
        span = term.spans()[k]
        own, row = slice(span.start, span.stop - 1), span.stop - 1
        moving = [at for at, (_, vector) in enumerate(term.sums) if any(vector[span])]
        length, vector = term.sums[moving[0]] if moving else (1, (0,) * len(term.offset))
        if len(moving) > 1 or any(step[row] for step in term.steps) or any(vector[own]) or vector[row] != len(moving):
            return None
        indices = term.factors[k][0], term.reference(own)[: 1 + len(term.steps)]
        others = put(term.sums, moving[0]) if moving else term.sums
        return cls(term._replace(steps=(*term.steps, vector), sums=others), indices, term.offset[row], length)

    def starting_at(self, row: Any) -> Term:
        return self.term._replace(offset=moved(self.term.offset, self.term.steps[-1], row - self.first))


def _summed_over_rows(term: Term, length: Number) -> Term:
    last = len(term.steps) - 1
    return summed_over(term, [last], [length] * (last + 1), range(last))


def _gathered_together(a: Terms, b: Terms) -> Terms | None:
    """The product of rows of two tables that the same indices pick: rows of the tables' product."""
    parts = []
    for x, y in itertools.product(map(_Rows.of, a), map(_Rows.of, b)):
        if x is None or y is None or x.indices != y.indices:
            return None
        low, high = max(x.first, y.first), min(x.first + x.length, y.first + y.length)
        if low < high:
            other = y.starting_at(low)
            other = other.with_factors([k for k in range(len(other.factors)) if k != _hot_place(other) - 1])
            parts.append(_summed_over_rows(product(x.starting_at(low), other), high - low))
    return simplified(parts)


def is_gathered(tensor: Tensor) -> bool:
    return any(map(_hot_place, tensor.terms))


def is_lookup(tensor: Tensor) -> bool:
    return all(atom.root is not None for term in tensor.terms for atom, _ in term.factors)


def _constant_runs(values: Array) -> Iterator[tuple[int, int, float]]:
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    if len(edges) > MOST_BLOCKS:
        raise Unsupported("a factor that depends on the indices takes too many values")
    return ((start, stop - start, float(values[start])) for start, stop in itertools.pairwise(edges))


def taken(tensor: Tensor, shape: Sequence[Number], axis: int, indices: Array) -> Tensor:
    """The elements at these known indices of an axis."""
    outer, inner = count(shape[:axis]), count(shape[axis + 1 :])
    steps, parts, start = np.diff(indices), [], 0
    changes = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))
    while start < len(indices):
        step = int(steps[start]) if start < len(steps) else 1
        end = int(changes[np.searchsorted(changes, start, "right")]) if start < len(steps) and step in (0, 1) else start
        length = end - start + 1
        part = narrowed(tensor, shape, axis, int(indices[start]), length if step == 1 else 1)
        if step == 0:
            part, (before, _) = regrouped(part, (outer, inner))
            order = put(tuple(range(len(part.digits))), before.stop, -1, replaces=0)
            part = arranged(part, order, put(part.digits, before.stop, length, replaces=0))
        parts.append((part, length))
        start = end + 1
        if len(parts) > MOST_BLOCKS:
            raise Unsupported(f"its indices fall into more than {MOST_BLOCKS} runs")
    return joined(parts, outer, inner)

"""Atoms: the tensors that formulas are polynomials in. Equal computations share one, whichever part they cover."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from ge_builder.analysis.proof.terms import (
    Family,
    Term,
    Terms,
    Unsupported,
    Vector,
    close,
    difference,
    families,
    moved,
)
from ge_builder.ir import Array
from ge_builder.ir.polynomial import Undecidable

Relations: TypeAlias = tuple[tuple[tuple[int, Any], ...], ...]
"""For each row of coordinates, the rows that it is a linear combination of, with their weights."""
PICKS = "picks"
"""Begins the key of the atom that is 1 where an index picks a row."""
_MOST_CANDIDATES = 512
UNSPECIFIED = "unspecified"
"""The kind of atom that a rooted collective gives the other ranks."""


class Hull(NamedTuple):
    """The affine space that an operator's arguments' coordinates range over. The `free` rows are the atom's own."""

    free: tuple[int, ...]
    relations: Relations
    constants: Vector

    def rows(self, own: Vector, *, at_origin: bool = False) -> Vector:
        """All the rows, from the atom's own coordinates or from a step of them."""
        known = dict(zip(self.free, own, strict=True))
        found = tuple(sum(weight * known[row] for row, weight in relation) for relation in self.relations)
        return tuple(_whole(x) for x in (moved(found, self.constants) if at_origin else found))


class Atom:
    """A tensor with `arity` coordinates: an input, a weight, or a function of other atoms."""

    def __init__(self, number: int, key: Any, arity: int, foreign: bool) -> None:
        self.number, self.key, self.arity = number, key, arity
        self.foreign = foreign
        """Whether only a rank computes it."""
        self.arguments: Sequence[Sequence[Family]] = ()
        """The arguments of the call that it was made for."""
        self.hull: Hull | None = None
        self.leaf: Leaf | None = None
        self.reused = False
        """For a sum, whether the one-rank graph went on adding to it."""
        self.root: Atom | None = None
        """For an integer tensor, itself. For an element-wise function of one, that tensor, whose coordinates it has."""
        self.function: Callable[[Sequence[Array]], Array] | None = None
        """For such a function, how to compute it from its arguments."""
        self.range: tuple[int, int] | None = None
        """For an integer tensor, where its elements lie if the one-rank graph runs."""

    def parts(self) -> set[Atom]:
        """The atoms of its arguments."""
        return {atom for argument in self.arguments for x in argument for atom, _ in x.weights[0].factors}

    def __repr__(self) -> str:
        return f"{self.leaf.name if self.leaf else self.key[0]}#{self.number}{'?' * self.foreign}"


class Leaf(NamedTuple):
    name: str
    """As messages say it."""
    shape: Vector
    flat: bool
    """Whether its one coordinate is the element's place in row-major order. Otherwise it has one for each axis."""


class Atoms:
    """The table of atoms. Those that are made while `on_ranks` is set are foreign."""

    def __init__(self) -> None:
        self.on_ranks = False
        self.foreign_count = 0
        self._count = 0
        self._named: dict[Hashable, Atom] = {}
        self._calls: dict[Hashable, list[tuple[list[Term], Atom]]] = {}

    def _new(self, key: Hashable, arity: int, foreign: bool) -> Atom:
        self._count += 1
        self.foreign_count += foreign
        return Atom(self._count, key, arity, foreign)

    def find(self, key: Hashable) -> Atom | None:
        return self._named.get(key)

    def named(self, key: Hashable, arity: int, leaf: Leaf | None = None, *, foreign: bool | None = None) -> Atom:
        """The atom that `key` alone determines."""
        if (atom := self._named.get(key)) is None:
            atom = self._named[key] = self._new(key, arity, self.on_ranks if foreign is None else foreign)
            atom.leaf = leaf
        return atom

    def call(
        self, key: Hashable, arguments: Sequence[Sequence[Family]], digits: int, *, add: bool = True
    ) -> Term | None:
        """The function `key` of these arguments, as a term. Without `add`, None unless the table has it."""
        flat = [family for argument in arguments for family in argument]
        skeleton = (key, *[tuple([family.key for family in argument]) for argument in arguments])
        weights = [weight for family in flat for weight in family.weights]
        offset = tuple([x for family in flat for x in family.offset])
        steps = tuple([tuple([x for family in flat for x in family.steps[digit]]) for digit in range(digits)])
        candidates = self._calls.get(skeleton, ())
        for expected, atom in candidates:
            assert atom.hull is not None
            found = _projected(atom.hull.free, atom.hull.relations, offset, steps)
            if found and found[0] == atom.hull.constants and all(map(close, weights, expected)):
                return Term(1.0, 0.0, ((atom, 1),), found[1], found[2])
        if not add:
            return None
        if len(candidates) > _MOST_CANDIDATES:
            raise Unsupported("too many values have the same formula at unrelated places")
        free, relations = _relations(steps, len(offset))
        found = _projected(free, relations, offset, steps)
        assert found is not None
        atom = self._new(key, len(free), self.on_ranks)
        atom.arguments, atom.hull = arguments, Hull(free, relations, found[0])
        self._calls.setdefault(skeleton, []).append((weights, atom))
        return Term(1.0, 0.0, ((atom, 1),), found[1], found[2])

    def has_likes(self, key: Hashable, arguments: Sequence[Sequence[Family]]) -> bool:
        """Whether the one-rank graph calls this function of such arguments more than once, at unrelated places."""
        skeleton = (key, *[tuple([family.key for family in argument]) for argument in arguments])
        return sum(not atom.foreign for _, atom in self._calls.get(skeleton, ())) > 1


def unfolded(term: Term) -> list[Terms]:
    """The arguments of a term's one atom, at the term's coordinates and with its sums."""
    ((atom, _),) = term.factors
    hull = atom.hull
    assert hull is not None
    offset = hull.rows(term.offset, at_origin=True)
    steps = [hull.rows(step) for step in term.steps]
    sums = [(extent, hull.rows(vector)) for extent, vector in term.sums]
    found, first = [], 0
    for argument in atom.arguments:
        terms = []
        for family in argument:
            span = slice(first, first := first + len(family.offset))
            outer = tuple((extent, vector[span]) for extent, vector in sums)
            for x in family.terms:
                at = moved(offset[span], difference(x.offset, family.offset))
                terms.append(x._replace(offset=at, steps=tuple(step[span] for step in steps), sums=x.sums + outer))
        found.append(tuple(terms))
    return found


def arguments_of(terms: Sequence[Terms]) -> list[list[Family]]:
    return [families(argument) for argument in terms]


def _whole(x: Any) -> Any:
    return x.numerator if isinstance(x, Fraction) and x.denominator == 1 else x


@functools.lru_cache(maxsize=1 << 12)
def _relations(steps: tuple[Vector, ...], rows: int) -> tuple[tuple[int, ...], Relations]:
    """The first rows that are linearly independent, and each row in terms of those: Gaussian elimination."""
    basis: list[tuple[int, list[Fraction], dict[int, Fraction]]] = []
    free, relations = [], []
    for row in range(rows):
        for step in steps:
            if not isinstance(step[row], int | Fraction):  # the elements are spaced by a size that varies
                raise Undecidable(step[row], 0)
        rest: list[Any] = [Fraction(step[row]) for step in steps]  # type: ignore[arg-type]
        made_of: dict[int, Fraction] = {}
        for lead, vector, combination in basis:
            if weight := rest[lead] / vector[lead]:
                rest = [a - weight * b for a, b in zip(rest, vector, strict=True)]
                for other, share in combination.items():
                    made_of[other] = made_of.get(other, 0) + weight * share
        if any(rest):
            lead = next(k for k, x in enumerate(rest) if x)
            basis.append((lead, rest, {other: -share for other, share in made_of.items()} | {row: Fraction(1)}))
            free.append(row)
            made_of = {row: Fraction(1)}
        relations.append(tuple((other, _whole(share)) for other, share in made_of.items() if share))
    return tuple(free), tuple(relations)


@functools.lru_cache(maxsize=1 << 14)
def _projected(
    free: tuple[int, ...], relations: Relations, offset: Vector, steps: tuple[Vector, ...]
) -> tuple[Vector, Vector, tuple[Vector, ...]] | None:
    """If the steps keep the relations: what is left of the offset, and the free rows of the offset and the steps."""

    def left(vector: Vector) -> Vector:
        return tuple(
            x - sum(vector[row] * weight for row, weight in relation)
            for x, relation in zip(vector, relations, strict=True)
        )

    def own(vector: Vector) -> Vector:
        return tuple([vector[row] for row in free])

    return None if any(any(left(step)) for step in steps) else (left(offset), own(offset), tuple(map(own, steps)))

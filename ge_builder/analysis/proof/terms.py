"""Terms: what one element of a tensor is, as a function of its position. A list of terms is their sum."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ge_builder.ir.polynomial import Number, Polynomial

if TYPE_CHECKING:
    from ge_builder.analysis.proof.atoms import Atom

Vector: TypeAlias = tuple[Number, ...]
Factors: TypeAlias = tuple[tuple["Atom", float], ...]
Sums: TypeAlias = tuple[tuple[Number, Vector], ...]
_PRIME, _BASE = 2**127 - 1, 43
_SLACK = 1e-12
_MOST_ERROR = 2.0**-6
"""Bounds on errors add up with each product, though in a norm the errors cancel. No larger one is believed."""
_DIVISORS = math.lcm(*range(1, 17), 1 << 16)


class Unsupported(Exception):
    """The formulas can't express this; the text says why."""


class Term(NamedTuple):
    """coefficient * the sum, over the indices of `sums`, of the product of `factors`.

    A factor is an atom and its power. The coordinates of all the atoms stand side by side in one vector: `offset` at
    a block's first element, plus `steps[d]` for each step along the tensor's digit d, plus a sum's vector for each
    step of that sum.
    """

    coefficient: float
    error: float
    """How far the coefficient may be off, relatively, because constants were rounded to their dtypes."""
    factors: Factors
    offset: Vector
    steps: tuple[Vector, ...]
    sums: Sums = ()

    def scaled(self, by: float, error: float = 0.0) -> Term:
        return Term(self.coefficient * by, self.error + error, *self[2:])

    @property
    def products(self) -> Number:
        """How many products the term adds up."""
        return math.prod((extent for extent, _ in self.sums), start=1)

    def spans(self) -> list[slice]:
        """Where each factor's coordinates stand in the vectors."""
        found, start = [], 0
        for atom, _ in self.factors:
            found.append(slice(start, start := start + atom.arity))
        return found

    def reference(self, span: slice) -> tuple[Vector, ...]:
        """One factor's coordinates: its part of the offset, of each step and of each sum."""
        return self.offset[span], *(step[span] for step in self.steps), *(vector[span] for _, vector in self.sums)

    def with_factors(self, kept: Sequence[int], powers: Sequence[float] | None = None) -> Term:
        """The term with only the factors at these positions, in this order."""
        spans = self.spans()
        rows = [row for k in kept for row in range(spans[k].start, spans[k].stop)]
        factors = tuple((self.factors[k][0], (powers or [p for _, p in self.factors])[k]) for k in kept)
        return Term(self.coefficient, self.error, factors, *_rows(self.offset, self.steps, self.sums, tuple(rows)))


Terms: TypeAlias = tuple[Term, ...]


def constant(number: float, digits: int, error: float = 0.0) -> Terms:
    return (Term(number, error, (), (), ((),) * digits),) if number else ()


def number_in(terms: Terms) -> float | None:
    """The value of terms that are a constant."""
    return None if any(term.factors for term in terms) else sum(term.coefficient for term in terms)


def moved(offset: Vector, step: Vector, times: Number = 1) -> Vector:
    return tuple([a + b * times for a, b in zip(offset, step, strict=True)]) if times else offset


def stretched(step: Vector, times: Number) -> Vector:
    return tuple([a * times for a in step])


def difference(a: Vector, b: Vector) -> Vector:
    return tuple(map(operator.sub, a, b))


def close(a: Term, b: Term) -> bool:
    """Whether two coefficients are equal within their rounding."""
    x, y = a.coefficient, b.coefficient
    return x == y or abs(x - y) <= _leeway(a) + _leeway(b) + _SLACK * (abs(x) + abs(y))


def _leeway(term: Term) -> float:
    return abs(term.coefficient) * min(term.error, _MOST_ERROR)


@functools.lru_cache(maxsize=1 << 14)
def _rows(
    offset: Vector, steps: tuple[Vector, ...], sums: Sums, rows: tuple[int, ...]
) -> tuple[Vector, tuple[Vector, ...], Sums]:
    def picked(vector: Vector) -> Vector:
        return tuple([vector[row] for row in rows])

    return picked(offset), tuple(map(picked, steps)), tuple((extent, picked(vector)) for extent, vector in sums)


def product(a: Term, b: Term) -> Term:
    """Factors stand in the order of their atoms. Those of one atom at the same coordinates become one power."""
    if not (a.factors and b.factors):
        return a.scaled(b.coefficient, b.error) if a.factors else b.scaled(a.coefficient, a.error)
    before, after = (0,) * len(a.offset), (0,) * len(b.offset)
    term = Term(
        a.coefficient * b.coefficient,
        a.error + b.error,
        a.factors + b.factors,
        a.offset + b.offset,
        tuple(map(operator.add, a.steps, b.steps)),
        (*((n, vector + after) for n, vector in a.sums), *((n, before + vector) for n, vector in b.sums)),
    )
    if a.factors[-1][0].number < b.factors[0][0].number:
        return term
    spans, powers = term.spans(), [power for _, power in term.factors]
    first: dict[object, int] = {}
    for k, (atom, power) in enumerate(term.factors):
        if (twin := first.setdefault((atom, term.reference(spans[k])), k)) != k:
            powers[twin] += power
    kept = sorted((k for k in first.values() if powers[k]), key=lambda k: term.factors[k][0].number)
    return _without_idle_sums(term.with_factors(kept, powers))


def _without_idle_sums(term: Term) -> Term:
    """A sum that moves no coordinate counts its one product that many times."""
    idle = [extent for extent, vector in term.sums if not any(vector)]
    if not idle:
        return term
    if not all(isinstance(extent, int) for extent in idle):
        return term
    kept = tuple(entry for entry in term.sums if any(entry[1]))
    return term.scaled(math.prod(idle))._replace(sums=kept)  # type: ignore[arg-type]


def summed_over(term: Term, digits: Iterable[int], extents: Sequence[Number], kept: Sequence[int]) -> Term:
    """The sum of `term` over these digits of a block, as a term over the `kept` ones. -1 there is a new digit."""
    offset, sums = term.offset, list(term.sums)
    for digit in digits:
        extent, vector = extents[digit], term.steps[digit]
        if extent != 1:
            if _sign(vector) < 0:  # run forwards, so that `offset` is the least point of the sum
                offset, vector = moved(offset, vector, extent - 1), stretched(vector, -1)
            sums.append((extent, vector))
    zero = (0,) * len(offset)
    steps = tuple([term.steps[digit] if digit >= 0 else zero for digit in kept])
    return _without_idle_sums(Term(term.coefficient, term.error, term.factors, offset, steps, tuple(sums)))


def simplified(terms: Sequence[Term]) -> Terms:
    """The same sum, with equal terms added up and neighbouring ranges of one sum joined."""
    if len(terms) < 2:
        return tuple(terms)
    families: dict[object, list[Term]] = {}
    for term in terms:
        families.setdefault((term.factors, term.steps), []).append(term)
    if len(families) == len(terms):
        return tuple(terms)
    return tuple(term for family in families.values() for term in _joined(_added_up(family)))


def _added_up(family: list[Term]) -> list[Term]:
    totals: dict[object, list[Term]] = {}
    for term in family:
        totals.setdefault((term.offset, frozenset(term.sums), len(term.sums)), []).append(term)
    found = []
    for equal in totals.values():
        total = math.fsum(term.coefficient for term in equal)
        error = sum(map(_leeway, equal))
        if abs(total) > error + _SLACK * abs(equal[0].coefficient):
            found.append(Term(total, error / abs(total), *equal[0][2:]))
    return found


def _joined(family: list[Term]) -> list[Term]:
    found: list[Term] = []
    for term in sorted(family, key=lambda term: generic(term.offset)):
        while found and close(found[-1], term) and (both := _continued(found[-1], term)):
            found.pop()
            term = both
        found.append(term)
    return found


def _continued(a: Term, b: Term) -> Term | None:
    """One term for two, if `b` goes on where a sum of `a` ends."""
    gap = difference(b.offset, a.offset)
    for vector in dict.fromkeys(vector for _, vector in a.sums + b.sums):
        (m, rest_a), (n, rest_b) = _extent_along(a.sums, vector), _extent_along(b.sums, vector)
        if rest_a == rest_b and gap == stretched(vector, m):
            return a._replace(error=max(a.error, b.error), sums=(*rest_a, (m + n, vector)))
    return None


def _extent_along(sums: Sums, vector: Vector) -> tuple[Number, Sums]:
    at = next((k for k, entry in enumerate(sums) if entry[1] == vector), None)
    return (1, sums) if at is None else (sums[at][0], sums[:at] + sums[at + 1 :])


class Family(NamedTuple):
    """The terms of a sum that have the same factors and steps, in a form that is the same however they were cut."""

    key: tuple[object, ...]
    """The factors and, for each coefficient, a fingerprint of the points that it is summed over, from `offset`."""
    weights: Terms
    """A term of each coefficient, in the order of the fingerprints."""
    offset: Vector
    """The least point."""
    steps: tuple[Vector, ...]
    terms: Sequence[Term]


def families(terms: Terms) -> list[Family]:
    """The normal form of a sum: two sums are equal if their families are."""
    if len(terms) == 1:
        return [_family(terms)]
    found: dict[object, list[Term]] = {}
    for term in terms:
        found.setdefault((term.factors, term.steps), []).append(term)
    return sorted(map(_family, found.values()), key=lambda family: (family.key, generic(family.offset)))


def _family(terms: Sequence[Term]) -> Family:
    first = terms[0]
    atoms = tuple([(atom.number, power) for atom, power in first.factors])
    if len(terms) == 1:
        return Family((atoms, (_fingerprint((), first.sums),)), (first,), first.offset, first.steps, terms)
    least = min((term.offset for term in terms), key=generic)
    classes: list[tuple[int, Term]] = []
    for term in terms:
        points = _fingerprint(difference(term.offset, least), term.sums)
        at = next((k for k, (_, other) in enumerate(classes) if close(term, other)), None)
        if at is None:
            classes.append((points, term))
        else:
            classes[at] = (classes[at][0] + points) % _PRIME, classes[at][1]
    prints, weights = zip(*sorted(classes, key=lambda entry: entry[0]), strict=True)
    return Family((atoms, prints), weights, least, first.steps, terms)


def equal(a: Terms, b: Terms) -> bool:
    if a == b:
        return True
    left, right = families(a), families(b)
    return len(left) == len(right) and all(
        (x.key, x.offset, x.steps) == (y.key, y.offset, y.steps) and all(map(close, x.weights, y.weights))
        for x, y in zip(left, right, strict=True)
    )


@functools.lru_cache(maxsize=1 << 14)
def _fingerprint(offset: Vector, sums: Sums) -> int:
    """The generating function of the points of a sum, at a fixed point of a 127-bit field.

    It adds up over unions and is the same for every way to cut the points into boxes. Different sets of points
    collide no more often than a hash of that width does.
    """
    result = _power(offset)
    for extent, vector in sums:
        ratio, count = _power(vector), _generic(extent)
        result *= count if ratio == 1 else (pow(ratio, count, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME)
    return result % _PRIME


def _power(vector: Vector) -> int:
    return pow(_BASE, sum(_hashed(f"row {row}") * _generic(x) for row, x in enumerate(vector)) % (_PRIME - 1), _PRIME)


@functools.cache
def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=15).digest())


def _generic(x: Number) -> int:
    """The value at sizes so large and unrelated that different polynomials differ there."""
    return x if isinstance(x, int) else _generic_polynomial(x)


@functools.lru_cache(maxsize=4096)
def _generic_polynomial(x: Polynomial) -> int:
    # Each symbol is a multiple of every likely divisor, so that exact quotients are whole.
    values = (math.prod(_hashed(symbol.name) * _DIVISORS for symbol in product) * n for product, n in x.terms.items())
    return int(sum(values))


def generic(vector: Vector) -> list[int]:
    """A key that orders vectors, symbolic ones too."""
    return [x if type(x) is int else _generic(x) for x in vector]


def _sign(vector: Vector) -> int:
    return next((x for x in generic(vector) if x), 0)

"""The arithmetic of terms: sums, products, powers, extremes and other functions, in a form that equal values share."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from ge_builder.analysis.proof.atoms import Atom, Atoms, Leaf, unfolded
from ge_builder.analysis.proof.frames import Cell
from ge_builder.analysis.proof.tensors import EMPTY, MOST_BLOCKS, Block, Tensor, put
from ge_builder.analysis.proof.terms import (
    Family,
    Term,
    Terms,
    Unsupported,
    Vector,
    constant,
    families,
    moved,
    number_in,
    product,
    simplified,
)
from ge_builder.ir import Array

SUM, MAX, MIN, EXP, LOG, INDICES = ("sum",), ("max",), ("min",), ("Exp",), ("Log",), ("indices",)
_NEVER_NEGATIVE = {"Exp", "Abs", "Relu", "Sigmoid", "SoftmaxV2", "zero"}
_MOST_FACTORS = 10
_MOST_EXPANDED = 48
"""The most kinds of product that multiplying out may give. Past it, a sum stays one factor."""
_LONG_SUM = 4
_SPARE_WORK = 4000


class Depth(enum.IntEnum):
    """How far formulas are taken apart. Each depth is sound; a later one sees more equalities, and takes longer."""

    FUSED = 0
    """Fused operators stay whole, and a sum that is multiplied becomes an atom."""
    SPELT_OUT = 1
    """Fused operators that the two sides use differently are decomposed."""
    MULTIPLIED_OUT = 2
    """All are decomposed, products of sums are multiplied out, and exp(a + b) is exp(a) * exp(b)."""


class OutOfTime(Unsupported):
    """The proof's deadline has passed."""


class _Straddles(Exception):
    """A rank's block spans several of the one-rank graph's atoms along this digit."""


class Algebra:
    def __init__(self, depth: Depth, deadline: float) -> None:
        self.depth, self.deadline = depth, deadline
        self.atoms = Atoms()
        self.count = self.atoms.named(("count",), 1, Leaf("a count", (), True))
        """The atom whose every element is its own coordinate."""
        self.infinity = self.atoms.named(("infinity",), 0, Leaf("infinity", (), False))
        self.nan = self.atoms.named(("nan",), 0, Leaf("NaN", (), False))
        self._zero = self.atoms.named(("zero",), 0, Leaf("0", (), False))
        self._roots: set[Atom] = set()
        """The atoms of which the one-rank graph takes a root."""
        self._has_infinity = False
        self._extent: Vector = ()
        self._work = _SPARE_WORK

    def allow(self, work: int) -> None:
        self._work += work

    def computed(self, cells: Iterable[Cell], function: Callable[[Sequence[Terms], int], Terms]) -> Iterator[Block]:
        """`function` of each cell's operands and number of digits."""
        for cell in cells:
            if time.monotonic() > self.deadline:
                raise OutOfTime("the proof's time ran out here; raise its timeout")
            self._extent = cell.extent
            try:
                terms = function(cell.operands, len(cell.extent))
            except _Straddles as error:
                (digit,) = error.args
                yield from self.computed((cell.slice(digit, k) for k in range(cell.extent[digit])), function)
                continue
            self._extent = ()
            yield Block(cell.start, cell.extent, terms)

    def literal(self, number: float, digits: int, error: float = 0.0) -> Terms:
        if math.isfinite(number):
            return constant(number, digits, error)
        self._has_infinity = True
        atom = self.infinity if math.isinf(number) else self.nan
        return (Term(-1.0 if number < 0 else 1.0, 0.0, ((atom, 1),), (), ((),) * digits),)

    def counting(self, first: Vector, steps: Sequence[Vector]) -> Terms:
        """Integers that start at `first` and go up by a step along each digit. Each vector has one entry."""
        if isinstance(first[0], int) and not any(step[0] for step in steps):
            return constant(first[0], len(steps))
        return (Term(1.0, 0.0, ((self.count, 1),), first, tuple(steps)),)

    def add(self, terms: Sequence[Term]) -> Terms:
        if self._has_infinity and len({x.coefficient > 0 for x in terms if x.factors == ((self.infinity, 1),)}) > 1:
            terms = [*terms, *self.literal(math.nan, len(terms[0].steps))]
        found = simplified(terms)
        counts = ((self.count, 1),)
        if not any(term.factors == counts for term in found):
            return found
        first: Vector = (0,)
        steps: list[Vector] = [(0,)] * len(found[0].steps)
        others = []
        for term in found:
            if term.factors in (counts, ()) and not term.sums and float(term.coefficient).is_integer():
                times = int(term.coefficient)
                first = moved(first, term.offset or (1,), times)
                steps = [moved(step, own or (0,), times) for step, own in zip(steps, term.steps, strict=True)]
            else:
                others.append(term)
        return (*self.counting(first, steps), *others)

    def as_integers(self, terms: Terms, digits: int) -> Terms:
        """A sum of several integer tensors as one, so that what is then done to it can be computed for each number."""
        atoms = {atom for term in terms for atom, _ in term.factors}
        roots = {atom.root or atom for atom in atoms}
        if len(roots) < 2 or self.depth is Depth.MULTIPLIED_OUT or any(term.sums for term in terms):
            return terms
        if not all(atom.root is not None or atom is self.count for atom in atoms):
            return terms
        return self.function(INDICES, [terms], digits, integer=True)

    def times(self, a: Terms, b: Terms) -> Terms:
        """The product, multiplied out."""
        self._work -= len(a) * len(b) * (min(len(a), len(b)) > 1)
        if self._work < 0:
            raise Unsupported("multiplied out, its formulas grow too long")
        return self.add([product(x, y) for x in a for y in b])

    def multiply(self, a: Terms, b: Terms, digits: int) -> Terms:
        if number_in(a) is not None or number_in(b) is not None:
            return self.times(a, b)
        if self.depth is Depth.MULTIPLIED_OUT and _kinds(a) * _kinds(b) <= _MOST_EXPANDED:
            longest = sum(max(len(term.factors) for term in terms) for terms in (a, b))
            if longest <= 2 * _MOST_FACTORS:
                return self.times(a, b)
        return self.times(self.sealed(a, digits), self.sealed(b, digits))

    def power(self, terms: Terms, exponent: float, digits: int) -> Terms:
        if (number := number_in(terms)) is not None:
            with np.errstate(all="ignore"):
                result = float(np.float64(number) ** exponent)
            return self.literal(result, digits, abs(exponent) * max((term.error for term in terms), default=0))
        if exponent in (2, 3):
            return self.multiply(terms if exponent == 2 else self.power(terms, 2, digits), terms, digits)
        if float(exponent).is_integer():
            (term,) = self.sealed(terms, digits)
        else:  # the root of a product is the product of the roots only if all are positive
            (term,) = self._as_atom(terms, digits, keep_sign=True)
            base = term.factors[0][0]
            if not self.atoms.on_ranks:
                self._roots.add(base)
            elif base not in self._roots and not _is_never_negative(terms):  # it may be NaN, which no power undoes
                return self.function(("Pow", exponent), [terms], digits)
        if math.isfinite(exponent) and exponent * math.log2(abs(term.coefficient) or 1) >= 1023:
            raise Unsupported("a constant factor of its result is too large for float64")
        factors = tuple((atom, power * exponent) for atom, power in term.factors)
        return (Term(term.coefficient**exponent, term.error * abs(exponent), factors, term.offset, term.steps),)

    def exp(self, terms: Terms, digits: int) -> Terms:
        if any(term.factors == ((self.infinity, 1),) and term.coefficient < 0 for term in terms):
            return ()
        if self.depth is not Depth.MULTIPLIED_OUT:
            return self.function(EXP, [self.sealed(terms, digits)], digits)
        result = constant(1.0, digits)
        for family in families(terms):
            first = family.terms[0]
            is_log = [(atom.key, power) for atom, power in first.factors] == [(LOG, 1)] and len(family.terms) == 1
            if is_log and not first.sums and abs(first.coefficient) == 1:
                (inner,) = unfolded(first)
                if not first.factors[0][0].foreign or _is_never_negative(inner):
                    result = self.times(result, self.power(inner, first.coefficient, digits))
                    continue
            sign = math.copysign(1, family.weights[0].coefficient)
            (term,) = self.function(EXP, [tuple(x.scaled(sign) for x in family.terms)], digits)
            result = self.times(result, (term._replace(factors=((term.factors[0][0], sign),)),))
        return result

    def log(self, terms: Terms, digits: int) -> Terms:
        """log(exp(a) * b) is a + log(b), so the shift that keeps a sum of powers finite drops out."""
        exponents: list[Term] = []
        if terms := self.sealed(terms, digits):
            (term,) = terms
            powers = [k for k, (atom, _) in enumerate(term.factors) if atom.key == EXP]
            for k in powers:
                (argument,) = unfolded(term.with_factors([k]))
                exponents += [x.scaled(term.factors[k][1]) for x in argument]
            terms = (term.with_factors([k for k in range(len(term.factors)) if k not in powers]),)
        return self.add([*exponents, *(() if number_in(terms) == 1 else self.function(LOG, [terms], digits))])

    def member(self, kind: Hashable, terms: Terms, digits: int) -> Terms:
        """A value as the members of a set of which the maximum or the minimum is taken."""
        (term,) = self.sealed(terms, digits) or [Term(1.0, 0.0, ((self._zero, 1),), (), ((),) * digits)]
        if len(term.factors) == 1 and term.coefficient == 1:
            atom, power = term.factors[0]
            if atom.key == kind and power == 1:
                return unfolded(term)[0]
            if atom is self.infinity and kind == MIN:
                return ()
        return () if term.factors == ((self.infinity, 1),) and term.coefficient < 0 and kind == MAX else (term,)

    def extreme(self, kind: Hashable, members: Terms, digits: int) -> Terms:
        distinct = tuple({x._replace(error=0.0): x for x in members}.values())
        if not distinct:
            return self.literal(-math.inf if kind == MAX else math.inf, digits)
        if len(distinct) == 1 and not distinct[0].sums:
            return () if distinct[0].factors == ((self._zero, 1),) else distinct
        return (self._call(kind, [families(distinct)], digits),)

    def function(
        self,
        key: Hashable,
        arguments: Sequence[Terms],
        digits: int,
        *,
        integer: bool = False,
        evaluate: Callable[[Sequence[Array]], Array] | None = None,
    ) -> Terms:
        """An atom for the function `key` of these arguments. An element-wise one comes with a way to `evaluate` it."""
        if evaluate is not None and (term := common_lookup(arguments)) is not None:
            return (self._lookup(key, arguments, term, evaluate),)
        term = self._call(key, [families(argument) for argument in arguments], digits)
        if integer:
            term.factors[0][0].root = term.factors[0][0]
        return (term,)

    def _lookup(
        self, key: Hashable, arguments: Sequence[Terms], like: Term, evaluate: Callable[[Sequence[Array]], Array]
    ) -> Term:
        spelt = [sorted((tuple((x.number, p) for x, p in t.factors), t.coefficient) for t in y) for y in arguments]
        root = like.factors[0][0].root
        assert root is not None
        atom = self.atoms.named((key[0], key, *map(tuple, spelt)), root.arity)  # type: ignore[index]
        atom.root, atom.function, atom.arguments = root, evaluate, [families(argument) for argument in arguments]
        return Term(1.0, 0.0, ((atom, 1),), like.offset[: root.arity], tuple(x[: root.arity] for x in like.steps))

    def _call(self, key: Hashable, arguments: Sequence[Sequence[Family]], digits: int) -> Term:
        atoms = self.atoms
        if not atoms.on_ranks:
            return atoms.call(key, arguments, digits)  # type: ignore[return-value]
        if (term := atoms.call(key, arguments, digits, add=False)) is not None:
            return term
        if len(self._extent) == digits and atoms.has_likes(key, arguments):
            for digit, extent in enumerate(self._extent):
                first = [[x._replace(steps=put(x.steps, digit, (0,) * len(x.offset))) for x in y] for y in arguments]
                if extent != 1 and extent in range(MOST_BLOCKS) and atoms.call(key, first, digits, add=False):
                    raise _Straddles(digit)
        return atoms.call(key, arguments, digits)  # type: ignore[return-value]

    def sealed(self, terms: Terms, digits: int) -> Terms:
        """A sum as one product: an atom for the sum, times what all its terms have in common."""
        if not terms or (len(terms) == 1 and not terms[0].sums and len(terms[0].factors) <= _MOST_FACTORS):
            return terms
        if (like := common_lookup([terms])) is not None:
            return (self._lookup(SUM, [terms], like, lambda arguments: arguments[0]),)
        if self.depth is Depth.FUSED or len(terms[0].factors) > 2 * _MOST_FACTORS or not _has_sums(terms):
            return self._as_atom(terms, digits)
        common, rest = _without_common_factors(terms)
        return self.times(common, self._as_atom(rest, digits))

    def _as_atom(self, terms: Terms, digits: int, *, keep_sign: bool = False, add: bool = True) -> Terms:
        first = terms[0]
        is_one_atom = len(terms) == 1 and not first.sums and [power for _, power in first.factors] == [1]
        if is_one_atom and (first.coefficient > 0 or not keep_sign):
            return terms
        found = families(terms)
        lead = next((family for family in found if family.key[0]), found[0]).weights[0]
        scale = abs(lead.coefficient) if keep_sign else lead.coefficient
        if scale != 1:
            found = families(
                tuple([x._replace(coefficient=x.coefficient / scale, error=x.error + lead.error) for x in terms])
            )
        term = self._call(SUM, [found], digits) if add else self.atoms.call(SUM, [found], digits, add=False)
        return () if term is None else (term.scaled(scale, lead.error),)

    def seal(self, tensor: Tensor) -> Tensor:
        if tensor.sealed is None:
            if all(len(x.terms) < 2 and not (x.terms and x.terms[0].sums) for x in tensor.blocks):
                return tensor
            cells = (Cell(start, extent, [terms]) for start, extent, terms in tensor.blocks)
            tensor.sealed = Tensor(tensor.digits, self.computed(cells, lambda x, digits: self.sealed(x[0], digits)))
        return tensor.sealed

    def folded(self, tensor: Tensor) -> Tensor:
        """A long sum that already is an atom, as that atom. So a residual stream stays short, however deep."""
        if self.depth is Depth.MULTIPLIED_OUT or tensor is EMPTY:
            return tensor
        if all(len(block.terms) < _LONG_SUM or _kinds(block.terms) < _LONG_SUM for block in tensor.blocks):
            return tensor
        blocks, digits = [], len(tensor.digits)
        for k, block in enumerate(tensor.blocks):
            if _kinds(block.terms) >= _LONG_SUM:
                known = tensor.sealed is not None and len(tensor.sealed.blocks) == len(tensor.blocks)
                found = tensor.sealed.blocks[k].terms if known else self._as_atom(block.terms, digits, add=False)  # type: ignore[union-attr]
                if found and len(found[0].factors) == 1:
                    atom = found[0].factors[0][0]
                    atom.reused |= not self.atoms.on_ranks or _is_long_past_a_mistake(block.terms)
                    block = block._replace(terms=found) if atom.reused else block
            blocks.append(block)
        return Tensor(tensor.digits, blocks)


def _is_never_negative(terms: Iterable[Term], depth: int = 6) -> bool:
    """Whether their form shows it: sums of squares, of powers of e, and the like."""

    def holds_for(atom: Atom) -> bool:
        if atom.key in (SUM, MAX, MIN) and depth:
            return _is_never_negative((x for family in atom.arguments[0] for x in family.weights), depth - 1)
        return atom.key[0] in _NEVER_NEGATIVE

    return all(x.coefficient > 0 and all(power % 2 != 1 or holds_for(atom) for atom, power in x.factors) for x in terms)


def _kinds(terms: Terms) -> int:
    return len({term.factors for term in terms})


def _is_long_past_a_mistake(terms: Terms) -> bool:
    return len({x.factors for x in terms if any(atom.foreign for atom, _ in x.factors)}) >= 2 * _LONG_SUM


def _has_sums(terms: Terms) -> bool:
    return len(terms) > 1 or bool(terms[0].sums)


def common_lookup(arguments: Sequence[Terms]) -> Term | None:
    """If all the atoms are functions of one element of one integer tensor, a term that begins with one of them."""
    like: Term | None = None
    wanted: tuple[Atom, tuple[Vector, ...]] | None = None
    for term in (term for terms in arguments for term in terms):
        if term.sums or len(term.offset) != sum(atom.arity for atom, _ in term.factors):
            return None
        for (atom, _), span in zip(term.factors, term.spans(), strict=True):
            if atom.root is None or wanted not in (None, found := (atom.root, term.reference(span))):
                return None
            like, wanted = like or term, found
    return like


def _without_common_factors(terms: Terms) -> tuple[Terms, Terms]:
    """The product of the factors that all terms have at one place, outside their sums, and the terms without them."""

    def outside(term: Term) -> dict[object, int]:
        return {
            (factor, term.reference(span)[: 1 + len(term.steps)]): k
            for k, (factor, span) in enumerate(zip(term.factors, term.spans(), strict=True))
            if not any(any(vector[span]) for _, vector in term.sums)
        }

    places = [outside(term) for term in terms]
    shared = [key for key in places[0] if all(key in other for other in places)]
    common = terms[0].with_factors([places[0][key] for key in shared])._replace(coefficient=1.0, error=0.0, sums=())
    rest = []
    for term, own in zip(terms, places, strict=True):
        gone = {own[key] for key in shared}
        rest.append(term.with_factors([k for k in range(len(term.factors)) if k not in gone]))
    return (common,), tuple(rest)

"""Polynomials over named unknowns: the arithmetic behind sizes that are known only at run time.

Arithmetic gives a plain number as soon as no unknown is left, so a `Polynomial` is never constant.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias


class Kind(enum.IntEnum):
    NAMED = 0
    """An input's size that the user named."""
    INPUT = 1
    """An input's size that was declared -1."""
    DERIVED = 2
    """A function of other sizes that is no polynomial: a rounded quotient, a minimum or a broadcast."""
    OPAQUE = 3
    """A size that depends on the data, or that its shape rule can't express."""


class Symbol(NamedTuple):
    """An unknown whole number from `low` to `high`. Inputs' sizes are taken to be at least 1."""

    name: str
    kind: Kind
    low: float = 1
    high: float = math.inf
    function: Callable[..., Number] | None = None
    arguments: tuple[Number, ...] = ()


Monomial: TypeAlias = tuple[Symbol, ...]
Coefficient: TypeAlias = int | Fraction


class Undecidable(ArithmeticError):
    """A comparison of polynomials whose outcome depends on the unknowns."""

    def __init__(self, a: Number, b: Number) -> None:
        super().__init__(f"how {a} compares with {b} depends on the sizes")
        self.sides = a, b


class Polynomial:
    """A sum of products of symbols. Coefficients are fractions where a division is known to be exact."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, Coefficient]) -> None:
        self.terms = terms
        self._hash = 0

    @classmethod
    def of(cls, symbol: Symbol) -> Polynomial:
        return cls({(symbol,): 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Number) -> Number:
        return _sum([*self.terms.items(), *_terms(other).items()]) if other else self

    __radd__ = __add__

    def __mul__(self, other: Number) -> Number:
        if not isinstance(other, Polynomial) and other in (0, 1):
            return self if other else 0
        return _sum((_joined(a, b), x * y) for a, x in self.terms.items() for b, y in _terms(other).items())

    __rmul__ = __mul__

    def __neg__(self) -> Number:
        return self * -1

    def __sub__(self, other: Number) -> Number:
        return self + -other

    def __rsub__(self, other: Number) -> Number:
        return -self + other

    def __floordiv__(self, other: Number) -> Number:
        return floor_quotient(self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return floor_quotient(other, self)

    def __mod__(self, other: Number) -> Number:
        return self - self // other * other

    def __rmod__(self, other: Number) -> Number:
        return other - other // self * self

    def __le__(self, other: Number) -> bool:
        low, high = bounds(other - self)
        if low < 0 <= high:
            raise Undecidable(self, other)
        return low >= 0

    def __lt__(self, other: Number) -> bool:
        return self <= other - 1

    def __gt__(self, other: Number) -> bool:
        return not self <= other

    def __ge__(self, other: Number) -> bool:
        return not self < other

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: _order(term[0]), reverse=True):
            top, bottom = abs(coefficient.numerator), coefficient.denominator
            names = [x.name if x.function is not floor_quotient or len(self.terms) * top * bottom * len(monomial) == 1
                     else f"({x.name})" for x in monomial]  # fmt: skip
            term = "*".join([str(top)] * (top != 1 or not names) + names) + f"/{bottom}" * (bottom != 1)
            text += ("-" if coefficient < 0 else "+" if text else "") + term
        return text


Number: TypeAlias = int | Polynomial


def _terms(x: Number) -> Mapping[Monomial, Coefficient]:
    return x.terms if isinstance(x, Polynomial) else {(): x} if x else {}


def _joined(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda symbol: symbol[:4])) if a and b else a + b


def _order(monomial: Monomial) -> tuple[int, list[Any]]:
    return len(monomial), [symbol[:4] for symbol in reversed(monomial)]


def _sum(items: Iterable[tuple[Monomial, Coefficient]]) -> Number:
    terms: dict[Monomial, Coefficient] = {}
    for monomial, coefficient in items:
        terms[monomial] = terms.get(monomial, 0) + coefficient
    terms = {monomial: x.numerator if x.denominator == 1 else x for monomial, x in terms.items() if x}
    return Polynomial(terms) if any(terms) else terms.get((), 0)  # type: ignore[return-value]


def symbols(x: Number) -> Iterator[Symbol]:
    """Every symbol of `x`, and those inside its derived ones."""
    for monomial in _terms(x):
        for symbol in monomial:
            yield symbol
            for argument in symbol.arguments:
                yield from symbols(argument)


def substituted(x: Number, values: Callable[[Symbol], Number]) -> Number:
    """`x` with `values(symbol)` for each symbol that is not derived from others."""

    def value(symbol: Symbol) -> Number:
        if symbol.function is None:
            return values(symbol)
        return symbol.function(*(substituted(argument, values) for argument in symbol.arguments))

    total: Any = 0
    for monomial, coefficient in _terms(x).items():
        total += math.prod(map(value, monomial), start=coefficient)
    return total if isinstance(total, Polynomial) or total.denominator != 1 else int(total)


def bounds(x: Number) -> tuple[float, float]:
    """Numbers that `x` is never below and never above."""
    if not isinstance(x, Polynomial):
        return x, x
    if any(symbol.low == -math.inf for monomial in x.terms for symbol in monomial):
        return -math.inf, math.inf
    # Counted from its least value, each symbol is at least 0, so a term's sign is its coefficient's.
    shifted: Any = 0
    for monomial, coefficient in x.terms.items():
        shifted += math.prod((Polynomial.of(symbol) + int(symbol.low) for symbol in monomial), start=coefficient)
    low = high = float(shifted.terms.get((), 0))
    for monomial, coefficient in shifted.terms.items():
        if monomial and (spans := [symbol.high - symbol.low for symbol in monomial]) and all(spans):
            reach = coefficient * math.prod(spans)
            low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def surely_at_most(a: Number, b: Number) -> bool:
    return bounds(b - a)[0] >= 0


def exact_quotient(a: Number, b: Number) -> Number | None:
    """`a / b`, for a division that is known to leave no remainder; None if that is no polynomial."""
    if not b:
        return None
    lead = max(_terms(b), key=_order)
    quotient: Number = 0
    while a:
        top = max(_terms(a), key=_order)
        rest = list(top)
        for symbol in lead:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        term = _sum([(tuple(rest), Fraction(_terms(a)[top], _terms(b)[lead]))])
        quotient, a = quotient + term, a - term * b
    return quotient if isinstance(quotient, Polynomial) else int(quotient) if quotient.denominator == 1 else None


def is_whole(x: Number) -> bool:
    """Whether `x` is a whole number for all values of its symbols."""
    return all(coefficient.denominator == 1 for coefficient in _terms(x).values())


def _derived(name: str, low: float, high: float, function: Callable[..., Number], *arguments: Number) -> Number:
    return int(low) if low == high else Polynomial.of(Symbol(name, Kind.DERIVED, low, high, function, arguments))


def _bracketed(x: Number) -> str:
    return str(x) if str(x).replace("_", "").isalnum() else f"({x})"


def floor_quotient(a: Number, b: Number) -> Number:
    if not (isinstance(a, Polynomial) or isinstance(b, Polynomial)):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None and is_whole(quotient):
        return quotient
    if isinstance(b, Polynomial) or b <= 0:
        low = 0 if bounds(a)[0] >= 0 and bounds(b)[0] >= 0 else -math.inf
        return _derived(f"{_bracketed(a)}//{_bracketed(b)}", low, math.inf, floor_quotient, a, b)
    whole = _sum((monomial, x // b) for monomial, x in _terms(a).items() if x.denominator == 1)
    rest = a - whole * b
    low, high = (x // b if math.isfinite(x) else x for x in bounds(rest))
    return whole + _derived(f"{_bracketed(rest)}//{b}", low, high, floor_quotient, rest, b)


def least(a: Number, b: Number) -> Number:
    if surely_at_most(a, b) or surely_at_most(b, a):
        return a if surely_at_most(a, b) else b
    a, b = sorted((a, b), key=str)
    low, high = map(min, bounds(a), bounds(b))
    return _derived(f"min({a},{b})", low, high, least, a, b)


def greatest(a: Number, b: Number) -> Number:
    if surely_at_most(a, b) or surely_at_most(b, a):
        return b if surely_at_most(a, b) else a
    a, b = sorted((a, b), key=str)
    low, high = map(max, bounds(a), bounds(b))
    return _derived(f"max({a},{b})", low, high, greatest, a, b)


def broadcast_size(*sizes: Number) -> Number:
    """The size that sizes broadcast to, given that they do: each is that size or 1."""
    parts: set[Number] = set()
    for size in sizes:
        symbol = next(symbols(size), None)
        nested = symbol is not None and symbol.function is broadcast_size and size == Polynomial.of(symbol)
        parts.update(symbol.arguments if symbol is not None and nested else [size])
    # A size that is clamped to another, as in `table[:tokens]`, broadcasts with that one only if they are equal.
    clamped = {least(a, limit) for a in parts for b in parts for x in symbols(b) if x.function is least
               for limit in x.arguments if not isinstance(limit, Polynomial)
               if least(a, limit) != a}  # fmt: skip
    ordered = sorted(parts - {1} - clamped, key=str)
    if len(ordered) < 2:
        return ordered[0] if ordered else 1
    if above_one := [size for size in ordered if bounds(size)[0] > 1]:
        return min(above_one, key=lambda size: isinstance(size, Polynomial))
    low = min(bounds(size)[0] for size in ordered)
    return _derived(f"broadcast({','.join(map(str, ordered))})", low, math.inf, broadcast_size, *ordered)

"""Cases of the sizes that vary. Where a comparison of sizes could go either way, the proof is made for each way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from ge_builder.ir import TensorType, polynomial, sizes
from ge_builder.ir.polynomial import Kind, Number, Polynomial, Symbol

IN_REFERENCE = "the size of "
"""Starts the name of a size that depends on the data, if the one-rank graph has it: all cases then mean the same."""


@dataclass(frozen=True)
class Case:
    """The inputs' sizes in terms of other unknowns, such as `tokens = 4*(tokens//4) + 1`."""

    values: Mapping[Symbol, Number] = field(default_factory=dict)
    multiples: tuple[str, ...] = ()
    """What the case assumes without a sibling for the other sizes, because a graph stops with an error for those."""

    def number(self, x: Number) -> Number:
        return polynomial.substituted(x, lambda symbol: self.values.get(symbol, Polynomial.of(symbol)))

    def applied(self, x: TensorType) -> TensorType:
        if not self.values or -1 not in x.shape:
            return x
        return TensorType(x.dtype, tuple(sizes.size_of(self.number(sizes.number_of(size))) for size in x.shape))

    def where(self, symbol: Symbol, value: Number, multiple: str = "") -> Case:
        step = Case({symbol: value})
        values = {symbol: value} | {old: step.number(x) for old, x in self.values.items()}
        return Case(values, (*self.multiples, multiple) if multiple else self.multiples)

    def split(self, a: Number, b: Number, *, must_agree: bool) -> list[Case] | None:
        """Cases that make up this one, in which `a` and `b` are nearer to being comparable. None if there are none.

        With `must_agree`, the one-rank graph runs only if they are equal or one is 1.
        """
        found = [*polynomial.symbols(a), *polynomial.symbols(b)]
        opaque = [symbol for symbol in found if symbol.kind is Kind.OPAQUE]
        if not all(symbol.name.startswith(IN_REFERENCE) for symbol in opaque):
            return None
        for symbol in reversed([symbol for symbol in found if symbol.function is not None]):
            first, second, *_ = symbol.arguments
            if symbol.function is polynomial.floor_quotient and not polynomial.is_whole(first):
                a, b = first, second  # an equal share of a size, which the sharing must divide
                break
            if symbol.function is polynomial.floor_quotient:
                return None if opaque else self._by_remainder(first, second)
            if symbol.function is not polynomial.broadcast_size:
                return self._by_threshold(first - second)
            a, b, must_agree = first, second, True  # a broadcast on a rank alone is caught by its own mismatch
            break
        for side in () if opaque else (a, b):
            if isinstance(side, Polynomial) and not polynomial.is_whole(side):
                divisor = math.lcm(*(x.denominator for x in side.terms.values()))
                symbol = next(monomial[-1] for monomial, x in side.terms.items() if x.denominator > 1 and monomial)
                assumed = f"{symbol.name} is a multiple of {divisor}"
                return [self.where(symbol, value, assumed) for value in _multiples(symbol, divisor, 0)]
        return self._by_agreement(a, b) if must_agree else self._by_threshold(a - b)

    def _by_remainder(self, x: Number, divisor: Number) -> list[Case] | None:
        if not isinstance(divisor, int) or not 1 < divisor <= 64:
            return None
        symbol = next(polynomial.symbols(x))
        return [self.where(symbol, value) for rest in range(divisor) for value in _multiples(symbol, divisor, rest)]

    def _by_threshold(self, difference: Number) -> list[Case] | None:
        if (line := _line(difference)) is None:
            return None
        symbol, root = line
        spans = [
            (symbol.low, math.ceil(root) - 1),
            (math.ceil(root), math.floor(root)),
            (math.floor(root) + 1, symbol.high),
        ]
        ranges = [(max(low, symbol.low), min(high, symbol.high)) for low, high in spans]
        cases = [self.where(symbol, _between(symbol, low, high)) for low, high in ranges if low <= high]
        return cases if len(cases) > 1 else None

    def _by_agreement(self, a: Number, b: Number) -> list[Case] | None:
        cases = []
        for x, y in ((a, b), (a, 1), (b, 1)):
            low, high = polynomial.bounds(x - y)
            if not low <= 0 <= high:
                continue
            if (line := _line(x - y)) is not None:
                cases += [self.where(line[0], int(line[1]))] * (line[1].denominator == 1)
            elif (pair := _alone(y, x) or _alone(x, y)) is not None:
                cases.append(self.where(*pair))
            else:
                return None
        return cases


def _alone(x: Number, value: Number) -> tuple[Symbol, Number] | None:
    """If `x` is an unknown with no bounds of its own that `value` does not depend on: that unknown, and `value`."""
    symbol = next(polynomial.symbols(x), None)
    if symbol is None or x != Polynomial.of(symbol) or symbol in polynomial.symbols(value):
        return None
    return (symbol, value) if (symbol.low, symbol.high) == (1, math.inf) else None


def _line(x: Number) -> tuple[Symbol, Fraction] | None:
    """For a polynomial of degree 1 in one unknown: that unknown, and where the polynomial is 0."""
    if not isinstance(x, Polynomial):
        return None
    monomial, *others = (monomial for monomial in x.terms if monomial)
    if others or len(monomial) > 1 or monomial[0].function is not None:
        return None
    return monomial[0], -Fraction(x.terms.get((), 0)) / x.terms[monomial]


def _between(like: Symbol, low: float, high: float, name: str = "") -> Number:
    return int(low) if low == high else Polynomial.of(Symbol(name or like.name, like.kind, low, high))


def _multiples(symbol: Symbol, divisor: int, rest: int) -> Iterator[Number]:
    """The values of `symbol` that leave this remainder. The new unknown is at least 1, as every size is."""
    low = math.ceil((symbol.low - rest) / divisor)
    high = math.floor((symbol.high - rest) / divisor) if symbol.high < math.inf else math.inf
    if low <= 0 <= high:
        yield rest
    if max(low, 1) <= high:
        yield _between(symbol, max(low, 1), high, f"({symbol.name}//{divisor})") * divisor + rest

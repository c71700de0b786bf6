"""Sizes that are known only at run time.

A fixed size is a plain int. Any other is a `Size`: an int equal to -1 that also carries a polynomial. So code that only
asks whether a size is known needs no symbols, and files and `.shape` say -1. A shape rule that passes a size on keeps
its polynomial, and `+`, `-`, `*` and `//` give a new one. A plain -1 in a rule's result becomes a fresh unknown.

All `Size`s are `==` to each other. Ask `same` whether two are the same size.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ge_builder.ir import polynomial
from ge_builder.ir.polynomial import Kind, Number, Polynomial, Symbol

SIZE_NAMES = "_size_names"
"""An attribute of an input's descriptor: for each axis the name of its size, or "" for none."""


def is_unwieldy(number: Number) -> bool:
    """Whether a polynomial is past any real size's. Such a one is forgotten, or repeated squaring would never end."""
    return isinstance(number, Polynomial) and (len(number.terms) > 128 or max(map(len, number.terms), default=0) > 16)


def _lifted(function: Callable[[Number, Number], Number | None]) -> Callable[[int, int], int]:
    """`function` on sizes. It gives -1 where an operand is a plain -1, or where the result can't be expressed."""

    def apply(a: int, b: int) -> int:
        if not (isinstance(a, int) and isinstance(b, int)):
            return NotImplemented
        if (a == -1 and type(a) is not Size) or (b == -1 and type(b) is not Size):
            return -1
        result = function(number_of(a), number_of(b))
        return -1 if result is None or is_unwieldy(result) else size_of(result)

    return apply


plus, minus, times = _lifted(operator.add), _lifted(operator.sub), _lifted(operator.mul)
floor_quotient, remainder = _lifted(polynomial.floor_quotient), _lifted(operator.mod)
quotient = _lifted(polynomial.exact_quotient)
"""`a / b`, where the operator fails unless it divides evenly. Unlike with `//`, multiplying back gives `a`."""
least, greatest = _lifted(polynomial.least), _lifted(polynomial.greatest)
broadcast_size = _lifted(polynomial.broadcast_size)


class Size(int):
    """A size that is known only at run time."""

    polynomial: Polynomial

    def __new__(cls, value: Polynomial) -> Size:
        size = super().__new__(cls, -1)
        size.polynomial = value
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.polynomial,)

    __add__ = __radd__ = plus
    __mul__ = __rmul__ = times
    __sub__, __floordiv__ = minus, floor_quotient

    def __rsub__(self, other: int) -> int:
        return minus(other, self)

    def __rfloordiv__(self, other: int) -> int:
        return floor_quotient(other, self)

    def __repr__(self) -> str:
        """The polynomial if the user named all its unknowns, and else -1."""
        kinds = {symbol.kind for symbol in polynomial.symbols(self.polynomial)}
        return str(self.polynomial) if kinds <= {Kind.NAMED, Kind.DERIVED} else "-1"

    __str__ = __repr__


def number_of(size: int) -> Number:
    """A size as a number that compares and hashes by what it is."""
    return size.polynomial if type(size) is Size else size


def size_of(number: Number) -> int:
    return Size(number) if isinstance(number, Polynomial) else number


def unknown(name: str, kind: Kind = Kind.OPAQUE) -> Size:
    return Size(Polynomial.of(Symbol(name, kind, low=int(kind is not Kind.OPAQUE))))


def same(a: int, b: int) -> bool:
    """Whether two sizes are equal in every run."""
    return a == b if a >= 0 else type(a) is Size and type(b) is Size and a.polynomial == b.polynomial


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return a == b and (-1 not in a or all(map(same, a, b)))


def is_expressed(size: int) -> bool:
    """Whether a size is fixed, or follows from the sizes of the graph's inputs."""
    return _is_expressed(size.polynomial) if type(size) is Size else size >= 0


@functools.lru_cache(maxsize=4096)
def _is_expressed(size: Polynomial) -> bool:
    return all(symbol.kind is not Kind.OPAQUE for symbol in polynomial.symbols(size))


def agreed(a: int, b: int) -> int:
    """The more telling of two sizes that must be equal."""
    if a >= 0 or b >= 0:
        return max(a, b)
    return b if not is_expressed(a) and (is_expressed(b) or type(a) is not Size) else a


def product(sizes: Iterable[int]) -> int:
    result = 1
    for size in sizes:
        result = result * size if result >= 0 and size >= 0 else times(result, size) if size and result else 0
    return result


def total(sizes: Iterable[int]) -> int:
    result = 0
    for size in sizes:
        result = result + size if result >= 0 and size >= 0 else plus(result, size)
    return result


def plain(shape: Sequence[int]) -> tuple[int, ...]:
    """`shape` with a plain -1 for each `Size`."""
    return tuple(map(int, shape)) if -1 in shape else tuple(shape)


def named(shape: Sequence[int], owner: str, kind: Kind = Kind.OPAQUE, names: Any = ()) -> tuple[int, ...]:
    """`shape` with an unknown for each plain -1: its entry of `names`, or else one that is called after `owner`."""
    if not (isinstance(names, list | tuple) and len(names) == len(shape)):
        names = [""] * len(shape)
    return tuple(
        size if size != -1 or type(size) is Size else _unknown_of(str(name or ""), owner, axis, kind)
        for axis, (size, name) in enumerate(zip(shape, names, strict=True))
    )


@functools.lru_cache(maxsize=4096)
def _unknown_of(name: str, owner: str, axis: int, kind: Kind) -> Size:
    return unknown(name, Kind.NAMED) if name else unknown(f"{owner}.shape[{axis}]", kind)


def evaluated(size: int, values: Mapping[str, int]) -> int:
    """`size` with these values for the unknowns of these names; still a `Size` if others are left."""
    if type(size) is not Size:
        return size
    return size_of(polynomial.substituted(size.polynomial, lambda x: values.get(x.name, Polynomial.of(x))))

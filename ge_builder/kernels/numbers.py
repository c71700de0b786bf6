"""Read and write elements of each dtype as float32, and the functions that LLVM has no vector form of."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ge_builder.kernels.code import FLOAT, INDEX, INT, LANES, Cell, Code, Term, type_of

NIBBLES = "nibbles"
"""4-bit integers, eight in each int32, the lowest bits first. An `int4` has a byte to itself."""
_STORED = {
    "float32": (FLOAT, 32),
    "float16": ("half", 16),
    "bfloat16": ("i16", 16),
    "int8": ("i8", 8),
    "int4": ("i8", 8),
    NIBBLES: (INT, 4),
    "int32": (INT, 32),
    "int64": (INDEX, 64),
}
"""For each dtype, LLVM's type and the bits that an element takes."""
CACHE_LINE = 64


@dataclass(frozen=True)
class Pointer:
    """The address of an element. Adding to it counts elements."""

    address: Term
    dtype: str
    is_uniform: bool = False
    """Whether one element stands for all."""

    @classmethod
    def to(cls, address: Term, dtype: str, is_uniform: bool = False) -> Pointer:
        return cls(address.to("ptr", "inttoptr"), dtype, is_uniform)

    @property
    def bits(self) -> int:
        return _STORED[self.dtype][1]

    def __add__(self, count: Term | int) -> Pointer:
        if self.is_uniform:
            return self
        return self.plus_bytes(count >> 1 if self.dtype == NIBBLES else count * (self.bits // 8))

    def plus_bytes(self, count: Term | int) -> Pointer:
        code = self.address.code
        offset = count if isinstance(count, Term) else code.constant(count)
        return replace(self, address=code.term("ptr", 1, f"getelementptr i8, {self.address}, {offset}"))

    def viewed(self, dtype: str) -> Pointer:
        return replace(self, dtype=dtype)

    def raw(self, lanes: int = 1) -> Term:
        """The elements as they are stored."""
        kind, count = _STORED[self.dtype][0], 1 if self.is_uniform else lanes
        return self.address.code.term(kind, count, f"load {type_of(kind, count)}, {self.address}, align 1").spread(
            lanes
        )

    def index(self) -> Term:
        return self.raw().to(INDEX, "sext")

    def load(self, lanes: int = 1) -> Term:
        """The elements as float32. Nibbles are read only as whole vectors."""
        if self.dtype == NIBBLES:
            x = self.raw() << self.address.code.vector(range(28, -1, -4)) >> 28
        else:
            x = self.raw(lanes)
        if self.dtype == "bfloat16":
            return (x.to(INT, "zext") << 16).to(FLOAT, "bitcast")
        if self.dtype == "int4":
            x = x.to(INT, "zext") << 28 >> 28
        return x.to(FLOAT, "fpext" if self.dtype == "float16" else "sitofp")

    def store(self, x: Term) -> None:
        """Write `x`. A float is rounded to the nearest even, and for an integer dtype must be whole and in range."""
        kind = _STORED[self.dtype][0]
        if x.kind != FLOAT:
            x = x.to(kind, "trunc")
        elif self.dtype == "bfloat16":
            bits = x.to(INT, "bitcast")
            x = (x.equals(x).select(bits + 0x7FFF + (bits >> 16 & 1), bits | 0x400000) >> 16).to(kind, "trunc")
        else:
            x = x.to(kind, "fptrunc" if self.dtype == "float16" else "fptosi")
        x.code.line(f"store {x}, {self.address}, align 1")

    def prefetch(self, locality: int = 3) -> None:
        """Start to read this address, which need not be valid. `locality` 3 is the nearest cache, 2 the next."""
        code = self.address.code
        code.call("llvm.prefetch.p0", "void", self.address, *(code.constant(k, INT) for k in (0, locality, 1)))

    def copy_from(self, source: Pointer, size: Term) -> None:
        """Copy `size` bytes."""
        size.code.call("memmove", "ptr", self.address, source.address, size)


def convert(code: Code, source: Pointer, target: Pointer, count: Term) -> None:
    for at, lanes in code.spans(0, count):
        (target + at).store((source + at).load(lanes))


def clear(code: Code, target: Pointer, count: Term) -> None:
    code.call("memset", "ptr", target.address, code.constant(0, INT), count * (target.bits // 8))


class Sum(Cell):
    """A sum of products, kept by lane."""

    def __init__(self, code: Code) -> None:
        super().__init__(code.zeros())

    def add(self, a: Term, b: Term | None = None) -> None:
        self.value = self.value + a.padded() if b is None else a.padded().times_plus(b.padded(), self.value)

    def total(self) -> Term:
        return self.value.folded(Term.__add__)


def exp(x: Term) -> Term:
    """e ** x to about one unit in the last place, as 2 ** n * e ** r; 0 where that would be subnormal."""
    rounder = 1.5 * 2**23  # adding it leaves a whole number in the lowest bits
    bounded = x.at_least(-87.3).at_most(89.0)
    shifted = bounded.times_plus(1 / math.log(2), rounder)
    n = shifted - rounder
    high = 0.693359375  # ln 2 in few enough bits that its multiples are exact
    r = n.times_plus(high - math.log(2), n.times_plus(-high, bounded))
    series = r.times_plus(1 / math.factorial(7), 1 / math.factorial(6))
    for power in reversed(range(6)):
        series = series.times_plus(r, 1 / math.factorial(power))
    whole = shifted.to(INT, "bitcast") << 10 >> 10
    first, second = (((part + 127) << 23).to(FLOAT, "bitcast") for part in (whole >> 1, whole - (whole >> 1)))
    return (x < -87.3).select(x.code.constant(0, FLOAT), series * first * second)


def sigmoid(x: Term) -> Term:
    return 1 / (exp(-x) + 1)


def transposed(rows: list[Term]) -> list[Term]:
    """The columns of a square of vectors, by shuffles that are single instructions on most processors."""
    for distance, order in (
        (1, (0, 8, 1, 9, 4, 12, 5, 13)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11)),
    ):
        shift, old, rows = max(distance, 2), rows, rows.copy()
        for k in (k for k in range(LANES) if not k & distance):
            rows[k] = old[k].shuffled(order, old[k + distance])
            rows[k + distance] = old[k].shuffled([lane + shift for lane in order], old[k + distance])
    return [rows[k] for k in (0, 2, 1, 3, 4, 6, 5, 7)]

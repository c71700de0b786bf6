"""Write one function of LLVM's portable assembly with Python's operators, loops and `with` blocks."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

LANES = 8
"""The elements of a vector. It is the same on every processor, and so is the order of each sum."""
FLOAT, INDEX, INT, BOOL = "float", "i64", "i32", "i1"
Number: TypeAlias = "Term | int | float"


def _binary(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> Callable[[Term, Number], Term]:
    def apply(self: Term, other: Number) -> Term:
        a, b = self.alike(other)[:: -1 if swapped else 1]
        instruction = on_floats if a.kind == FLOAT else on_integers
        return a.code.term(BOOL if "cmp" in instruction else a.kind, a.lanes, f"{instruction} {a}, {b.name}")

    return apply


class Term:
    """A scalar or a vector in a register. A scalar or a Python number beside a vector stands for all its lanes."""

    def __init__(self, code: Code, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.type = type_of(kind, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Term has no value until the kernel runs; use Code.when")

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _binary("sdiv"), _binary("srem")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __and__, __or__ = _binary("and"), _binary("or")
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    equals = _binary("icmp eq", "fcmp oeq")

    def __neg__(self) -> Term:
        return self.code.term(FLOAT, self.lanes, f"fneg {self}") if self.kind == FLOAT else 0 - self

    def alike(self, other: Number) -> tuple[Term, Term]:
        """Both, in the same number of lanes."""
        second = other if isinstance(other, Term) else self.code.constant(other, self.kind)
        lanes = max(self.lanes, second.lanes)
        return self.spread(lanes), second.spread(lanes)

    def spread(self, lanes: int = LANES) -> Term:
        if self.lanes == lanes:
            return self
        return self.padded(lanes).shuffled([0] * lanes)

    def padded(self, lanes: int = LANES) -> Term:
        """A scalar as the first lane of a vector of zeros; a vector as it is."""
        if self.lanes == lanes:
            return self
        vector = type_of(self.kind, lanes)
        return self.code.term(self.kind, lanes, f"insertelement {vector} zeroinitializer, {self}, i32 0")

    def shuffled(self, order: Sequence[int], other: Term | None = None) -> Term:
        """The lanes `order` of this vector followed by `other`."""
        picked = self.code.vector(order)
        return self.code.term(
            self.kind, len(order), f"shufflevector {self}, {self if other is None else other}, {picked}"
        )

    def lane(self, number: int) -> Term:
        return self.code.term(self.kind, 1, f"extractelement {self}, i32 {number}")

    def folded(self, combine: Callable[[Term, Term], Term]) -> Term:
        """All lanes combined, by halves."""
        x, half = self, self.lanes // 2
        while half > 1:
            x, half = combine(x.shuffled(range(half)), x.shuffled(range(half, 2 * half))), half // 2
        return combine(x.lane(0), x.lane(1))

    def to(self, kind: str, instruction: str) -> Term:
        if kind == self.kind:
            return self
        return self.code.term(kind, self.lanes, f"{instruction} {self} to {type_of(kind, self.lanes)}")

    def select(self, chosen: Term, other: Number) -> Term:
        """`chosen` where this condition holds, and `other` elsewhere."""
        a, b = chosen.spread(max(self.lanes, chosen.lanes)).alike(other)
        return self.code.term(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def at_most(self, limit: Number) -> Term:
        """A NaN stays."""
        x, bound = self.alike(limit)
        return (x > bound).select(bound, x)

    def at_least(self, limit: Number) -> Term:
        x, bound = self.alike(limit)
        return (x < bound).select(bound, x)

    def apply(self, intrinsic: str, *others: Number) -> Term:
        """One of LLVM's functions of floats, such as `sqrt`."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Term))
        operands = [self.spread(lanes).alike(x)[1] for x in (self, *others)]
        return self.code.call(f"llvm.{intrinsic}.{f'v{lanes}' * (lanes > 1)}f32", FLOAT, *operands, lanes=lanes)

    def times_plus(self, factor: Number, added: Number) -> Term:
        return self.apply("fmuladd", factor, added)


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class Cell:
    """A variable, which a loop may change."""

    def __init__(self, first: Term) -> None:
        self._first, self._name = first, first.code.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Term:
        first = self._first
        return first.code.term(first.kind, first.lanes, f"load {first.type}, ptr {self._name}")

    @value.setter
    def value(self, new: Term) -> None:
        new.code.line(f"store {new}, ptr {self._name}")


class Code:
    """A function of integers and addresses, all 64 bits wide. It returns 0 unless it is left early."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [Term(self, INDEX, 1, f"%p{k}") for k in range(parameters)]
        self._lines: list[str] = []
        self._cells: list[str] = []
        self._declarations: set[str] = set()
        self._labels = 0

    def module(self, name: str) -> str:
        head = f"define i64 @{name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([*sorted(self._declarations), head, *self._cells, *self._lines, "ret i64 0", "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def term(self, kind: str, lanes: int, instruction: str) -> Term:
        name = f"%t{len(self._lines)}"
        self.line(f"{name} = {instruction}")
        return Term(self, kind, lanes, name)

    def allocate(self, type_name: str) -> str:
        name = f"%c{len(self._cells)}"
        self._cells.append(f"{name} = alloca {type_name}")
        return name

    def constant(self, number: float, kind: str = INDEX) -> Term:
        if kind != FLOAT:
            return Term(self, kind, 1, str(int(number)))
        (single,) = struct.unpack("f", struct.pack("f", number))
        return Term(self, kind, 1, "0x" + struct.pack(">d", single).hex())

    def vector(self, numbers: Sequence[int]) -> Term:
        return Term(self, INT, len(numbers), f"<{', '.join(f'i32 {number}' for number in numbers)}>")

    def zeros(self, kind: str = FLOAT) -> Term:
        return Term(self, kind, LANES, "zeroinitializer")

    def call(self, name: str, kind: str, *operands: Term, lanes: int = 1) -> Term:
        result, listed = type_of(kind, lanes), ", ".join(map(str, operands))
        self._declarations.add(f"declare {result} @{name}({', '.join(x.type for x in operands)})")
        if kind != "void":
            return self.term(kind, lanes, f"call {result} @{name}({listed})")
        self.line(f"call void @{name}({listed})")
        return self.constant(0)

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    @contextlib.contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.line(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Term]) -> Iterator[None]:
        """A `while` loop."""
        top = self._label()
        self.line(f"br label %{top}\n{top}:")
        with self.when(condition()):
            yield
            self.line(f"br label %{top}\n{self._label()}:")

    def leave(self, result: Term) -> None:
        self.line(f"ret {result}\n{self._label()}:")

    def require(self, condition: Term) -> None:
        """Return 1 unless the condition holds: the kernel declines these operands."""
        with self.when(condition.equals(0)):
            self.leave(self.constant(1))

    def range(self, start: Term | int, stop: Term | int, step: Term | int = 1) -> Iterator[Term]:
        """A `for` loop. Python runs its body once, to write it."""
        counter = Cell(start if isinstance(start, Term) else self.constant(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def spans(self, start: Term | int, stop: Term, *widths: int) -> Iterator[tuple[Term, int]]:
        """A loop for each width in turn, over as many elements as are left. By default: vectors, and then scalars."""
        for width in widths or (LANES, 1):
            end = stop - ((stop - start) & (width - 1))
            for index in self.range(start, end, width):
                yield index, width
            start = end

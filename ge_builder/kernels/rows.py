"""The short steps between a model's products, each of which works along the rows of its operands."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ge_builder.kernels.code import FLOAT, Cell, Code, Term
from ge_builder.kernels.launch import Thread
from ge_builder.kernels.numbers import Pointer, Sum, exp, sigmoid

FUNCTIONS: Mapping[str, Callable[..., Term]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": operator.neg,
    "Identity": lambda x: x,
    "Abs": lambda x: x.apply("fabs"),
    "Sqrt": lambda x: x.apply("sqrt"),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x.at_least(0),
    "Exp": exp,
    "Sigmoid": sigmoid,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Where": Term.select,
}
"""What `elementwise` computes in float32, under ONNX's names."""
Formula: TypeAlias = Sequence[float | tuple[str, tuple[int, ...]]]
"""Numbers, and functions of earlier entries. The operands come before the first entry, and the last is the result."""


def elementwise(
    code: Code,
    _: Thread,
    *,
    formula: Formula,
    operands: list[Pointer],
    starts: list[Pointer],
    y: Pointer,
    rows: Term,
    width: Term,
) -> None:
    """`starts` has, for each operand, where the elements for each row of the result begin."""
    for row in code.range(0, rows):
        sources = [x.plus_bytes((at + row).index() * (x.bits // 8)) for x, at in zip(operands, starts, strict=True)]
        for at, lanes in code.spans(0, width):
            terms = [(source + at).load(lanes) for source in sources]
            for entry in formula:
                if isinstance(entry, tuple):
                    terms.append(FUNCTIONS[entry[0]](*(terms[number] for number in entry[1])))
                else:
                    terms.append(code.constant(entry, FLOAT).spread(lanes))
            (y + row * width + at).store(terms[-1])


def rms_norm(
    code: Code,
    thread: Thread,
    *,
    x: Pointer,
    added: Pointer | None,
    gamma: Pointer,
    adds_one: bool,
    y: Pointer,
    rstd: Pointer,
    summed: Pointer | None,
    epsilon: Term,
    rows: Term,
    width: Term,
) -> None:
    for row in code.range(0, rows):
        start, squares = row * width, Sum(code)
        for at, lanes in code.spans(0, width):
            value = (x + start + at).load(lanes)
            if added and summed:
                value = value + (added + start + at).load(lanes)
                (summed + start + at).store(value)
            (thread.scratch + at).store(value)
            squares.add(value, value)
        factor = 1 / (squares.total() / width.to(FLOAT, "sitofp") + epsilon).apply("sqrt")
        (rstd + row).store(factor)
        for at, lanes in code.spans(0, width):
            scale = (gamma + at).load(lanes)
            (y + start + at).store((thread.scratch + at).load(lanes) * factor * (scale + 1 if adds_one else scale))


def rotary(
    code: Code,
    _: Thread,
    *,
    x: Pointer,
    tables: list[Pointer],
    starts: list[Pointer],
    y: Pointer,
    rows: Term,
    half: Term,
) -> None:
    """Rotate the halves of each row by the cosines and the sines, which begin at `starts` as in `elementwise`."""
    for row in code.range(0, rows):
        cos, sin = (table + (start + row).index() for table, start in zip(tables, starts, strict=True))
        source, target = x + row * half * 2, y + row * half * 2
        for at, lanes in code.spans(0, half):
            a, b = (source + at).load(lanes), (source + half + at).load(lanes)
            for place, own, turned in ((at, a, -b), (half + at, b, a)):
                (target + place).store(own * (cos + place).load(lanes) + turned * (sin + place).load(lanes))


def swiglu(code: Code, _: Thread, *, x: Pointer, y: Pointer, rows: Term, half: Term) -> None:
    for row in code.range(0, rows):
        for at, lanes in code.spans(0, half):
            gate, up = ((x + (row * 2 + side) * half + at).load(lanes) for side in range(2))
            (y + row * half + at).store(gate * sigmoid(gate) * up)


def quantise(code: Code, _: Thread, *, x: Pointer, y: Pointer, scale: Pointer, rows: Term, width: Term) -> None:
    """Each row as int8, with its own scale. Declines a row that is not finite."""
    for row in code.range(0, rows):
        peak, poison = Cell(code.zeros()), Sum(code)
        for at, lanes in code.spans(0, width):
            value = (x + row * width + at).load(lanes)
            peak.value = peak.value.at_least(value.apply("fabs"))
            poison.add(value - value)
        code.require(poison.total().equals(0))
        step = peak.value.folded(Term.at_least) / 127
        (scale + row).store(step)
        divisor = (step > 0).select(step, 1)
        for at, lanes in code.spans(0, width):
            value = ((x + row * width + at).load(lanes) / divisor).apply("rint")
            (y + row * width + at).store(value.at_least(-128).at_most(127))


def copy_all(_: Code, __: Thread, *, x: Pointer, y: Pointer, size: Term) -> None:
    y.copy_from(x, size)


def copy_runs(code: Code, _: Thread, *, buffers: list[Pointer], runs: Pointer, count: Term) -> None:
    """A run is five numbers: the source's buffer and offset, the target's, and a length, all in bytes."""
    for number in code.range(0, count):
        source, start, target, place, length = ((runs + number * 5 + field).index() for field in range(5))
        chosen = []
        for which in (source, target):
            address = buffers[0].address
            for other, buffer in enumerate(buffers[1:], 1):
                address = which.equals(other).select(buffer.address, address)
            chosen.append(Pointer(address, "int8"))
        (chosen[1] + place).copy_from(chosen[0] + start, length)


def write_cache(
    code: Code,
    _: Thread,
    *,
    cache: Pointer,
    positions: Pointer,
    updates: Pointer,
    batches: Term,
    heads: Term,
    capacity: Term,
    tokens: Term,
    size: Term,
) -> None:
    """Write updates [batches, heads, tokens, size bytes] from each batch's position on. Nothing, if one is outside."""
    for batch in code.range(0, batches):
        start = (positions + batch).index()
        code.require((start >= 0) & (start <= capacity - tokens))
    for row in code.range(0, batches * heads):
        start = (positions + row // heads).index()
        (cache + (row * capacity + start) * size).copy_from(updates + row * tokens * size, tokens * size)

"""What several passes look for."""

from __future__ import annotations

from typing import Any, NamedTuple

from ge_builder.ir import Value
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.editing.builder import FLOAT, literal, operand, shape_of
from ge_builder.ops.inference.attrs import attr_value

FUSED_DTYPES = NARROW_FLOATS | {FLOAT}


def number(x: Value) -> Any:
    """The number that a literal of one element holds, or None."""
    return array.item() if (array := literal(x)) is not None and array.size == 1 else None


def unscaled(x: Value) -> tuple[Value, float]:
    """The value that x is a multiple of, and the factor."""
    node = x.node
    if node.op_type == "Muls":
        factor = attr_value(node, "value")
    elif node.op_type == "RealDiv" and number(operand(x, 1)) and operand(x).type.rank == x.type.rank:
        factor = 1 / number(operand(x, 1))
    else:
        return x, 1.0
    inner, further = unscaled(operand(x))
    return inner, factor * further


class Cut(NamedTuple):
    """The indices that a value takes from the last axis of `whole`."""

    whole: Value
    indices: range


def cut_of(x: Value) -> Cut | None:
    node, last = x.node, x.type.rank - 1
    if node.op_type not in ("SplitV", "StridedSliceV2") or not isinstance(size := shape_of(operand(x))[-1], int):
        return None
    if node.op_type == "SplitV":
        start = sum(part.type.shape[-1] for part in node.outputs[: x.index])
        return Cut(operand(x), range(start, start + x.type.shape[-1])) if number(operand(x, 2)) == last else None
    start, end, axis, step = (number(operand(x, slot)) for slot in range(1, 5))
    return Cut(operand(x), range(size)[start:end:step]) if axis == last and None not in (start, end, step) else None


def halved(first: Value, second: Value, *, interleaved: bool = False) -> Value | None:
    """The value whose last axis these two share: as its halves, or as its even and its odd positions."""
    a, b = cut_of(first), cut_of(second)
    if a is None or b is None or a.whole is not b.whole or (size := a.whole.type.shape[-1]) % 2:
        return None
    wanted = (range(0, size, 2), range(1, size, 2)) if interleaved else (range(size // 2), range(size // 2, size))
    return a.whole if (a.indices, b.indices) == wanted else None

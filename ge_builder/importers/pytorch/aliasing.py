"""Views and writes in place, which a graph does not have: a write gives its base a new value, and views follow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ge_builder.error import UnsupportedError
from ge_builder.ir import Value
from ge_builder.ops.editing.builder import INT64, VIEWS, Builder, literal, operand, shape_of


class Tensor:
    """A tensor of the torch program. It holds one value of the graph at a time."""

    __slots__ = ("_base", "_base_value", "_shares", "_value", "_view", "example")

    def __init__(self, value: Value, example: Any) -> None:
        self._value, self.example = value, example
        self._base: Tensor | None = None

    def may_view(self, base: Tensor, view: Callable[[Value], Value], shares: Callable[[], bool]) -> None:
        """This is `view` of the base's value, and the same memory if `shares()`, which is asked only after a write."""
        self._base, self._base_value, self._view, self._shares = base, base._value, view, shares

    def _shared_base(self) -> Tensor | None:
        if self._base is not None and not self._shares():
            self._base = None
        return self._base

    def read(self) -> Value:
        if self._base is not None and (now := self._base.read()) is not self._base_value and self._shared_base():
            self._base_value, self._value = now, self._view(now)
        return self._value

    def write(self, b: Builder, value: Value) -> None:
        if (base := self._shared_base()) is not None:
            base.write(b, _put_back(b, base.read(), self._view, value))
            self._base_value = base._value
        self._value = value


class Uncomputed(Tensor):
    """A side result, such as a pool's indices, that the operator's converter does not give."""

    def __init__(self, op: Any) -> None:
        self._op, self.example = op, None

    def read(self) -> Value:
        raise UnsupportedError(f"only the first result of {self._op} is converted")


def _put_back(b: Builder, whole: Value, view: Callable[[Value], Value], part: Value) -> Any:
    """`whole` with `part` in place of the elements that `view` shows."""
    old, shape = view(whole), shape_of(whole)
    node = old.node
    if old is whole or (node.op_type in VIEWS and math.prod(shape_of(old)) == math.prod(shape)):
        return b.reshape(part, shape)
    if node.op_type == "StridedSliceV2" and operand(old) is whole:
        start, _, axis, step = (
            int(x.item()) if (x := literal(operand(old, k))) is not None else 0 for k in range(1, 5)
        )
        if step == 1 and isinstance(size := shape[axis], int):
            return replace_part(b, whole, axis, slice(start, None).indices(size)[0], part)
    # Any other view, applied to the elements' numbers, tells where its elements lie.
    count = math.prod(shape)
    places = b.cast(view(b.reshape(b.arange(count), shape)), INT64)
    if (
        (listed := literal(places)) is not None
        and listed.ravel().tolist() == list(range(listed.size))
        and listed.size == count
    ):
        return b.reshape(part, shape)
    flat = [math.prod(shape_of(places))]
    updated = b.call("ScatterElements", b.reshape(whole, [count]), b.reshape(places, flat), b.reshape(part, flat))
    return b.reshape(updated, shape)


def replace_part(b: Builder, whole: Value, axis: int, start: Any, part: Value) -> Any:
    """`whole` with `part` along one axis from `start` on."""
    end, size = start + shape_of(part)[axis], shape_of(whole)[axis]
    before = [_cut(b, whole, axis, 0, start)] if start != 0 else []
    after = [_cut(b, whole, axis, end, size - end)] if end != size else []
    return b.concat([*before, part, *after], axis)


def _cut(b: Builder, x: Value, axis: int, start: Any, length: Any) -> Any:
    """Cutting an earlier write's result at its seam gives that piece, so filling a tensor in parts is one Concat."""
    if x.node.op_type == "ConcatV2" and x.node.inputs[-1].type.elements == (axis,):  # type: ignore[union-attr]
        offset: Any = 0
        for piece in filter(None, x.node.inputs[:-1]):
            if (offset, shape_of(piece)[axis]) == (start, length):
                return piece
            offset += shape_of(piece)[axis]
    return b.narrow(x, axis, start, length)

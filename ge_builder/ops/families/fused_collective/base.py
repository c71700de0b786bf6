"""The base class of the fused collectives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import UnsupportedError
from ge_builder.ir import DataType, TensorType, Value
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.families.collective.base import BOARD_SIZES, GROUP_RANK, GROUP_SIZE, Collective


class Fused(Collective):
    """An operator that `expand` defines. `check` sees it as one call of `method`, as a board does.

    By default `infer` is `expand` on types alone, so the two can't disagree.
    """

    communicate = None  # type: ignore[assignment]
    also_on_boards = frozenset()
    any_dtype = False

    def infer(self, *operands: Any) -> list[TensorType]:
        assert self.expand is not None
        parts = Expansion(self.node)
        return [value.type for value in as_list(self.expand(parts, *map(parts.stand_in, operands)))]

    def limits(self, *operands: Any) -> Iterator[str]:
        yield from super().limits()
        if size := self.stated_size:
            yield from self.size_limits(size)

    def collective(self, parts: Expansion, op_type: str, *inputs: Any, **attrs: Any) -> Value:
        """Add a plain collective on this operator's group, which also checks what this one assumes of the group."""
        if self.stated_size:
            attrs[GROUP_SIZE] = self.stated_size
        elif self.board_sizes:
            attrs[BOARD_SIZES] = list(self.board_sizes)
        if self.stated_rank is not None:
            attrs[GROUP_RANK] = self.stated_rank
        y: Value = parts.call(op_type, *inputs, group=self.group, **attrs)
        return y


def nothing(parts: Expansion, dtype: DataType) -> Value:
    """The empty vector in place of an output that was not asked for."""
    return parts.const(np.empty(0, to_numpy(dtype)))


def size_of(parts: Expansion, x: Value, axis: int) -> Any:
    """A size of `x`: an int if it is fixed, and else an int64 scalar in the graph."""
    if not x.type.ranked:
        raise UnsupportedError(f"the rank of the result of {x.node.label} must be known before the run; reshape it")
    if (size := x.type.shape[axis]) >= 0:
        return size
    return parts.call("Gather", parts.call("Shape", x, dtype=int(DataType.DT_INT64)), axis % x.type.rank)


def arithmetic(parts: Expansion, op_type: str, a: Any, b: Any) -> Any:
    """One of a few operators on two results of `size_of`."""
    if isinstance(a, int) and isinstance(b, int):
        return {"Add": a + b, "Sub": a - b, "Mul": a * b, "Minimum": min(a, b), "FloorDiv": a // (b or 1)}[op_type]
    return parts.call(op_type, *(x if isinstance(x, Value) else np.int64(x) for x in (a, b)))


def vector(parts: Expansion, *items: Any) -> Value:
    """An int64 vector of results of `size_of`."""
    if not any(isinstance(item, Value) for item in items):
        return parts.const(np.array(items, np.int64))
    packed: Value = parts.call("Pack", [item if isinstance(item, Value) else np.int64(item) for item in items])
    return packed


def reshaped(parts: Expansion, x: Value, *shape: Any) -> Value:
    y: Value = parts.call("Reshape", x, vector(parts, *shape))
    return y

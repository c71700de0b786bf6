"""A call's operands and results, as a kernel's buffers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ge_builder.ir import DataType, Shape, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.kernels.launch import Buffer
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op

SHARED_WORK = 1 << 16
"""The multiplications from which a launch is shared among threads."""


class NoKernel(Exception):
    """No compiled kernel computes this call."""


def require(condition: object) -> None:
    if not condition:
        raise NoKernel


@dataclass(frozen=True)
class Tensor:
    slot: int
    """Counts the node's inputs, and then its outputs."""
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def size(self) -> int:
        return self.type.size

    def buffer(self, allowed: Collection[DataType] = d.FLOATS, *, is_uniform: bool = False) -> Buffer:
        require(self.dtype in allowed and self.size)
        return Buffer(self.slot, dtype_name(self.dtype), is_uniform)

    def as_bytes(self) -> Buffer:
        return Buffer(self.slot, "int8")


def vector(x: Tensor | None, length: int, allowed: Collection[DataType] = d.FLOATS) -> Buffer | None:
    """An optional operand that holds `length` numbers, or one for all."""
    if x is None or x.shape == (0,):
        return None
    require(x.size in (1, length))
    return x.buffer(allowed, is_uniform=x.size < length)


def tensors_of(op: Op, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> list[Any]:
    """One item for each input port, as the hooks take them, and then one for each result."""
    inputs = op.operands([None if x is None else Tensor(slot, x) for slot, x in enumerate(types)])
    return [*inputs, *(Tensor(slot, y) for slot, y in enumerate(results, len(types)))]

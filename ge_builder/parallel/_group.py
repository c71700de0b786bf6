"""One rank's view of a tensor-parallel group while a graph is built: its variables and its collectives."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder.compiler.collectives import Collectives
from ge_builder.compiler.quantization.products import Products
from ge_builder.compiler.shares import shard
from ge_builder.error import ShardingError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.ir import TensorType
from ge_builder.ir.dtypes import FLOATING


def shape_of(layer: str, x: TensorHolder) -> list[int]:
    if x.shape is None:
        raise ShardingError(f"{layer}: the rank of {x} is unknown; declare the input's shape, with -1 where it varies")
    return list(x.shape)


def size_on(x: TensorHolder, axis: int) -> int:
    shape = shape_of("a split", x)
    if len(shape) < -axis:
        raise ShardingError(f"{x} has no axis {axis} to split; sequence parallelism takes [..., tokens, hidden]")
    return shape[axis]


class Group(Collectives[TensorHolder]):
    def __init__(self, builder: GraphBuilder, rank: int, size: int, name: str, dtype: DataType | None) -> None:
        shard(0, rank, size)
        super().__init__(_call, _type_of, name, rank, size)
        self.builder, self.dtype = builder, dtype
        self.products = Products[TensorHolder](_call, lambda x: x._type)
        self._variables = 0
        self._causal_mask: TensorHolder | None = None

    def part(self, size: int) -> slice:
        return shard(size, self.rank, self.size)

    def shares(self, size: int) -> list[int]:
        counts = self.counts_of(size)
        assert isinstance(counts, list)
        return counts

    def variable(self, name: str, weight: Weight, dtype: DataType | None = None) -> TensorHolder:
        """A variable of `weight`, in `dtype` or else the group's; a Session reads a file when it first needs it."""
        weight = self.converted(weight) if dtype is None else weight.astype(dtype)
        self._variables += 1
        return self.builder.create_variable(self._variables - 1, name, value=weight)

    def converted(self, weight: Weight) -> Weight:
        return weight.astype(self.dtype) if self.dtype is not None and weight.dtype in FLOATING else weight

    def causal_mask(self) -> TensorHolder:
        """The fixed matrix that attention's sparse modes ask for, whatever the sequence's length."""
        if self._causal_mask is None:
            # Overlapping windows of one row give the triangle without a matrix being held.
            windows = np.lib.stride_tricks.sliding_window_view(np.arange(4095) > 2047, 2048)
            self._causal_mask = self.builder.create_const(windows[::-1])
        return self._causal_mask

    def counts(self, x: TensorHolder, axis: int) -> list[int] | TensorHolder:
        size_on(x, axis)
        return super().counts(x, axis)


def _call(op_type: str, *inputs: Any, **attrs: Any) -> Any:
    return getattr(ge, op_type)(*inputs, **attrs)


def _type_of(x: TensorHolder) -> TensorType:
    shape_of("a collective", x)
    return x._value.type

"""One rank's view of a tensor-parallel group while a graph is built: its variables and its collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_builder.compiler.collectives import Collectives
from ge_builder.compiler.shares import shard
from ge_builder.error import ShapeError, ShardingError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.ir import TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.parallel._weights import Parts, stacked, zeros


def shape_of(layer: str, x: TensorHolder) -> list[int]:
    if x.shape is None:
        raise ShardingError(f"{layer}: the rank of {x} is unknown; declare the input's shape, with -1 where it varies")
    return list(x.shape)


def size_on(x: TensorHolder, axis: int) -> int:
    shape = shape_of("a split", x)
    if len(shape) < -axis:
        raise ShardingError(f"{x} has no axis {axis} to split; sequence parallelism takes [..., tokens, hidden]")
    return shape[axis]


def require_inputs(layer: str, x: TensorHolder, inputs: int) -> None:
    if x.shape and x.shape[-1] not in (-1, inputs):
        raise ShapeError(
            f"{layer}: x has {x.shape[-1]} features, but the weight takes {inputs}; weights are [outputs, inputs]"
        )


class Group(Collectives[TensorHolder]):
    def __init__(self, builder: GraphBuilder, rank: int, size: int, name: str, dtype: DataType | None) -> None:
        shard(0, rank, size)
        super().__init__(_call, _type_of, name, rank, size)
        self.builder, self.dtype = builder, dtype
        self._variables = 0
        self._causal_mask: TensorHolder | None = None

    def part(self, size: int) -> slice:
        return shard(size, self.rank, self.size)

    def variable(self, name: str, weight: Weight) -> TensorHolder:
        """A variable of `weight`; a Session reads a file when it first needs it."""
        weight = self._converted(weight)
        self._variables += 1
        return self.builder.create_variable(self._variables - 1, name, value=weight)

    def _converted(self, weight: Weight) -> Weight:
        exact = to_numpy(weight.dtype).kind in "biu"
        return weight if self.dtype is None or exact else weight.astype(self.dtype)

    def linear(self, path: str, x: TensorHolder, weight: Weight, bias: Weight | None = None) -> TensorHolder:
        """x @ weight.T + bias. A tall weight is stored transposed: a CPU streams long rows from memory faster."""
        require_inputs(path, x, weight.shape[1])
        as_given = weight.shape[0] < weight.shape[1]
        stored = self.variable(f"{path}.weight", weight if as_given else weight.T)
        added = None if bias is None else self.variable(f"{path}.bias", bias)
        return matmul(x, stored, added, transposed=as_given)

    def project(self, path: str, x: TensorHolder, layers: Sequence[Parts]) -> TensorHolder:
        """Several linear layers of one input, side by side, as one product."""
        if len({layer.inputs for layer in layers}) > 1:
            raise ShardingError(
                f"{path}: its weights take {[layer.inputs for layer in layers]} inputs; they must agree"
            )
        weight = stacked(f"{path}.weight", [self._converted(layer.weight) for layer in layers])
        like = next((layer.bias for layer in layers if layer.bias is not None), None)
        if like is None:
            return self.linear(path, x, weight)
        biases = [self._converted(layer.bias or zeros([layer.outputs], like)) for layer in layers]
        return self.linear(path, x, weight, stacked(f"{path}.bias", biases))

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


def matmul(x: TensorHolder, weight: TensorHolder, bias: TensorHolder | None, *, transposed: bool) -> TensorHolder:
    if x.shape is not None and len(x.shape) == 2:
        return ge.MatMul(x, weight, bias, transpose_x2=transposed)
    return ge.BatchMatMulV2(x, weight, bias, adj_x2=transposed)

"""One rank's view of a tensor-parallel group while a graph is built: its variables and its collectives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.error import ShapeError, ShardingError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.ir.dtypes import to_numpy
from ge_builder.parallel._split import length, shard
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


class Group:
    def __init__(self, builder: GraphBuilder, rank: int, size: int, name: str, dtype: DataType | None) -> None:
        shard(0, rank, size)
        self.builder, self.rank, self.size, self.name, self.dtype = builder, rank, size, name, dtype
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

    def all_reduce(self, x: TensorHolder) -> TensorHolder:
        return x if self.size == 1 else ge.HcomAllReduce(x, reduction="sum", group=self.name, fusion=0)

    def counts(self, x: TensorHolder, axis: int) -> list[int] | TensorHolder:
        """Each rank's share of an axis of the full tensor `x`; computed in the graph if its size varies."""
        if (size := size_on(x, axis)) >= 0:
            return self.counts_of(size)
        return (ge.Shape(x, dtype=DataType.DT_INT64)[axis] + list(range(self.size))[::-1]) / self.size

    def counts_of(self, size: int) -> list[int]:
        return [length(shard(size, rank, self.size)) for rank in range(self.size)]

    def all_gather(self, x: TensorHolder, axis: int, counts: list[int] | TensorHolder | None) -> TensorHolder:
        """`counts` has each rank's size on the axis; None if they are equal."""
        if self.size == 1:
            return x
        x = _swap_to_front(x, axis)
        if counts is None or _equal(counts):
            return _swap_to_front(ge.HcomAllGather(x, rank_size=self.size, group=self.name), axis)
        # The operator would send only the first rows of an x that is longer than its count.
        rows = shape_of("a collective", x)[0]
        own = [rows] if rows >= 0 else ge.Shape(x, dtype=DataType.DT_INT64)[:1]
        return _swap_to_front(ge.HcomAllGatherV(x, own, counts, group=self.name), axis)

    def reduce_scatter(self, x: TensorHolder, axis: int, counts: list[int] | TensorHolder) -> TensorHolder:
        if self.size == 1:
            return x
        x = _swap_to_front(x, axis)
        if _equal(counts):
            x = ge.HcomReduceScatter(x, reduction="sum", group=self.name, rank_size=self.size)
        else:
            x = ge.HcomReduceScatterV(x, counts[self.rank : self.rank + 1], counts, reduction="sum", group=self.name)
        return _swap_to_front(x, axis)


def _equal(counts: list[int] | TensorHolder) -> bool:
    return isinstance(counts, list) and len(set(counts)) == 1


def _swap_to_front(x: TensorHolder, axis: int) -> TensorHolder:
    """Collectives join and cut axis 0 only. Applied twice, this gives `x` back."""
    order = list(range(len(shape_of("a collective", x))))
    if order[axis] == 0:
        return x
    order[0], order[axis] = order[axis], order[0]
    return ge.Transpose(x, order)


def matmul(x: TensorHolder, weight: TensorHolder, bias: TensorHolder | None, *, transposed: bool) -> TensorHolder:
    if x.shape is not None and len(x.shape) == 2:
        return ge.MatMul(x, weight, bias, transpose_x2=transposed)
    return ge.BatchMatMulV2(x, weight, bias, adj_x2=transposed)

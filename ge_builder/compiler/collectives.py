"""Adding collectives to one rank's graph, along any axis and with even or uneven shares.

The partitioner works on the IR and the tensor-parallel layers on ES tensors, so each says how it calls an operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ge_builder.compiler.shares import length, shard
from ge_builder.ir import DataType, TensorType
from ge_builder.ir.dtypes import to_numpy

T = TypeVar("T")


class Collectives(Generic[T]):
    """One rank's calls on one group. `call(operator, *inputs, **attributes)` adds a node, and gives its result.

    Counts have each rank's size on an axis: a list if they are fixed, and else an int64 vector in the graph.
    """

    def __init__(
        self, call: Callable[..., Any], type_of: Callable[[T], TensorType], group: str, rank: int, size: int
    ) -> None:
        self.call, self._type_of = call, type_of
        self.group, self.rank, self.size = group, rank, size

    def counts(self, x: T, axis: int) -> list[int] | T:
        """Each rank's share of an axis of the whole tensor `x`."""
        shape = self._type_of(x).shape
        return self.counts_of(shape[axis] if shape[axis] >= 0 else self._length(x, axis % len(shape)))

    def counts_of(self, size: int | T) -> list[int] | T:
        """Each rank's `shard` of a size, which is a number or a vector of one element."""
        if isinstance(size, int):
            return [length(shard(size, rank, self.size)) for rank in range(self.size)]
        raised = self.call("Add", size, np.arange(self.size - 1, -1, -1, dtype=np.int64))
        return self._one("Div", raised, np.int64(self.size))

    def own_part(self, x: T, axis: int, counts: list[int] | T) -> T:
        """This rank's share of a tensor that every rank holds whole."""
        parts: list[T] = self.call("SplitV", x, counts, axis, num_split=self.size)
        return parts[self.rank]

    def all_reduce(self, x: T, reduction: str = "sum") -> T:
        return x if self.size == 1 else self._one("HcomAllReduce", x, reduction=reduction, group=self.group, fusion=0)

    def all_gather(self, x: T, axis: int, counts: list[int] | T | None) -> T:
        """The ranks' parts, joined along an axis. `counts` may be None if they are equal."""
        if self.size == 1:
            return x
        if self._type_of(x).dtype is DataType.DT_BOOL:  # no collective moves bools
            flags = self.all_gather(self._one("Cast", x, dst_type=int(DataType.DT_INT8)), axis, counts)
            return self._one("Cast", flags, dst_type=int(DataType.DT_BOOL))
        x = self._swap_to_front(x, axis)
        if counts is None or _equal(counts):
            return self._swap_to_front(self._one("HcomAllGather", x, rank_size=self.size, group=self.group), axis)
        # The operator would send only the first rows of an x that is longer than its count.
        rows = self._type_of(x).shape[0]
        own = [rows] if rows >= 0 else self._length(x, 0)
        return self._swap_to_front(self._one("HcomAllGatherV", x, own, counts, group=self.group), axis)

    def reduce_scatter(self, x: T, axis: int, counts: list[int] | T) -> T:
        """This rank's share, along an axis, of the sum of the ranks' `x`."""
        if self.size == 1:
            return x
        x = self._swap_to_front(x, axis)
        if _equal(counts):
            x = self._one("HcomReduceScatter", x, reduction="sum", group=self.group, rank_size=self.size)
        else:
            rank = self.rank
            own = [counts[rank]] if isinstance(counts, list) else self._one("Slice", counts, [rank], [1])
            x = self._one("HcomReduceScatterV", x, own, counts, reduction="sum", group=self.group)
        return self._swap_to_front(x, axis)

    def masked_lookup(
        self, ids: T, part: slice, rows: int, gather: Callable[[T], T], axes: Sequence[int], first: T | None = None
    ) -> T:
        """This rank's term of a lookup in a table of `rows`, of which it holds `part`: zeros for the other ids.

        `gather` looks ids up in that part, and `axes` are the axes of its result that the ids lack. `first` is
        the part's start, if the caller has made it a constant.
        """
        number = to_numpy(self._type_of(ids).dtype).type
        wanted = found = self._one("Sub", ids, number(part.start) if first is None else first)
        # Ids are clamped only towards another rank's part, so one that no rank has still fails in the gather.
        if part.start > 0:
            found = self._one("Maximum", found, number(0))
        if part.stop < rows:
            found = self._one("Minimum", found, number(length(part) - 1))
        elsewhere = self._one("NotEqual", wanted, found)
        if axes:
            elsewhere = self._one("Unsqueeze", elsewhere, axes=list(axes))
        vectors = gather(found)
        return self._one("MaskedFill", vectors, elsewhere, np.zeros((), to_numpy(self._type_of(vectors).dtype)))

    def _one(self, op_type: str, *inputs: Any, **attrs: Any) -> T:
        result: T = self.call(op_type, *inputs, **attrs)
        return result

    def _length(self, x: T, axis: int) -> T:
        return self._one("Slice", self._one("Shape", x, dtype=int(DataType.DT_INT64)), [axis], [1])

    def _swap_to_front(self, x: T, axis: int) -> T:
        """Collectives join and cut axis 0 only. Applied twice, this gives `x` back."""
        order = list(range(self._type_of(x).rank))
        if order[axis] == 0:
            return x
        order[0], order[axis] = order[axis], order[0]
        return self._one("Transpose", x, order)


def _equal(counts: object) -> bool:
    return isinstance(counts, list) and len(set(counts)) == 1

"""What sharding by hand is made of: this rank's part of a weight or a tensor, and collectives along any axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder.compiler.shares import require_splittable, scaled
from ge_builder.error import InvalidValueError, ShardingError
from ge_builder.es import GraphBuilder, TensorHolder, name_scope
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._arguments import expect_dtype, expect_int
from ge_builder.graph._weight import Weight
from ge_builder.parallel._group import Group, shape_of
from ge_builder.parallel._weights import along

_REDUCTIONS = ("sum", "max", "min", "prod")


class Sharding:
    """The methods of `TensorParallel` that are no layers. All split an axis as `shard` does."""

    def __init__(self, builder: GraphBuilder, rank: int, world_size: int, group: str, dtype: DataType | None) -> None:
        self.builder, self.rank, self.world_size = builder, rank, world_size
        self._group = Group(builder, rank, world_size, group, None if dtype is None else expect_dtype("dtype", dtype))

    def replicated(self, name: str, weight: Any) -> TensorHolder:
        """A variable that every rank holds whole, such as a norm's scale."""
        with name_scope(name) as path:
            return self._group.variable(path, Weight.of(weight))

    def sharded(self, name: str, weight: Any, axis: int = 0, *, unit: int = 1) -> TensorHolder:
        """A variable with this rank's part of a weight along an axis. A `unit` of items, such as a head, is not cut."""
        with name_scope(name) as path:
            whole = Weight.of(weight)
            size = whole.shape[_axis(path, axis, len(whole.shape))]
            if expect_int("unit", unit) < 1 or size % unit:
                raise ShardingError(f"{path}: axis {axis} has {size} items, which are no whole units of {unit}")
            part = self._part(path, size // unit, "items" if unit == 1 else f"units of {unit}")
            return self._group.variable(path, along(whole, axis, scaled(part, unit)))

    def split(self, x: TensorHolder, axis: int = 0) -> TensorHolder:
        """This rank's part of a tensor that every rank holds whole. Nothing is sent."""
        axis = _axis_of("split", x, axis)
        return x if self.world_size == 1 else self._group.own_part(x, axis, self._group.counts(x, axis))

    def all_reduce(self, x: TensorHolder, reduction: str = "sum") -> TensorHolder:
        """The "sum", "max", "min" or "prod" of the ranks' `x`."""
        if reduction not in _REDUCTIONS:
            raise InvalidValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
        return self._group.all_reduce(x, reduction)

    def all_gather(
        self, x: TensorHolder, axis: int = 0, *, size: int | TensorHolder | None = None, unit: int = 1
    ) -> TensorHolder:
        """The ranks' `x`, joined along an axis. Unless they are equally long, give the `size` that they make together.

        `size` is a number, or an int64 in the graph. `unit` is as in `sharded`.
        """
        axis = _axis_of("all_gather", x, axis)
        if size is None or self.world_size == 1:
            return self._group.all_gather(x, axis, None)
        if isinstance(size, TensorHolder):
            shares = self._group.counts_of(ge.Reshape(size, [1]) / unit)
            assert isinstance(shares, TensorHolder)
            return self._group.all_gather(x, axis, shares * unit)
        if expect_int("unit", unit) < 1 or expect_int("size", size) % unit:
            raise ShardingError(f"all_gather: size {size} is no whole number of units of {unit}")
        counts = [count * unit for count in self._group.shares(int(size) // unit)]
        if (own := shape_of("all_gather", x)[axis]) not in (-1, counts[self.rank]):
            raise ShardingError(f"all_gather: rank {self.rank}'s part of {size} is {counts[self.rank]}, not {own}")
        return self._group.all_gather(x, axis, counts)

    def reduce_scatter(self, x: TensorHolder, axis: int = 0) -> TensorHolder:
        """This rank's part, along an axis, of the sum of the ranks' `x`."""
        axis = _axis_of("reduce_scatter", x, axis)
        return x if self.world_size == 1 else self._group.reduce_scatter(x, axis, self._group.counts(x, axis))

    def all_to_all(self, x: TensorHolder, split_axis: int = 0, concat_axis: int = 0) -> TensorHolder:
        """Cut `x` into equal parts along `split_axis`, send each rank its own, and join what arrives."""
        split_axis, concat_axis = (_axis_of("all_to_all", x, axis) for axis in (split_axis, concat_axis))
        if self.world_size == 1:
            return x
        if (size := shape_of("all_to_all", x)[split_axis]) > 0 and size % self.world_size:
            raise ShardingError(
                f"all_to_all: {self.world_size} ranks don't divide the {size} items of axis {split_axis}"
            )
        parts = ge.HcomAllToAll(ge.Pack(ge.Split(np.int32(split_axis), x, self.world_size)), group=self._group.group)
        return ge.ConcatV2(ge.Unpack(parts, self.world_size), concat_axis)

    def broadcast(self, x: TensorHolder, root: int = 0) -> TensorHolder:
        """The `x` of the rank `root`."""
        if not 0 <= expect_int("root", root) < self.world_size:
            raise ShardingError(f"broadcast: the root {root} is not one of {self.world_size} ranks")
        return (
            x if self.world_size == 1 else ge.HcomBroadcast([x], root_rank=root, group=self._group.group, fusion=0)[0]
        )

    def _part(self, path: str, size: int, what: str) -> slice:
        require_splittable(path, size, what, self.world_size)
        return self._group.part(size)


def _axis(what: str, axis: int, rank: int) -> int:
    if not -rank <= expect_int("axis", axis) < rank:
        raise ShardingError(f"{what}: there is no axis {axis} in a tensor of {rank} axes")
    return axis % rank


def _axis_of(what: str, x: TensorHolder, axis: int) -> int:
    return _axis(what, axis, len(shape_of(what, x)))

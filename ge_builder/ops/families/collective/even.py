"""Collectives in which every rank gives and takes the same amount."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import ShapeError
from ge_builder.exchange.request import Request
from ge_builder.ir import Array, Attr, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.declare import DynamicInput, DynamicOutput, Input, Output
from ge_builder.ops.families.collective.base import (
    FUSION,
    FUSION_ID,
    GROUP,
    MOVABLE,
    RANK_SIZE,
    REDUCIBLE,
    REDUCTION,
    ROOT_RANK,
    Collective,
    Place,
    Reducing,
)
from ge_builder.ops.inference.rules import product


def gathered(x: TensorType, rank_size: int) -> TensorType:
    """The type of `x` after an all-gather. `rank_size` is 0 if it is known only at run time."""
    rows, *rest = x.shape or (1,)
    return TensorType(x.dtype, (product([rows, rank_size or -1]), *rest))


def scattered(name: str, x: TensorType, rank_size: int) -> TensorType:
    if not x.shape:
        raise ShapeError(f"{name} {x} is a scalar, so it has no axis 0 to cut")
    rows, *rest = x.shape
    if not rank_size:
        return TensorType(x.dtype, (-1, *rest))
    if rows > 0 and rows % rank_size:
        raise ShapeError(
            f"axis 0 of {name} {x} does not divide among {rank_size} ranks; pad it, or use HcomReduceScatterV"
        )
    return TensorType(x.dtype, (sizes.quotient(rows, rank_size), *rest))


class HcomAllReduce(Reducing):
    """y = the element-wise `reduction` ("sum", "prod", "max" or "min") of x over the ranks of `group`.

    Ranks are combined in rank order; float16 and bfloat16 accumulate in float32 and round once. With `fusion` 1,
    small neighbouring sums travel together; with 2, those of one `fusion_id` do; with 0, none.
    """

    proto = Proto(
        [Input("x", REDUCIBLE)], [Output("y", REDUCIBLE)], [REDUCTION, GROUP, Attr("fusion", d.Int, 1), FUSION_ID]
    )
    method = "all_reduce"
    any_rank = True

    def check_fusion(self) -> None:
        if self.reduction == "sum":  # GE merges no other reduction, and returns before it looks at the attributes
            super().check_fusion()

    def infer(self, x: TensorType) -> TensorType:
        return self.require_reducible(x)


class HcomReduce(Reducing):
    """On `root_rank`, y = the element-wise `reduction` of x over the ranks of `group`.

    The other ranks get zeros here. On a board their y is unspecified, so a result that depends on it warns.
    """

    proto = Proto([Input("x", REDUCIBLE)], [Output("y", REDUCIBLE)], [ROOT_RANK, REDUCTION, GROUP, FUSION, FUSION_ID])
    method = "reduce"
    arguments = {"root": "root_rank", "reduction": "reduction"}
    unspecified = Collective.off_root
    any_rank = True

    def infer(self, x: TensorType) -> TensorType:
        return self.require_reducible(x)


class HcomReduceScatter(Reducing):
    """Reduce x over the `rank_size` ranks of `group`, cut axis 0 into as many blocks, and keep this rank's."""

    proto = Proto([Input("x", REDUCIBLE)], [Output("y", REDUCIBLE)], [REDUCTION, FUSION, FUSION_ID, GROUP, RANK_SIZE])
    method = "reduce_scatter"

    def infer(self, x: TensorType) -> TensorType:
        return scattered("x", self.require_reducible(x), self.rank_size)

    def require_fit(self, place: Place, x: TensorType) -> None:
        super().require_fit(place)
        if x.ranked:
            scattered("x", x, place.size)


class _Gathering(Collective):
    notes = ("A scalar x counts as one row, and warns: what a board does with it is not documented.",)

    def infer(self, x: TensorType) -> TensorType:
        return gathered(x, self.rank_size)

    def limits(self, x: TensorType) -> Iterator[str]:
        yield from super().limits()
        if not x.shape:
            yield "x is a scalar, which has no axis 0 to join on"

    def requests(self, x: Array) -> list[Request]:
        return [self.request(x if x.ndim else x.reshape(1), self.options())]


class HcomAllGather(_Gathering):
    """y = the x of each of the `rank_size` ranks of `group`, joined on axis 0 in rank order."""

    proto = Proto(
        [Input("x", MOVABLE | {d.BF16})], [Output("y", MOVABLE | {d.BF16})], [RANK_SIZE, GROUP, FUSION, FUSION_ID]
    )
    method = "all_gather"


class HcomGather(_Gathering):
    """On `root_rank`, y = the x of each of the `rank_size` ranks of `group`, joined on axis 0 in rank order.

    The other ranks get zeros of that shape here; on a board their y is unspecified.
    """

    proto = Proto(
        [Input("x", REDUCIBLE | {d.UINT64})], [Output("y", REDUCIBLE | {d.UINT64})], [ROOT_RANK, GROUP, RANK_SIZE]
    )
    method = "gather"
    arguments = {"root": "root_rank"}
    also_on_boards = frozenset({d.BF16})
    unspecified = Collective.off_root
    notes = ("It always warns: GE's HCCL engine has no kernel for it. Use HcomAllGather on a board.",)

    def limits(self, x: TensorType) -> Iterator[str]:
        yield from super().limits(x)
        yield "GE's HCCL engine has no kernel for it; use HcomAllGather"


class HcomBroadcast(Collective):
    """y[i] = the x[i] of `root_rank`. Every rank of `group` passes tensors of the same shapes and dtypes."""

    proto = Proto([DynamicInput("x", MOVABLE)], [DynamicOutput("y", MOVABLE)], [ROOT_RANK, GROUP, FUSION, FUSION_ID])
    method = "broadcast"
    arguments = {"root": "root_rank"}
    same_count = ("x", "y")
    reads_part_of = ("x",)
    any_rank = True

    def infer(self, x: Sequence[TensorType]) -> Sequence[TensorType]:
        return x

    def payloads(self, x: Sequence[TensorType]) -> Sequence[TensorType]:
        return x

    def requests(self, x: Sequence[Array]) -> list[Request]:
        return [self.request(array, self.options()) for array in x]


class HcomAllToAll(Collective):
    """Cut the elements of x into one equal block per rank of `group`; block j of y is rank j's block for this rank."""

    proto = Proto([Input("x", MOVABLE)], [Output("y", MOVABLE)], [GROUP])
    method = "all_to_all"
    any_rank = True

    def infer(self, x: TensorType) -> TensorType:
        return x

    def require_fit(self, place: Place, x: TensorType, *others: Any) -> None:
        super().require_fit(place)
        if x.size > 0 and x.size % place.size:
            raise ShapeError(
                f"the {x.size} elements of x {x} don't divide evenly, as {self.group_of(place)}; use HcomAllToAllV"
            )

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `collective`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


def HcomAllGather(x: TensorHolder, *, rank_size: int, group: str, fusion: int = 0, fusion_id: int = -1) -> TensorHolder:
    """y = the x of each of the `rank_size` ranks of `group`, joined on axis 0 in rank order.

    - A scalar x counts as one row, and warns: what a board does with it is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("HcomAllGather"), (x,), {"rank_size": rank_size, "group": group, "fusion": fusion, "fusion_id": fusion_id}))


def HcomAllGatherV(
    x: TensorLike,
    send_count: TensorLike,
    recv_counts: TensorLike,
    recv_displacements: TensorLike | None = None,
    *,
    group: str,
) -> TensorHolder:
    """Rank j of `group` gives the first recv_counts[j] rows of its x, which land at row recv_displacements[j] of y.

    `send_count` is this rank's entry of `recv_counts`, and may be 0. With no displacements, or an empty vector, the
    rows are packed in rank order. Any other layout warns, as does an x of more rows: GE honours neither where shapes
    are dynamic. Gaps are zeros here, and unspecified on a board.
    """
    return _cast(TensorHolder, _call(_prototype("HcomAllGatherV"), (x, send_count, recv_counts, recv_displacements), {"group": group}))


def HcomAllReduce(x: TensorHolder, *, reduction: str, group: str, fusion: int = 1, fusion_id: int = -1) -> TensorHolder:
    """y = the element-wise `reduction` ("sum", "prod", "max" or "min") of x over the ranks of `group`.

    Ranks are combined in rank order; float16 and bfloat16 accumulate in float32 and round once. With `fusion` 1,
    small neighbouring sums travel together; with 2, those of one `fusion_id` do; with 0, none.

    - `prod` on int16 or bfloat16 warns: current chips lack it.
    """
    return _cast(TensorHolder, _call(_prototype("HcomAllReduce"), (x,), {"reduction": reduction, "group": group, "fusion": fusion, "fusion_id": fusion_id}))


def HcomAllToAll(x: TensorHolder, *, group: str) -> TensorHolder:
    """Cut the elements of x into one equal block per rank of `group`; block j of y is rank j's block for this rank."""
    return _cast(TensorHolder, _call(_prototype("HcomAllToAll"), (x,), {"group": group}))


def HcomAllToAllV(
    send_data: TensorLike,
    send_counts: TensorLike,
    send_displacements: TensorLike,
    recv_counts: TensorLike,
    recv_displacements: TensorLike,
    *,
    group: str,
) -> TensorHolder:
    """From send_displacements[j], send_counts[j] elements go to rank j; rank j's land at recv_displacements[j].

    Counts and displacements are in elements of the flattened tensor. The result is a vector that ends with its last
    block. Gaps are zeros here, and unspecified on a board.
    """
    return _cast(TensorHolder, _call(_prototype("HcomAllToAllV"), (send_data, send_counts, send_displacements, recv_counts, recv_displacements), {"group": group}))


def HcomAllToAllVC(
    send_data: TensorLike,
    send_count_matrix: TensorLike,
    *,
    rank: int,
    group: str,
    fusion: int = 0,
    fusion_id: int = -1,
) -> TensorHolder:
    """send_count_matrix[i][j] elements go from rank i to rank j, packed in rank order on both sides.

    `rank` is this rank within `group`. The result is a vector as long as the sum of that column.
    """
    return _cast(TensorHolder, _call(_prototype("HcomAllToAllVC"), (send_data, send_count_matrix), {"rank": rank, "group": group, "fusion": fusion, "fusion_id": fusion_id}))


def HcomBroadcast(
    x: _Sequence[TensorHolder],
    y_num: int | None = None,
    *,
    root_rank: int,
    group: str,
    fusion: int = 0,
    fusion_id: int = -1,
) -> list[TensorHolder]:
    """y[i] = the x[i] of `root_rank`. Every rank of `group` passes tensors of the same shapes and dtypes."""
    return _cast(_Holders, _call(_prototype("HcomBroadcast"), (x,), {"root_rank": root_rank, "group": group, "fusion": fusion, "fusion_id": fusion_id}, counts=(y_num,)))


def HcomGather(x: TensorHolder, *, root_rank: int, group: str, rank_size: int) -> TensorHolder:
    """On `root_rank`, y = the x of each of the `rank_size` ranks of `group`, joined on axis 0 in rank order.

    The other ranks get zeros of that shape here; on a board their y is unspecified.

    - It always warns: GE's HCCL engine has no kernel for it. Use HcomAllGather on a board.
    """
    return _cast(TensorHolder, _call(_prototype("HcomGather"), (x,), {"root_rank": root_rank, "group": group, "rank_size": rank_size}))


@_several_outputs
class HcomGatherAllToAllVOutput(_NamedTuple):
    """The outputs of `HcomGatherAllToAllV`."""

    recv_data: TensorHolder
    gathered: TensorHolder


def HcomGatherAllToAllV(
    addrinfo: TensorLike,
    addrinfo_count_per_rank: TensorLike,
    recv_counts: TensorLike,
    recv_displacements: TensorLike,
    *,
    group: str,
    dtype: DataType,
    addr_length: int,
) -> HcomGatherAllToAllVOutput:
    """Gather the memory that `addrinfo` lists, and exchange it as HcomAllToAllV does.

    - `addrinfo` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only
      builds and dumps.
    """
    return HcomGatherAllToAllVOutput(*_call(_prototype("HcomGatherAllToAllV"), (addrinfo, addrinfo_count_per_rank, recv_counts, recv_displacements), {"group": group, "dtype": dtype, "addr_length": addr_length}))


def HcomReceive(
    owner_graph_builder: GraphBuilder,
    *,
    group: str,
    sr_tag: int,
    src_rank: int,
    shape: _Ints,
    dtype: DataType,
) -> TensorHolder:
    """y = the tensor of the HcomSend of the same `group` and `sr_tag` on `src_rank`, of this `shape` and `dtype`.

    - A size of 0 warns: the boards need every size above 0.
    """
    return _cast(TensorHolder, _call(_prototype("HcomReceive"), (), {"group": group, "sr_tag": sr_tag, "src_rank": src_rank, "shape": shape, "dtype": dtype}, builder=owner_graph_builder))


def HcomReduce(
    x: TensorHolder,
    *,
    root_rank: int,
    reduction: str,
    group: str,
    fusion: int = 0,
    fusion_id: int = -1,
) -> TensorHolder:
    """On `root_rank`, y = the element-wise `reduction` of x over the ranks of `group`.

    The other ranks get zeros here. On a board their y is unspecified, so a result that depends on it warns.

    - `prod` on int16 or bfloat16 warns: current chips lack it.
    """
    return _cast(TensorHolder, _call(_prototype("HcomReduce"), (x,), {"root_rank": root_rank, "reduction": reduction, "group": group, "fusion": fusion, "fusion_id": fusion_id}))


def HcomReduceScatter(
    x: TensorHolder,
    *,
    reduction: str,
    group: str,
    rank_size: int,
    fusion: int = 0,
    fusion_id: int = -1,
) -> TensorHolder:
    """Reduce x over the `rank_size` ranks of `group`, cut axis 0 into as many blocks, and keep this rank's.

    - `prod` on int16 or bfloat16 warns: current chips lack it.
    """
    return _cast(TensorHolder, _call(_prototype("HcomReduceScatter"), (x,), {"reduction": reduction, "group": group, "rank_size": rank_size, "fusion": fusion, "fusion_id": fusion_id}))


def HcomReduceScatterV(
    x: TensorLike,
    recv_count: TensorLike,
    send_counts: TensorLike,
    send_displacements: TensorLike | None = None,
    *,
    reduction: str,
    group: str,
) -> TensorHolder:
    """Reduce x over the ranks of `group`; rank j keeps the send_counts[j] rows from row send_displacements[j].

    `recv_count` is this rank's entry of `send_counts`. With no displacements, or an empty vector, the rows are
    packed in rank order. Any other layout warns: GE ignores it where shapes are dynamic.

    - `prod` warns: the boards lack it.
    """
    return _cast(TensorHolder, _call(_prototype("HcomReduceScatterV"), (x, recv_count, send_counts, send_displacements), {"reduction": reduction, "group": group}))


def HcomSend(x: TensorHolder, *, group: str, sr_tag: int, dest_rank: int) -> TensorHolder:
    """Hand x to the HcomReceive of the same `group` and `sr_tag` on `dest_rank`, and wait until it is taken.

    It has no output: tie the returned handle to one with `add_control_dependency`, or a board may prune it.
    """
    return _cast(TensorHolder, _call(_prototype("HcomSend"), (x,), {"group": group, "sr_tag": sr_tag, "dest_rank": dest_rank}))

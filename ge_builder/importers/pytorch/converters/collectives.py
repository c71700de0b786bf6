"""Functional collectives.

The group of all ranks is GE's world group. Any other is named after its ranks, as `group_name` says.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as distributed

from ge_builder.exchange.signature import WORLD_GROUP
from ge_builder.importers.pytorch.converters.elementwise import scaled
from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.editing.builder import shape_of

_REDUCTIONS = {"sum": "sum", "avg": "sum", "product": "prod", "max": "max", "min": "min"}
_MOST_LISTED = 16


def _ranks(group: Any) -> list[int]:
    refuse_unless(distributed.is_initialized(), "its process group is gone; import the program where it was exported")
    if isinstance(group, str):
        group = distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
    return distributed.get_process_group_ranks(group)


def group_name(ranks: Sequence[int]) -> str:
    """ "ranks_0_2" for the ranks 0 and 2, and "ranks_0_to_62_by_2" for more than 16 that are evenly spaced."""
    if list(ranks) == list(range(distributed.get_world_size())):
        return WORLD_GROUP
    steps = {after - before for before, after in itertools.pairwise(ranks)}
    if len(ranks) > _MOST_LISTED and len(steps) == 1:
        return f"ranks_{ranks[0]}_to_{ranks[-1]}_by_{steps.pop()}"
    return "_".join(["ranks", *map(str, ranks)])


def _reduced(b: Conversion, op_type: str, x: Value, reduction: str, group: Any, **attrs: Any) -> Any:
    ranks, reduction = _ranks(group), reduction.lower()
    refuse_unless(reduction in _REDUCTIONS, f'HCCL has no reduction "{reduction}"')
    refuse_unless(reduction != "avg" or x.type.dtype in FLOATING, "only floating-point tensors are averaged")
    y = b.call(op_type, x, reduction=_REDUCTIONS[reduction], group=group_name(ranks), fusion=0, **attrs)
    return scaled(b, y, 1 / len(ranks)) if reduction == "avg" else y


@converts("_c10d_functional::all_reduce")
def _all_reduce(b: Conversion, x: Value, reduction: str, group: Any) -> Any:
    return _reduced(b, "HcomAllReduce", x, reduction, group)


@converts("_c10d_functional::reduce_scatter_tensor _c10d_functional_autograd::reduce_scatter_tensor")
def _reduce_scatter(b: Conversion, x: Value, reduction: str, size: int, group: Any) -> Any:
    return _reduced(b, "HcomReduceScatter", x, reduction, group, rank_size=size)


@converts("_c10d_functional::all_gather_into_tensor _c10d_functional_autograd::all_gather_into_tensor")
def _all_gather(b: Conversion, x: Value, size: int, group: Any) -> Any:
    return b.call("HcomAllGather", b.reshape(x, shape_of(x) or [1]), rank_size=size, group=group_name(_ranks(group)))


@converts("_c10d_functional::broadcast")
def _broadcast(b: Conversion, x: Value, root: int, group: Any) -> Any:
    return b.call("HcomBroadcast", [x], root_rank=root, group=group_name(_ranks(group)), y_num=1)


@converts("_c10d_functional::all_to_all_single _c10d_functional_autograd::all_to_all_single")
def _all_to_all(b: Conversion, x: Value, received: Sequence[Any], sent: Sequence[Any], group: Any) -> Any:
    """Always the form with counts: that this rank's parts are equal says nothing of the other ranks' parts."""
    row, lists = math.prod(shape_of(x)[1:]), []
    for rows in (sent, received):
        counts = [count * row for count in rows]
        lists += [b.vector(counts), b.vector([0, *itertools.accumulate(counts[:-1])])]
    return b.reshape(b.call("HcomAllToAllV", x, *lists, group=group_name(_ranks(group))), b.shape)


@converts("_c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd")
def _wait(b: Conversion, x: Value) -> Any:
    return x

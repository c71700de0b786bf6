"""Sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ge_builder.error import InvalidValueError
from ge_builder.es import TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._arguments import expect_int
from ge_builder.parallel._group import Group
from ge_builder.parallel._linear import linear
from ge_builder.parallel._weights import linear_parts

_ENDS, _NUMBERED_BY_TOKEN = 1, 2


def choose(
    group: Group, path: str, rows: TensorHolder, router: Any, experts: int, top_k: int | None, *, normalize: bool
) -> tuple[TensorHolder, TensorHolder]:
    """Each row's weights and experts, both [rows, k]."""
    if callable(router):
        if top_k is not None:
            raise InvalidValueError(f"{path}: a function as the router chooses the experts itself; leave top_k out")
        weights, chosen = router(rows)
        return weights, chosen if chosen.dtype is DataType.DT_INT32 else ge.Cast(chosen, dst_type=DataType.DT_INT32)
    if (parts := linear_parts(f"{path}.router", router)).outputs != experts:
        raise InvalidValueError(f"{path}: the router scores {parts.outputs} experts, but there are {experts}")
    if top_k is None or not 1 <= expect_int("top_k", top_k) <= experts:
        raise InvalidValueError(f"{path}: top_k must be from 1 to the number of experts, {experts}, not {top_k}")
    logits = linear(group, f"{path}.router", rows, parts)
    weights, chosen, _ = ge.MoeGatingTopKSoftmaxV2(logits, k=top_k, renorm=int(normalize))
    return weights, chosen


def routed(
    rows: TensorHolder,
    weights: TensorHolder,
    chosen: TensorHolder,
    experts: int,
    compute: Callable[[TensorHolder, TensorHolder], TensorHolder],
) -> TensorHolder:
    """The weighted sum of each row's experts. `compute` takes the rows' copies by expert, and where each one's end."""
    copies, places, ends, _ = ge.MoeInitRoutingV2(
        rows, chosen, expert_num=experts, expert_tokens_count_or_cumsum_flag=_ENDS
    )
    results = compute(copies, ge.Cast(ends, dst_type=DataType.DT_INT64))
    return ge.MoeFinalizeRoutingV2(results, places, scales=weights, drop_pad_mode=_NUMBERED_BY_TOKEN)

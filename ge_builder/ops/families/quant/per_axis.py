"""Scales and offsets that lie along one axis of a tensor."""

from __future__ import annotations

from typing import Any

from ge_builder.error import ShapeError
from ge_builder.ir import Shape, TensorType, Value
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.families.quant import steps
from ge_builder.ops.families.quant.arithmetic import (
    Tensor,
)
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import (
    axis_of,
    broadcasts_to,
)


def _aligned(shape: Shape, rank: int, axis: int) -> Shape:
    """The shape in which a vector of factors lies along `axis` of a tensor of `rank` axes."""
    if len(shape) != 1:
        return shape
    if shape[0] == 1 or not rank:
        return () if shape[0] in (1, -1) else shape
    return (*shape, *(1,) * (rank - 1 - axis_of(axis, rank)))


def laid_along(on: Any, factor: Tensor | None, x: Tensor, axis: int) -> Tensor:
    if factor is None:
        return None
    real = on.real(factor)
    return on.reshape(real, _aligned(factor.shape, len(x.shape), axis)) if len(factor.shape) == 1 else real


def laid_in_parts(parts: Expansion, factor: Value | None, x: Value, axis: int) -> Any:
    """`laid_along` in a decomposition."""
    if factor is None or factor.type.rank != 1:
        return factor
    return steps.shaped(parts, factor, *map(int, _aligned(factor.type.shape, x.type.rank, axis)))


def rule_along(op: Op, axis: int, x: TensorType, *factors: TensorType | None) -> IndexRule:
    inputs = {"x": axes(x.rank)}
    for port, factor in zip(op.proto.inputs[1:], factors, strict=True):
        if factor is not None and factor.size != 1 and x.rank:
            along = [axis % x.rank] if factor.rank == 1 else range(x.rank - factor.rank, x.rank)
            inputs[port.name] = " ".join(f"a{k}" for k in along)
    return IndexRule(inputs, {"y": axes(x.rank)})


def require_along(x: TensorType, axis: int, **factors: TensorType | None) -> None:
    for name, factor in factors.items():
        if factor is not None and not broadcasts_to(_aligned(factor.shape, x.rank, axis), x.shape):
            raise ShapeError(f"{name} {factor} must hold one number, or one for each along axis {axis} of x {x}")

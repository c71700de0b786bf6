"""Weights that are too large to hold, as sums of a few outer products, and the calls that take them in that form."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.base import Op
from ge_builder.ops.indexing.factors import Factoring, Role, factoring
from ge_builder.ops.inference.infer import apply_rule, input_types

_MOST_ELEMENTS = 1 << 27


class LowRank(NamedTuple):
    sides: tuple[Array, ...]
    """For each axis, a matrix with a row for each index and a column for each of the outer products."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.sides))

    def dense(self) -> Array:
        if math.prod(self.shape) > _MOST_ELEMENTS:
            raise MemoryError
        return self.unsummed(len(self.sides) - 1) @ self.sides[-1].T

    def unsummed(self, axis: int) -> Array:
        """The outer products of the other axes, side by side along `axis`."""
        count = len(self.sides)
        others = [item for k, side in enumerate(self.sides) if k != axis for item in (side, [k, axis])]
        return np.einsum(*others, list(range(count)))  # type: ignore[no-any-return]


def dense(x: Any) -> Any:
    return x.dense() if isinstance(x, LowRank) else x


def with_low_rank(op: Op, operands: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]) -> Any:
    """A Cast, a transpose, a gather or a product that needs no dense weight; None for any other call."""
    name, x = op.node.op_type, operands[0]
    if name == "Identity" or (name == "Cast" and op.node.outputs[0].type.dtype in FLOATING):
        return x
    if name == "Transpose":
        return LowRank(tuple(x.sides[axis] for axis in operands[1].ravel()))
    if name == "GatherV2" and not op.batch_dims:
        indices, axis = operands[1], operands[2].item() % len(x.sides)
        apply_rule(op, [TensorType(op.node.inputs[0].type.dtype, x.shape), *map(TensorType.of, operands[1:])])  # type: ignore[union-attr]
        rows = LowRank((*x.sides[:axis], x.sides[axis][indices.ravel()], *x.sides[axis + 1 :]))
        if indices.ndim == 1 and len(x.sides) > 2:
            return rows
        return rows.dense().reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    found = factoring(op, input_types(op.node), [y.type for y in op.node.outputs])
    return found and _product(found, operands, compute)


def _product(found: Factoring, operands: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]) -> Any:
    """The call is linear in the weight, so it is made with a column for each outer product, and those are mixed."""
    slot = max(
        (k for k, x in enumerate(operands) if isinstance(x, LowRank)), key=lambda k: math.prod(operands[k].shape)
    )
    summed = [((factor,),) for factor, role in found.roles.items() if role is Role.SUM]
    if [slot] not in found.linear or len(found.results) > 1 or not (summed and found.results[0]):
        return None
    weight, columns = operands[slot], found.results[0][-1]
    holders = {k for k, axes in enumerate(found.operands) if axes and columns in axes}
    if holders - set(found.added) != {slot}:
        return None

    operands = [x if k == slot else dense(x) for k, x in enumerate(operands)]

    def zeros(k: int, cut: Collection[object], size: int) -> Array:
        axes = zip(found.operands[k] or (), operands[k].shape, strict=True)
        return np.zeros([size if axis in cut else full for axis, full in axes])

    side = weight.sides[axis := (found.operands[slot] or ()).index(columns)]
    narrow = [zeros(k, [columns], side.shape[1]) if k in found.added else x for k, x in enumerate(operands)]
    narrow[slot] = weight.unsummed(axis)
    y = compute(narrow)[0] @ side.T
    if found.added:
        factors = [k for k, axes in enumerate(found.operands) if not set(summed).isdisjoint(axes or ())]
        y = y + compute([zeros(k, summed, 1) if k in factors else x for k, x in enumerate(operands)])[0]
    return y

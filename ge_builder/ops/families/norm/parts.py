"""The steps that the norms share, for each of their hooks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ge_builder.ir import Array, Value
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


def mean_over(x: Array, axes: Sequence[int]) -> Array:
    """The mean over `axes`, which are kept with size 1. Unlike `np.mean`, it does not warn of an empty tensor."""
    mean: Array = x.sum(tuple(axes), keepdims=True) / math.prod(x.shape[axis] for axis in axes)
    return mean


def lower_mean(onnx: Emitter, x: Operand, axes: Sequence[int]) -> Operand:
    return onnx.ReduceMean(x, axes) if axes else x


def spell_mean(parts: Expansion, x: Value, axes: Sequence[int]) -> Value:
    return parts.call("ReduceMean", x, list(axes), keep_dims=True) if axes else x


def are_known(*values: Value | None) -> bool:
    """Whether each operand's dtype and rank are known, as a decomposition needs."""
    return all(x is None or (x.type.typed and x.type.ranked) for x in values)


def last_axes(count: int) -> str:
    """The factors of a tensor's last `count` axes. They are named from the end, so tensors of any rank agree."""
    return " ".join(f"h{k}" for k in reversed(range(count)))

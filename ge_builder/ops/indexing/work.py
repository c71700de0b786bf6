"""The notation that an operator's `work` and `cache_use` hooks answer in, where its index rule can't tell the cost."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ge_builder.ir import DataType, TensorType


class Routed(NamedTuple):
    """The rows that a tensor of counts describes, if tokens are routed evenly."""

    rows: float
    experts: int
    """The number of experts on all ranks together; 0 if the call does not say."""


class Load(NamedTuple):
    """What a call's cost depends on, and only the data would show."""

    context: int | None = None
    """The number of tokens that a cache holds for each sequence, with those of this step."""
    routed: Routed | None = None
    imbalance: float = 1.0
    """How many times its even share of the rows a rank gets, if it holds only some of the experts."""

    def rows(self, most: int, experts: int) -> float:
        """The rows that these `experts` get, of a tensor that has `most`."""
        if self.routed is None:
            return most
        return min(most, self.routed.rows) * min(self.imbalance, max(self.routed.experts / max(experts, 1), 1))


@dataclass(frozen=True, slots=True)
class Work:
    """What one call computes and moves."""

    multiply_adds: float = 0
    """Those of matrix products and convolutions, with those that a mask hides."""
    dtype: DataType = DataType.DT_UNDEFINED
    """The dtype that is multiplied."""
    masked: float = 0
    """The multiply-adds that a kernel may leave out."""
    others: float = 0
    """Other operations, one for each element of each step."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """The ports of which only a part is read or written, each with that part."""
    routes: Routed | None = None
    """What the integer results say about rows and experts."""
    exchanged: TensorType | None = None
    """For a fused collective, the tensor of its all-to-all."""


class CacheUse(NamedTuple):
    """The operands that are a KV cache, if they outlive the step. Sizes may be symbolic."""

    ports: Sequence[str]
    batch: int
    capacity: int
    """The most tokens of one sequence."""
    tokens: int
    """The new tokens of one sequence."""


def matrix_product(x: TensorType, columns: int) -> Work:
    """The work of a product in which each element of `x` meets one weight for each of `columns`."""
    return Work(x.size * columns, x.dtype)


def convolution(x: TensorType, weights: TensorType, sliding: TensorType, layout: str) -> Work:
    """The work of a convolution, in which all weights are used once at each position of `sliding`."""
    return Work(sliding.size // max(sliding.shape[layout.index("C")], 1) * weights.size, x.dtype)


def expert_products(x: TensorType, most: int, rows: float, per_row: int, used: float, ports: str, own: str) -> Work:
    """The work of experts on `rows` of the `most` rows of `x`, with `per_row` multiply-adds for each.

    `ports` names those with a row for each of x's, and `own` those of the experts, of which the part `used` is read.
    """
    shares = dict.fromkeys(ports.split(), rows / max(most, 1)) | dict.fromkeys(own.split(), used)
    return Work(rows * per_row, x.dtype, shares=shares)


def busy_share(rows: float, experts: int) -> float:
    """The part of the experts that get any of `rows` evenly routed rows."""
    return min(math.ceil(rows) / max(experts, 1), 1)

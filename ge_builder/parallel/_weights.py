"""The weights of linear layers, and weights that are made of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ge_builder.error import DTypeError, InvalidValueError
from ge_builder.graph._weight import Weight
from ge_builder.ir import Origin, WeightSource


class Linear(NamedTuple):
    """A full weight, [outputs, inputs] as in PyTorch, and its bias: y = x @ weight.T + bias."""

    weight: Any
    bias: Any = None


class Parts(NamedTuple):
    """A `Linear` whose weight and bias were checked."""

    weight: Weight
    bias: Weight | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def rows(self, part: slice) -> Parts:
        return Parts(self.weight[part], None if self.bias is None else self.bias[part])


def linear_parts(layer: str, linear: Any) -> Parts:
    """The weight and the bias of a `Linear`, a pair, or a weight alone."""
    weight, bias = linear if isinstance(linear, tuple) and len(linear) == 2 else (linear, None)
    weight, bias = Weight.of(weight), None if bias is None else Weight.of(bias)
    if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        found = f"{weight}" + ("" if bias is None else f" and {bias}")
        raise InvalidValueError(f"{layer}: a weight must be [outputs, inputs] and a bias [outputs], not {found}")
    return Parts(weight, bias)


def zeros(shape: Sequence[int], like: Weight) -> Weight:
    return Weight._from(Origin.of(WeightSource.of_zeros(shape, like.dtype, readable=like.has_data)))


def stacked(layer: str, parts: Sequence[Weight]) -> Weight:
    """`parts`, one after the other on axis 0."""
    if len({part.dtype for part in parts}) > 1:
        raise DTypeError(
            f"{layer} is held as one tensor, but its parts are {', '.join(part.dtype.name for part in parts)}; "
            "convert them, or give TensorParallel a dtype"
        )
    return Weight.concatenate(parts)

"""One expert's matrix product, in every form of quantisation that the grouped operators take."""

from __future__ import annotations

from typing import Any, NamedTuple

from ge_builder.error import ShapeError
from ge_builder.ir import TensorType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.families.quant.arithmetic import INT4, Tensor, dequantised, dtype_of
from ge_builder.ops.inference.rules import require_shape

_SHIFT = 8


class Factors(NamedTuple):
    """Each is None, a vector with a number per column, or a matrix with a row per block of the inner axis."""

    bias: Tensor = None
    scale: Tensor = None
    offset: Tensor = None
    antiquant_scale: Tensor = None
    antiquant_offset: Tensor = None


def is_shifted(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the call has the int8 × int4 form, in which a board multiplies x - 8 and `bias` makes up for the 8."""
    return (dtype_of(x), dtype_of(weight)) == (d.INT8, INT4) and bias is not None and dtype_of(bias) not in INTEGRAL


def expert_product(on: Any, x: Tensor, weight: Tensor, factors: Factors) -> Tensor:
    """(x @ weight + bias) * scale, or (x - 8) @ (weight * scale) + bias + sum(x) * offset in the shifted form."""
    bias, scale, offset, weight_scale, weight_offset = factors
    shifted = is_shifted(x, weight, bias)
    x, weight = on.needed(x, weight)
    matrix = weight

    def spread(factor: Tensor, blocks: Tensor) -> Tensor:
        return on.repeat(factor, 0, matrix) if len(blocks.shape) == 2 else factor

    if weight_scale is not None:
        weight = dequantised(on, weight, weight_scale, weight_offset, lambda factor: spread(factor, weight_scale))
    if scale is not None and (shifted or len(scale.shape) == 2):
        weight, scale = on.real(weight) * spread(on.scale(scale), scale), None
    y = on.product(on.real(x) - _SHIFT if shifted else x, weight)
    y = on.real(y if bias is None else on.biased(y, bias))
    if scale is not None:
        y = y * on.scale(scale)
    if offset is not None and dtype_of(matrix) is INT4:
        y = y + on.row_sums(on.real(x)) * on.real(offset)
    return y


def require_factor_shape(name: str, factor: TensorType, experts: tuple[int, ...], k: int, n: int) -> None:
    """Check a scale or an offset: after the axes `experts`, it may have one for blocks of the inner axis."""
    blocks = factor.shape[-2:-1] if factor.rank > len(experts) + 1 else ()
    require_shape(name, factor, (*experts, *blocks, n), "a number for each column" + " of each group" * len(experts))
    if blocks and k >= 0 and (blocks[0] == 0 or (blocks[0] > 0 and k % blocks[0])):
        raise ShapeError(f"the {blocks[0]} blocks of {name} {factor} don't divide the inner axis of {k}")

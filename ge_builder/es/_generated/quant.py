# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `quant`."""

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


def AscendAntiQuant(
    x: TensorHolder,
    *,
    scale: float,
    offset: float,
    dtype: int = 0,
    sqrt_mode: bool = False,
) -> TensorHolder:
    """y = (x + offset) * scale, as `dtype`. The offset is added. `sqrt_mode` applies the scale twice."""
    return _cast(TensorHolder, _call(_prototype("AscendAntiQuant"), (x,), {"scale": scale, "offset": offset, "dtype": dtype, "sqrt_mode": sqrt_mode}))


def AscendDequant(
    x: TensorLike,
    deq_scale: TensorLike,
    *,
    sqrt_mode: bool = False,
    relu_flag: bool = False,
    dtype: int = 0,
) -> TensorHolder:
    """y = x * deq_scale, as `dtype`, then ReLU if `relu_flag`. `sqrt_mode` applies the scale twice.

    We take `deq_scale` to broadcast against x as in NumPy, so a vector goes along the last axis.

    - 64-bit integer scales are packed hardware words whose layout is unconfirmed; they are refused on the CPU.
    """
    return _cast(TensorHolder, _call(_prototype("AscendDequant"), (x, deq_scale), {"sqrt_mode": sqrt_mode, "relu_flag": relu_flag, "dtype": dtype}))


def AscendQuant(
    x: TensorHolder,
    *,
    scale: float,
    offset: float,
    sqrt_mode: bool = False,
    round_mode: str = "Round",
    dst_type: int = 2,
) -> TensorHolder:
    """y = round(x * scale + offset), ties to even, clipped to the range of `dst_type`. Unlike ONNX, it multiplies.

    `sqrt_mode` applies the scale twice. `round_mode` is "Round", "Floor", "Ceil" or "Trunc". An 8-bit float is the
    nearest one, and NaN gives the integer 0; both are our choices.

    - The hybrid `round_mode`, and any mode but rounding for an 8-bit float, are not documented and are refused.
    - The boards spell `round_mode` with a capital in AscendQuant, and without in AscendQuantV2.
    """
    return _cast(TensorHolder, _call(_prototype("AscendQuant"), (x,), {"scale": scale, "offset": offset, "sqrt_mode": sqrt_mode, "round_mode": round_mode, "dst_type": dst_type}))


def AscendQuantV2(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike | None = None,
    *,
    sqrt_mode: bool = False,
    round_mode: str = "round",
    dst_type: int = 2,
    axis: int = -1,
) -> TensorHolder:
    """y = round(x * scale + offset), ties to even, clipped to the range of `dst_type`. Unlike ONNX, it multiplies.

    `scale` and `offset` hold one number, or a vector along `axis`, or broadcast to x. The rest is as in `AscendQuant`,
    with `round_mode` in lower case.

    - The hybrid `round_mode`, and any mode but rounding for an 8-bit float, are not documented and are refused.
    - The boards spell `round_mode` with a capital in AscendQuant, and without in AscendQuantV2.
    """
    return _cast(TensorHolder, _call(_prototype("AscendQuantV2"), (x, scale, offset), {"sqrt_mode": sqrt_mode, "round_mode": round_mode, "dst_type": dst_type, "axis": axis}))


@_several_outputs
class DynamicQuantOutput(_NamedTuple):
    """The outputs of `DynamicQuant`."""

    y: TensorHolder
    scale: TensorHolder


def DynamicQuant(
    x: TensorLike,
    smooth_scales: TensorLike | None = None,
    group_index: TensorLike | None = None,
    *,
    dst_type: int = 2,
) -> DynamicQuantOutput:
    """t = x * smooth_scales; scale = max|t| / 127 (7 for int4) over the last axis; y = round(t / scale), ties to even.

    `scale` has the shape of x without its last axis. `group_index` holds the cumulative row ends of groups, each of
    which uses its own row of a 2-D `smooth_scales`. As suggested for a CPU, an all-zero row gives y = 0 and scale = 0.

    - An 8-bit floating-point `dst_type` is refused on the CPU: its scale is not documented.
    """
    return DynamicQuantOutput(*_call(_prototype("DynamicQuant"), (x, smooth_scales, group_index), {"dst_type": dst_type}))


def QuantBatchMatmulV3(
    x1: TensorLike,
    x2: TensorLike,
    scale: TensorLike,
    offset: TensorLike | None = None,
    bias: TensorLike | None = None,
    pertoken_scale: TensorLike | None = None,
    *,
    dtype: int,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = 0,
) -> TensorHolder:
    """y = (x1 @ x2 + bias) * scale * pertoken_scale + offset, as `dtype`; a floating-point bias is added last instead.

    Batch axes broadcast. `scale` and `offset` hold one number or one per column, `pertoken_scale` one per row.
    Integer products are exact. An int8 result is rounded, ties to even, and clipped.

    - 64-bit integer scales are packed hardware words whose layout is unconfirmed; they are refused on the CPU.
    - An int32 `dtype` runs only as x1 @ x2 + bias, with scales of 1: whether an int32 result is scaled is
      unconfirmed.
    - `group_size` is refused on the CPU: how it packs the sizes of quantisation blocks is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("QuantBatchMatmulV3"), (x1, x2, scale, offset, bias, pertoken_scale), {"dtype": dtype, "transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "group_size": group_size}))


def WeightQuantBatchMatmulV2(
    x: TensorLike,
    weight: TensorLike,
    antiquant_scale: TensorLike,
    antiquant_offset: TensorLike | None = None,
    quant_scale: TensorLike | None = None,
    quant_offset: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    transpose_x: bool = False,
    transpose_weight: bool = False,
    antiquant_group_size: int = 0,
    dtype: int = -1,
    inner_precise: int = 0,
) -> TensorHolder:
    """y = x @ ((weight + antiquant_offset) * antiquant_scale) + bias, in the dtype of x unless `dtype` names another.

    `antiquant_scale` and `antiquant_offset` hold one number or one per column. The rest is our reading: with
    `antiquant_group_size` g they are [ceil(k / g), n], transposed along with the weight, with a row for each g rows of
    it; with `quant_scale` the result is the int8 round(y * quant_scale + quant_offset). `inner_precise` is ignored.

    - 64-bit integer scales are packed hardware words whose layout is unconfirmed; they are refused on the CPU.
    - An int32 `weight` packs 4-bit numbers in an undocumented order, and is refused on the CPU.
    """
    return _cast(TensorHolder, _call(_prototype("WeightQuantBatchMatmulV2"), (x, weight, antiquant_scale, antiquant_offset, quant_scale, quant_offset, bias), {"transpose_x": transpose_x, "transpose_weight": transpose_weight, "antiquant_group_size": antiquant_group_size, "dtype": dtype, "inner_precise": inner_precise}))

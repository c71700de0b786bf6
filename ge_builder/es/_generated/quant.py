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


def AscendAntiQuantV2(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike | None = None,
    *,
    dst_type: int = 1,
    sqrt_mode: bool = False,
) -> TensorHolder:
    """y = (x + offset) * scale, as `dst_type`. The offset is added. `sqrt_mode` applies the scale twice.

    `scale` and `offset` broadcast to x. A vector lies along the last axis, or the one before if it fits only there.
    """
    return _cast(TensorHolder, _call(_prototype("AscendAntiQuantV2"), (x, scale, offset), {"dst_type": dst_type, "sqrt_mode": sqrt_mode}))


def AscendDequant(
    x: TensorLike,
    deq_scale: TensorLike,
    *,
    sqrt_mode: bool = False,
    relu_flag: bool = False,
    dtype: int = 0,
) -> TensorHolder:
    """y = x * deq_scale, as `dtype`, then ReLU if `relu_flag`. `sqrt_mode` applies the scale twice.

    A uint64 `deq_scale` is packed as by `TransQuantParamV2`. That it broadcasts against x as in NumPy, so that a vector
    goes along the last axis, is a guess.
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
    nearest one, and NaN gives the integer 0. An A2 computes in float16, so it may differ by 1.

    - The hybrid `round_mode` serves only hifloat8, and an 8-bit float is only rounded; other uses are refused.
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

    - The hybrid `round_mode` serves only hifloat8, and an 8-bit float is only rounded; other uses are refused.
    - The boards spell `round_mode` with a capital in AscendQuant, and without in AscendQuantV2.
    """
    return _cast(TensorHolder, _call(_prototype("AscendQuantV2"), (x, scale, offset), {"sqrt_mode": sqrt_mode, "round_mode": round_mode, "dst_type": dst_type, "axis": axis}))


@_several_outputs
class DequantSwigluQuantOutput(_NamedTuple):
    """The outputs of `DequantSwigluQuant`."""

    y: TensorHolder
    scale: TensorHolder


def DequantSwigluQuant(
    x: TensorLike,
    weight_scale: TensorLike | None = None,
    activation_scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    quant_scale: TensorLike | None = None,
    quant_offset: TensorLike | None = None,
    group_index: TensorLike | None = None,
    *,
    activate_left: bool = False,
    quant_mode: str = "static",
    dst_type: int = 2,
    round_mode: str = "rint",
    activate_dim: int = -1,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> DequantSwigluQuantOutput:
    """y, scale = quantise(swiglu((x + bias) * weight_scale * activation_scale)); a floating-point bias is added last.

    The gate is the second half along `activate_dim`, or the first with `activate_left`. `swiglu_mode` 2 clips as
    `ClippedSwiglu` does, 1 also takes the even elements as the gate, and 3 clips after the SiLU. `quant_mode` "dynamic"
    is `DynamicQuant` with `quant_scale` as its smoothing; "static" gives round(t / quant_scale + quant_offset).
    `group_index` holds each group's number of rows, or (group, number) pairs; the factors then have a row per group.

    - An A2 gives only int8, splits only the last axis, and dequantises an int32 x and no other.
    - `round_mode` is refused on the CPU: the other modes serve only 4-bit floats and hifloat8.
    """
    return DequantSwigluQuantOutput(*_call(_prototype("DequantSwigluQuant"), (x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index), {"activate_left": activate_left, "quant_mode": quant_mode, "dst_type": dst_type, "round_mode": round_mode, "activate_dim": activate_dim, "swiglu_mode": swiglu_mode, "clamp_limit": clamp_limit, "glu_alpha": glu_alpha, "glu_bias": glu_bias}))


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
    """t = x * smooth_scales; scale = max|t| / 127 over the last axis; y = round(t / scale), ties to even.

    In place of 127 stands 7 for int4, 448 for float8_e4m3fn and 57344 for float8_e5m2. `scale` has the shape of x
    without its last axis. `group_index` holds the cumulative row ends of groups, each of which uses its own row of a
    2-D `smooth_scales`. An all-zero row gives scale = 0, and y = 0 (a guess).

    - An A2 quantises only to int8 and int4, and takes 2 axes or more and at most 1024 groups.
    """
    return DynamicQuantOutput(*_call(_prototype("DynamicQuant"), (x, smooth_scales, group_index), {"dst_type": dst_type}))


@_several_outputs
class DynamicQuantV2Output(_NamedTuple):
    """The outputs of `DynamicQuantV2`."""

    y: TensorHolder
    scale: TensorHolder
    offset: TensorHolder


def DynamicQuantV2(
    x: TensorLike,
    smooth_scales: TensorLike | None = None,
    group_index: TensorLike | None = None,
    *,
    dst_type: int = 2,
    is_symmetrical: bool = False,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> DynamicQuantV2Output:
    """scale = (max t - min t) / 255; offset = 127 - max t / scale; y = round(t / scale + offset), for int8.

    There t = x * smooth_scales, as in `DynamicQuant`, which `is_symmetrical` computes instead. The extremes are taken
    over the last axis (`quant_mode` "pertoken"), the one before ("perchannel") or all of x ("pertensor").

    - An A2 quantises only to int8 and int4, and takes 2 axes or more and at most 1024 groups.
    """
    return DynamicQuantV2Output(*_call(_prototype("DynamicQuantV2"), (x, smooth_scales, group_index), {"dst_type": dst_type, "is_symmetrical": is_symmetrical, "quant_mode": quant_mode, "dst_type_max": dst_type_max}))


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
    """y = (x1 @ x2 + bias) * scale * pertoken_scale, as `dtype`; a floating-point bias is added last instead.

    Batch axes broadcast. `scale` and `offset` hold one number or one per column, `pertoken_scale` one per row.
    Integer products are exact. An int32 result ignores the scales. An int8 result is round(y) + round(offset),
    clipped. A 64-bit `scale` is packed as by `TransQuantParamV2`, and the offset in it stands in place of `offset`.

    8-bit floats may have scales for blocks, in the rank and layout of x1 and x2. `group_size` packs the blocks' sizes
    along k, n and m in 16 bits each, from the lowest; 0 divides the axis evenly. Without `pertoken_scale`, their bias
    is added before the scale.

    - An A2 takes only the dtypes of its table: a float16 or int8 result needs a packed scale, unless there is a
      `pertoken_scale`. It takes no empty matrix, and no last axis above 65535.
    - A `group_size` without scales for blocks is refused on the CPU.
    """
    return _cast(TensorHolder, _call(_prototype("QuantBatchMatmulV3"), (x1, x2, scale, offset, bias, pertoken_scale), {"dtype": dtype, "transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "group_size": group_size}))


def Quantize(
    x: TensorLike,
    scales: TensorLike,
    zero_points: TensorLike | None = None,
    *,
    dtype: str,
    axis: int = 1,
) -> TensorHolder:
    """y = round(x / scales + zero_points), ties to even, clipped to the range of `dtype`. It divides, as in PyTorch.

    `dtype` is "torch.qint8", "torch.quint8", "torch.qint32", "torch.float8_e5m2" or "torch.float8_e4m3fn". `scales`
    and `zero_points` hold one number, or a vector along `axis`, or broadcast to x. NaN gives the integer 0.
    """
    return _cast(TensorHolder, _call(_prototype("Quantize"), (x, scales, zero_points), {"dtype": dtype, "axis": axis}))


def TransQuantParamV2(scale: TensorLike, offset: TensorLike | None = None, *, round_mode: int = 0) -> TensorHolder:
    """Pack each scale, and its offset, into the 64-bit word that a board's matrix unit takes.

    Bits 13 to 31 hold the top 19 bits of the float32 scale: cut off with `round_mode` 0, or rounded to the nearest
    even with 1. Bits 37 to 45 hold the offset, rounded and clipped to -256 to 255. Bit 46 is set.
    """
    return _cast(TensorHolder, _call(_prototype("TransQuantParamV2"), (scale, offset), {"round_mode": round_mode}))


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

    `antiquant_scale` and `antiquant_offset` hold one number or one per column. With `antiquant_group_size` g they are
    [ceil(k / g), n], transposed along with the weight, with a row for each g rows of it. An int32 weight holds eight
    4-bit numbers in each element of its last axis, lowest bits first. With `quant_scale` the result is the int8
    round(y * quant_scale) + round(quant_offset). A 64-bit scale is packed as by `TransQuantParamV2`. An empty vector
    stands for an absent input. `inner_precise` only trades a board's precision for speed.

    - An A2 takes 2 axes, scales in the dtype of x, and groups of a multiple of 32 rows, fewer than k.
    """
    return _cast(TensorHolder, _call(_prototype("WeightQuantBatchMatmulV2"), (x, weight, antiquant_scale, antiquant_offset, quant_scale, quant_offset, bias), {"transpose_x": transpose_x, "transpose_weight": transpose_weight, "antiquant_group_size": antiquant_group_size, "dtype": dtype, "inner_precise": inner_precise}))

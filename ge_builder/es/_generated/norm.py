# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `norm`."""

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


@_several_outputs
class AddRmsNormOutput(_NamedTuple):
    """The outputs of `AddRmsNorm`."""

    y: TensorHolder
    rstd: TensorHolder
    x: TensorHolder


def AddRmsNorm(x1: TensorLike, x2: TensorLike, gamma: TensorLike, *, epsilon: float = 1e-06) -> AddRmsNormOutput:
    """x = x1 + x2, the next residual; y and rstd are RmsNorm(x, gamma).

    Half-precision values stay in float32 until the end. A2 and A3 chips round in between, and differ by a few ulps.

    - Warns of a gamma that has not the dtype of the rows.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - Warns of more than 8 axes.
    """
    return AddRmsNormOutput(*_call(_prototype("AddRmsNorm"), (x1, x2, gamma), {"epsilon": epsilon}))


@_several_outputs
class AddRmsNormCastOutput(_NamedTuple):
    """The outputs of `AddRmsNormCast`."""

    y1: TensorHolder
    y2: TensorHolder
    rstd: TensorHolder
    x: TensorHolder


def AddRmsNormCast(
    x1: TensorLike,
    x2: TensorLike,
    gamma: TensorLike,
    *,
    epsilon: float = 1e-06,
) -> AddRmsNormCastOutput:
    """AddRmsNorm, whose y is `y2`; `y1` is y2 converted to float32, as on an A2.

    - Warns of a gamma that has not the dtype of the rows.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - Warns of more than 8 axes.
    """
    return AddRmsNormCastOutput(*_call(_prototype("AddRmsNormCast"), (x1, x2, gamma), {"epsilon": epsilon}))


@_several_outputs
class AddRmsNormDynamicQuantOutput(_NamedTuple):
    """The outputs of `AddRmsNormDynamicQuant`."""

    y1: TensorHolder
    y2: TensorHolder
    x: TensorHolder
    scale1: TensorHolder
    scale2: TensorHolder


def AddRmsNormDynamicQuant(
    x1: TensorLike,
    x2: TensorLike,
    gamma: TensorLike,
    smooth_scale1: TensorLike | None = None,
    smooth_scale2: TensorLike | None = None,
    beta: TensorLike | None = None,
    *,
    epsilon: float = 1e-06,
    output_mask: _Sequence[bool] = [],
    dst_type: int = 2,
) -> AddRmsNormDynamicQuantOutput:
    """x = x1 + x2; t = RmsNorm(x, gamma) + beta; y1 and scale1 are DynamicQuant(t, smooth_scale1), and y2 likewise.

    `output_mask` says which of the two are computed. Without it the first is, and the second if it has a smooth scale.
    The outputs of the other hold one 0.

    - Warns of float32 rows, of a float8 `dst_type`, which an A2 lacks, and of a gamma of another dtype.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - Warns of more than 8 axes.
    """
    return AddRmsNormDynamicQuantOutput(*_call(_prototype("AddRmsNormDynamicQuant"), (x1, x2, gamma, smooth_scale1, smooth_scale2, beta), {"epsilon": epsilon, "output_mask": output_mask, "dst_type": dst_type}))


@_several_outputs
class AddRmsNormQuantOutput(_NamedTuple):
    """The outputs of `AddRmsNormQuant`."""

    y1: TensorHolder
    y2: TensorHolder
    x: TensorHolder


def AddRmsNormQuant(
    x1: TensorLike,
    x2: TensorLike,
    gamma: TensorLike,
    scales1: TensorLike,
    scales2: TensorLike | None = None,
    zero_points1: TensorLike | None = None,
    zero_points2: TensorLike | None = None,
    beta: TensorLike | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-06,
    div_mode: bool = True,
    dst_type: int = 2,
) -> AddRmsNormQuantOutput:
    """x = x1 + x2; t = RmsNorm(x, gamma) + beta; y1 = round(t / scales1 + zero_points1), and y2 likewise.

    Without `div_mode` the scales multiply. They and the zero points broadcast to gamma's shape, and `axis` has no
    effect. Integers are rounded half to even and clipped. Without `scales2`, y2 holds one 0.

    - Warns of float32 rows, of a float8 `dst_type`, which an A2 lacks, and of a gamma of another dtype.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - Warns of more than 8 axes.
    """
    return AddRmsNormQuantOutput(*_call(_prototype("AddRmsNormQuant"), (x1, x2, gamma, scales1, scales2, zero_points1, zero_points2, beta), {"axis": axis, "epsilon": epsilon, "div_mode": div_mode, "dst_type": dst_type}))


def BNInfer(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    *,
    epsilon: float,
) -> TensorHolder:
    """y = (x - mean) / sqrt(variance + epsilon) * scale + offset, for each channel.

    The channels are axis 1 of x, or the last if its format tag says so.
    """
    return _cast(TensorHolder, _call(_prototype("BNInfer"), (x, scale, offset, mean, variance), {"epsilon": epsilon}))


@_several_outputs
class BatchNormOutput(_NamedTuple):
    """The outputs of `BatchNorm`."""

    y: TensorHolder
    batch_mean: TensorHolder
    batch_variance: TensorHolder
    reserve_space_1: TensorHolder
    reserve_space_2: TensorHolder
    reserve_space_3: TensorHolder


def BatchNorm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    *,
    epsilon: float = 0.0001,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> BatchNormOutput:
    """y = (x - mean) / sqrt(variance + epsilon) * scale + offset, for each channel.

    With `is_training`, the default, mean and the biased variance are those of the batch; otherwise they are the inputs.
    In inference `batch_mean` and `reserve_space_1` repeat mean, and `batch_variance` and `reserve_space_2` variance.

    In training `batch_mean` and `batch_variance` are input * (1 - exponential_avg_factor) + batch * that factor, with
    the batch's unbiased variance; an absent mean counts as 0 and an absent variance as 1. `reserve_space_1` is the
    batch's mean and `reserve_space_2` its 1 / sqrt(variance + epsilon). `reserve_space_3` is always [0].

    - Warns of an x that has not the 4 or 5 axes of `data_format`.
    """
    return BatchNormOutput(*_call(_prototype("BatchNorm"), (x, scale, offset, mean, variance), {"epsilon": epsilon, "data_format": data_format, "is_training": is_training, "exponential_avg_factor": exponential_avg_factor}))


@_several_outputs
class BatchNormV3Output(_NamedTuple):
    """The outputs of `BatchNormV3`."""

    y: TensorHolder
    ref_running_mean: TensorHolder
    ref_running_var: TensorHolder
    save_mean: TensorHolder
    save_rstd: TensorHolder


def BatchNormV3(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    *,
    epsilon: float = 1e-05,
    momentum: float = 0.1,
    is_training: bool = True,
) -> BatchNormV3Output:
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias, for each channel: `torch.native_batch_norm`.

    With `is_training`, the default, mean and the biased variance are the batch's, and `running_mean` and `running_var`
    move in place by `momentum` toward that mean and the unbiased variance. Otherwise those two are used, and stay.
    `save_mean` is the mean that was used. Despite its name `save_rstd` is the variance, as on A2 and A3 chips; Ascend
    950 gives 1 / sqrt(variance + epsilon). A board writes these two only in training. The channels are axis 1 of x, or
    the last if its format tag says so.

    - Warns unless x has 4 or 5 axes, with the channels along axis 1.
    """
    return BatchNormV3Output(*_call(_prototype("BatchNormV3"), (x, weight, bias, running_mean, running_var), {"epsilon": epsilon, "momentum": momentum, "is_training": is_training}))


@_several_outputs
class GemmaRmsNormOutput(_NamedTuple):
    """The outputs of `GemmaRmsNorm`."""

    y: TensorHolder
    rstd: TensorHolder


def GemmaRmsNorm(x: TensorLike, gamma: TensorLike, *, epsilon: float = 1e-06) -> GemmaRmsNormOutput:
    """RmsNorm with 1 + gamma in place of gamma.

    - Warns of a gamma that has not the dtype of the rows.
    - Warns of more than 8 axes.
    """
    return GemmaRmsNormOutput(*_call(_prototype("GemmaRmsNorm"), (x, gamma), {"epsilon": epsilon}))


@_several_outputs
class GroupNormOutput(_NamedTuple):
    """The outputs of `GroupNorm`."""

    y: TensorHolder
    mean: TensorHolder
    variance: TensorHolder


def GroupNorm(
    x: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    *,
    num_groups: int,
    data_format: str = "NCHW",
    eps: float = 0.0001,
    is_training: bool = True,
) -> GroupNormOutput:
    """y = (x - mean) / sqrt(variance + eps) * gamma + beta, for x of shape [N, C, ...] and a gamma and beta of [C].

    `mean` and the biased `variance` are those of each of `num_groups` runs of channels, with the shape
    [N, num_groups]. As on a board, `data_format` and `is_training` change nothing.

    - Warns when gamma or beta has another dtype than x.
    """
    return GroupNormOutput(*_call(_prototype("GroupNorm"), (x, gamma, beta), {"num_groups": num_groups, "data_format": data_format, "eps": eps, "is_training": is_training}))


@_several_outputs
class GroupNormSiluOutput(_NamedTuple):
    """The outputs of `GroupNormSilu`."""

    y: TensorHolder
    mean: TensorHolder
    rstd: TensorHolder


def GroupNormSilu(
    x: TensorLike,
    gamma: TensorLike | None = None,
    beta: TensorLike | None = None,
    *,
    num_groups: int,
    eps: float = 1e-05,
    activate_silu: bool = True,
) -> GroupNormSiluOutput:
    """y = z * sigmoid(z), or z itself without `activate_silu`, where z is GroupNorm's y.

    gamma and beta are 1 and 0 when left out. `mean` and rstd = 1 / sqrt(variance + eps) are [N, num_groups].

    - Warns when gamma or beta has another dtype than x.
    """
    return GroupNormSiluOutput(*_call(_prototype("GroupNormSilu"), (x, gamma, beta), {"num_groups": num_groups, "eps": eps, "activate_silu": activate_silu}))


@_several_outputs
class GroupNormV2Output(_NamedTuple):
    """The outputs of `GroupNormV2`."""

    y: TensorHolder
    mean: TensorHolder
    rstd: TensorHolder


def GroupNormV2(
    x: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    *,
    num_groups: int,
    data_format: str = "NHWC",
    eps: float = 1e-05,
    is_training: bool = True,
) -> GroupNormV2Output:
    """y as in GroupNorm. `mean` and rstd = 1 / sqrt(variance + eps) are vectors of N * num_groups elements.

    - Warns when gamma or beta has another dtype than x.
    """
    return GroupNormV2Output(*_call(_prototype("GroupNormV2"), (x, gamma, beta), {"num_groups": num_groups, "data_format": data_format, "eps": eps, "is_training": is_training}))


@_several_outputs
class InplaceAddRmsNormOutput(_NamedTuple):
    """The outputs of `InplaceAddRmsNorm`."""

    ref_x1: TensorHolder
    rstd: TensorHolder
    ref_x2: TensorHolder


def InplaceAddRmsNorm(
    x1: TensorLike,
    x2: TensorLike,
    gamma: TensorLike,
    *,
    epsilon: float = 1e-06,
) -> InplaceAddRmsNormOutput:
    """AddRmsNorm in place: x2 becomes the sum, and x1 its norm.

    - Warns of a gamma that has not the dtype of the rows.
    - Warns of more than 8 axes.
    """
    return InplaceAddRmsNormOutput(*_call(_prototype("InplaceAddRmsNorm"), (x1, x2, gamma), {"epsilon": epsilon}))


@_several_outputs
class LayerNormOutput(_NamedTuple):
    """The outputs of `LayerNorm`."""

    y: TensorHolder
    mean: TensorHolder
    variance: TensorHolder


def LayerNorm(
    x: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    *,
    begin_norm_axis: int = 0,
    begin_params_axis: int = 0,
    epsilon: float = 1e-07,
) -> LayerNormOutput:
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, over all axes from `begin_norm_axis`.

    The default, 0, normalises the whole tensor; pass -1 for the last axis. `mean` and the biased `variance` keep those
    axes with size 1, and are float32 if gamma is. gamma and beta have the shape of x's last axes.

    - Warns of gamma and beta that differ in dtype or shape, or whose dtype is neither x's nor float32.
    """
    return LayerNormOutput(*_call(_prototype("LayerNorm"), (x, gamma, beta), {"begin_norm_axis": begin_norm_axis, "begin_params_axis": begin_params_axis, "epsilon": epsilon}))


@_several_outputs
class LayerNormV4Output(_NamedTuple):
    """The outputs of `LayerNormV4`."""

    y: TensorHolder
    mean: TensorHolder
    rstd: TensorHolder


def LayerNormV4(
    x: TensorLike,
    normalized_shape: TensorLike,
    gamma: TensorLike | None = None,
    beta: TensorLike | None = None,
    *,
    epsilon: float = 1e-05,
) -> LayerNormV4Output:
    """y = (x - mean) * rstd * gamma + beta over the last axes of x, whose sizes `normalized_shape` lists.

    rstd = 1 / sqrt(variance + epsilon), with the biased variance. `mean` and `rstd` are float32 and keep those axes
    with size 1. gamma and beta have the shape `normalized_shape`, and are 1 and 0 when left out.
    """
    return LayerNormV4Output(*_call(_prototype("LayerNormV4"), (x, normalized_shape, gamma, beta), {"epsilon": epsilon}))


@_several_outputs
class RmsNormOutput(_NamedTuple):
    """The outputs of `RmsNorm`."""

    y: TensorHolder
    rstd: TensorHolder


def RmsNorm(x: TensorLike, gamma: TensorLike, *, epsilon: float = 1e-06) -> RmsNormOutput:
    """rstd = 1 / sqrt(mean(x * x) + epsilon) over gamma's axes, the last of x; y = x * rstd * gamma.

    `rstd` is float32 and keeps those axes with size 1.

    - Warns of a gamma that has neither the dtype of x nor float32.
    - Warns of more than 8 axes.
    """
    return RmsNormOutput(*_call(_prototype("RmsNorm"), (x, gamma), {"epsilon": epsilon}))

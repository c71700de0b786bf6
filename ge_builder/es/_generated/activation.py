# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `activation`."""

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


def ClippedSwiglu(
    x: TensorLike,
    group_index: TensorLike | None = None,
    *,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
    clamp_mode: int = 0,
) -> TensorHolder:
    """y = a * sigmoid(alpha * a) * (b + bias), where a is at most `limit` and b lies within ±`limit`, as in GPT-OSS.

    The axes from `dim` on count as one row. a and b are its even and odd elements with `interleaved`, or else its
    halves. With `clamp_mode` 1, y = min(silu(a), limit) * b. Only the first sum(group_index) rows are computed.

    - An A2 ignores `clamp_mode`, and takes at most 8192 groups.
    """
    return _cast(TensorHolder, _call(_prototype("ClippedSwiglu"), (x, group_index), {"dim": dim, "alpha": alpha, "limit": limit, "bias": bias, "interleaved": interleaved, "clamp_mode": clamp_mode}))


def Elu(x: TensorHolder, *, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> TensorHolder:
    """y = scale * x where x > 0, and scale * alpha * (exp(input_scale * x) - 1) elsewhere.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Elu"), (x,), {"alpha": alpha, "scale": scale, "input_scale": input_scale}))


def FastGelu(x: TensorHolder) -> TensorHolder:
    """y = x * sigmoid(1.702 * x).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("FastGelu"), (x,), {}))


def GLU(x: TensorHolder, *, dim: int = -1) -> TensorHolder:
    """y = a * sigmoid(b), where a and b are the first and the second half of x along `dim`."""
    return _cast(TensorHolder, _call(_prototype("GLU"), (x,), {"dim": dim}))


@_several_outputs
class GeGluV2Output(_NamedTuple):
    """The outputs of `GeGluV2`."""

    y: TensorHolder
    gelu: TensorHolder


def GeGluV2(x: TensorHolder, *, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> GeGluV2Output:
    """gelu = Gelu(b) and y = a * gelu, where a and b are the first and the second half of x along `dim`.

    `activate_left` swaps the halves. `approximate` is 1 for Gelu's tanh form, and 0 for the exact one.
    """
    return GeGluV2Output(*_call(_prototype("GeGluV2"), (x,), {"dim": dim, "approximate": approximate, "activate_left": activate_left}))


def Gelu(x: TensorHolder) -> TensorHolder:
    """y = 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))): the tanh form, unlike PyTorch's default.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Gelu"), (x,), {}))


def GeluV2(x: TensorHolder, *, approximate: str = "none") -> TensorHolder:
    """y = 0.5 * x * (1 + erf(x / sqrt(2))); with `approximate="tanh"`, the same as Gelu.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("GeluV2"), (x,), {"approximate": approximate}))


def HardSigmoid(input_x: TensorHolder, *, alpha: float = 0.16666666, beta: float = 0.5) -> TensorHolder:
    """output_y = min(max(alpha * input_x + beta, 0), 1). An integer result is truncated.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("HardSigmoid"), (input_x,), {"alpha": alpha, "beta": beta}))


def HardSwish(x: TensorHolder) -> TensorHolder:
    """y = x * min(max(x / 6 + 0.5, 0), 1).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("HardSwish"), (x,), {}))


def LeakyRelu(x: TensorHolder, *, negative_slope: float = 0.0) -> TensorHolder:
    """y = x where x > 0, and negative_slope * x elsewhere. The slope is 0 by default, unlike PyTorch's.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("LeakyRelu"), (x,), {"negative_slope": negative_slope}))


def LogSigmoid(x: TensorHolder) -> TensorHolder:
    """y = log(1 / (1 + exp(-x))), with no overflow.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("LogSigmoid"), (x,), {}))


def LogSoftmaxV2(logits: TensorHolder, *, axes: _Ints = [-1]) -> TensorHolder:
    """logsoftmax = logits - log(sum(exp(logits))), summed over all of `axes` together.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("LogSoftmaxV2"), (logits,), {"axes": axes}))


def Mish(x: TensorHolder) -> TensorHolder:
    """y = x * tanh(log(1 + exp(x))).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Mish"), (x,), {}))


def PRelu(x: TensorLike, weight: TensorLike) -> TensorHolder:
    """y = x where x > 0, and weight * x elsewhere.

    A vector `weight` holds one slope, or one for each channel: along axis 1, or the last if x's format tag says so.
    A weight of another rank broadcasts with x.
    """
    return _cast(TensorHolder, _call(_prototype("PRelu"), (x, weight), {}))


def Relu(x: TensorHolder) -> TensorHolder:
    """y = max(x, 0).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Relu"), (x,), {}))


def Sigmoid(x: TensorHolder) -> TensorHolder:
    """y = 1 / (1 + exp(-x)).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Sigmoid"), (x,), {}))


def SoftmaxV2(x: TensorHolder, *, axes: _Ints = [-1], half_to_float: bool = False) -> TensorHolder:
    """y = exp(x) / sum(exp(x)), summed over all of `axes` together. With `half_to_float`, float16 gives float32.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("SoftmaxV2"), (x,), {"axes": axes, "half_to_float": half_to_float}))


def SwiGlu(x: TensorHolder, *, dim: int = -1) -> TensorHolder:
    """y = a * sigmoid(a) * b, where a and b are the first and the second half of x along `dim`."""
    return _cast(TensorHolder, _call(_prototype("SwiGlu"), (x,), {"dim": dim}))


def Swish(x: TensorHolder, *, scale: float = 1.0) -> TensorHolder:
    """y = x * sigmoid(scale * x); SiLU by default.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Swish"), (x,), {"scale": scale}))


def Tanh(x: TensorHolder) -> TensorHolder:
    """y = tanh(x).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Tanh"), (x,), {}))


def ThresholdV2(x: TensorLike, threshold: TensorLike, value: TensorLike | None = None) -> TensorHolder:
    """y = x where x > threshold, and `value` (or 0) elsewhere, also for NaN. Both hold one number, in x's dtype."""
    return _cast(TensorHolder, _call(_prototype("ThresholdV2"), (x, threshold, value), {}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `activation`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


def FastGelu(x: TensorHolder) -> TensorHolder:
    """y = x * sigmoid(1.702 * x).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("FastGelu"), (x,), {}))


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


def LeakyRelu(x: TensorHolder, *, negative_slope: float = 0.0) -> TensorHolder:
    """y = x where x > 0, and negative_slope * x elsewhere. The slope is 0 by default, unlike PyTorch's."""
    return _cast(TensorHolder, _call(_prototype("LeakyRelu"), (x,), {"negative_slope": negative_slope}))


def LogSoftmaxV2(logits: TensorHolder, *, axes: _Ints = [-1]) -> TensorHolder:
    """logsoftmax = logits - log(sum(exp(logits))), summed over all of `axes` together.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("LogSoftmaxV2"), (logits,), {"axes": axes}))


def Relu(x: TensorHolder) -> TensorHolder:
    """y = max(x, 0).

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Relu"), (x,), {}))


def Sigmoid(x: TensorHolder) -> TensorHolder:
    """y = 1 / (1 + exp(-x))."""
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
    """y = tanh(x)."""
    return _cast(TensorHolder, _call(_prototype("Tanh"), (x,), {}))

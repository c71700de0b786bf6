# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `norm`."""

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


class RmsNormOutput(_NamedTuple):
    """The outputs of `RmsNorm`."""

    y: TensorHolder
    rstd: TensorHolder


def RmsNorm(x: TensorLike, gamma: TensorLike, *, epsilon: float = 1e-06) -> RmsNormOutput:
    """rstd = 1 / sqrt(mean(x * x) + epsilon) over gamma's axes, the last of x; y = x * rstd * gamma."""
    return RmsNormOutput(*_call(_prototype("RmsNorm"), (x, gamma), {"epsilon": epsilon}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `creation`."""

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


def Empty(shape: TensorHolder, *, dtype: int = 3, init: bool = False) -> TensorHolder:
    """y = a tensor of `shape` and `dtype`. It holds zeros here, and on a board only with `init`."""
    return _cast(TensorHolder, _call(_prototype("Empty"), (shape,), {"dtype": dtype, "init": init}))


def Fill(dims: TensorLike, value: TensorLike) -> TensorHolder:
    """y = a tensor of shape `dims` whose every element is the scalar `value`."""
    return _cast(TensorHolder, _call(_prototype("Fill"), (dims, value), {}))


def LinSpace(start: TensorLike, stop: TensorLike, num: TensorLike) -> TensorHolder:
    """output = `num` evenly spaced numbers from `start` to `stop`, both included, in start's dtype.

    One number is `start`. Integers are truncated toward zero, as in PyTorch.
    """
    return _cast(TensorHolder, _call(_prototype("LinSpace"), (start, stop, num), {}))


def OneHot(
    x: TensorLike,
    depth: TensorLike,
    on_value: TensorLike,
    off_value: TensorLike,
    *,
    axis: int = -1,
) -> TensorHolder:
    """y[..., k, ...] = on_value where x[...] == k, else off_value, for k below `depth` along the new axis `axis`.

    As in TensorFlow, an index outside that range gives only `off_value`. Of `depth` and the two values, only the
    first element counts.

    - Warns of an `axis` below -1, which counts from the end here.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("OneHot"), (x, depth, on_value, off_value), {"axis": axis}))


def OnesLike(x: TensorHolder) -> TensorHolder:
    """y = a tensor of x's shape and dtype whose every element is 1."""
    return _cast(TensorHolder, _call(_prototype("OnesLike"), (x,), {}))


def Range(start: TensorLike, limit: TensorLike, delta: TensorLike, *, is_closed: bool = False) -> TensorHolder:
    """y = start, start + delta, ... up to `limit`, which is included only with `is_closed`.

    Operands of several dtypes give float32, as in GE, unless all are integers: those promote as in Add.

    - Warns of a `delta` that leads away from the limit, which gives an empty vector here.
    - Warns of integer tensors of two dtypes, for which GE infers float32.
    """
    return _cast(TensorHolder, _call(_prototype("Range"), (start, limit, delta), {"is_closed": is_closed}))


def Tril(x: TensorHolder, *, diagonal: int = 0) -> TensorHolder:
    """y[..., i, j] = x[..., i, j] where j - i <= diagonal, and 0 elsewhere.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Tril"), (x,), {"diagonal": diagonal}))


def Triu(x: TensorHolder, *, diagonal: int = 0) -> TensorHolder:
    """y[..., i, j] = x[..., i, j] where j - i >= diagonal, and 0 elsewhere.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Triu"), (x,), {"diagonal": diagonal}))


def ZerosLike(x: TensorHolder) -> TensorHolder:
    """y = a tensor of x's shape and dtype whose every element is 0."""
    return _cast(TensorHolder, _call(_prototype("ZerosLike"), (x,), {}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `reduction`."""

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


def ArgMaxV2(x: TensorLike, dimension: TensorLike, *, dtype: DataType = DataType.DT_INT64) -> TensorHolder:
    """y = the index of the greatest element along `dimension`, which is dropped.

    The first of equal elements wins, and NaN counts as the greatest.
    """
    return _cast(TensorHolder, _call(_prototype("ArgMaxV2"), (x, dimension), {"dtype": dtype}))


@_several_outputs
class ArgMaxWithValueOutput(_NamedTuple):
    """The outputs of `ArgMaxWithValue`."""

    indice: TensorHolder
    values: TensorHolder


def ArgMaxWithValue(
    x: TensorHolder,
    *,
    dimension: int,
    keep_dims: bool = False,
    indice_dtype: DataType = DataType.DT_INT32,
) -> ArgMaxWithValueOutput:
    """indice, values = the place and the value of the greatest element along `dimension`.

    The axis is dropped, or kept as 1 with `keep_dims`. The first of equal elements wins, and so does a NaN.
    """
    return ArgMaxWithValueOutput(*_call(_prototype("ArgMaxWithValue"), (x,), {"dimension": dimension, "keep_dims": keep_dims, "indice_dtype": indice_dtype}))


def ArgMin(x: TensorLike, dimension: TensorLike, *, dtype: DataType = DataType.DT_INT64) -> TensorHolder:
    """y = the index of the least element along `dimension`, which is dropped.

    The first of equal elements wins, and so does a NaN.
    """
    return _cast(TensorHolder, _call(_prototype("ArgMin"), (x, dimension), {"dtype": dtype}))


@_several_outputs
class ArgMinWithValueOutput(_NamedTuple):
    """The outputs of `ArgMinWithValue`."""

    indice: TensorHolder
    values: TensorHolder


def ArgMinWithValue(
    x: TensorHolder,
    *,
    dimension: int,
    keep_dims: bool = False,
    indice_dtype: DataType = DataType.DT_INT32,
) -> ArgMinWithValueOutput:
    """indice, values = the place and the value of the least element along `dimension`.

    The axis is dropped, or kept as 1 with `keep_dims`. The first of equal elements wins, and so does a NaN.
    """
    return ArgMinWithValueOutput(*_call(_prototype("ArgMinWithValue"), (x,), {"dimension": dimension, "keep_dims": keep_dims, "indice_dtype": indice_dtype}))


def Cumsum(x: TensorLike, axis: TensorLike, *, exclusive: bool = False, reverse: bool = False) -> TensorHolder:
    """y[i] = x[0] + ... + x[i] along `axis`. `exclusive` leaves out x[i], and `reverse` adds from the other end.

    Half precision accumulates in float32, and integers wrap around.
    """
    return _cast(TensorHolder, _call(_prototype("Cumsum"), (x, axis), {"exclusive": exclusive, "reverse": reverse}))


def LpNormV2(
    x: TensorHolder,
    *,
    p: float = 2.0,
    axes: _Ints = [],
    keepdim: bool = False,
    epsilon: float = 1e-12,
) -> TensorHolder:
    """y = max(sum(|x| ** p) ** (1 / p), epsilon) over `axes`, or over everything if there are none.

    As in `torch.linalg.vector_norm`, a `p` of 0 counts the elements that are not 0, infinity gives the greatest |x| and
    minus infinity the least. The axes are dropped, or kept as 1 with `keepdim`. For float16, an epsilon above 0 is at
    least 1e-7.
    """
    return _cast(TensorHolder, _call(_prototype("LpNormV2"), (x,), {"p": p, "axes": axes, "keepdim": keepdim, "epsilon": epsilon}))


def ReduceAll(x: TensorLike, axes: TensorLike, *, keep_dims: bool = False) -> TensorHolder:
    """y = whether every element of x over `axes` is true, or not zero.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceAll"), (x, axes), {"keep_dims": keep_dims}))


def ReduceAny(x: TensorLike, axes: TensorLike, *, keep_dims: bool = False) -> TensorHolder:
    """y = whether any element of x over `axes` is true, or not zero.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceAny"), (x, axes), {"keep_dims": keep_dims}))


def ReduceLogSumExp(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = False,
) -> TensorHolder:
    """y = log(sum(exp(x))) over `axes`, which are dropped, or kept as 1 with `keep_dims`.

    Empty `axes` reduce everything, or nothing with `noop_with_empty_axes`. Large elements don't overflow here; for a
    board, torchair subtracts the maximum first.

    - Warns when `noop_with_empty_axes` takes effect, since an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceLogSumExp"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def ReduceMax(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
) -> TensorHolder:
    """y = the greatest of x over `axes`: NaN if any element is, and the dtype's lowest if there is none.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing, or everything without
    `noop_with_empty_axes`, which warns because an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceMax"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def ReduceMean(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
) -> TensorHolder:
    """y = the mean of x over `axes`. Half precision accumulates in float32.

    The mean of integers is exact, then truncated. A board sums them in their own dtype, which may wrap around.
    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing, or everything without
    `noop_with_empty_axes`, which warns because an A2 ignores it.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceMean"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def ReduceMeanWithCast(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
    dtype: DataType = DataType.DT_UNDEFINED,
) -> TensorHolder:
    """y = ReduceMean of x converted to `dtype`, or of x itself if that is DT_UNDEFINED: `torch.mean(dtype=...)`."""
    return _cast(TensorHolder, _call(_prototype("ReduceMeanWithCast"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes, "dtype": dtype}))


def ReduceMin(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
) -> TensorHolder:
    """y = the least of x over `axes`: NaN if any element is, and the dtype's highest if there is none.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing, or everything without
    `noop_with_empty_axes`, which warns because an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceMin"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def ReduceProd(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
) -> TensorHolder:
    """y = the product of x over `axes`. Half precision accumulates in float32, and integers wrap around.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing, or everything without
    `noop_with_empty_axes`, which warns because an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceProd"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def ReduceProdD(x: TensorHolder, *, axes: _Ints, keep_dims: bool = False) -> TensorHolder:
    """y = the product of x over the attribute `axes`, as ReduceProd. Empty `axes` reduce nothing (a guess)."""
    return _cast(TensorHolder, _call(_prototype("ReduceProdD"), (x,), {"axes": axes, "keep_dims": keep_dims}))


@_several_outputs
class ReduceStdV2Output(_NamedTuple):
    """The outputs of `ReduceStdV2`."""

    std: TensorHolder
    mean: TensorHolder


def ReduceStdV2(
    x: TensorHolder,
    *,
    dim: _Ints = [],
    correction: int = 1,
    keepdim: bool = False,
    is_mean_out: bool = True,
) -> ReduceStdV2Output:
    """std = sqrt(sum((x - mean) ** 2) / (n - correction)) and the mean, over `dim` or everything: `torch.std_mean`.

    The axes are dropped, or kept as 1 with `keepdim`. Without `is_mean_out` a board does not write `mean`.
    """
    return ReduceStdV2Output(*_call(_prototype("ReduceStdV2"), (x,), {"dim": dim, "correction": correction, "keepdim": keepdim, "is_mean_out": is_mean_out}))


def ReduceStdWithMean(
    x: TensorLike,
    mean: TensorLike,
    *,
    dim: _Ints = [],
    unbiased: bool = True,
    keepdim: bool = False,
    invert: bool = False,
    epsilon: float = 0.001,
    correction: int = 1,
) -> TensorHolder:
    """y = sqrt(variance), where variance = sum((x - mean) ** 2) / (n - correction) over `dim` or everything.

    `mean` is given, and broadcasts to x. `correction` counts only with `unbiased`. With `invert`, y is
    1 / sqrt(variance + epsilon) (suggested). The axes are dropped, or kept as 1 with `keepdim`.

    - Warns unless mean has the shape of x.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceStdWithMean"), (x, mean), {"dim": dim, "unbiased": unbiased, "keepdim": keepdim, "invert": invert, "epsilon": epsilon, "correction": correction}))


def ReduceSum(
    x: TensorLike,
    axes: TensorLike,
    *,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = True,
) -> TensorHolder:
    """y = the sum of x over `axes`. Half precision accumulates in float32, and integers wrap around.

    Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing, or everything without
    `noop_with_empty_axes`, which warns because an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("ReduceSum"), (x, axes), {"keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


def SearchSorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    sorter: TensorLike | None = None,
    *,
    dtype: DataType = DataType.DT_INT64,
    right: bool = False,
) -> TensorHolder:
    """out = where each of `values` would go in the ascending last axis of `sorted_sequence`: `torch.searchsorted`.

    That is before equal elements, or after them with `right`. A vector serves all values; otherwise the two agree on
    every axis but the last. `sorter` holds the indices that sort a sequence which is not sorted.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("SearchSorted"), (sorted_sequence, values, sorter), {"dtype": dtype, "right": right}))


@_several_outputs
class SortOutput(_NamedTuple):
    """The outputs of `Sort`."""

    y1: TensorHolder
    y2: TensorHolder


def Sort(
    x: TensorHolder,
    *,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    y2_dtype: DataType = DataType.DT_INT32,
) -> SortOutput:
    """y1 = x sorted along `axis`, and y2 = where each element was, as `y2_dtype`. NaN counts as the greatest.

    Equal elements keep their order. Without `stable` a board may give them in any order; here it is the same.

    - Warns of more than 8 axes.
    """
    return SortOutput(*_call(_prototype("Sort"), (x,), {"axis": axis, "descending": descending, "stable": stable, "y2_dtype": y2_dtype}))


def SquareSumV1(
    x: TensorHolder,
    *,
    axis: _Ints,
    keep_dims: bool = False,
    noop_with_empty_axes: bool = False,
) -> TensorHolder:
    """y = the sum of x * x over the axes `axis`, which are dropped, or kept as 1 with `keep_dims`.

    An empty `axis` reduces everything, or nothing with `noop_with_empty_axes`.

    - Warns when `noop_with_empty_axes` takes effect, since an A2 ignores it.
    """
    return _cast(TensorHolder, _call(_prototype("SquareSumV1"), (x,), {"axis": axis, "keep_dims": keep_dims, "noop_with_empty_axes": noop_with_empty_axes}))


@_several_outputs
class TopKOutput(_NamedTuple):
    """The outputs of `TopK`."""

    values: TensorHolder
    indices: TensorHolder


def TopK(x: TensorLike, k: TensorLike, *, sorted: bool = True, largest: bool = True, dim: int = -1) -> TopKOutput:
    """values, indices = the k greatest elements along `dim`, or the least without `largest`, best first.

    Equal elements come lowest index first, and NaN counts as the greatest. With `sorted=False` a board
    may give any order; here it is the same.

    - Warns of more than 8 axes.
    """
    return TopKOutput(*_call(_prototype("TopK"), (x, k), {"sorted": sorted, "largest": largest, "dim": dim}))


@_several_outputs
class TopKV2Output(_NamedTuple):
    """The outputs of `TopKV2`."""

    values: TensorHolder
    indices: TensorHolder


def TopKV2(
    x: TensorLike,
    k: TensorLike,
    *,
    sorted: bool = True,
    dim: int = -1,
    largest: bool = True,
    indices_dtype: int = 3,
) -> TopKV2Output:
    """values, indices = as TopK, with `indices` of `indices_dtype`.

    Equal elements come lowest index first, as in TopK (a guess).

    - Warns of a scalar x.
    - Warns of more than 8 axes.
    """
    return TopKV2Output(*_call(_prototype("TopKV2"), (x, k), {"sorted": sorted, "dim": dim, "largest": largest, "indices_dtype": indices_dtype}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `index`."""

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
class EmbeddingBagOutput(_NamedTuple):
    """The outputs of `EmbeddingBag`."""

    y: TensorHolder
    offset2bag: TensorHolder
    bag_size: TensorHolder
    max_indices: TensorHolder


def EmbeddingBag(
    weight: TensorLike,
    indices: TensorLike,
    offsets: TensorLike | None = None,
    per_sample_weights: TensorLike | None = None,
    *,
    mode: str = "mean",
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> EmbeddingBagOutput:
    """y[b] = the "sum", "mean" or "max" of the rows weight[indices[i]] of bag b, or 0 if it has none: `embedding_bag`.

    Bag b starts at offsets[b] of the vector `indices`, and `include_last_offset` says that a last offset ends the last
    bag. Each row of a matrix of indices is a bag, whatever `offsets` holds. An index equal to `padding_idx` is left
    out. A sum may weigh its rows by `per_sample_weights`. `scale_grad_by_freq` and `sparse` concern only gradients.

    As on A2 chips, `offset2bag` is each index's bag and `bag_size` counts a bag's rows, but is 0 for "sum". For "max",
    `max_indices` is the row that each element of y came from; otherwise it holds a zero for each bag.

    - Warns of a matrix of indices, which only Ascend 950 takes.
    """
    return EmbeddingBagOutput(*_call(_prototype("EmbeddingBag"), (weight, indices, offsets, per_sample_weights), {"mode": mode, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse, "include_last_offset": include_last_offset, "padding_idx": padding_idx}))


def Gather(
    x: TensorLike,
    indices: TensorLike,
    *,
    validate_indices: bool = True,
    batch_dims: int = 0,
    is_preprocessed: bool = False,
    negative_index_support: bool = False,
) -> TensorHolder:
    """y[b..., i..., r...] = x[b..., indices[b..., i...], r...], where b are the `batch_dims` leading axes.

    A negative index counts from the end with `negative_index_support`. Any other index out of range is an error,
    whatever `validate_indices` says.

    - `is_preprocessed` steers a board's cache, and does not change the result.
    - A scalar x counts as a vector of one element.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Gather"), (x, indices), {"validate_indices": validate_indices, "batch_dims": batch_dims, "is_preprocessed": is_preprocessed, "negative_index_support": negative_index_support}))


def GatherElements(x: TensorLike, index: TensorLike, *, dim: int = 0) -> TensorHolder:
    """y[i, j] = x[index[i, j], j] for dim=0, and so on: `torch.gather`. An index must not be negative.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("GatherElements"), (x, index), {"dim": dim}))


def GatherNd(x: TensorLike, indices: TensorLike, *, negative_index_support: bool = False) -> TensorHolder:
    """y[i...] = x[tuple(indices[i...])]: the last axis of `indices` holds coordinates along x's leading axes.

    A negative index counts from the end with `negative_index_support`; any other index out of range is an error.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("GatherNd"), (x, indices), {"negative_index_support": negative_index_support}))


def GatherV2(
    x: TensorLike,
    indices: TensorLike,
    axis: TensorLike,
    *,
    batch_dims: int = 0,
    is_preprocessed: bool = False,
    negative_index_support: bool = False,
) -> TensorHolder:
    """y[a..., i..., r...] = x[a..., indices[i...], r...], where a are the axes before `axis`.

    The `batch_dims` leading axes are shared by x and indices, as in TensorFlow. A negative index counts from the end
    with `negative_index_support`; any other index out of range is an error.

    - `is_preprocessed` steers a board's cache, and does not change the result.
    - A scalar x counts as a vector of one element.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("GatherV2"), (x, indices, axis), {"batch_dims": batch_dims, "is_preprocessed": is_preprocessed, "negative_index_support": negative_index_support}))


def IndexByTensor(x: TensorLike, indices: _Sequence[TensorLike], *, indices_mask: _Ints = []) -> TensorHolder:
    """y = x[indices[0], :, indices[1], ...], as in NumPy and PyTorch: `indices_mask` has a 1 for each indexed axis.

    The indices broadcast together. Their axes replace the indexed ones if those are adjacent, and come first if not.
    An empty mask indexes the leading axes (a guess). A negative index counts from the end.
    """
    return _cast(TensorHolder, _call(_prototype("IndexByTensor"), (x, indices), {"indices_mask": indices_mask}))


def InplaceIndexAdd(
    var: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    alpha: TensorLike | None = None,
    *,
    axis: int,
) -> TensorHolder:
    """var[..., indices[i], ...] += alpha * updates[..., i, ...] along `axis`, in place; returns `var`.

    This is `torch.index_add_`. Repeated indices add up, and none may be negative. `alpha` holds one number, and is 1
    when left out. It and `updates` are converted to var's dtype.
    """
    return _cast(TensorHolder, _call(_prototype("InplaceIndexAdd"), (var, indices, updates, alpha), {"axis": axis}))


def ScatterElements(
    data: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> TensorHolder:
    """y = data, with y[indices[i, j], j] = updates[i, j] for axis=0, and so on: ONNX's operator and `torch.scatter`.

    `reduction` "add" or "mul" combines an update with what is there; with "none" the last of repeated indices wins.
    A negative index counts from the end.

    - Updates of another dtype are converted, with a warning.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("ScatterElements"), (data, indices, updates), {"axis": axis, "reduction": reduction}))


def ScatterNdUpdate(
    var: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    *,
    use_locking: bool = False,
) -> TensorHolder:
    """var[tuple(indices[i...])] = updates[i...], in place; returns `var`.

    The last axis of `indices` holds coordinates along var's leading axes, none of them negative. The last of repeated
    indices wins, and `use_locking` changes nothing.

    - Updates of another dtype are converted, with a warning.
    - Warns when a repeated index is given different updates: a board keeps no order.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("ScatterNdUpdate"), (var, indices, updates), {"use_locking": use_locking}))


def ScatterUpdate(
    var: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    *,
    use_locking: bool = False,
) -> TensorHolder:
    """var[indices] = updates along the first axis, in place; returns `var`.

    `updates` has the shape of `var[indices]`, or is a scalar. An index must not be negative. The last of repeated
    indices wins, and `use_locking` changes nothing.

    - Updates of another dtype are converted, with a warning.
    - Warns when a repeated index is given different updates: a board keeps no order.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("ScatterUpdate"), (var, indices, updates), {"use_locking": use_locking}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `shape`."""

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


def AsStrided(x: TensorLike, size: TensorLike, stride: TensorLike, storage_offset: TensorLike) -> TensorHolder:
    """y[i, j, ...] = element storage_offset + i * stride[0] + j * stride[1] + ... of x, counted in row-major order.

    y has the shape `size`: this is `torch.as_strided`, as a copy. No size, stride or offset may be negative.
    """
    return _cast(TensorHolder, _call(_prototype("AsStrided"), (x, size, stride, storage_offset), {}))


def Bitcast(x: TensorHolder, *, type: DataType, keep_dim: bool = False) -> TensorHolder:
    """y = the bits of x read as `type`, with the least significant part first: `Tensor.view(dtype)`.

    A narrower type adds a last axis for the parts of each element, and a wider one uses up such an axis. With
    `keep_dim` the last axis grows or shrinks instead. Two int4 elements make one byte.
    """
    return _cast(TensorHolder, _call(_prototype("Bitcast"), (x,), {"type": type, "keep_dim": keep_dim}))


def BroadcastTo(x: TensorLike, shape: TensorLike) -> TensorHolder:
    """y = x repeated along its axes of size 1, and along new leading ones, until it has `shape`.

    A size of -1 keeps x's own, which is 1 for a new axis.
    """
    return _cast(TensorHolder, _call(_prototype("BroadcastTo"), (x, shape), {}))


def Concat(concat_dim: TensorLike, x: _Sequence[TensorLike], *, N: int = _Derived(1)) -> TensorHolder:
    """y = the tensors x joined along the existing axis `concat_dim`. A scalar counts as a vector of one element.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Concat"), (concat_dim, x), {"N": N}))


def ConcatV2(x: _Sequence[TensorLike], concat_dim: TensorLike, *, N: int = _Derived(1)) -> TensorHolder:
    """y = the tensors x joined along the existing axis `concat_dim`. A scalar counts as a vector of one element.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("ConcatV2"), (x, concat_dim), {"N": N}))


def Expand(x: TensorLike, shape: TensorLike) -> TensorHolder:
    """y = x broadcast with `shape`, which has at least as many axes. A size of 1 or -1 there keeps that of x."""
    return _cast(TensorHolder, _call(_prototype("Expand"), (x, shape), {}))


def ExpandDims(x: TensorLike, axis: TensorLike) -> TensorHolder:
    """y = x with a new axis of size 1 at `axis`, which counts the axes of y."""
    return _cast(TensorHolder, _call(_prototype("ExpandDims"), (x, axis), {}))


def Flatten(x: TensorHolder, *, axis: int = 1) -> TensorHolder:
    """y = x as a matrix: the axes before `axis` become the rows, and the others the columns."""
    return _cast(TensorHolder, _call(_prototype("Flatten"), (x,), {"axis": axis}))


def FlattenV2(x: TensorHolder, *, axis: int = 1, end_axis: int = -1) -> TensorHolder:
    """y = x with the axes from `axis` to `end_axis`, both included, made into one: `torch.flatten`."""
    return _cast(TensorHolder, _call(_prototype("FlattenV2"), (x,), {"axis": axis, "end_axis": end_axis}))


def MirrorPad(x: TensorLike, paddings: TensorLike, *, mode: str) -> TensorHolder:
    """y = x with paddings[i][0] mirrored elements before axis i and paddings[i][1] after it.

    `mode` "REFLECT" mirrors about the outermost element, and "SYMMETRIC" repeats that too.

    - Negative paddings can't run on the CPU.
    """
    return _cast(TensorHolder, _call(_prototype("MirrorPad"), (x, paddings), {"mode": mode}))


def Pack(x: _Sequence[TensorHolder], *, axis: int = 0, N: int = _Derived(1)) -> TensorHolder:
    """y = the tensors x, all of one shape, stacked along the new axis `axis`.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Pack"), (x,), {"axis": axis, "N": N}))


def Pad(x: TensorLike, paddings: TensorLike) -> TensorHolder:
    """y = x with paddings[i][0] zeros before axis i and paddings[i][1] after it. Negative amounts crop.

    - Warns of a scalar x, and of 8-bit and 4-bit floats, which an A2 does not pad.
    """
    return _cast(TensorHolder, _call(_prototype("Pad"), (x, paddings), {}))


def PadV3(
    x: TensorLike,
    paddings: TensorLike,
    constant_values: TensorLike | None = None,
    *,
    mode: str = "constant",
    paddings_contiguous: bool = True,
) -> TensorHolder:
    """y = x with `paddings` elements added before and after each axis, first axis first.

    `paddings` is [before 0, after 0, before 1, ...], flat or as pairs; without `paddings_contiguous` it is every
    "before", then every "after". `mode` says what is added, as in NumPy's `pad`: "constant" (`constant_values` in
    x's dtype, or zero), "reflect", "symmetric", "edge" or "circular". Negative amounts crop, after the padding.

    - Warns of a scalar x, and of 8-bit and 4-bit floats, which an A2 does not pad.
    - Warns of the modes "symmetric" and "circular", which an A2 lacks.
    """
    return _cast(TensorHolder, _call(_prototype("PadV3"), (x, paddings, constant_values), {"mode": mode, "paddings_contiguous": paddings_contiguous}))


def Permute(x: TensorHolder, *, order: _Ints = [0]) -> TensorHolder:
    """y = x with its axes reordered: axis i of y is axis order[i] of x. `order` names each axis once."""
    return _cast(TensorHolder, _call(_prototype("Permute"), (x,), {"order": order}))


def Reshape(x: TensorLike, shape: TensorLike, *, axis: int = 0, num_axes: int = -1) -> TensorHolder:
    """y = the elements of x, in row-major order, in `shape`.

    One size may be -1, for whatever is left. A 0 copies x's size at that index; it is a real 0 if x is empty and no
    size is -1 (a guess), or if the private attribute `allowzero` is 1. As in Caffe, only `num_axes` axes from
    `axis` are reshaped, and -1 means all the rest.
    """
    return _cast(TensorHolder, _call(_prototype("Reshape"), (x, shape), {"axis": axis, "num_axes": num_axes}))


def ReverseV2(x: TensorLike, axis: TensorLike) -> TensorHolder:
    """y = x with the order of its elements reversed along each of `axis`: `torch.flip`."""
    return _cast(TensorHolder, _call(_prototype("ReverseV2"), (x, axis), {}))


def Shape(x: TensorHolder, *, dtype: int = 3) -> TensorHolder:
    """y = the sizes of x, as a vector of `dtype`: int32 by default, or int64."""
    return _cast(TensorHolder, _call(_prototype("Shape"), (x,), {"dtype": dtype}))


def Slice(x: TensorLike, offsets: TensorLike, size: TensorLike) -> TensorHolder:
    """y = x[offsets[0] : offsets[0] + size[0], ...], which must lie inside x. A size of -1 runs to the end."""
    return _cast(TensorHolder, _call(_prototype("Slice"), (x, offsets, size), {}))


def Split(
    split_dim: TensorLike,
    x: TensorLike,
    y_num: int | None = None,
    *,
    num_split: int | None = None,
) -> list[TensorHolder]:
    """y = x cut into `num_split` equal parts along the axis `split_dim`."""
    return _cast(_Holders, _call(_prototype("Split"), (split_dim, x), {"num_split": num_split}, counts=(y_num,)))


def SplitV(
    x: TensorLike,
    size_splits: TensorLike,
    split_dim: TensorLike,
    y_num: int | None = None,
    *,
    num_split: int | None = None,
) -> list[TensorHolder]:
    """y = x cut along the axis `split_dim` into parts of `size_splits`, of which one may be -1, for the rest.

    - Warns of a size of 0.
    """
    return _cast(_Holders, _call(_prototype("SplitV"), (x, size_splits, split_dim), {"num_split": num_split}, counts=(y_num,)))


def Squeeze(x: TensorHolder, *, axis: _Ints = []) -> TensorHolder:
    """y = x without the axes `axis`, which must have size 1; by default without every axis of size 1."""
    return _cast(TensorHolder, _call(_prototype("Squeeze"), (x,), {"axis": axis}))


def StridedSlice(
    x: TensorLike,
    begin: TensorLike,
    end: TensorLike,
    strides: TensorLike,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> TensorHolder:
    """y = x[begin[0]:end[0]:strides[0], ...], as Python slices it; further axes are kept whole.

    Bit i of a mask changes entry i, and the first match wins: `ellipsis_mask` makes it `...`, `new_axis_mask` makes
    it `None`, `shrink_axis_mask` makes it the integer begin[i], and `begin_mask` and `end_mask` leave out a bound.
    Indexing a tensor, as in `x[1:, ..., 0]`, builds this operator.
    """
    return _cast(TensorHolder, _call(_prototype("StridedSlice"), (x, begin, end, strides), {"begin_mask": begin_mask, "end_mask": end_mask, "ellipsis_mask": ellipsis_mask, "new_axis_mask": new_axis_mask, "shrink_axis_mask": shrink_axis_mask}))


def StridedSliceV2(
    x: TensorLike,
    begin: TensorLike,
    end: TensorLike,
    axes: TensorLike | None = None,
    strides: TensorLike | None = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> TensorHolder:
    """y = x cut to begin[i]:end[i]:strides[i] along axes[i], as Python slices it: ONNX's Slice.

    `axes` are the leading ones by default, and `strides` are 1. Bit k of a mask speaks of axis k of x:
    `begin_mask` and `end_mask` leave out a bound, and `shrink_axis_mask` takes the one element at `begin`.

    - `ellipsis_mask`, `new_axis_mask` are refused on the CPU: its meaning beside `axes` is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("StridedSliceV2"), (x, begin, end, axes, strides), {"begin_mask": begin_mask, "end_mask": end_mask, "ellipsis_mask": ellipsis_mask, "new_axis_mask": new_axis_mask, "shrink_axis_mask": shrink_axis_mask}))


def TensorMove(x: TensorHolder) -> TensorHolder:
    """y = a copy of x, which an operator that writes in place may then change without touching x."""
    return _cast(TensorHolder, _call(_prototype("TensorMove"), (x,), {}))


def Tile(x: TensorLike, multiples: TensorLike) -> TensorHolder:
    """y = x repeated multiples[i] times along axis i. The shorter of the two gets leading 1s, as in NumPy.

    - Warns when `multiples` is shorter than x's shape, which GE's shape inference misreads.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Tile"), (x, multiples), {}))


def TransData(
    src: TensorHolder,
    *,
    src_format: str,
    dst_format: str,
    src_subformat: int = 0,
    dst_subformat: int = 0,
    groups: int = 1,
) -> TensorHolder:
    """dst = src in another memory layout.

    FRACTAL_NZ stores `[..., M, N]` as `[..., ceil(N / C0), ceil(M / 16), 16, C0]`, padded with zeros, and a vector
    as `[1, N]`. NC1HWC0 stores an image as `[N, ceil(C / C0), H, W, C0]`, and NDC1HWC0 a volume likewise.
    FRACTAL_Z stores a filter of `groups` groups as `[ceil(C / C0) * H * W, ceil(N / 16), 16, C0]`, and FRACTAL_Z_3D
    with D in front. FRACTAL_Z_C04 pads C to 4 and cuts H * W * 4 into blocks. C0 is 32 for one-byte dtypes, else 16.
    Plain formats (NCHW, NHWC, ...) are transposed into each other.

    The way back drops the padding, so it needs the logical shape: the one declared on dst with `set_shape`, else
    src's origin shape, else that of the TransData that made src. With none of these, the padding is kept, and a filter
    is refused. A FRACTAL_NZ src with under 4 axes is taken as row-major (a guess).

    - Other layouts are refused on the CPU, and so is a subformat other than `groups`.
    - The way back is refused if the logical shape has -1 on a padded axis: no input carries that size.
    """
    return _cast(TensorHolder, _call(_prototype("TransData"), (src,), {"src_format": src_format, "dst_format": dst_format, "src_subformat": src_subformat, "dst_subformat": dst_subformat, "groups": groups}))


def Transpose(x: TensorLike, perm: TensorLike) -> TensorHolder:
    """y = x with its axes reordered: axis i of y is axis perm[i] of x.

    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("Transpose"), (x, perm), {}))


def Unpack(x: TensorHolder, y_num: int | None = None, *, num: int | None = None, axis: int = 0) -> list[TensorHolder]:
    """y[i] = slice i of x along `axis`, which is dropped; `num` is that axis's size."""
    return _cast(_Holders, _call(_prototype("Unpack"), (x,), {"num": num, "axis": axis}, counts=(y_num,)))


def Unsqueeze(x: TensorHolder, *, axes: _Ints = []) -> TensorHolder:
    """y = x with a new axis of size 1 at each of `axes`, which count the axes of y."""
    return _cast(TensorHolder, _call(_prototype("Unsqueeze"), (x,), {"axes": axes}))


def ViewCopy(
    dst: TensorLike,
    dst_size: TensorLike,
    dst_stride: TensorLike,
    dst_storage_offset: TensorLike,
    src: TensorLike,
    src_size: TensorLike,
    src_stride: TensorLike,
    src_storage_offset: TensorLike,
) -> TensorHolder:
    """Copy a view of `src` to a view of `dst`, in place; returns `dst`.

    Each view is a size, a stride and a storage offset, as in AsStrided. The two have one size and one dtype.
    """
    return _cast(TensorHolder, _call(_prototype("ViewCopy"), (dst, dst_size, dst_stride, dst_storage_offset, src, src_size, src_stride, src_storage_offset), {}))

# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `conv_pool`."""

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


def AdaptiveAvgPool2d(x: TensorHolder, *, output_size: _Ints) -> TensorHolder:
    """y = x, [N, C, H, W] or [C, H, W], averaged to the H and W of `output_size`: `adaptive_avg_pool2d`.

    Element i of n is the mean from floor(i * size / n) to before ceil((i + 1) * size / n).
    """
    return _cast(TensorHolder, _call(_prototype("AdaptiveAvgPool2d"), (x,), {"output_size": output_size}))


def AvgPool(x: TensorHolder, *, ksize: _Ints, strides: _Ints, padding: str, data_format: str = "NHWC") -> TensorHolder:
    """y = the mean of each window, placed as in MaxPool. Padding does not count, as in TensorFlow.

    - Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`.
    """
    return _cast(TensorHolder, _call(_prototype("AvgPool"), (x,), {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}))


def AvgPoolV2(
    x: TensorHolder,
    *,
    ksize: _Ints,
    strides: _Ints,
    padding_mode: str = "CALCULATED",
    pads: _Ints = [0, 0, 0, 0],
    data_format: str = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: int = 0,
) -> TensorHolder:
    """y = the mean of each window, placed as in MaxPoolV3: `avg_pool2d`.

    Padding counts only without `exclusive`, and what `ceil_mode` adds beyond it never does. A `divisor_override`
    other than 0 divides each window's sum in place of the count.

    - Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`. Also of a
      divisor outside 1 to 255.
    """
    return _cast(TensorHolder, _call(_prototype("AvgPoolV2"), (x,), {"ksize": ksize, "strides": strides, "padding_mode": padding_mode, "pads": pads, "data_format": data_format, "global_pooling": global_pooling, "ceil_mode": ceil_mode, "exclusive": exclusive, "divisor_override": divisor_override}))


def Conv2D(
    x: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    offset_w: TensorLike | None = None,
    *,
    strides: _Ints,
    pads: _Ints,
    dilations: _Ints = [1, 1, 1, 1],
    groups: int = 1,
    data_format: str = "NHWC",
    offset_x: int = 0,
) -> TensorHolder:
    """y[n,h,w,o] = bias[o] + sum of x[n, h * stride + i * dilation, w * stride + j * dilation, c] * filter[i,j,c,o].

    `strides` and `dilations` have four entries in the order of x's format, and `pads` is [top, bottom, left, right].
    With `groups`, each share of the output channels sees its share of x's channels. int8 operands give int32, and
    their padding is filled with `offset_x`.

    As in GE, the operands' format tags decide the layouts: x is NHWC or NCHW, and the filter HWCN, NCHW or NHWC, with
    N for the output channels. An x without a tag follows `data_format`. A filter without one is HWCN beside an NHWC x,
    and NCHW beside an NCHW x (a guess, with a warning where HWCN would fit too).

    - Warns of an image above 100000 by 4096, a filter side above 511, a stride above 63, a pad or a dilation above
      255, and an `offset_x` outside int8.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - `offset_w` is refused on the CPU: GE reserves it, and defines no meaning.
    """
    return _cast(TensorHolder, _call(_prototype("Conv2D"), (x, filter, bias, offset_w), {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "data_format": data_format, "offset_x": offset_x}))


def Conv2DTranspose(
    input_size: TensorLike,
    x: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    offset_w: TensorLike | None = None,
    *,
    strides: _Ints,
    pads: _Ints,
    dilations: _Ints = [1, 1, 1, 1],
    groups: int = 1,
    data_format: str = "NHWC",
    output_padding: _Ints = [0, 0, 0, 0],
    offset_x: int = 0,
) -> TensorHolder:
    """y = the gradient of Conv2D's input, for the gradient x of its result, plus `bias`: `conv_transpose2d`.

    The attributes and the filter's layout are that Conv2D's, so the filter's N is the channels of x. `input_size` is
    the shape of y. Its H is (x's H - 1) * stride + (window - 1) * dilation + 1 - pads + output_padding, or larger by
    less than the stride, and so is its W. An `input_size` of zeros asks for the least size (suggested).

    - Warns of a stride above 63, and of a padding or dilation above 255, along H or W.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - `offset_w` is refused on the CPU: GE reserves it, and defines no meaning.
    - `offset_x` is refused on the CPU: only Conv2D fills its padding with it here.
    """
    return _cast(TensorHolder, _call(_prototype("Conv2DTranspose"), (input_size, x, filter, bias, offset_w), {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "data_format": data_format, "output_padding": output_padding, "offset_x": offset_x}))


def Conv3D(
    x: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    offset_w: TensorLike | None = None,
    *,
    strides: _Ints,
    pads: _Ints,
    dilations: _Ints = [1, 1, 1, 1, 1],
    groups: int = 1,
    data_format: str = "NDHWC",
    offset_x: int = 0,
) -> TensorHolder:
    """y = the convolution of the volumes x with `filter`, plus `bias`: Conv2D with an axis D before H and W.

    `strides` and `dilations` have five entries in the order of x's format, and `pads` is [head, tail, top, bottom,
    left, right]. The filter is laid out as its format tag says, with N for the output channels. Without a tag it is
    DHWCN beside an NDHWC x, and NCDHW beside an NCDHW x.

    - Warns of a stride above 63, and of a padding or dilation above 255, along H or W.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    - `offset_w` is refused on the CPU: GE reserves it, and defines no meaning.
    - `offset_x` is refused on the CPU: only Conv2D fills its padding with it here.
    """
    return _cast(TensorHolder, _call(_prototype("Conv3D"), (x, filter, bias, offset_w), {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups, "data_format": data_format, "offset_x": offset_x}))


def MaxPool(x: TensorHolder, *, ksize: _Ints, strides: _Ints, padding: str, data_format: str = "NHWC") -> TensorHolder:
    """y = the maximum of each window. `ksize` and `strides` have four entries in the order of `data_format`.

    `padding` "VALID" pads nothing. "SAME" gives ceil(size / stride) windows, with any odd padding at the end.

    - Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`.
    """
    return _cast(TensorHolder, _call(_prototype("MaxPool"), (x,), {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}))


def MaxPoolV3(
    x: TensorHolder,
    *,
    ksize: _Ints,
    strides: _Ints,
    padding_mode: str = "CALCULATED",
    pads: _Ints = [0, 0, 0, 0],
    data_format: str = "NCHW",
    global_pooling: bool = False,
    ceil_mode: bool = False,
) -> TensorHolder:
    """y = the maximum of each window, as in MaxPool; `global_pooling` takes the whole image as one window.

    `padding_mode` "CALCULATED" pads by `pads`, [top, bottom, left, right]. With `ceil_mode` it also keeps a last window
    that hangs over the end, unless that starts in the padding, as in PyTorch.

    - Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`.
    """
    return _cast(TensorHolder, _call(_prototype("MaxPoolV3"), (x,), {"ksize": ksize, "strides": strides, "padding_mode": padding_mode, "pads": pads, "data_format": data_format, "global_pooling": global_pooling, "ceil_mode": ceil_mode}))


@_several_outputs
class MaxPoolWithArgmaxV1Output(_NamedTuple):
    """The outputs of `MaxPoolWithArgmaxV1`."""

    y: TensorHolder
    argmax: TensorHolder


def MaxPoolWithArgmaxV1(
    x: TensorHolder,
    *,
    ksize: _Ints,
    strides: _Ints,
    pads: _Ints,
    dtype: int = 3,
    dilation: _Ints = [1, 1, 1, 1],
    ceil_mode: bool = False,
) -> MaxPoolWithArgmaxV1Output:
    """y = the maximum of each window of the NCHW images x, and argmax = its place h * W + w: `max_pool2d_with_indices`.

    `ksize`, `strides`, `pads` and `dilation` are each [1, along H, along W, 1], and a pad is added on both sides.
    `ceil_mode` keeps a last window that hangs over the end, unless that starts in the padding. The first of equal
    elements wins, and the last NaN, as in PyTorch.

    - Warns of a float16 x, a window of more than 1032 elements, or a stride above 127.
    - `dtype` is refused on the CPU: only int32 indices are documented.
    """
    return MaxPoolWithArgmaxV1Output(*_call(_prototype("MaxPoolWithArgmaxV1"), (x,), {"ksize": ksize, "strides": strides, "pads": pads, "dtype": dtype, "dilation": dilation, "ceil_mode": ceil_mode}))


def ResizeNearestNeighborV2(
    x: TensorLike,
    size: TensorLike,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    scales: _Sequence[float] = [0.0, 0.0],
) -> TensorHolder:
    """y = the images x with the H and W of `size`; pixel i is pixel floor(i * old / new) of x.

    With `half_pixel_centers` i + 0.5 stands for i. With `align_corners` it is pixel round(i * (old - 1) / (new - 1)).
    These are TensorFlow's rules, in float32. x is NCHW unless its format tag says NHWC.

    - Warns of an x without a format tag.
    - `scales` is refused on the CPU: how a board weighs it against `size` is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("ResizeNearestNeighborV2"), (x, size), {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers, "scales": scales}))

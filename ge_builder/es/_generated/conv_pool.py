# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `conv_pool`."""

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


def AvgPool(x: TensorHolder, *, ksize: _Ints, strides: _Ints, padding: str, data_format: str = "NHWC") -> TensorHolder:
    """y = the mean of each window, placed as in MaxPool. Padding does not count, as in TensorFlow.

    - Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`.
    """
    return _cast(TensorHolder, _call(_prototype("AvgPool"), (x,), {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}))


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

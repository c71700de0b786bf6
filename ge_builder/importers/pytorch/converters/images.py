"""Convolutions, pooling and the norms of images. Channels come first, and a sequence is an image of one row."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import Desc, Format, Value
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.editing.builder import FLOAT, INT32, shape_of


def _each(given: int | Sequence[int], count: int, for_row: int) -> list[int]:
    """A setting for each of `count` spatial axes, after one for the single row of a sequence."""
    values = [given] if isinstance(given, int) else list(given)
    return [for_row] * (count == 1) + (values * count if len(values) == 1 else values)


def _images(b: Conversion, x: Value, count: int) -> Any:
    """x, which has `count` spatial axes and perhaps no batch axis, as a batch of images or volumes."""
    shape = [*[1] * (count + 2 - x.type.rank), *shape_of(x)]
    return b.reshape(x, [*shape[:2], *[1] * (count == 1), *shape[2:]])


def _tagged(y: Value, *slots: int) -> Value:
    """State the layout of y and of these inputs of its node, since GE goes by the tags."""
    layout = Format.FORMAT_NCHW if y.type.rank == 4 else Format.FORMAT_NCDHW
    y.node.input_descs = {slot: Desc(format=layout, origin_format=layout) for slot in slots}
    y.desc = Desc(format=layout, origin_format=layout)
    return y


def _result(b: Conversion, y: Value, like: Value, count: int) -> Any:
    """y without the axes that `_images` gave to `like`."""
    batch, channels, *spatial = shape_of(y)
    return b.reshape(y, [batch, channels, *spatial[-count:]][-like.type.rank :])


@converts("convolution")
def _convolution(
    b: Conversion,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    count = weight.type.rank - 2
    images, filters = _images(b, x, count), _images(b, weight, count)
    dilations = _each(dilation, count, 1)
    if isinstance(padding, str):
        spans = [
            (padding == "same") * n * (size - 1) for n, size in zip(dilations, filters.type.shape[2:], strict=True)
        ]
        pads = [part for span in spans for part in (span // 2, span - span // 2)]
    else:
        pads = [amount for amount in _each(padding, count, 0) for _ in range(2)]
    options = {"strides": [1, 1, *_each(stride, count, 1)], "pads": pads, "dilations": [1, 1, *dilations]}
    if not transposed:
        op_type, layout = ("Conv3D", "NCDHW") if count == 3 else ("Conv2D", "NCHW")
        y = b.call(op_type, images, filters, bias, groups=groups, data_format=layout, **options)
        return _result(b, _tagged(y, 0, 1), x, count)
    refuse_unless(count < 3, "there is no transposed convolution of volumes")
    shape = [*[1] * (count + 2 - x.type.rank), *b.shape]
    size = b.tensor(b.vector([*shape[:2], *[1] * (count == 1), *shape[2:]]), INT32)
    options["output_padding"] = [0, 0, *_each(output_padding, count, 0)]
    y = b.call("Conv2DTranspose", size, images, filters, bias, groups=groups, data_format="NCHW", **options)
    return _result(b, _tagged(y, 1, 2), x, count)


@converts("conv1d conv2d conv3d")
def _conv(b: Conversion, x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, n: int) -> Any:
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, 0, n)


@converts("conv_transpose1d conv_transpose2d")
def _conv_transpose(b: Conversion, x: Value, weight: Value, bias: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    output_padding, groups, dilation = rest
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _pool(
    op_type: str, b: Conversion, count: int, x: Value, window: Any, stride: Any, padding: Any, **more: Any
) -> Any:
    ksize, strides = ([1, 1, *_each(given, count, 1)] for given in (window, stride or window))
    pads = [amount for amount in _each(padding, count, 0) for _ in range(2)]
    y = b.call(op_type, _images(b, x, count), ksize=ksize, strides=strides, pads=pads, **more)
    return _result(b, _tagged(y, 0), x, count)


def _max_pool(count: int, b: Conversion, x: Value, window: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    dilation, ceil_mode = rest
    refuse_unless(set(_each(dilation, count, 1)) == {1}, "MaxPoolV3 has no dilation")
    return _pool("MaxPoolV3", b, count, x, window, stride, padding, ceil_mode=ceil_mode)


def _average_pool(count: int, b: Conversion, x: Value, window: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    ceil_mode, counts_padding, divisor = (*rest, None)[:3]
    options = {"ceil_mode": ceil_mode, "exclusive": not counts_padding, "divisor_override": divisor or 0}
    return _pool("AvgPoolV2", b, count, x, window, stride, padding, **options)


def _adaptive_pool(count: int, b: Conversion, x: Value, size: Any) -> Any:
    if set(sizes := _each(size, count, 1)) == {1}:
        return b.call("ReduceMean", x, list(range(x.type.rank - count, x.type.rank)), keep_dims=True)
    refuse_unless(all(isinstance(n, int) for n in sizes), "the output's size must be fixed")
    return _result(b, _tagged(b.call("AdaptiveAvgPool2d", _images(b, x, count), output_size=sizes), 0), x, count)


for _count in (1, 2):
    converts(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    converts(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    converts(f"adaptive_avg_pool{_count}d _adaptive_avg_pool{_count}d")(functools.partial(_adaptive_pool, _count))


@converts("max_pool2d_with_indices")
def _max_pool_with_indices(b: Conversion, *args: Any) -> Any:
    return _max_pool(2, b, *args), None


@converts("batch_norm")
def _batch_norm(b: Conversion, x: Value, scale: Any, offset: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    training, _, eps, _ = rest
    refuse_unless(not (training and mean), "it updates its statistics in training; call .eval() on the module")
    if training:
        return NotImplemented
    wide, channels = FLOAT if b.dtype in NARROW_FLOATS else b.dtype, shape_of(mean)
    scale, offset = scale or b.full(channels, 1, wide), offset or b.full(channels, 0, wide)
    y = b.call("BNInfer", x, *(b.cast(y, wide) for y in (scale, offset, mean, variance)), epsilon=eps)
    return _tagged(y, 0) if y.type.rank in (4, 5) else y


@converts("_native_batch_norm_legit_no_training")
def _batch_norm_no_training(b: Conversion, *args: Any) -> Any:
    return _batch_norm(b, *args[:5], False, *args[5:], False), None, None


@converts("group_norm")
def _group_norm(b: Conversion, x: Value, groups: int, scale: Any, offset: Any, eps: float, _: bool) -> Any:
    channels = shape_of(x)[1:2]
    scale, offset = scale or b.full(channels, 1, b.dtype), offset or b.full(channels, 0, b.dtype)
    return b.call("GroupNorm", x, scale, offset, num_groups=groups, eps=eps)[0]


@converts("native_group_norm")
def _native_group_norm(b: Conversion, x: Value, scale: Any, offset: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    return _group_norm(b, x, groups, scale, offset, eps, False), None, None


@converts("instance_norm")
def _instance_norm(b: Conversion, x: Value, scale: Any, offset: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    own_statistics, momentum, eps, _ = rest
    if mean is not None:
        return _batch_norm(b, x, scale, offset, mean, variance, own_statistics, momentum, eps, False)
    return _group_norm(b, x, x.type.shape[1], scale, offset, eps, False)

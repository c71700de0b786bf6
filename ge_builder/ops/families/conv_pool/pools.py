"""The maximum or the mean of each window of an image."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Array, Attr, Proto, TensorType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.conv_pool.sliding import (
    IMAGE_FORMATS,
    Slide,
    Sliding,
    above_limit,
    onnx_pads,
    relaid,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.formats import tagged_format
from ge_builder.ops.inference.rules import (
    require_dtype,
    require_float,
    require_rank,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_MAX_POOLED = d.SIGNED | d.dtypes("FLOAT16 FLOAT DOUBLE UINT8 UINT16 QINT8")
_AVERAGED = d.FLOATS | {d.DOUBLE}
_POOL_ATTRS = [
    Attr("ksize", d.ListInt),
    Attr("strides", d.ListInt),
    Attr("padding", d.String),
    Attr("data_format", d.String, "NHWC"),
]


class Pool(Sliding):
    global_pooling = ceil_mode = is_linear = False
    notes = ("Warns of a window above 255 elements, a stride above 63, and a format tag unlike `data_format`.",)

    @property
    def mode(self) -> str:
        return str(self.padding if "padding" in self.proto.attr else self.padding_mode)

    def check_attrs(self) -> None:
        if self.global_pooling:
            return
        self.require_spatial("ksize")
        self.require_spatial("strides")
        if self.mode == "CALCULATED":
            self.require_pads()
            if any(pad >= self.spatial(self.ksize)[k // 2] for k, pad in enumerate(self.pads)):
                raise OperatorError(f"pads={self.pads} must be smaller than the window, ksize={self.ksize}")

    def limits(self, x: TensorType) -> Iterator[str]:
        if (tag := tagged_format(self.node, 0, IMAGE_FORMATS)) not in (None, self.data_format):
            yield f'x is tagged {tag}, which a board goes by, but data_format="{self.data_format}" is followed here'
        if not self.global_pooling:
            yield from above_limit("the window's area", [math.prod(self.ksize)], 255)
            yield from above_limit("a stride", self.strides, 63)
            if self.ceil_mode and self.mode != "CALCULATED":
                yield f'ceil_mode needs padding_mode="CALCULATED", and changes nothing with "{self.mode}"'

    def index_rule(self, x: TensorType) -> IndexRule:
        spelt = self.spelt(N="n", C="c")
        return IndexRule({"x": spelt}, {"y": spelt}, linear=["x"] * self.is_linear)

    def slides(self, shape: Sequence[int]) -> list[Slide]:
        sizes = self.spatial(shape)
        if self.global_pooling:
            return [Slide(size, size or 1, 1) for size in sizes]
        slides = map(Slide, sizes, self.spatial(self.ksize), self.spatial(self.strides))
        return [self._padded(slide, axis) for axis, slide in enumerate(slides)]

    def _padded(self, slide: Slide, axis: int) -> Slide:
        size, window, stride = slide[:3]
        if self.mode == "VALID" or size == 0:
            return slide
        if self.mode == "SAME":
            total = window - 1 if size < 0 else max(window - (size % stride or stride), 0)
            return slide._replace(before=total // 2, after=total - total // 2)
        before, after = self.pads[2 * axis : 2 * axis + 2]
        if self.ceil_mode:  # a last window may hang over the end, but must not start there
            after = min(after + stride - 1, window - 1)
        return slide._replace(before=before, after=after)

    def fixed_slides(self, x: Operand) -> list[Slide]:
        slides = self.slides(x.shape)
        if self.mode == "SAME" and any(slide.size < 0 and slide.stride > 1 for slide in slides):
            raise NoOnnxForm("the padding depends on a size that is known only at run time")
        return slides

    def pooled_type(self, x: TensorType) -> TensorType:
        require_rank("x", x, 4)
        shape = self.result_shape(x, self.slides(x.shape), x.shape[self.data_format.index("C")])
        return TensorType(x.dtype, shape)


def _lowest(dtype: np.dtype[Any]) -> Any:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


class _MaxPool(Pool):
    def infer(self, x: TensorType) -> TensorType:
        require_dtype("x", x, FLOATING | INTEGRAL, "a floating-point or integer")
        return self.pooled_type(x)

    def decompose(self, expansion: Expansion, x: Value) -> Value | None:
        if not self.global_pooling or 0 in x.type.shape:
            return None
        return expansion.node("ReduceMax", x, self.spatial(range(4)), keep_dims=True).outputs[0]

    def kernel(self, x: Array) -> Array:
        return self.from_nhwc(functools.reduce(np.maximum, self.windows(x, self.slides(x.shape), _lowest(x.dtype))))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        # ONNX Runtime's MaxPool and ReduceMax skip NaN, and its Max does not.
        axes = self.spatial(range(4))
        if self.global_pooling:
            peak = onnx.ReduceMax(x, axes)
            if x.dtype in INTEGRAL:
                return peak
            has_nan = onnx.ReduceMax(onnx.cast(onnx.IsNaN(x), d.FLOAT), axes)
            return onnx.Where(onnx.Greater(has_nan, 0), np.nan, peak)
        slides = self.fixed_slides(x)
        if any(pads := onnx_pads(slides)):
            x = onnx.Pad(x, pads, _lowest(to_numpy(x.dtype)), axes)
        for axis, slide in zip(axes, slides, strict=True):
            ends = [*range(1 - slide.window, 0), 2**62]
            x = onnx.Max(*(onnx.Slice(x, [k], [end], [axis], [slide.stride]) for k, end in enumerate(ends)))
        return x


class MaxPool(_MaxPool):
    """y = the maximum of each window. `ksize` and `strides` have four entries in the order of `data_format`.

    `padding` "VALID" pads nothing. "SAME" gives ceil(size / stride) windows, with any odd padding at the end.
    """

    proto = Proto([Input("x", _MAX_POOLED)], [Output("y", _MAX_POOLED)], _POOL_ATTRS)
    choices = {"padding": ("SAME", "VALID"), "data_format": IMAGE_FORMATS}


class MaxPoolV3(_MaxPool):
    """y = the maximum of each window, as in MaxPool; `global_pooling` takes the whole image as one window.

    `padding_mode` "CALCULATED" pads by `pads`, [top, bottom, left, right]. With `ceil_mode` it also keeps a last window
    that hangs over the end, unless that starts in the padding, as in PyTorch.
    """

    proto = Proto(
        [Input("x", _MAX_POOLED | {d.BF16})],
        [Output("y", _MAX_POOLED | {d.BF16})],
        [
            *_POOL_ATTRS[:2],
            Attr("padding_mode", d.String, "CALCULATED"),
            Attr("pads", d.ListInt, [0, 0, 0, 0]),
            Attr("data_format", d.String, "NCHW"),
            Attr("global_pooling", d.Bool, False),
            Attr("ceil_mode", d.Bool, False),
        ],
    )
    choices = {"padding_mode": ("CALCULATED", "SAME", "VALID"), "data_format": IMAGE_FORMATS}


class AvgPool(Pool):
    """y = the mean of each window, placed as in MaxPool. Padding does not count, as in TensorFlow."""

    proto = Proto([Input("x", _AVERAGED)], [Output("y", _AVERAGED)], _POOL_ATTRS)
    choices = MaxPool.choices
    is_linear = True

    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        return self.pooled_type(x)

    def kernel(self, x: Array) -> Array:
        slides = self.slides(x.shape)
        ones = np.ones([size if axis in "HW" else 1 for axis, size in zip(self.data_format, x.shape, strict=True)])
        total, count = (functools.reduce(np.add, self.windows(image, slides, 0)) for image in (x, ones))
        return self.from_nhwc(total / count)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is not d.FLOAT:
            raise NoOnnxForm("ONNX Runtime has no float64 AveragePool")
        y = onnx.AveragePool(
            relaid(onnx, x, self.data_format, "NCHW"),
            kernel_shape=self.spatial(self.ksize),
            strides=self.spatial(self.strides),
            pads=onnx_pads(self.fixed_slides(x)),
        )
        return relaid(onnx, y, "NCHW", self.data_format)

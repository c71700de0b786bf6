"""Convolution over the two axes of an image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Node, Proto, TensorType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.conv_pool.sliding import (
    IMAGE_FORMATS,
    Slide,
    Sliding,
    above_limit,
    axis_order,
    onnx_pads,
    relaid,
)
from ge_builder.ops.families.matmul import RESERVED_OFFSET, accumulator
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, convolution
from ge_builder.ops.inference.formats import tagged_format
from ge_builder.ops.inference.rules import (
    differ,
    promote,
    require_integer,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_FILTER_FORMATS = (*IMAGE_FORMATS, "HWCN")
_CONVOLVED = d.FLOATS | d.dtypes("INT8 HIFLOAT8")


class Conv2D(Sliding):
    """y[n,h,w,o] = bias[o] + sum of x[n, h * stride + i * dilation, w * stride + j * dilation, c] * filter[i,j,c,o].

    `strides` and `dilations` have four entries in the order of x's format, and `pads` is [top, bottom, left, right].
    With `groups`, each share of the output channels sees its share of x's channels. int8 operands give int32, and
    their padding is filled with `offset_x`.

    As in GE, the operands' format tags decide the layouts: x is NHWC or NCHW, and the filter HWCN, NCHW or NHWC, with
    N for the output channels. An x without a tag follows `data_format`. A filter without one is HWCN beside an NHWC x,
    and NCHW beside an NCHW x (a guess, with a warning where HWCN would fit too).
    """

    proto = Proto(
        [
            Input("x", _CONVOLVED),
            Input("filter", _CONVOLVED),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("offset_w", {d.INT8}),
        ],
        [Output("y", d.FLOATS | d.dtypes("INT32 HIFLOAT8"))],
        [
            Attr("strides", d.ListInt),
            Attr("pads", d.ListInt),
            Attr("dilations", d.ListInt, [1, 1, 1, 1]),
            Attr("groups", d.Int, 1),
            Attr("data_format", d.String, "NHWC"),
            Attr("offset_x", d.Int, 0),
        ],
    )
    choices = {"data_format": IMAGE_FORMATS}
    promotes = ("x", "filter")
    one_dtype = True
    refuses = RESERVED_OFFSET
    notes = (
        "Warns of an image above 100000 by 4096, a filter side above 511, a stride above 63, a pad or a dilation "
        "above 255, and an `offset_x` outside int8.",
    )

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        if tag := tagged_format(node, 0, IMAGE_FORMATS):
            self.data_format = tag

    @property
    def _filter_format(self) -> str:
        return tagged_format(self.node, 1, _FILTER_FORMATS) or ("HWCN" if self.data_format == "NHWC" else "NCHW")

    def limits(self, x: TensorType, weights: TensorType, *_: object) -> Iterator[str]:
        rows, columns = self._slides(x.shape, weights.shape)
        yield from above_limit("x's height", [rows.size], 100000)
        yield from above_limit("x's width", [columns.size], 4096)
        yield from above_limit("a side of the filter", [rows.window, columns.window], 511)
        yield from above_limit("a stride", self.strides, 63)
        yield from above_limit("a pad", self.pads, 255)
        yield from above_limit("a dilation", self.dilations, 255)
        if not -128 <= self.offset_x <= 127:
            yield f"offset_x={self.offset_x} lies outside int8"

    def guesses(self, x: TensorType, weights: TensorType, *_: object) -> Iterator[str]:
        if self.data_format == "NCHW" and not tagged_format(self.node, 1, _FILTER_FORMATS):
            as_hwcn = map(Slide, x.shape[2:], weights.shape[:2], (1, 1), self.pads[::2], self.pads[1::2])
            if weights.shape[2] * self.groups == x.shape[1] > 0 and all(slide.steps for slide in as_hwcn):
                yield f"filter {weights} fits as NCHW, which is taken, and as HWCN; say which with set_format"

    def _slides(self, x: Sequence[int], weights: Sequence[int]) -> list[Slide]:
        window = [weights[self._filter_format.index(axis)] for axis in "HW"]
        strides, dilations = self.spatial(self.strides), self.spatial(self.dilations)
        return list(map(Slide, self.spatial(x), window, strides, self.pads[::2], self.pads[1::2], dilations))

    def check_attrs(self) -> None:
        self.require_spatial("strides")
        self.require_spatial("dilations")
        self.require_pads()
        if self.groups < 1:
            raise OperatorError(f"groups={self.groups} must be above 0")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [accumulator(promote(operands[0].dtype, operands[1].dtype))]

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None, _: object) -> TensorType:
        if x.dtype not in FLOATING | INTEGRAL:
            raise DTypeError(f"x {x} and filter {weights} must be real numbers; convert them with Cast")
        require_rank("x", x, 4)
        require_rank("filter", weights, 4)
        outputs, inputs, *window = (weights.shape[axis] for axis in axis_order(self._filter_format, "NCHW"))
        channels, described = x.shape[self.data_format.index("C")], f"filter {weights} ({self._filter_format})"
        if differ(inputs * self.groups, channels):
            raise ShapeError(
                f"x {x} ({self.data_format}) has {channels} channels, but {described} with groups={self.groups} "
                f"takes {inputs * self.groups}"
            )
        if outputs > 0 and outputs % self.groups:
            raise ShapeError(f"the {outputs} output channels of {described} don't divide into groups={self.groups}")
        if 0 in window:
            raise ShapeError(f"{described} has an empty window")
        if bias is not None:
            require_shape("bias", bias, (outputs,), "one for each output channel")
            if x.dtype in INTEGRAL:
                require_integer("bias", bias)
        return TensorType(accumulator(x.dtype), self.result_shape(x, self._slides(x.shape, weights.shape), outputs))

    def work(self, load: Load, x: TensorType, weights: TensorType, *_: object) -> Work:
        return convolution(x, weights, self.results[0], self.data_format)

    def index_rule(self, x: TensorType, weights: TensorType, *_: object) -> IndexRule:
        inputs, outputs = "(g c)", "(g o)"
        slides = dict(zip("HW", self._slides(x.shape, weights.shape), strict=True))
        pointwise = {axis: axis.lower() for axis, slide in slides.items() if slide[1:5] == (1, 1, 0, 0)}
        return IndexRule(
            {
                "x": self.spelt(N="n", C=inputs, **pointwise),
                "filter": self.spelt(self._filter_format, N=outputs, C="c", **dict.fromkeys(pointwise, "1")),
                "bias": outputs,
            },
            {"y": self.spelt(N="n", C=outputs, **pointwise)},
            {"g": self.groups},
            reduced={"c": "sum"},
            linear=["filter"] if self.offset_x else ["x", "filter"],
            added=["bias"],
            states={"groups": "g"},
            product=len(pointwise) == 2 and not self.offset_x,
        )

    def kernel(self, x: Array, weights: Array, bias: Array | None, _: object) -> Array:
        slides = self._slides(x.shape, weights.shape)
        dtype = np.int64 if x.dtype.kind in "iu" else x.dtype
        weights = weights.transpose(axis_order(self._filter_format, "HWCN")).astype(dtype)
        height, width, inputs, outputs = weights.shape
        taps = weights.reshape(height * width, inputs, self.groups, outputs // self.groups).swapaxes(1, 2)
        shape = (len(x), slides[0].steps, slides[1].steps)
        pixels = shape[0] * shape[1] * shape[2]
        total = np.zeros((self.groups, pixels, outputs // self.groups), dtype)
        x, fill = (x.astype(dtype), self.offset_x) if x.dtype.kind in "iu" else (x, 0)
        for window, tap in zip(self.windows(x, slides, fill), taps, strict=True):
            total += window.reshape(pixels, self.groups, inputs).swapaxes(0, 1) @ tap
        y = total.swapaxes(0, 1).reshape(*shape, outputs)
        return self.from_nhwc(y if bias is None else y + bias)

    def lower(self, onnx: Emitter, x: Operand, weights: Operand, bias: Operand | None, _: object) -> Operand:
        if x.dtype is not d.FLOAT and x.ge_dtype is not d.INT8:
            raise NoOnnxForm("ONNX Runtime convolves only float32 and int8")
        if x.dtype is not d.FLOAT and self.offset_x and any(self.pads):
            raise NoOnnxForm("ONNX fills the padding of a convolution only with zeros")
        slides = self._slides(x.shape, weights.shape)
        attrs = {"strides": self.spatial(self.strides), "dilations": self.spatial(self.dilations)}
        attrs |= {"pads": onnx_pads(slides), "group": self.groups}
        pair = [relaid(onnx, x, self.data_format, "NCHW"), relaid(onnx, weights, self._filter_format, "NCHW")]
        if x.dtype is d.FLOAT:
            y = onnx.Conv(*pair, bias and onnx.cast(bias, d.FLOAT), **attrs)
        else:
            # Only the kernel for two unsigned operands is exact on every processor.
            unsigned = [onnx.cast(operand + 128, d.UINT8) for operand in pair]
            (y,) = onnx.multi("ConvInteger", [d.INT32], *unsigned, 128, 128, **attrs)
            if bias is not None:
                y = y + onnx.Reshape(onnx.cast(bias, d.INT32), [-1, 1, 1])
        return relaid(onnx, y, "NCHW", self.data_format)

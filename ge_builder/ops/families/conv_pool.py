"""Convolution and pooling over the two axes of an image."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Node, Proto, Size, TensorType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.matmul import RESERVED_OFFSET, accumulator
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.formats import tagged_format
from ge_builder.ops.inference.rules import (
    differ,
    promote,
    require_dtype,
    require_float,
    require_integer,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_FORMATS = ("NHWC", "NCHW")
_FILTER_FORMATS = (*_FORMATS, "HWCN")
_CONVOLVED = d.FLOATS | d.dtypes("INT8 HIFLOAT8")
_MAX_POOLED = d.SIGNED | d.dtypes("FLOAT16 FLOAT DOUBLE UINT8 UINT16 QINT8")
_AVERAGED = d.FLOATS | {d.DOUBLE}
_POOL_ATTRS = [
    Attr("ksize", d.ListInt),
    Attr("strides", d.ListInt),
    Attr("padding", d.String),
    Attr("data_format", d.String, "NHWC"),
]


class _Slide(NamedTuple):
    """How a window moves along one axis of `size` elements."""

    size: int
    window: int
    stride: int
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def steps(self) -> int:
        if self.size < 0 or self.window < 0:  # a window that does not fit is an error, so this is at least 1
            if any(n < 0 and not isinstance(n, Size) for n in (self.size, self.window)):
                return -1
            return (self.size + self.before + self.after + self.stride - self.span) // self.stride
        return max(self.size + self.before + self.after - self.span + self.stride, 0) // self.stride

    def taps(self) -> list[slice]:
        """For each place in the window, the elements of the padded axis that pass under it."""
        return [slice(k, k + self.steps * self.stride, self.stride) for k in range(0, self.span, self.dilation)]


def _order(source: str, target: str) -> list[int]:
    return [source.index(axis) for axis in target]


def _relaid(onnx: Emitter, x: Operand, source: str, target: str) -> Operand:
    return x if source == target else onnx.Transpose(x, perm=_order(source, target))


def _onnx_pads(slides: Sequence[_Slide]) -> list[int]:
    return [slide.before for slide in slides] + [slide.after for slide in slides]


def _above(name: str, numbers: Sequence[int], most: int) -> Iterator[str]:
    if max(numbers) > most:
        yield f"{name} is {max(numbers)}, and the limit is {most}"


class _Sliding(Op):
    def spatial(self, items: Sequence[int]) -> list[int]:
        return [items[self.data_format.index(axis)] for axis in "HW"]

    def require_spatial(self, name: str) -> None:
        items = getattr(self, name)
        if len(items) != 4 or min(items) < 1 or any(items[self.data_format.index(axis)] != 1 for axis in "NC"):
            raise OperatorError(f"{name}={items} must be 4 positive numbers in {self.data_format} order, 1 for N and C")

    def require_pads(self) -> None:
        if len(self.pads) != 4 or min(self.pads) < 0:
            raise OperatorError(f"pads={self.pads} must be [top, bottom, left, right], none negative")

    def result_shape(self, x: TensorType, slides: Sequence[_Slide], channels: int) -> tuple[int, ...]:
        for axis, slide in zip("HW", slides, strict=True):
            if slide.steps == 0 and slide.size:
                raise ShapeError(
                    f"the window spans {slide.span} along {axis}, more than x {x} ({self.data_format}) with its padding"
                )
        sizes = dict(zip("NHWC", (x.shape[0], slides[0].steps, slides[1].steps, channels), strict=True))
        return tuple(sizes[axis] for axis in self.data_format)

    def spelt(self, layout: str = "", **factors: str) -> str:
        """An index rule's axes in `layout`, by default `data_format`. Those that `factors` leaves out stay whole."""
        return " ".join(factors.get(axis, "_") for axis in layout or self.data_format)

    def windows(self, x: Array, slides: Sequence[_Slide], fill: Any) -> Iterator[Array]:
        """For each place in the window, row by row, what passes under it, as NHWC."""
        pads = [(0, 0), *((slide.before, slide.after) for slide in slides), (0, 0)]
        padded = np.pad(x.transpose(_order(self.data_format, "NHWC")), pads, constant_values=fill)
        for rows, columns in itertools.product(*(slide.taps() for slide in slides)):
            yield padded[:, rows, columns]

    def from_nhwc(self, y: Array) -> Array:
        return y.transpose(_order("NHWC", self.data_format))


class Conv2D(_Sliding):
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
    choices = {"data_format": _FORMATS}
    promotes = ("x", "filter")
    one_dtype = True
    refuses = RESERVED_OFFSET
    notes = (
        "Warns of an image above 100000 by 4096, a filter side above 511, a stride above 63, a pad or a dilation "
        "above 255, and an `offset_x` outside int8.",
    )

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        if tag := tagged_format(node, 0, _FORMATS):
            self.data_format = tag

    @property
    def _filter_format(self) -> str:
        return tagged_format(self.node, 1, _FILTER_FORMATS) or ("HWCN" if self.data_format == "NHWC" else "NCHW")

    def limits(self, x: TensorType, weights: TensorType, *_: object) -> Iterator[str]:
        rows, columns = self._slides(x.shape, weights.shape)
        yield from _above("x's height", [rows.size], 100000)
        yield from _above("x's width", [columns.size], 4096)
        yield from _above("a side of the filter", [rows.window, columns.window], 511)
        yield from _above("a stride", self.strides, 63)
        yield from _above("a pad", self.pads, 255)
        yield from _above("a dilation", self.dilations, 255)
        if not -128 <= self.offset_x <= 127:
            yield f"offset_x={self.offset_x} lies outside int8"

    def guesses(self, x: TensorType, weights: TensorType, *_: object) -> Iterator[str]:
        if self.data_format == "NCHW" and not tagged_format(self.node, 1, _FILTER_FORMATS):
            as_hwcn = map(_Slide, x.shape[2:], weights.shape[:2], (1, 1), self.pads[::2], self.pads[1::2])
            if weights.shape[2] * self.groups == x.shape[1] > 0 and all(slide.steps for slide in as_hwcn):
                yield f"filter {weights} fits as NCHW, which is taken, and as HWCN; say which with set_format"

    def _slides(self, x: Sequence[int], weights: Sequence[int]) -> list[_Slide]:
        window = [weights[self._filter_format.index(axis)] for axis in "HW"]
        strides, dilations = self.spatial(self.strides), self.spatial(self.dilations)
        return list(map(_Slide, self.spatial(x), window, strides, self.pads[::2], self.pads[1::2], dilations))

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
        outputs, inputs, *window = (weights.shape[axis] for axis in _order(self._filter_format, "NCHW"))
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

    def index_rule(self, x: TensorType, weights: TensorType, *_: object) -> IndexRule:
        inputs, outputs = ("c", "o") if self.groups == 1 else ("(g c)", "(g o)")
        slides = dict(zip("HW", self._slides(x.shape, weights.shape), strict=True))
        pointwise = {axis: axis.lower() for axis, slide in slides.items() if slide[1:5] == (1, 1, 0, 0)}
        return IndexRule(
            {
                "x": self.spelt(N="n", C=inputs, **pointwise),
                "filter": self.spelt(self._filter_format, N=outputs, C="c", **dict.fromkeys(pointwise, "1")),
                "bias": outputs,
            },
            {"y": self.spelt(N="n", C=outputs, **pointwise)},
            {} if self.groups == 1 else {"g": self.groups},
            reduced={"c": "sum"},
            linear=["filter"] if self.offset_x else ["x", "filter"],
            added=["bias"],
            states={} if self.groups == 1 else {"groups": "g"},
            product=len(pointwise) == 2 and not self.offset_x,
        )

    def kernel(self, x: Array, weights: Array, bias: Array | None, _: object) -> Array:
        slides = self._slides(x.shape, weights.shape)
        dtype = np.int64 if x.dtype.kind in "iu" else x.dtype
        weights = weights.transpose(_order(self._filter_format, "HWCN")).astype(dtype)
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
        attrs |= {"pads": _onnx_pads(slides), "group": self.groups}
        pair = [_relaid(onnx, x, self.data_format, "NCHW"), _relaid(onnx, weights, self._filter_format, "NCHW")]
        if x.dtype is d.FLOAT:
            y = onnx.Conv(*pair, bias and onnx.cast(bias, d.FLOAT), **attrs)
        else:
            # Only the kernel for two unsigned operands is exact on every processor.
            unsigned = [onnx.cast(operand + 128, d.UINT8) for operand in pair]
            (y,) = onnx.multi("ConvInteger", [d.INT32], *unsigned, 128, 128, **attrs)
            if bias is not None:
                y = y + onnx.Reshape(onnx.cast(bias, d.INT32), [-1, 1, 1])
        return _relaid(onnx, y, "NCHW", self.data_format)


class _Pool(_Sliding):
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
        if (tag := tagged_format(self.node, 0, _FORMATS)) not in (None, self.data_format):
            yield f'x is tagged {tag}, which a board goes by, but data_format="{self.data_format}" is followed here'
        if not self.global_pooling:
            yield from _above("the window's area", [math.prod(self.ksize)], 255)
            yield from _above("a stride", self.strides, 63)
            if self.ceil_mode and self.mode != "CALCULATED":
                yield f'ceil_mode needs padding_mode="CALCULATED", and changes nothing with "{self.mode}"'

    def index_rule(self, x: TensorType) -> IndexRule:
        spelt = self.spelt(N="n", C="c")
        return IndexRule({"x": spelt}, {"y": spelt}, linear=["x"] * self.is_linear)

    def slides(self, shape: Sequence[int]) -> list[_Slide]:
        sizes = self.spatial(shape)
        if self.global_pooling:
            return [_Slide(size, size or 1, 1) for size in sizes]
        slides = map(_Slide, sizes, self.spatial(self.ksize), self.spatial(self.strides))
        return [self._padded(slide, axis) for axis, slide in enumerate(slides)]

    def _padded(self, slide: _Slide, axis: int) -> _Slide:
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

    def fixed_slides(self, x: Operand) -> list[_Slide]:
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


class _MaxPool(_Pool):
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
        if any(pads := _onnx_pads(slides)):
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
    choices = {"padding": ("SAME", "VALID"), "data_format": _FORMATS}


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
    choices = {"padding_mode": ("CALCULATED", "SAME", "VALID"), "data_format": _FORMATS}


class AvgPool(_Pool):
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
            _relaid(onnx, x, self.data_format, "NCHW"),
            kernel_shape=self.spatial(self.ksize),
            strides=self.spatial(self.strides),
            pads=_onnx_pads(self.fixed_slides(x)),
        )
        return _relaid(onnx, y, "NCHW", self.data_format)

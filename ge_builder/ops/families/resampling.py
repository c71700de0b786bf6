"""Pooling as PyTorch states it, and resizing of images."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.conv_pool.pools import Pool
from ge_builder.ops.families.conv_pool.sliding import Slide, Sliding, above_limit, onnx_pads, relaid
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.formats import channel_axis, tagged_format
from ge_builder.ops.inference.rules import require_float, require_rank, require_shape, sizes_in
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import END, int64_vector


class AvgPoolV2(Pool):
    """y = the mean of each window, placed as in MaxPoolV3: `avg_pool2d`.

    Padding counts only without `exclusive`, and what `ceil_mode` adds beyond it never does. A `divisor_override`
    other than 0 divides each window's sum in place of the count.
    """

    family = "conv_pool"
    _TYPES = d.FLOATS | {d.DOUBLE}
    proto = Proto(
        [Input("x", _TYPES)],
        [Output("y", _TYPES)],
        [
            Attr("ksize", d.ListInt),
            Attr("strides", d.ListInt),
            Attr("padding_mode", d.String, "CALCULATED"),
            Attr("pads", d.ListInt, [0, 0, 0, 0]),
            Attr("data_format", d.String, "NCHW"),
            Attr("global_pooling", d.Bool, False),
            Attr("ceil_mode", d.Bool, False),
            Attr("exclusive", d.Bool, True),
            Attr("divisor_override", d.Int, 0),
        ],
    )
    choices = {"padding_mode": ("CALCULATED", "SAME", "VALID"), "data_format": ("NHWC", "NCHW")}
    is_linear = True
    notes = (f"{Pool.notes[0]} Also of a divisor outside 1 to 255.",)

    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        return self.pooled_type(x)

    def limits(self, x: TensorType) -> Iterator[str]:
        yield from super().limits(x)
        if not 0 <= self.divisor_override <= 255:
            yield f"divisor_override={self.divisor_override} is outside 1 to 255"

    def _counted(self, slides: Sequence[Slide]) -> tuple[list[Slide], list[Slide]]:
        """The padding that counts toward the mean, and the slides over an image that has it."""
        counted, rest = [], []
        for axis, slide in enumerate(slides):
            after = slide.after
            if self.mode == "CALCULATED" and not self.divisor_override:
                after = min(after, self.pads[2 * axis + 1])
            before, after = (slide.before, after) if self.divisor_override or not self.exclusive else (0, 0)
            counted.append(slide._replace(before=before, after=after))
            size = slide.size + before + after
            rest.append(slide._replace(size=size, before=slide.before - before, after=slide.after - after))
        return counted, rest

    def kernel(self, x: Array) -> Array:
        slides = self.slides(x.shape)
        total, rest = functools.reduce(np.add, self.windows(x, slides, 0)), self._counted(slides)[1]
        ones = np.ones([rest["HW".index(axis)].size if axis in "HW" else 1 for axis in self.data_format])
        return self.from_nhwc(total / (self.divisor_override or functools.reduce(np.add, self.windows(ones, rest, 0))))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        axes = self.spatial(range(4))
        if self.global_pooling:
            return (
                onnx.ReduceSum(x, axes) / self.divisor_override if self.divisor_override else onnx.ReduceMean(x, axes)
            )
        if x.dtype is not d.FLOAT:
            raise NoOnnxForm("ONNX Runtime has no float64 AveragePool")
        (counted, rest), window = self._counted(self.fixed_slides(x)), self.spatial(self.ksize)
        if any(pads := onnx_pads(counted)):
            x = onnx.Pad(x, pads, None, axes)
        y = onnx.AveragePool(
            relaid(onnx, x, self.data_format, "NCHW"),
            kernel_shape=window,
            strides=self.spatial(self.strides),
            pads=onnx_pads(rest),
        )
        y = y * (window[0] * window[1] / self.divisor_override) if self.divisor_override else y
        return relaid(onnx, y, "NCHW", self.data_format)


class AdaptiveAvgPool2d(Op):
    """y = x, [N, C, H, W] or [C, H, W], averaged to the H and W of `output_size`: `adaptive_avg_pool2d`.

    Element i of n is the mean from floor(i * size / n) to before ceil((i + 1) * size / n).
    """

    family = "conv_pool"
    proto = Proto([Input("x", d.FLOATS)], [Output("y", d.FLOATS)], [Attr("output_size", d.ListInt)])

    def check_attrs(self) -> None:
        if len(self.output_size) != 2 or min(self.output_size) < 1:
            raise OperatorError(f"output_size={self.output_size} must be [H, W], both above 0")

    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        require_rank("x", x, 3, 4)
        if 0 in x.shape[-2:]:
            raise ShapeError(f"x {x} has no pixel to average")
        return TensorType(x.dtype, (*x.shape[:-2], *self.output_size))

    @staticmethod
    def _bounds(size: Any, count: int) -> list[tuple[Any, Any]]:
        """Where each window starts and stops, times `count`."""
        return [(size * i, size * (i + 1) + (count - 1)) for i in range(count)]

    def index_rule(self, x: TensorType) -> IndexRule:
        return IndexRule({"x": "... _ _"}, {"y": "... _ _"}, linear=["x"])

    def kernel(self, x: Array) -> Array:
        for count in self.output_size:  # each turn averages the last axis but one, and makes it the last
            spans = self._bounds(x.shape[-2], count)
            x = np.stack([x[..., a // count : b // count, :].mean(-2, np.float64) for a, b in spans], -1)
        return x

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        y = x
        for axis, count in zip((x.rank - 2, x.rank - 1), self.output_size, strict=True):
            size = onnx.dim(x, axis)
            if x.shape[axis] < 0:
                onnx.require(onnx.Greater(size, 0))
            if count == 1:
                y = onnx.ReduceMean(y, [axis])
            elif count != x.shape[axis]:
                parts = (onnx.Slice(y, a / count, b / count, [axis]) for a, b in self._bounds(size, count))
                y = onnx.Concat(*(onnx.ReduceMean(part, [axis]) for part in parts), axis=axis)
        return y


class MaxPoolWithArgmaxV1(Sliding):
    """y = the maximum of each window of the NCHW images x, and argmax = its place h * W + w: `max_pool2d_with_indices`.

    `ksize`, `strides`, `pads` and `dilation` are each [1, along H, along W, 1], and a pad is added on both sides.
    `ceil_mode` keeps a last window that hangs over the end, unless that starts in the padding. The first of equal
    elements wins, and the last NaN, as in PyTorch.
    """

    family = "conv_pool"
    _TYPES = d.dtypes("FLOAT16 FLOAT")
    proto = Proto(
        [Input("x", _TYPES)],
        [Output("y", _TYPES), Output("argmax", d.dtypes("UINT16 INT32"))],
        [
            *(Attr(name, d.ListInt) for name in ("ksize", "strides", "pads")),
            Attr("dtype", d.Int, int(d.INT32)),
            Attr("dilation", d.ListInt, [1, 1, 1, 1]),
            Attr("ceil_mode", d.Bool, False),
        ],
    )
    refuses = {"dtype": "only int32 indices are documented"}
    notes = ("Warns of a float16 x, a window of more than 1032 elements, or a stride above 127.",)
    data_format = "NCHW"

    def check_attrs(self) -> None:
        for name, least in (("ksize", 1), ("strides", 1), ("dilation", 1), ("pads", 0)):
            items = getattr(self, name)
            if len(items) != 4 or min(items) < least or max(items[::3]) > 1:
                raise OperatorError(f"{name}={items} must be [1, along H, along W, 1], none below {least}")
        if any(self.pads[k] > self.ksize[k] // 2 for k in (1, 2)):
            raise OperatorError(f"pads={self.pads} must be at most half the window, ksize={self.ksize}")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[0].dtype, d.INT32]

    def _slides(self, shape: Sequence[int]) -> list[Slide]:
        slides = [
            Slide(shape[k + 1], self.ksize[k], self.strides[k], self.pads[k], self.pads[k], self.dilation[k])
            for k in (1, 2)
        ]
        return [s._replace(after=min(s.after + s.stride, s.span) - 1) for s in slides] if self.ceil_mode else slides

    def infer(self, x: TensorType) -> list[TensorType]:
        require_float("x", x)
        require_rank("x", x, 4)
        shape = self.result_shape(x, self._slides(x.shape), x.shape[1])
        return [TensorType(dtype, shape) for dtype in self.result_dtypes(x)]

    def limits(self, x: TensorType) -> Iterator[str]:
        if x.dtype is d.FLOAT16:
            yield "x is float16, for which a board's argmax is a bit mask and no index"
        yield from above_limit("the window's area", [self.ksize[1] * self.ksize[2]], 1032)
        yield from above_limit("a stride", self.strides, 127)

    def index_rule(self, x: TensorType) -> IndexRule:
        return IndexRule({"x": "n c _ _"}, {"y": "n c _ _", "argmax": "n c _ _"})

    def kernel(self, x: Array) -> list[Array]:
        slides, places = self._slides(x.shape), np.arange(x.shape[2] * x.shape[3]).reshape(1, 1, *x.shape[2:])
        taps = zip(self.windows(x, slides, -np.inf), self.windows(places, slides, -1), strict=True)
        y, argmax = next(taps)
        for value, place in taps:
            wins = (value > y) | np.isnan(value) | (argmax < 0)
            y, argmax = np.where(wins, value, y), np.where(wins, place, argmax)
        return [self.from_nhwc(y), self.from_nhwc(np.broadcast_to(argmax, y.shape))]

    def lower(self, onnx: Emitter, x: Operand) -> list[Operand]:
        # ONNX Runtime's MaxPool skips NaN, so the places of the window are compared one by one.
        slides, height, width = self._slides(x.shape), onnx.dim(x, 2), onnx.dim(x, 3)
        places = onnx.Reshape(onnx.Range(0, onnx.Squeeze(height * width), 1), onnx.Concat(height, width, axis=0))
        pads, strides = onnx_pads(slides), [slide.stride for slide in slides]
        both = [onnx.Pad(x, pads, -np.inf, [2, 3]), onnx.Pad(onnx.cast(places, d.INT32), pads, -1)]

        def tap(*starts: int) -> list[Operand]:
            ends = [start + 1 - slide.span or END for start, slide in zip(starts, slides, strict=True)]
            return [onnx.Slice(image, starts, ends, [-2, -1], strides) for image in both]

        rows, columns = (range(0, slide.span, slide.dilation) for slide in slides)
        (y, argmax), *taps = (tap(row, column) for row in rows for column in columns)
        for value, place in taps:
            wins = onnx.Or(onnx.Or(onnx.Greater(value, y), onnx.IsNaN(value)), onnx.Less(argmax, 0))
            y, argmax = onnx.Where(wins, value, y), onnx.Where(wins, place, argmax)
        if min(x.shape[2:]) < 0:
            onnx.require(onnx.Greater(onnx.Shape(y, start=2), 0))
        return [y, onnx.Expand(argmax, onnx.Shape(y))]


class ResizeNearestNeighborV2(Op):
    """y = the images x with the H and W of `size`; pixel i is pixel floor(i * old / new) of x.

    With `half_pixel_centers` i + 0.5 stands for i. With `align_corners` it is pixel round(i * (old - 1) / (new - 1)).
    These are TensorFlow's rules, in float32. x is NCHW unless its format tag says NHWC.
    """

    family = "conv_pool"
    _TYPES = d.REAL_NUMBER - d.dtypes("UINT32 UINT64")
    proto = Proto(
        [Input("x", _TYPES), Input("size", {d.INT32})],
        [Output("y", _TYPES)],
        [
            Attr("align_corners", d.Bool, False),
            Attr("half_pixel_centers", d.Bool, False),
            Attr("scales", d.ListFloat, [0.0, 0.0]),
        ],
    )
    refuses = {"scales": "how a board weighs it against `size` is not documented"}
    notes = ("Warns of an x without a format tag.",)
    moves = ("x",)

    def check_attrs(self) -> None:
        if self.align_corners and self.half_pixel_centers:
            raise OperatorError("align_corners and half_pixel_centers exclude each other")

    @property
    def _axes(self) -> tuple[int, int]:
        return (2, 3) if channel_axis(self.node, 0, 4) == 1 else (1, 2)

    @property
    def _offsets(self) -> tuple[float, float]:
        """What is added to a pixel's number before it is scaled, and after."""
        return 0.5 * self.half_pixel_centers, 0.5 * self.align_corners

    def infer(self, x: TensorType, size: TensorType) -> TensorType:
        require_rank("x", x, 4)
        require_shape("size", size, (2,), "the new H and W")
        sizes, first = sizes_in("size", size), self._axes[0]
        if 0 in (*sizes, *x.shape[first : first + 2]):
            raise ShapeError(f"x {x} and size {list(sizes)} must have at least one pixel along H and W")
        return TensorType(x.dtype, x.shape[:first] + (sizes if len(sizes) == 2 else (-1, -1)) + x.shape[first + 2 :])

    def index_rule(self, *_: TensorType) -> IndexRule:
        spelt = spelt_axes(4, dict.fromkeys(self._axes, "_"))
        return IndexRule({"x": spelt}, {"y": spelt}, linear=["x"])

    def limits(self, x: TensorType, size: TensorType) -> Iterator[str]:
        if not tagged_format(self.node, 0, ("NCHW", "NHWC")):
            yield "x has no format tag, and is taken as NCHW; say which it is with set_format"

    def kernel(self, x: Array, size: Array) -> Array:
        (before, after), trim = self._offsets, int(self.align_corners)
        for axis, new in zip(self._axes, size.tolist(), strict=True):
            scale = np.float32(x.shape[axis] - trim) / np.float32(max(new - trim, 1))
            places = (np.arange(new, dtype=np.float32) + before) * scale + after
            x = x.take(places.astype(np.int64), axis, mode="clip")
        return x

    def lower(self, onnx: Emitter, x: Operand, size: Operand) -> Operand:
        (before, after), trim, sizes, y = self._offsets, int(self.align_corners), int64_vector(onnx, size), x
        if sizes.value is None:
            onnx.require(onnx.Greater(sizes, 0))
        for k, axis in enumerate(self._axes):
            old, new = (onnx.cast(n, d.FLOAT) for n in (onnx.dim(x, axis), onnx.Gather(sizes, k)))
            places = (onnx.Range(0, new, 1) + before) * ((old - trim) / onnx.Max(new - trim, 1)) + after
            y = onnx.Gather(y, onnx.cast(onnx.Min(places, old - 1), d.INT64), axis=axis)
        return y

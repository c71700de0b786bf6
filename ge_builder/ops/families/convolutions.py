"""Convolution of volumes, and the transpose of the convolution of images."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Node, Proto, Size, TensorType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.conv_pool.sliding import Slide, above_limit, axis_order, relaid
from ge_builder.ops.families.matmul import RESERVED_OFFSET, accumulator
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, convolution
from ge_builder.ops.inference.formats import tagged_format
from ge_builder.ops.inference.rules import (
    differ,
    product,
    promote,
    require_dtype,
    require_integer,
    require_rank,
    require_shape,
    sizes_in,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand


def _spelt(layout: str, n: str, c: str) -> str:
    return " ".join({"N": n, "C": c}.get(axis, "_") for axis in layout)


class _Convolution(Op):
    """The hooks work with the channels first: x as [N, C, ...] and the filter as [N, C, ...] too."""

    letters: ClassVar[str]
    """The axes that the window moves along."""
    filter_slot: ClassVar[int]
    promotes = ("x", "filter")
    one_dtype = True
    refuses = RESERVED_OFFSET | {"offset_x": "only Conv2D fills its padding with it here"}
    notes = ("Warns of a stride above 63, and of a padding or dilation above 255, along H or W.",)

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        if tag := tagged_format(node, self.filter_slot - 1, self.choices["data_format"]):
            self.data_format = tag

    @property
    def channels_first(self) -> str:
        return f"NC{self.letters}"

    @property
    def filter_format(self) -> str:
        formats = (self.channels_first, f"N{self.letters}C", f"{self.letters}CN")
        untagged = formats[0] if self.data_format == formats[0] else formats[2]
        return tagged_format(self.node, self.filter_slot, formats) or untagged

    def spatial(self, items: Sequence[int]) -> list[int]:
        return [items[self.data_format.index(axis)] for axis in self.letters]

    def require_spatial(self, name: str, least: int) -> None:
        items, layout = getattr(self, name), self.data_format
        if len(items) != len(layout) or min(items) < least or any(items[layout.index(k)] != least for k in "NC"):
            raise OperatorError(
                f"{name}={items} must be {len(layout)} numbers from {least} up in {layout} order, {least} for N and C"
            )

    def check_attrs(self) -> None:
        self.require_spatial("strides", 1)
        self.require_spatial("dilations", 1)
        if len(self.pads) != 2 * len(self.letters) or min(self.pads) < 0:
            raise OperatorError(f"pads={self.pads} must be before and after each of {self.letters}, none negative")
        if self.groups < 1:
            raise OperatorError(f"groups={self.groups} must be above 0")

    def limits(self, *_: object) -> Iterator[str]:
        yield from above_limit("a stride", self.spatial(self.strides)[-2:], 63)
        yield from above_limit("a pad", self.pads[-4:], 255)
        yield from above_limit("a dilation", self.spatial(self.dilations)[-2:], 255)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [accumulator(promote(operands[self.filter_slot - 1].dtype, operands[self.filter_slot].dtype))]

    def filter_sizes(self, x: TensorType, weights: TensorType) -> list[int]:
        """Check both operands, and return the filter's sizes with the channels first."""
        require_dtype("x", x, d.REAL_NUMBER, "a floating-point or integer")
        require_rank("x", x, len(self.data_format))
        require_rank("filter", weights, len(self.data_format))
        found = [weights.shape[axis] for axis in axis_order(self.filter_format, self.channels_first)]
        if 0 in found[2:] or (found[0] > 0 and found[0] % self.groups):
            raise ShapeError(
                f"filter {weights} ({self.filter_format}) must have a window that is not empty, "
                f"and an N that divides into groups={self.groups}"
            )
        return found

    def result(self, x: TensorType, taken: int, bias: TensorType | None, sizes: Sequence[int]) -> TensorType:
        """y, with `sizes` from its channels on. The filter is made for `taken` channels of x."""
        if differ(channels := x.shape[self.data_format.index("C")], taken):
            raise ShapeError(
                f"x {x} ({self.data_format}) has {channels} channels, but the filter ({self.filter_format}) with "
                f"groups={self.groups} takes {taken}"
            )
        if bias is not None:
            require_shape("bias", bias, (sizes[0],), "one for each output channel")
            if x.dtype in INTEGRAL:
                require_integer("bias", bias)
        shape = (x.shape[0], *sizes)
        return TensorType(
            accumulator(x.dtype), tuple(shape[k] for k in axis_order(self.channels_first, self.data_format))
        )

    def rule(self, filter_n: str, filter_c: str, shape_in: Sequence[str] = ()) -> IndexRule:
        """The index rule, in which x's channels are c and y's are o. `shape_in` names an input that holds y's shape."""
        grouped = {name: f"(g {name})" for name in "co"}
        inputs = {"x": _spelt(self.data_format, "n", grouped["c"]), "bias": grouped["o"]}
        y = _spelt(self.data_format, "n", grouped["o"])
        return IndexRule(
            inputs | {"filter": _spelt(self.filter_format, grouped[filter_n], filter_c)},
            {"y": y},
            {"g": self.groups},
            reduced={"c": "sum"},
            linear=["x", "filter"],
            added=["bias"],
            states=dict.fromkeys(shape_in, y) | {"groups": "g"},
        )

    def slides(self, sizes: Sequence[int], window: Sequence[int]) -> list[Slide]:
        strides, dilations = self.spatial(self.strides), self.spatial(self.dilations)
        return list(map(Slide, sizes, window, strides, self.pads[::2], self.pads[1::2], dilations))

    def grouped(self, x: Array, weights: Array) -> tuple[Array, Array]:
        """x as [batch, group, channel, ...] and the filter as [group, N, C, ...], in the dtype of the sums."""
        dtype = np.int64 if x.dtype.kind in "iu" else x.dtype
        x = x.transpose(axis_order(self.data_format, self.channels_first)).astype(dtype, copy=False)
        weights = weights.transpose(axis_order(self.filter_format, self.channels_first)).astype(dtype, copy=False)
        return (
            x.reshape(len(x), self.groups, x.shape[1] // self.groups, *x.shape[2:]),
            weights.reshape(self.groups, len(weights) // self.groups, *weights.shape[1:]),
        )

    def finished(self, y: Array, bias: Array | None) -> Array:
        """The result from [batch, group, channel, ...]."""
        y = y.reshape(len(y), y.shape[1] * y.shape[2], *y.shape[3:])
        y = y if bias is None else y + bias.reshape(-1, *[1] * len(self.letters))
        return y.transpose(axis_order(self.channels_first, self.data_format))

    def emit(
        self, onnx: Emitter, op_type: str, x: Operand, weights: Operand, bias: Operand | None, **attrs: Any
    ) -> Operand:
        if x.dtype is not d.FLOAT:
            raise NoOnnxForm("ONNX Runtime computes it only in float32")
        (y,) = onnx.multi(
            op_type,
            1,
            relaid(onnx, x, self.data_format, self.channels_first),
            relaid(onnx, weights, self.filter_format, self.channels_first),
            bias and onnx.cast(bias, d.FLOAT),
            strides=self.spatial(self.strides),
            dilations=self.spatial(self.dilations),
            pads=[*self.pads[::2], *self.pads[1::2]],
            group=self.groups,
            **attrs,
        )
        return relaid(onnx, y, self.channels_first, self.data_format)


def _taps(slides: Sequence[Slide]) -> Iterator[tuple[Any, Any]]:
    """Indices for each place in the window: of it in the filter, and of what passes under it in the padded tensor."""
    places = np.ndindex(*(slide.window for slide in slides))
    for place, under in zip(places, itertools.product(*(slide.taps() for slide in slides)), strict=True):
        yield (..., *place), (..., *under)


def _mixed(matrices: Array, x: Array) -> Array:
    """Each group's matrix times that group's channels of x, which is [batch, group, channel, ...]."""
    y: Array = matrices @ x.reshape(*x.shape[:3], math.prod(x.shape[3:]))
    return y.reshape(*y.shape[:3], *x.shape[3:])


def _attrs(data_format: str) -> list[Attr]:
    return [
        Attr("strides", d.ListInt),
        Attr("pads", d.ListInt),
        Attr("dilations", d.ListInt, [1] * len(data_format)),
        Attr("groups", d.Int, 1),
        Attr("data_format", d.String, data_format),
    ]


class Conv3D(_Convolution):
    """y = the convolution of the volumes x with `filter`, plus `bias`: Conv2D with an axis D before H and W.

    `strides` and `dilations` have five entries in the order of x's format, and `pads` is [head, tail, top, bottom,
    left, right]. The filter is laid out as its format tag says, with N for the output channels. Without a tag it is
    DHWCN beside an NDHWC x, and NCDHW beside an NCDHW x.
    """

    family = "conv_pool"
    _TYPES = d.FLOATS | d.dtypes("INT8 HIFLOAT8")
    proto = Proto(
        [
            Input("x", _TYPES),
            Input("filter", _TYPES),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("offset_w", {d.INT8}),
        ],
        [Output("y", d.FLOATS | d.dtypes("INT32 HIFLOAT8"))],
        [*_attrs("NDHWC"), Attr("offset_x", d.Int, 0)],
    )
    choices = {"data_format": ("NDHWC", "NCDHW")}
    letters, filter_slot = "DHW", 1

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None, _: object) -> TensorType:
        outputs, inputs, *window = self.filter_sizes(x, weights)
        slides = self.slides(self.spatial(x.shape), window)
        for axis, slide in zip(self.letters, slides, strict=True):
            if slide.steps == 0:
                raise ShapeError(f"the window spans {slide.span} along {axis}, more than x {x} with its padding")
        taken = product([inputs, self.groups])
        return self.result(x, taken, bias, [outputs, *(slide.steps for slide in slides)])

    def work(self, load: Load, x: TensorType, weights: TensorType, *_: object) -> Work:
        return convolution(x, weights, self.results[0], self.data_format)

    def index_rule(self, *_: object) -> IndexRule:
        return self.rule("o", "c")

    def kernel(self, x: Array, weights: Array, bias: Array | None, _: object) -> Array:
        x, weights = self.grouped(x, weights)
        slides = self.slides(x.shape[3:], weights.shape[3:])
        padded = np.pad(x, [(0, 0)] * 3 + [(slide.before, slide.after) for slide in slides])
        y = np.zeros((len(x), *weights.shape[:2], *(slide.steps for slide in slides)), x.dtype)
        for place, under in _taps(slides):
            y += _mixed(weights[place], padded[under])
        return self.finished(y, bias)

    def lower(self, onnx: Emitter, x: Operand, weights: Operand, bias: Operand | None, _: object) -> Operand:
        return self.emit(onnx, "Conv", x, weights, bias)


class Conv2DTranspose(_Convolution):
    """y = the gradient of Conv2D's input, for the gradient x of its result, plus `bias`: `conv_transpose2d`.

    The attributes and the filter's layout are that Conv2D's, so the filter's N is the channels of x. `input_size` is
    the shape of y. Its H is (x's H - 1) * stride + (window - 1) * dilation + 1 - pads + output_padding, or larger by
    less than the stride, and so is its W. An `input_size` of zeros asks for the least size (suggested).
    """

    family = "conv_pool"
    _TYPES = d.HALVES | {d.INT8}
    proto = Proto(
        [
            Input("input_size", d.INDEX),
            Input("x", _TYPES),
            Input("filter", _TYPES),
            OptionalInput("bias", d.dtypes("FLOAT16 FLOAT INT32")),
            OptionalInput("offset_w", {d.INT8}),
        ],
        [Output("y", d.FLOATS | {d.INT32})],
        [*_attrs("NHWC"), Attr("output_padding", d.ListInt, [0, 0, 0, 0]), Attr("offset_x", d.Int, 0)],
    )
    choices = {"data_format": ("NHWC", "NCHW")}
    also_on_boards = frozenset({d.FLOAT})
    letters, filter_slot = "HW", 2

    def check_attrs(self) -> None:
        super().check_attrs()
        self.require_spatial("output_padding", 0)

    def _reach(self, x: Sequence[int], weights: Sequence[int]) -> list[int]:
        """The H and W of y with no output padding."""
        window = [weights[self.filter_format.index(axis)] for axis in self.letters]
        return [
            s.size * s.stride + s.span - s.stride - s.before - s.after
            if all(n >= 0 or isinstance(n, Size) for n in (s.size, s.window))
            else -1
            for s in self.slides(self.spatial(x), window)
        ]

    def infer(
        self, input_size: TensorType, x: TensorType, weights: TensorType, bias: TensorType | None, _: object
    ) -> TensorType:
        taken, outputs, *window = self.filter_sizes(x, weights)
        require_shape("input_size", input_size, (4,))
        stated = sizes_in("input_size", input_size)
        stated = stated if len(stated) == 4 else (-1,) * 4
        derived, sizes = not any(stated), [product([outputs, self.groups])]
        for k, reach in enumerate(self._reach(x.shape, weights.shape)):
            known = min(self.spatial(x.shape)[k], window[k]) >= 0
            least = reach + self.spatial(self.output_padding)[k] if known or isinstance(reach, Size) else -1
            size, most = least if derived else self.spatial(stated)[k], least + self.spatial(self.strides)[k] - 1
            if known and least < 1:
                raise ShapeError(f"pads={self.pads} leave nothing along {self.letters[k]} of what x {x} gives")
            if known and size >= 0 and not least <= size <= most:
                raise ShapeError(
                    f"input_size {list(stated)} ({self.data_format}) must have {least} to {most} along "
                    f"{self.letters[k]}, for x {x} and filter {weights} ({self.filter_format})"
                )
            sizes.append(size)
        y = self.result(x, taken, bias, sizes)
        if not derived and any(map(differ, stated, y.shape)):
            raise ShapeError(f"input_size {list(stated)} must have the batch and the channels of the result {y}")
        return y

    def work(self, load: Load, input_size: TensorType, x: TensorType, weights: TensorType, *_: object) -> Work:
        return convolution(x, weights, x, self.data_format)

    def index_rule(self, input_size: TensorType, *_: object) -> IndexRule:
        derived = input_size.value is not None and not input_size.value.any()
        return self.rule("c", "o", [] if derived else ["input_size"])

    def kernel(self, input_size: Array, x: Array, weights: Array, bias: Array | None, _: object) -> Array:
        x, weights = self.grouped(x, weights)
        sizes = self.spatial(self.results[0].shape)
        slides = self.slides(sizes, weights.shape[3:])
        padded = np.zeros((*x.shape[:2], weights.shape[2], *(s.before + s.size + s.after for s in slides)), x.dtype)
        for place, under in _taps(slides):
            padded[under][..., : x.shape[3], : x.shape[4]] += _mixed(weights[place].swapaxes(1, 2), x)
        rows, columns = (slice(s.before, s.before + s.size) for s in slides)
        return self.finished(padded[..., rows, columns], bias)

    def lower(
        self, onnx: Emitter, input_size: Operand, x: Operand, weights: Operand, bias: Operand | None, _: object
    ) -> Operand:
        extra, reach = self.spatial(self.output_padding), self._reach(x.shape, weights.shape)
        sizes = self.spatial(self.results[0].shape)
        settled = min(*sizes, *reach) >= 0
        if settled:
            extra = [size - least for size, least in zip(sizes, reach, strict=True)]
        derived = input_size.value is not None and not input_size.value.any()
        if not (settled or derived or max(self.strides) == 1):
            raise NoOnnxForm("the output padding depends on a size that is known only at run time")
        if any(amount >= stride for amount, stride in zip(extra, self.spatial(self.strides), strict=True)):
            raise NoOnnxForm("ONNX needs an output padding that is less than the stride")
        y = self.emit(onnx, "ConvTranspose", x, weights, bias, output_padding=extra)
        if not derived and (input_size.value is None or min(*x.shape, *weights.shape) < 0):
            onnx.require(onnx.Equal(onnx.Shape(y), onnx.cast(input_size, d.INT64)))
        return y

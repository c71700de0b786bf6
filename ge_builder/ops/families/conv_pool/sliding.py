"""The window that convolution and pooling move over an image, and the image's layouts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Size, TensorType
from ge_builder.ops.base import Op
from ge_builder.ops.lowering.emitter import Emitter, Operand

IMAGE_FORMATS = ("NHWC", "NCHW")


class Slide(NamedTuple):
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


def axis_order(source: str, target: str) -> list[int]:
    return [source.index(axis) for axis in target]


def relaid(onnx: Emitter, x: Operand, source: str, target: str) -> Operand:
    return x if source == target else onnx.Transpose(x, perm=axis_order(source, target))


def onnx_pads(slides: Sequence[Slide]) -> list[int]:
    return [slide.before for slide in slides] + [slide.after for slide in slides]


def above_limit(name: str, numbers: Sequence[int], most: int) -> Iterator[str]:
    if max(numbers) > most:
        yield f"{name} is {max(numbers)}, and the limit is {most}"


class Sliding(Op):
    def spatial(self, items: Sequence[int]) -> list[int]:
        return [items[self.data_format.index(axis)] for axis in "HW"]

    def require_spatial(self, name: str) -> None:
        items = getattr(self, name)
        if len(items) != 4 or min(items) < 1 or any(items[self.data_format.index(axis)] != 1 for axis in "NC"):
            raise OperatorError(f"{name}={items} must be 4 positive numbers in {self.data_format} order, 1 for N and C")

    def require_pads(self) -> None:
        if len(self.pads) != 4 or min(self.pads) < 0:
            raise OperatorError(f"pads={self.pads} must be [top, bottom, left, right], none negative")

    def result_shape(self, x: TensorType, slides: Sequence[Slide], channels: int) -> tuple[int, ...]:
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

    def windows(self, x: Array, slides: Sequence[Slide], fill: Any) -> Iterator[Array]:
        """For each place in the window, row by row, what passes under it, as NHWC."""
        pads = [(0, 0), *((slide.before, slide.after) for slide in slides), (0, 0)]
        padded = np.pad(x.transpose(axis_order(self.data_format, "NHWC")), pads, constant_values=fill)
        for rows, columns in itertools.product(*(slide.taps() for slide in slides)):
            yield padded[:, rows, columns]

    def from_nhwc(self, y: Array) -> Array:
        return y.transpose(axis_order("NHWC", self.data_format))

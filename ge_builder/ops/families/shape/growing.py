"""Make a tensor larger by repeating or padding it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, Shape, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.compute.conversion import converted_like, emit_converted
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import (
    beyond_an_a2,
    broadcasts_to,
    integer_vector,
    may_equal,
    product,
    require_integer,
    require_one_element,
    sizes_in,
)
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import END, as_scalar, int64_vector, require_no_negatives, shape_of, widened_if

_TYPES = d.BASIC | d.FLOAT8S | {d.BOOL}
_PADDED = _TYPES | d.FLOAT4S | d.dtypes("FLOAT8_E8M0")


class BroadcastTo(Mover):
    """y = x repeated along its axes of size 1, and along new leading ones, until it has `shape`.

    A size of -1 keeps x's own, which is 1 for a new axis.
    """

    _BROADCAST = _TYPES | d.dtypes("STRING")
    proto = Proto([Input("x", _BROADCAST), Input("shape", d.INDEX)], [Output("y", _BROADCAST)])

    @staticmethod
    def _target(x: TensorType, shape: TensorType) -> Shape:
        given = integer_vector("shape", shape)
        if given is None:
            return UNKNOWN_RANK
        if (least := min((size or 0 for size in given), default=0)) < -1:
            raise ShapeError(f"shape holds {least}, and may hold no negative size but -1")
        own = ((1,) * len(given) + x.shape)[x.rank :] if x.ranked else (-1,) * len(given)
        entries = zip(own, given, shape.elements or (), strict=True)
        return tuple(old if number == -1 else -1 if new is None else new for old, number, new in entries)

    def infer(self, x: TensorType, shape: TensorType) -> TensorType:
        target = self._target(x, shape)
        if not x.ranked or target == UNKNOWN_RANK:
            return TensorType(x.dtype, target)
        if not broadcasts_to(x.shape, target):
            raise ShapeError(f"x {x} does not broadcast to shape {list(target)}")
        own = (1,) * (len(target) - x.rank) + x.shape
        return TensorType(x.dtype, tuple(old if old > 1 else new for old, new in zip(own, target, strict=True)))

    def index_rule(self, x: TensorType, shape: TensorType) -> IndexRule:
        y = axes(self.results[0].rank)
        own = " ".join(y.split()[self.results[0].rank - x.rank :])
        return IndexRule({"x": own}, {"y": y}, linear=["x"], states={"shape": y}, copies=True)

    def kernel(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, shape: Operand) -> Operand:
        wanted = int64_vector(onnx, shape)
        kept = onnx.Equal(wanted, -1) if wanted.value is None or -1 in wanted.value else None
        y = onnx.Expand(widened_if(onnx, x, [d.BF16]), wanted if kept is None else onnx.Where(kept, 1, wanted))
        if shape.value is None or -1 in x.shape:
            fits = onnx.Equal(onnx.Shape(y), wanted)  # ONNX would also broadcast the shape to x
            onnx.require(fits if kept is None else onnx.Or(kept, fits))
        return y


class Tile(Mover):
    """y = x repeated multiples[i] times along axis i. The shorter of the two gets leading 1s, as in NumPy."""

    _TILED = _TYPES - d.dtypes("COMPLEX32")
    proto = Proto([Input("x", _TILED), Input("multiples", d.INDEX)], [Output("y", _TILED)])
    most_axes = 8
    notes = ("Warns when `multiples` is shorter than x's shape, which GE's shape inference misreads.",)

    def limits(self, x: TensorType, multiples: TensorType) -> Iterator[str]:
        if 0 <= multiples.size < x.rank:
            yield f"multiples {multiples} must have an element for each axis of x {x}"

    def infer(self, x: TensorType, multiples: TensorType) -> TensorType:
        times = sizes_in("multiples", multiples)
        if not x.ranked or times == UNKNOWN_RANK:
            return TensorType(x.dtype, UNKNOWN_RANK)
        extra = len(times) - x.rank
        return TensorType(x.dtype, tuple(map(product, zip((1,) * extra + x.shape, (1,) * -extra + times, strict=True))))

    def index_rule(self, x: TensorType, multiples: TensorType) -> IndexRule | None:
        rank, times = self.results[0].rank, sizes_in("multiples", multiples)
        if not all(map(sizes.is_expressed, times)):
            return None
        repeats = {f"r{k}": n for k, n in enumerate((1,) * (rank - len(times)) + times)}
        return IndexRule(
            {"x": " ".join(axes(rank).split()[rank - x.rank :])},
            {"y": " ".join(f"(r{k} a{k})" for k in range(rank))},
            repeats | {f"a{k}": n for k, n in enumerate((1,) * (rank - x.rank) + x.shape)},
            linear=["x"],
            states={"multiples": " ".join(list(repeats)[rank - len(times) :])},
            copies=True,
        )

    def kernel(self, x: Array, multiples: Array) -> Array:
        return np.tile(x, multiples.ravel().tolist())

    def lower(self, onnx: Emitter, x: Operand, multiples: Operand) -> Operand:
        require_no_negatives(onnx, multiples)
        times, extra = int64_vector(onnx, multiples), product(multiples.shape) - x.rank
        if extra > 0:
            x = onnx.Unsqueeze(x, range(extra))
        elif extra < 0:
            times = onnx.Concat([1] * -extra, times, axis=0)
        return onnx.Tile(widened_if(onnx, x, [d.FLOAT16, d.BF16]), times)


_SOURCES: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "reflect": lambda i, size: (-i, 2 * size - 2 - i),
    "symmetric": lambda i, size: (-1 - i, 2 * size - 1 - i),
    "edge": lambda i, size: (0, size - 1),
    "circular": lambda i, size: (i + size, i - size),
}
"""For each mode, the index that a position `i` before, and one after, an axis is read from."""


class _Pad(Mover):
    mode = "constant"
    paddings_contiguous = True
    notes: ClassVar[Sequence[str]] = ("Warns of a scalar x, and of 8-bit and 4-bit floats, which an A2 does not pad.",)

    def limits(self, x: TensorType, *_: object) -> Iterator[str]:
        yield from beyond_an_a2(x.dtype)
        if not x.rank:
            yield f"x {x} must have an axis"
        if self.mode in ("symmetric", "circular"):
            yield f'an A2 has no mode="{self.mode}"'

    def _sides(self, flat: Any) -> tuple[Any, Any]:
        """The amounts before, and those after, each axis."""
        half = len(flat) // 2
        return (flat[::2], flat[1::2]) if self.paddings_contiguous else (flat[:half], flat[half:])

    def infer(self, x: TensorType, paddings: TensorType, value: TensorType | None = None) -> TensorType:
        require_integer("paddings", paddings)
        if value is not None:
            require_one_element("constant_values", value)
        if not x.ranked:
            return x
        layouts = [(2 * x.rank,), (x.rank, 2)] + [(2, x.rank)] * (not self.paddings_contiguous)
        if paddings.ranked and not any(may_equal(paddings.shape, layout) for layout in layouts):
            raise ShapeError(f"paddings {paddings} must have shape [{x.rank}, 2] or [{2 * x.rank}], to pad x {x}")
        sides = self._sides(paddings.ints or (None,) * 2 * x.rank)
        shape = [self._size(x, k, pair) for k, pair in enumerate(zip(*sides, strict=True))]
        for k, pair in enumerate(self._pairs(x, paddings)):
            if shape[k] < 0 and None not in pair:
                shape[k] = sizes.total([x.shape[k], *pair])
        return TensorType(x.dtype, tuple(shape))

    def _pairs(self, x: TensorType, paddings: TensorType) -> list[tuple[Any, Any]]:
        return list(zip(*self._sides(paddings.elements or (None,) * 2 * x.rank), strict=True))

    def index_rule(self, x: TensorType, paddings: TensorType, value: TensorType | None = None) -> IndexRule:
        padded = {k: pair for k, pair in enumerate(self._pairs(x, paddings)) if pair != (0, 0)}
        zeros = value is None or (value.value is not None and not value.value.any())
        grows = all(n is not None and (n >= 0 or type(n) is sizes.Size) for pair in padded.values() for n in pair)
        if not (self.mode == "constant" and zeros and grows):
            kept = axes(x.rank, dict.fromkeys(padded, "_"))
            return IndexRule({"x": kept}, {"y": kept}, linear=["x"] * (self.mode != "constant" or zeros))
        sides = [[f"{side}{k}" if k in padded else "0" for k in range(x.rank)] for side in "be"]
        stated = [*chain(*zip(*sides, strict=True))] if self.paddings_contiguous else [*chain(*sides)]
        return IndexRule(
            {"x": axes(x.rank)},
            {"y": axes(x.rank, {k: f"[b{k}|a{k}|e{k}]" for k in padded})},
            {f"{side}{k}": n for k, pair in padded.items() for side, n in zip("be", pair, strict=True)},
            linear=["x"],
            states={"paddings": " ".join(stated)},
            copies=True,
        )

    def _size(self, x: TensorType, axis: int, pair: Sequence[int | None]) -> int:
        size, known = x.shape[axis], [amount for amount in pair if amount is not None]
        if size < 0 or len(known) < 2:
            return -1
        most = {"constant": END, "edge": END if size else 0, "reflect": max(size - 1, 0)}.get(self.mode, size)
        if max(known) > most:
            raise ShapeError(f"{self.mode} mode can pad axis {axis} of x {x} by at most {most}, not by {max(known)}")
        if size + sum(min(amount, 0) for amount in known) < 0:
            raise ShapeError(f"paddings {known} crop more than there is along axis {axis} of x {x}")
        return size + sum(known)

    def kernel(self, x: Array, paddings: Array, value: Array | None = None) -> Array:
        pairs = list(zip(*self._sides(paddings.ravel().tolist()), strict=True))
        if self.mode != "constant":
            for axis, (before, after) in enumerate(pairs):
                size = x.shape[axis]
                i = np.arange(-before, size + after)
                x = x.take(np.select([i < 0, i >= size], _SOURCES[self.mode](i, size), i), axis)
            return x
        y = np.full(self.results[0].shape, 0 if value is None else converted_like(value, x).reshape(()), x.dtype)
        kept = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pairs, strict=True))]
        y[tuple(slice(max(a, 0), max(a, 0) + size) for size, (a, _) in zip(kept.shape, pairs, strict=True))] = kept
        return y

    def lower(self, onnx: Emitter, x: Operand, paddings: Operand, value: Operand | None = None) -> Operand:
        if not x.rank:
            return x
        if -1 in paddings.shape:
            raise NoOnnxForm("the number of paddings is known only at run time")
        flat = int64_vector(onnx, paddings)
        before, after = (
            onnx.Gather(flat, side) if flat.value is None else onnx.constant(flat.value[side])
            for side in self._sides(list(range(2 * x.rank)))
        )
        crops = flat.value is None or flat.value.min() < 0
        if crops:
            starts, stops = onnx.Max(-before, 0), shape_of(onnx, x) + onnx.Min(after, 0)
            onnx.require(onnx.LessOrEqual(starts, stops))
        if self.mode != "constant":
            return self._emit_gathers(onnx, x, before, after)
        y = widened_if(onnx, x, [d.FLOAT16, d.BF16, d.INT16, *d.dtypes("UINT16")])
        filler = None
        if value is not None:
            filler = emit_converted(onnx, as_scalar(onnx, value), x.ge_dtype)
            filler = onnx.cast(filler, y.dtype)
        if crops:
            y, before, after = onnx.Slice(y, starts, stops), onnx.Max(before, 0), onnx.Max(after, 0)
        if before.value is not None and after.value is not None:
            return onnx.Pad(y, np.concatenate([before.value, after.value]), filler)
        return onnx.Pad(y, onnx.Concat(before, after, axis=0), filler)

    def _emit_gathers(self, onnx: Emitter, x: Operand, before: Operand, after: Operand) -> Operand:
        y = x
        for axis in range(x.rank):
            if before.value is None or after.value is None or before.value[axis] or after.value[axis]:
                size = onnx.Squeeze(onnx.dim(x, axis))
                i = onnx.Range(-onnx.Gather(before, axis), size + onnx.Gather(after, axis), 1)
                early, late = _SOURCES[self.mode](i, size)
                indices = onnx.Where(onnx.Less(i, 0), early, onnx.Where(onnx.Less(i, size), i, late))
                require_no_negatives(onnx, indices)
                y = onnx.Gather(y, indices, axis=axis)
        return y


class Pad(_Pad):
    """y = x with paddings[i][0] zeros before axis i and paddings[i][1] after it. Negative amounts crop."""

    proto = Proto([Input("x", _PADDED), Input("paddings", d.INDEX)], [Output("y", _PADDED)])


class PadV3(_Pad):
    """y = x with `paddings` elements added before and after each axis, first axis first.

    `paddings` is [before 0, after 0, before 1, ...], flat or as pairs; without `paddings_contiguous` it is every
    "before", then every "after". `mode` says what is added, as in NumPy's `pad`: "constant" (`constant_values` in
    x's dtype, or zero), "reflect", "symmetric", "edge" or "circular". Negative amounts crop, after the padding.
    """

    proto = Proto(
        [Input("x", _PADDED), Input("paddings", d.INDEX), OptionalInput("constant_values", _PADDED)],
        [Output("y", _PADDED)],
        [Attr("mode", d.String, "constant"), Attr("paddings_contiguous", d.Bool, True)],
    )
    choices = {"mode": ("constant", *_SOURCES)}
    notes = (*_Pad.notes, 'Warns of the modes "symmetric" and "circular", which an A2 lacks.')

"""Rectangular parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType, polynomial, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import integer_vector
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import END, int64_vector, known_ints, shape_of, vector_of

_TYPES = d.BASIC | d.FLOAT8S
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
Ints = Sequence[int | None]


def _equally_long(**vectors: TensorType) -> list[Ints] | None:
    """The integers of each vector, or None while nothing tells how many there are."""
    found = [integer_vector(name, x) for name, x in vectors.items()]
    lengths = {len(ints) for ints in found if ints is not None}
    if len(lengths) > 1:
        raise ShapeError(" and ".join(f"{name} {x}" for name, x in vectors.items()) + " must be equally long")
    return [(None,) * max(lengths) if ints is None else ints for ints in found] if lengths else None


def _elements(vector: TensorType, length: int) -> Ints:
    return vector.elements or (None,) * length


class _Cuts:
    """The index rule of a slice, axis by axis. A cut axis is the pieces before, inside and after the slice."""

    def __init__(self) -> None:
        self.x: list[str] = []
        self.y: list[str] = []
        self.starts: list[str] = []
        self.counts: list[str] = []
        self.stops: list[str] = []
        self._sizes: dict[str, int] = {}
        self._shrunk: list[str] = []
        self._copies = True

    def add(self, axis: int, size: int, start: int | None, count: int, *, shrinks: bool = False) -> None:
        before, inside = f"b{axis}", f"n{axis}"
        if start == 0 and sizes.same(count, size) and not shrinks:
            self._note(inside, inside, "0", inside, inside)
        elif start is None or not sizes.is_expressed(count):
            self._note("_", "" if shrinks else "_", "_", "_", "_")
            self._copies = False
        else:
            self._sizes |= {before: start, inside: count}
            self._shrunk += [inside] * shrinks
            self._note(
                f"[{before}|{inside}|e{axis}]", "" if shrinks else inside, before, inside, f"[{before}|{inside}]"
            )

    def add_strided(self, axis: int, step: int) -> None:
        """An axis of which one element in each `step` is kept."""
        self._note(f"(n{axis} {step})", f"n{axis}", "_", "_", f"(n{axis} {step})")
        self._copies = False

    def _note(self, *texts: str) -> None:
        for notes, text in zip((self.x, self.y, self.starts, self.counts, self.stops), texts, strict=True):
            notes.append(text)

    def rule(self, **states: Sequence[str]) -> IndexRule:
        stated = {name: " ".join(entries) for name, entries in states.items()}
        y = [axis for axis in self.y if axis]
        if self._shrunk and y:  # y has no axis for these pieces, so their factors, of size 1, join its first one
            y[0] = f"({' '.join(self._shrunk)} {y[0].strip('()')})"
        copies = self._copies and bool(y or not self._shrunk)
        return IndexRule(
            {"x": " ".join(self.x)}, {"y": " ".join(y)}, self._sizes, linear=["x"], states=stated, copies=copies
        )


class Slice(Mover):
    """y = x[offsets[0] : offsets[0] + size[0], ...], which must lie inside x. A size of -1 runs to the end."""

    _SLICED = _TYPES | d.FLOAT4S | d.dtypes("FLOAT8_E8M0")
    proto = Proto([Input("x", _SLICED), Input("offsets", d.INDEX), Input("size", d.INDEX)], [Output("y", _SLICED)])
    reads_part_of = ("x",)

    def infer(self, x: TensorType, offsets: TensorType, size: TensorType) -> TensorType:
        vectors = _equally_long(offsets=offsets, size=size)
        if vectors is None:
            return TensorType(x.dtype, (-1,) * x.rank if x.ranked else UNKNOWN_RANK)
        shape = x.shape if x.ranked else (-1,) * len(vectors[0])
        if len(vectors[0]) != len(shape):
            raise ShapeError(f"offsets {offsets} and size {size} must have one element per axis of x {x}")
        for axis, (full, start, count) in enumerate(zip(shape, *vectors, strict=True)):
            if (start or 0) < 0 or (count or 0) < -1 or 0 <= full < (start or 0) + max(count or 0, 0):
                wanted = " and ".join(f"{k} {n}" for k, n in (("offset", start), ("size", count)) if n is not None)
                raise OutOfRangeError(f"a slice of {wanted} does not lie inside axis {axis} of x {x}")
        starts, counts = (_elements(vector, len(shape)) for vector in (offsets, size))
        found = [
            -1 if count is None else count if known != -1 else -1 if start is None else sizes.minus(full, start)
            for full, start, count, known in zip(shape, starts, counts, vectors[1], strict=True)
        ]
        return TensorType(x.dtype, tuple(found))

    def index_rule(self, x: TensorType, offsets: TensorType, size: TensorType) -> IndexRule:
        cut = _Cuts()
        for axis, start in enumerate(_elements(offsets, x.rank)):
            cut.add(axis, x.shape[axis], start, self.results[0].shape[axis])
        return cut.rule(offsets=cut.starts, size=cut.counts)

    def kernel(self, x: Array, offsets: Array, size: Array) -> Array:
        spans = zip(offsets.ravel().tolist(), self.results[0].shape, strict=True)
        return np.asarray(x[tuple(slice(start, start + count) for start, count in spans)])

    def lower(self, onnx: Emitter, x: Operand, offsets: Operand, size: Operand) -> Operand:
        if not x.rank:
            return x
        starts, counts = int64_vector(onnx, offsets), int64_vector(onnx, size)
        if starts.value is not None and counts.value is not None and -1 not in x.shape:
            return onnx.Slice(x, starts, starts.value + self.results[0].shape)
        shape = shape_of(onnx, x)
        room = shape - starts
        counts = onnx.Where(onnx.Equal(counts, -1), room, counts)
        # ONNX clamps what lies outside.
        onnx.require(onnx.GreaterOrEqual(onnx.Min(starts, counts, room - counts), 0))
        return onnx.Slice(x, starts, starts + counts)


@dataclass(frozen=True)
class _Cut:
    """What entry number `entry` of begin, end and strides does to `axis` of x."""

    entry: int
    axis: int
    shrinks: bool
    from_start: bool
    to_end: bool

    def index(self, begin: Any, end: Any, strides: Any) -> slice:
        start, stop = begin[self.entry], end[self.entry]
        return slice(None if self.from_start else start, None if self.to_end else stop, strides[self.entry])


class StridedSlice(Mover):
    """y = x[begin[0]:end[0]:strides[0], ...], as Python slices it; further axes are kept whole.

    Bit i of a mask changes entry i, and the first match wins: `ellipsis_mask` makes it `...`, `new_axis_mask` makes
    it `None`, `shrink_axis_mask` makes it the integer begin[i], and `begin_mask` and `end_mask` leave out a bound.
    Indexing a tensor, as in `x[1:, ..., 0]`, builds this operator.
    """

    proto = Proto(
        [Input("x", _TYPES), Input("begin", d.INDEX), Input("end", d.INDEX), Input("strides", d.INDEX)],
        [Output("y", _TYPES)],
        [Attr(name, d.Int, 0) for name in _MASKS],
    )
    reads_part_of = ("x",)

    def _layout(self, entries: int, rank: int) -> list[_Cut | int | None]:
        """In order: a cut, an axis that is kept whole, or None for a new axis."""
        ellipses = [k for k in range(entries) if self.ellipsis_mask >> k & 1]
        if len(ellipses) > 1:
            raise OperatorError("an index can hold only one ellipsis, but ellipsis_mask has several bits set")
        cuts = [k for k in range(entries) if not (self.ellipsis_mask | self.new_axis_mask) >> k & 1]
        if len(cuts) > rank:
            raise OutOfRangeError(f"there are {len(cuts)} indices for the {rank} axes of x")
        axes = iter(range(rank))
        layout: list[_Cut | int | None] = []
        for k in range(entries):
            if k in cuts:
                bits = (bool(mask >> k & 1) for mask in (self.shrink_axis_mask, self.begin_mask, self.end_mask))
                layout.append(_Cut(k, next(axes), *bits))
            else:
                layout.extend([next(axes) for _ in range(rank - len(cuts))] if k in ellipses else [None])
        return [*layout, *axes]

    def infer(self, x: TensorType, begin: TensorType, end: TensorType, strides: TensorType) -> TensorType:
        vectors = _equally_long(begin=begin, end=end, strides=strides)
        if vectors is None or not x.ranked:
            return TensorType(x.dtype, UNKNOWN_RANK)
        found = []
        begins, ends = (_elements(vector, len(vectors[0])) for vector in (begin, end))
        for item in self._layout(len(vectors[0]), x.rank):
            if not isinstance(item, _Cut):
                found.append(1 if item is None else x.shape[item])
            elif not item.shrinks:
                length = _length(item, x.shape[item.axis], *vectors)
                found.append(
                    length if length >= 0 else _symbolic_length(item, x.shape[item.axis], begins, ends, vectors[2])
                )
            elif (index := vectors[0][item.entry]) is not None and 0 <= x.shape[item.axis] <= max(index, ~index):
                raise OutOfRangeError(f"index {index} is out of range for axis {item.axis} of x {x}")
        return TensorType(x.dtype, tuple(found))

    def index_rule(self, x: TensorType, begin: TensorType, end: TensorType, strides: TensorType) -> IndexRule | None:
        if strides.value is None:
            return None
        steps, cuts, counts = strides.value.ravel().tolist(), _Cuts(), iter(self.results[0].shape)
        begins, stated = _elements(begin, len(steps)), [("_", "_")] * len(steps)
        for item in self._layout(len(steps), x.rank):
            if item is None:
                cuts.y.append(str(next(counts)))
            elif not isinstance(item, _Cut):
                cuts.add(item, x.shape[item], 0, next(counts))
            else:
                size, step = x.shape[item.axis], 1 if item.shrinks else steps[item.entry]
                count = 1 if item.shrinks else next(counts)
                start = 0 if item.from_start and not item.shrinks else _position(begins[item.entry], size)
                written = 0 if item.from_start else begins[item.entry]
                if step > 1 and written in range(step) and size == count * step > 0:
                    cuts.add_strided(item.axis, step)
                else:
                    cuts.add(item.axis, size, start if step == 1 else None, count, shrinks=item.shrinks)
                stated[item.entry] = cuts.starts[-1], cuts.stops[-1]
        return cuts.rule(begin=[pair[0] for pair in stated], end=[pair[1] for pair in stated])

    def kernel(self, x: Array, begin: Array, end: Array, strides: Array) -> Array:
        vectors = [vector.ravel().tolist() for vector in (begin, end, strides)]
        index: list[Any] = [slice(None)] * x.ndim
        for cut in self._layout(begin.size, x.ndim):
            if isinstance(cut, _Cut):
                index[cut.axis] = vectors[0][cut.entry] if cut.shrinks else cut.index(*vectors)
        return x[(*index, ...)].reshape(self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, begin: Operand, end: Operand, strides: Operand) -> Operand:
        steps = known_ints(strides)
        if -1 in (*begin.shape, *end.shape):
            raise NoOnnxForm("the number of indices is known only at run time")
        layout = self._layout(len(steps), x.rank)
        cuts = [item for item in layout if isinstance(item, _Cut)]
        cuts = [c for c in cuts if c.shrinks or not (c.from_start and c.to_end and steps[c.entry] == 1)]
        y = _emit_cuts(onnx, x, cuts, begin, end, steps) if cuts else x
        if shrunk := [cut.axis for cut in cuts if cut.shrinks]:
            y = onnx.Squeeze(y, shrunk)  # fails where an index was out of range, since nothing is left then
        kept = [item for item in layout if not (isinstance(item, _Cut) and item.shrinks)]
        added = [k for k, item in enumerate(kept) if item is None]
        return onnx.Unsqueeze(y, added) if added else y


def _length(cut: _Cut, size: int, begin: Ints, end: Ints, strides: Ints) -> int:
    if strides[cut.entry] == 0:
        raise OperatorError(f"strides[{cut.entry}] is 0, and a slice's step can't be")
    needed = [strides] + [begin] * (not cut.from_start) + [end] * (not cut.to_end)
    if size < 0 or any(vector[cut.entry] is None for vector in needed):
        return -1
    return len(range(size)[cut.index(begin, end, strides)])


def _position(bound: int | None, size: int) -> int | None:
    """Where a bound of a forward slice lies on an axis; None if that depends on more than sizes."""
    if bound is None or (size < 0 and not isinstance(size, sizes.Size)):
        return None
    at, full = sizes.number_of(bound), sizes.number_of(size)
    low, high = polynomial.bounds(at)
    if low < 0 <= high:
        return None
    if low >= 0:  # a bound such as 2**63 - 1 means "to the end"
        return size if low >= 2**31 - 1 > max(size, 0) else sizes.size_of(polynomial.least(at, full))
    return 0 if high <= -(2**31) < -size else sizes.size_of(polynomial.greatest(full + at, 0))


def _symbolic_length(cut: _Cut, size: int, begin: Ints, end: Ints, strides: Ints) -> int:
    step = strides[cut.entry]
    if step is None or (step < 0 and not (cut.from_start and cut.to_end)):
        return -1
    start = 0 if cut.from_start else _position(begin[cut.entry], size)
    stop = size if cut.to_end else _position(end[cut.entry], size)
    if start is None or stop is None or (size < 0 and not isinstance(size, sizes.Size)):
        return -1
    span = polynomial.greatest(sizes.number_of(stop) - sizes.number_of(start), 0)
    return sizes.size_of((span + abs(step) - 1) // abs(step))


def _emit_cuts(onnx: Emitter, x: Operand, cuts: list[_Cut], begin: Operand, end: Operand, steps: list[int]) -> Operand:
    # ONNX clamps backward slices differently, so such an axis is reversed and cut forward: x[a:b:-s] = x[::-1][~a:~b:s]
    backward = [cut.axis for cut in cuts if not cut.shrinks and steps[cut.entry] < 0]
    if backward:
        x = onnx.Slice(x, [-1] * len(backward), [-END] * len(backward), backward, [-1] * len(backward))

    def bound(vector: Operand, cut: _Cut, offset: int = 0) -> int | Operand:
        if vector.value is not None:
            known = known_ints(vector)[cut.entry]
            return ~known if cut.axis in backward else min(known + offset, END)
        value = onnx.Gather(int64_vector(onnx, vector), [cut.entry])
        return -1 - value if cut.axis in backward else value + offset if offset else value

    def stop(cut: _Cut) -> int | Operand:
        if not cut.shrinks:
            return END if cut.to_end else bound(end, cut)
        after = bound(begin, cut, 1)
        return (after or END) if isinstance(after, int) else onnx.Where(onnx.Equal(after, 0), END, after)

    starts = [0 if cut.from_start and not cut.shrinks else bound(begin, cut) for cut in cuts]
    strides = [1 if cut.shrinks else min(abs(steps[cut.entry]), 2**62) for cut in cuts]
    stops = [stop(cut) for cut in cuts]
    return onnx.Slice(x, vector_of(onnx, *starts), vector_of(onnx, *stops), [cut.axis for cut in cuts], strides)

"""Find a rank's plain array in the one-rank graph's: in boxes, each with any order of axes, and maybe scaled."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ge_builder.ir import Array

_MOST_BOXES, _MOST_PLACES = 1024, 32
_PROBE = 8
"""How many elements along each axis are compared before a place is looked at closely."""
_CONVINCING = 64
"""A box of this many elements is not found by chance, so the search ends with the array that holds it."""
_MOST_PROBED = 1 << 14
_MOST_SCANNED_FOR_SCALE = 1 << 24


_limits: Callable[[np.dtype[Any]], Any] = ml_dtypes.finfo


@functools.cache
def rounding(dtype: np.dtype[Any]) -> float:
    """The largest relative error of a number that is rounded to `dtype`."""
    return float(_limits(dtype).eps) / 2 if "float" in dtype.name else 0.0


def rounding_of(number: float, dtype: np.dtype[Any]) -> float:
    """How far a number may be from the one that was rounded to it. One of a few bits is taken to be meant as it is."""
    if not rounding(dtype) or not math.isfinite(number) or (math.frexp(number)[0] * 16).is_integer():
        return 0.0
    return max(rounding(dtype), float(_limits(dtype).smallest_subnormal) / 2 / abs(number))


def _comparable(array: Array) -> Array:
    if array.dtype.kind in "biuc" or array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float32)


@dataclass(eq=False)
class Entry:
    """One of the one-rank graph's weights."""

    key: Hashable
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array | None]
    """Elements that the graph does not hold are NaN."""

    @cached_property
    def _contents(self) -> tuple[Array, np.dtype[Any]]:
        array = self.read()
        array = np.empty(0, np.float32) if array is None else array
        return _comparable(array).ravel(), array.dtype

    @property
    def elements(self) -> Array:
        return self._contents[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._contents[1]


class Box(NamedTuple):
    """Elements `scale * entry.elements[address + index @ strides]`; with no entry, each is `scale`."""

    start: tuple[int, ...]
    extent: tuple[int, ...]
    entry: Entry | None
    address: int
    strides: tuple[int, ...]
    scale: float = 1.0
    error: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.extent)


def places(array: Array, entries: Sequence[Entry]) -> Iterator[list[Box]]:
    """Each way to make up `array`. They differ in the box at its first element, and the likeliest comes first."""
    search = _Search(array, entries)
    corner = (0,) * array.ndim
    for first in search.largest(corner, array.shape):
        boxes, pending = [first], _around(first, array.shape)
        while pending and len(boxes) < _MOST_BOXES and (found := search.largest(*pending[-1])):
            _, extent = pending.pop()
            boxes.append(found[0])
            pending += _around(found[0], extent)
        if not pending:
            yield boxes


def copy_of(array: Array, entry: Entry) -> Box | None:
    """`array` as all of `entry`, reshaped or with its axes in another order."""
    if math.prod(entry.shape) != array.size or entry.dtype != array.dtype:
        return None
    elements, corner = _comparable(array), (0,) * array.ndim
    reshaped = entry.elements.reshape(array.shape)
    orders = itertools.permutations(range(len(entry.shape))) if len(entry.shape) <= 4 else ()
    for view in (reshaped, *(entry.elements.reshape(entry.shape).transpose(order) for order in orders)):
        if view.shape == array.shape and view[corner] == elements[corner] and np.array_equal(view, elements):
            return Box(
                corner,
                array.shape,
                entry,
                0,
                tuple(x // view.itemsize * (n > 1) for x, n in zip(view.strides, view.shape, strict=True)),
            )
    return None


def _around(box: Box, extent: Sequence[int]) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """What is left of a region once `box` is taken from its first corner."""
    left = []
    for axis, (taken, size) in enumerate(zip(box.extent, extent, strict=True)):
        if taken < size:
            start = (*box.start[:axis], box.start[axis] + taken, *box.start[axis + 1 :])
            left.append((start, (*box.extent[:axis], size - taken, *extent[axis + 1 :])))
    return left


def _leading(equal: Array) -> tuple[int, ...]:
    """The extent of a large box of True at the first corner."""
    while not equal.all():
        bad = np.nonzero(~equal)
        shares = [max(int(at.min()), 0) / size for at, size in zip(bad, equal.shape, strict=True)]
        axis = int(np.argmax(shares))
        length = int(bad[axis].min())
        if not length:  # the box is ragged, so halve its outermost long axis
            axis = next(k for k, size in enumerate(equal.shape) if size > 1)
            length = equal.shape[axis] // 2
        equal = equal[(slice(None),) * axis + (slice(length),)]
    return equal.shape


class _Search:
    def __init__(self, array: Array, entries: Sequence[Entry]) -> None:
        self._dtype, self._array = array.dtype, _comparable(array)
        self._entries = list(entries)
        exact, filled = rounding(array.dtype) == 0, int(np.count_nonzero(self._array))
        self._least = 1 if 0 < rounding(array.dtype) < 1e-6 else min(8 if exact else 3, filled)
        """The fewest elements whose equality is no coincidence."""

    def largest(self, start: tuple[int, ...], extent: tuple[int, ...]) -> list[Box]:
        """The largest boxes at the first corner of a region."""
        region = self._array[tuple(slice(at, at + size) for at, size in zip(start, extent, strict=True))]
        first = region.flat[0]
        boxes = self._in_entries(start, region, scaled=False)
        may_be_scaled = region.size > 1 and first != 0 and np.isfinite(first)
        if may_be_scaled and max((box.size for box in boxes), default=0) < min(_PROBE, region.size):
            boxes += self._in_entries(start, region, scaled=True)
        if first == 0 and not any(box.size == region.size for box in boxes):
            boxes += filter(None, (self._as_multiple(start, region, entry) for entry in self._entries))
        if any(box.size == region.size for box in boxes):
            return [box for box in boxes if box.size == region.size][:_MOST_PLACES]
        if first == first and (first in (0, 1) or np.isinf(first) or not rounding(self._dtype)):
            even = Box(start, _leading(region == first), None, 0, (0,) * region.ndim, float(first))
            boxes.insert(0, even)
        most = max((box.size for box in boxes), default=0)
        return [box for box in boxes if box.size == most][:_MOST_PLACES]

    def _as_multiple(self, start: tuple[int, ...], region: Array, entry: Entry) -> Box | None:
        """All of an entry times a number, which a first element of 0 does not show."""
        if entry.shape != region.shape or entry.elements.size != region.size or not rounding(self._dtype):
            return None
        whole = entry.elements.reshape(entry.shape)
        if not rounding(entry.dtype) or np.count_nonzero(region) < 3 or not np.array_equal(whole == 0, region == 0):
            return None
        error, peak = max(rounding(self._dtype), rounding(entry.dtype)), np.abs(whole).argmax()
        scale = float(region.flat[peak]) / float(whole.flat[peak])
        if not (math.isfinite(scale) and np.allclose(whole * scale, region, rtol=4 * error, atol=0)):
            return None
        steps = tuple(x // whole.itemsize * (size > 1) for x, size in zip(whole.strides, whole.shape, strict=True))
        return _with_fitted_scale(Box(start, region.shape, entry, 0, steps, scale, 4 * error), region, whole, error, 0)

    def _in_entries(self, start: tuple[int, ...], region: Array, *, scaled: bool) -> list[Box]:
        boxes: list[Box] = []
        scanned = 0
        for entry in self._entries:
            scanned += entry.elements.size
            if scaled and scanned > _MOST_SCANNED_FOR_SCALE:
                break
            found = [box for box in self._in_entry(start, region, entry, scaled) if self._convinces(box, scaled)]
            boxes += found
            if any(box.size >= _CONVINCING for box in found):
                self._entries.sort(key=lambda other: other is not entry)  # the next box is likely there too
                break
        return boxes

    def _convinces(self, box: Box, scaled: bool) -> bool:
        assert box.entry is not None
        if box.size == box.entry.elements.size:
            return True
        return box.size >= (self._least + 1 + (self._least > 1) if scaled else self._least)

    def _in_entry(self, start: tuple[int, ...], region: Array, entry: Entry, scaled: bool) -> Iterator[Box]:
        elements, first = entry.elements, region.flat[0]
        if (entry.dtype.kind == "b") != (self._dtype.kind == "b") or (
            rounding(self._dtype) and not rounding(entry.dtype)
        ):
            return
        if not elements.size or (scaled and not rounding(self._dtype)):
            return
        narrowest = max(rounding(self._dtype), rounding(entry.dtype))
        error = 4 * narrowest if scaled else 0.0 if entry.dtype == self._dtype else 2 * narrowest
        least = error and float(_limits(self._dtype if rounding(self._dtype) else entry.dtype).smallest_subnormal)

        def equal(a: Any, b: Any) -> Any:
            return (a == b) | (np.abs(a - b) <= error * np.abs(b) + least) if error else a == b

        addresses = np.flatnonzero(np.isfinite(elements) & (elements != 0) if scaled else equal(elements, first))
        if not addresses.size:
            return
        if len(addresses) > 1 and not error:
            yield from (blocks := _blocks(start, region, entry))
            if blocks and len(addresses) > _MOST_PROBED:
                return
        if entry.dtype.kind == "b":  # half of a mask's elements are equal to any one
            addresses = addresses[:_MOST_PROBED]
        scales = first / elements[addresses].astype(np.float64) if scaled else np.ones(len(addresses), elements.dtype)
        strides = _strides(entry.shape, region.shape, few=scaled)
        lines = [region[(0,) * axis + (slice(None),) + (0,) * (region.ndim - axis - 1)] for axis in range(region.ndim)]
        most = 1
        for line in sorted(lines, key=len, reverse=True) if scaled or len(addresses) > 1 else ():
            reach = _reach(elements, addresses, scales, line[:_PROBE], strides, equal).max(axis=0)
            addresses, scales = addresses[reach == reach.max()], scales[reach == reach.max()]
            most *= int(reach.max())
        if scaled and most < min(2, elements.size):
            return
        for address, scale in zip(addresses[:_MOST_PLACES], scales, strict=False):
            reaches = [_line_lengths(elements, address, scale, line, strides, equal) for line in lines]
            # Along a line of equal elements several strides fit, and only the whole box tells them apart.
            tied = [[x for x, n in zip(strides, reach, strict=True) if n == max(reach)] for reach in reaches]
            tried = itertools.product(*(x if max(y) > 1 else [0] for x, y in zip(tied, reaches, strict=True)))
            boxes: list[Box] = []
            # A symmetric table also fits transposed, which is less likely meant.
            for steps in sorted(itertools.islice(tried, 16), key=_is_transposed):
                extent = [max(reach) for reach in reaches]
                while address + np.dot(np.subtract(extent, 1), steps) >= elements.size:
                    extent[int(np.argmax(np.multiply(np.subtract(extent, 1), steps)))] -= 1
                view = as_strided(elements[address:], extent, [x * elements.itemsize for x in steps], writeable=False)
                found = _leading(np.asarray(equal(view * scale if scaled else view, region[_slices(extent)])))
                own = tuple(step * (size > 1) for step, size in zip(steps, found, strict=True))
                box, inside = Box(start, found, entry, int(address), own, float(scale), error * scaled), _slices(found)
                boxes.append(_with_fitted_scale(box, region[inside], view[inside], narrowest, least) if scaled else box)
                if sum(x.extent == tuple(extent) for x in boxes) == 2:
                    break
            yield from [box for box in dict.fromkeys(boxes) if box.size == max(x.size for x in boxes)][:2]


def _blocks(start: tuple[int, ...], region: Array, entry: Entry) -> list[Box]:
    """A region as a block of an entry's rows or columns, at multiples of its length first.

    A few probes can't place a part of a table with many equal elements, such as a mask.
    """
    cut = [axis for axis, (a, b) in enumerate(zip(region.shape, entry.shape, strict=False)) if a != b]
    if region.ndim != len(entry.shape) or len(cut) != 1 or region.shape[cut[0]] > entry.shape[cut[0]]:
        return []
    whole = entry.elements.reshape(entry.shape)
    strides = [x // whole.itemsize for x in whole.strides]
    own, lines = np.moveaxis(region, cut[0], 0), np.moveaxis(whole, cut[0], 0)
    firsts = lines[_slices([len(lines) - len(own) + 1, *[1] * (own.ndim - 1)])].ravel()
    offsets = sorted(np.flatnonzero(firsts == own.flat[0]).tolist(), key=lambda at: at % len(own) > 0)
    found = (at for at in offsets if np.array_equal(lines[at], own[0]) and np.array_equal(lines[at:][: len(own)], own))
    steps = tuple(x * (size > 1) for x, size in zip(strides, region.shape, strict=True))
    return [
        Box(start, region.shape, entry, at * strides[cut[0]], steps) for at in itertools.islice(found, _MOST_PLACES)
    ]


def _slices(extent: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, extent))


def _is_transposed(strides: Sequence[int]) -> bool:
    return any(a <= b for a, b in itertools.pairwise(filter(None, strides)))


def _with_fitted_scale(box: Box, own: Array, whole: Array, error: float, least: float) -> Box:
    """The scale that all elements allow, which is known more closely than one shows it.

    Each array, and the scale itself, may have been rounded by `error`.
    """
    telling = np.isfinite(whole) & (whole != 0)
    a, b = (np.abs(x[telling], dtype=np.float64) for x in (own, whole))
    low = float(((a - least) / (b + least)).max()) * (1 - 2 * error)
    high = float(((a + least) / np.maximum(b - least, 0)).min()) * (1 + 2 * error)
    if not (0 < low <= high and (spread := (high - low) / (high + low) + error) < box.error):
        return box
    return box._replace(scale=math.copysign((low + high) / 2, box.scale), error=spread)


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...], wanted: tuple[int, ...], *, few: bool) -> list[int]:
    """The strides of an array's axes, and those of the axes that a reshape or a step could make of them."""
    own = [math.prod(shape[axis + 1 :]) for axis in reversed(range(len(shape))) if shape[axis] > 1] or [1]
    inner = [math.prod(wanted[a:b]) for a in range(1, len(wanted)) for b in range(a + 1, len(wanted) + 1)]
    times = [1] if few else [1, *inner, *range(2, 9)]
    return [x for x in dict.fromkeys(stride * n for n in times for stride in own) if x < max(math.prod(shape), 2)]


def _reach(elements: Array, addresses: Array, scales: Array, line: Array, strides: list[int], equal: Any) -> Array:
    """For each stride and address, how many of the line's elements stand there."""
    reach = np.ones((len(strides), len(addresses)), np.int8)
    for row, stride in enumerate(strides):
        alive = np.arange(len(addresses))
        for k in range(1, len(line)):
            alive = alive[addresses[alive] + k * stride < elements.size]
            alive = alive[equal(elements[addresses[alive] + k * stride] * scales[alive], line[k])]
            if not alive.size:
                break
            reach[row, alive] += 1
    return reach


def _line_lengths(elements: Array, address: int, scale: Any, line: Array, strides: list[int], equal: Any) -> list[int]:
    lengths = []
    for stride in strides:
        there = elements[address::stride][: len(line)]
        if len(there) < 2 or not equal(there[1] * scale, line[1]):
            lengths.append(1)
            continue
        same = equal(there * scale, line[: len(there)])
        lengths.append(max(len(there) if same.all() else int(same.argmin()), 1))
    return lengths

"""Integer codes and scales for a float weight, as origins whose sources are computed when they are read.

The codes of a whole weight are a source of their own, and so are its scales. A part of the weight gets the same part
of those, so splitting and quantising give the same numbers in either order.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ge_builder.error import InvalidValueError
from ge_builder.ir import Array, DataType, Origin, Piece, TensorData, WeightSource
from ge_builder.ir.dtypes import dtype_name, to_numpy
from ge_builder.ir.origin import Region, Run
from ge_builder.ir.weights import origin_of
from ge_builder.ops.families.quant.packing import NIBBLES

MODES = ("int8", "w8a8", "int4")
_BOARD_GROUP = 32


def checked_group_size(mode: str, group_size: int | None) -> int:
    """How many inputs share a scale in this mode; 0 for all of them."""
    if not isinstance(mode, str) or mode not in MODES:
        raise InvalidValueError(f"the mode of quantisation must be one of {', '.join(MODES)}, not {mode!r}")
    if group_size is None:
        return _BOARD_GROUP if mode == "int4" else 0
    if mode == "w8a8":
        raise InvalidValueError("w8a8 has one scale for each output; leave group_size out, or use int8")
    if not isinstance(group_size, Integral) or group_size < 1 or group_size % _BOARD_GROUP:
        raise InvalidValueError(f"group_size must be a positive multiple of {_BOARD_GROUP}, not {group_size!r}")
    return int(group_size)


@dataclass(frozen=True)
class Coding:
    """How a weight becomes integers. Rounding is to the nearest, and symmetric."""

    dtype: DataType
    """int8, int4, or int32 for eight 4-bit codes in each element."""
    group_size: int
    """How many inputs share a scale; 0 for all."""
    scale_dtype: DataType

    @property
    def codes_per_element(self) -> int:
        return NIBBLES if self.dtype is DataType.DT_INT32 else 1

    def scales(self, groups: Array) -> Array:
        """One for each group along the last axis. 4-bit codes give the largest magnitude -8, to use all 16 values."""
        high, low = groups.max(-1), groups.min(-1)
        if self.dtype is DataType.DT_INT8:
            scales = np.maximum(high, -low) / np.float32(127)
        else:
            scales = np.where(high > -low, high, low) / np.float32(-8)
        return np.asarray(scales.astype(to_numpy(self.scale_dtype)))

    def codes(self, groups: Array, scales: Array) -> Array:
        """`groups` is overwritten. The result has the groups end to end."""
        groups /= np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
        low, high = (-127, 127) if self.dtype is DataType.DT_INT8 else (-8, 7)
        codes = np.clip(np.rint(groups, out=groups), low, high, out=groups).astype(np.int8)
        codes = codes.reshape(*codes.shape[:-2], -1)
        if self.dtype is not DataType.DT_INT32:
            return np.asarray(codes.astype(to_numpy(self.dtype), copy=False))
        nibbles = codes.view(np.uint8) & 15
        return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view("<i4")


class Coded(NamedTuple):
    """A weight [..., outputs, inputs] as codes of the same layout, and scales [..., outputs, groups]."""

    codes: Origin
    scales: Origin
    padding: tuple[int, int]
    """How many inputs the codes have before and after the weight's own, to fill the groups that it cuts."""


def coded(weight: Origin, coding: Coding, name: str, *, look_outside: bool = True) -> Coded:
    """The weight's part of its sources' codes. `name` stands in for that of a source that has none.

    A weight that is no such part is a source of its own. So is one whose scales would depend on elements outside it,
    unless `look_outside`.
    """
    parts = [_coded_piece(piece, weight.shape[-1], coding, name, look_outside) for piece in weight.pieces]
    found = [part for part in parts if part is not None]
    if len(found) < len(parts) or len({padding for _, _, padding in found}) > 1:
        return coded(_as_source(weight, name), coding, name)
    codes, scales, paddings = zip(*found, strict=True)
    rows = weight.shape[:-1]
    return Coded(
        Origin((*rows, codes[0].shape[-1]), coding.dtype, codes),
        Origin((*rows, scales[0].shape[-1]), coding.scale_dtype, scales),
        paddings[0],
    )


def coded_data(weight: TensorData, coding: Coding, name: str) -> tuple[TensorData, TensorData, tuple[int, int]]:
    """`coded` for a graph's weight. It may hold its elements while its sources can't be read, as in a loaded file."""
    origin = origin_of(weight)
    if origin.readable or not weight.present:
        codes, scales, padding = coded(origin, coding, name)
        return TensorData.from_origin(codes), TensorData.from_origin(scales), padding

    def from_elements() -> Coded:
        array, known = weight.read(), origin.sources[0].name or name
        assert array is not None
        return coded(Origin.of(WeightSource.new(weight.shape, weight.dtype, known, array.__getitem__)), coding, name)

    codes, scales, padding = coded(origin, coding, name, look_outside=False)
    return (
        TensorData(codes.dtype, codes.shape, loader=lambda: from_elements().codes.read(), origin=codes),
        TensorData(scales.dtype, scales.shape, loader=lambda: from_elements().scales.read(), origin=scales),
        padding,
    )


def layout_digest(weight: Origin) -> str:
    """Stands for which elements of its sources a weight takes, and in which order and dtype."""
    return _digest([(x.start, x.axes, x.at, [int(dtype) for dtype in x.casts]) for x in weight.pieces])


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:24]


def _as_source(weight: Origin, name: str) -> Origin:
    sources = [(x.source.key, x.source.shape, int(x.source.dtype)) for x in weight.pieces]
    key = f"part:{_digest([sources, layout_digest(weight)])}"
    reader = (lambda region: weight.take(region).read()) if weight.readable else None
    return Origin.of(WeightSource(key, weight.shape, weight.dtype, name, reader))


def _coded_piece(
    piece: Piece, inputs: int, coding: Coding, name: str, look_outside: bool
) -> tuple[Piece, Piece, tuple[int, int]] | None:
    """The piece's codes, scales and padding; None unless each row is one stretch along an axis of the source."""
    runs, last = piece.axes[-1], len(piece.start) - 1
    if piece.shape[-1] != inputs or len(runs) > 1 or last < 0 or (runs and runs[0].step != 1):
        return None
    axis = runs[0].axis if runs else last
    if any(run.axis == axis for other in piece.axes[:-1] for run in other):
        return None
    whole = _WholeWeight(piece.source, piece.casts, axis, coding)
    start, stop, size = piece.start[axis], piece.start[axis] + inputs, whole.group_size
    first, end = start // size, -(-stop // size)
    if not look_outside and (start > first * size or stop < min(end * size, piece.source.shape[axis])):
        return None
    low, high = (first * size, end * size) if coding.group_size else (start, stop)

    def part(source: WeightSource, low: int, high: int) -> Piece:
        corner = (*piece.start[:axis], low, *piece.start[axis + 1 :])
        along = (Run(axis, 1, high - low),) if high - low > 1 else ()
        return replace(piece, source=source, start=corner, axes=(*piece.axes[:-1], along), casts=())

    codes, scales = whole.sources(name)
    each = coding.codes_per_element
    return part(codes, low // each, high // each), part(scales, first, end), (start - low, high - stop)


@dataclass(frozen=True)
class _WholeWeight:
    """A source, converted by `casts`, whose inputs lie along `axis`. Zeros fill its last group."""

    source: WeightSource
    casts: tuple[DataType, ...]
    axis: int
    coding: Coding

    @property
    def group_size(self) -> int:
        return self.coding.group_size or self.source.shape[self.axis]

    def sources(self, name: str) -> tuple[WeightSource, WeightSource]:
        """The codes and the scales."""
        source, coding = self.source, self.coding
        dtypes = ",".join(map(dtype_name, (source.dtype, *self.casts, coding.dtype, coding.scale_dtype)))
        key = f"{source.key}|{source.shape[self.axis]} on axis {self.axis} by {self.group_size}, {dtypes}"
        groups = -(-source.shape[self.axis] // self.group_size)

        def new(kind: str, length: int, dtype: DataType, reader: Callable[[Region], Array]) -> WeightSource:
            shape = (*source.shape[: self.axis], length, *source.shape[self.axis + 1 :])
            named = f"{source.name or name}.{kind}"
            return WeightSource(f"{kind}:{key}", shape, dtype, named, reader if source.reader else None)

        return (
            new("codes", groups * self.group_size // coding.codes_per_element, coding.dtype, self._read_codes),
            new("scales", groups, coding.scale_dtype, self._read_scales),
        )

    def _read_scales(self, region: Region) -> Array:
        _, scales = self._groups(region, region[self.axis].start, region[self.axis].stop)
        return np.moveaxis(scales, -1, self.axis)

    def _read_codes(self, region: Region) -> Array:
        wanted, size = region[self.axis], self.group_size // self.coding.codes_per_element
        first = wanted.start // size
        codes = self.coding.codes(*self._groups(region, first, -(-wanted.stop // size)))
        return np.moveaxis(codes[..., wanted.start - first * size : wanted.stop - first * size], -1, self.axis)

    def _groups(self, region: Region, first: int, end: int) -> tuple[Array, Array]:
        """These groups of the region's rows, as a new float32 [..., groups, group size], and their scales."""
        size, axis = self.group_size, self.axis
        part = Origin.of(self.source).take((*region[:axis], slice(first * size, end * size), *region[axis + 1 :]))
        for dtype in (*self.casts, DataType.DT_FLOAT):
            part = part.convert(dtype)
        rows = part.transpose([*(k for k in range(len(region)) if k != axis), axis]).read()
        if missing := -rows.shape[-1] % size:
            rows = np.pad(rows, [*[(0, 0)] * (rows.ndim - 1), (0, missing)])
        groups = rows.reshape(*rows.shape[:-1], -1, size)
        if not np.isfinite(scales := self.coding.scales(groups)).all():
            raise InvalidValueError(
                f"the weight {self.source.name or list(self.source.shape)} can't be quantised: it holds inf or NaN"
            )
        return groups, scales

"""What is known about a tensor: its type, and for a constant its data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias, final

from ge_builder._arrays import Array
from ge_builder.ir.dtypes import DataType, Format, dtype_name, from_numpy
from ge_builder.ir.origin import Origin
from ge_builder.ir.sizes import Size

Shape: TypeAlias = tuple[int, ...]
"""Sizes, with -1 for one that is known only at run time. Inference makes each of those a `Size`."""
UNKNOWN_RANK: Shape = (-2,)
_UNDEFINED = DataType.DT_UNDEFINED  # looking a member up costs more than the test that uses it


@final
@dataclass(slots=True, unsafe_hash=True)
class TensorType:
    """A dtype (DT_UNDEFINED when unknown) and a shape. Never changed once made."""

    dtype: DataType
    shape: Shape
    value: Array | None = field(default=None, compare=False)
    """The elements, where all are known."""
    partial: Array | None = field(default=None, compare=False)
    """The elements of a small integer tensor, such as a shape, as objects: an int, a `Size` or None for each."""

    @classmethod
    def of(cls, array: Array) -> TensorType:
        return cls(from_numpy(array.dtype), array.shape, array)

    @property
    def ranked(self) -> bool:
        return self.shape != UNKNOWN_RANK

    @property
    def typed(self) -> bool:
        return self.dtype is not _UNDEFINED

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static(self) -> bool:
        return min(self.shape, default=0) >= 0

    @property
    def size(self) -> int:
        """The number of elements, or -1."""
        return math.prod(self.shape) if self.static or 0 in self.shape else -1

    @property
    def ints(self) -> tuple[int | None, ...] | None:
        """The flat elements of a short index tensor, None for each unknown one; None if their number is unknown."""
        items = self.elements
        if self.partial is None or items is None:
            return items
        return tuple(None if type(item) is Size else item for item in items)

    @property
    def elements(self) -> tuple[int | None, ...] | None:
        """Like `ints`, with a `Size` for each element that follows from sizes. Tell it from a -1 by its type."""
        known = self.partial if self.value is None else self.value
        if known is not None:
            return tuple(known.ravel().tolist())
        return (None,) * self.size if 0 <= self.size <= 4096 else None

    def bare(self) -> TensorType:
        """The same type with nothing known of the elements."""
        return self if self.value is None and self.partial is None else TensorType(self.dtype, self.shape)

    def admits(self, other: TensorType) -> bool:
        """Whether one tensor could have both types."""
        if self.typed and other.typed and self.dtype is not other.dtype:
            return False
        if not (self.ranked and other.ranked):
            return True
        return self.rank == other.rank and all(
            a == b or a < 0 or b < 0 for a, b in zip(self.shape, other.shape, strict=True)
        )

    def filled_from(self, other: TensorType) -> TensorType:
        """This type, with `other`'s dtype or shape where its own is unknown."""
        if self.typed and self.ranked:
            return self
        return TensorType(self.dtype if self.typed else other.dtype, self.shape if self.ranked else other.shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape)) if self.ranked else '...'}]"


UNKNOWN = TensorType(DataType.DT_UNDEFINED, UNKNOWN_RANK)


@final
@dataclass(slots=True, eq=False, weakref_slot=True)
class TensorData:
    """The value of a Tensor attribute. With neither `array` nor `loader`, the data was not dumped or not given."""

    dtype: DataType
    shape: Shape
    array: Array | None = None
    """The elements. Nothing writes to them, so graphs share the array."""
    format: Format = Format.FORMAT_ND
    loader: Callable[[], Array] | None = None
    """Reads the data when it is first needed, into an array that nothing else writes to. It is not kept here."""
    origin: Origin | None = None
    """Which elements of which whole weights these are, where that is known."""

    @classmethod
    def of(cls, array: Array, format: Format = Format.FORMAT_ND) -> TensorData:
        return cls(from_numpy(array.dtype), array.shape, array, format)

    @classmethod
    def from_origin(cls, origin: Origin) -> TensorData:
        """A weight that is read when it is needed, or that has no elements if a source has no reader."""
        return cls(origin.dtype, origin.shape, loader=origin.read if origin.readable else None, origin=origin)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape, self.array)

    @property
    def present(self) -> bool:
        return self.array is not None or self.loader is not None

    @property
    def blank(self) -> bool:
        """Whether this is GE's empty `Tensor()`, which stands for no value."""
        return not (self.present or self.shape)

    def read(self) -> Array | None:
        return self.loader() if self.array is None and self.loader else self.array

"""Arrays on 64-byte boundaries. Vectorised reductions round differently at other addresses."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned(array: Array) -> Array:
    """`array` itself if it is contiguous and aligned, or else such a copy."""
    return array if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0 else aligned_copy(array)


def frozen(array: Array) -> Array:
    """An array that nobody writes to: `array` if it cannot change (a mapped file, say), or else a read-only copy."""
    if not may_change(array):
        return array
    low, high = (0, array.nbytes) if array.flags.c_contiguous else np.lib.array_utils.byte_bounds(array)
    if high - low >= array.nbytes:
        return _sealed(aligned_copy(array))
    # A broadcast or a sliding window: only the memory under it is copied.
    first = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
    memory = np.lib.stride_tricks.as_strided(first.reshape(1).view(np.uint8), (high - low,), (1,))
    return np.ndarray(array.shape, array.dtype, _sealed(aligned_copy(memory)), array.ctypes.data - low, array.strides)


def _sealed(array: Array) -> Array:
    """A new aligned array, read-only down to its memory."""
    array.flags.writeable = False
    array.base.flags.writeable = False  # type: ignore[union-attr]
    return array


def may_change(array: Array) -> bool:
    """Whether `array` is writable, or is a read-only view, such as a broadcast, of an array that somebody can write."""
    if array.flags.writeable:
        return True
    is_held = False
    for holders, is_writable in _bases(array):
        is_held |= holders > _VIEW_ALONE
        if is_held and is_writable:
            return True
    return False


def _bases(array: Any) -> Iterator[tuple[int, bool]]:
    """For each object that the array's memory comes through: its reference count, and whether it is writable."""
    while (array := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        yield (
            sys.getrefcount(array),
            isinstance(array, bytearray) or (isinstance(array, np.ndarray) and array.flags.writeable),
        )


_VIEW_ALONE = next(_bases(np.empty(1)[:]))[0]
"""The reference count of a base that only its view holds, as after `np.arange(6).reshape(2, 3)`."""


class Slab:
    """Packs long-lived arrays side by side into large blocks.

    NumPy asks for huge pages only from 4 MB up. A model's many smaller weights, each on ordinary pages, overflow the
    processor's address cache at every token.
    """

    LARGEST = 4 << 20
    _BLOCK = 32 << 20

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._used = 0

    def copy(self, array: Array) -> Array:
        """An aligned copy of an array of at most `LARGEST` bytes."""
        size = -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        if size > len(self._free):  # blocks grow, so that a few small arrays take no more than they need
            self._free = aligned_empty((min(max(size, 2 * self._used), self._BLOCK),), np.uint8)
        copy: Array = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._free, self._used = self._free[size:], self._used + size
        return copy

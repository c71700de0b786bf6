"""Arrays on 64-byte boundaries. Vectorised reductions round differently at other addresses."""

from __future__ import annotations

import math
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
    """An array that nobody writes to: `array` if it is read-only (a mapped file, say), or else a copy."""
    if array.flags.writeable:
        array = aligned_copy(array)
        array.flags.writeable = False
    return array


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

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

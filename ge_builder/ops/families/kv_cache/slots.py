"""The slots of a paged cache. Slot block * block_size + row holds one token, and a negative slot is skipped."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import INTEGRAL, from_numpy, to_numpy
from ge_builder.ir.sizes import product
from ge_builder.ops import declare as d
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic
from ge_builder.ops.inference.rules import differ, require_in_range, require_integer

_STRIP_BYTES = 32


def require_same_dtype(name: str, x: TensorType, cache_name: str, cache: TensorType) -> None:
    if x.dtype is not cache.dtype:
        raise DTypeError(f"{name} {x} must have the dtype of {cache_name} {cache}; convert it with Cast")


def require_slots(name: str, slots: TensorType, capacity: int, of: str, block_size: int = 1) -> None:
    """Check that known `slots` are below `capacity`, and that no two lie in one run of `block_size`."""
    require_integer(name, slots)
    if slots.value is None:
        return
    used = slots.value[slots.value >= 0]
    require_in_range(name, TensorType.of(used), 0, capacity, f"the slots of {of}")
    ordered = np.sort(used // max(block_size, 1))
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        if block_size > 1:
            raise OperatorError(f"{name} names block {repeated[0]} twice; each block of tokens needs its own")
        raise OperatorError(f"{name} holds {repeated[0]} twice; each token needs a slot of its own")


def require_scale(cache_name: str, cache: TensorType, *factors: tuple[str, TensorType | None], channels: int) -> None:
    """Check the scale, and any offset, that a cache has exactly if it is quantised. Each is given with its name."""
    (scale_name, scale), *offsets = factors
    is_quantised = cache.dtype in INTEGRAL or cache.dtype in d.FLOAT8S
    if is_quantised != (scale is not None):
        verb = "needs" if is_quantised else "is not quantised, so it takes no"
        raise DTypeError(f"{cache_name} {cache} {verb} {scale_name}")
    for name, x in factors:
        if x is not None and x.size != 1 and differ(x.size, channels):
            raise ShapeError(f"{name} {x} must hold one number, or one for each of the {channels} elements of a token")
    for name, x in offsets:
        if x is not None and scale is None:
            raise OperatorError(f"{name} needs {scale_name}")


def strip_width(cache: TensorType | Array) -> int:
    """The elements in one strip of an NZ cache."""
    return _STRIP_BYTES // (to_numpy(cache.dtype) if isinstance(cache, TensorType) else cache.dtype).itemsize


def require_strips(name: str, cache: TensorType) -> None:
    """Check that a cache of [blocks, block_size, N, D] can be laid out as NZ."""
    if (depth := cache.shape[-1]) > 0 and depth % (width := strip_width(cache)):
        raise ShapeError(f"the last axis of {name} {cache} must be a multiple of {width} to be stored as NZ")


def unaligned_blocks(block_size: int, *caches: TensorType) -> Iterator[str]:
    """The boards' limit on the size of a block."""
    if block_size > 0 and block_size % (width := max(map(strip_width, caches))):
        yield f"a block has {block_size} tokens, and a board takes a multiple of {width}"


def quantised(cache: Array, tokens: Array, scale: Array | None, offset: Array | None, *, divides: bool) -> Array:
    """`tokens`, which are [T, ...], as `cache` stores them: scaled, shifted and rounded if there is a scale."""
    if scale is None:
        return tokens

    def spread(x: Array) -> Array:
        return x.reshape(tokens.shape[1:] if x.size > 1 else ()).astype(np.float32)

    scaled = tokens / spread(scale) if divides else tokens * spread(scale)
    shifted = scaled if offset is None else scaled + spread(offset)
    return NumPyArithmetic(d.FLOAT).quantised(shifted, from_numpy(cache.dtype))


def write_slots(cache: Array, slots: Array, tokens: Array) -> None:
    """Write `tokens` into a cache, or a view of one, that is [blocks, block_size, ...]."""
    slots = slots.ravel().astype(np.int64)
    tokens = tokens.reshape(len(slots), *cache.shape[2:])
    if (is_used := slots >= 0).all():
        cache[np.divmod(slots, cache.shape[1])] = tokens
    else:
        cache[np.divmod(slots[is_used], cache.shape[1])] = tokens[is_used]


def write_strips(cache: Array, slots: Array, tokens: Array) -> None:
    """`write_slots` for a cache whose shape says [blocks, block_size, ...] and whose memory is NZ.

    That is [blocks, strips, block_size, 32 bytes]: each token is cut into strips, and a block holds them one by one.
    """
    width = strip_width(cache)
    stored = cache.reshape(len(cache), product(cache.shape[2:]) // width, cache.shape[1], width)
    write_slots(stored.swapaxes(1, 2), slots, tokens)
    if not np.may_share_memory(stored, cache):
        cache[...] = stored.reshape(cache.shape)

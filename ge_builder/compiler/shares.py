"""Which part of an axis, or which heads, a rank gets."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from ge_builder.error import ArgumentTypeError, ShardingError


def shard(size: int, rank: int, world_size: int) -> slice:
    """This rank's part of `size` items. Parts differ by at most one, and the first ranks get the larger ones."""
    if not (isinstance(rank, Integral) and isinstance(world_size, Integral)):
        raise ArgumentTypeError(f"rank and world_size must be integers, not {rank!r} and {world_size!r}")
    if not 0 <= rank < world_size:
        raise ShardingError(f"rank {rank} is not one of {world_size} ranks")
    each, spare = divmod(size, world_size)
    start = rank * each + min(rank, spare)
    return slice(start, start + each + (rank < spare))


def length(part: slice) -> int:
    return int(part.stop - part.start)


def scaled(part: slice, factor: int, offset: int = 0) -> slice:
    return slice(part.start * factor + offset, part.stop * factor + offset)


def require_splittable(layer: str, size: int, what: str, world_size: int) -> None:
    if size < world_size:
        raise ShardingError(f"{layer}: {size} {what} can't be split over {world_size} ranks; use 1 to {size} ranks")


def shard_heads(layer: str, heads: int, kv_heads: int, rank: int, world_size: int) -> tuple[slice, slice]:
    """This rank's query heads and KV heads.

    A KV head goes with all its query heads. With more ranks than KV heads, several ranks hold a copy of one and
    share out its query heads.
    """
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ShardingError(f"{layer}: kv_heads ({kv_heads}) must divide heads ({heads})")
    require_splittable(layer, heads, "attention heads", world_size)
    group = heads // kv_heads
    kv, own = nested_shards([kv_heads, group], rank, world_size)
    return slice(kv.start * group + own.start, (kv.stop - 1) * group + own.stop), kv


def nested_shards(sizes: Sequence[int], rank: int, world_size: int) -> list[slice]:
    """This rank's range of each of several nested factors, the outermost first.

    Where a factor has fewer items than there are ranks, several ranks hold each item, and share out the next factor.
    """
    parts = []
    for size in sizes:
        if world_size <= size:
            parts.append(shard(size, rank, world_size))
            rank, world_size = 0, 1
        else:
            each, spare = divmod(world_size, size)
            item = max(rank // (each + 1), (rank - spare) // each)
            holders = shard(world_size, item, size)
            parts.append(slice(item, item + 1))
            rank, world_size = rank - holders.start, length(holders)
    return parts

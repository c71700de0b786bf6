"""Which part of an axis, or which heads, a rank gets."""

from __future__ import annotations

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
    if world_size <= kv_heads:
        kv = shard(kv_heads, rank, world_size)
        return scaled(kv, group), kv
    head = next(head for head in range(kv_heads) if rank < shard(world_size, head, kv_heads).stop)
    holders = shard(world_size, head, kv_heads)
    return scaled(shard(group, rank - holders.start, length(holders)), 1, head * group), slice(head, head + 1)

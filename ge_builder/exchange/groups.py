"""What makes a group valid, and the groups along an axis of a grid of ranks."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from ge_builder.error import ArgumentTypeError, InvalidValueError
from ge_builder.exchange.signature import WORLD_GROUP

_LONGEST_NAME = 127


def vet_group(name: str, ranks: Iterable[int], world_size: int) -> tuple[int, ...]:
    """Validate a group's name and members, and give its world ranks in its order."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a group's name is a string, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise InvalidValueError(f"a group's name has 1 to {_LONGEST_NAME} characters, not {len(name)}")
    try:
        members = tuple(map(operator.index, ranks))
    except TypeError:
        raise ArgumentTypeError(f'group "{name}" takes a list of ranks, not {ranks!r}') from None
    if not members:
        raise InvalidValueError(f'group "{name}" has no ranks')
    seen = set()
    for rank in members:
        if not 0 <= rank < world_size:
            raise InvalidValueError(f'group "{name}" lists rank {rank}, but the job has ranks 0 to {world_size - 1}')
        if rank in seen:
            raise InvalidValueError(f'group "{name}" lists rank {rank} twice')
        seen.add(rank)
    if name == WORLD_GROUP and members != tuple(range(world_size)):
        raise InvalidValueError(f'"{name}" is the group of all ranks; give this one another name')
    return members


def groups_along(world_size: int, size: int, stride: int) -> list[range]:
    """The world cut into groups of `size` ranks that are `stride` apart."""
    return [range(first, first + size * stride, stride) for first in range(world_size) if first // stride % size == 0]

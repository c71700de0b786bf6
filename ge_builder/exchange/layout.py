"""Named groups of ranks: listed one by one, laid out as tensor × pipeline × data, or read from GE's option."""

from __future__ import annotations

import difflib
import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ge_builder._source import warn
from ge_builder.error import ArgumentTypeError, InvalidValueError, PortabilityWarning
from ge_builder.exchange.groups import groups_along, vet_group
from ge_builder.exchange.signature import WORLD_GROUP
from ge_builder.exchange.wording import name_ranks

GROUP_LIST = "ge.exec.hcomGrouplist"
Members: TypeAlias = Mapping[str, tuple[int, ...]]
"""Each group's world ranks, in the group's own order."""
Axis: TypeAlias = Literal["tensor", "pipeline", "data"]
_MOST_RANKS = 1 << 20


class Membership(NamedTuple):
    """One rank's group along an axis."""

    name: str
    """The group's name, which operators take as `group`."""
    ranks: tuple[int, ...]
    rank: int
    """The rank within the group."""
    size: int


class Groups(Mapping[str, tuple[int, ...]]):
    """A job's sub-groups: a mapping from each name to its world ranks, whose positions are the group's own ranks.

    `named` lists groups one by one. `tensor`, `pipeline` and `data` lay out as many ranks as their product: tensor
    groups are neighbours, and world rank = (data rank * pipeline + pipeline rank) * tensor + tensor rank.
    """

    def __init__(
        self,
        named: Mapping[str, Sequence[int]] | None = None,
        *,
        tensor: int | None = None,
        pipeline: int | None = None,
        data: int | None = None,
    ) -> None:
        self._members: dict[str, tuple[int, ...]] = {}
        self._memberships: dict[tuple[str, int], Membership] = {}
        self.world_size: int | None = None
        """The product of the three sizes; None if none was given."""
        given = {"tensor": tensor, "pipeline": pipeline, "data": data}
        if any(size is not None for size in given.values()):
            self._lay_out({axis: _axis_size(axis, size) for axis, size in given.items()})
        for name, ranks in _checked(named, self.world_size or _MOST_RANKS).items():
            if self._members.setdefault(name, ranks) != ranks:
                raise InvalidValueError(f'the layout has its own group "{name}"; give yours another name')

    def _lay_out(self, sizes: Mapping[str, int]) -> None:
        self.world_size = math.prod(sizes.values())
        if self.world_size > _MOST_RANKS:
            raise InvalidValueError(f"tensor × pipeline × data is {self.world_size} ranks; the most is {_MOST_RANKS}")
        stride = 1
        for axis, size in sizes.items():
            for number, group in enumerate(groups_along(self.world_size, size, stride)):
                name, ranks = f"{axis}_{number}", tuple(group)
                self._members[name] = ranks
                for position, rank in enumerate(ranks):
                    self._memberships[axis, rank] = Membership(name, ranks, position, size)
            stride *= size

    def of(self, rank: int, axis: Axis) -> Membership:
        """The group of the world rank `rank` along "tensor", "pipeline" or "data"."""
        if self.world_size is None:
            raise InvalidValueError("these groups have no layout; make them with tensor=, pipeline= or data=")
        if (axis, rank) not in self._memberships:
            raise InvalidValueError(
                f"there is no group of rank {rank!r} along {axis!r}; the ranks are 0 to {self.world_size - 1}, and "
                'the axes "tensor", "pipeline" and "data"'
            )
        return self._memberships[axis, rank]

    def options(self) -> dict[str, str]:
        """The options that make these groups in `ge_initialize`, on the CPU and on boards."""
        entries = [{"group_name": name, "group_rank_list": ranks} for name, ranks in self.items()]
        return {GROUP_LIST: json.dumps(entries)}

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"Groups({self._members})"


def _axis_size(axis: str, size: Any) -> int:
    try:
        number = 1 if size is None else operator.index(size)
    except TypeError:
        raise ArgumentTypeError(f"{axis} must be a number of ranks, not {size!r}") from None
    if number < 1:
        raise InvalidValueError(f"{axis} is {number}; it must be 1 or more")
    return number


def _checked(groups: Any, world_size: int) -> dict[str, tuple[int, ...]]:
    if groups is not None and not isinstance(groups, Mapping):
        raise ArgumentTypeError(f"groups must map each name to its world ranks, and is a {type(groups).__name__}")
    return {name: vet_group(name, ranks, world_size) for name, ranks in (groups or {}).items()}


def members_of(groups: Mapping[str, Sequence[int]] | None, world_size: int) -> Members:
    """`groups`, checked against the world, and the world's own group."""
    if isinstance(groups, Groups) and groups.world_size not in (None, world_size):
        raise InvalidValueError(f"the groups lay out {groups.world_size} ranks, but there are {world_size}")
    members = _checked(groups, world_size)
    if name := next((name for name, ranks in members.items() if list(ranks) != sorted(ranks)), None):
        warn(
            f'group "{name}" does not list its ranks in ascending order. Here its own ranks follow the list, but HCCL '
            "sorts it, which moves roots, peers and gathered blocks: list the ranks in ascending order",
            PortabilityWarning,
        )
    return {**members, WORLD_GROUP: tuple(range(world_size))}


def parse_group_list(text: str, origin: str) -> dict[str, list[int]]:
    """Read the JSON of GE's option; as there, an entry for the world's group is skipped. `origin` is for errors."""
    form = 'write a list such as [{"group_name": "tp0", "group_rank_list": [0, 1]}]'
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{origin} is not JSON ({error}); {form}") from None
    if not isinstance(entries, list):
        raise InvalidValueError(f"{origin} is not a list; {form}")
    groups: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        name, ranks = (entry.get(key) if isinstance(entry, dict) else None for key in ("group_name", "group_rank_list"))
        if not (isinstance(name, str) and isinstance(ranks, list) and all(type(rank) is int for rank in ranks)):
            raise InvalidValueError(f"{origin}: entry {index} is {json.dumps(entry):.80}; {form}")
        if name != WORLD_GROUP and groups.setdefault(name, ranks) != ranks:
            raise InvalidValueError(f'{origin} lists group "{name}" as {groups[name]} and as {ranks}; rename one')
    return groups


def absence_from(group: str, rank: int, groups: Members, remedy: str) -> str:
    """The message for a `rank` that can't call `group`. `remedy` says how a group is made."""
    if group in groups:
        return f'rank {rank} is not in group "{group}", which holds {name_ranks(groups[group])}'
    close = difflib.get_close_matches(group, groups, n=1, cutoff=0.8)
    return f'there is no group "{group}"; {remedy}' + (f', or did you mean "{close[0]}"?' if close else "")

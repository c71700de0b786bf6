"""The wait-for graph of blocked ranks: find a deadlock in it, and describe it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ge_builder.error import Deadlock
from ge_builder.exchange.signature import Signature
from ge_builder.exchange.wording import name_ranks, tabulate


class Wait(NamedTuple):
    """A blocked rank's call, and the world ranks that have not come to it."""

    call: Signature
    awaited: tuple[int, ...]


def reaches_cycle(waits: Mapping[int, Wait], start: int) -> bool:
    """Whether the rank `start` waits, directly or through others, for ranks that wait for each other."""
    path, cleared = {start: iter(waits[start].awaited)}, set()
    while path:
        rank = next(reversed(path))
        peer = next(path[rank], None)
        if peer is None:
            cleared.add(rank)
            del path[rank]
        elif peer in path:
            return True
        elif peer in waits and peer not in cleared:
            path[peer] = iter(waits[peer].awaited)
    return False


def describe_waits(waits: Mapping[int, Wait]) -> str:
    """One line for each set of world ranks that wait in the same call for the same ranks."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for rank, (call, awaited) in sorted(waits.items()):
        alike.setdefault((call.cells(), call.group, awaited), []).append(rank)
    rows = []
    for ranks in alike.values():
        call, awaited = waits[ranks[0]]
        who = f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} for {name_ranks(awaited)}"
        operator, settings, data, source = call.cells()
        rows.append((who, (operator, settings, data, f'in group "{call.group}"'), source))
    return tabulate(rows)


def deadlock(waits: Mapping[int, Wait]) -> Deadlock:
    return Deadlock(f"ranks wait for each other, so none can go on\n{describe_waits(waits)}")

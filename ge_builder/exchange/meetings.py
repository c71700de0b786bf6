"""Where the calls of all ranks meet in one process: for the check before a run, and for `simulate`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ge_builder.error import CollectiveMismatch, Deadlock
from ge_builder.exchange.matching import find_mismatch, find_transfer_mismatch
from ge_builder.exchange.signature import TRANSFERS, Signature
from ge_builder.exchange.waits import Wait, deadlock
from ge_builder.exchange.wording import name_ranks, tabulate


class Channel(NamedTuple):
    """Calls that are matched in their order: a group's collectives, or transfers with the same ends and tag."""

    group: str
    ends: tuple[int, ...] = ()
    """The sender and the receiver, as world ranks."""
    tag: int = 0


class Meetings:
    """Ranks are world ranks throughout. `groups` lists each group's members in its own order."""

    def __init__(self, groups: Mapping[str, Sequence[int]]) -> None:
        self.waiting: dict[Channel, dict[int, Signature]] = {}
        self._groups = groups
        self._completed: Counter[Channel] = Counter()

    def channel_of(self, rank: int, call: Signature) -> Channel:
        if call.method not in TRANSFERS:
            return Channel(call.group)
        peer = self._groups[call.group][call.root]
        return Channel(call.group, (rank, peer) if call.method == "send" else (peer, rank), call.tag)

    def party(self, channel: Channel) -> Sequence[int]:
        return channel.ends or self._groups[channel.group]

    def arrive(self, rank: int, channel: Channel, call: Signature) -> bool:
        """Whether the whole party is now there."""
        present = self.waiting.setdefault(channel, {})
        present[rank] = call
        return len(present) == len(self.party(channel))

    def calls(self, channel: Channel) -> list[Signature]:
        """The calls of a whole party, in its order."""
        return [self.waiting[channel][rank] for rank in self.party(channel)]

    def mismatch(self, channel: Channel, *, shapes: bool = False) -> CollectiveMismatch | None:
        calls, ranks = self.calls(channel), self.party(channel)
        if channel.ends:
            return find_transfer_mismatch(calls[0], ranks[0], calls[1], ranks[1], shapes=shapes)
        return find_mismatch(calls, ranks, self._completed[channel] + 1, shapes=shapes)

    def release(self, channel: Channel, count: int = 1) -> Collection[int]:
        """End a meeting that stood for `count` calls, and return who was there."""
        self._completed[channel] += count
        return self.waiting.pop(channel, {}).keys()

    def awaited(self, channel: Channel) -> tuple[int, ...]:
        return tuple(rank for rank in self.party(channel) if rank not in self.waiting[channel])

    def deadlock(self) -> Deadlock:
        awaited = {channel: self.awaited(channel) for channel in self.waiting}
        return deadlock(
            {rank: Wait(call, awaited[channel]) for channel, at in self.waiting.items() for rank, call in at.items()}
        )

    def never_joined(self, channel: Channel, absent: Mapping[int, Signature | None]) -> CollectiveMismatch:
        """The error for ranks that have no more calls on `channel`, each with what it calls instead, if anything."""
        present = self.waiting[channel]
        if channel.ends:
            ((rank, call),) = present.items()
            missing = "receive" if call.method == "send" else "send"
            heading = (
                f'a {call.method} of rank {rank} in group "{channel.group}" has no {missing} with tag {channel.tag} '
                f"on {name_ranks(absent)}"
            )
        else:
            heading = f'collective {self._completed[channel] + 1} of group "{channel.group}" differs between ranks'
        sides: dict[tuple[str, ...], list[int]] = {}
        for rank, made in sorted({**present, **absent}.items()):
            cells = ("(no call)", "", "", "", "") if made is None else (*made.cells(), f'in group "{made.group}"')
            sides.setdefault(cells, []).append(rank)
        rows = [
            (name_ranks(ranks), (*cells[:3], cells[4]), cells[3])
            for cells, ranks in sorted(sides.items(), key=lambda side: -len(side[1]))
        ]
        return CollectiveMismatch(f"{heading}\n{tabulate(rows)}")

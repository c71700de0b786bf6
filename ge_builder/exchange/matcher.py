"""Match the calls of all ranks within one process, for `check` and for `simulate`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ge_builder.error import CollectiveMismatch, Deadlock
from ge_builder.exchange.matching import find_mismatch, find_transfer_mismatch
from ge_builder.exchange.signature import TRANSFERS, Signature
from ge_builder.exchange.waits import Wait, deadlock
from ge_builder.exchange.wording import name_ranks, tabulate


class MatchKey(NamedTuple):
    """Names the calls that are matched in order: a group's collectives, or transfers with the same ends and tag."""

    group: str
    ends: tuple[int, ...] = ()
    """The sender and the receiver, as world ranks."""
    tag: int = 0


class Matcher:
    """Holds each rank's call until its peers make theirs. Ranks are world ranks, and `groups` lists them in order."""

    def __init__(self, groups: Mapping[str, Sequence[int]]) -> None:
        self.waiting: dict[MatchKey, dict[int, Signature]] = {}
        self._groups = groups
        self._completed: Counter[MatchKey] = Counter()

    def key_of(self, rank: int, call: Signature) -> MatchKey:
        if call.method not in TRANSFERS:
            return MatchKey(call.group)
        peer = self._groups[call.group][call.root]
        return MatchKey(call.group, (rank, peer) if call.method == "send" else (peer, rank), call.tag)

    def participants(self, key: MatchKey) -> Sequence[int]:
        return key.ends or self._groups[key.group]

    def arrive(self, rank: int, key: MatchKey, call: Signature) -> bool:
        """Record a rank's call, and say whether all participants have now made theirs."""
        present = self.waiting.setdefault(key, {})
        present[rank] = call
        return len(present) == len(self.participants(key))

    def calls(self, key: MatchKey) -> list[Signature]:
        """The calls of all participants, in their order."""
        return [self.waiting[key][rank] for rank in self.participants(key)]

    def mismatch(self, key: MatchKey, *, shapes: bool = False) -> CollectiveMismatch | None:
        calls, ranks = self.calls(key), self.participants(key)
        if key.ends:
            return find_transfer_mismatch(calls[0], ranks[0], calls[1], ranks[1], shapes=shapes)
        return find_mismatch(calls, ranks, self._completed[key] + 1, shapes=shapes)

    def release(self, key: MatchKey, count: int = 1) -> Collection[int]:
        """Complete the waiting calls, which stood for `count` collectives, and give their ranks."""
        self._completed[key] += count
        return self.waiting.pop(key, {}).keys()

    def awaited(self, key: MatchKey) -> tuple[int, ...]:
        return tuple(rank for rank in self.participants(key) if rank not in self.waiting[key])

    def deadlock(self) -> Deadlock:
        awaited = {key: self.awaited(key) for key in self.waiting}
        return deadlock(
            {rank: Wait(call, awaited[key]) for key, at in self.waiting.items() for rank, call in at.items()}
        )

    def never_joined(self, key: MatchKey, absent: Mapping[int, Signature | None]) -> CollectiveMismatch:
        """The error for ranks that have no more calls on `key`, each with what it calls instead, if anything."""
        present = self.waiting[key]
        if key.ends:
            ((rank, call),) = present.items()
            missing = "receive" if call.method == "send" else "send"
            heading = (
                f'a {call.method} of rank {rank} in group "{key.group}" has no {missing} with tag {key.tag} '
                f"on {name_ranks(absent)}"
            )
        else:
            heading = f'collective {self._completed[key] + 1} of group "{key.group}" differs between ranks'
        sides: dict[tuple[str, ...], list[int]] = {}
        for rank, made in sorted({**present, **absent}.items()):
            cells = ("(no call)", "", "", "", "") if made is None else (*made.cells(), f'in group "{made.group}"')
            sides.setdefault(cells, []).append(rank)
        rows = [
            (name_ranks(ranks), (*cells[:3], cells[4]), cells[3])
            for cells, ranks in sorted(sides.items(), key=lambda side: -len(side[1]))
        ]
        return CollectiveMismatch(f"{heading}\n{tabulate(rows)}")

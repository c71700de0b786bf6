"""The collectives of ranks on several hosts.

On each host the lowest rank speaks for the others: it collects their data through shared memory, reduced if the call
reduces, exchanges it with the other hosts' speakers, and hands the results out. Ranks here are positions in the call.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.calls import route_of
from ge_builder.comm.channel import Channel
from ge_builder.comm.hosts.border import Border
from ge_builder.comm.team import Team
from ge_builder.exchange.reduction import accumulator, reduce_into
from ge_builder.exchange.routes import Route, Span
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.comm.connection import Connection

_NOTHING = (0, 0)
_SPLIT_FROM = 256 * 1024
"""Bytes from which sharing the additions out among the hosts is worth a second exchange."""


class Bridge:
    """One set of ranks, in whatever order a call has them."""

    def __init__(self, connection: Connection, name: str, members: Sequence[int]) -> None:
        self._connection, self._members, self.rank = connection, members, connection.rank
        servers: dict[str, list[int]] = {server: [] for server in connection.table.servers}
        for rank in members:
            servers[connection.table.rank(rank).server_id].append(rank)
        self.hosts = [ranks for ranks in servers.values() if ranks]
        self.local = next(ranks for ranks in self.hosts if self.rank in ranks)
        self.channel = Channel(connection.presence.seat, name, self.local, connection)
        speakers = [ranks[0] for ranks in self.hosts]
        self.border = Border(connection, name, speakers) if self.rank in speakers else None
        self._crossings: dict[tuple[int, ...], _Crossing] = {}

    def share(self, message: bytes) -> list[bytes]:
        """Every member's message, which is one line."""
        start = time.perf_counter_ns()
        local = b"\n".join(self.channel.share(message))
        everything = self.channel.share(b"\n".join(self.border.share(local)) if self.border else b"")[0]
        self._connection.waited_ns += time.perf_counter_ns() - start
        by_rank = dict(zip(itertools.chain(*self.hosts), everything.split(b"\n"), strict=True))
        return [by_rank[rank] for rank in self._members]

    def run(self, order: tuple[int, ...], calls: Sequence[Signature], data: Array, out: Array) -> None:
        if order not in self._crossings:
            self._crossings[order] = _Crossing(self, order)
        self._crossings[order].run(calls, data, out)

    def disown(self) -> None:
        if self.border:
            self.border.disown()


class _Crossing:
    def __init__(self, bridge: Bridge, order: tuple[int, ...]) -> None:
        self._border = bridge.border
        position = {rank: index for index, rank in enumerate(order)}
        self._hosts = [sorted(position[rank] for rank in ranks) for ranks in bridge.hosts]
        self._host = bridge.hosts.index(bridge.local)
        self._local = self._hosts[self._host]
        self._by_host = list(itertools.chain(*self._hosts))
        self._me, self._speaker = position[bridge.rank], position[bridge.local[0]]
        self._team = Team(bridge.channel, [order[rank] for rank in self._local], bridge.rank)

    def run(self, calls: Sequence[Signature], data: Array, out: Array) -> None:
        call = calls[self._me]
        if call.method == "all_reduce":
            self._all_reduce(call.reduction, data, out)
        elif call.method != "barrier":
            routes = [route_of(other, rank, len(calls)) for rank, other in enumerate(calls)]
            if call.reduction:
                self._reduce_blocks(call.reduction, routes[self._me], data, out)
            elif call.method.startswith("all_to_all"):
                self._deal(routes, data, out)
            else:
                self._spread(routes, data, out)

    def _all_reduce(self, reduction: str, data: Array, out: Array) -> None:
        partial, hosts = self._reduce_to_speaker(reduction, data), len(self._hosts)
        saves_nothing = hosts == 2 and partial.dtype == out.dtype
        if self._border and (saves_nothing or partial.nbytes * (hosts - 1) <= _SPLIT_FROM):
            reduce_into(out, self._border.exchange([partial] * hosts, [len(partial)] * hosts), reduction)
        elif self._border:
            counts = [len(share) for share in np.array_split(out, hosts)]
            total = self._reduce_between_hosts(reduction, partial, counts, out.dtype)
            np.concatenate(self._border.exchange([total] * hosts, counts), out=out)
        self._from_speaker_to_all(out)

    def _reduce_blocks(self, reduction: str, route: Route, data: Array, out: Array) -> None:
        counts = _lengths(route.sends)
        total = self._reduce_to_speaker(reduction, _join(data, (route.sends[rank] for rank in self._by_host)))
        if self._border:
            total = self._reduce_between_hosts(reduction, total, self._per_host(counts), out.dtype)
        mine = self._from_speaker(total, [counts[rank] for rank in self._local], out.dtype)
        out[: len(mine)] = mine

    def _spread(self, routes: Sequence[Route], data: Array, out: Array) -> None:
        """Each block crosses once to each host that wants it, however many ranks there do."""
        counts = [max(_lengths(route.sends)) for route in routes]
        wants = [any(any(_lengths(routes[rank].receives)) for rank in ranks) for ranks in self._hosts]
        everything = np.empty(sum(counts) * wants[self._host], out.dtype)
        offered = self._to_speaker(data[: counts[self._me]], [counts[rank] for rank in self._local])
        if self._border:
            expected = [count * wants[self._host] for count in self._per_host(counts)]
            outgoing = [offered if wanted else offered[:0] for wanted in wants]
            np.concatenate(self._border.exchange(outgoing, expected), out=everything)
        if wants[self._host]:
            self._from_speaker_to_all(everything)
            self._unpack(_cut(everything, [counts[rank] for rank in self._by_host]), routes[self._me], out)

    def _deal(self, routes: Sequence[Route], data: Array, out: Array) -> None:
        counts = [_lengths(route.sends) for route in routes]
        packed = _join(data, (routes[self._me].sends[rank] for rank in self._by_host))
        packed = self._to_speaker(packed, [sum(counts[rank]) for rank in self._local])
        if self._border:
            hosts, local = len(self._hosts), len(self._local)
            blocks = _cut(packed, [count for sender in self._local for count in self._per_host(counts[sender])])
            incoming = [sum(row[rank] for rank in self._local) for row in counts]
            outgoing = [np.concatenate(blocks[host::hosts]) for host in range(hosts)]
            arrived = np.concatenate(self._border.exchange(outgoing, self._per_host(incoming)))
            blocks = _cut(arrived, [counts[sender][rank] for sender in self._by_host for rank in self._local])
            packed = np.concatenate([block for index in range(local) for block in blocks[index::local]])
        mine = self._from_speaker(packed, [sum(row[rank] for row in counts) for rank in self._local], out.dtype)
        self._unpack(_cut(mine, [counts[sender][self._me] for sender in self._by_host]), routes[self._me], out)

    def _reduce_between_hosts(self, reduction: str, partial: Array, counts: list[int], dtype: np.dtype[Any]) -> Array:
        assert self._border is not None
        total = np.empty(counts[self._host], dtype)
        reduce_into(total, self._border.exchange(_cut(partial, counts), [len(total)] * len(counts)), reduction)
        return total

    def _reduce_to_speaker(self, reduction: str, data: Array) -> Array:
        partial = np.empty(len(data) if self._border else 0, accumulator(data.dtype))
        route = Route((), self._speaker_only(len(data)), [(0, len(partial))] * len(self._local))
        self._team.spread(route, len(data), reduction, data.dtype)(data, partial)
        return partial

    def _to_speaker(self, data: Array, counts: list[int]) -> Array:
        joined = np.empty(sum(counts) if self._border else 0, data.dtype)
        receives = _spans(counts) if self._border else [_NOTHING] * len(counts)
        self._team.spread(Route((), self._speaker_only(len(data)), receives), max(counts), "", data.dtype)(data, joined)
        return joined

    def _from_speaker(self, data: Array, counts: list[int], dtype: np.dtype[Any]) -> Array:
        mine = np.empty(counts[self._local.index(self._me)], dtype)
        sends = _spans(counts) if self._border else [_NOTHING] * len(counts)
        route = Route((), sends, self._speaker_only(len(mine)))
        self._team.deal(route, max(counts), "", dtype)(data if self._border else mine[:0], mine)
        return mine

    def _from_speaker_to_all(self, array: Array) -> None:
        if len(self._local) > 1:
            others = [_NOTHING if rank == self._speaker else (0, len(array)) for rank in self._local]
            nothing = [_NOTHING] * len(self._local)
            route = Route((), others, nothing) if self._border else Route((), nothing, self._speaker_only(len(array)))
            self._team.spread(route, len(array), "", array.dtype)(array, array)

    def _unpack(self, blocks: Sequence[Array], route: Route, out: Array) -> None:
        for sender, block in zip(self._by_host, blocks, strict=True):
            start, stop = route.receives[sender]
            out[start:stop] = block[: stop - start]

    def _speaker_only(self, count: int) -> list[Span]:
        return [(0, count) if rank == self._speaker else _NOTHING for rank in self._local]

    def _per_host(self, counts: Sequence[int]) -> list[int]:
        return [sum(counts[rank] for rank in ranks) for ranks in self._hosts]


def _lengths(spans: Iterable[Span]) -> list[int]:
    return [stop - start for start, stop in spans]


def _spans(counts: Iterable[int]) -> list[Span]:
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))


def _cut(array: Array, counts: Iterable[int]) -> list[Array]:
    return [array[start:stop] for start, stop in _spans(counts)]


def _join(array: Array, spans: Iterable[Span]) -> Array:
    return np.concatenate([array[start:stop] for start, stop in spans])

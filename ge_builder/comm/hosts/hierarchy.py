"""Hierarchical collectives, for ranks on several hosts.

On each host the lowest rank is the leader. It collects the others' data through shared memory, reduced if the call
reduces, exchanges it with the other hosts' leaders, and hands the results out. A large all-reduce does that chunk by
chunk, so that some chunks are on the network while others are in shared memory. Ranks here are positions in the call.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.cluster import RankTable
from ge_builder.comm.hosts.heartbeat import Heartbeat
from ge_builder.comm.hosts.leader import LeaderLink
from ge_builder.comm.rendezvous.local import LocalRendezvous
from ge_builder.comm.shm.channel import Channel
from ge_builder.comm.shm.collectives import LocalCollectives
from ge_builder.comm.timeouts import Waiter
from ge_builder.exchange.reduction import accumulator, reduce_into
from ge_builder.exchange.routes import Route, Span, route
from ge_builder.exchange.signature import Signature

_NOTHING = (0, 0)
_IN_FLIGHT = 2
_SMALLEST_CHUNK, _LARGEST_CHUNK = 512 * 1024, 4 << 20
"""In bytes of partial sums. Each chunk wakes several threads and processes, so small ones cost more than they hide."""
_SPLIT_FROM = 512 * 1024
"""Bytes from which sharing the additions out among the hosts is worth a second exchange."""


class Hierarchy:
    """The transports of one set of ranks: a channel within this host, and on its leader a link to the other hosts."""

    def __init__(
        self,
        table: RankTable,
        rendezvous: LocalRendezvous,
        heartbeat: Heartbeat,
        waiter: Waiter,
        name: str,
        members: Sequence[int],
    ) -> None:
        self._waiter, self._members, self.rank = waiter, members, heartbeat.rank
        servers: dict[str, list[int]] = {server: [] for server in table.servers}
        for rank in members:
            servers[table.rank(rank).server_id].append(rank)
        self.hosts = [ranks for ranks in servers.values() if ranks]
        self.local = next(ranks for ranks in self.hosts if self.rank in ranks)
        self.channel = Channel(rendezvous, name, self.local, waiter, spins=False)
        leaders = [ranks[0] for ranks in self.hosts]
        self.link = LeaderLink(heartbeat, waiter, name, leaders) if self.rank in leaders else None
        self.buffers = [[np.empty(_LARGEST_CHUNK + _SPLIT_FROM, np.uint8) for _ in range(2)] for _ in range(_IN_FLIGHT)]
        """What each chunk in flight is sent from and received into. New memory would cost page faults in every call."""
        self._ordered: dict[tuple[int, ...], _OrderedHierarchy] = {}

    def share(self, message: bytes) -> list[bytes]:
        """All-gather one message, which is a single line, from each member."""
        start = time.perf_counter_ns()
        local = b"\n".join(self.channel.share(message))
        everything = self.channel.share(b"\n".join(self.link.share(local)) if self.link else b"")[0]
        self._waiter.waited_ns += time.perf_counter_ns() - start
        by_rank = dict(zip(itertools.chain(*self.hosts), everything.split(b"\n"), strict=True))
        return [by_rank[rank] for rank in self._members]

    def run(self, order: tuple[int, ...], calls: Sequence[Signature], data: Array, out: Array) -> None:
        if order not in self._ordered:
            self._ordered[order] = _OrderedHierarchy(self, order)
        self._ordered[order].run(calls, data, out)

    def disown(self) -> None:
        if self.link:
            self.link.disown()


class _OrderedHierarchy:
    """The collectives of a hierarchy's ranks in one group's order."""

    def __init__(self, hierarchy: Hierarchy, order: tuple[int, ...]) -> None:
        self._link, self._buffers = hierarchy.link, hierarchy.buffers
        position = {rank: index for index, rank in enumerate(order)}
        self._hosts = [sorted(position[rank] for rank in ranks) for ranks in hierarchy.hosts]
        self._host = hierarchy.hosts.index(hierarchy.local)
        self._local = self._hosts[self._host]
        self._by_host = list(itertools.chain(*self._hosts))
        self._me, self._leader = position[hierarchy.rank], position[hierarchy.local[0]]
        self._collectives = LocalCollectives(hierarchy.channel, [order[rank] for rank in self._local], hierarchy.rank)

    def run(self, calls: Sequence[Signature], data: Array, out: Array) -> None:
        call = calls[self._me]
        if call.method == "all_reduce":
            self._all_reduce(call.reduction, data, out)
        elif call.method != "barrier":
            routes = [route(other, rank, len(calls)) for rank, other in enumerate(calls)]
            if call.reduction:
                self._reduce_blocks(call.reduction, routes[self._me], data, out)
            elif call.method.startswith("all_to_all"):
                self._all_to_all(routes, data, out)
            else:
                self._multicast(routes, data, out)

    def _all_reduce(self, reduction: str, data: Array, out: Array) -> None:
        """Pipeline the chunks. Every rank advances them in the same order, so steps and transfers pair up."""
        width = accumulator(data.dtype).itemsize
        length = min(max(-(-len(data) // _IN_FLIGHT) * width, _SMALLEST_CHUNK), _LARGEST_CHUNK) // width
        chunks = (
            self._all_reduce_chunk(reduction, data[start : start + length], out[start : start + length], *buffers)
            for start, buffers in zip(range(0, len(data), length), itertools.cycle(self._buffers))
        )
        in_flight: deque[Iterator[bool]] = deque()
        while chunk := (len(in_flight) < _IN_FLIGHT and next(chunks, None)) or (in_flight and in_flight.popleft()):
            if next(chunk, False):
                in_flight.append(chunk)

    def _all_reduce_chunk(
        self, reduction: str, data: Array, out: Array, sent: Array, received: Array
    ) -> Iterator[bool]:
        """All-reduce one chunk. Every rank yields wherever its leader has a transfer under way."""
        link, hosts, wide = self._link, len(self._hosts), accumulator(data.dtype)
        partial = self._reduce_to_leader(reduction, data, sent)
        saves_nothing = hosts == 2 and wide == out.dtype
        is_split = not saves_nothing and len(data) * wide.itemsize * (hosts - 1) > _SPLIT_FROM
        if link is None:
            yield from [True] * (1 + is_split)
        elif is_split:
            counts = [len(share) for share in np.array_split(out, hosts)]
            total = np.empty(counts[self._host], out.dtype)
            transfer = link.start(_cut(partial, counts), [len(total)] * hosts, received)
            yield True
            reduce_into(total, link.finish(transfer), reduction)
            transfer = link.start([total] * hosts, counts, received)
            yield True
            np.concatenate(link.finish(transfer), out=out)
        else:
            transfer = link.start([partial] * hosts, [len(partial)] * hosts, received)
            yield True
            reduce_into(out, link.finish(transfer), reduction)
        self._from_leader_to_all(out)

    def _reduce_blocks(self, reduction: str, route: Route, data: Array, out: Array) -> None:
        counts = _lengths(route.sends)
        total = self._reduce_to_leader(reduction, _join(data, (route.sends[rank] for rank in self._by_host)))
        if self._link:
            total = self._reduce_between_hosts(reduction, total, self._per_host(counts), out.dtype)
        mine = self._from_leader(total, [counts[rank] for rank in self._local], out.dtype)
        out[: len(mine)] = mine

    def _multicast(self, routes: Sequence[Route], data: Array, out: Array) -> None:
        """Gathers, broadcasts and transfers. A block is sent once to each host on which any rank wants it."""
        counts = [max(_lengths(route.sends)) for route in routes]
        wants = [any(any(_lengths(routes[rank].receives)) for rank in ranks) for ranks in self._hosts]
        everything = np.empty(sum(counts) * wants[self._host], out.dtype)
        offered = self._to_leader(data[: counts[self._me]], [counts[rank] for rank in self._local])
        if self._link:
            expected = [count * wants[self._host] for count in self._per_host(counts)]
            outgoing = [offered if wanted else offered[:0] for wanted in wants]
            np.concatenate(self._link.exchange(outgoing, expected), out=everything)
        if wants[self._host]:
            self._from_leader_to_all(everything)
            self._unpack(_cut(everything, [counts[rank] for rank in self._by_host]), routes[self._me], out)

    def _all_to_all(self, routes: Sequence[Route], data: Array, out: Array) -> None:
        counts = [_lengths(route.sends) for route in routes]
        packed = _join(data, (routes[self._me].sends[rank] for rank in self._by_host))
        packed = self._to_leader(packed, [sum(counts[rank]) for rank in self._local])
        if self._link:
            hosts, local = len(self._hosts), len(self._local)
            blocks = _cut(packed, [count for sender in self._local for count in self._per_host(counts[sender])])
            incoming = [sum(row[rank] for rank in self._local) for row in counts]
            outgoing = [np.concatenate(blocks[host::hosts]) for host in range(hosts)]
            arrived = np.concatenate(self._link.exchange(outgoing, self._per_host(incoming)))
            blocks = _cut(arrived, [counts[sender][rank] for sender in self._by_host for rank in self._local])
            packed = np.concatenate([block for index in range(local) for block in blocks[index::local]])
        mine = self._from_leader(packed, [sum(row[rank] for row in counts) for rank in self._local], out.dtype)
        self._unpack(_cut(mine, [counts[sender][self._me] for sender in self._by_host]), routes[self._me], out)

    def _reduce_between_hosts(self, reduction: str, partial: Array, counts: list[int], dtype: np.dtype[Any]) -> Array:
        assert self._link is not None
        total = np.empty(counts[self._host], dtype)
        reduce_into(total, self._link.exchange(_cut(partial, counts), [len(total)] * len(counts)), reduction)
        return total

    def _reduce_to_leader(self, reduction: str, data: Array, buffer: Array | None = None) -> Array:
        partial = np.ndarray(len(data) if self._link else 0, accumulator(data.dtype), buffer)
        route = Route((), self._leader_only(len(data)), [(0, len(partial))] * len(self._local))
        self._collectives.reduce_to_leader(route, len(data), reduction, data.dtype)(data, partial)
        return partial

    def _to_leader(self, data: Array, counts: list[int]) -> Array:
        joined = np.empty(sum(counts) if self._link else 0, data.dtype)
        receives = _spans(counts) if self._link else [_NOTHING] * len(counts)
        self._collectives.multicast(Route((), self._leader_only(len(data)), receives), max(counts), "", data.dtype)(
            data, joined
        )
        return joined

    def _from_leader(self, data: Array, counts: list[int], dtype: np.dtype[Any]) -> Array:
        mine = np.empty(counts[self._local.index(self._me)], dtype)
        sends = _spans(counts) if self._link else [_NOTHING] * len(counts)
        route = Route((), sends, self._leader_only(len(mine)))
        self._collectives.scatter(route, max(counts), "", dtype)(data if self._link else mine[:0], mine)
        return mine

    def _from_leader_to_all(self, array: Array) -> None:
        if len(self._local) > 1:
            others = [_NOTHING if rank == self._leader else (0, len(array)) for rank in self._local]
            nothing = [_NOTHING] * len(self._local)
            route = Route((), others, nothing) if self._link else Route((), nothing, self._leader_only(len(array)))
            self._collectives.multicast(route, len(array), "", array.dtype)(array, array)

    def _unpack(self, blocks: Sequence[Array], route: Route, out: Array) -> None:
        for sender, block in zip(self._by_host, blocks, strict=True):
            start, stop = route.receives[sender]
            out[start:stop] = block[: stop - start]

    def _leader_only(self, count: int) -> list[Span]:
        return [(0, count) if rank == self._leader else _NOTHING for rank in self._local]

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

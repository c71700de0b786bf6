"""The collectives of one host, as steps of a channel. Data of any size passes through the slots piece by piece."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.shm.channel import SLOT, Algorithm, Channel, DigestMismatch
from ge_builder.comm.shm.single_copy import SingleCopy, copy_local
from ge_builder.comm.shm.staged import StagedCollectives
from ge_builder.exchange.reduction import accumulator, reduce_into
from ge_builder.exchange.routes import Route, Span
from ge_builder.exchange.signature import Signature

_STEPS_KEPT = 4
"""A call of at most this many steps keeps the views of each."""
_SINGLE_COPY_FROM = 128 * 1024
"""The bytes of a block from which one copy by the kernel is faster than two through the cache."""
_SINGLE_COPY_SCATTER_FROM = 2 << 20
"""The same where each peer has its own block. Smaller arrays lie on small pages, which are slow to pin."""


class _Step(NamedTuple):
    """The copies of one step."""

    writes: list[tuple[slice, Array]]
    """Parts of the data, and where in shared memory they go."""
    reads: list[tuple[slice, Array]]
    """Parts of the result, and where in the other ranks' slots they are."""
    own: slice
    own_target: slice


class LocalCollectives:
    """Makes algorithms for the ranks of a channel, in a group's order. They take flat, contiguous arrays."""

    def __init__(self, channel: Channel, order: Sequence[int], rank: int, by_address: bool = True) -> None:
        self._channel, self._order = channel, order
        self._me, self._size = order.index(rank), len(order)
        self._peers = [(self._me + distance) % self._size for distance in range(1, self._size)]
        self.staged = StagedCollectives(channel, self._me)
        self._single_copy = SingleCopy(channel, order, self._me, by_address)
        self._views: dict[np.dtype[Any], list[list[Array]]] = {}

    def algorithm(self, call: Signature, route: Route, dtype: np.dtype[Any]) -> Algorithm:
        count, most = call.count or 0, max(call.counts or (0,))
        match call.method:
            case "all_reduce":
                is_cheap = self._size == 2 and accumulator(dtype) == dtype
                return functools.partial(self._reduce_pair if is_cheap else self._reduce_shares, call.reduction)
            case "reduce" | "broadcast" | "send" | "receive" | "gather" | "all_gather":
                return self.multicast(route, count, call.reduction, dtype)
            case "all_gather_v":
                return self.multicast(route, most * count, "", dtype)
            case "reduce_scatter" | "all_to_all":
                return self.scatter(route, count // self._size, call.reduction, dtype)
            case "reduce_scatter_v":
                return self.scatter(route, most * count, call.reduction, dtype)
            case "all_to_all_v":
                return self._all_to_all_v(call, route, dtype)
        return self.scatter(route, most, "", dtype)

    def _all_to_all_v(self, call: Signature, route: Route, dtype: np.dtype[Any]) -> Algorithm:
        """The ranks' counts differ, so a digest can't compare them: they are exchanged in a step before the data."""
        counts = np.array([call.counts, call.recv_counts], np.int64).ravel()
        channel, turns, size = self._channel, self._slots(counts.dtype), self._size
        scatter = functools.lru_cache(1)(lambda longest: self.scatter(route, longest, "", dtype))

        def run(data: Array, out: Array) -> None:
            slots = turns[channel.turn]
            slots[self._me][: 2 * size] = counts
            channel.step()
            rows = [slot[: 2 * size].tolist() for slot in slots]
            columns = list(zip(*rows, strict=True))
            if any(tuple(row[size:]) != column for row, column in zip(rows, columns[:size], strict=True)):
                raise DigestMismatch
            scatter(max(map(max, rows)))(data, out)

        return run

    def _slots(self, dtype: np.dtype[Any]) -> list[list[Array]]:
        if dtype not in self._views:
            self._views[dtype] = self._channel.slots(dtype, self._order)
        return self._views[dtype]

    def multicast(self, route: Route, longest: int, reduction: str, dtype: np.dtype[Any]) -> Algorithm:
        """The algorithm for a call in which each rank sends one and the same block, of at most `longest` elements."""
        offers = [(0, max(route.sends))] if any(_length(route.sends[peer]) for peer in self._peers) else []
        run = self._in_steps(route, offers, [0] * self._size, SLOT // dtype.itemsize, longest, reduction, dtype)
        if reduction or longest * dtype.itemsize < _SINGLE_COPY_FROM:
            return run
        return self._single_copy.algorithm(route, "", dtype, run)

    def reduce_to_leader(self, route: Route, count: int, reduction: str, dtype: np.dtype[Any]) -> Algorithm:
        """A reduction to one rank, into the `accumulator` dtype. It takes few steps, as this channel's waits sleep."""
        run = self.multicast(route, count, reduction, dtype)
        if self._size == 2 and accumulator(dtype) == dtype and count * dtype.itemsize >= _SINGLE_COPY_FROM:
            return self._single_copy.algorithm(route, reduction, dtype, run)
        return run

    def scatter(self, route: Route, longest: int, reduction: str, dtype: np.dtype[Any]) -> Algorithm:
        """The algorithm for a call in which each rank has another block for each peer, with a lane of its slot each."""
        capacity = self._lane(dtype, self._size - 1)
        offers = [(lane * capacity, route.sends[peer]) for lane, peer in enumerate(self._peers)]
        sources = [(self._me - rank - 1) % self._size * capacity for rank in range(self._size)]
        run = self._in_steps(route, offers, sources, capacity, longest, reduction, dtype)
        reads_once = longest * dtype.itemsize >= _SINGLE_COPY_SCATTER_FROM and (self._size == 2 or not reduction)
        return self._single_copy.algorithm(route, reduction, dtype, run) if reads_once else run

    def _in_steps(
        self,
        route: Route,
        offers: Sequence[tuple[int, Span]],
        sources: Sequence[int],
        capacity: int,
        longest: int,
        reduction: str,
        dtype: np.dtype[Any],
    ) -> Algorithm:
        """Move `capacity` elements of each block in a step.

        `offers` says where in this rank's slot each span of its data goes, and `sources` where in each rank's slot
        the block for this rank is. The rank's own block goes through no slot.
        """
        channel, turns, me = self._channel, self._slots(dtype), self._me

        def lay_out(turn: int, done: int) -> _Step:
            def window(span: Span) -> slice:
                return slice(min(span[0] + done, span[1]), min(span[0] + done + capacity, span[1]))

            def inside(rank: int, start: int, span: Span) -> tuple[slice, Array]:
                part = window(span)
                return part, turns[turn][rank][start : start + part.stop - part.start]

            return _Step(
                [inside(me, start, span) for start, span in offers],
                [inside(rank, sources[rank], span) for rank, span in enumerate(route.receives) if rank != me],
                window(route.sends[me]),
                window(route.receives[me]),
            )

        starts = range(0, longest or 1, capacity)
        if len(starts) <= _STEPS_KEPT:
            lay_out = functools.cache(lay_out)

        def run(data: Array, out: Array) -> None:
            for done in starts:
                writes, reads, own, target = lay_out(channel.turn, done)
                for part, slot in writes:
                    slot[...] = data[part]
                channel.step()
                if not reduction:
                    copy_local(out[target], data[own])
                    for part, slot in reads:
                        out[part] = slot
                elif target.stop > target.start:
                    parts = [slot for _, slot in reads]
                    parts.insert(me, data[own])
                    reduce_into(out[target], parts, reduction)

        return run

    def _reduce_pair(self, reduction: str, data: Array, out: Array) -> None:
        """All-reduce on two ranks. Both do all the additions, which costs less than sending half of the sums back."""
        channel, turns, me = self._channel, self._slots(data.dtype), self._me
        capacity = len(turns[0][0])
        for start in range(0, len(data), capacity):
            slots, own = turns[channel.turn], data[start : start + capacity]
            slots[me][: len(own)] = own
            channel.step()
            theirs = slots[1 - me][: len(own)]
            reduce_into(out[start : start + capacity], (theirs, own) if me else (own, theirs), reduction)

    def _reduce_shares(self, reduction: str, data: Array, out: Array) -> None:
        """All-reduce in chunks. Each rank reduces its share of one, and sends that with its data for the next."""
        channel, turns, me, size = self._channel, self._slots(data.dtype), self._me, self._size
        capacity = min(self._lane(data.dtype, size), -(-len(data) // size))
        lanes = [slice(rank * capacity, (rank + 1) * capacity) for rank in range(size)]
        chunk = capacity * size
        for start in range(0, len(data) + chunk, chunk):
            slots, given = turns[channel.turn], data[start : start + chunk]
            for span in (slice(0, me * capacity), slice((me + 1) * capacity, chunk)):
                piece = given[span]
                slots[me][span][: len(piece)] = piece
            channel.step()
            if start:
                finished = out[start - chunk : start]
                for peer in self._peers:
                    target = finished[lanes[peer]]
                    target[...] = slots[peer][lanes[peer]][: len(target)]
            if len(own := given[lanes[me]]):
                share = slice(me * capacity, me * capacity + len(own))
                parts = [slot[share] for slot in slots]
                parts[me], total = own, turns[channel.turn][me][share]
                reduce_into(total, parts, reduction)
                out[start : start + chunk][share] = total

    @staticmethod
    def _lane(dtype: np.dtype[Any], lanes: int) -> int:
        return SLOT // max(lanes, 1) // 64 * 64 // dtype.itemsize


def _length(span: Span) -> int:
    return span[1] - span[0]

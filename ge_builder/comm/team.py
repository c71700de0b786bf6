"""The collectives of one host, as steps of a channel. Arrays here are flat and contiguous, and of any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.channel import SLOT, Channel
from ge_builder.exchange.reduction import accumulator, reduce_into
from ge_builder.exchange.routes import Route, Span
from ge_builder.exchange.signature import Signature

Algorithm = Callable[[Array, Array], None]
"""Takes this rank's data and fills its result."""

_SPLIT_FROM = 32 * 1024
"""Bytes from which sharing the additions out among the ranks is worth a second step."""


class Team:
    """The ranks of a channel in a group's order."""

    def __init__(self, channel: Channel, order: Sequence[int], rank: int) -> None:
        self._channel, self._order = channel, order
        self._me, self._size = order.index(rank), len(order)
        self._peers = [(self._me + distance) % self._size for distance in range(1, self._size)]
        self._views: dict[np.dtype[Any], list[list[Array]]] = {}

    def algorithm(self, calls: Sequence[Signature], route: Route, dtype: np.dtype[Any]) -> Algorithm:
        """Any one rank's call will do for `calls`, except in all_to_all_v."""
        call = calls[0]
        count = call.count or 0
        most = max(max(other.counts or (0,)) for other in calls)
        match call.method:
            case "all_reduce" | "barrier":
                return self._all_reduce(count, dtype, call.reduction)
            case "reduce" | "broadcast" | "send" | "receive" | "gather" | "all_gather":
                return partial(self.spread, route, count, call.reduction)
            case "all_gather_v":
                return partial(self.spread, route, most * count, "")
            case "reduce_scatter" | "all_to_all":
                return partial(self.deal, route, count // self._size, call.reduction)
            case "reduce_scatter_v":
                return partial(self.deal, route, most * count, call.reduction)
        return partial(self.deal, route, most, "")

    def _slots(self, dtype: np.dtype[Any]) -> list[list[Array]]:
        if dtype not in self._views:
            self._views[dtype] = self._channel.slots(dtype, self._order)
        return self._views[dtype]

    def spread(self, route: Route, longest: int, reduction: str, data: Array, out: Array) -> None:
        """For calls in which a rank offers one block, of at most `longest` elements, to whoever wants it."""
        channel, turns, me = self._channel, self._slots(data.dtype), self._me
        room = len(turns[0][0])
        offered = data[slice(*max(route.sends))]
        wanted = [(rank, out[start:stop]) for rank, (start, stop) in enumerate(route.receives) if stop > start]
        for start in range(0, longest or 1, room):
            slots, piece = turns[channel.turn], offered[start : start + room]
            slots[me][: len(piece)] = piece
            channel.step()
            if not reduction:
                for rank, block in wanted:
                    target = block[start : start + room]
                    target[...] = slots[rank][: len(target)]
            elif wanted:
                reduce_into(out[start : start + room], [slot[: len(piece)] for slot in slots], reduction)

    def deal(self, route: Route, longest: int, reduction: str, data: Array, out: Array) -> None:
        """For calls in which a rank has a block for each other one. A slot has one lane for each of those."""
        channel, turns, me = self._channel, self._slots(data.dtype), self._me
        room = self._lane(data.dtype, self._size - 1)
        sends, receives = _blocks(data, route.sends), _blocks(out, route.receives)
        for start in range(0, longest or 1, room):
            slots, window = turns[channel.turn], slice(start, start + room)
            for lane, peer in enumerate(self._peers):
                piece = sends[peer][window]
                slots[me][lane * room : lane * room + len(piece)] = piece
            channel.step()
            parts = [sends[me][window]] * self._size
            for lane, peer in enumerate(reversed(self._peers)):
                parts[peer] = slots[peer][lane * room : lane * room + len(receives[peer][window])]
            if reduction:
                reduce_into(out[window], parts, reduction)
            else:
                for block, part in zip(receives, parts, strict=True):
                    block[window] = part

    def _all_reduce(self, count: int, dtype: np.dtype[Any], reduction: str) -> Algorithm:
        is_cheap = self._size == 2 and accumulator(dtype) == dtype
        if count * dtype.itemsize > (SLOT if is_cheap else _SPLIT_FROM):
            return partial(self._reduce_everything if is_cheap else self._reduce_shares, reduction)
        channel, step, me = self._channel, self._channel.step, self._me
        turns = [[slot[:count] for slot in slots] for slots in self._slots(dtype)]

        def in_one_step(data: Array, out: Array) -> None:
            parts = turns[channel.turn]
            parts[me][...] = data
            step()
            if count:
                reduce_into(out, parts, reduction)

        return in_one_step

    def _reduce_everything(self, reduction: str, data: Array, out: Array) -> None:
        """Each rank does all of the additions."""
        whole = [(0, len(data))] * self._size
        self.spread(Route(data.shape, whole, whole), len(data), reduction, data, out)

    def _reduce_shares(self, reduction: str, data: Array, out: Array) -> None:
        """Each rank adds up its share of a chunk, and hands that out with its data for the next chunk."""
        channel, turns, me, size = self._channel, self._slots(data.dtype), self._me, self._size
        room = min(self._lane(data.dtype, size), -(-len(data) // size))
        lanes = [slice(rank * room, (rank + 1) * room) for rank in range(size)]
        chunk = room * size
        for start in range(0, len(data) + chunk, chunk):
            slots, given = turns[channel.turn], data[start : start + chunk]
            for span in (slice(0, me * room), slice((me + 1) * room, chunk)):
                piece = given[span]
                slots[me][span][: len(piece)] = piece
            channel.step()
            if start:
                finished = out[start - chunk : start]
                for peer in self._peers:
                    target = finished[lanes[peer]]
                    target[...] = slots[peer][lanes[peer]][: len(target)]
            if len(own := given[lanes[me]]):
                share = slice(me * room, me * room + len(own))
                parts = [slot[share] for slot in slots]
                parts[me], total = own, turns[channel.turn][me][share]
                reduce_into(total, parts, reduction)
                out[start : start + chunk][share] = total

    @staticmethod
    def _lane(dtype: np.dtype[Any], lanes: int) -> int:
        return SLOT // max(lanes, 1) // 64 * 64 // dtype.itemsize


def _blocks(array: Array, spans: Sequence[Span]) -> list[Array]:
    return [array[start:stop] for start, stop in spans]

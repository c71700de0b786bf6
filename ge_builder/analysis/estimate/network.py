"""Where ranks sit, and what a collective costs there by HCCL's formulas.

HCCL picks its algorithm by rules that it does not publish, so a floor takes the fastest: a mesh in a server, NHR on
switched links, and across levels either one level after the other or their pipeline. Reducing takes no time.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from ge_builder.analysis.estimate.boards import Board, Link
from ge_builder.cluster.table import RankTable
from ge_builder.error import InvalidValueError

Spread: TypeAlias = tuple[tuple[Link, int], ...]
"""The links that a group uses, from the inside out, each with the most parts that it joins."""
_TWO_PHASES = ("all_reduce", "broadcast", "reduce")


class Participation(NamedTuple):
    """One rank's part in one communication."""

    method: str
    group: str
    size: float
    """In bytes: the whole tensor of a collective, or what this rank hands to an all-to-all or a send."""
    peer: int = -1
    """The other end of a send or a receive, counted in the group."""
    tag: int = 0
    blocks: tuple[float, ...] = ()
    """The bytes for each rank of the group, in an all-to-all whose counts are known."""


class Transfer(NamedTuple):
    seconds: float
    sent: dict[str, float]
    """The bytes that the rank sends, by the name of the link."""


class Network:
    """The card, server and pod of each rank."""

    def __init__(self, board: Board, world_size: int, servers: int | None, table: RankTable | None) -> None:
        self._links = board.links
        most = {link.level: link.ranks for link in board.links}
        if table is None:
            each = most["server"] if servers is None else _per_server(world_size, servers)
            per_pod = most.get("pod", most["server"]) // most["server"]
            seats = [(rank // each // per_pod, rank // each, rank % each) for rank in range(world_size)]
        elif len(table) != world_size:
            raise InvalidValueError(f"the rank table has {len(table)} ranks, but there are graphs for {world_size}")
        else:
            servers_of = {name: number for number, name in enumerate(table.servers)}
            pods = {name: -1 - number for number, name in enumerate({rank.super_pod_id for rank in table} - {None})}
            seats = [
                (pods.get(x.super_pod_id, servers_of[x.server_id]), servers_of[x.server_id], x.device_id) for x in table
            ]
        counts = Counter(server for _, server, _ in seats)
        if (fullest := max(counts.values())) > most["server"]:
            raise InvalidValueError(
                f"a server would hold {fullest} ranks, and one of {board.name} holds {most['server']}; use at least "
                f"{math.ceil(world_size / most['server'])} servers, or set links.server.ranks in a board file"
            )
        self.servers = len(counts)
        self._places: list[list[Hashable]] = []
        """For each rank and each link, the card, server, pod or network that the rank is in."""
        for pod, server, device in seats:
            place = {"card": (server, device // most.get("card", 1)), "server": server, "pod": pod, "network": 0}
            self._places.append([place[link.level] for link in board.links])

    def link(self, a: int, b: int) -> Link:
        """The innermost link between two ranks."""
        return next(link for link, x, y in zip(self._links, self._places[a], self._places[b], strict=True) if x == y)

    def spread(self, ranks: Sequence[int]) -> Spread:
        found = []
        parts: dict[Hashable, int] = {rank: rank for rank in ranks}
        for level, link in enumerate(self._links):
            if len(parts) == 1:
                break
            joined = Counter(self._places[rank][level] for rank in parts.values())
            if (most := max(joined.values())) > 1:
                found.append((link, most))
            parts = {self._places[rank][level]: rank for rank in parts.values()}
        return tuple(found)

    def transfer(self, call: Participation, rank: int, members: Sequence[int], spread: Spread) -> Transfer:
        if call.peer >= 0:
            link = self.link(rank, members[call.peer])
            return Transfer(link.latency + call.size / link.bandwidth, {link.name: call.size * (call.method == "send")})
        if call.blocks:
            blocks: dict[Link, list[float]] = {}
            for peer, size in zip(members, call.blocks, strict=False):
                if peer != rank:
                    blocks.setdefault(self.link(rank, peer), []).append(size)
            return _all_to_all([(link, max(sizes), sum(sizes)) for link, sizes in blocks.items()])
        if call.method.startswith("all_to_all"):
            block, within, loads = call.size / len(members), 1, []
            for link, parts in spread:
                reached = min(within * parts, len(members))
                loads.append((link, block, block * (reached - within)))
                within = reached
            return _all_to_all(loads)
        sent: dict[str, float] = {}
        size = call.size * (2 if call.method == "all_reduce" else 1)
        for link, parts in spread:
            sent[link.name] = sent.get(link.name, 0) + size * (parts - 1) / parts
            size /= parts
        return Transfer(_gathering(spread, call.size) * (2 if call.method in _TWO_PHASES else 1), sent)


def _per_server(world_size: int, servers: int) -> int:
    if not 1 <= servers <= world_size or world_size % servers:
        raise InvalidValueError(
            f"{world_size} ranks don't divide among {servers} servers; for uneven servers, give a rank table"
        )
    return world_size // servers


def _all_to_all(loads: Sequence[tuple[Link, float, float]]) -> Transfer:
    """All links work at once. Each has its largest block and the sum of its blocks."""
    seconds = [link.latency + (largest if link.mesh else total) / link.bandwidth for link, largest, total in loads]
    sent: dict[str, float] = {}
    for link, _, total in loads:
        sent[link.name] = sent.get(link.name, 0) + total
    return Transfer(max(seconds, default=0), sent)


def _gathering(spread: Spread, size: float) -> float:
    """The seconds of an all-gather or a reduce-scatter whose whole tensor has `size` bytes."""
    if not spread:
        return 0
    inner, (link, parts) = spread[:-1], spread[-1]
    block = size / math.prod(count for _, count in spread) / link.bandwidth
    alone = link.latency + block if link.mesh else math.ceil(math.log2(parts)) * link.latency + (parts - 1) * block
    if not inner:
        return alone
    inside = _gathering(inner, size / parts)
    return min(alone + _gathering(inner, size), (parts - 1) * max(inside, link.latency + block) + inside)

"""The network link of one set of ranks, which only the leader of each host uses."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.hosts.gloo import GlooGroup, LinkError, PendingExchange, keep
from ge_builder.comm.hosts.heartbeat import Heartbeat
from ge_builder.comm.timeouts import SLICE, Waiter
from ge_builder.error import CommError, PeerLost

_FRAME = 2048
"""Bytes that every host sends first in `share`. gloo aborts the process if its ends expect different sizes."""
_EXPLAINED_WITHIN = 1.0
_T = TypeVar("_T")


class LeaderLink:
    """Exchanges between the hosts' leaders, with the watchdog's deadlines and errors that name the host."""

    def __init__(self, heartbeat: Heartbeat, waiter: Waiter, name: str, leaders: Sequence[int]) -> None:
        """Blocks until every host's leader has reached its first call among these ranks."""
        self._heartbeat, self._waiter = heartbeat, waiter
        self._others = [rank for rank in leaders if rank != heartbeat.rank]
        self._hosts = len(leaders)
        since = time.monotonic()
        while True:
            states = heartbeat.states()
            self._poll(since)
            if all(rank in states and states[rank].has_entered(name, 1) for rank in self._others):
                break
            if heartbeat.store_is_gone:
                raise PeerLost("rank 0 is gone, and hosts need it to meet for the first call of a group")
            time.sleep(SLICE / 5 if time.monotonic() - since < 1 else SLICE)
        master, prefix, address = heartbeat.master, f"{heartbeat.prefix}/{name}", heartbeat.address
        assert address is not None
        host = leaders.index(heartbeat.rank)
        self._group = self._explained(
            lambda: GlooGroup(master, prefix, address, host, self._hosts, self._poll), opening=True
        )

    def start(self, blocks: Sequence[Array], counts: Sequence[int], buffer: Array | None = None) -> PendingExchange:
        """Begin to send each host its block, and to receive `counts[host]` elements from each, into any `buffer`."""
        return self._group.start(blocks, counts, buffer)

    def finish(self, transfer: PendingExchange) -> list[Array]:
        """Wait for a transfer, and give the block from each host."""
        return self._explained(lambda: self._group.finish(transfer, self._poll))

    def exchange(self, blocks: Sequence[Array], counts: Sequence[int]) -> list[Array]:
        return self.finish(self.start(blocks, counts))

    def share(self, message: bytes) -> list[bytes]:
        """All-gather one message, of any length, from each host."""
        framed = np.frombuffer(bytearray((len(message).to_bytes(8) + message).ljust(_FRAME)), np.uint8)
        heads = [head.tobytes() for head in self.exchange([framed[:_FRAME]] * self._hosts, [_FRAME] * self._hosts)]
        lengths = [8 + int.from_bytes(head[:8]) for head in heads]
        if max(lengths) > _FRAME:
            tails = self.exchange([framed[_FRAME:]] * self._hosts, [max(0, length - _FRAME) for length in lengths])
            heads = [head + tail.tobytes() for head, tail in zip(heads, tails, strict=True)]
        return [head[8:length] for head, length in zip(heads, lengths, strict=True)]

    def disown(self) -> None:
        keep(self._group)

    def _poll(self, since: float) -> None:
        self._waiter.poll(self._others.copy, since)

    def _explained(self, step: Callable[[], _T], opening: bool = False) -> _T:
        """Run `step`. gloo says only that a connection broke, so on failure wait a moment for the ranks' states."""
        try:
            return step()
        except LinkError as error:
            failure = str(error)
        since = time.monotonic()
        while time.monotonic() - since < _EXPLAINED_WITHIN:
            self._poll(since)
            time.sleep(SLICE)
        heartbeat, me = self._heartbeat, self._heartbeat.rank
        if opening:
            raise CommError(
                f"rank {me}, at {heartbeat.address}, can't connect with {heartbeat.name_hosts(self._others)}: "
                f"{failure}. Set HCCL_IF_IP or HCCL_SOCKET_IFNAME to an interface on which the hosts reach each other."
            )
        hosts = heartbeat.name_hosts(heartbeat.quietest(self._others))
        raise PeerLost(f"{hosts} is gone, or the link to it is cut: rank {me} lost its connection ({failure})")

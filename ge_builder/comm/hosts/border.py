"""The link of one set of ranks between hosts, as the one rank that speaks for a host uses it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.hosts.gloo import Link, LinkError, keep
from ge_builder.comm.timeouts import SLICE
from ge_builder.error import CommError, PeerLost

if TYPE_CHECKING:
    from ge_builder.comm.connection import Connection

_FRAME = 2048
"""Bytes that every host sends first in `share`. gloo aborts the process if its ends expect different sizes."""
_EXPLAINED_WITHIN = 1.0
_T = TypeVar("_T")


class Border:
    def __init__(self, connection: Connection, name: str, speakers: Sequence[int]) -> None:
        """Blocks until every host's speaker has come to its first call among these ranks."""
        self._connection, self._presence = connection, connection.presence
        self._others = [rank for rank in speakers if rank != connection.rank]
        self._hosts = len(speakers)
        courier, since = self._presence.courier, time.monotonic()
        assert courier is not None
        while True:
            notes = courier.notes()
            self._look(since)
            if all(rank in notes and notes[rank].has_entered(name, 1) for rank in self._others):
                break
            if courier.store_is_gone:
                raise PeerLost("rank 0 is gone, and hosts need it to meet for the first call of a group")
            time.sleep(SLICE / 5 if time.monotonic() - since < 1 else SLICE)
        master, prefix, address = courier.master, f"{courier.prefix}/{name}", courier.address
        assert address is not None
        host = speakers.index(connection.rank)
        self._link = self._explained(lambda: Link(master, prefix, address, host, self._hosts, self._look), opening=True)

    def exchange(self, blocks: Sequence[Array], counts: Sequence[int]) -> list[Array]:
        return self._explained(lambda: self._link.exchange(blocks, counts, self._look))

    def share(self, message: bytes) -> list[bytes]:
        """Every host's message, of any length."""
        framed = np.frombuffer(bytearray((len(message).to_bytes(8) + message).ljust(_FRAME)), np.uint8)
        heads = [head.tobytes() for head in self.exchange([framed[:_FRAME]] * self._hosts, [_FRAME] * self._hosts)]
        lengths = [8 + int.from_bytes(head[:8]) for head in heads]
        if max(lengths) > _FRAME:
            tails = self.exchange([framed[_FRAME:]] * self._hosts, [max(0, length - _FRAME) for length in lengths])
            heads = [head + tail.tobytes() for head, tail in zip(heads, tails, strict=True)]
        return [head[8:length] for head, length in zip(heads, lengths, strict=True)]

    def disown(self) -> None:
        keep(self._link)

    def _look(self, since: float) -> None:
        self._connection.look(self._others.copy, since)

    def _explained(self, step: Callable[[], _T], opening: bool = False) -> _T:
        """gloo says only that a connection broke. The notes may say why, a moment later."""
        try:
            return step()
        except LinkError as error:
            failure = str(error)
        since = time.monotonic()
        while time.monotonic() - since < _EXPLAINED_WITHIN:
            self._look(since)
            time.sleep(SLICE)
        courier, me = self._presence.courier, self._connection.rank
        assert courier is not None
        if opening:
            raise CommError(
                f"rank {me}, at {courier.address}, can't connect with {courier.name_hosts(self._others)}: {failure}. "
                "Set HCCL_IF_IP or HCCL_SOCKET_IFNAME to an interface on which the hosts reach each other."
            )
        hosts = courier.name_hosts(courier.quietest(self._others))
        raise PeerLost(f"{hosts} is gone, or the link to it is cut: rank {me} lost its connection ({failure})")

"""A channel: the shared memory of one set of ranks on one host, and the steps in which they use it.

The memory has two halves that are used in turn, each with a slot for each rank. In a step a rank fills its slot,
signals every other rank, and waits for their signals; then it reads their slots. A rank that signals step n + 1 has
finished reading step n, so a half is free again by the time its turn comes. Each signal carries a digest of the call,
which is compared before any slot is read.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.rendezvous.local import LocalRendezvous
from ge_builder.comm.shm import semaphores
from ge_builder.comm.shm.semaphores import Semaphore
from ge_builder.comm.timeouts import SLICE, Waiter

Algorithm = Callable[[Array, Array], None]
"""A collective that is ready to run on a channel. It takes this rank's data and fills its result."""

SLOT = 512 * 1024
"""The bytes of a slot: few enough for it to be read while it is still in cache."""
DIGEST = 16
UNCHECKED = bytes(DIGEST)
_WITHDRAWN = b"\xff" * DIGEST
_LINE = semaphores.SIZE + 2 * DIGEST
_SKEW = mmap.PAGESIZE // 2
"""Slots begin in mid-page. Large NumPy arrays begin 16 bytes into one, and on AMD's Zen a copy takes twelve times as
long when its target lies just past its source within a page."""
_CACHE_LINE = 64
_LENGTH = 8
_MFD_CLOEXEC = 1
_MOVE_AFTER = 2.0
"""Seconds after which a rank looks for the memory's maker in the rendezvous of other copies of its table."""


class DigestMismatch(Exception):
    """The digests of a step differ. Every rank of the channel finds that, in the same step."""


def _new_memory() -> int:
    """The descriptor of a new anonymous file. Conda's builds of Python lack `os.memfd_create`, so libc is called."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"ge_builder", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"can't make shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


class Channel:
    """This rank's end of the channel among the world ranks `members`."""

    def __init__(
        self, rendezvous: LocalRendezvous, name: str, members: Sequence[int], waiter: Waiter, spins: bool = True
    ) -> None:
        """Blocks until the first of `members` has made the memory and sent it here.

        With `spins`, a wait polls for a while before it sleeps, and longer if this rank has a core to itself.
        """
        self.members = members
        self.turn = 0
        """The half of the memory, 0 or 1, that the next step uses."""
        self.digest = UNCHECKED
        self.arriving = False
        """Whether the next step is a call's first, in which waiting is for peers and not for their data."""
        self._waiter = waiter
        self._me, size = members.index(rendezvous.state.rank), len(members)
        self._slots_at = -(-size * size * _LINE // mmap.PAGESIZE) * mmap.PAGESIZE + _SKEW
        descriptor = _new_memory() if self._me == 0 else self._receive(rendezvous, name)
        try:
            self._map(descriptor)
            if self._me == 0:
                self._distribute(rendezvous, name, descriptor)
        finally:
            os.close(descriptor)
        peers = [peer for peer in range(size) if peer != self._me]
        self._semaphores = {members[peer]: self._semaphore(self._me, peer) for peer in peers}
        self._signals = [
            (
                [(self._semaphore(peer, self._me).post, self._digest_at(peer, self._me, turn)) for peer in peers],
                [(self._semaphore(self._me, peer).acquire, self._digest_at(self._me, peer, turn)) for peer in peers],
            )
            for turn in (0, 1)
        ]
        """For each turn: how to signal each peer and how to take its signal, with the places of their digests."""
        self._spins, self._yields = range(0), range(20 if spins else 0)
        if spins and rendezvous.has_own_core():
            self._spins, self._yields = range(48), range(300)
        self._bytes = self.slots(np.dtype(np.uint8), members)

    def _map(self, descriptor: int) -> None:
        size = len(self.members)
        length = self._slots_at + 2 * size * SLOT
        if self._me == 0:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, length)
        self._memory = mmap.mmap(descriptor, length)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for line in range(size * size if self._me == 0 else 0):
            semaphores.initialise(self._address + line * _LINE)

    def _semaphore(self, reader: int, writer: int) -> Semaphore:
        return Semaphore(self._address + (reader * len(self.members) + writer) * _LINE)

    def _digest_at(self, reader: int, writer: int, turn: int) -> slice:
        start = (reader * len(self.members) + writer) * _LINE + semaphores.SIZE + turn * DIGEST
        return slice(start, start + DIGEST)

    def _distribute(self, rendezvous: LocalRendezvous, name: str, descriptor: int) -> None:
        since = polled = time.monotonic()
        lacking = list(self.members[1:])
        while lacking := [rank for rank in lacking if not rendezvous.send_descriptor(rank, name, descriptor)]:
            time.sleep(0.005)
            if time.monotonic() - polled > SLICE:
                self._waiter.poll(lacking.copy, since)
                polled = time.monotonic()

    def _receive(self, rendezvous: LocalRendezvous, name: str) -> int:
        since, maker = time.monotonic(), self.members[0]
        while (descriptor := rendezvous.receive_descriptor(name)) is None:
            self._waiter.poll(lambda: [maker], since)
            if (
                time.monotonic() - since > _MOVE_AFTER
                and len(rendezvous.state.entered) == 1
                and maker not in rendezvous.states()
            ):
                rendezvous.move_to(maker)
        return descriptor

    def slots(self, dtype: np.dtype[Any], order: Sequence[int]) -> list[list[Array]]:
        """For each turn, the slot of each rank of `order`."""
        halves = [self.rows(turn, dtype, SLOT // dtype.itemsize) for turn in (0, 1)]
        return [[half[self.members.index(rank)] for rank in order] for half in halves]

    def rows(self, turn: int, dtype: np.dtype[Any], count: int, packed: bool = False) -> Array:
        """A turn's half as one row of `count` elements for each member. Unless `packed`, rows start on cache lines."""
        size, width = len(self.members), count * dtype.itemsize
        strides = width if packed else -(-width // _CACHE_LINE) * _CACHE_LINE, dtype.itemsize
        half = np.frombuffer(self._memory, np.uint8, size * SLOT, self._slots_at + turn * size * SLOT)
        return np.ndarray((size, count), dtype, half, 0, strides)

    def step(self) -> None:
        """Signal that this rank's slot is full, and wait until every peer's is. Then `turn` is the other half."""
        memory, digest, agreed = self._memory, self.digest, True
        outgoing, incoming = self._signals[self.turn]
        self.turn ^= 1
        try:
            for post, place in outgoing:
                memory[place] = digest
                post()
            for acquire, place in incoming:
                if not acquire(False):
                    for _ in self._spins:
                        if acquire(False):
                            break
                    else:
                        start = perf_counter_ns()  # the microseconds of spinning count as part of the transfer
                        self._wait(incoming.index((acquire, place)))
                        if self.arriving:
                            self._waiter.waited_ns += perf_counter_ns() - start
                if memory[place] != digest:
                    agreed = False
        except BaseException:
            # A rank that comes later must not get a result from a call that has failed here.
            for _, place in outgoing:
                memory[place] = _WITHDRAWN
            raise
        self.arriving = False
        if not agreed:
            raise DigestMismatch

    def _wait(self, index: int) -> None:
        """Wait for the signal of the peer at `index`. Those of the peers before it have been taken."""
        remaining = list(self._semaphores.items())[index:]
        semaphore = remaining[0][1]
        # Even with a core for each rank, the one that is awaited may be queued on this one.
        for _ in self._yields:
            os.sched_yield()
            if semaphore.acquire(False):
                return
        since = time.monotonic()
        while not semaphore.wait(SLICE):
            self._waiter.poll(lambda: [rank for rank, other in remaining if not other.is_posted()], since)

    def share(self, message: bytes) -> list[bytes]:
        """All-gather one message, of any length, from each member."""
        self.digest = UNCHECKED
        framed = np.frombuffer(len(message).to_bytes(_LENGTH) + message, np.uint8)
        received = [bytearray() for _ in self.members]
        lengths = [SLOT]
        start = 0
        while start < max(lengths):
            slots, piece = self._bytes[self.turn], framed[start : start + SLOT]
            slots[self._me][: len(piece)] = piece
            self.step()
            if start == 0:
                lengths = [_LENGTH + int.from_bytes(slot[:_LENGTH].tobytes()) for slot in slots]
            for buffer, slot, length in zip(received, slots, lengths, strict=True):
                buffer += slot[: max(0, length - start)].data
            start += SLOT
        return [bytes(buffer[_LENGTH:]) for buffer in received]

"""The shared memory of one set of ranks on one host.

Each rank has two slots and uses them in turn. In a step it fills one, signals every other rank, and waits for their
signals; then it reads their slots. A rank that signals step n + 1 has finished reading step n, so a slot is free again
by the time its turn comes. Each signal carries a digest of the call, which is compared before any slot is read.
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
from ge_builder.comm.shm.semaphores import post, try_wait
from ge_builder.comm.timeouts import SLICE, Waiter

SLOT = 512 * 1024
"""Bytes. Small enough for a slot to be read while it is still in cache."""
DIGEST = 16
UNCHECKED = bytes(DIGEST)
_WITHDRAWN = b"\xff" * DIGEST
_LINE = semaphores.SIZE + 2 * DIGEST
_SKEW = mmap.PAGESIZE // 2
"""Slots begin in mid-page. Large NumPy arrays begin 16 bytes into one, and on AMD's Zen a copy takes twelve times as
long when its target lies just past its source within a page."""
_LENGTH = 8
_MFD_CLOEXEC = 1
_MOVE_AFTER = 2.0


class DigestMismatch(Exception):
    """The digests of a step differ. Every rank of the channel finds that, in the same step."""


def _new_memory() -> int:
    """A file with no name. Conda's builds of Python lack `os.memfd_create`, so the C library is asked."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"ge_builder", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"can't make shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


class Channel:
    def __init__(self, rendezvous: LocalRendezvous, name: str, members: Sequence[int], waiter: Waiter) -> None:
        """Blocks until the first of `members`, which makes the memory, and this rank have met."""
        self.members = members
        self.turn = 0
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
        self._outgoing = [[self._line(peer, self._me, turn) for peer in peers] for turn in (0, 1)]
        self._incoming = [[self._line(self._me, peer, turn) for peer in peers] for turn in (0, 1)]
        self._peers = [members[peer] for peer in peers]
        has_a_core = len(rendezvous.local_ranks) <= len(os.sched_getaffinity(0))
        self._spins, self._yields = (range(40), range(300)) if has_a_core else (range(0), range(20))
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
            semaphores.initialise(semaphores.at(self._address + line * _LINE))

    def _line(self, reader: int, writer: int, turn: int) -> tuple[Any, slice]:
        start = (reader * len(self.members) + writer) * _LINE
        digest = start + semaphores.SIZE + turn * DIGEST
        return semaphores.at(self._address + start), slice(digest, digest + DIGEST)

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
        count = SLOT // dtype.itemsize
        starts = [self._slots_at + 2 * SLOT * self.members.index(rank) for rank in order]
        return [[np.frombuffer(self._memory, dtype, count, start + turn * SLOT) for start in starts] for turn in (0, 1)]

    def step(self) -> None:
        """Signal that this turn's slot is full, and wait until everybody's is. Then `turn` is the other one."""
        turn, memory, digest = self.turn, self._memory, self.digest
        self.turn = turn ^ 1
        for semaphore, place in self._outgoing[turn]:
            memory[place] = digest
            post(semaphore)
        agreed = True
        for semaphore, place in self._incoming[turn]:
            if try_wait(semaphore):
                start = perf_counter_ns()
                self._wait(semaphore)
                if self.arriving:
                    self._waiter.waited_ns += perf_counter_ns() - start
            if memory[place] != digest:
                agreed = False
        self.arriving = False
        if not agreed:
            raise DigestMismatch

    def _wait(self, semaphore: Any) -> None:
        for _ in self._spins:
            if not try_wait(semaphore):
                return
        # Even with a core for each rank, the one that is awaited may be queued on this one.
        for _ in self._yields:
            os.sched_yield()
            if not try_wait(semaphore):
                return
        since = time.monotonic()
        try:
            while not semaphores.wait(semaphore, SLICE):
                self._waiter.poll(self._pending_from(semaphore), since)
        except BaseException:
            # A rank that comes later must not get a result from a call that has failed here.
            for _, place in self._outgoing[self.turn ^ 1]:
                self._memory[place] = _WITHDRAWN
            raise

    def _pending_from(self, semaphore: Any) -> Callable[[], list[int]]:
        """Those before `semaphore` have been taken already."""
        incoming = [line[0] for line in self._incoming[self.turn ^ 1]]
        rest = list(zip(self._peers, incoming, strict=True))[incoming.index(semaphore) :]
        return lambda: [rank for rank, other in rest if not semaphores.is_posted(other)]

    def share(self, message: bytes) -> list[bytes]:
        """Every member's message, of any length."""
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

"""Read large blocks straight from other ranks' memory (Linux's cross-memory attach), which saves a copy.

The kernel allows it only where one rank could debug another. Containers and Yama's `ptrace_scope` may forbid that;
then the ranks of the channel all learn so in their first attempt, and use its slots from then on.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder._log import logger
from ge_builder.comm.shm.channel import Algorithm, Channel
from ge_builder.exchange.reduction import reduce_into
from ge_builder.exchange.routes import Route

VARIABLE = "GE_BUILDER_SINGLE_COPY"
_BYTE = np.dtype(np.uint8)
_PAGE, _TOO_CLOSE, _UFUNC_FROM = 4096, 64, 2048
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
_IoVector = ctypes.c_size_t * 2
_read_memory = ctypes.CDLL(None).process_vm_readv
_read_memory.restype = ctypes.c_ssize_t
_ONE, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)


def copy_local(target: Array, source: Array) -> None:
    """Copy between two of the caller's flat arrays.

    Arrays allocated in a row lie 16 bytes apart within a page, where `memcpy` takes twelve times as long on AMD's Zen.
    A ufunc's loop is as fast at any distance.
    """
    if source.nbytes < _UFUNC_FROM:
        target[...] = source
    else:
        np.positive(source.view(_BYTE), target.view(_BYTE))


class SingleCopy:
    """Runs a route in two steps: the ranks publish addresses, read their blocks, and say whether they could."""

    def __init__(self, channel: Channel, order: Sequence[int], me: int, is_allowed: bool = True) -> None:
        self._channel, self._me = channel, me
        self._turns = [[slot.data for slot in slots] for slots in channel.slots(_BYTE, order)]
        self._header = struct.Struct(f"{3 + len(order)}Q")
        """A rank's pid, its pid namespace, its data's address, and the offset there of each rank's block."""
        self._pid = os.getpid()
        self._namespace = 0 if os.environ.get(VARIABLE, "").strip() == "0" else _pid_namespace()
        self._local, self._remote = _IoVector(), _IoVector()
        self._is_allowed = is_allowed

    def algorithm(self, route: Route, reduction: str, dtype: np.dtype[Any], through_slots: Algorithm) -> Algorithm:
        """The algorithm for `route`, or `through_slots` once any rank has failed to read.

        A reduction must be between two ranks: the peer's block is read into the result, and reduced there.
        """
        channel, turns, me, header, width = self._channel, self._turns, self._me, self._header, dtype.itemsize
        offsets = [start * width for start, _ in route.sends]
        blocks = [(start * width, (stop - start) * width) for start, stop in route.receives]
        reads = [(peer, *blocks[peer]) for peer in (*range(me + 1, len(blocks)), *range(me))]
        own, own_target = slice(*route.sends[me]), slice(*route.receives[me])
        own_offset, own_size = blocks[me]

        def run(data: Array, out: Array) -> None:
            if self._is_allowed:
                slots, source, target, has_read = turns[channel.turn], _address(data), _address(out), True
                header.pack_into(slots[me], 0, self._pid, self._namespace, source, *offsets)
                channel.step()
                for peer, offset, size in reads:
                    has_read = has_read and self._read(slots[peer], target + offset, size)
                if reduction:
                    reduce_into(out, (out, data[own]) if me else (data[own], out), reduction)
                elif 0 < (target + own_offset - source - offsets[me]) % _PAGE < _TOO_CLOSE:
                    copy_local(out[own_target], data[own])
                else:
                    ctypes.memmove(target + own_offset, source + offsets[me], own_size)
                # Until this step ends, a peer may still be reading `data`.
                slots = turns[channel.turn]
                slots[me][0] = has_read
                channel.step()
                for slot in slots:
                    if not slot[0]:
                        break
                else:
                    return
                self._is_allowed = False
                logger.info("ranks may not read each other's memory, so large blocks go through shared memory")
            through_slots(data, out)

        return run

    def _read(self, slot: memoryview, target: int, size: int) -> bool:
        """Copy this rank's block from the peer that wrote `slot` to the address `target`. False if that is refused."""
        fields, local, remote = self._header.unpack_from(slot), self._local, self._remote
        if not self._namespace or fields[1] != self._namespace:
            return False
        source = fields[2] + fields[3 + self._me]
        while size:  # the kernel copies at most 2 GB in a call
            local[0], local[1], remote[0], remote[1] = target, size, source, size
            if (done := _read_memory(fields[0], local, _ONE, remote, _ONE, _NO_FLAGS)) <= 0:
                return False
            source, target, size = source + done, target + done, size - done
        return True


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(_first_byte(array))  # a fifth of the time of `array.ctypes.data`
    except (TypeError, ValueError):  # it is read-only or empty, or of a dtype that buffers can't describe
        return array.ctypes.data


def _pid_namespace() -> int:
    """The number of this process's pid namespace, outside of which its pid names another process; 0 if unknown."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0

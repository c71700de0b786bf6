"""All use of PyTorch: the store for the hosts' rendezvous, and a gloo group with one rank for each host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.hosts.addresses import Master
from ge_builder.comm.timeouts import SLICE
from ge_builder.error import CommError

try:
    import torch
except ImportError as error:
    raise CommError(
        f"a job of several hosts needs PyTorch's gloo, which can't be imported ({error}); "
        "run `pip install '.[gloo]'` in ge_builder's folder, or `pip install torch`, on every host"
    ) from None

distributed: Any = torch.distributed
_STORE_TIMEOUT = timedelta(seconds=10)
_NO_TIMEOUT = timedelta(days=24)
"""gloo gets no deadline. The watchdog keeps those, because it can say which rank is late."""
_THREADS = 4
_PIECE = 1 << 20
"""Two hosts swap large blocks in pieces of this many bytes, several at once. In one piece the directions would take
turns, because a host's word that it is ready queues behind its own data."""
_served: set[int] = set()


class LinkError(Exception):
    """A gloo operation failed."""


class PendingExchange(NamedTuple):
    """An all-to-all between the hosts that has been started."""

    works: list[Any]
    blocks: list[Array]
    """Where each host's block will be."""


def serve(master: Master) -> None:
    """Keep the store on the master's port for as long as this process lives.

    The store is multi-tenant, so that the program's own `init_process_group` can have the same port, before or after.
    """
    if master.port in _served or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return
    try:
        # The store's own client stays on this host: the master's address may be wrong, and that is for others to find.
        keep(distributed.TCPStore("localhost", master.port, None, True, _STORE_TIMEOUT, False, multi_tenant=True))
    except RuntimeError as error:
        raise CommError(
            f"rank 0 can't listen on port {master.port}, which is busy or not allowed; "
            f"choose another with --master-port or MASTER_PORT ({first_line(error)})"
        ) from None
    _served.add(master.port)


def connect(master: Master, prefix: str, patient: bool = False) -> Any:
    """A client of the store. A `patient` one waits out a cut link, so its errors mean that the store ended."""
    store = distributed.TCPStore(master.host, master.port, None, False, _STORE_TIMEOUT, False)
    if patient:
        store.set_timeout(_NO_TIMEOUT)
    return distributed.PrefixStore(prefix, store)


def keep(value: object) -> None:
    """Never destroy `value`, whose destructor waits for threads that may be stuck, or that a forked child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def first_line(error: BaseException) -> str:
    """The first line of gloo's message, without its source location and its general advice."""
    line = str(error).partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[/") else line).partition(". This is typically")[0][:200]


class GlooGroup:
    """A gloo group of the hosts' leaders. A wait calls `poll(since)` between slices, which raises to end it."""

    def __init__(
        self, master: Master, prefix: str, address: str, host: int, hosts: int, poll: Callable[[float], None]
    ) -> None:
        self._host = host
        self._unfinished = 0
        """How many transfers are under way. While any is, as after a failure, the group is kept from destruction."""
        outcome: list[Any] = []

        def build() -> None:
            backend = distributed.ProcessGroupGloo
            try:
                options = backend._Options()
                options._devices, options._threads = [backend.create_device(hostname=address)], _THREADS
                options._timeout = _STORE_TIMEOUT
                outcome.append(backend(connect(master, prefix), host, hosts, options))
            except RuntimeError as error:
                outcome.append(LinkError(first_line(error)))

        # In a thread, because the constructor can't be interrupted.
        builder, since = threading.Thread(target=build, name="ge_builder link", daemon=True), time.monotonic()
        builder.start()
        builder.join(SLICE)
        while builder.is_alive():
            poll(since)
            builder.join(SLICE)
        if isinstance(outcome[0], LinkError):
            raise outcome[0]
        self._group = outcome[0]
        self._options = distributed.distributed_c10d.AllToAllOptions()
        self._options.timeout = _NO_TIMEOUT

    def start(self, blocks: Sequence[Array], counts: Sequence[int], buffer: Array | None = None) -> PendingExchange:
        """Begin to send each host its block, and to receive `counts[host]` elements from each.

        They arrive in the bytes of `buffer`, if one is given. gloo sees only bytes, as it lacks some dtypes.
        """
        own = blocks[self._host]
        outgoing = [own[:0] if host == self._host else block for host, block in enumerate(blocks)]
        expected = [0 if host == self._host else count for host, count in enumerate(counts)]
        filled = [block for block in outgoing if len(block)]
        sent = filled[0] if len(filled) == 1 and filled[0].flags.writeable else np.concatenate(outgoing)
        received = np.ndarray(sum(expected), own.dtype, buffer)
        tensors = [torch.from_numpy(array.view(np.uint8)) for array in (received, sent)]
        sizes = [count * own.itemsize for count in expected], [block.nbytes for block in outgoing]
        jobs = [(*tensors, *sizes)]
        if len(blocks) == 2 and sent.nbytes == received.nbytes >= 2 * _PIECE:
            jobs = []
            for into, piece in zip(*(torch.split(tensor, _PIECE) for tensor in tensors), strict=True):
                lengths = [len(piece) * (host != self._host) for host in (0, 1)]
                jobs.append((into, piece, lengths, lengths))
        arrived = [received[start:stop] for start, stop in pairwise(accumulate(expected, initial=0))]
        arrived[self._host] = own
        if not self._unfinished:
            keep(self)
        self._unfinished += 1
        return PendingExchange([self._group.alltoall_base(*job, self._options) for job in jobs], arrived)

    def finish(self, transfer: PendingExchange, poll: Callable[[float], None]) -> list[Array]:
        """Wait for a transfer, and give the block from each host."""
        for work in transfer.works:
            _wait(work, poll)
        self._unfinished -= 1
        if not self._unfinished:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))
        return transfer.blocks


def _wait(work: Any, poll: Callable[[float], None]) -> None:
    since = time.monotonic()
    while True:
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=SLICE))
            return
        if work.is_completed():
            break
        poll(since)
    try:
        work.wait()
    except RuntimeError as error:
        raise LinkError(first_line(error)) from None

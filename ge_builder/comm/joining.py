"""Join and leave a job. A process is one rank of one job at a time, and all its communicators share that."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from ge_builder.cluster import RankTable
from ge_builder.comm.communicator import Communicator, Lease
from ge_builder.comm.endpoint import Endpoint
from ge_builder.comm.framework_communicator import FrameworkCommunicator
from ge_builder.comm.graph_communicator import GraphCommunicator
from ge_builder.comm.timeouts import connect_timeout
from ge_builder.error import CommError, InvalidValueError, UnsupportedError

_lock = threading.RLock()
_shared: Endpoint | None = None
_leases = 0
_alone = Endpoint(RankTable.local([0]), 0)
_world: Communicator | None = None


def world() -> Communicator:
    """The communicator of all ranks, the same one each time until it is closed.

    It joins the job that `RANK_ID` and `RANK_TABLE_FILE` describe, or the one that `ge_initialize` has joined, and does
    not wait for the other ranks. With no job it is a world of one.
    """
    global _world
    with _lock:
        if _world is None or _world._closed or (_shared and _world._endpoint is not _shared):
            table, rank = (_shared.table, _shared.rank) if _shared else _job_from_environment()
            _world = Communicator(_lease(table, rank))
        return _world


def join(table: RankTable, rank: int) -> GraphCommunicator:
    """A new communicator of all ranks, for the executor. This does not wait for the other ranks."""
    with _lock:
        return GraphCommunicator(_lease(table, rank))


def join_for_framework(table: RankTable, rank: int) -> FrameworkCommunicator:
    """Like `join`, for a back end of `torch.distributed`."""
    with _lock:
        return FrameworkCommunicator(_lease(table, rank))


def known_job() -> tuple[RankTable, int] | None:
    """The table and the rank of the job that this process has joined, or that its variables make it a rank of."""
    if _shared:
        return _shared.table, _shared.rank
    return _job_from_environment() if os.environ.get("RANK_TABLE_FILE") and os.environ.get("RANK_ID") else None


def _lease(table: RankTable, rank: int) -> Lease:
    """A new lease on this process's endpoint. The process leaves the job when the last lease is released."""
    global _shared, _leases
    table.rank(rank)
    if len(table) == 1:
        return Lease(_alone, lambda: None)
    with _lock:
        if _shared is None:
            _shared, _leases = _connect(table, rank), 0
        elif (_shared.table.fingerprint, _shared.rank) != (table.fingerprint, rank):
            raise CommError(
                f"this process is rank {_shared.rank} of {_shared.table.path or _shared.table}, and can't also be "
                f"rank {rank} of {table.path or table}; close its communicator or call ge_finalize first"
            )
        _leases += 1
        endpoint = _shared
        return Lease(endpoint, lambda: _release(endpoint))


def _connect(table: RankTable, rank: int) -> Endpoint:
    if sys.platform != "linux":
        raise UnsupportedError("ranks in several processes need Linux; ge_builder.simulate runs them in one, anywhere")
    from ge_builder.comm.connection import Connection

    connection = Connection(table, rank)
    # Registered last, so that it runs before the exit handlers of what the connection has imported.
    atexit.unregister(_leave_at_exit)
    atexit.register(_leave_at_exit)
    if "multiprocessing" in sys.modules:
        _leave_with_worker()
    return connection


def _leave_with_worker() -> None:
    """Leave at the end of a `multiprocessing` worker, where exit handlers don't run or can't see its error."""
    import multiprocessing.util

    def leave() -> None:
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            _leave_at_exit()

    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, leave, exitpriority=0)


def _release(endpoint: Endpoint) -> None:
    global _shared, _leases
    with _lock:
        if endpoint is _shared:
            _leases -= 1
            if not _leases:
                _shared = None
                endpoint.close()


def _leave_at_exit() -> None:
    global _shared
    endpoint, _shared = _shared, None
    if endpoint:
        endpoint.close(exiting=True)


def _disown_after_fork() -> None:
    global _lock, _shared, _world
    _lock = threading.RLock()
    if _world and _world._endpoint is _alone:  # the child may be given a rank, and must not then sum by itself
        _world = None
    if _shared:
        _shared.disown()
        _shared = None


def _job_from_environment() -> tuple[RankTable, int]:
    path, rank, size = os.environ.get("RANK_TABLE_FILE", "").strip(), _number("RANK_ID"), _number("RANK_SIZE")
    if not path:
        if rank or size not in (None, 1):
            said = f"RANK_ID is {rank}" if rank else f"RANK_SIZE is {size}"
            raise InvalidValueError(f"{said}, but RANK_TABLE_FILE is not set; set it, or start with `ge-builder run`")
        return RankTable.local([0]), 0
    table = RankTable.load(path, connect_timeout().seconds, warn=False)
    if size not in (None, len(table)):
        raise InvalidValueError(f"RANK_SIZE is {size}, but {path} has {len(table)} ranks")
    if rank is None and len(table) > 1:
        raise InvalidValueError(
            f"{path} has {len(table)} ranks, but RANK_ID is not set; set it, or start with `ge-builder run`"
        )
    return table, rank or 0


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) < 10):
        raise InvalidValueError(f"{variable} is {text!r}; set it to a whole number")
    return int(text) if text else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)

"""POSIX semaphores in shared memory. Unlike plain flags, they order the accesses around them on Arm too."""

from __future__ import annotations

import _multiprocessing
import ctypes
import time
from collections.abc import Callable
from typing import Any

SIZE = 32
"""The bytes of a `sem_t`."""

_libc = ctypes.CDLL(None)
_has_clockwait = hasattr(_libc, "sem_clockwait")
_SemLock: Any = _multiprocessing.SemLock
_COUNTING = 1
_handles: dict[int, Any] = {}
"""By address. They are never destroyed, since that would call `sem_close`, which is for named semaphores only."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_handles))


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def initialise(address: int) -> None:
    """Make a semaphore at `address`, with a count of 0, that processes can share."""
    if _libc.sem_init(ctypes.c_void_p(address), 1, 0):
        raise OSError("this system has no semaphores that processes can share")


class Semaphore:
    """The semaphore at an address. The caller keeps that memory mapped."""

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)
        # CPython's own wrapper of `sem_t` makes these two calls six times as fast as ctypes does.
        if address not in _handles:
            _handles[address] = _SemLock._rebuild(address, _COUNTING, _SemLock.SEM_VALUE_MAX, None)
        self.post: Callable[[], None] = _handles[address].release
        self.acquire: Callable[[bool], bool] = _handles[address].acquire
        """`acquire(False)` takes the semaphore if it is posted, and says whether it was."""

    def is_posted(self) -> bool:
        value = ctypes.c_int()
        _libc.sem_getvalue(self._pointer, ctypes.byref(value))
        return value.value > 0

    def wait(self, seconds: float) -> bool:
        """Block for the semaphore. False if the time was up, or a signal came, before it was taken."""
        now = time.monotonic_ns() if _has_clockwait else time.time_ns()
        deadline = ctypes.byref(_Timespec(*divmod(now + int(seconds * 1e9), 10**9)))
        if _has_clockwait:
            return not _libc.sem_clockwait(self._pointer, time.CLOCK_MONOTONIC, deadline)
        return not _libc.sem_timedwait(self._pointer, deadline)

"""POSIX semaphores in shared memory. Unlike plain flags, they order the accesses around them on Arm too."""

from __future__ import annotations

import ctypes
import time
from typing import Any

SIZE = 32

# Calls that can't block keep the interpreter's lock, which makes them quicker.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
post = _quick.sem_post
try_wait = _quick.sem_trywait
"""Gives 0 if it took the semaphore."""


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def at(address: int) -> Any:
    return ctypes.byref(ctypes.c_char.from_address(address))


def initialise(semaphore: Any) -> None:
    if _quick.sem_init(semaphore, 1, 0):
        raise OSError("this system has no semaphores that processes can share")


def is_posted(semaphore: Any) -> bool:
    value = ctypes.c_int()
    _quick.sem_getvalue(semaphore, ctypes.byref(value))
    return value.value > 0


_has_clockwait = hasattr(_blocking, "sem_clockwait")


def wait(semaphore: Any, seconds: float) -> bool:
    """Whether the semaphore was taken before the time was up or a signal came."""
    now = time.monotonic_ns() if _has_clockwait else time.time_ns()
    deadline = ctypes.byref(_Timespec(*divmod(now + int(seconds * 1e9), 10**9)))
    if _has_clockwait:
        return not _blocking.sem_clockwait(semaphore, time.CLOCK_MONOTONIC, deadline)
    return not _blocking.sem_timedwait(semaphore, deadline)

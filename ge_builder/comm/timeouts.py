"""HCCL's two timeouts, and the interface through which every long wait keeps them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from ge_builder.error import InvalidValueError

SLICE = 0.1
"""Seconds for which a wait blocks between two polls."""

Pending = Callable[[], Collection[int]]
"""A function that gives the ranks whose data a wait still lacks."""


class Waiter(Protocol):
    """What a transport needs from its owner while it waits for other ranks."""

    waited_ns: int
    """The time spent waiting for other ranks to reach a call. Transports add to it."""

    def poll(self, pending: Pending, since: float) -> None:
        """Raise if the wait that began at the monotonic time `since` can't end, or is overdue."""


class Timeout(NamedTuple):
    variable: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.variable} is {self.seconds:g} s"


def connect_timeout() -> Timeout:
    return _read("HCCL_CONNECT_TIMEOUT", 120, zero_lifts=False)


def exec_timeout() -> Timeout:
    return _read("HCCL_EXEC_TIMEOUT", 1836, zero_lifts=True)


def _read(variable: str, default: float, zero_lifts: bool) -> Timeout:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if seconds == 0 and zero_lifts:
        return Timeout(variable, math.inf)
    if not 0 < seconds < math.inf:
        allowed = "a number of seconds, or 0 for no limit" if zero_lifts else "a number of seconds above 0"
        raise InvalidValueError(f"{variable} is {text!r}; set it to {allowed}")
    return Timeout(variable, seconds)

"""HCCL's two timeouts."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from ge_builder.error import InvalidValueError

SLICE = 0.1
"""Seconds that a wait blocks before it looks at the other ranks' notes."""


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

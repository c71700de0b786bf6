"""A request: one communication that a running graph needs, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ge_builder._arrays import Array


class Origin(NamedTuple):
    """Which operator makes a call, and where it was written."""

    operator: str
    """GE's name for it, such as "HcomAllReduce"."""
    source: str
    """Such as "model.py:31"; the node's name where there is no source line."""
    fused: bool = False
    """Whether the operator computes too, as MatmulAllReduce does. On a board it is a kernel of its own."""


@dataclass(slots=True)
class Request:
    """One call of a communicator's method, as data."""

    method: str
    group: str
    origin: Origin
    data: Array | None
    options: dict[str, Any]
    """The method's keyword arguments."""
    parts: tuple[int, ...] = ()
    """For merged collectives, each one's element count. If ranks merged differently, the answer is None."""

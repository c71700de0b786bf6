"""Free the weights of removed graphs promptly.

A node and its outputs refer to each other, so only the garbage collector frees a graph, and it counts objects, not
bytes. Here a collection is started once enough bytes are at stake to pay for it.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable

from ge_builder.ir import Array, Graph, TensorData

_WORTH_COLLECTING = 16 << 20
_uncollected = 0


def bytes_held(graph: Graph, constants: Iterable[Array | None]) -> int:
    """The bytes of the arrays in a graph's attributes and among the constants of its plans, each counted once."""
    stored = (x.array for node in graph.all_nodes() for x in node.attrs.values() if isinstance(x, TensorData))
    return sum({id(array): array.nbytes for array in (*stored, *constants) if array is not None}.values())


def released(size: int) -> None:
    """Count the `size` bytes of a graph that was dropped, and collect garbage if enough have built up."""
    global _uncollected
    _uncollected += size
    if _uncollected >= _WORTH_COLLECTING and not sys.is_finalizing():
        _uncollected = 0
        gc.collect()

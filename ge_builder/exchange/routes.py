"""The meaning of each call: its route, which says what goes from which rank to which, and its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ge_builder._arrays import Array
from ge_builder.exchange.reduction import reduce_into
from ge_builder.exchange.signature import REDUCING, Counts, Signature, extent, packed

Span = tuple[int, int]
"""The start and the stop of a run of elements in a flattened array."""
_NOTHING = (0, 0)


class Route(NamedTuple):
    """One rank's part in a call. In a call that reduces, the received blocks share one span and are reduced there."""

    shape: tuple[int, ...]
    """The shape of the result."""
    sends: Sequence[Span]
    """For each rank, the part of this rank's data that goes to it."""
    receives: Sequence[Span]
    """For each rank, where its block lands in the result."""
    has_gaps: bool = False
    """Whether the result has gaps, which no rank sends and which are zero."""


def route(call: Signature, rank: int, size: int) -> Route:
    """The route of a call whose shape and counts are known. A transfer has two ranks, and the sender is the first."""
    shape, count, counts = call.shape, call.count, call.counts
    assert shape is not None and count is not None and counts is not None and call.recv_counts is not None
    whole, nothing = [(0, count)] * size, [_NOTHING] * size
    root_only = [(0, count) if peer == call.root else _NOTHING for peer in range(size)]
    joined = (shape[0] * size, *shape[1:]) if shape else (size,)
    match call.method:
        case "send":
            return Route((0,), [_NOTHING, (0, count)], nothing)
        case "receive":
            return Route(shape, nothing, [(0, count), _NOTHING])
        case "barrier":
            return Route((0,), nothing, nothing)
        case "all_reduce":
            return Route(shape, whole, whole)
        case "broadcast":
            return Route(shape, whole if rank == call.root else nothing, root_only)
        case "reduce":
            return Route(shape, root_only, whole if rank == call.root else nothing, rank != call.root)
        case "gather":
            return Route(joined, root_only, _equal(count, size) if rank == call.root else nothing, rank != call.root)
        case "all_gather":
            return Route(joined, whole, _equal(count, size))
        case "reduce_scatter":
            return Route((shape[0] // size, *shape[1:]), _equal(count // size, size), [(0, count // size)] * size)
        case "all_to_all":
            return Route(shape, _equal(count // size, size), _equal(count // size, size))
        case "all_gather_v":
            rows, spans = extent(counts, call.displacements), _spans(counts, call.displacements, count)
            return Route((rows, *shape[1:]), [(0, math.prod(shape))] * size, spans, rows > sum(counts))
        case "reduce_scatter_v":
            spans = _spans(counts, call.displacements, count)
            return Route((counts[rank], *shape[1:]), spans, [(0, counts[rank] * count)] * size)
        case "all_to_all_v":
            length = extent(call.recv_counts, call.recv_displacements)
            receives = _spans(call.recv_counts, call.recv_displacements)
            return Route((length,), _spans(counts, call.displacements), receives, length > sum(call.recv_counts))
        case "all_to_all_vc":
            row, column = counts[rank * size : (rank + 1) * size], counts[rank::size]
            return Route((sum(column),), _spans(row, packed(row)), _spans(column, packed(column)))
    raise AssertionError(f"{call.method} is not a collective")


def complete(calls: Sequence[Signature], arrays: Sequence[Array]) -> list[Array]:
    """Each rank's result, as a new array, of a collective whose `calls` match."""
    size, first = len(calls), calls[0]
    routes = [route(call, rank, size) for rank, call in enumerate(calls)]
    data = [array.ravel() for array in arrays]
    results: list[Array] = []
    for rank, mine in enumerate(routes):
        if rank and first.method == "all_reduce":
            results.append(results[0].reshape(mine.shape).copy())
            continue
        result = (np.zeros if mine.has_gaps else np.empty)(math.prod(mine.shape), data[rank].dtype)
        blocks = [flat[slice(*theirs.sends[rank])] for flat, theirs in zip(data, routes, strict=True)]
        if first.method in REDUCING:
            reduce_into(result[slice(*mine.receives[0])], blocks, first.reduction)
        else:
            for span, block in zip(mine.receives, blocks, strict=True):
                result[slice(*span)] = block
        results.append(result.reshape(mine.shape))
    return results


def _equal(count: int, size: int) -> list[Span]:
    return [(peer * count, (peer + 1) * count) for peer in range(size)]


def _spans(counts: Counts, displacements: Counts, unit: int = 1) -> list[Span]:
    return [
        (start * unit, (start + count) * unit) if count else _NOTHING
        for start, count in zip(displacements, counts, strict=True)
    ]

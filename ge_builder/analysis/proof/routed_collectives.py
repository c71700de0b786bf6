"""What collectives do to rows that are sorted by expert."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ge_builder.analysis.proof.segments import (
    MOST_SEGMENTS,
    Length,
    Rows,
    Segment,
    combination,
    cut,
    lengths_in,
    running,
)
from ge_builder.analysis.proof.tensors import EMPTY, Tensor
from ge_builder.analysis.proof.terms import Unsupported
from ge_builder.analysis.proof.values import Held


def exchanged(sent: Sequence[Rows], operands: Sequence[Sequence[Held]], receiver: int) -> Rows:
    """What an all-to-all gives a rank. `operands` has each rank's counts and displacements, or its matrix of counts."""
    width = sent[0].width
    segments: list[Segment] = []
    counts, starts = _vectors(operands[receiver], receiver, len(sent))[2:]
    if starts and starts != running(counts)[:-1]:
        raise Unsupported("the ranks' counts of routed rows leave gaps")
    for sender, rows in enumerate(sent):
        length, start = _vectors(operands[sender], sender, len(sent))[:2]
        first = (start or running(length))[receiver]
        (block,) = cut(rows, [first, combination((1, first), (1, length[receiver]))], width)
        if rows.width != width or counts[sender] != length[receiver]:
            raise Unsupported("the ranks' counts of routed rows are not the same")
        segments += block
    if len(segments) > MOST_SEGMENTS:
        raise Unsupported(f"its rows fall into more than {MOST_SEGMENTS} segments")
    return Rows(tuple(segments), width)


def reduced(parts: Sequence[Rows], combine: Callable[[Sequence[Tensor]], Tensor]) -> Rows:
    if any(rows.keys != parts[0].keys for rows in parts):
        raise Unsupported("the ranks' routed rows are not the same")
    columns = zip(*(rows.segments for rows in parts), strict=True)
    segments = tuple(own[0]._replace(data=combine([x.data for x in own])) for own in columns)
    return Rows(segments, parts[0].width, all(rows.zeros_follow for rows in parts))


def _vectors(operands: Sequence[Held], rank: int, size: int) -> list[list[Length]]:
    """A rank's send counts and displacements, then those that it receives by. Packed blocks have no displacements."""
    given = [_lengths_of(x.tensor) for x in operands]
    return given if len(given) > 1 else [given[0][rank * size : (rank + 1) * size], [], given[0][rank::size], []]


@functools.lru_cache(maxsize=512)
def _lengths_of(tensor: Tensor) -> list[Length]:
    return [] if tensor is EMPTY else lengths_in(tensor)

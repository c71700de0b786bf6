"""Random elements for integer inputs, and for weights that have none.

A large weight is of low rank, so that it takes no memory.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from ge_builder.analysis.low_rank import LowRank
from ge_builder.ir import Array, DataType, Node
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.origin import Origin, Piece, Region, WeightSource

MOST_DENSE = 1 << 18
_COMPONENTS, _WINDOWS = 4, 1 << 14
_MOST_MIXED = 81


def _rng(source: WeightSource) -> np.random.Generator:
    """Seeded by the name and the shape where there is a name, so that a verdict can be repeated."""
    return np.random.default_rng([zlib.crc32(source.key.encode(errors="replace")), *source.shape])


@functools.lru_cache(maxsize=32)
def _pool(size: int, axis: int, scale: float) -> Array:
    """Random rows, of which each large weight takes its own window, so that a model's weights need no memory."""
    return np.random.default_rng([size, axis]).standard_normal((size + _WINDOWS, _COMPONENTS)) * scale


@functools.lru_cache(maxsize=64)
def _components(source: WeightSource) -> list[Array]:
    """A large made-up weight is a sum of a few outer products: for each axis, their vectors."""
    rng, scale = _rng(source), (_COMPONENTS * min(source.shape[-2:])) ** (-0.5 / len(source.shape))
    if source.dtype not in FLOATING:
        return [rng.integers(-1, 2, (size, _COMPONENTS)) * 1.0 for size in source.shape]
    return [_pool(size, axis, scale)[rng.integers(_WINDOWS) :][:size] for axis, size in enumerate(source.shape)]


def made_up_region(source: WeightSource, region: Region) -> Array:
    shape = source.shape
    if source.zeros:
        return np.zeros([part.stop - part.start for part in region])
    if _is_large(source):
        return LowRank(tuple(x[part] for x, part in zip(_components(source), region, strict=True))).dense()
    if source.dtype not in FLOATING:
        return _rng(source).integers(0, 2 if source.dtype is DataType.DT_BOOL else 4, shape)[region]
    values = _rng(source).standard_normal(shape)
    return np.asarray(values / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + values / 4)[region]


def low_rank(origin: Origin) -> LowRank | None:
    pieces = [piece for piece in origin.pieces if not piece.source.zeros]
    if len(pieces) > 64 or None in (parts := [_sides(piece) for piece in pieces]):
        return None
    if len(pieces) == 1 and pieces[0].shape == origin.shape:
        return parts[0]
    sides = tuple(np.zeros((size, _COMPONENTS * len(pieces))) for size in origin.shape)
    for k, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
        for side, at, own in zip(sides, piece.at, part.sides if part else (), strict=True):
            side[at : at + len(own), k * _COMPONENTS : (k + 1) * _COMPONENTS] = own
    return LowRank(sides)


def _sides(piece: Piece) -> LowRank | None:
    """None unless the piece is of a large source, and no two of its axes walk along one of the source's."""
    walked = [axis for runs in piece.axes for axis in {run.axis for run in runs}]
    if len(set(walked)) < len(walked) or not _is_large(piece.source):
        return None
    components = _components(piece.source)
    sides: list[Array] = []
    for runs, size in zip(piece.axes, piece.shape, strict=True):
        at = {axis: first for axis, first in enumerate(piece.start) if axis not in walked and not sides}
        for run, steps in zip(runs, np.indices([run.length for run in runs]), strict=True):
            at[run.axis] = at.get(run.axis, piece.start[run.axis]) + run.step * steps.ravel()
        rows = (components[axis][indices] for axis, indices in at.items())
        sides.append(functools.reduce(np.multiply, rows, np.ones((size, _COMPONENTS))))
    return LowRank(tuple(sides))


def _is_large(source: WeightSource) -> bool:
    return math.prod(source.shape) > MOST_DENSE and len(source.shape) > 1


class Draw(enum.Enum):
    """A way to choose the elements of an integer input."""

    ANY = enum.auto()
    SMALL = enum.auto()
    DISTINCT = enum.auto()
    """As the slots of a paged cache must be."""
    ONES = enum.auto()
    """As lengths may be."""
    ENDS = enum.auto()
    """Cumulative lengths that end at the number of tokens, as those of packed sequences do."""
    LEAST = enum.auto()


def ways_to_draw(inputs: Sequence[Node], taken: Sequence[dict[Node, Draw]]) -> Iterator[dict[Node, Draw]]:
    """Ways for all inputs, the most telling first. Those in `taken` have made a graph run before."""
    yield from (dict.fromkeys(inputs, way) for way in (Draw.ANY, Draw.SMALL)[: 1 + bool(inputs)])
    yield from list(taken)
    ways = Draw.DISTINCT, Draw.ONES, Draw.ENDS
    mixed = list(itertools.islice(itertools.product(ways, repeat=len(inputs)), _MOST_MIXED))
    if inputs:
        yield from (dict(zip(inputs, own, strict=True)) for own in mixed)
        yield dict.fromkeys(inputs, Draw.LEAST)


def drawn(way: Draw, rng: np.random.Generator, span: tuple[int, int], shape: Sequence[int], tokens: int) -> Array:
    """Integers within `span`, as far as the way allows."""
    (low, high), size = span, math.prod(shape)
    if way is Draw.ENDS:
        return np.asarray(np.arange(1, size + 1) * tokens // max(size, 1)).reshape(shape)
    if way is Draw.DISTINCT:
        return np.asarray(low + rng.permutation(size).reshape(shape))
    if way is Draw.ONES:
        return np.full(shape, min(max(low, 1), high - 1))
    end = {Draw.ANY: high, Draw.SMALL: high // 4, Draw.LEAST: low}[way]
    return np.asarray(rng.integers(low, max(low + 1, end), shape))

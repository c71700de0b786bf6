"""Random elements for weights that have none. A large one is of low rank, so that it takes no memory."""

from __future__ import annotations

import functools
import math
import zlib

import numpy as np

from ge_builder.analysis.unrounded import LowRank
from ge_builder.ir import Array, DataType
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.origin import Origin, Region, WeightSource

MOST_DENSE = 1 << 18
_COMPONENTS, _WINDOWS = 4, 1 << 14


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
    if math.prod(shape) > MOST_DENSE and len(shape) > 1:
        vectors = [x[part] for x, part in zip(_components(source), region, strict=True)]
        operands = [item for axis, x in enumerate(vectors) for item in (x, [axis, len(shape)])]
        return np.einsum(*operands, list(range(len(shape))), optimize=True)  # type: ignore[no-any-return]
    if source.dtype not in FLOATING:
        return _rng(source).integers(0, 2 if source.dtype is DataType.DT_BOOL else 4, shape)[region]
    values = _rng(source).standard_normal(shape)
    return np.asarray(values / math.sqrt(shape[-1]) if len(shape) > 1 else 1 + values / 4)[region]


def low_rank(origin: Origin) -> LowRank | None:
    pieces = [piece for piece in origin.pieces if not piece.source.zeros]
    if len(pieces) > 64 or any(x.order is None or math.prod(x.source.shape) <= MOST_DENSE for x in pieces):
        return None
    if len(pieces) == 1 and pieces[0].shape == origin.shape:
        return LowRank(*(_components(pieces[0].source)[axis][pieces[0].region[axis]] for axis in pieces[0].order or ()))
    sides = [np.zeros((size, _COMPONENTS * len(pieces))) for size in origin.shape]
    for k, piece in enumerate(pieces):
        for side, at, size, axis in zip(sides, piece.at, piece.shape, piece.order or (), strict=True):
            side[at : at + size, k * _COMPONENTS : (k + 1) * _COMPONENTS] = _components(piece.source)[axis][
                piece.region[axis]
            ]
    return LowRank(*sides)

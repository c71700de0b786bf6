"""Weights that are made from the weights of a graph, without reading them."""

from __future__ import annotations

from collections.abc import Callable

from ge_builder._arrays import Array
from ge_builder.ir.origin import Origin, Region, WeightSource
from ge_builder.ir.types import TensorData


def origin_of(data: TensorData, name: str = "") -> Origin:
    """The weight's origin. One that has none becomes a source of its own, called `name`, and stays that."""
    if data.origin is None:
        data.origin = Origin.of(WeightSource.new(data.shape, data.dtype, name))
    return data.origin


def derived(change: Callable[..., Origin | None], *weights: TensorData) -> TensorData | None:
    """The weight that `change` makes of the origins of `weights`, or None where it gives None.

    The result has elements if all of `weights` have, also when their sources can't be read, as after loading a file.
    """
    origins = [origin_of(data) for data in weights]
    if (origin := change(*origins)) is None:
        return None
    if origin.readable or not all(data.present for data in weights):
        return TensorData.from_origin(origin)
    elements = change(*(x if x.readable else _elements(data) for x, data in zip(origins, weights, strict=True)))
    return None if elements is None else TensorData(origin.dtype, origin.shape, loader=elements.read, origin=origin)


def _elements(data: TensorData) -> Origin:
    return Origin.of(WeightSource.new(data.shape, data.dtype, reader=_Regions(data)))


class _Regions:
    """Reads regions of a weight. A loader gives only the whole, so it is called once, and its array is kept."""

    def __init__(self, data: TensorData) -> None:
        self._data, self._array = data, data.array

    def __call__(self, region: Region) -> Array:
        if self._array is None:
            self._array = self._data.read()
        assert self._array is not None
        return self._array[region]

"""The origins of arrays and torch tensors: one object, with the same contents, is one source wherever it is used."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ge_builder.graph._torch import from_torch_dtype, torch_array
from ge_builder.ir import Array, DataType, Origin, Piece, WeightSource
from ge_builder.ir.origin import Reader, Region, Run, unique_key

_SAMPLED = 1024
_keys: dict[int, dict[Hashable, str]] = {}
"""By the id of a live object that owns memory: the key of each view of it that became a source."""


def array_origin(array: Any, shape: Sequence[int], dtype: DataType, name: str) -> Origin:
    """All of an array, or of another object that is indexed like one."""
    if name:
        return Origin.of(WeightSource.new(shape, dtype, name, array.__getitem__))
    owner, view = array, None
    if isinstance(array, np.ndarray):
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        view = array.ctypes.data, array.strides, _sample(array) if type(array) is np.ndarray else None
    return Origin.of(WeightSource(_key(owner, view), tuple(shape), dtype, "", array.__getitem__))


def torch_origin(tensor: Any, name: str) -> Origin:
    """An unnamed view, such as `w[:4].T`, is a part of the tensor that it views."""
    base = tensor._base
    if not name and base is not None and (part := _part_of(base, tensor)) is not None:
        return part
    return Origin.of(_torch_source(tensor, name))


def _torch_source(tensor: Any, name: str) -> WeightSource:
    dtype, storage = from_torch_dtype(tensor.dtype), tensor.untyped_storage()
    reader: Reader | None = None if storage.device.type == "meta" else functools.partial(_read_torch, tensor.detach())
    if name:
        return WeightSource.new(tensor.shape, dtype, name, reader)
    sample = _sample(torch_array(tensor)) if storage.device.type == "cpu" else None
    view = tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg(), sample
    return WeightSource(_key(storage, view), tuple(tensor.shape), dtype, "", reader)


def _read_torch(tensor: Any, region: Region) -> Array:
    return torch_array(tensor[region])


def _part_of(base: Any, view: Any) -> Origin | None:
    """None where the view is not made of runs along the axes of its base."""
    alike = (view.dtype, view.is_conj(), view.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())
    offset = view.storage_offset() - base.storage_offset()
    if not (alike and base.is_contiguous() and view.numel() and 0 <= offset < base.numel()):
        return None
    source = _torch_source(base, "")
    if view.is_contiguous() and view.numel() == base.numel() and not offset:
        return Origin.of(source).reshape(view.shape)
    strides = [math.prod(base.shape[axis + 1 :]) for axis in range(base.dim())]
    axes: list[tuple[Run, ...]] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        axis = next((axis for axis, own in enumerate(strides) if stride % own == 0 and base.shape[axis] > 1), None)
        if length > 1 and (axis is None or not stride):
            return None
        axes.append(() if length == 1 or axis is None else (Run(axis, stride // strides[axis], length),))
    start = tuple(offset // stride % size for stride, size in zip(strides, source.shape, strict=True))
    piece = Piece(source, start, tuple(axes), (0,) * len(axes))
    inside = all(part.stop <= size for part, size in zip(piece.region, source.shape, strict=True))
    return Origin(piece.shape, source.dtype, (piece,)) if inside else None


def _sample(array: Array) -> int:
    """A hash of some elements, by which a buffer that was filled again becomes another source."""
    return hash(array.flat[:: array.size // _SAMPLED | 1].tobytes())


def _key(owner: object, view: Hashable) -> str:
    if id(owner) not in _keys:
        try:
            weakref.finalize(owner, _keys.pop, id(owner), None).atexit = False
        except TypeError:  # without knowing when it dies, its id could come to mean another object
            return unique_key()
    return _keys.setdefault(id(owner), {}).setdefault(view, unique_key())

"""`Weight`: a whole weight or a part of one, which is read only when a graph needs its elements."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ge_builder import _arrays
from ge_builder.error import ArgumentTypeError, InvalidValueError, UnsupportedError
from ge_builder.graph._arguments import Ints, PathLike, expect, expect_axes, expect_dtype, expect_int
from ge_builder.graph._sources import array_origin, torch_origin
from ge_builder.graph._torch import is_torch_tensor, torch_array
from ge_builder.graph.tensor import Tensor
from ge_builder.ir import Array, DataType, Origin, TensorData, WeightSource
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ir.origin import MOST_PIECES, Reader, Region

__all__ = ["Weight"]

_SAFETENSORS = {
    "F16": DataType.DT_FLOAT16,
    "BF16": DataType.DT_BF16,
    "F32": DataType.DT_FLOAT,
    "F64": DataType.DT_DOUBLE,
    "BOOL": DataType.DT_BOOL,
    **{f"{sign or 'I'}{bits}": DataType[f"DT_{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)},
}


class Weight:
    """A weight's shape and dtype, and `read(region)`, which gives the elements under one slice per axis.

    With no `read`, graphs get constants and variables that have no value: enough to check and dump a model of any
    size. Slicing, `T`, `transpose`, `reshape`, `astype` and `concatenate` read nothing, and graphs record which part
    of which weight they hold. Weights of one `name` are one weight, also in other processes; an unnamed one is known
    by this object alone.
    """

    def __init__(
        self, shape: Sequence[int], dtype: DataType | DTypeLike, read: Reader | None = None, name: str | None = None
    ) -> None:
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) < 0:
            raise InvalidValueError(f"a Weight's shape is {list(sizes)}, but every size must be known")
        self._adopt(Origin.of(WeightSource.new(sizes, expect_dtype("dtype", dtype), _name(name), read)))

    def _adopt(self, origin: Origin, may_change: bool = False, view: Array | None = None) -> None:
        self.shape, self.dtype = origin.shape, origin.dtype
        self._origin = origin
        self._may_change = may_change
        """Whether a source is writable memory, which a graph must neither keep alive nor see change."""
        self._view = view
        """The elements as a read-only view of memory that graphs share, where there is one."""

    @classmethod
    def _from(cls, origin: Origin, may_change: bool = False, view: Array | None = None) -> Weight:
        self = Weight.__new__(Weight)
        self._adopt(origin, may_change, view)
        return self

    @classmethod
    def of(cls, source: Any, name: str | None = None, *, share: bool = False) -> Weight:
        """A Weight as it is, or one that reads an array, a mapped file, a torch tensor or a `safetensors` slice.

        A graph copies its part of a torch tensor or a writable array. With `share` it uses that memory instead, which
        must then not change. A tensor on torch's `meta` device gives a Weight with no data.
        """
        if isinstance(source, Weight):
            if name is not None and name != source.name:
                raise InvalidValueError(f'{source} can\'t be renamed to "{name}"; give the name where it is made')
            return source
        if isinstance(source, Tensor):
            source = source.numpy()
        if is_torch_tensor(source):
            source = source if str(source.layout) == "torch.strided" else source.to_dense()
            origin, may_change = torch_origin(source, _name(name)), True
            source = torch_array(source) if source.device.type == "cpu" and origin.readable else None
        elif hasattr(source, "get_shape") and hasattr(source, "get_dtype"):
            dtype = _safetensors_dtype(source.get_dtype(), "the slice")
            origin, may_change = array_origin(source, source.get_shape(), dtype, _name(name)), False
        elif isinstance(getattr(source, "dtype", None), np.dtype):
            origin = array_origin(source, source.shape, expect_dtype("the array's dtype", source.dtype), _name(name))
            may_change = type(source) is np.ndarray and _arrays.may_change(source)
        else:
            kind = f"{type(source).__module__}.{type(source).__name__}".removeprefix("builtins.")
            raise ArgumentTypeError(f"a weight must be a NumPy array, a torch tensor or a Weight, not {kind}")
        if not (share and isinstance(source, np.ndarray) and source.dtype.isnative):
            return cls._from(origin, may_change and not share)
        view = np.asarray(source).view()
        view.flags.writeable = False
        return cls._from(origin, False, view)

    @classmethod
    def from_safetensors(cls, path: PathLike, name: str) -> Weight:
        """The tensor `name` of a file, which is mapped only while a part of it is read."""
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError:
            raise UnsupportedError("reading this file needs a package: pip install safetensors") from None

        try:
            with safe_open(path, "numpy") as file:
                stored = file.get_slice(name)
                shape, dtype = stored.get_shape(), _safetensors_dtype(stored.get_dtype(), f'"{name}" in {path}')
        except SafetensorError as error:
            raise InvalidValueError(f'can\'t read "{name}" from {path}: {error}') from None
        whole_path = os.path.realpath(path)
        source = WeightSource.new(shape, dtype, name, functools.partial(_read_safetensors, whole_path, name))
        # Two checkpoints may hold different tensors of one name.
        key = f"file:{hashlib.sha256(os.fsencode(whole_path)).hexdigest()[:16]}:{name}"
        return cls._from(Origin.of(dataclasses.replace(source, key=key)))

    @classmethod
    def concatenate(cls, parts: Sequence[Any], axis: int = 0) -> Weight:
        """Weights of one dtype, laid end to end along an axis."""
        if not (weights := [cls.of(part) for part in parts]):
            raise InvalidValueError("concatenate needs at least one weight")
        origin = Origin.join([weight._origin for weight in weights], expect_int("axis", axis))
        return cls._from(origin, any(weight._may_change for weight in weights))

    @property
    def name(self) -> str | None:
        """The name of the whole weight that this is all or part of; None if it has none, or if several were joined."""
        sources = self._origin.sources
        return (sources[0].name or None) if len(sources) == 1 else None

    @property
    def has_data(self) -> bool:
        return self._origin.readable

    @property
    def T(self) -> Weight:
        """The transpose, for checkpoints that store a linear layer as [inputs, outputs]."""
        return self.transpose()

    def transpose(self, *order: int | Ints) -> Weight:
        """The axes in this order, as in NumPy; with no order, reversed."""
        rank = len(self.shape)
        axes = [axis + rank if axis < 0 else axis for axis in expect_axes("order", order)] or range(rank)[::-1]
        origin = self._origin.transpose(axes)
        return self._from(origin, self._may_change, None if self._view is None else self._view.transpose(axes))

    def reshape(self, *shape: int | Ints) -> Weight:
        """The same elements in another shape, in which one size may be -1."""
        sizes = expect_axes("shape", shape)
        if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0 and math.prod(self.shape) % others == 0:
            sizes = tuple(math.prod(self.shape) // others if size == -1 else size for size in sizes)
        if (origin := self._origin.reshape(sizes)) is None:
            raise UnsupportedError(
                f"{self} in the shape {list(sizes)} is more than {MOST_PIECES} separate pieces; "
                "make a constant or a variable of it, and Reshape that"
            )
        view = self._view.reshape(sizes) if self._view is not None and self._view.flags.c_contiguous else None
        return self._from(origin, self._may_change, view)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Weight:
        """A part, by integers and by slices with no step."""
        given = index if isinstance(index, tuple) else (index,)
        if len(given) > len(self.shape) or not all(map(_is_plain_index, given, self.shape)):
            raise InvalidValueError(
                f"a Weight of shape {list(self.shape)} takes one plain slice or one index per axis, not {index}"
            )
        origin = self._origin.take([x if isinstance(x, slice) else slice(x, x + 1 or None) for x in given])
        if dropped := [axis for axis, x in enumerate(given) if not isinstance(x, slice)]:
            origin = origin.reshape([size for axis, size in enumerate(origin.shape) if axis not in dropped]) or origin
        return self._from(origin, self._may_change, None if self._view is None else self._view[(*given, ...)])

    def astype(self, dtype: DataType | DTypeLike) -> Weight:
        """The same weight, converted as it is read."""
        origin = self._origin.convert(expect_dtype("dtype", dtype))
        return self._from(origin, self._may_change, self._view if origin is self._origin else None)

    def read(self) -> Array:
        """All the elements, as a new array."""
        if not self.has_data:
            raise InvalidValueError(f"{self} can't be read")
        return self._origin.read()

    def _data(self) -> TensorData:
        """The value of a Const or a Variable."""
        if self._view is not None:
            return TensorData(self.dtype, self.shape, self._view, origin=self._origin)
        if not (self._may_change and self.has_data):
            return TensorData.from_origin(self._origin)
        array = self.read()
        array.flags.writeable = False
        return TensorData(self.dtype, self.shape, array, origin=self._origin.without_readers())

    def __repr__(self) -> str:
        name = f'"{self.name}" ' if self.name else ""
        return f"<Weight {name}{self.dtype.name}{list(self.shape)}{'' if self.has_data else ' with no data'}>"


def _name(name: str | None) -> str:
    return "" if name is None else expect("name", name, str)


def _is_plain_index(index: object, size: int) -> bool:
    if isinstance(index, slice):
        return index.step in (None, 1)
    return isinstance(index, int | np.integer) and not isinstance(index, bool) and -size <= int(index) < size


def _read_safetensors(path: str, name: str, region: Region) -> Array:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return np.asarray(file.get_slice(name)[region] if region else file.get_tensor(name))


def _safetensors_dtype(name: str, what: str) -> DataType:
    if name not in _SAFETENSORS:
        raise UnsupportedError(f"{what} has dtype {name}; a Weight takes {', '.join(_SAFETENSORS)}")
    to_numpy(_SAFETENSORS[name])  # NumPy learns of bfloat16 here, which safetensors relies on
    return _SAFETENSORS[name]

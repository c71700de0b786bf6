"""Full weights that are read only in the parts that a rank keeps."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ge_builder.error import ArgumentTypeError, DTypeError, InvalidValueError, UnsupportedError
from ge_builder.graph import DataType, Tensor
from ge_builder.parallel._split import length, scaled

Region: TypeAlias = tuple[slice, ...]
Read: TypeAlias = Callable[[Region], NDArray[Any]]
_SAFETENSORS = {
    "F16": DataType.DT_FLOAT16,
    "BF16": DataType.DT_BF16,
    "F32": DataType.DT_FLOAT,
    "F64": DataType.DT_DOUBLE,
}


def numpy_dtype(dtype: DataType) -> np.dtype[Any]:
    return Tensor([], data_type=dtype).numpy().dtype


class Weight:
    """A weight's shape and dtype, and `read(region)`, which gives the elements under one slice per axis.

    With no `read`, layers build variables that have no value: enough to check and dump a model of any size.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DataType | DTypeLike,
        read: Read | None = None,
    ) -> None:
        self.shape = tuple(map(operator.index, shape))
        self.dtype = dtype if isinstance(dtype, DataType) else Tensor.from_numpy(np.empty(0, dtype)).data_type
        self._read = read
        self._in_memory = False
        """Whether the source is an ordinary array, which a graph must neither keep alive nor see change."""

    @classmethod
    def of(cls, source: Any) -> Weight:
        """A Weight as it is, or one that reads an array, a mapped file or a `safetensors` slice."""
        if isinstance(source, Weight):
            return source
        if hasattr(source, "get_shape") and hasattr(source, "get_dtype"):
            return cls(source.get_shape(), _safetensors_dtype(source.get_dtype(), "the slice"), source.__getitem__)
        if isinstance(source, Tensor):
            source = source.numpy()
        if not isinstance(getattr(source, "dtype", None), np.dtype):
            kind = f"{type(source).__module__}.{type(source).__name__}".removeprefix("builtins.")
            hint = "; pass a parameter's .detach().numpy()" if kind.startswith("torch.") else ""
            raise ArgumentTypeError(f"a weight must be a NumPy array or a Weight, not {kind}{hint}")
        weight = cls(source.shape, source.dtype, source.__getitem__)
        weight._in_memory = type(source) is np.ndarray and source.flags.writeable
        return weight

    def _like(self, shape: Sequence[int], dtype: DataType | DTypeLike, read: Read | None) -> Weight:
        weight = Weight(shape, dtype, read)
        weight._in_memory = self._in_memory
        return weight

    def _initial_value(self) -> NDArray[Any] | Callable[[], NDArray[Any]] | None:
        """What `create_variable` takes as `value`."""
        if not (self._in_memory and self.has_data):
            return self.read if self.has_data else None
        array = self.read()
        array.flags.writeable = False
        return array

    @classmethod
    def from_safetensors(cls, path: str | os.PathLike[str], name: str) -> Weight:
        """The tensor `name` of a file, which is mapped only while a part of it is read."""
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError:
            raise UnsupportedError("reading this file needs a package: pip install safetensors") from None

        def read(region: Region) -> NDArray[Any]:
            with safe_open(path, "numpy") as file:
                return np.asarray(file.get_slice(name)[region])

        try:
            with safe_open(path, "numpy") as file:
                stored = file.get_slice(name)
                return cls(stored.get_shape(), _safetensors_dtype(stored.get_dtype(), f'"{name}" in {path}'), read)
        except SafetensorError as error:
            raise InvalidValueError(f'can\'t read "{name}" from {path}: {error}') from None

    @property
    def has_data(self) -> bool:
        return self._read is not None

    @property
    def T(self) -> Weight:
        """The transpose, for checkpoints that store a linear layer as [inputs, outputs]."""
        read = self._read
        return self._like(self.shape[::-1], self.dtype, read and (lambda region: np.asarray(read(region[::-1])).T))

    def __getitem__(self, index: slice | Region) -> Weight:
        """A part, by slices with no step; nothing is read."""
        given = index if isinstance(index, tuple) else (index,)
        if len(given) > len(self.shape) or not all(isinstance(x, slice) and x.step in (None, 1) for x in given):
            raise InvalidValueError(f"a Weight of shape {list(self.shape)} takes one plain slice per axis, not {index}")
        padded = (*given, *[slice(None)] * (len(self.shape) - len(given)))
        spans = [range(size)[part] for part, size in zip(padded, self.shape, strict=True)]
        read = self._read

        def read_part(region: Region) -> NDArray[Any]:
            assert read is not None
            return read(tuple(scaled(part, 1, span.start) for part, span in zip(region, spans, strict=True)))

        return self._like([len(span) for span in spans], self.dtype, read and read_part)

    def astype(self, dtype: DataType | DTypeLike) -> Weight:
        """The same weight, converted as it is read."""
        return self._like(self.shape, dtype, self._read)

    def read(self) -> NDArray[Any]:
        """All the elements, as a new array."""
        if self._read is None:
            raise InvalidValueError(f"{self} can't be read")
        array = np.empty(self.shape, numpy_dtype(self.dtype))
        if not self.shape:
            array[...] = self._read(())
        # A few megabytes at a time, so that a conversion or a transpose never holds the weight twice.
        rows = max(1, (1 << 21) // max(1, math.prod(self.shape[1:])))
        for start in range(0, sum(self.shape[:1]), rows):
            part = slice(start, min(start + rows, len(array)))
            block = self._read((part, *(slice(0, size) for size in self.shape[1:])))
            if np.shape(block) != (length(part), *self.shape[1:]):
                raise InvalidValueError(f"a Weight's read function gave shape {np.shape(block)} for rows {part}")
            array[part] = block
        return array

    def __repr__(self) -> str:
        return f"<Weight {self.dtype.name}{list(self.shape)}{'' if self.has_data else ' with no data'}>"


def _safetensors_dtype(name: str, what: str) -> DataType:
    if name not in _SAFETENSORS:
        raise UnsupportedError(f"{what} has dtype {name}; layers take {', '.join(_SAFETENSORS)}")
    numpy_dtype(_SAFETENSORS[name])  # NumPy learns of bfloat16 here, which safetensors relies on
    return _SAFETENSORS[name]


class Linear(NamedTuple):
    """A full weight, [outputs, inputs] as in PyTorch, and its bias: y = x @ weight.T + bias."""

    weight: Any
    bias: Any = None


class Parts(NamedTuple):
    """A `Linear` whose weight and bias were checked."""

    weight: Weight
    bias: Weight | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def rows(self, part: slice) -> Parts:
        return Parts(self.weight[part], None if self.bias is None else self.bias[part])


def linear_parts(layer: str, linear: Any) -> Parts:
    """The weight and the bias of a `Linear`, a pair, or a weight alone."""
    weight, bias = linear if isinstance(linear, tuple) and len(linear) == 2 else (linear, None)
    weight, bias = Weight.of(weight), None if bias is None else Weight.of(bias)
    if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        found = f"{weight}" + ("" if bias is None else f" and {bias}")
        raise InvalidValueError(f"{layer}: a weight must be [outputs, inputs] and a bias [outputs], not {found}")
    return Parts(weight, bias)


def zeros(shape: Sequence[int], like: Weight) -> Weight:
    def read(region: Region) -> NDArray[Any]:
        return np.broadcast_to(np.float32(0), [length(part) for part in region])

    return Weight(shape, like.dtype, read if like.has_data else None)


def stacked(layer: str, parts: Sequence[Weight]) -> Weight:
    """`parts`, one after the other on axis 0."""
    if len({part.dtype for part in parts}) > 1:
        raise DTypeError(
            f"{layer} is held as one tensor, but its parts are {', '.join(part.dtype.name for part in parts)}; "
            "convert them, or give TensorParallel a dtype"
        )
    starts = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))

    def read(region: Region) -> NDArray[Any]:
        rows, *others = region
        pieces = [
            part[(slice(max(rows.start - start, 0), max(rows.stop - start, 0)), *others)]
            for part, start in zip(parts, starts, strict=False)
        ]
        return np.concatenate([piece.read() for piece in pieces if piece.shape[0]])

    has_data = all(part.has_data for part in parts)
    whole = Weight((starts[-1], *parts[0].shape[1:]), parts[0].dtype, read if has_data else None)
    whole._in_memory = any(part._in_memory for part in parts)
    return whole

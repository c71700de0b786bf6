"""`Tensor`: data on the host, with GE's interface and NumPy's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from ge_builder._arrays import Array, frozen
from ge_builder.error import GeError, InvalidValueError, UnsupportedError
from ge_builder.graph._arguments import (
    LISTS,
    AnyDType,
    Ints,
    NotCopyable,
    PathLike,
    expect,
    expect_dtype,
    expect_ints,
    expect_path,
    to_array,
    wrong_type,
)
from ge_builder.graph.tensor_desc import Shape, TensorDesc
from ge_builder.graph.types import DataType, Format, Placement
from ge_builder.ir import TensorData, TensorType
from ge_builder.ir.dtypes import dtype_name, from_numpy, to_numpy

__all__ = ["Tensor"]

_NO_DEVICE = "a tensor on the device needs an NPU and CANN's own ge package; here, keep it on the host"


class Tensor(NotCopyable):
    """A tensor made from a flat list or an array (`data`), or from a file of raw bytes; with neither, an empty one.

    `data_type` defaults to an array's own dtype, or else DT_FLOAT. `shape` defaults to an array's own, to a scalar
    for one value and to a vector for several. The number of values must fit the shape, and each must fit the dtype.
    """

    def __init__(
        self,
        data: Sequence[float] | Array | None = None,
        file_path: PathLike | None = None,
        data_type: AnyDType | None = None,
        format: Format = Format.FORMAT_ND,
        shape: Ints | None = None,
        placement: Placement = Placement.PLACEMENT_HOST,
    ) -> None:
        if expect("placement", placement, Placement) is not Placement.PLACEMENT_HOST:
            raise UnsupportedError(_NO_DEVICE)
        if data_type is None:
            data_type = from_numpy(data.dtype) if isinstance(data, np.ndarray) else DataType.DT_FLOAT
        self._dtype = expect_dtype("data_type", data_type)
        self._format = expect("format", format, Format)
        self._handed_over = False
        self._array: Array | None
        sizes = None if shape is None else expect_ints("shape", shape)
        if sizes and min(sizes) < 0:
            raise InvalidValueError(f"shape is {list(sizes)}, but a Tensor holds data, so every size must be known")
        if data is not None and file_path is not None:
            raise GeError("a Tensor takes data or file_path, not both")
        if data is not None:
            self._array = _from_data(data, self._dtype, sizes)
        elif file_path is not None:
            self._array = _from_file(expect_path("file_path", file_path), self._dtype, sizes or ())
        else:
            self._array, self._dtype, self._format = None, DataType.DT_FLOAT, Format.FORMAT_ND

    @classmethod
    def from_numpy(cls, array: Array, format: Format = Format.FORMAT_ND) -> Self:
        """A tensor that shares the array's memory."""
        if not isinstance(array, np.ndarray | np.generic):
            raise wrong_type("array", "a NumPy array", array)
        return cls._around(native(array), expect("format", format, Format))

    @classmethod
    def _around(cls, array: Array, format: Format = Format.FORMAT_ND) -> Self:
        """`from_numpy` with nothing checked, for a plain array in this machine's byte order."""
        self = cls.__new__(cls)
        self._array, self._dtype, self._format, self._handed_over = array, from_numpy(array.dtype), format, False
        return self

    def numpy(self) -> Array:
        """The data as an array that shares the tensor's memory."""
        if self._array is None:
            raise InvalidValueError("this Tensor was made without data")
        dtype = to_numpy(self._dtype)
        if dtype.itemsize != self._array.dtype.itemsize:
            raise InvalidValueError(
                f"set_data_type relabelled {self._array.dtype} data as {dtype_name(self._dtype)}, which has another "
                "width; to convert, use Tensor.from_numpy(array.astype(...))"
            )
        return self._array if dtype == self._array.dtype else self._array.view(dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def _snapshot(self) -> TensorData:
        if self._array is None:
            return TensorData(self._dtype, (), None, self._format)
        return TensorData.of(frozen(self.numpy()), self._format)

    def get_format(self) -> Format:
        return self._format

    def set_format(self, format: Format) -> Self:
        """Relabel the layout; no data moves."""
        self._format = expect("format", format, Format)
        return self

    def get_data_type(self) -> DataType:
        return self._dtype

    def set_data_type(self, data_type: AnyDType) -> Self:
        """Relabel the bytes; no value is converted."""
        self._dtype = expect_dtype("data_type", data_type)
        return self

    def get_shape(self) -> Shape:
        return Shape(None if self._array is None else self._array.shape)

    def get_data(self) -> Any:
        """The exact values as nested lists, or a number for a scalar."""
        return self.numpy().tolist()

    def get_placement(self) -> Placement:
        return Placement.PLACEMENT_HOST

    def get_tensor_desc(self) -> TensorDesc:
        return TensorDesc(self.shape, self._format, self._dtype).set_origin_shape(self.shape)

    def to_device(self) -> NoReturn:
        raise UnsupportedError(_NO_DEVICE)

    def to_host(self) -> NoReturn:
        raise InvalidValueError("this Tensor is already on the host")

    @property
    def format(self) -> Format:
        return self._format

    @property
    def data_type(self) -> DataType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self.get_shape()

    @property
    def data(self) -> Any:
        return self.get_data()

    @property
    def placement(self) -> Placement:
        return self.get_placement()

    def __str__(self) -> str:
        data = [] if self._array is None else self.data
        lines = (
            f"Tensor format is {self._format},",
            f"data_type is {self._dtype},",
            f"shape is {self.shape},",
            f"data is {data}",
            "",
        )
        return "".join(f"\n        {line}" for line in lines)

    def __repr__(self) -> str:
        return "Tensor()" if self._array is None else f"<Tensor {TensorType(self._dtype, self._array.shape)}>"


def native(array: Any) -> Array:
    """A plain array in this machine's byte order; the same memory wherever that is possible."""
    result = np.asarray(array)
    return result if result.dtype.isnative else result.astype(result.dtype.newbyteorder("="))


def _from_data(data: Any, dtype: DataType, shape: tuple[int, ...] | None) -> Array:
    if not isinstance(data, LISTS):
        raise wrong_type("data", "a flat list or an array", data)
    is_array = isinstance(data, np.ndarray)
    if not is_array and len(data) and isinstance(data[0], LISTS):
        raise wrong_type("data", "a flat list (give its shape apart) or an array", data)
    array = to_array("data", data, dtype)
    if shape is None:
        return array.reshape(()) if array.size == 1 and not is_array else array
    if array.size != math.prod(shape):
        raise InvalidValueError(f"data has {array.size} values, but shape {list(shape)} takes {math.prod(shape)}")
    return array.reshape(shape)


def _from_file(path: str, dtype: DataType, shape: tuple[int, ...]) -> Array:
    count, item = math.prod(shape), to_numpy(dtype)
    try:
        if (size := os.path.getsize(path)) < count * item.itemsize:
            raise GeError(f"{path} has {size} bytes, but {TensorType(dtype, shape)} takes {count * item.itemsize}")
        return np.fromfile(path, np.uint8, count * item.itemsize).view(item).reshape(shape)
    except OSError as error:
        raise GeError(f"can't read the tensor file {path}: {error.strerror}") from None

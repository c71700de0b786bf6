"""ONNX's types and tensors as ours. Large external data is read only when it is needed."""

from __future__ import annotations

import functools
import math
import os
import stat
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ge_builder._arrays import aligned_copy
from ge_builder.error import FormatError
from ge_builder.formats.external import path_inside
from ge_builder.formats.standard_onnx.problems import Refusal, damaged, printable, quoted
from ge_builder.formats.tensors import byte_size, from_bytes, view_bytes
from ge_builder.ir import UNKNOWN_RANK, Array, DataType, Shape, TensorData, TensorType
from ge_builder.ir.origin import Origin, WeightSource

_SAME_NAME = ("FLOAT", "FLOAT16", "DOUBLE", "BOOL", *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)))
_DTYPES: dict[int, DataType] = {getattr(TensorProto, name): DataType[f"DT_{name}"] for name in _SAME_NAME}
_DTYPES[TensorProto.BFLOAT16] = DataType.DT_BF16
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_MOST_AXES = 32
_READ_AT_ONCE = 1 << 10
"""External tensors of up to this many bytes may be shapes or axes, which the converters must see."""
_MAPPED_FROM = 16 << 20


def dtype_of(number: int) -> DataType:
    if number not in _DTYPES:
        name = TensorProto.DataType.Name(number) if number in TensorProto.DataType.values() else number
        raise Refusal(f"tensors of the type {name} are not converted")
    return _DTYPES[number]


def declared_type(declared: onnx.TypeProto) -> tuple[TensorType, list[str]]:
    """The type, and for each axis the name of its size or ""."""
    if (kind := declared.WhichOneof("value")) != "tensor_type":
        raise Refusal(f"it is no tensor, but has {f'a {kind}' if kind else 'no type'}")
    dtype, dims = dtype_of(declared.tensor_type.elem_type), declared.tensor_type.shape.dim
    if not declared.tensor_type.HasField("shape"):
        return TensorType(dtype, UNKNOWN_RANK), []
    if len(dims) > _MOST_AXES:
        raise Refusal(f"it has more than {_MOST_AXES} axes")
    shape = tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in dims)
    return TensorType(dtype, shape), [
        "" if dim.dim_param in ("?", "None") else printable(dim.dim_param) for dim in dims
    ]


def type_proto(x: TensorType) -> onnx.TypeProto:
    shape = [size if size >= 0 else None for size in x.shape] if x.ranked else None
    return onnx.helper.make_tensor_type_proto(_NUMBERS.get(x.dtype, TensorProto.UNDEFINED), shape)


def read_tensor(tensor: TensorProto, folder: str, weight: str | None = None) -> TensorData:
    """The tensor's data. With `weight` it has an origin: the whole weight of that name, or of none if it is ""."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
        raise damaged(f"the tensor {quoted(tensor.name)} has the shape {list(shape[:_MOST_AXES])}")
    read: Callable[[], Array]
    if tensor.data_location != TensorProto.EXTERNAL:
        data = TensorData.of(_embedded(tensor, dtype, shape))
        read = functools.partial(np.asarray, data.array)
    else:
        read = _external(tensor, dtype, shape, folder)
        is_small = byte_size(dtype, shape) <= _READ_AT_ONCE
        data = TensorData.of(read()) if is_small else TensorData(dtype, shape, loader=read)
    if weight is not None:
        data.origin = Origin.of(WeightSource.new(shape, dtype, weight, lambda region: read()[region]))
    return data


def _embedded(tensor: TensorProto, dtype: DataType, shape: Shape) -> Array:
    try:
        if tensor.HasField("raw_data"):
            return from_bytes(tensor.raw_data, dtype, shape)
        array = aligned_copy(numpy_helper.to_array(tensor))
    except (ValueError, TypeError):
        raise damaged(
            f"the data of the tensor {quoted(tensor.name)} does not fill {TensorType(dtype, shape)}"
        ) from None
    array.flags.writeable = False
    return array


def _external(tensor: TensorProto, dtype: DataType, shape: Shape, folder: str) -> Callable[[], Array]:
    entries, needed = {entry.key: entry.value for entry in tensor.external_data}, byte_size(dtype, shape)
    location, offset, length = entries.get("location"), entries.get("offset", "0"), entries.get("length", str(needed))
    if not (location and isinstance(location, str) and offset.isascii() and offset.isdigit() and len(offset) < 20):
        raise damaged(f"the tensor {quoted(tensor.name)} has no valid location and offset for its external data")
    if length != str(needed):
        raise damaged(f"the tensor {quoted(tensor.name)} takes {needed} bytes, but its length is {quoted(length)}")
    path, start, name = path_inside(folder, location), int(offset), quoted(tensor.name)

    def require_whole() -> None:
        try:
            status = os.stat(path)
        except OSError as error:
            raise FormatError(f"the weight {name} lies in {path}: {error.strerror}; keep it with the model") from None
        if not stat.S_ISREG(status.st_mode) or status.st_size < start + needed:
            raise FormatError(f"the weight {name} ends at byte {start + needed} of {path}, which is no file that long")

    def read() -> Array:
        require_whole()
        raw = np.asarray(np.memmap(path, np.uint8, "r", start, needed)) if needed else np.empty(0, np.uint8)
        # Each mapping holds a file descriptor, so the many small weights are copied.
        return view_bytes(raw if needed >= _MAPPED_FROM and not start % 64 else aligned_copy(raw), dtype, shape)

    require_whole()
    return read

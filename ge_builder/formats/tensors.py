"""Arrays as the bytes that GE's files hold: little-endian, and two int4 to a byte, the first in the low half."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ge_builder._arrays import aligned_copy
from ge_builder.ir import Array, DataType, Graph, Node, Shape, TensorData
from ge_builder.ir.dtypes import to_numpy

PROTOBUF_LIMIT = 2**31 - 1


def byte_size(dtype: DataType, shape: Shape) -> int:
    count = math.prod(shape)
    return (count + 1) // 2 if dtype is DataType.DT_INT4 else count * to_numpy(dtype).itemsize


def to_bytes(data: TensorData) -> memoryview:
    """A view of the array's own memory where its layout allows."""
    array = data.read()
    assert array is not None
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if data.dtype is DataType.DT_INT4:
        halves = np.pad(raw & 0x0F, (0, raw.size % 2))
        raw = halves[::2] | halves[1::2] << 4
    return raw.data


def view_bytes(raw: Array, dtype: DataType, shape: Shape) -> Array:
    """`raw`, which is uint8 and of the right size, as an array. Only int4 is copied."""
    if dtype is DataType.DT_INT4:
        raw = np.stack([raw & 0x0F, raw >> 4], axis=-1).reshape(-1)[: math.prod(shape)]
    array = raw.view(to_numpy(dtype)).reshape(shape)
    array.flags.writeable = False
    return array


def from_bytes(data: bytes | memoryview, dtype: DataType, shape: Shape) -> Array:
    return view_bytes(aligned_copy(np.frombuffer(data, np.uint8)), dtype, shape)


def tensor_attrs(node: Node) -> Iterator[tuple[str, TensorData]]:
    return ((name, value) for name, value in node.attrs.items() if isinstance(value, TensorData))


def weight_bytes(root: Graph) -> int:
    """The size of the tensor attributes that have data. Nothing is loaded for it."""
    tensors = (data for node in root.all_nodes() for _, data in tensor_attrs(node))
    return sum(byte_size(data.dtype, data.shape) for data in tensors if data.present)

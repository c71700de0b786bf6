"""PyTorch's tensors as arrays. torch is never imported: whoever has such a tensor has imported it."""

from __future__ import annotations

import sys
from typing import Any, Protocol

from ge_builder.error import DTypeError
from ge_builder.ir import Array, DataType
from ge_builder.ir.dtypes import COMPUTABLE, dtype_name, to_numpy

_DTYPES = {f"torch.{dtype_name(dtype)}": dtype for dtype in COMPUTABLE - {DataType.DT_INT4}}
_UNKNOWN_TO_NUMPY = {DataType.DT_BF16: "int16", DataType.DT_FLOAT8_E5M2: "uint8", DataType.DT_FLOAT8_E4M3FN: "uint8"}


class TorchTensor(Protocol):
    def untyped_storage(self) -> Any: ...


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def from_torch_dtype(dtype: object) -> DataType:
    if str(dtype) not in _DTYPES:
        raise DTypeError(f"{dtype} has no array type on the CPU; convert the tensor with .to(), or .dequantize()")
    return _DTYPES[str(dtype)]


def torch_array(tensor: Any) -> Array:
    """The elements, in the tensor's own memory if it is an ordinary one on the CPU."""
    dtype = from_torch_dtype(tensor.dtype)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype in _UNKNOWN_TO_NUMPY:
        tensor = tensor.view(getattr(sys.modules["torch"], _UNKNOWN_TO_NUMPY[dtype]))
    array: Array = tensor.numpy().view(to_numpy(dtype))
    return array

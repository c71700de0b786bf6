"""Tensors as the flat arrays that `comm` reads and writes."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ge_builder._arrays import Array
from ge_builder.error import DTypeError, InvalidValueError, UnsupportedError


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name == "complex32" or not (hasattr(np, name) or hasattr(ml_dtypes, name)):
        raise DTypeError(f'the back end "ge" can\'t carry {dtype}; view the tensor as torch.uint8')
    return np.dtype(getattr(ml_dtypes, name, name))


class _Bytes:
    """A contiguous tensor's memory. `Tensor.numpy` would forbid resizing its storage ever after, which FSDP does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._owner = tensor.untyped_storage()
        memory = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,)}
        self.__array_interface__ = {"version": 3, "typestr": "|u1", **memory}


class Buffer:
    """A tensor as a flat array: its own memory if it is contiguous, and else a copy that `write_back` returns."""

    def __init__(self, operator: str, tensor: Any) -> None:
        if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # the result of a functional collective
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise UnsupportedError(
                f'{operator}: the back end "ge" takes dense tensors on the CPU, not {tensor.layout} on {tensor.device}'
            )
        self.tensor: torch.Tensor = tensor
        self.shape, self.dtype = tuple(tensor.shape), numpy_dtype(tensor.dtype)
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        self._dense = tensor if is_plain else tensor.detach().resolve_conj().resolve_neg().contiguous()
        if not self._dense.numel():
            self.array: Array = np.empty(0, self.dtype)
        elif not self._dense.data_ptr():
            raise InvalidValueError(f"{operator}: this {type(tensor).__name__} has no memory; pass a plain tensor")
        else:
            self.array = np.asarray(_Bytes(self._dense)).view(self.dtype)

    def write_back(self) -> None:
        if self._dense is not self.tensor:
            with torch.inference_mode():
                self.tensor.copy_(self._dense)


class Joined:
    """Flat arrays that are sliced as if they lay end to end. A slice stays within one of them."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays, self.dtype = arrays, arrays[0].dtype
        self._starts = list(itertools.accumulate(map(len, arrays[:-1]), initial=0))

    def __getitem__(self, part: slice) -> Array:
        index = bisect.bisect_right(self._starts, part.start) - 1
        start = self._starts[index]
        view = self._arrays[index][part.start - start : part.stop - start]
        assert len(view) == part.stop - part.start
        return view

    def ravel(self) -> Joined:
        return self

    def __setitem__(self, part: slice, values: Array) -> None:
        self[part][...] = values


def joined(arrays: Sequence[Array]) -> Array | Joined:
    return arrays[0] if len(arrays) == 1 else Joined(arrays)

"""CANN's `ge` package behind arrays and exceptions. Nothing else in ge_builder touches it."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ge_builder import _alias
from ge_builder.compiler.user_passes import PASS_PATH
from ge_builder.error import BackendError, GeError, UnsupportedError
from ge_builder.executor.choice import SOURCE_CANN, USE_THE_CPU
from ge_builder.ir import Array, DataType, Format
from ge_builder.ir.dtypes import COMPUTABLE, INTEGRAL, dtype_name, from_numpy, to_numpy

_MOVABLE = COMPUTABLE - {DataType.DT_COMPLEX128, DataType.DT_INT4}
"""The dtypes that an integer type of the same width can stand for."""
_BUILT_DIRECTLY = (INTEGRAL & _MOVABLE) | {DataType.DT_FLOAT, DataType.DT_FLOAT16}


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of CANN. A failure, whether an exception or a status, becomes a `GeError`."""
    # CANN loads these passes when it starts. They run here, and must not run there too.
    hidden = os.environ.pop(PASS_PATH, None) if name.endswith("_initialize") else None
    try:
        result = function(*arguments)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise GeError(f"CANN's {name} raised {type(error).__name__}: {error}") from error
    finally:
        if hidden is not None:
            os.environ[PASS_PATH] = hidden
    if isinstance(result, int) and result != 0:
        raise GeError(f"CANN's {name} returned the status {result}; its log is under ~/ascend/log by default")
    return result


def require_movable(what: str, dtype: DataType) -> None:
    if dtype not in _MOVABLE:
        raise UnsupportedError(
            f"{what} is {dtype_name(dtype)}, which CANN's Python Tensor can't carry between host and board; "
            "move it as another dtype, and convert it in the graph"
        )


def _bits(dtype: DataType) -> DataType:
    """The unsigned integer type of the same width."""
    return DataType[f"DT_UINT{to_numpy(dtype).itemsize * 8}"]


def import_cann(name: str) -> Any:
    """A module of CANN's `ge`. From then on, the name `ge` is CANN's in this process."""
    _alias.step_aside()
    try:
        return importlib.import_module(f"ge.{name}")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"CANN's `ge` can't be imported ({error}); {SOURCE_CANN}. {USE_THE_CPU}") from error


class Cann:
    """The classes of CANN's `ge` that a session needs."""

    def __init__(self) -> None:
        self._graph, self._session, ge_global = map(import_cann, ("graph", "session", "ge_global"))
        self._api = ge_global.GeApi()
        self.options: Mapping[str, str] = {}

    def initialize(self, options: Mapping[str, str]) -> None:
        call("ge_initialize", self._api.ge_initialize, dict(options))
        self.options = options

    def finalize(self) -> None:
        call("ge_finalize", self._api.ge_finalize)

    def session(self, options: Mapping[str, str]) -> Any:
        return call("Session", self._session.Session, dict(options) or None)

    def graph(self, name: str, air: Path) -> Any:
        graph = call("Graph", self._graph.Graph, name)
        call("load_from_air", graph.load_from_air, str(air))
        return graph

    def tensors(self, arrays: Sequence[Array], formats: Sequence[Format], scratch: Path) -> list[Any]:
        """CANN's tensors, made through the raw file `scratch`: a list is slow, and loses a NaN's payload."""
        try:
            return [self._tensor(array, format, scratch) for array, format in zip(arrays, formats, strict=True)]
        finally:
            scratch.unlink(missing_ok=True)

    def _tensor(self, array: Array, format: Format, scratch: Path) -> Any:
        dtype = from_numpy(array.dtype)
        carrier = dtype if dtype in _BUILT_DIRECTLY else _bits(dtype)
        with scratch.open("wb") as file:
            # CANN asks for at least the tensor's bytes, and refuses an empty file.
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if array.size else b"\0")
        label = self._graph.DataType(int(carrier)), self._graph.Format(int(format))
        tensor = call("Tensor", self._graph.Tensor, None, str(scratch), *label, list(array.shape))
        if carrier is not dtype:
            self._relabel(tensor, dtype)
        return tensor

    def array(self, what: str, tensor: Any) -> Array:
        """A tensor of CANN as an array. `Tensor.data` keeps six decimals, so all but integers are read as bits."""
        dtype, shape = DataType(int(tensor.data_type)), tuple(tensor.shape)
        require_movable(what, dtype)
        if not math.prod(shape):
            return np.empty(shape, to_numpy(dtype))
        carrier = dtype if dtype in INTEGRAL else _bits(dtype)
        if carrier is not dtype:
            self._relabel(tensor, carrier)
        (data,) = call("Tensor.data", lambda: [tensor.data])  # in a list, or a scalar would be taken for a status
        return np.array(data, to_numpy(carrier)).view(to_numpy(dtype)).reshape(shape)

    def _relabel(self, tensor: Any, dtype: DataType) -> None:
        call("set_data_type", tensor.set_data_type, self._graph.DataType(int(dtype)))

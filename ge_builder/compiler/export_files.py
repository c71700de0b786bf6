"""Try an ONNX model, and write it with its weights: inside it, or beside it if protobuf could not hold them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ge_builder._files import atomic_writer
from ge_builder._onnxruntime import new_session
from ge_builder.ir import Array
from ge_builder.ir.dtypes import from_numpy
from ge_builder.ops.lowering.emitter import ONNX_DTYPES

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

_MOST_BYTES = 2**31 - 2**20
_PAGE = 4096  # a runtime can map only what starts on a page


def runtime_complaint(model: ModelProto, weights: Mapping[str, Array]) -> str:
    """Why ONNX Runtime would not load the model, or an empty string. Weights stand as inputs, so none is copied."""
    import onnx

    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    for name, array in weights.items():
        trial.graph.input.append(
            onnx.helper.make_tensor_value_info(name, ONNX_DTYPES[from_numpy(array.dtype)], array.shape)
        )
    try:
        new_session(trial.SerializeToString())
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return str(error)
    return ""


def write_model(model: ModelProto, weights: Mapping[str, Array], path: Path) -> None:
    beside = model.ByteSize() + sum(array.nbytes + len(name) + 64 for name, array in weights.items()) > _MOST_BYTES
    location = f"{path.name}.data"
    # The weights' file is put in place first, and neither is unless both were written.
    with (
        atomic_writer(path) as file,
        atomic_writer(path.with_name(location)) if beside else contextlib.nullcontext() as data,
    ):
        for name, array in weights.items():
            tensor = model.graph.initializer.add(
                name=name, data_type=ONNX_DTYPES[from_numpy(array.dtype)], dims=array.shape
            )
            if data is None:
                tensor.raw_data = array.tobytes()
            else:
                _write_beside(tensor, array, data, location)
        file.write(model.SerializeToString())


def _write_beside(tensor: TensorProto, array: Array, data: BinaryIO, location: str) -> None:
    data.write(bytes(-data.tell() % _PAGE))
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", location), ("offset", data.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

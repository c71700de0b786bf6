import math
from enum import IntEnum
from pathlib import Path

import ml_dtypes
import numpy as np

from ge_builder import ir
from ge_builder.formats.schema import ModelDef

# Classes of their own, so that ge_builder's members are refused here as CANN refuses them.
DataType = IntEnum("DataType", {member.name: member.value for member in ir.DataType})
Format = IntEnum("Format", {member.name: member.value for member in ir.Format})
Placement = IntEnum("Placement", {"PLACEMENT_HOST": 0, "PLACEMENT_DEVICE": 1})

_BUILT = {
    DataType.DT_FLOAT: np.float32,
    DataType.DT_FLOAT16: np.float16,
    DataType.DT_BOOL: np.bool_,
    **{DataType[f"DT_{u}INT{n}"]: np.dtype(f"{u.lower()}int{n}") for u in ("", "U") for n in (8, 16, 32, 64)},
}
_ON_DEVICE = _BUILT | {
    DataType.DT_DOUBLE: np.float64,
    DataType.DT_BF16: ml_dtypes.bfloat16,
    DataType.DT_FLOAT8_E5M2: ml_dtypes.float8_e5m2,
    DataType.DT_COMPLEX64: np.complex64,
    DataType.DT_COMPLEX128: np.complex128,
}


def expect(value, kind):
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


class Tensor:
    def __init__(
        self,
        data=None,
        file_path=None,
        data_type=DataType.DT_FLOAT,
        format=Format.FORMAT_ND,
        shape=None,
        placement=Placement.PLACEMENT_HOST,
    ):
        self._shape = [expect(size, int) for size in expect([] if shape is None else shape, list)]
        self._data_type, self._format = expect(data_type, DataType), expect(format, Format)
        expect(placement, Placement)
        if data is None and file_path is None:
            self._data_type, self._shape, self._bytes = DataType.DT_FLOAT, [], b""
            return
        if data_type not in _BUILT or (data is not None and file_path is not None):
            raise RuntimeError("failed to create Tensor")
        if data is None:
            raw = Path(expect(file_path, str)).read_bytes()
        elif all(isinstance(item, bool) for item in expect(data, list)):
            raw = bytes(data)
        else:
            floating = data_type in (DataType.DT_FLOAT, DataType.DT_FLOAT16)
            raw = (np.array(data, np.float32) if floating else np.array(data)).astype(_BUILT[data_type]).tobytes()
        size = math.prod(self._shape) * np.dtype(_BUILT[data_type]).itemsize
        if not raw or len(raw) < size:
            raise RuntimeError("failed to create Tensor")
        self._bytes = raw[:size]

    @classmethod
    def _from_device(cls, array):
        tensor = cls()
        tensor._data_type = next(key for key, dtype in _ON_DEVICE.items() if array.dtype == dtype)
        tensor._shape, tensor._bytes = list(array.shape), array.tobytes()
        return tensor

    def _to_device(self):
        return np.frombuffer(self._bytes, _ON_DEVICE[self._data_type]).reshape(self._shape).copy()

    data_type = property(lambda self: self._data_type)
    format = property(lambda self: self._format)
    shape = property(lambda self: list(self._shape))

    @property
    def data(self):
        if not self._bytes or self._data_type not in _BUILT or self._data_type is DataType.DT_BOOL:
            raise ValueError("failed to parse the tensor's data")
        array = self._to_device()
        if array.dtype.kind == "f":
            array = np.array([float(f"{item:.6f}") for item in array.ravel().tolist()]).reshape(array.shape)
        return array.tolist()

    def set_data_type(self, data_type):
        self._data_type = expect(data_type, DataType)
        return self


class Graph:
    def __init__(self, name="graph"):
        self._name, self._model, self._folder, self._added = expect(name, str), None, None, False

    name = property(lambda self: self._name)

    def load_from_air(self, file_path):
        path = Path(expect(file_path, str))
        try:
            self._model = ModelDef.FromString(path.read_bytes())
            self._name, self._folder = self._model.graph[0].name, path.parent
        except Exception as error:
            raise RuntimeError(f"failed to load graph from {file_path}") from error
